"""A block that folds takes twice as long as the others, so the kernel would wait for one that starts among the last.

So a first row of blocks looks at the last sequences, and each such scout may take over one that is due. It cannot know
that the sequence's own block has not begun, so both mark a word in the notes, and the first to do so has the job. The
marks cancel each other. Nobody waits, any choice gives the same bits, and a word that was not zero only stops scouts.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.schedule import Batch, index
from isodelta._delta.hopper.step import requests, stored
from isodelta._delta.hopper.step.kda import notes, places
from isodelta._delta.hopper.step.prefetch import Lookahead
from isodelta._delta.hopper.step.requests import Requests
from isodelta._delta.hopper.step.stored import Storage

_CAME, _WANTS = gl.constexpr(1), gl.constexpr(0x5C07_7A9E)  # the second is unlike stray bytes


@gluon.jit
def _mark(home: stored.Home, storage: Storage, mark: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """Returns the word as it was."""
    text: gl.constexpr = "mov.b32 $0, 0; @$3 atom.relaxed.gpu.global.xor.b32 $0, [$1], $2;"
    operands = notes.locate(home, storage) + notes.MARKS, gl.to_tensor(mark), wanted
    return gl.inline_asm_elementwise(text, "=&r,l,r,b", operands, gl.int32, False, 1)


@gluon.jit
def _flip(home: stored.Home, storage: Storage, mark: gl.tensor, wanted: gl.tensor) -> None:
    """The same without a result."""
    operands = notes.locate(home, storage) + notes.MARKS, gl.to_tensor(mark), wanted
    ptx.do("@$3 red.relaxed.gpu.global.xor.b32 [$1], $2;", ",l,r,b", operands)


@gluon.jit
def choose(batch: Batch, asked: Requests, storage: Storage, ahead: Lookahead) -> gl.tensor:
    """The sequence that this scout has won, or one past the last."""
    ptx.declare_shared()
    if ptx.warp() == 0:
        ptx.do("griddepcontrol.wait;")
        sequence = ahead.scouted + ptx.lane()
        slot = requests.peek_slot(asked, sequence, batch.sequences)
        exists, home = requests.exists(storage, slot), stored.home(storage, slot, gl.program_id(0))
        length, pending, _, _ = requests.load_cursor(home.cursor, exists)
        alike = gl.inline_asm_elementwise(
            "match.any.sync.b32 $0, $1, -1;", "=r,r", [slot.to(gl.int32)], gl.int32, False, 1
        )
        due = exists & (alike == 1 << ptx.lane()) & (length + pending & 63 == 63)
        wants = sequence == ptx.across_lanes("max", gl.where(due, sequence, -1))
        first = _mark(home, storage, gl.where(wants, _CAME | _WANTS, _CAME), exists) == 0
        _flip(home, storage, _WANTS, wants & (not first))
        won = ptx.across_lanes("min", gl.where(wants & first, sequence, batch.sequences))
        ptx.store_shared(shared(places.CHOSEN), won.to(gl.float32, bitcast=True))
    ptx.sync_warpgroup()
    return ptx.uniform(ptx.load_shared(shared(places.CHOSEN)).to(gl.int32, bitcast=True))


@gluon.jit
def post_arrival(sequence: gl.tensor, watched: gl.tensor, batch: Batch, asked: Requests, storage: Storage) -> None:
    """One warp posts the count of noted blocks, and whether a scout that `watched` the sequence has taken it.

    Waiting for the mark takes a microsecond. That is needless unless the cursor is due before or after the call.
    """
    slot, tokens = index(asked.slots, sequence), batch.tokens
    if batch.offsets is not None:
        tokens = index(batch.offsets, sequence + 1) - index(batch.offsets, sequence)
    exists, home = requests.exists(storage, slot), stored.home(storage, slot, gl.program_id(0))
    length, pending, _, _ = requests.load_cursor(home.cursor, exists & watched)
    count, marks = notes.load_count(notes.locate(home, storage), exists), exists & watched & (ptx.lane() == 0)
    near = (length + pending + 2 & 63 < 3) | (tokens != 1)  # if the scout was quick, it has moved the cursor
    taken = _mark(home, storage, _CAME, marks & near) == _CAME | _WANTS
    operands = shared(places.COUNT), count, taken.to(gl.int32), ptx.lane() == 0
    ptx.do("@$4 st.shared.v2.b32 [$1], {$2, $3};", ",r,r,r,b", operands)
    _flip(home, storage, gl.where(near, _WANTS, _CAME), marks & (taken | (not near)))


@gluon.jit
def taken() -> gl.tensor:
    return ptx.load_shared(shared(places.COUNT) + 4).to(gl.int32, bitcast=True) != 0
