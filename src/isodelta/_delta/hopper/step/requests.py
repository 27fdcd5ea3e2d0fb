"""What a block has to do. One warp works it out and posts it in shared memory. Nothing here affects a bit of the result."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta import cursors
from isodelta._delta.hopper import copies, ptx, schedule
from isodelta._delta.hopper.copies import PerToken
from isodelta._delta.hopper.schedule import Batch, Indices, index
from isodelta._delta.hopper.step import spans
from isodelta._delta.hopper.step.spans import Spans
from isodelta._delta.hopper.step.stored import Storage, home, key_head

# Which of a key head's value heads writes the new keys to the slot.
OTHER, THIS, LAST = map(gl.constexpr, range(3))


class Tokens(NamedTuple):
    q: PerToken
    k: PerToken
    v: PerToken
    out: PerToken


class Requests(NamedTuple):
    slots: Indices
    drafts: Indices | None
    all_drafts: Any  # without those
    positions: Indices | None
    targets: Indices | None


class Job(NamedTuple):
    """Positions count from the stored state. The first ten fields are addresses."""

    k: Any
    v: Any
    gates: Any
    state: Any
    ticket: Any
    snapshot_state: Any
    new_q: Any  # where the call's tensors would have position 0
    new_k: Any
    new_v: Any
    out: Any
    ring_row: Any  # that holds position 0
    start: Any  # of the new tokens
    stop: Any  # of those that this kernel computes
    folded: Any  # the state to store
    end: Any
    writer: Any
    batch_row: Any
    shift: Any  # from a position to its token in that row
    snapshot: Any  # its position, or 0


JOB_SIZE = 10 * 8 + 9 * 4


@gluon.jit
def _post(at: gl.tensor, job: Job) -> None:
    for i in gl.static_range(len(job)):
        if i < 10:
            ptx.do("st.shared.b64 [$1], $2;", ",r,l", (at + 8 * i, job[i]))
        else:
            ptx.do("st.shared.b32 [$1], $2;", ",r,r", (at + 40 + 4 * i, job[i]))


@gluon.jit
def recall(at: gl.tensor) -> Job:
    """Each stage reads the job afresh, so that none of it holds a register. Loads of unused fields are dropped."""
    fields: gl.tuple = ()
    for i in gl.static_range(10):
        fields += (gl.inline_asm_elementwise("ld.shared.b64 $0, [$1];", "=l,r", [at + 8 * i], gl.int64, False, 1),)
    for i in gl.static_range(10, 19):
        fields += (gl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [at + 40 + 4 * i], gl.int32, False, 1),)
    return Job(*fields)


@gluon.jit
def ring_row(position: gl.tensor, storage: Storage) -> gl.tensor:
    return (position.to(gl.uint32) % storage.rows.to(gl.uint32)).to(gl.int32)


@gluon.jit
def load_cursor(address: gl.tensor, wanted: gl.tensor) -> gl.tuple:
    text: gl.constexpr = """mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
        @$5 ld.global.cg.v4.b32 {$0, $1, $2, $3}, [$4];"""
    return gl.inline_asm_elementwise(text, "=&r,=&r,=&r,=&r,l,b", [address, wanted], (gl.int32,) * 4, False, 1)


@gluon.jit
def _store_cursor(address: gl.tensor, cursor: gl.tuple) -> None:
    ptx.do("st.global.v4.b32 [$1], {$2, $3, $4, $5};", ",l,r,r,r,r", (address,) + cursor)


@gluon.jit
def _fill(out: PerToken, batch_row: gl.tensor, first: gl.tensor, last: gl.tensor, nan: gl.tensor) -> None:
    """This head's outputs for some tokens, with NaN or with zeros."""
    for token in range(first + (ptx.lane() >> 4), last, 2):
        address = copies._pointer(out, batch_row, token, gl.program_id(0)) + 8 * (ptx.lane() & 15)
        ptx.do("st.global.v4.b32 [$1], {$2, $2, $2, $2};", ",l,r", (address, gl.where(nan, 0x7FFF7FFF, 0)))


@gluon.jit
def _long_before(long: Spans, batch: Batch, sequence: gl.tensor) -> gl.tuple:
    """How many long sequences come before this one, and their tokens."""
    if batch.offsets is None:
        return sequence, sequence * batch.tokens
    else:
        count, tokens = 0, 0
        for s in range(ptx.lane(), sequence, 32):
            length = (index(batch.offsets, s + 1) - index(batch.offsets, s)).to(gl.int32)
            count, tokens = count + (length > long.above), tokens + gl.where(length > long.above, length, 0)
        return ptx.across_lanes("add", count), ptx.across_lanes("add", tokens)


