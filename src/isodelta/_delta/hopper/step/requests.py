"""What a block has to do. Two warps work it out and post it in shared memory. Nothing here affects a result's bits."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta import cursors
from isodelta._delta.hopper import copies, ptx, schedule
from isodelta._delta.hopper.copies import Gates, PerToken
from isodelta._delta.hopper.schedule import Batch, Indices, index
from isodelta._delta.hopper.step import spans
from isodelta._delta.hopper.step.spans import Spans
from isodelta._delta.hopper.step.stored import Home, Storage, home, key_head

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
    """Positions count from the stored state."""

    k: Any  # addresses in the slot
    v: Any
    gates: Any
    state: Any
    snapshot_state: Any
    image: Any  # where the first tile goes if the forward is to compute it, or 0
    new_q: Any  # addresses of the sequence's first token in the call
    new_k: Any
    new_v: Any
    out: Any
    new_g: Any
    new_beta: Any
    ring_row: Any  # that holds position 0
    start: Any  # of the new tokens
    stop: Any  # of those that this kernel computes
    folded: Any  # of the state to store
    end: Any
    writer: Any
    snapshot: Any  # its position, or 0
    crowded: Any  # whether the rows to keep must wait until the block is through


class Guess(NamedTuple):
    """What a block made of its request while the previous kernel ran."""

    slot: Any
    home: Home
    count: Any  # of new tokens, or -1 if no live job is posted
    cursor: Any
    after: Any


_NEW, _NUMBERS = gl.constexpr(6), gl.constexpr(12)  # where these kinds of field begin
_NEVER = gl.constexpr(-64)  # a token before any tile
JOB_SIZE = 4 * (len(Job._fields) + _NUMBERS.value)


@gluon.jit
def post(at: gl.tensor, first: gl.constexpr, fields: gl.tuple) -> None:
    for i in gl.static_range(len(fields)):
        if first < _NUMBERS:
            ptx.do("st.shared.b64 [$1], $2;", ",r,l", (at + 8 * (first + i), fields[i]))
        else:
            ptx.do("st.shared.b32 [$1], $2;", ",r,r", (at + 8 * first + 4 * i, fields[i]))


@gluon.jit
def recall(at: gl.tensor) -> Job:
    """Each stage reads the job afresh, so that none of it holds a register. Loads of unused fields are dropped."""
    fields: gl.tuple = ()
    for i in gl.static_range(_NUMBERS):
        fields += (gl.inline_asm_elementwise("ld.shared.b64 $0, [$1];", "=l,r", [at + 8 * i], gl.int64, False, 1),)
    for i in gl.static_range(8):
        address = at + 8 * _NUMBERS + 4 * i
        fields += (gl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], gl.int32, False, 1),)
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
def _store_cursor(address: gl.tensor, cursor: gl.tuple, wanted: gl.tensor) -> None:
    ptx.do("@$2 st.global.v4.b32 [$1], {$3, $4, $5, $6};", ",l,b,r,r,r,r", (address, wanted) + cursor)


@gluon.jit
def _fill(out: PerToken, batch_row: gl.tensor, first: gl.tensor, last: gl.tensor, nan: gl.tensor) -> None:
    """This head's outputs for some tokens, with NaN or with zeros."""
    for token in range(first + (ptx.lane() >> 4), last, 2):
        ptx.keep_rolled()
        address = copies.pointer_to(out, batch_row, token, gl.program_id(0)) + 8 * (ptx.lane() & 15)
        ptx.do("st.global.v4.b32 [$1], {$2, $2, $2, $2};", ",l,r", (address, gl.where(nan, 0x7FFF7FFF, 0)))


@gluon.jit
def _long_before(long: Spans, batch: Batch, sequence: gl.tensor) -> gl.tuple:
    """How many long sequences come before this one, and their tokens."""
    if batch.offsets is None:
        return sequence, sequence * batch.tokens
    else:
        count, tokens = 0, 0
        for s in range(ptx.lane(), sequence, 32):
            ptx.keep_rolled()
            length = (index(batch.offsets, s + 1) - index(batch.offsets, s)).to(gl.int32)
            count, tokens = count + (length > long.above), tokens + gl.where(length > long.above, length, 0)
        return ptx.across_lanes("add", count), ptx.across_lanes("add", tokens)


@gluon.jit
def close_batch(out: PerToken, batch: Batch, long: Spans) -> None:
    """Rows outside the sequences are zero, or NaN after a bad offset."""
    sound, _ = schedule.survey(batch)
    _fill(out, 0, 0, schedule.offset(batch, sound, 0), False)
    _fill(out, 0, schedule.offset(batch, sound, sound), batch.tokens, sound < batch.sequences)
    if (batch.tokens > long.above) & (gl.program_id(0) == 0):
        operands = spans.field(long, 0, spans.OFFSET), _long_before(long, batch, sound)[0]
        ptx.do("st.global.v2.b32 [$1], {0, $2};", ",l,r", operands)  # `gl.store` would leave it to warp 0


