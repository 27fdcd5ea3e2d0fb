"""What is particular to the Hopper kernels that find maps."""

import re

import pytest
import torch
from compare import relative_error
from delta.cases import Kind, offsets_of

triton = pytest.importorskip("triton")

from isodelta._delta import ops, split  # noqa: E402
from isodelta._delta.call import Call, GateForm  # noqa: E402
from isodelta._delta.hopper import driver, forward  # noqa: E402
from isodelta._delta.hopper.maps import compose, host, records, scan  # noqa: E402


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_overlap_and_nothing_spills(dtype, monkeypatch, capsys):
    monkeypatch.setattr(triton.knobs.nvidia, "dump_ptxas_log", True)
    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)
    x, gate, plain = torch.empty(1, 64, 2, 128, dtype=dtype), torch.empty(1, 64, 2), dtype == torch.bfloat16
    call = Call(
        x, x, x, gate, gate, x, 1.0, plain, GateForm() if plain else GateForm(gate[0, 0], gate[0, 0], None, 1.0)
    )
    variants = host.variants(*host.arguments(3, *forward.describe(call, forward.tensors_of(call))))
    for variant in (*variants, driver.Variant.of(scan.gated_delta_scan, host.scan_arguments(1, 1, 128, plain))):
        compiled, log = variant.compile(1), capsys.readouterr().out
        assert " 0 bytes spill stores" in log and not re.findall(r".*(?:C75\d\d|warning).*", log)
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
    ends, slots, found = offsets_of(lengths), kind.indices([0, -1, 1, 2]), []
    spans = kind.indices(split.segments.spans_of([(ends[i], ends[i + 1]) for i in (0, 2, 3)], spare=1))
    for device in ("cuda", "cpu"):
        y, offsets = x.map(lambda t, device=device: t.to(device)), kind.indices(ends).to(device)
        call = Call(*y, y.v, 1.0, name != "raw_keys", GateForm(), offsets)
        if device == "cuda" and ops.path_of(call) != "hopper":
            pytest.skip("needs Hopper")
        path = ops.routines_of(call)
        found.append(split.find_maps(call, slots.to(device), spans.to(device), max(lengths), path)[:3].cpu())
    for actual, expected in zip(*found, strict=True):
        for a, b in zip(actual.split(128, 2), expected.split(128, 2), strict=True):
            assert relative_error(a, b) <= (0.003 if dtype == torch.bfloat16 else 0.0006)
