"""Repeated calls skip their Python. The recorder is tested anywhere with a launcher that moves bytes."""

import ctypes
import dataclasses
import threading

import pytest
import torch
from compare import assert_same_bits, lazily_negated, without_memory
from rowtools import kernels_on_cpu_tensors, needs_triton
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten

import isodelta
from isodelta._core import library, plans
from isodelta._core.plans import tape
from isodelta._tools import workloads
from isodelta.compat import flashinfer, sglang, vllm


def move(arguments):
    ctypes.memmove(*arguments)


def launch(target, source):
    arguments = [target.data_ptr(), source.data_ptr(), source.numel() * source.element_size()]
    plans.note(move, arguments)
    move(arguments)
    return target


@pytest.fixture
def planned(monkeypatch):
    """Gives the planned function a count of how often its body ran."""
    monkeypatch.setattr(plans, "_on_gpu", lambda _: True)
    monkeypatch.setattr(plans.recorder, "current_device", lambda: -1)
    monkeypatch.setattr(plans.replay, "allocate", lambda *form: torch.empty_strided(*form[:2], dtype=form[2]))

    def decorate(function):
        @plans.planned
        def counted(*arguments, **keywords):
            counted.runs += 1
            return function(*arguments, **keywords)

        counted.runs = 0
        return counted

    return decorate


@pytest.mark.parametrize("step", ["none", "before", "view", "after"])
def test_a_call_with_autograd_skips_its_checks_if_they_are_all(planned, step):
    @planned
    def call(x, factor):
        operand = {"before": lambda: x + 0, "view": lambda: x[:]}.get(step, lambda: x)()
        result = plans.hand_over(torch.mul, operand, factor)
        return result.add_(0) if step == "after" else result

    for factor in (2.0, 2.0, 2.0, 2.0, 3.0):
        call(x := torch.randn(4, requires_grad=True), factor).sum().backward()
        assert x.grad.tolist() == [factor] * 4
    assert call.runs == (3 if step == "none" else 5)


@pytest.mark.parametrize("lazy", [lazily_negated, without_memory])
def test_a_plan_serves_no_tensor_whose_memory_lacks_its_values(planned, lazy):
    @planned
    def call(x):
        return launch(x.new_empty(4), x.clone() if library.needs_dispatch(x) else x)

    for x in torch.randn(4, 4):
        assert torch.equal(call(x), x)
    assert call.runs == 2
    for x in map(lazy, torch.randn(4, 4)):
        assert torch.equal(call(x), x.clone())


def test_autograd_learns_of_a_write_in_a_replay(planned):
    @planned
    def call(target, source):
        plans.will_write(result := target[1:], None)
        return launch(result, source)

    for target, source in torch.randn(4, 2, 4):
        target, source = target.clone(), source[1:].clone()
        call(target, source)
        assert (target._version, source._version) == (1, 0)
    assert call.runs == 2


@dataclasses.dataclass
class Holder:
    x: torch.Tensor