@gluon.jit
def _first_token(batch: Batch, sequence: gl.tensor) -> gl.tuple:
    """The sequence's row of the batch, and its first token there."""
    if batch.offsets is None:
        return sequence, gl.to_tensor(0)
    else:
        return gl.to_tensor(0), index(batch.offsets, sequence).to(gl.int32)


@gluon.jit
def _length(batch: Batch, sequence: gl.tensor) -> gl.tensor:
    """It is 0 from the first bad offset on."""
    if batch.offsets is None:
        return batch.tokens
    else:
        length = (index(batch.offsets, sequence + 1) - index(batch.offsets, sequence)).to(gl.int32)
        return gl.where(schedule.survey(Batch(sequence + 1, *batch[1:]))[0] > sequence, length, 0)


@gluon.jit
def post_tokens(
    at: gl.tensor, sequence: gl.tensor, tokens: Tokens, gates: Gates, batch: Batch, storage: Storage
) -> None:
    batch_row, first = _first_token(batch, sequence)
    head = gl.program_id(0)
    addresses: gl.tuple = ()
    for i in gl.static_range(6):
        x = tokens[i] if i < 4 else gates[i - 4]
        addresses += (copies.pointer_to(x, batch_row, first, key_head(storage, head) if i < 2 else head).to(gl.int64),)
    post(at, _NEW, addresses)


@gluon.jit
def peek_slot(asked: Requests, sequence: gl.tensor, sequences: gl.tensor) -> gl.tensor:
    """A guess, if the previous kernel may still be writing it. So it must not stay in L1."""
    address = asked.slots.pointer + sequence.to(gl.int64) * asked.slots.stride
    return gl.load(address, sequence < sequences, -1, cache_modifier=".cg")


@gluon.jit
def exists(storage: Storage, slot: gl.tensor) -> gl.tensor:
    return (slot >= 0) & (slot < storage.slot_count)


@gluon.jit
def folds_first(
    place: gl.tensor, first: gl.tensor, tokens: gl.tensor, batch: Batch, asked: Requests, storage: Storage
) -> gl.tensor:
    """The sequence to take at this place, when up to 32 from `first` on are sorted by whether they may fold.

    Such a block takes more than twice as long, and must not start last. Every block has to find the same order, so it
    rests on the length that the last commit noted, which this kernel leaves alone.
    """
    lane = ptx.lane()
    slot = peek_slot(asked, first + lane, batch.sequences)
    noted = (home(storage, slot, gl.to_tensor(0)).ticket + 4).to(gl.pointer_type(gl.int32))
    near = exists(storage, slot) & (gl.load(noted, exists(storage, slot), 0) + tokens & 63 < 2 * tokens)
    text: gl.constexpr = """{ .reg .b32 near, alike, rank, count; .reg .pred p;
        vote.sync.ballot.b32 near, $1, -1; popc.b32 count, near; not.b32 alike, near; selp.b32 alike, near, alike, $1;
        mov.b32 rank, %lanemask_lt; and.b32 alike, alike, rank; popc.b32 rank, alike; @!$1 add.s32 rank, rank, count;
        setp.eq.s32 p, rank, $2; vote.sync.ballot.b32 rank, p, -1; bfind.u32 $0, rank; }"""
    return first + gl.inline_asm_elementwise(text, "=r,b,r", [near, place - first], gl.int32, False, 1)


@gluon.jit
def _post_job(
    at: gl.tensor, own: Home, cursor: gl.tuple, request: gl.tuple, image: gl.tensor, storage: Storage, long: Spans
) -> gl.tuple:
    """All but the tokens' addresses. A job with nothing to do ends at 0. Returns whether it is live, and the cursor."""
    slot, count, drafts, position, target = request
    head = gl.program_id(0)
    fault, after = cursors.admit(
        cursor, storage.stamp, slot, storage.slot_count, count, drafts, position, target, storage.max_drafts
    )
    live = (count > 0) & (slot >= 0) & (not fault)
    post(at, 0, own[:4] + (home(storage, target, head).state, gl.where(live, image, 0)))

    length, pending, origin, _ = cursor
    start, folded = length + pending - origin, after[2] - origin
    end = gl.where(live, start + count, 0)
    # Without an image the forward can take over only at a tile's end, and only if no draft comes before that.
    hands_over = live & (count > long.above) & ((start == 0) | (count > 64 + storage.max_drafts))
    stop = gl.where(image != 0, 0, gl.where(hands_over, start + 63 & -64, end))
    snapshot = gl.where(target >= 0, position.to(gl.int32) - origin, 0)
    # The value heads share the keys. If new ones overwrite old ones, the others may still have to read those.
    crowded = (end > storage.rows) | (stop < end)
    writer = gl.where(head == key_head(storage, head) * storage.group, THIS, OTHER)
    writer = gl.where((start > 0) & crowded & (image == 0), LAST, writer)
    post(at, _NUMBERS, (ring_row(origin, storage), start, stop, folded, end, writer, snapshot, crowded.to(gl.int32)))
    return live, after


