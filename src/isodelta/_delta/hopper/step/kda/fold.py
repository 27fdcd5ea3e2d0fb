"""Going over complete blocks again: the first when the second is complete, and three to fold their tile.

`gather.again` has started to bring their rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import inverse, ptx
from isodelta._delta.hopper import prepare as gdn
from isodelta._delta.hopper.fragments import (
    BLOCK,
    ROWS,
    cut,
    for_right,
    glue,
    load_vector,
    narrow,
    own_block,
    times_transposed,
    vector_offset,
    widen,
)
from isodelta._delta.hopper.kda import levels, prepare
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import stored
from isodelta._delta.hopper.step.kda import notes, operands
from isodelta._delta.hopper.step.kda.operands import PIECE
from isodelta._delta.hopper.step.kda.places import DECAY, SOLVE, VECTORS, WRITES, recall
from isodelta._delta.hopper.step.stored import Storage


@gluon.jit
def _rerun(index: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """A block's keys, and each token's decay until the end of its half of the tile."""
    k, logs = operands.load_again(index, dtype)
    spans = levels.of_tokens(gl.exp2(logs))
    for level in gl.static_range(levels.IN_WARP):
        spans = levels.doubled(spans, level)
    until = spans.until * gl.where(index == 1, 1.0, gl.exp2(ptx.load_shared(operands.total_at(index | 1))))
    return prepare.near_unit(k, operands.load_powers(prepare.K_POWERS, index)), until


@gluon.jit
def _receive() -> None:
    ptx.do("cp.async.wait_all;")
    ptx.sync_warpgroup()


@gluon.jit
def note_first(storage: Storage, dtype: gl.constexpr) -> None:
    """The first block's operand for level 5."""
    _receive()
    k, until = _rerun(gl.to_tensor(0), dtype)
    operands.note(notes.locate(recall(), storage) + notes.FAR, k, until, operands.far_at(5))


@gluon.jit
def store_writes(k: gl.tensor, until: gl.tensor, index: gl.tensor, dtype: gl.constexpr) -> None:
    """A block's, given its decays until the tile's end."""
    writes = widen(k) * until
    if dtype == gl.float16:
        writes *= operands.load_powers(prepare.WRITE_POWERS, index)
    operands.store(shared(WRITES) + 2 * PIECE * index, narrow(writes, dtype))


@gluon.jit
def _store_earlier_writes(dtype: gl.constexpr) -> None:
    """And the tile's decay."""
    later, channel = operands.total_of_two(gl.to_tensor(2)), ptx.thread_here()
    decay = gl.exp2(operands.total_of_two(gl.to_tensor(0)) + later)
    ptx.store_shared(shared(DECAY) + 256 * (channel >> 6) + vector_offset(channel & 63), decay)
    for index in range(3):
        ptx.keep_rolled()
        k, until = _rerun(index, dtype)
        store_writes(k, until * gl.where(index < 2, gl.exp2(later), 1.0), index, dtype)


@gluon.jit
def _solve_update(dtype: gl.constexpr) -> gl.tuple:
    scales = ptx.load_shared(shared(VECTORS) + prepare.NOTES + 4 * gl.arange(0, 64, ROWS))[:, None], 1.0
    return gdn.solve(shared(SOLVE), ptx.warp(), gl.zeros([64, 64], gl.float16, BLOCK), scales, shared(VECTORS), dtype)[
        0
    ]


@gluon.jit
def _solved(r: gl.tuple) -> gl.tuple:
    """The strips of U^T for both halves of V. `update` has taken N's place."""
    lane, zero = ptx.thread_here(), gl.zeros([64, 16], gl.float32, BLOCK)
    lanes = shared(SOLVE) + 16 * (lane & 7 | lane >> 1 & 8 | lane << 1 & 16)
    low: gl.tuple = ()
    high: gl.tuple = ()
    for i in gl.static_range(4):
        u = zero, zero
        for j in gl.static_range(i + 1):
            update = for_right(operands.load(lanes + 512 * (4 * i + j), r[0][0].dtype, False))
            u = times_transposed(r[0][j], update, u[0]), times_transposed(r[1][j], update, u[1])
        low, high = low + (narrow(u[0], update.dtype),), high + (narrow(u[1], update.dtype),)
    return low, high


@gluon.jit
def fold(r: gl.tuple, base: gl.tensor) -> None:
    """Take the fp32 state to the end of the tile at `base`, given the strips of both halves of R."""
    dtype: gl.constexpr = r[0][0].dtype
    update = _solve_update(dtype)
    _receive()
    for j in gl.static_range(4):
        if j <= ptx.warp():
            inverse.store_block_at(shared(SOLVE), own_block(), j, update[j], False)
    _store_earlier_writes(dtype)
    ptx.sync_warpgroup()
    u = _solved(r)
    for half in range(2):
        ptx.keep_rolled()
        before = cut(stored.load(recall().state, half, dtype))
        lanes = operands.left_lanes(shared(WRITES))
        after: gl.tuple = ()
        for j in gl.static_range(8):
            state = before[j] * load_vector(shared(DECAY) + 64 * j, 16)
            for i in gl.static_range(4):
                writes = for_right(operands.load(lanes + 2 * PIECE * i + 256 * j, dtype, False))
                state = times_transposed(u[0][i], writes, state)
            after += (state,)
        stored.keep_folded(recall(), base, half, glue(after), dtype)
        u = u[1], u[1]