def test_views_results_and_nested_arguments_follow_the_new_tensors(planned):
    @planned
    def call(holder, pair, *, out):
        fresh = launch(holder.x.new_empty(6), holder.x[1:].view(2, 3))
        launch(out[2:], pair[1].unsqueeze(0))
        return fresh.view(2, 3).T, None, (out, out[3:], fresh[1:3])

    for _ in range(5):
        x, y, out = torch.randn(7), torch.randn(3), torch.zeros(9)[4:]
        turned, nothing, (same, tail, part) = call(Holder(x), (1, y), out=out)
        assert torch.equal(turned, x[1:].view(2, 3).T) and torch.equal(part, x[2:4]) and nothing is None
        assert same is out and out.tolist() == [0, 0, *y.tolist()] and tail.data_ptr() == out[3:].data_ptr()
    assert call.runs == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x.view(2, 8), y, 1),
        lambda x, y: (x.T, y, 1),
        lambda x, y: (x.view(torch.int32), y, 1),
        lambda x, y: (torch.zeros(17)[1:].view(4, 4), y, 1),
        lambda x, y: (x.requires_grad_(), y, 1),
        lambda x, y: (x._neg_view(), y, 1),
        lambda x, y: (x.to_sparse(), y, 1),
        lambda x, y: (x, x, 1),
        lambda x, y: (x, None, 1),
        lambda x, y: (x, 3, 1),
        lambda x, y: (x, torch.nn.Parameter(y, False), 1),
        lambda x, y: (x, y, 2),
        lambda x, y: (x, y, True),
        lambda x, y: (x, y, 1.0),
        lambda x, y: (x, y, object()),
    ],
)
def test_any_other_call_runs_as_written(planned, change):
    call = planned(lambda x, y, option: None if x.is_sparse else launch(torch.empty(16), x))
    x, y = torch.randn(4, 4), torch.randn(4, 4)
    for _ in range(4):
        call(x, y, 1)
    assert call.runs == 2
    call(*change(x, y))
    assert call.runs == 3


@pytest.mark.parametrize(
    "under",
    [
        lambda call, x: make_fx(lambda x: call(x))(x),
        lambda call, x: torch.func.vmap(lambda y: (call(x), y)[1])(x),
        lambda call, x: torch.no_grad()(call)(x),
        lambda call, x: torch.autocast("cpu")(call)(x),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_mode_sees_the_call_as_written(planned, under):
    plain, x = [True], torch.randn(4)
    call = planned(lambda x: launch(torch.empty(4), x) if plain else x + 1)
    for _ in range(3):
        call(x)
    plain.clear()
    under(call, x)
    assert call.runs == 3


def test_tensors_that_were_one_may_part(planned):
    call = planned(lambda x, y: launch(torch.empty(4), y))
    x, y = torch.randn(2, 4)
    for first, second in [(x, x)] * 3 + [(y, y)] + [(x, y)] * 3:
        assert torch.equal(call(first, second), second)
    assert call.runs == 3


def test_calls_in_a_cycle_try_one_plan_each(planned, monkeypatch):
    call, x, tried = planned(lambda x: launch(torch.empty(4), x)), torch.randn(16), []
    finish = plans.replay.Writer.finish

    def counting(*arguments):
        plan = finish(*arguments)
        return lambda *call: (tried.append(None), plan(*call))[1]

    monkeypatch.setattr(plans.replay.Writer, "finish", counting)
    for _ in range(4):
        tried.clear()
        assert all(torch.equal(call(x[i : i + 4]), x[i : i + 4]) for i in range(4))
    assert len(tried) == 4


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: launch(torch.empty(4), x).add_(1),
        lambda x: launch(torch.empty(4), x.T.contiguous()),
        lambda x: launch(torch.empty(4), x[torch.empty(0, dtype=torch.int64)]),
        lambda x: launch(torch.empty(4), OUTSIDE),
        lambda x: (launch(torch.empty(4), x), x.tolist())[0],
        lambda x: (launch(torch.empty(4), x), torch.empty(1).data_ptr())[0],
        lambda x: (launch(torch.empty(4), x), plans.refuse()),
        lambda x: (launch(torch.empty(4), x), OUTSIDE),
        lambda x: torch.empty(4),
    ],
)
def test_a_call_that_does_anything_else_is_never_skipped(planned, body):
    call = planned(body)
    for _ in range(4):
        call(torch.randn(2, 2))
    assert call.runs == 4


def test_a_plan_holds_only_under_its_settings(planned):
    rows = []
    call = planned(lambda x: launch(torch.empty(4), x[plans.setting(rows.__len__)]))
    x = torch.randn(2, 4)
    for row in (0, 0, 0, 1, 1, 0, 1):
        rows[:] = [None] * row
        assert torch.equal(call(x), x[row])
    assert call.runs == 3


