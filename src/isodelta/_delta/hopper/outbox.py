"""A way out for 16-bit checkpoints, V first, which some adapters want at every tile.

An SM takes 600 cycles to send a chain's half, and the chain would stand behind its own stores for that long. A cluster
of four has idle warps and shared memory to spare. There each warp of a chain leaves its 16 rows to a partner.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import buffers, ptx
from isodelta._delta.hopper.buffers import PITCH
from isodelta._delta.hopper.fragments import cut, narrow, own_block, store_block
from isodelta._delta.hopper.schedule import LIVE, Stretch, index, next_piece
from isodelta._delta.hopper.states import Pool, States

_FREE, _FULL = gl.constexpr(4), gl.constexpr(8)  # the first of a named barrier for each pair of warps


@gluon.jit
def serves(states: States, BLOCKS: gl.constexpr) -> gl.tensor:
    """The compiler knows the answer."""
    if BLOCKS != 4 or states.checkpoints is None:
        return False
    else:
        return states.checkpoints.pointer.dtype.element_ty != gl.float32 and states.checkpoints.key_stride == 1


@gluon.jit
def _own_row(row: gl.tensor) -> gl.tensor:
    return buffers.outbox() + PITCH * (16 * own_block() + row)


@gluon.jit
def post(states: States, state: gl.tensor) -> None:
    """A chain's warp, with the state before each tile."""
    if states.checkpoints is not None and states.checkpoints.pointer.dtype.element_ty != gl.float32:
        strips = cut(narrow(state, states.checkpoints.pointer.dtype.element_ty))
        at = ptx.opaque_add(_own_row(ptx.lane() & 15), ptx.lane() & 16)
        ptx.do("bar.sync $1, 64;", ",r", (_FREE + own_block(),))
        for j in gl.static_range(8):
            store_block(at + 32 * j, strips[j], False)
        ptx.do("bar.arrive $1, 64;", ",r", (_FULL + own_block(),))


@gluon.jit
def _send(pool: Pool, slot: gl.tensor, head: gl.tensor) -> None:
    """Sixteen lanes take a row."""
    row, piece = ptx.lane() >> 4, ptx.lane() & 15
    source = _own_row(row) + 16 * piece
    target = pool.pointer + slot.to(gl.int64) * pool.slot_stride + head.to(gl.int64) * pool.head_stride
    aligned = (target.to(gl.int64) | 2 * pool.value_stride) & 15 == 0
    target += (64 * gl.program_id(0) + 16 * own_block() + row).to(gl.int64) * pool.value_stride + 8 * piece
    step = 2 * gl.to_tensor(pool.value_stride).to(gl.int64)
    if aligned:
        for i in gl.static_range(8):
            ptx.copy_out(source + 2 * PITCH * i, target + step * i)
    else:
        text: gl.constexpr = "{ .reg .b16 x; ld.shared.b16 x, [$1]; st.global.b16 [$2], x; }"
        for n in range(64):
            ptx.keep_rolled()
            ptx.do(text, ",r,l", (source + 2 * PITCH * (n >> 3) + 2 * (n & 7), target + step * (n >> 3) + (n & 7)))


@gluon.jit
def carry(stretch: Stretch, states: States) -> None:
    """Its partner, for the whole stretch."""
    if states.checkpoints is not None:
        rows, cursor = states.checkpoint_rows, stretch.cursor
        while cursor[2] > stretch.low:
            piece, cursor = next_piece(stretch, cursor)
            for token in range(piece.start, piece.end, 64):
                ptx.do("bar.arrive $1, 64;", ",r", (_FREE + own_block(),))
                slot = index(rows.indices, (token >> 6) + piece.sequence)  # type: ignore[union-attr]
                ptx.do("bar.sync $1, 64;", ",r", (_FULL + own_block(),))
                if (piece.status == LIVE) & (slot >= 0) & (slot < rows.limit):  # type: ignore[union-attr]
                    _send(states.checkpoints, slot, piece.head)
