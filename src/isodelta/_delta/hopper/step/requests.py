"""What a block has to do. One warp works it out and posts it in shared memory. Nothing here affects a bit of the result."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta import cursors
from isodelta._delta.hopper import copies, ptx, schedule
from isodelta._delta.hopper.copies import PerToken
from isodelta._delta.hopper.schedule import Batch, Indices, index
from isodelta._delta.hopper.step import relay
from isodelta._delta.hopper.step.relay import Relay

# Which of a key head's value heads writes the new keys to the slot.
OTHER, THIS, LAST = map(gl.constexpr, range(3))


class Tokens(NamedTuple):
    q: PerToken
    k: PerToken
    v: PerToken
    out: PerToken


class Storage(NamedTuple):
    """One layer's, with the sizes and offsets of `history.Geometry`. All is in bytes."""

    pointer: Any
    slot_stride: Any
    head_stride: Any
    slot_count: Any
    stamp: Any
    group: Any
    rows: Any
    state_bytes: Any
    state_at: Any
    k_at: Any
    v_at: Any
    gates_at: Any
    spare_at: Any


class Requests(NamedTuple):
    slots: Indices
    drafts: Indices | None
    all_drafts: Any  # without those
    positions: Indices | None
    targets: Indices | None


class Home(NamedTuple):
    """The addresses of what one value head uses in a slot."""

    k: Any
    v: Any
    gates: Any
    state: Any
    ticket: Any
    cursor: Any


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
def key_head(storage: Storage) -> gl.tensor:
    return (gl.program_id(0).to(gl.uint32) // storage.group.to(gl.uint32)).to(gl.int32)


@gluon.jit
def home(storage: Storage, slot: gl.tensor) -> Home:
    block = storage.pointer.to(gl.int64) + slot * storage.slot_stride + key_head(storage) * storage.head_stride
    member = gl.program_id(0) - key_head(storage) * storage.group
    return Home(
        block + storage.k_at,
        block + (storage.v_at + 256 * member * storage.rows),
        block + (storage.gates_at + 8 * member * storage.rows),
        block + (storage.state_at + member * storage.state_bytes),
        block + storage.spare_at,
        block + 16 * member,
    )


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
def close_batch(out: PerToken, batch: Batch, long: Relay) -> None:
    """Rows outside the sequences are zero, or NaN after a bad offset."""
    sound, _ = schedule._survey(batch)
    _fill(out, 0, 0, schedule.offset(batch, sound, 0), False)
    _fill(out, 0, schedule.offset(batch, sound, sound), batch.tokens, sound < batch.sequences)
    relay.count(long, batch, sound)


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
    at: gl.tensor, sequence: gl.tensor, tokens: Tokens, batch: Batch, asked: Requests, storage: Storage, long: Relay
) -> None:
    """Post the job and move the cursor. If there is nothing to compute, the job stops and ends at 0."""
    slot = index(asked.slots, sequence)
    drafts = asked.all_drafts if asked.drafts is None else index(asked.drafts, sequence)
    position = gl.to_tensor(0) if asked.targets is None else index(asked.positions, sequence)
    target = gl.to_tensor(-1) if asked.targets is None else index(asked.targets, sequence)
    own, copy = home(storage, slot), home(storage, target)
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
    writer = gl.where(gl.program_id(0) == key_head(storage) * storage.group, THIS, OTHER)
    writer = gl.where((start > 0) & (end > storage.rows), LAST, writer)
    new: gl.tuple = ()
    for i in gl.static_range(4):
        head = key_head(storage) if i < 2 else gl.program_id(0)
        new += (copies._pointer(tokens[i], batch_row, shift, head).to(gl.int64),)
    numbers = ring_row(origin, storage), start, stop, folded, end, writer, batch_row, shift, snapshot
    _post(at, Job(*(own[:5] + (copy.state,) + new + numbers)))

    if live:
        _store_cursor(own.cursor, after)
        if target >= 0:
            _store_cursor(copy.cursor, (origin + snapshot, gl.to_tensor(0), origin + snapshot, storage.stamp))
    else:
        _fill(tokens.out, batch_row, first, first + count, slot >= 0)
    if (count > long.above) & (gl.program_id(0) == 0):
        stores = gl.where(live, slot, -1), folded, target, snapshot
        relay.hand_on(long, batch, sequence, shift + batch_row * batch.tokens, start, count, stop, stores)
