"""A token's output depends on its own sequence up to that token, and on nothing else."""

import random

import pytest
import torch
from compare import assert_same_bits
from delta.cases import Kind, Tokens, assert_accurate, assert_as_alone, assert_same_results, offsets_of, run

import isodelta


def test_repeated_runs(any_kind):
    x, state = any_kind.tokens(700), any_kind.states(2)
    first = run(x, [0, 500, 700], state)
    for _ in range(3):
        assert_same_results(run(x, [0, 500, 700], state), first)


@pytest.mark.parametrize(("batch", "heads", "v_heads"), [(1, 2, 8), (1, 16, 32), (1, 16, 64), (4, 16, 64)])
def test_repeated_runs_on_two_busy_streams(gpu_kind, batch, heads, v_heads):
    x, state = gpu_kind.tokens(batch * 4096, heads, v_heads), gpu_kind.states(batch, v_heads)
    offsets = gpu_kind.indices(offsets_of([4096] * batch))
    first, noise = run(x, offsets, state), torch.randn(2048, 2048, device=gpu_kind.device)
    streams, differs = [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for i in range(100):
        torch.mm(noise, noise)
        with torch.cuda.stream(streams[i % 2]):
            differs += [(a != b).any() for a, b in zip(run(x, offsets, state), first, strict=True)]
    torch.cuda.synchronize()
    assert not torch.stack(differs).any()


@pytest.mark.parametrize("size", [(128, 128), (24, 40), (256, 512)], ids=str)
@pytest.mark.parametrize("v_heads", [1, 2, 5])
def test_cpu_threads(size, v_heads):
    kind = Kind(torch.device("cpu"), torch.float32, *size)
    x, state, before = kind.tokens(230, 1, v_heads), kind.states(2, v_heads), torch.get_num_threads()
    gates = isodelta.Gates(torch.randn(v_heads) - 3, torch.randn(v_heads))
    try:
        results = []
        for threads in (1, 2, 3, 8):
            torch.set_num_threads(threads)
            results.append(run(x, [0, 161, 230], state, gates=gates))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_same_results(result, results[0])


def test_matmul_precision_setting(device):
    x = Kind(device, torch.float32, 24, 40).tokens(200)
    expected = run(x)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_same_results(run(x), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_alone_or_among_others(any_kind):
    offsets = offsets_of([random.Random(n).randrange(90) for n in range(40)] + [200] + [17] * 23)
    x, state = any_kind.tokens(offsets[-1]), any_kind.states(64)
    assert_as_alone(x, offsets, state, run(x, offsets, state), [0, 39, 40, 63])


@pytest.mark.parametrize("length", [1, 128, 200])
def test_dense_or_packed(kind, length):
    x, state = kind.tokens(length, batch=3), kind.states(3)
    o, final = isodelta.gated_delta_rule(*x, initial_state=state, output_final_state=True)
    packed = run(x.map(lambda t: t.flatten(0, 1)[None]), offsets_of([length] * 3), state)
    assert_same_results((o.flatten(0, 1)[None], final), packed)


def test_no_state_or_a_zero_one(kind):
    x = kind.tokens(200)
    x.beta[:, :3] = 0  # exact zeros, whose signs must agree too
    o, final = isodelta.gated_delta_rule(*x)
    assert final is None
    assert_same_bits(o, run(x)[0])


def test_state_layout(kind):
    x, state = kind.tokens(200), kind.states(2)
    o, final = run(x, [0, 70, 200], state.mT.contiguous(), state_v_first=True)
    assert final.is_contiguous()
    assert_same_results((o, final.mT), run(x, [0, 70, 200], state))


def test_dtypes_of_equal_values(kind):
    x, state = kind.tokens(200), kind.states(2).bfloat16()
    narrow = x._replace(g=x.g.bfloat16(), beta=x.beta.half())
    wide = x._replace(g=narrow.g.float(), beta=narrow.beta.float())
    expected = run(wide, [0, 70, 200], state.float())
    assert_same_results(run(narrow, kind.indices([0, 70, 200], torch.int64), state), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_other_heads(kind, fused):
    x, state = kind.tokens(200, 3, 6), kind.states(1, 6)
    a_log, dt_bias = torch.randn(2, 6, device=kind.device) - 1
    if fused:
        x = x._replace(g=x.g.to(kind.dtype), beta=x.beta.to(kind.dtype))

    def shard(keys, values):
        part = Tokens(*(t[:, :, keys] for t in x[:2]), *(t[:, :, values] for t in x[2:]))
        gates = isodelta.Gates(a_log[values], dt_bias[values]) if fused else None
        return run(part, None, state[:, values], gates=gates)

    o, final = shard(slice(None), slice(None))
    for keys, values in ((slice(1, 3), slice(2, 6)), (slice(2, 3), slice(5, 6))):
        assert_same_results(shard(keys, values), (o[:, :, values], final[:, values]))


def test_keys_repeated_up_to_the_value_heads(any_kind):
    x = any_kind.tokens(200, 2, 6)
    assert_same_results(run(x._replace(q=x.q.repeat_interleave(3, 2), k=x.k.repeat_interleave(3, 2))), run(x))


def test_later_tokens(any_kind):
    x, state = any_kind.tokens(140), any_kind.states(1)
    o, _ = run(x, None, state)
    for length in (1, 7, 16, 33, 63, 64, 65, 100, 129):
        assert_same_bits(run(x.cut(0, length), None, state)[0], o[:, :length])


def test_later_tokens_of_other_magnitudes(any_kind):
    """No scale may be taken from a whole tile."""
    x = any_kind.tokens(128)
    x.beta[:, :90] *= 1e-4
    other = x.map(torch.clone)
    other.q[:, 90:] *= 100
    other.k[:, 90:] *= 0.01
    other.v[:, 90:] *= 100
    other.g[:, 100], other.beta[:, 90:] = -torch.inf, 2
    assert_same_bits(run(other, scale=10.0)[0][:, :90], run(x, scale=10.0)[0][:, :90])


def test_grad_mode(kind):
    x = kind.tokens(100)
    tracked = run(x.map(lambda t: t.clone().requires_grad_()))
    assert tracked[0].requires_grad
    assert_same_results(tracked, run(x))
    with torch.inference_mode():
        assert_same_results(run(x.map(torch.clone)), tracked)


def test_cuts_at_multiples_of_64(any_kind):
    x, state = any_kind.tokens(500), any_kind.states(1)
    whole, pieces = run(x, None, state), []
    for start, end in ((0, 64), (64, 64), (64, 256), (256, 448), (448, 500)):
        o, state = run(x.cut(start, end), None, state)
        pieces.append(o)
    assert_same_results((torch.cat(pieces, 1), state), whole)


@pytest.mark.parametrize("seed", range(6))
def test_random_ragged_batches(any_kind, seed):
    draw = random.Random(seed)
    heads = draw.randint(1, 3)
    v_heads = heads * draw.randint(1, 3)
    lengths = [draw.choice([0, 1, 63, 64, 65, 128, draw.randrange(300)]) for _ in range(draw.randint(1, 8))]
    lead = draw.choice([0, draw.randrange(100)])
    offsets = [lead + offset for offset in offsets_of([*lengths, draw.randrange(40, 200)])]
    x = any_kind.tokens(offsets[-1] + draw.choice([0, draw.randrange(100)]), heads, v_heads)
    state = any_kind.states(len(offsets) - 1, v_heads)
    assert_accurate(x, offsets, state)
    assert_as_alone(x, offsets, state, run(x, offsets, state))


def test_hundreds_of_short_sequences(kind):
    draw = random.Random(0)
    count = 1100 if kind.device.type == "cuda" else 300
    offsets = offsets_of([draw.choice([0, 1, 1, 2, 5, 30, 70]) for _ in range(count)])
    x, state = kind.tokens(offsets[-1], 1, 2), kind.states(count, 2)
    assert_as_alone(x, offsets, state, run(x, offsets, state))


@pytest.mark.parametrize(
    ("lengths", "heads", "v_heads"),
    [
        ([9000], 2, 8),
        ([9000], 16, 32),
        ([5000], 16, 48),
        ([3000, 2000], 16, 32),
        ([1200, 1190, 1216, 1230, 1100, 1201, 500], 16, 48),
        ([6151, 37, 2980, 411, 1, 3333, 1290, 64, 905, 1212], 4, 16),
        ([6151, 37, 2980, 411, 1, 3333, 1290, 64, 905, 1212], 16, 64),
        ([700] * 133, 1, 1),
        ([300], 150, 300),
    ],
    ids=lambda value: f"{len(value)}x{max(value)}" if isinstance(value, list) else None,
)
def test_any_number_of_streams(gpu_kind, lengths, heads, v_heads):
    """The schedule follows the load, from far fewer streams than SMs to far more. The bits do not."""
    offsets, group = offsets_of(lengths), v_heads // heads
    x, state = gpu_kind.tokens(offsets[-1], heads, v_heads), gpu_kind.states(len(lengths), v_heads)
    o, final = run(x, offsets, state)
    for head in range(heads):
        values = slice(head * group, (head + 1) * group)
        part = Tokens(*(t[:, :, head : head + 1] for t in x[:2]), *(t[:, :, values] for t in x[2:]))
        assert_as_alone(part, offsets, state[:, values], (o[:, :, values], final[:, values]))
