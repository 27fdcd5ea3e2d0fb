"""`split_time` on one device."""

import functools
import os
import random
import subprocess
import sys

import pytest
import torch
from compare import assert_same_bits, relative_error
from delta.cases import Kind, Tokens, assert_same_results, needs_memory, offsets_of, run
from delta.conftest import INTERPRETED, ONE_PER_PATH
from split.tools import RULES, exact_results, results, tokens

import isodelta
from isodelta._delta import ops
from isodelta._delta.call import Call, GateForm
from isodelta._delta.split import passes, scan, segments

NAMES = ["o", "state", "dq", "dk", "dv", "dg", "dbeta", "dstate"]
LED = segments.Rule(700, 128, 3, lead=12)
one_kind = pytest.mark.parametrize("kind", ONE_PER_PATH[:1], indirect=True)  # each form of call compiles on a GPU
both_rules = pytest.mark.parametrize("rule", RULES)


def problem(kind, rule, lengths, lead=0, tail=0):
    """The arguments of `results`, and the offsets."""
    offsets = [lead + offset for offset in offsets_of(lengths)]
    x = tokens(kind, rule, offsets[-1] + tail)
    return (x, kind.states(len(lengths), 2), torch.randn_like(x.v), kind.states(len(lengths), 2)), offsets


def assert_as_accurate(split, serial, exact):
    for name, a, b, c in zip(NAMES, split, serial, exact, strict=False):
        assert relative_error(a, c) <= 1.1 * relative_error(b, c) + 1e-6, name  # a few of fp32's roundings


@both_rules
def test_errors_are_the_serial_paths(kind, rule):
    arguments, offsets = problem(kind, rule, [270, 0, 64, 65], lead=3, tail=5)
    function, packing = getattr(isodelta, rule), {"cu_seqlens": kind.indices(offsets)}
    split, serial = results(function, *arguments, **packing, split_time=64), results(function, *arguments, **packing)
    assert_as_accurate(split, serial, exact_results(rule, *arguments, **packing))
    assert not torch.equal(split[1], serial[1])
    for x in (split[0], *split[2:7]):
        assert not x[:, :3].any() and not x[:, -5:].any()


@pytest.mark.parametrize(("beta", "noise"), [(1.0, 0.0), (0.85, 0.01)])
def test_errors_stay_where_a_repeated_key_erases_them(kind, beta, noise):
    """From a zero state, without decay. An error beside the key would last, and grow with each segment."""
    x = kind.tokens(1024, 1, 2)
    x = x._replace(k=x.k[:, :1] + noise * x.k, g=0 * x.g, beta=torch.full_like(x.beta, beta))
    split, serial = (run(x, split_time=setting) for setting in (64, False))
    exact = run(x.map(torch.Tensor.cpu), rule=isodelta.reference.gated_delta_rule)
    assert_as_accurate(split[:1], serial, exact)


def test_every_dtype_and_size(any_kind):
    x = tokens(any_kind, RULES[0], 333)
    split, serial = (run(x, split_time=setting) for setting in (64, False))
    assert_as_accurate(split, serial, run(x.map(torch.Tensor.cpu), rule=isodelta.reference.gated_delta_rule))


@both_rules
def test_bits_repeat_in_any_batch(kind, rule):
    (x, state, d_out, d_state), offsets = problem(kind, rule, [130, 37, 0, 200, 192], lead=1)
    function = functools.partial(getattr(isodelta, rule), split_time=64)
    x.v[:, offsets[1] : offsets[2]] = torch.nan
    packed = results(function, x, state, d_out, d_state, cu_seqlens=kind.indices(offsets))
    for n in (0, 3, 4):
        rows, own = slice(*offsets[n : n + 2]), slice(n, n + 1)
        alone = (x.cut(rows.start, rows.stop), state[own], d_out[:, rows], d_state[own])
        expected = results(function, *alone, cu_seqlens=kind.indices([0, rows.stop - rows.start]))
        assert_same_results([y[own] if i in (1, 7) else y[:, rows] for i, y in enumerate(packed)], expected)


