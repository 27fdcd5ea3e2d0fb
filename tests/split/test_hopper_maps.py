"""What is particular to the Hopper kernels that find maps."""

import itertools
import math
import re

import pytest
import torch
from compare import relative_error
from delta.cases import Kind, assert_same_results, offsets_of, run

triton = pytest.importorskip("triton")

from isodelta._delta import ops, split  # noqa: E402
from isodelta._delta.call import Call, GateForm  # noqa: E402
from isodelta._delta.hopper import driver, forward  # noqa: E402
from isodelta._delta.hopper.maps import compose, host, records, scan  # noqa: E402

STACK = 8 if triton.__version__.startswith("3.9") else 0  # bytes; its newer ptxas spills a register or two


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_overlap_and_nothing_spills(dtype, monkeypatch, capsys):
    monkeypatch.setattr(triton.knobs.nvidia, "dump_ptxas_log", True)
    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)
    x, gate, plain = torch.empty(1, 64, 2, 128, dtype=dtype), torch.empty(1, 64, 2), dtype == torch.bfloat16
    call = Call(
        x, x, x, gate, gate, x, 1.0, plain, GateForm() if plain else GateForm(gate[0, 0], gate[0, 0], None, 1.0)
    )
    variants = host.variants(*host.arguments(3, *forward.describe(call, forward.tensors_of(call))))
    scanning = host.scan_arguments(1, 1, 128, plain, None if plain else (2**15, 2**14, 1, 128))
    for variant in (*variants, driver.Variant.of(scan.gated_delta_scan, scanning)):
        compiled, log = variant.compile(1), capsys.readouterr().out
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= STACK
        assert not re.findall(r".*(?:C75\d\d|warning).*", log)
        assert compiled.metadata.shared == 4 and not re.findall(r"\bbar(?:rier)?\.sync\s+0", compiled.asm["ptx"])
    assert (
        records.RESIDENT.value * (records.SHARED + 1024) <= 228 * 1024
        and max(compose.SHARED, scan.SHARED) <= 227 * 1024
    )


def hard(x, name):
    rows = torch.rand_like(x.k[..., :1], dtype=torch.float32)
    if name == "any_norm":
        return x._replace(k=(x.k * 10 ** (7 * rows - 4)).to(x.k.dtype))
    if name == "zero_keys":
        return x._replace(k=x.k * (rows > 0.3))
    if name == "resets":
        return x._replace(g=x.g.masked_fill(torch.rand_like(x.g) < 0.002, -torch.inf))
    if name == "raw_keys":
        return x._replace(k=(x.with_unit_rows().k * 10 ** (-3 * rows)).to(x.k.dtype))
    return x._replace(beta=x.beta * {"plain": 1, "faint": 1e-7}[name])


def both_maps(x, lengths, normalize):
    """Those of the GPU and of the CPU, of four sequences but the second."""
    ends, found = offsets_of(lengths), []
    spans = split.segments.spans_of([(ends[i], ends[i + 1]) for i in (0, 2, 3)], spare=1)
    for device in ("cuda", "cpu"):
        y = x.map(lambda t, device=device: t.to(device))
        offsets, *tables = (torch.tensor(t, dtype=torch.int32, device=device) for t in (ends, [0, -1, 1, 2], spans))
        call = Call(*y, y.v, 1.0, normalize, GateForm(), offsets)
        if device == "cuda" and ops.path_of(call) != "hopper":
            pytest.skip("needs Hopper")
        found.append(split.find_maps(call, *tables, max(lengths), ops.routines_of(call))[:3].cpu())
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "heads", "v_heads"),
    [
        ("plain", 2, 12),
        ("plain", 8, 40),
        ("any_norm", 1, 2),
        ("zero_keys", 2, 2),
        ("resets", 1, 4),
        ("faint", 1, 3),
        ("raw_keys", 1, 2),
    ],
)
def test_maps_are_the_cpus(dtype, name, heads, v_heads):
    """Of part of a tile and of many, with a sequence between that has none."""
    kind, lengths = Kind(torch.device("cpu"), dtype, 128, 128), [5, 31, 200, 1100 if v_heads < 12 else 70]
    x = kind.tokens(sum(lengths), heads, v_heads)
    x = hard(x._replace(g=x.g / 20, beta=x.beta / 4), name)
    # As in the forward, a faint write's fp16 key is scaled down, and loses digits.
    bound = 0.0006 if dtype == torch.float16 and name != "faint" else 0.003
    for a, b in zip(*(y.split(128, 3) for y in both_maps(x, lengths, name != "raw_keys")), strict=True):
        for actual, expected in zip(a, b, strict=True):
            assert relative_error(actual, expected) <= bound