def test_an_error_or_another_thread_leaves_no_trace(planned):
    failures = [False, True, False]

    @planned
    def call(x):
        other = threading.Thread(target=plans.note, args=(pytest.fail, []))
        other.start()
        other.join()
        if failures.pop(0):
            raise MemoryError
        return launch(torch.empty(4), x)

    call(x := torch.randn(4))
    with pytest.raises(MemoryError):
        call(x)
    assert all(torch.equal(call(x), x) for _ in range(3)) and call.runs == 3


@pytest.mark.parametrize("reads", [False, True])
def test_a_tape_follows_its_tensors_unless_it_reads_a_value(reads, monkeypatch):
    def body(x, y, out):
        runs.append(None)
        scratch = (x[1:].double() * y[:3]).sin().add_(x.sum().item() if reads else 1)
        out[:3] = scratch

    monkeypatch.setattr(tape, "_tapes", {})
    runs = []
    for turn in range(5):
        x, y, out, expected = torch.randn(4, 4)
        y = x if turn < 2 else y
        tape.run(body, (x, y, out), "key")
        body(x, y, expected)
        assert_same_bits(out[:3], expected[:3])
    assert len(runs) == 5 + (5 if reads else 2)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("heads", "size", "lengths", "fused"),
    [((1, 1), 32, [64], False), ((1, 1), 24, [1], True), ((1, 2), 16, [40, 0, 3, 70], True), ((2, 2), 16, [32], False)],
    ids=str,
)
def test_small_calls_on_the_cpu_replay_with_the_same_bits(per_channel, dtype, heads, size, lengths, fused, monkeypatch):
    def results(seed):
        w = workloads.prefill(
            lengths, *heads, key_dim=size, value_dim=size, dtype=dtype, device="cpu", seed=seed, per_channel=per_channel
        )
        rule = isodelta.kimi_delta_attention if per_channel else isodelta.gated_delta_rule
        options = {"gates": isodelta.Gates(w.beta[0, 0], w.g[0, 0])} if fused else {"initial_state": w.state}
        return rule(w.q, w.k, w.v, w.g, w.beta, cu_seqlens=w.cu_seqlens, output_final_state=True, **options)

    monkeypatch.setattr(tape, "_tapes", {})
    expected = results(0)
    results(1)[0].fill_(torch.nan)
    monkeypatch.setattr("isodelta._delta.cpu.measure", pytest.fail)
    results(2)
    for actual, wanted in zip(results(0), expected, strict=True):
        assert_same_bits(actual, wanted)


def public_calls(seed, device="cuda"):
    """Each function with its arguments, which are new tensors every time."""
    torch.manual_seed(seed)
    half, slots = {"device": device, "dtype": torch.bfloat16}, torch.randperm(3, device=device).int()[:2]
    x, gate = torch.randn(2, 2, 3, 128, **half)
    weight, taps, kept = torch.randn(128, **half), torch.randn(128, 4, **half), torch.randn(3, 128, 3, **half)
    q, k, v = torch.randn(3, 2, 1, 2, 128, **half)
    (a, b), (A_log, bias) = torch.randn(2, 2, 1, 2, **half), torch.randn(2, 2, device=device)
    pool, video = torch.randn(3, 2, 128, 128, device=device), torch.randn(2, 1, 1, 2, 3, 2, 64, **half)
    yield isodelta.add_rms_norm, (x, gate, weight)
    yield isodelta.gated_rms_norm, (x, x, weight)
    yield isodelta.causal_conv1d, (x, taps)
    yield isodelta.rope_3d, (*video, isodelta.rope_3d_tables(1, 2, 3, 64, device=device))
    yield sglang.causal_conv1d_update, (x.mT, kept, taps, None, "silu", None, slots)
    yield vllm.causal_conv1d_update, (gate[:, 0], kept, taps, None, "silu", slots)
    yield flashinfer.gated_delta_rule_decode, (q, k, v, pool[1:], A_log, a, bias, b)
    yield sglang.fused_sigmoid_gating_delta_rule_update, (A_log, a, bias, 1, 20, q, k, v, b, pool, slots, None, True)
    narrow = q[..., :32], k[..., :32], v[..., :32], -a.abs(), b.sigmoid()
    yield sglang.chunk_gated_delta_rule, (*narrow, None, pool[..., :32, :32], slots)


