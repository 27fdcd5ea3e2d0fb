"""The operands of one block's products. A thread makes them for one channel and all 16 tokens.

So each is stored transposed, in pieces of [channels, 8 tokens].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import BLOCK, for_right, halves, load_block, narrow, recast, times_transposed
from isodelta._delta.hopper.kda import handover, levels
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import rows
from isodelta._delta.hopper.step.kda import notes
from isodelta._delta.hopper.step.kda.places import (
    AGAIN,
    FAR,
    KEYS,
    LOGS,
    NEAR,
    PER_FAR,
    PER_NEAR,
    QUERIES,
    SOLVE,
    VECTORS,
)
from isodelta._delta.rounding import LOG2E

PIECE = gl.constexpr(128 * 16)  # bytes


@gluon.constexpr_function
def _layout(tokens: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([tokens, 1], [1, 32], [1, 4], [0, 1])


@gluon.jit
def _tokens() -> gl.tensor:
    """For each element."""
    channel = gl.arange(0, 128, gl.SliceLayout(0, _layout(16)))[None, :]
    return gl.broadcast(gl.arange(0, 16, gl.SliceLayout(1, _layout(16)))[:, None], channel)[0]


@gluon.jit
def _early_and_late(x: gl.tensor, level: gl.constexpr) -> gl.tuple:
    early, late = x.reshape([8 >> level, 2, 1 << level, 128]).permute([0, 2, 3, 1]).split()
    return recast(early.reshape([8, 128]), _layout(8)), recast(late.reshape([8, 128]), _layout(8))


@gluon.jit
def _load_floats(address: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    x = gl.inline_asm_elementwise("ld.shared.u16 $0, [$1];", "=r,r", [address], gl.int32, False, 1)
    if dtype == gl.bfloat16:
        return (x << 16).to(gl.float32, bitcast=True)
    else:
        return x.to(gl.int16).to(dtype, bitcast=True).to(gl.float32)


@gluon.jit
def load_gathered(dtype: gl.constexpr) -> gl.tuple:
    """This thread's channel of q, k and the log decays, in fp32. The last are in base 2."""
    channel, token = ptx.thread_here(), _tokens()
    first = ptx.opaque_add(shared(0) + 2 * (channel & 7), rows.in_tile(0, channel >> 3)) ^ 16 * (token & 7)
    q, k = _load_floats(first + (QUERIES + 128 * token), dtype), _load_floats(first + (KEYS + 128 * token), dtype)
    return q, k, ptx.load_shared(ptx.opaque_add(shared(LOGS), 4 * channel) + 512 * token) * LOG2E


