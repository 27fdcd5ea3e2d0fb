"""Pools of states, checkpoints and output buffers, which engines reach through the adapters."""

import pytest
import torch
from compare import assert_same_bits, relative_error
from delta.cases import TOLERANCE, assert_same_results, oracle, run

from isodelta._delta import ops
from isodelta._delta.call import TILE, Call, GateForm

OFFSETS = [0, 70, 200, 200, 328]


def call(x, offsets, out=None, gates=None, **states):
    out = torch.full_like(x.v, torch.nan) if out is None else out
    if offsets is not None:
        offsets = torch.tensor(offsets, dtype=torch.int32, device=out.device)
    ops.run(Call(*x, out, x.k.shape[3] ** -0.5, True, gates or GateForm(), offsets, **states))
    return out


def call_on_pool(kind, x, offsets, pool, reads, writes=None):
    slots = {"initial_slots": kind.indices(reads), "final_slots": kind.indices(writes or reads)}
    return call(x, offsets, initial=pool, final=pool, **slots)


@pytest.mark.parametrize(("dtype", "v_first"), [(torch.float32, False), (torch.bfloat16, True)], ids=str)
def test_pool_with_gaps_is_updated_in_place(kind, dtype, v_first):
    x, slots = kind.tokens(328), [5, 0, 3, 2]
    size = 4 * kind.key_dim * kind.value_dim
    memory = torch.randn(7, size + 48, device=kind.device).to(dtype)
    memory[6] = torch.nan

    def pool_of(memory):
        shape = (7, 4, kind.key_dim, kind.value_dim)
        return memory[:, :size].view(7, 4, shape[3], shape[2]).mT if v_first else memory[:, :size].view(shape)

    expected = memory.clone()
    o, final = run(x, OFFSETS, pool_of(memory)[slots].float().contiguous())
    pool_of(expected)[slots] = final.to(dtype)
    assert_same_results((call_on_pool(kind, x, OFFSETS, pool_of(memory), slots), memory), (o, expected))


def test_reading_one_slot_and_writing_another(kind):
    x, pool = kind.tokens(328), kind.states(6)
    o, final = run(x, OFFSETS, pool[[1, 1, 0, 4]])
    expected = pool.clone()
    expected[[2, 5, 4]] = final[[0, 2, 3]]
    assert_same_results((call_on_pool(kind, x, OFFSETS, pool, [1, 1, 0, 4], [2, -1, 5, 4]), pool), (o, expected))


@pytest.mark.parametrize("packed", [False, True])
def test_negative_slot_means_no_request(kind, packed):
    x, pool = kind.tokens(4 * 70), kind.states(6)
    o, final = run(x, [0, 70, 140, 210, 280], pool[[0, 0, 0, 2]])
    expected = pool.clone()
    expected[[0, 2]] = final[[1, 3]]
    for start in (0, 140):
        o[:, start : start + 70] = 0
        for t in x:
            t[:, start : start + 70] = torch.nan
    if not packed:
        x = x.map(lambda t: t.view(4, 70, *t.shape[2:]))
    out = call_on_pool(kind, x, [0, 70, 140, 210, 280] if packed else None, pool, [-1, 0, -7, 2], [5, 0, -1, 2])
    assert_same_results((out.view(o.shape), pool), (o, expected))


def test_padding_touches_nothing_before_the_tensors(gpu_kind):
    """Hopper's tensor maps begin 64 tokens before a tensor. At this stride that is 8 GiB, where nothing is mapped."""
    x, pool = gpu_kind.tokens(3), gpu_kind.states(2)
    expected = call_on_pool(gpu_kind, x, [0, 1, 2, 3], pool.clone(), [-1, 0, 9])
    assert not expected[:, 0].any() and expected[:, 1].isfinite().all() and expected[:, 2].isnan().all()
    spread = {}
    for name in "qkv":
        rows = getattr(x, name)
        strides = (0, 2**26 if rows.is_cuda else 2**10, *rows.stride()[2:])
        spread[name] = torch.empty_strided(rows.shape, strides, dtype=rows.dtype, device=rows.device).copy_(rows)
    assert_same_bits(call_on_pool(gpu_kind, x._replace(**spread), [0, 1, 2, 3], pool, [-1, 0, 9]), expected)


def test_sliced_slots(kind):
    x, pool = kind.tokens(328), kind.states(13)
    o, final = run(x, OFFSETS, pool[1:5])
    numbers = kind.indices(range(13))
    assert_same_bits(
        call(x, OFFSETS, initial=pool, final=pool, initial_slots=numbers[1:5], final_slots=numbers[5::2]), o
    )
    assert_same_bits(pool[5::2], final)