@one_kind
def test_dense_views_and_absent_states(kind):
    x = tokens(kind, RULES[0], 170, batch=2).cut(0, 150)
    o, state = isodelta.gated_delta_rule(*x, output_final_state=True, state_v_first=True, split_time=64)
    packed = run(x.map(lambda y: y.flatten(0, 1)[None]), [0, 150, 300], split_time=64)
    assert_same_results((o.flatten(0, 1)[None], state.mT), packed)
    assert_same_bits(isodelta.gated_delta_rule(*x, split_time=64)[0], o)


@one_kind
def test_a_fixed_length_is_free_of_heads_and_later_tokens(kind):
    x = tokens(kind, RULES[0], 300)
    whole, _ = run(x, split_time=128)
    assert_same_bits(run(x.cut(0, 201), split_time=128)[0], whole[:, :201])
    one = x._replace(v=x.v[:, :, 1:], g=x.g[:, :, 1:], beta=x.beta[:, :, 1:])
    assert_same_bits(run(one, split_time=128)[0], whole[:, :, 1:])
    assert_same_bits(whole[:, :128], run(x)[0][:, :128])


def test_true_cuts_only_long_sequences(device):
    kind = Kind(device, torch.bfloat16, 128, 128) if device.type == "cuda" else Kind(device, torch.float32, 16, 16)
    x, offsets = tokens(kind, RULES[0], 9000), [0, 4095, 9000]
    (o, state), (serial_o, serial_state) = run(x, offsets, split_time=True), run(x, offsets)
    assert_same_results((o[:, :4095], state[0]), (serial_o[:, :4095], serial_state[0]))
    assert not torch.equal(o, serial_o) and relative_error(o, serial_o) < 0.005
    assert_same_results((o[:, 4095:], state[1:]), run(x.cut(4095, 9000), split_time=True))


@one_kind
def test_fused_gates_and_raw_keys(kind):
    x = kind.tokens(200, 1, 2).with_unit_rows()
    x = x._replace(g=torch.randn_like(x.g), beta=torch.randn_like(x.g))
    found = []
    for function, setting in [(isodelta, {"split_time": 64}), (isodelta, {}), (isodelta.reference, {})]:
        parameters = [torch.full((2,), value, device=kind.device, requires_grad=True) for value in (-5.0, 0.5)]
        o, state = run(
            x, rule=function.gated_delta_rule, gates=isodelta.Gates(*parameters), normalize_qk=False, **setting
        )
        found.append((o, state, *torch.autograd.grad(o.float().square().sum(), parameters)))
    assert_as_accurate(*(y[:2] for y in found))
    assert all(relative_error(a, b) < 0.02 for a, b in zip(found[0][2:], found[2][2:], strict=True))


@one_kind
def test_a_reset_inside_a_segment(kind):
    x = tokens(kind, RULES[0], 260)
    x.g[:, 100] = -torch.inf
    a, b = (run(x, None, kind.states(1, 2), split_time=64) for _ in range(2))
    assert relative_error(a[0][:, 100:], b[0][:, 100:]) < 1e-6 and relative_error(a[1], b[1]) < 1e-6


@pytest.mark.parametrize("v_heads", [1, 9])
@pytest.mark.parametrize("beta", [1e-6, 0.5])
def test_a_million_tokens_without_decay(device, beta, v_heads):
    """The oracle would take minutes. With one key to a channel, each row of the state follows a scalar recurrence."""
    on_gpu = device.type == "cuda"
    size, length = (128, 2**20) if on_gpu else (16, 2**17)
    if on_gpu:
        needs_memory(8 if v_heads == 1 else 16)
    elif v_heads > 1:
        pytest.skip("only Hopper cuts at so many heads")
    k = torch.eye(size, dtype=torch.bfloat16, device=device).repeat(length // size, 1)[None, :, None]
    v, gate = torch.randn_like(k), torch.zeros(1, length, 1, device=device)
    first = torch.randn(1, 1, size, size, device=device)
    beta = 2 * beta * torch.rand_like(gate)
    strength = beta.view(-1, size, 1).double()
    kept, rows = 1 - strength, strength * v.view(-1, size, size)
    rows[0] += kept[0] * first[0, 0]
    for span in (2**i for i in range(len(rows).bit_length() - 1)):
        rows[span:] += kept[span:] * rows[:-span]
        kept[span:] = kept[span:] * kept[:-span]
    exact = rows.view(v.shape), rows[-1][None, None]
    x = Tokens(k, k, *(y.repeat_interleave(v_heads, 2) for y in (v, gate, beta)))
    options = {"state": first.repeat(1, v_heads, 1, 1), "scale": 1.0, "normalize_qk": False}
    found = (run(x, split_time=setting, **options) for setting in (True, False))
    assert_as_accurate(*((o[:, :, -1:], state[:, -1:]) for o, state in found), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 64])