@gluon.jit
def rehearse(
    at: gl.tensor,
    slot: gl.tensor,
    own: Home,
    count: gl.tensor,
    wanted: gl.tensor,
    asked: Requests,
    storage: Storage,
    long: Spans,
) -> Guess:
    """If `wanted`, post the job of a plain request, from a cursor that the previous kernel may yet move."""
    zero = gl.to_tensor(0)
    cursor, live, after = (zero, zero, zero, zero), gl.to_tensor(False), (zero, zero, zero, zero)
    if wanted:
        cursor = load_cursor(own.cursor, exists(storage, slot))
        request = slot, count, asked.all_drafts, zero, zero - 1
        live, after = _post_job(at, own, cursor, request, zero.to(gl.int64), storage, long)
    return Guess(slot, own, gl.where(live & (count <= long.above), count, -1), cursor, after)


@gluon.jit
def _list_span(job: Job, sequence: gl.tensor, request: gl.tuple, live: gl.tensor, batch: Batch, long: Spans) -> None:
    slot, count, _, _, target = request
    batch_row, first = _first_token(batch, sequence)
    row, earlier = _long_before(long, batch, sequence)
    token = batch_row * batch.tokens + first - job.start
    span: gl.tuple = ()
    span += earlier + count, token + gl.where(live, job.stop, job.start + count)
    span += gl.where(live & (job.snapshot > job.stop), token + job.snapshot, _NEVER), target
    span += gl.where(live & (job.folded > job.stop), token + job.folded, _NEVER), gl.where(live, slot, -1)
    span += token + job.start + count, ~gl.where(job.image != 0, job.start, 0)
    for i in gl.static_range(spans.WIDTH):
        gl.store(spans.field(long, row + 1, i), span[i])


@gluon.jit
def admit(
    at: gl.tensor,
    sequence: gl.tensor,
    guess: Guess,
    out: PerToken,
    batch: Batch,
    asked: Requests,
    storage: Storage,
    long: Spans,
    taken_over: gl.constexpr,
) -> None:
    """Post the job unless it was guessed, meet the other warps, and move the cursor.

    If only the slot was guessed right, at least the cursor does not have to wait for it. The function `taken_over`,
    if given, says after the meeting whether another block has the job.
    """
    head, own = gl.program_id(0), guess.home
    cursor, slot = load_cursor(own.cursor, exists(storage, guess.slot)), index(asked.slots, sequence)
    drafts = asked.all_drafts if asked.drafts is None else index(asked.drafts, sequence)
    position = gl.to_tensor(0) if asked.targets is None else index(asked.positions, sequence)
    target = gl.to_tensor(-1) if asked.targets is None else index(asked.targets, sequence)
    count = _length(batch, sequence)
    request, after = (slot, count, drafts, position, target), guess.after
    live = (slot == guess.slot) & (count == guess.count) & (drafts == asked.all_drafts) & (target < 0)
    for i in gl.static_range(4):
        live &= cursor[i] == guess.cursor[i]
    if not live:
        if slot != guess.slot:
            own = home(storage, slot, head)
            cursor = load_cursor(own.cursor, exists(storage, slot))
        start, image = cursor[0] + cursor[1] - cursor[2], gl.to_tensor(0).to(gl.int64)
        if long.imaged and (count > long.above) & (start > 0) & (start < 64):
            row = _long_before(long, batch, sequence)[0] + 1
            image = gl.where(row <= long.room, spans.image(long, row, head), 0)
        live, after = _post_job(at, own, cursor, request, image, storage, long)
    ptx.sync_warpgroup()

    if taken_over is not None:
        if taken_over():
            live, count = False, 0
    _store_cursor(own.cursor, after, live)
    if (not live) | (target >= 0) | (count > long.above):
        job = recall(at)
        taken = cursor[2] + job.snapshot
        copy = home(storage, target, head).cursor
        _store_cursor(copy, (taken, gl.to_tensor(0), taken, storage.stamp), live & (target >= 0))
        if (count > long.above) & (head == 0):
            _list_span(job, sequence, request, live, batch, long)
        if not live:
            batch_row, first = _first_token(batch, sequence)
            _fill(out, batch_row, first, first + count, slot >= 0)
