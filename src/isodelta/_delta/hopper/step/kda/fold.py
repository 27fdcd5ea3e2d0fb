"""Going over complete blocks again: the first when the second is complete, and all four to fold their tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import prepare as gdn
from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import (
    BLOCK,
    ROWS,
    cut,
    for_right,
    glue,
    load_vector,
    narrow,
    store_block,
    times_transposed,
    vector_offset,
    widen,
)
from isodelta._delta.hopper.kda import levels, prepare
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import rows, stored
from isodelta._delta.hopper.step.kda import gather, notes, operands
from isodelta._delta.hopper.step.kda.operands import PIECE
from isodelta._delta.hopper.step.kda.places import DECAY, IMAGE, KEYS, UPDATE, VECTORS, WRITES, Block, recall
from isodelta._delta.hopper.step.requests import Tokens
from isodelta._delta.hopper.step.stored import Storage


@gluon.jit
def earlier(block: Block, index: gl.tensor, storage: Storage) -> Block:
    """Another of its tile."""
    back = 16 * (block.index - index)
    return Block(block.first - back, rows.wrap(block.row - back + storage.rows, storage), index)


@gluon.jit
def _receive(index: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """The keys and log decays that `gather.start` has brought again."""
    ptx.do("cp.async.wait_all;")
    ptx.sync_warpgroup()
    k = prepare.near_unit(
        operands.load_channel(KEYS, ptx.thread_here(), dtype), operands.load_powers(prepare.K_POWERS, index)
    )
    return k, operands.load_logs()


@gluon.jit
def _until_half(logs: gl.tensor, index: gl.tensor) -> gl.tensor:
    """Each token's decay until the end of its half of the tile."""
    spans = levels.of_tokens(gl.exp2(logs))
    for level in gl.static_range(levels.IN_WARP):
        spans = levels.doubled(spans, level)
    return spans.until * gl.where(index & 1 == 0, gl.exp2(ptx.load_shared(operands.total_at(index | 1))), 1.0)


@gluon.jit
def note_first(storage: Storage, dtype: gl.constexpr) -> None:
    """The first block's operand for level 5. Its rows are on their way."""
    k, logs = _receive(gl.to_tensor(0), dtype)
    target = notes.locate(recall(), storage) + notes.FAR
    operands.note(target, k, _until_half(logs, gl.to_tensor(0)), operands.far_at(5))


@gluon.jit
def _store_writes(last: Block, tokens: Tokens, storage: Storage, dtype: gl.constexpr) -> None:
    """And the tile's decay. The first block's rows are on their way."""
    later, channel = operands.total_of_two(gl.to_tensor(2)), ptx.thread_here()
    decay = gl.exp2(operands.total_of_two(gl.to_tensor(0)) + later)
    ptx.store_shared(shared(DECAY) + 256 * (channel >> 6) + vector_offset(channel & 63), decay)
    for index in range(4):
        ptx.keep_rolled()
        k, logs = _receive(index, dtype)
        ptx.sync_warpgroup()
        if index < 3:
            gather.start(earlier(last, index + 1, storage), tokens, recall(), storage, True)
        writes = widen(k) * (_until_half(logs, index) * gl.where(index < 2, gl.exp2(later), 1.0))
        if dtype == gl.float16:
            writes *= operands.load_powers(prepare.WRITE_POWERS, index)
        operands.store(shared(WRITES) + 2 * PIECE * index, narrow(writes, dtype))


@gluon.jit
def _store_update(dtype: gl.constexpr) -> None:
    """In blocks, like the image."""
    scales = ptx.load_shared(shared(VECTORS) + prepare.NOTES + 4 * gl.arange(0, 64, ROWS))[:, None], 1.0
    unused = gl.zeros([64, 64], gl.float16, BLOCK)
    update = gdn.solve(shared(IMAGE), ptx.warp(), unused, scales, shared(VECTORS), dtype)[0]
    thread = ptx.thread_here()
    for j in gl.static_range(4):
        store_block(shared(UPDATE) + 2048 * (thread >> 5) + 512 * j + 16 * (thread & 31), update[j], False)


@gluon.jit
def _solved(r: gl.tuple) -> gl.tuple:
    """The strips of U^T for one half of V."""
    lane = ptx.thread_here()
    lanes, u = shared(UPDATE) + 16 * (lane & 7 | lane >> 1 & 8 | lane << 1 & 16), ()
    for i in gl.static_range(4):
        total = gl.zeros([64, 16], gl.float32, BLOCK)
        for j in gl.static_range(i + 1):
            total = times_transposed(
                r[j], for_right(operands.load(lanes + 512 * (4 * i + j), r[j].dtype, False)), total
            )
        u += (narrow(total, r[0].dtype),)
    return u


@gluon.jit
def fold(r: gl.tuple, last: Block, tokens: Tokens, storage: Storage) -> None:
    """Take the fp32 state to the tile's end, given the strips of both halves of R."""
    dtype: gl.constexpr = r[0][0].dtype
    _store_writes(last, tokens, storage, dtype)
    _store_update(dtype)
    ptx.sync_warpgroup()
    u = _solved(r[0]), _solved(r[1])
    for half in range(2):
        ptx.keep_rolled()
        before = cut(stored.load(recall().state, half, dtype))
        lanes, after = operands.left_lanes(shared(WRITES)), ()
        for j in gl.static_range(8):
            state = before[j] * load_vector(shared(DECAY) + 64 * j, 16)
            for i in gl.static_range(4):
                writes = for_right(operands.load(lanes + 2 * PIECE * i + 256 * j, dtype, False))
                state = times_transposed(u[0][i], writes, state)
            after += (state,)
        stored.keep_folded(recall(), last.first - 48, half, glue(after), dtype)
        u = u[1], u[1]