@pytest.mark.parametrize("offsets", [[0, 70, 200, 200, 328], [5, 133, 197, 328], None], ids=str)
def test_checkpoints(kind, offsets):
    x = kind.tokens(328 if offsets else 3 * 130)
    bounds = offsets or [0, 130, 260, 390]
    count = len(bounds) - 1
    state, entries = kind.states(count), x.q.shape[1] // TILE + count
    rows = torch.randperm(entries).tolist()
    rows[1], rows[-2] = -1, entries
    checkpoints = kind.states(entries)
    expected = checkpoints.clone()
    for n in range(count):
        for tile in range((bounds[n + 1] - bounds[n]) // TILE + 1):
            if 0 <= (row := rows[bounds[n] // TILE + n + tile]) < entries:
                expected[row] = run(x.cut(bounds[n], bounds[n] + tile * TILE), None, state[n : n + 1])[1][0]
    o, final = run(x, bounds, state)
    states = {"initial": state, "final": torch.empty_like(state), "checkpoints": checkpoints}
    x = x if offsets else x.map(lambda t: t.view(3, 130, *t.shape[2:]))
    out = call(x, offsets, checkpoint_rows=kind.indices(rows), **states)
    assert_same_results((out.view(o.shape), states["final"], checkpoints), (o, final, expected))


@pytest.mark.parametrize(("start", "step"), [(8, 1), (3, 1), (0, 2)], ids=["gaps", "misaligned", "every_other"])
def test_strided_output_buffer(kind, start, step):
    x, state = kind.tokens(340), kind.states(4)
    memory = x.v.new_ones(1, 340, 4, 2 * kind.value_dim)
    columns, expected = slice(start, start + step * kind.value_dim, step), memory.clone()
    expected[..., columns] = run(x, OFFSETS, state)[0]
    call(x, OFFSETS, memory[..., columns], initial=state, final=torch.empty_like(state))
    assert_same_bits(memory, expected)


def test_linear_decay(kind):
    x, state = kind.tokens(328), kind.states(4)
    x.g[:, 30] = -torch.inf
    states = {"initial": state, "final": torch.empty_like(state)}
    out = call(x._replace(g=x.g.exp()), OFFSETS, gates=GateForm(linear=True), **states)
    assert relative_error(out, oracle(x, OFFSETS, state)[0]) <= TOLERANCE[kind.dtype]
    assert out.isfinite().all()


@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize(
    ("reads", "writes", "message"),
    [
        ([0, 6, 2, 3], [0, 1, 2, 3], r"initial state's slots\[1\] is 6; it must be below the number of slots, 6"),
        ([0, 1, 2, 3], [0, 1, 2, 9], r"final state's slots\[3\] is 9"),
        ([0, 1, 2, 3], [0, 1, 2, 1], r"final state's slots\[3\] repeats slot 1"),
    ],
)
def test_checking_names_a_bad_slot(kind, reads, writes, message):
    pool = kind.states(6)
    before = pool.clone()
    with pytest.raises(ValueError, match=message):
        call_on_pool(kind, kind.tokens(328), OFFSETS, pool, reads, writes)
    assert_same_bits(pool, before)


def guarded(x):
    """A copy of `x` in the middle of a larger allocation, and all of that allocation."""
    memory = torch.stack([torch.ones_like(x), x, torch.ones_like(x)])
    return memory[1], memory


@pytest.mark.parametrize(("read", "write"), [(6, 1), (1, 6), (2**31 - 1, 2**31 - 1)])
def test_unchecked_slot_past_the_pool(gpu_kind, read, write):
    x, (pool, memory) = gpu_kind.tokens(328), guarded(gpu_kind.states(6))
    o, final = run(x, OFFSETS, pool[:4])
    expected = memory.clone()
    expected[1, [0, 2, 3]] = final[[0, 2, 3]]
    out = call_on_pool(gpu_kind, x, OFFSETS, pool, [0, read, 2, 3], [0, write, 2, 3])
    assert out[:, 70:200].isnan().all()
    assert_same_results((out[:, :70], out[:, 200:], memory), (o[:, :70], o[:, 200:], expected))


def test_unchecked_slot_written_twice_harms_only_itself(gpu_kind):
    x, pool = gpu_kind.tokens(328), gpu_kind.states(6)
    o, final = run(x, OFFSETS, pool[:4])
    expected = torch.cat([pool[:2], final[2:], pool[4:5]])
    out = call_on_pool(gpu_kind, x, OFFSETS, pool, [0, 1, 2, 3], [5, 5, 2, 3])
    assert_same_results((out, pool[:5]), (o, expected))


@pytest.mark.parametrize(
    ("offsets", "good"),
    [
        ([0, 70, 60, 200, 328], 1),
        ([0, 70, 200, 329, 329], 2),
        ([0, 70, 200, 200, 2**31 - 1], 3),
        ([0, 70, -(2**31), 200, 328], 1),
        ([-1, 70, 200, 200, 328], 0),
        ([0, 328, 0, 328, 0], 1),
    ],
    ids=str,
)
def test_unchecked_bad_offsets_end_the_batch(gpu_kind, offsets, good):
    x, state = gpu_kind.tokens(328), gpu_kind.states(4)
    end = offsets[good] if good else 0
    o, final = run(x, offsets[: good + 1] if good else [0], state[:good])

    (out, around_out), (last, around_last) = guarded(torch.ones_like(x.v)), guarded(torch.ones_like(state))
    call(x, offsets, out, initial=state, final=last)
    assert_same_results((out[:, :end], last[:good]), (o[:, :end], final))
    assert out[:, end:].isnan().all() and last[good:].isnan().all()
    assert (around_out[::2] == 1).all() and (around_last[::2] == 1).all()

    pool = state.clone()
    call_on_pool(gpu_kind, x, offsets, pool, [0, 1, 2, 3])
    assert_same_bits(pool, torch.cat([final, state[good:]]))


def test_slot_past_2_to_the_31_elements(gpu_kind):
    x, state = gpu_kind.tokens(70), gpu_kind.states(1).bfloat16()
    slot = 2**31 // state.numel() + 3
    pool = state.new_zeros(slot + 1, 4, gpu_kind.value_dim, gpu_kind.key_dim).mT
    pool[slot] = state[0]
    o, final = run(x, None, state.float())
    assert_same_results((call_on_pool(gpu_kind, x, [0, 70], pool, [slot]), pool[slot:]), (o, final.bfloat16()))
    assert not pool[:slot].any()
