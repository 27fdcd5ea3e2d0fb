"""The backward's kernels: what the compiler makes of them, and that no schedule changes a bit."""

import itertools
import math
import re
import subprocess
import types

import pytest
import torch
from compare import assert_same_bits
from delta.cases import Kind, Tokens, assert_same_results, offsets_of, peak_bytes
from delta.test_backward import assert_accurate, gradients, upstream

triton = pytest.importorskip("triton")

import offline  # noqa: E402
from hopper.test_compiled import CALLS, call_with, tile_loops  # noqa: E402

from isodelta._core import plans  # noqa: E402
from isodelta._delta.call import Call, GateForm  # noqa: E402
from isodelta._delta.grads import Grads  # noqa: E402
from isodelta._delta.hopper import driver, forward, shapes  # noqa: E402
from isodelta._delta.hopper.backward import host, places  # noqa: E402
from isodelta._delta.hopper.schedule import Batch  # noqa: E402

RAW, HALF = call_with(normalize=False, fused=True), call_with(torch.float16, normalize=False)


@pytest.mark.parametrize(
    ("call", "blocks"),
    [*((CALLS["packed"], n) for n in (*host.PACE, None)), (RAW, 1), (RAW, None), (HALF, 1), (HALF, None)],
    ids=lambda x: f"{x.q.dtype}-{x.normalize}" if isinstance(x, Call) else str(x),
)
def test_products_overlap_and_loops_hardly_spill(call, blocks, monkeypatch, capsys, tmp_path):
    """The sweeps in a cluster of `blocks`, or else the gradients."""
    monkeypatch.setattr(triton.knobs.nvidia, "dump_ptxas_log", True)
    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)
    gates = call.g.float(), call.beta.float()
    results = forward.forms_of(Grads(call.q, call.k, call.v, *gates, call.initial))
    arguments = host.arguments(results, *forward.describe(call, forward.tensors_of(call)))[blocks is None]
    function = host.gated_delta_sweeps if blocks else host.gated_delta_gradients
    kernel = driver.Variant.of(function, arguments).compile(blocks or 1)

    log = capsys.readouterr().out
    assert "registers" in log
    assert not re.findall(r".*(?:C75\d\d|warning).*", log), "ptxas serialised, or added a wait or a fence"
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "kernel.cubin"], text=True)
    loops = tile_loops(sass)
    if not blocks:  # a wait's jump back from the kernel's end can look like a shorter loop
        loops = [max(loops, key=lambda loop: loop["HGMMA"])]
        # The one such load is of Q or K, while only the states are released.
        assert [load for load, _ in offline.unfinished_reads(sass)] in ([], ["LDSM"])
    assert sorted(loop["HGMMA"] for loop in loops) == ([8, 16, 24, 28] if blocks else [104])
    assert all(loop["LDL"] + loop["STL"] < loop.total() / 50 and loop["R2UR"] < 16 for loop in loops)

    ptx = kernel.asm["ptx"]
    assert not re.findall(r"\bbar(?:rier)?\.sync\s+0", ptx[ptx.index("griddepcontrol") :])
    assert kernel.metadata.shared == 4 and places.SIZE.value <= 227 * 1024
    leaves = [x for x in driver._leaves(arguments) if x is not None and type(x) is not driver.Constant]
    maps = sum(type(x) is driver.TensorMap for x in leaves)
    parameters = re.findall(rf"^\s*\.param (.*) {kernel.name}_param_\d+(\[128\])?", ptx, re.MULTILINE)
    assert len(parameters) == len(leaves) + 2 * maps + 2
    assert [i for i, (_, array) in enumerate(parameters) if array] == [*range(0, 3 * maps, 3)]


@pytest.fixture
def tuned():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    yield Kind(torch.device("cuda:0"), torch.bfloat16, 128, 128)
    host._plan.cache_clear()


def force(monkeypatch, blocks, team_size, teams):
    monkeypatch.setattr(shapes, "candidates", lambda *_: [shapes.Shape(blocks, team_size, teams, -math.inf, math.inf)])
    host._plan.cache_clear()
    plans.forget()


def ragged(kind, lengths, heads, v_heads):
    offsets = offsets_of(lengths)
    x, state = kind.tokens(offsets[-1] + 50, heads, v_heads), kind.states(len(lengths), v_heads)
    return x, kind.indices(offsets), state, upstream(x, state)


@pytest.mark.gpu
@pytest.mark.parametrize("v_heads", [1, 3, 5])
def test_every_way_to_end_a_chunk(tuned, v_heads):
    x, offsets, state, _ = ragged(tuned, [1, 63, 64, 65, 127, 128, 129, 193], 2, 2 * v_heads)
    assert_accurate(x, offsets, state)