@pytest.mark.gpu
def test_history_counts_until_its_decay_underflows():
    """Only the first tokens of each sequence write, so all that N holds has come through the whole decay."""
    lengths, halvings = [2200, 10, 2500, 8300], torch.tensor([0.0, 60, 110, 140, 1000, 1e5])
    x = Kind(torch.device("cpu"), torch.bfloat16, 128, 128).tokens(sum(lengths), 2, 6)
    for start, length in zip(offsets_of(lengths), lengths, strict=False):
        x.g[:, start : start + length] = -halvings * math.log(2) / length
        x.beta[:, start + 10 : start + length] = 0
    (actual, expected), kept = both_maps(x, lengths, True), halvings < 126
    assert not actual[:, ~kept].any()
    matrices = (y[:, kept].unflatten(3, (2, 128)).movedim(3, 0).flatten(0, 2) for y in (actual, expected))
    for a, b in zip(*matrices, strict=True):
        assert b.any() and relative_error(a, b) <= 0.004


@pytest.mark.gpu
def test_bits_do_not_depend_on_who_composes():
    """Alone, a sequence's jobs are halved. In the batch most are whole, and taken by ticket."""
    x, offsets = Kind(torch.device("cuda"), torch.bfloat16, 128, 128).tokens(200_000, 2, 8), [0, 20_000, 200_000]
    x = x._replace(g=-torch.rand_like(x.g) * torch.logspace(-5, 0, 8, device="cuda"), beta=x.beta / 30)
    o, state = run(x, offsets, split_time=4096)
    assert_same_results((o[:, :20_000], state[:1]), run(x.cut(0, 20_000), offsets[:2], split_time=4096))
    assert relative_error(o, run(x, offsets)[0]) < 0.006


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gradient_counts_until_its_decay_underflows(dtype):
    """Against the whole sweep. Only each sequence's last tokens have a gradient, so all comes through the decay."""
    lengths, halvings = [2200, 10, 700, 0, 8300], torch.tensor([0.0, 10, 60, 110, 140, 1e5], device="cuda")
    kind, ends = Kind(torch.device("cuda"), dtype, 128, 128), offsets_of(lengths)
    x, final = kind.tokens(sum(lengths), 2, 6), kind.states(5, 6) * (dtype == torch.float16)
    d_out = torch.zeros_like(x.v)
    for start, end in itertools.pairwise(ends):
        x.g[:, start:end] = -halvings * math.log(2) / max(end - start, 1)
        d_out[:, max(start, end - 10) : end] = torch.randn(6, 128)
    call = Call(*x._replace(beta=x.beta / 100), d_out, 1.0, True, GateForm(), kind.indices(ends), final=final)
    if ops.path_of(call) != "hopper":
        pytest.skip("needs Hopper")
    spans = kind.indices([(ends[n], lengths[n], n) for n in (0, 2, 3, 4)] + [(0, -1, 0)])
    ops.routines_of(call).owe(call, actual := torch.zeros_like(final), spans)
    state = torch.zeros_like(final).requires_grad_()
    results = run(x._replace(beta=call.beta), ends, state, scale=1.0)
    (expected,) = torch.autograd.grad(results, state, (d_out, final))
    assert not actual[1].any() and actual[[0, 2, 4], : 2 if dtype == torch.float16 else 4].flatten(2).any(2).all()
    for n in (0, 2, 3, 4):
        assert (actual[n] - expected[n]).abs().max() < 1e-30 and torch.equal(actual[n, :4], expected[n, :4])