def test_a_million_weak_writes_erase_enough(size):
    """With random keys. Without values, the state is the initial one times a product of chunks' matrices."""
    needs_memory(8)
    k, first = torch.randn(1, 2**20, 1, size, device="cuda").bfloat16(), torch.randn(1, 1, size, size, device="cuda")
    unit = torch.nn.functional.normalize(k.double(), dim=3).view(-1, 64, size)
    solved = torch.linalg.solve_triangular(1e-4 * unit @ unit.mT, 1e-4 * unit, upper=False, unitriangular=True)
    matrices = torch.eye(size, device="cuda") - unit.mT @ solved
    while len(matrices) > 1:
        matrices = matrices[1::2] @ matrices[::2]
    gate = torch.zeros(k.shape[:3], device="cuda")
    x, options = (k, k, torch.zeros_like(k), gate, gate + 1e-4), {"initial_state": first, "output_final_state": True}
    split, serial = (isodelta.gated_delta_rule(*x, split_time=setting, **options)[1] for setting in (True, False))
    assert relative_error(split, exact := matrices @ first.double()) <= 1.1 * relative_error(serial, exact)


@pytest.mark.parametrize(("value", "error"), [(100, ValueError), (0, ValueError), (-64, ValueError), (None, TypeError)])
def test_bad_settings(value, error):
    with pytest.raises(error, match="split_time"):
        run(Kind(torch.device("cpu"), torch.float32, 16, 16).tokens(8), split_time=value)


def test_bad_offsets_give_nan(gpu_kind):
    (x, state, d_out, d_state), _ = problem(gpu_kind, RULES[0], [140, 100, 60])
    function = functools.partial(results, isodelta.gated_delta_rule, x, state, d_out, d_state, split_time=64)
    good, bad = (function(cu_seqlens=gpu_kind.indices([0, 140, end, 300])) for end in (240, 10**6))
    for i, (a, b) in enumerate(zip(good, bad, strict=True)):
        a, b, sound = (a, b, 1) if i in (1, 7) else (a[0], b[0], 140)
        assert_same_bits(b[:sound], a[:sound])
        assert b[sound:].isnan().all()


def test_the_kernels_table_is_the_hosts(gpu_kind):
    draw = random.Random(0)
    for count in (5,) if INTERPRETED else (1, 2, 7, 300):
        offsets = [5 + x for x in offsets_of(draw.choice([0, 1, 64, 129, draw.randrange(3000)]) for _ in range(count))]
        x = gpu_kind.indices([0]).expand(1, offsets[-1] + 9, 1, 1)
        call = Call(x, x, x, x, x, x, 1.0, True, GateForm(), gpu_kind.indices(offsets))
        for rule in (segments.Rule(64, 64, 2**20), segments.Rule(500, 128, 5, 1500), segments.Rule(0, 256, 1), LED):
            table = segments.cut(call, rule)
            expected = segments.Segments(*(torch.empty_like(y, device="cpu") for y in table))
            segments._fill(expected, offsets, rule)
            assert [y.tolist() for y in table[:-1]] == [y.tolist() for y in expected[:-1]]


@pytest.mark.parametrize("size", [24, 128])
def test_a_change_of_basis_is_undone_exactly(gpu_kind, size):
    from isodelta._delta.split import gpu

    maps = torch.eye(size + 3, device=gpu_kind.device)[3:].repeat(2, 1, 1, 1)
    gpu.mix(mixed := maps.clone(), undo=False)
    assert (mixed.abs().sum(3) == (8 if size == 24 else 64)).all() and not mixed[..., :3].any()
    gpu.mix(mixed, undo=True)
    assert torch.equal(mixed, maps)