@needs_triton
def test_public_functions_are_replayed(planned, monkeypatch):
    """The GPU paths' host code, with launches that do nothing. One torch operation in it would cost the replay."""
    from isodelta._delta.portable import config

    def note(launcher, grid, *arguments, **options):
        plans.note(len, [x.data_ptr() for x in arguments if isinstance(x, torch.Tensor)])

    monkeypatch.setattr("isodelta._core.launch.Launcher.__call__", note)
    monkeypatch.setattr("isodelta._delta.ops.choose_path", lambda *_: "portable")
    monkeypatch.setattr("isodelta._delta.pool.recurrent.uses_kernel", lambda _: True)
    monkeypatch.setattr("isodelta._delta.pool.checkpoints.uses_kernel", lambda _: True)
    monkeypatch.setattr(config, "gpu_of", lambda _: config.Gpu(8, 2**17, 100))
    q, g, slots = torch.randn(2, 1, 2, 32), torch.zeros(2, 1, 2), torch.arange(2)
    cache = isodelta.StateCache(2, 2, 2, 32, 32, dtype=q.dtype, device="cpu")
    calls = [*public_calls(0, "cpu"), (isodelta.gated_delta_rule, (q, q, q, g, g))]
    calls += [(cache.extend, (q, q, q, g, g, slots)), (cache.commit, (slots, slots))]
    calls += [(lambda x: isodelta.gated_delta_rule(x, q, q, g, g)[0].backward(q), [q.clone().requires_grad_()])]
    with kernels_on_cpu_tensors():
        for function, arguments in calls * 2:
            function(*arguments)
        monkeypatch.setattr("isodelta._core.checks.tensor", pytest.fail)  # a replay checks nothing
        monkeypatch.setattr(library, "is_plain", pytest.fail)
        for function, arguments in calls:
            function(*arguments)


@pytest.mark.gpu
def test_public_functions_replay_with_the_same_bits(monkeypatch):
    def results(seed, unwrap):
        found = [(unwrap(function)(*arguments), arguments) for function, arguments in public_calls(seed)]
        return [x for x in tree_flatten(found)[0] if isinstance(x, torch.Tensor)]

    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    expected = results(2, lambda function: function.__wrapped__)
    for seed in range(2):
        results(seed, lambda function: function)
    monkeypatch.setattr("isodelta._core.checks.shape", pytest.fail)  # a replay checks nothing
    for actual, wanted in zip(results(2, lambda function: function), expected, strict=True):
        assert_same_bits(actual.contiguous(), wanted.contiguous())


@pytest.mark.gpu
def test_checking_and_parity_mode_reach_a_planned_call(monkeypatch):
    x, taps = torch.randn(1, 3, 128, device="cuda").bfloat16(), torch.randn(128, 4, device="cuda").bfloat16()
    offsets = torch.tensor([0, 9], device="cuda", dtype=torch.int32)
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    for _ in range(3):
        isodelta.causal_conv1d(x, taps, cu_seqlens=offsets)
        isodelta.rms_norm(x, None)
    monkeypatch.setenv("ISODELTA_CHECK", "1")
    monkeypatch.setenv("ISODELTA_REQUIRE_FAMILY", "1")
    for _ in range(3):
        with pytest.raises(ValueError, match="cu_seqlens"):
            isodelta.causal_conv1d(x, taps, cu_seqlens=offsets)
        with pytest.raises(RuntimeError, match="no declared family"), isodelta.parity_mode():
            isodelta.rms_norm(x, None)