@gluon.jit
def close_batch(out: PerToken, batch: Batch, long: Spans) -> None:
    """Rows outside the sequences are zero, or NaN after a bad offset."""
    sound, _ = schedule._survey(batch)
    _fill(out, 0, 0, schedule.offset(batch, sound, 0), False)
    _fill(out, 0, schedule.offset(batch, sound, sound), batch.tokens, sound < batch.sequences)
    if (batch.tokens > long.above) & (gl.program_id(0) == 0):
        gl.store(spans.field(long, 0, spans.OFFSET), 0)
        gl.store(spans.field(long, 0, spans.FIRST), _long_before(long, batch, sound)[0])


@gluon.jit
def _bounds(batch: Batch, sequence: gl.tensor) -> gl.tuple:
    """The sequence's row of the batch, its first token there, and its length: 0 from the first bad offset on."""
    if batch.offsets is None:
        return sequence, gl.to_tensor(0), batch.tokens
    else:
        first, last = index(batch.offsets, sequence).to(gl.int32), index(batch.offsets, sequence + 1).to(gl.int32)
        sound, _ = schedule._survey(Batch(sequence + 1, *batch[1:]))
        return gl.to_tensor(0), first, gl.where(sound > sequence, last - first, 0)


@gluon.jit
def admit(
    at: gl.tensor, sequence: gl.tensor, tokens: Tokens, batch: Batch, asked: Requests, storage: Storage, long: Spans
) -> None:
    """Post the job and move the cursor. If there is nothing to compute, the job stops and ends at 0."""
    head, slot = gl.program_id(0), index(asked.slots, sequence)
    drafts = asked.all_drafts if asked.drafts is None else index(asked.drafts, sequence)
    position = gl.to_tensor(0) if asked.targets is None else index(asked.positions, sequence)
    target = gl.to_tensor(-1) if asked.targets is None else index(asked.targets, sequence)
    own, copy = home(storage, slot, head), home(storage, target, head)
    cursor = load_cursor(own.cursor, (slot >= 0) & (slot < storage.slot_count))
    batch_row, first, count = _bounds(batch, sequence)
    fault, after = cursors.admit(
        cursor, storage.stamp, slot, storage.slot_count, count, drafts, position, target, storage.rows - 64
    )
    live = (count > 0) & (slot >= 0) & (not fault)

    length, pending, origin, _ = cursor
    start, folded = length + pending - origin, after[2] - origin
    end, shift = gl.where(live, start + count, 0), first - start
    stop = gl.where(live & (count > long.above), start + 63 & -64, end)
    snapshot = gl.where(target >= 0, position.to(gl.int32) - origin, 0)
    # The value heads share the keys. If new ones overwrite old ones, the others may still have to read those.
    writer = gl.where(head == key_head(storage, head) * storage.group, THIS, OTHER)
    writer = gl.where((start > 0) & (end > storage.rows), LAST, writer)
    new: gl.tuple = ()
    for i in gl.static_range(4):
        new += (copies._pointer(tokens[i], batch_row, shift, key_head(storage, head) if i < 2 else head).to(gl.int64),)
    numbers = ring_row(origin, storage), start, stop, folded, end, writer, batch_row, shift, snapshot
    _post(at, Job(*(own[:5] + (copy.state,) + new + numbers)))

    if live:
        _store_cursor(own.cursor, after)
        if target >= 0:
            _store_cursor(copy.cursor, (origin + snapshot, gl.to_tensor(0), origin + snapshot, storage.stamp))
    else:
        _fill(tokens.out, batch_row, first, first + count, slot >= 0)
    if (count > long.above) & (gl.program_id(0) == 0):
        row, earlier = _long_before(long, batch, sequence)
        token = shift + batch_row * batch.tokens
        span = earlier + count, token + gl.where(live, stop, start + count), token + start + count, 0
        span += gl.where(live & (folded > stop), token + folded, -1), gl.where(live, slot, -1)
        span += gl.where(live & (snapshot > stop), token + snapshot, -1), target
        for i in gl.static_range(spans.WIDTH):
            gl.store(spans.field(long, row + 1, i), span[i])