@pytest.mark.parametrize("wide", [False, True])
def test_products_in_the_scan(kind, wide):
    """Two chains, of six rows and of one."""
    chains, (key_dim, value_dim) = kind.indices([[0, 5, 1], [6, 0, 6]]), kind[2:4]
    extra = wide * key_dim
    maps = torch.randn(6, 2, key_dim, value_dim + key_dim, device=kind.device) / key_dim**0.5
    constants, matrices = maps[1:].double().split((value_dim, key_dim), 3)
    start = torch.randn(2, 2, value_dim + extra, key_dim, device=kind.device).mT
    x = kind.tokens(1)
    path = ops.routines_of(Call(*x, x.v, 1.0, True, GateForm()))
    path.advance(maps, chains, states := start[[0] * 6 + [1]].contiguous())
    exact = [start[0].double()]
    for matrix, constant in zip(matrices, constants, strict=True):
        exact.append(matrix @ exact[-1] + torch.nn.functional.pad(constant, (0, extra)))
    assert relative_error(states, torch.stack([*exact, start[1]])) < (bound := 1e-5 if path.maps else 2e-6)

    exact = (d_states := kind.states(7, 2)).double()
    for r in reversed(range(5)):
        exact[r] += matrices[r].mT @ exact[r + 1]
    path.retreat(maps, chains, d_states)
    assert relative_error(d_states, exact) < bound


@one_kind
def test_the_backward_leaves_what_the_forward_kept(kind, monkeypatch):
    """It finds no maps again, and can run twice."""
    x = tokens(kind, RULES[0], 200).map(torch.Tensor.requires_grad_)
    o, _ = run(x, None, kind.states(1, 2).requires_grad_(), split_time=64)
    monkeypatch.setattr(passes, "find_maps", None)
    assert_same_results(*(torch.autograd.grad(o, x, o.detach(), retain_graph=True) for _ in range(2)))


@one_kind
def test_traces_whole(kind):
    arguments, offsets = problem(kind, RULES[0], [150, 20])
    function = functools.partial(isodelta.gated_delta_rule, cu_seqlens=kind.indices(offsets), split_time=64)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_results(results(compiled, *arguments), results(function, *arguments))


@pytest.mark.gpu
def test_a_graph_replays_with_other_offsets(gpu_kind):
    x, offsets = tokens(gpu_kind, RULES[0], 500), gpu_kind.indices([0, 100, 500, 500])
    for _ in range(3):
        run(x, offsets, split_time=64)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run(x, offsets, split_time=64)
    offsets.copy_(gpu_kind.indices([0, 1, 330, 460]))
    graph.replay()
    assert_same_results(replayed, run(x, offsets, split_time=64))


@pytest.mark.skipif(torch.cuda.is_available() or INTERPRETED, reason="the GPU runs these itself")
def test_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    names = "kernels_table or (basis and fp32) or (in_the_scan and True and fp32)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", names]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:]


@pytest.mark.parametrize(("target", "key_dim"), [("sm_86", 160), ("gfx942", 40)])
def test_kernels_compile(target, key_dim, monkeypatch):
    pytest.importorskip("triton")
    from offline import compiling_for

    from isodelta._delta.split import gpu

    monkeypatch.setattr(segments, "on_gpu", lambda _: True)
    x, states = torch.empty(1, 200, 1, 1), torch.empty(4, 1, key_dim, 32)
    with compiling_for(target) as kernels:
        table = segments.cut(Call(x, x, x, x, x, x, 1.0, True, GateForm(), torch.tensor([0, 9])), segments.filling(1))
        maps = torch.empty(3, 1, key_dim, 32 + key_dim)
        for back in (False, True):
            scan.run(maps, table.chains, states, back)
        gpu.mix(maps, undo=True)
        segments.gather(states, states, table.own_slots, table.map_slots)
    assert len(kernels) == 5 and all(kernel.metadata.shared <= 2**16 for kernel in kernels)