@gluon.jit
def load_again(block: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """The same without q, from `gather.again`."""
    channel, at = ptx.thread_here(), shared(0) + 16 * AGAIN * block
    k = _load_floats(ptx.opaque_add(at, 2 * channel) + (512 + AGAIN * _tokens()), dtype)
    return k, ptx.load_shared(ptx.opaque_add(at, 4 * channel) + AGAIN * _tokens()) * LOG2E


@gluon.jit
def load_powers(vector: gl.constexpr, block: gl.tensor) -> gl.tensor:
    return ptx.load_shared_fours(ptx.opaque_add(shared(VECTORS) + vector, 64 * block) + 4 * (_tokens() & 12))


@gluon.jit
def _store_piece(at: gl.tensor, x: gl.tensor) -> None:
    text: gl.constexpr = "st.shared.v4.b32 [$8], {$4, $5, $6, $7};"
    gl.inline_asm_elementwise(text, "=r,=r,=r,=r" + ",r" * 12, [x, at], x.dtype, False, 8)


@gluon.jit
def store(at: gl.tensor, x: gl.tensor) -> None:
    """All 16 tokens, as two pieces."""
    pieces, at = _early_and_late(x, 3), at + 16 * ptx.read("%tid.x")
    for i in gl.static_range(2):
        _store_piece(at + PIECE * i, pieces[i])


@gluon.jit
def left_lanes(at: gl.tensor) -> gl.tensor:
    """Each lane's row of the first strip, with the quarters in order of tokens and then of channels."""
    lane = ptx.thread_here()
    return ptx.opaque_add(at, 16 * (lane & 7) + PIECE // 8 * (lane & 8) + 8 * (lane & 16))


@gluon.jit
def right_lanes(at: gl.tensor, APART: gl.constexpr = PIECE) -> gl.tensor:
    """The same in the other order, for `for_right`."""
    lane = ptx.thread_here()
    return ptx.opaque_add(at, 16 * (lane & 15) + APART // 16 * (lane & 16))


@gluon.jit
def load(address: gl.tensor, dtype: gl.constexpr, TRANSPOSE: gl.constexpr = True) -> gl.tensor:
    return load_block(address, gl.zeros([64, 16], dtype, BLOCK), TRANSPOSE)


@gluon.jit
def total_at(block: gl.tensor) -> gl.tensor:
    return shared(SOLVE) + notes.total_at(block) + 4 * ptx.read("%tid.x")


@gluon.jit
def keep_total(block: gl.tensor, logs: gl.tensor) -> None:
    constraints: gl.constexpr = "=r," * 16 + "r," * 16 + "f," * 15 + "f"
    operands = total_at(block), levels.block_total(logs)
    gl.inline_asm_elementwise("st.shared.f32 [$16], $32;", constraints, operands, gl.int32, False, 16)


@gluon.jit
def total_of_two(first: gl.tensor) -> gl.tensor:
    return ptx.load_shared(total_at(first)) + ptx.load_shared(total_at(first + 1))


@gluon.jit
def far_at(level: gl.tensor) -> gl.tensor:
    """The left operands from q and from k."""
    return shared(FAR) + PER_FAR * (level - 4)


@gluon.jit
def _store_far(level: gl.constexpr, q: gl.tensor, k: gl.tensor, since: gl.tensor) -> None:
    weight = narrow(since, gl.float16)
    store(far_at(level), levels.times(q, weight))
    store(far_at(level) + 2 * PIECE, levels.times(k, weight))


@gluon.jit
def make(q: gl.tensor, k: gl.tensor, logs: gl.tensor, block: gl.tensor) -> gl.tuple:
    """Those of all levels. Returns each token's decay since the tile's start, and until the block's end.

    Within the block a level has three pieces: q and k of its late tokens, and k of the early ones.
    """
    spans = levels.of_tokens(gl.exp2(logs))
    for level in gl.static_range(levels.IN_WARP):
        at, keys = shared(PER_NEAR * level) + 16 * ptx.read("%tid.x"), _early_and_late(k, level)
        since = narrow(_early_and_late(spans.since, level)[1], gl.float16)
        until = narrow(_early_and_late(spans.until, level)[0], gl.float16)
        _store_piece(at, levels.times(_early_and_late(q, level)[1], since))
        _store_piece(at + PIECE, levels.times(keys[1], since))
        _store_piece(at + 2 * PIECE, levels.times(keys[0], until))
        spans = levels.doubled(spans, level)
    decay = spans.since
    if block & 1 != 0:
        _store_far(4, q, k, decay)
        decay *= gl.exp2(ptx.load_shared(total_at(block - 1)))
    if block & 2 != 0:
        _store_far(5, q, k, decay)
        decay *= gl.exp2(total_of_two(gl.to_tensor(0)))
    return decay, spans.until


@gluon.jit
def note(target: gl.tensor, k: gl.tensor, until: gl.tensor, scratch: gl.tensor) -> None:
    """The right operand that a complete block gives to later ones."""
    store(scratch, levels.times(k, narrow(until, gl.float16)))
    ptx.sync_warp()
    for i in gl.static_range(2):
        j = 2 * (ptx.thread_here() >> 5) + i
        handover.store_fragment(target + (512 * j + 16 * ptx.lane()), load(left_lanes(scratch) + 256 * j, gl.float16))


@gluon.jit
def near_at(row: gl.tensor, column: gl.tensor) -> gl.tensor:
    """As in `levels`, q k^T lies below the diagonal and the transpose of k k^T above it."""
    return shared(NEAR) + 68 * row + 4 * column


@gluon.jit
def multiply_near(level: gl.tensor) -> None:
    left, right = left_lanes(shared(0) + PER_NEAR * level), right_lanes(shared(2 * PIECE) + PER_NEAR * level, 0)
    total = gl.zeros([64, 16], gl.float32, BLOCK)
    for j in gl.static_range(8):
        total = times_transposed(load(left + 256 * j, gl.float16), for_right(load(right + 256 * j, gl.float16)), total)
    lane = ptx.thread_here() & 31
    i, j = lane >> 2, 2 * (lane & 3)
    late, early = i + (i >> level << level) + (1 << level), j + (j >> level << level)
    second = early + gl.where(level == 0, 2, 1)
    places = near_at(late, early), near_at(late, second), near_at(early, late), near_at(second, late)
    text: gl.constexpr = """{ .reg .pred p, q; setp.eq.s32 p, $24, 1; setp.eq.s32 q, $28, 1;
        @p st.shared.f32 [$8], $4; @q st.shared.f32 [$12], $5;
        @p st.shared.f32 [$16], $6; @q st.shared.f32 [$20], $7; }"""
    operands = (halves(total)[0],) + places + ((late ^ early) >> level, (late ^ second) >> level)
    gl.inline_asm_elementwise(text, "=r," * 4 + "f," * 4 + "r," * 23 + "r", operands, gl.int32, False, 4)


@gluon.jit
def multiply_far(level: gl.tensor, partner: gl.tuple) -> gl.tuple:
    """q k^T and k k^T, with the strips of an earlier block's operand."""
    qk, left = gl.zeros([64, 16], gl.float32, BLOCK), left_lanes(far_at(level))
    kk = qk
    for j in gl.static_range(8):
        qk = times_transposed(load(left + 256 * j, gl.float16), partner[j], qk)
        kk = times_transposed(load(left + 2 * PIECE + 256 * j, gl.float16), partner[j], kk)
    return qk, kk