@pytest.mark.gpu
def test_every_shape_and_cut_gives_the_same_bits(tuned, monkeypatch):
    """Few teams cut the streams at other tiles, and 150 are more than run at once."""
    arguments = ragged(tuned, [700, 37, 0, 1, 64, 300, 1290, 0, 0, 129], 8, 16)
    expected = gradients(*arguments)
    for blocks, team_size, teams in itertools.product(host.PACE, (1, 2), (1, 3, 7, 15, 150)):
        force(monkeypatch, blocks, team_size, teams)
        assert_same_results(gradients(*arguments), expected)


@pytest.mark.gpu
def test_two_legs_give_the_same_bits(tuned, monkeypatch):
    arguments = ragged(tuned, [700, 37, 0, 1, 64, 128, 300, 1290, 0, 129], 2, 4)
    expected = gradients(*arguments)
    monkeypatch.setattr(host, "slows_halfway", lambda *_: True)
    for blocks, team_size, teams in itertools.product((2, 4), (1, 2), (2, 7, 15)):
        force(monkeypatch, blocks, team_size, teams)
        assert_same_results(gradients(*arguments), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("v_heads", [16, 32])
def test_a_long_sequence_has_the_bits_of_its_heads_alone(tuned, v_heads):
    """So many streams go in two legs, and two of them do not."""
    x, offsets, state, seeds = arguments = ragged(tuned, [17001], v_heads // 2, v_heads)
    few = Tokens(x.q[:, :, :1], x.k[:, :, :1], *(t[:, :, :2] for t in x[2:]))
    alone = gradients(few, offsets, state[:, :2], (seeds[0][:, :, :2], seeds[1][:, :2]))
    corners = [t[tuple(map(slice, part.shape))] for t, part in zip(gradients(*arguments), alone, strict=True)]
    assert_same_results(corners, alone)


@pytest.mark.gpu
def test_a_call_that_is_interrupted_between_its_launches_harms_no_other(tuned, monkeypatch):
    """Its sweeps leave their flags raised, in memory that the next call gets as it is."""
    first, second = (ragged(tuned, [4000], 2, 8) for _ in range(2))
    expected, plan = gradients(*second), host._plan
    torch.use_deterministic_algorithms(False)
    plans.forget()
    with monkeypatch.context() as patch:
        patch.setattr(host, "_plan", lambda *x: plan(*x)._replace(launches=plan(*x).launches[:1]))
        gradients(*first)
    plans.forget()
    assert_same_results(gradients(*second), expected)


@pytest.mark.parametrize(
    ("v_heads", "lengths", "blocks"),
    [
        (16, [32768], [[4], [2]]),
        (32, [32768], [[2], [1]]),
        (8, [32768], [[4]]),
        (64, [32768], [[1]]),
        (16, [2048], [[4]]),
        (8, [32768] * 2, [[4]]),
    ],
)
def test_only_few_long_streams_of_known_length_go_in_two_legs(v_heads, lengths, blocks):
    batch = Batch(len(lengths), sum(lengths), v_heads, "packed", None, None)
    legs = host._legs(types.SimpleNamespace(batch=batch, group=2), True, {1: 132, 2: 66, 4: 30})
    assert [[shape.blocks for shape in chosen] for _, chosen in legs] == blocks


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", host.PACE)
def test_every_shape_finishes_alike_beside_other_work(tuned, blocks, monkeypatch):
    arguments = ragged(tuned, [3000, *torch.randint(0, 400, (60,)).tolist()], 4, 12)
    expected = gradients(*arguments)
    force(monkeypatch, blocks, 3, 20 // blocks)
    noise, other = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    for i in range(50):
        with torch.cuda.stream(other):
            noise[: 128 * (i % 32)] @ noise
        assert_same_results(gradients(*arguments), expected)


@pytest.mark.gpu
def test_rewinding_alone_gives_the_initial_states_gradient(tuned):
    x, offsets, state, (d_out, d_final) = arguments = ragged(tuned, [700, 0, 1, 129], 2, 6)
    expected, before = gradients(*arguments)[5], [t.clone() for t in (*x, d_out)]
    d_initial = torch.empty_like(state)
    host.rewind(Call(*x, d_out, 128**-0.5, True, GateForm(), offsets, state, d_final), d_initial)
    assert_same_bits(d_initial, expected)
    assert_same_results((*x, d_out), before)


@pytest.mark.gpu
def test_scratch_memory_is_twice_v(tuned):
    x, *_ = arguments = ragged(tuned, [8192], 16, 32)
    results = sum(t.nbytes for t in (*x, x.v))
    assert peak_bytes(tuned.device, lambda: gradients(*arguments)) < results + 2 * x.v.nbytes + 16 * 2**20
