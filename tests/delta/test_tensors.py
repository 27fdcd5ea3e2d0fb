"""Any valid tensor works: views of every sort, empty inputs, padding and sizes past 32 bits."""

import pytest
import torch
from compare import assert_same_bits
from delta.cases import Tokens, assert_as_alone, assert_same_results, needs_memory, offsets_of, peak_bytes, run

import isodelta


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def with_gaps(x, gap=8):
    return x.new_empty(*x.shape[:-1], x.shape[-1] + gap)[..., : x.shape[-1]].copy_(x)


def with_odd_gaps(x):
    return with_gaps(x, 3)


def every_other(x):
    return x.new_empty(*x.shape, 2)[..., 0].copy_(x)


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim > 2 else x


def channels_first(x):
    """As a depthwise convolution leaves them."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


def from_one_projection(x):
    """The same values as slices of two fused projections."""
    rows = torch.cat([t.flatten(2) for t in x[:3]], 2).split([t[0, 0].numel() for t in x[:3]], 2)
    gates = torch.cat(x[3:], 2).chunk(2, 2)
    return Tokens(*(part.view(t.shape) for part, t in zip(rows, x, strict=False)), *gates)


@pytest.mark.parametrize("view", [misaligned, with_gaps, with_odd_gaps, every_other, heads_first, channels_first])
def test_any_strides(kind, view):
    x, offsets, state = kind.tokens(200), kind.indices([0, 70, 200]), kind.states(2)
    assert_same_results(run(x.map(view), view(offsets), view(state)), run(x, offsets, state))


@pytest.mark.parametrize("name", Tokens._fields)
def test_each_input_has_its_own_strides(kind, name):
    x = kind.tokens(200)
    assert_same_results(run(x._replace(**{name: heads_first(getattr(x, name))})), run(x))


def test_strided_gate_parameters(kind):
    x, parameters = kind.tokens(100), torch.randn(2, 4, device=kind.device)
    x = x._replace(g=x.g.to(kind.dtype), beta=x.beta.to(kind.dtype))
    gates = isodelta.Gates(every_other(parameters[0]), misaligned(parameters[1]))
    assert_same_results(run(x, gates=gates), run(x, gates=isodelta.Gates(*parameters)))


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "tokens", "heads"])
def test_expanded_axes(kind, axis):
    x = kind.tokens(100, batch=2).map(lambda t: t.narrow(axis, 0, 1).expand_as(t))
    state = kind.states(1, 1).expand(2, 4, -1, -1)
    options = {"output_final_state": True}
    expected = isodelta.gated_delta_rule(*x.map(torch.Tensor.contiguous), initial_state=state.contiguous(), **options)
    assert_same_results(isodelta.gated_delta_rule(*x, initial_state=state, **options), expected)


@pytest.mark.parametrize(
    "view",
    [lambda t: t[:, 5:105], lambda t: t[::2], lambda t: t.transpose(0, 1).contiguous().transpose(0, 1)],
    ids=["part_of_time", "part_of_the_batch", "time_first"],
)
def test_batch_strides(kind, view):
    x = kind.tokens(120, batch=3).map(view)
    options = {"initial_state": kind.states(len(x.q)), "output_final_state": True}
    expected = isodelta.gated_delta_rule(*x.map(torch.Tensor.contiguous), **options)
    assert_same_results(isodelta.gated_delta_rule(*x, **options), expected)


def test_slices_of_a_fused_projection_are_not_copied(kind):
    x = kind.tokens(2048)
    views = from_one_projection(x)
    assert_same_results(run(views), run(x))
    assert peak_bytes(kind.device, lambda: run(views)) <= peak_bytes(kind.device, lambda: run(x))


def test_inputs_are_not_modified(any_kind):
    x, offsets, state = any_kind.tokens(128, 1, 1), any_kind.indices([0, 128]), any_kind.states(1, 1)
    before = [t.clone() for t in (*x, offsets, state)]
    run(x, offsets, state)
    assert_same_results((*x, offsets, state), before)


def test_empty_sequences_pass_their_state_on(any_kind):
    offsets = [0, 0, 70, 70, 71, 71]
    x, state = any_kind.tokens(71), any_kind.states(5)
    results = run(x, offsets, state)
    assert_same_bits(results[1][::2], state[::2])
    assert_as_alone(x, offsets, state, results)


@pytest.mark.parametrize(
    ("batch", "length", "offsets"),
    [(1, 0, [0, 0]), (1, 0, [0]), (1, 9, [0]), (1, 9, [4, 4]), (2, 0, None), (0, 9, None)],
)
@pytest.mark.parametrize("stateful", [False, True])
def test_no_tokens(kind, batch, length, offsets, stateful):
    x, state = kind.tokens(length, batch=batch), kind.states(len(offsets) - 1 if offsets else batch)
    options = {"cu_seqlens": offsets and kind.indices(offsets), "initial_state": state if stateful else None}
    results = isodelta.gated_delta_rule(*x, output_final_state=True, **options)
    assert_same_results(results, (torch.zeros_like(x.v), state if stateful else torch.zeros_like(state)))


@pytest.mark.parametrize(("length", "offsets"), [(128, [0, 50, 100]), (3000, [700, 750, 900])])
def test_rows_outside_the_offsets_are_zero(any_kind, length, offsets):
    x, state = any_kind.tokens(length), any_kind.states(2)
    outside = torch.ones(length, dtype=torch.bool, device=any_kind.device)
    outside[offsets[0] : offsets[-1]] = False
    for t in x:
        t[:, outside] = torch.nan
    results = run(x, offsets, state)
    assert_same_bits(results[0][:, outside], torch.zeros_like(x.v[:, outside]))
    assert_as_alone(x, offsets, state, results)


@pytest.mark.parametrize("name", [*Tokens._fields, "state"])
def test_nan_stays_in_its_sequence_and_shows_there(any_kind, name):
    offsets = [0, 37, 100, 170]
    x, state = any_kind.tokens(170), any_kind.states(3)
    (state[1] if name == "state" else getattr(x, name)[:, 37:100]).fill_(torch.nan)
    results = run(x, offsets, state)
    assert results[0][:, 37:100].isnan().all()
    assert_as_alone(x, offsets, state, results, [0, 2])
    assert results[0][:, :37].isfinite().all() and results[0][:, 100:].isfinite().all()


def test_nan_stays_in_its_head(kind):
    x = kind.tokens(100)
    o, final = run(x)
    x.q[:, :, 1], x.k[:, :, 1], x.v[:, :, 1], x.g[:, :, 1], x.beta[:, :, 1] = 5 * [torch.nan]
    damaged_o, damaged_final = run(x)
    assert_same_results((damaged_o[:, :, 0], damaged_final[:, 0]), (o[:, :, 0], final[:, 0]))


@pytest.mark.parametrize(
    ("lengths", "heads", "v_heads"),
    [([32768], 2, 8), ([2048], 16, 32), ([3] * 100, 4, 16), ([2500, 1, 700, 64], 16, 16)],
    ids=["long", "wide", "short", "ragged"],
)
def test_scratch_is_bounded(kind, lengths, heads, v_heads):
    if kind.device.type == "cuda":
        lengths = lengths * 4 if len(lengths) > 1 else [lengths[0] * 4]
    x, state = kind.tokens(sum(lengths), heads, v_heads), kind.states(len(lengths), v_heads)
    offsets = kind.indices(offsets_of(lengths))
    scratch = peak_bytes(kind.device, lambda: run(x, offsets, state)) - x.v.nbytes - state.nbytes
    assert 0 <= scratch <= max(x.v.nbytes, 32 * 2**20)


@pytest.mark.parametrize("packed", [False, True])
def test_more_than_2_to_the_31_elements(gpu_kind, packed):
    """Wrapped offsets mostly give finite values, so the last sequence is compared with itself alone."""
    needs_memory(20)
    batch, length, heads = 2**31 // (16384 * 64 * gpu_kind.value_dim) + 2, 16384, 64
    v = torch.randn(batch, length, heads, gpu_kind.value_dim, dtype=gpu_kind.dtype, device=gpu_kind.device)
    g = -torch.rand(batch, length, heads, device=gpu_kind.device) / 16
    k = v[..., : gpu_kind.key_dim]
    x, state = Tokens(k, k, v, g, -16 * g), gpu_kind.states(batch, heads)
    if packed:
        o, final = run(x.map(lambda t: t.flatten(0, 1)[None]), offsets_of([length] * batch), state)
    else:
        o, final = isodelta.gated_delta_rule(*x, initial_state=state, output_final_state=True)
    alone = run(x.map(lambda t: t[-1:].clone()), None, state[-1:])
    assert_same_results((o[-1:, -length:], final[-1:]), alone)
    del x, k, v, o
    torch.cuda.empty_cache()


@pytest.mark.parametrize("axis", [1, 2], ids=["tokens", "heads"])
def test_strides_that_reach_past_2_to_the_31(gpu_kind, axis):
    needs_memory(8)
    x = gpu_kind.tokens(40, 4, 4)
    strides = [0, 1024, 256, 1]
    strides[axis] = (2**31 // (x.v.shape[axis] - 1) // 1024 + 1024) * 1024
    if axis == 2:
        strides[1] = 256
    memory = x.v.new_empty(strides[axis] * (x.v.shape[axis] - 1) + 2**20)
    q, k, v = (memory.as_strided(t.shape, strides, i * 2**16).copy_(t) for i, t in enumerate(x[:3]))
    assert_same_results(run(x._replace(q=q, k=k, v=v)), run(x))
