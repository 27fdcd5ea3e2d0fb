"""The part of a tile that needs no state, for one value head.

With q and k scaled to unit length, G the cumulative log decay and D_ij = exp(G_i - G_j):

    X = (I + diag(beta) strict_lower(k k^T * D))^-1
    update = diag(exp(G_last - G) / |k|) X diag(beta)
    readout = scale lower(q k^T * D) X diag(beta)

Both are multiplied out before they are rounded, since repeated keys make their products with V cancel. Where the
rule takes q and k as they come, their lengths go back in as fp32 scales, so the solve only sees numbers near 1.
"""

import triton
import triton.language as tl

from isodelta._core.tiles import follow
from isodelta._delta import call, gates, rounding
from isodelta._delta.portable import tiles
from isodelta._delta.portable.plan import load_tile
from isodelta._delta.portable.tiles import TILE, product

EPSILON = tl.constexpr(call.EPSILON)
TINY = tl.constexpr(1e-30)  # keeps the length of a zero row positive
FIXED_POINT = tl.constexpr(2.0**48)


@triton.jit
def accumulate(g: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """G in base 2, as the sum of two floats, and G_last - G. Sums of integers do not depend on their order."""
    fixed = (g * (rounding.LOG2E * FIXED_POINT)).to(tl.int64)
    total = tl.cumsum(fixed, 0)
    high = total.to(tl.float32)
    low = (total - high.to(tl.int64)).to(tl.float32)
    rest = (tl.sum(fixed, 0) - total).to(tl.float32)
    return high * (1 / FIXED_POINT), low * (1 / FIXED_POINT), rest * (1 / FIXED_POINT)


@triton.jit
def decay_between(
    total: tl.tensor, total_low: tl.tensor, like: tl.tensor, mask: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """D where `mask` holds. Passing through `like`, a product, makes Triton compute it in the layout that uses it."""
    log = total[:, None] - total[None, :]
    if dtype != tl.bfloat16:
        log += total_low[:, None] - total_low[None, :]
    return tl.exp2(tl.where(mask, tl.fma(like, 0.0, log), -float("inf")))


@triton.jit
def grams(
    q: tl.tensor, k: tl.tensor, q_stride: int, k_stride: int, tokens: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """q k^T, k k^T, |q|^2 and |k|^2. The squares too come from products: the order of `tl.sum` follows the layout."""
    qk, kk, qq = None, None, None
    for part in tl.static_range((K + tiles.PART - 1) // tiles.PART):
        queries = tiles.load_rows(q, q_stride, tokens, tiles.channels(part, K), K)
        keys = tiles.load_rows(k, k_stride, tokens, tiles.channels(part, K), K)
        qq = product(queries, tl.trans(queries), qq)
        kk = product(keys, tl.trans(keys), kk)
        qk = product(queries, tl.trans(keys), qk)
    return qk, kk, tiles.diagonal(qq), tiles.diagonal(kk)


@triton.jit
def _corners(level: int) -> tl.tensor:
    """The lower left quarter of each diagonal block of 2 << level. In this form it takes few comparisons."""
    i, j = tl.arange(0, TILE)[:, None] >> level, tl.arange(0, TILE)[None, :] >> level
    return tl.where(i & 1 == 1, i - 1, -1) == j


@triton.jit
def invert(negated: tl.tensor, operand: tl.constexpr) -> tl.tensor:
    """(I - strict_lower(negated))^-1, by doubling: [[A, 0], [B, C]]^-1 = [[A', 0], [-C' B A', C']].

    A power series would diverge on near-parallel keys. No row depends on a later one.
    """
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    x = tl.where(_corners(0), negated, tl.where(i == j, 1.0, 0.0))
    negated = negated.to(operand)
    for level in tl.range(1, 6, loop_unroll_factor=1 if operand == tl.float32 else 5):
        corners = product(product(x, negated, None), x.to(operand), None)
        x = tl.where(_corners(level), corners, x)
    return x


@triton.jit
def lengths(square: tl.tensor, normalize: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What scales a row to unit length, and the length that the rule keeps: 1 if it normalises."""
    square += tl.where(normalize != 0, EPSILON, TINY)
    unit = tl.rsqrt(square)
    return unit, tl.where(normalize != 0, 1.0, square * unit)


@triton.jit
def power_of_two(x: tl.tensor) -> tl.tensor:
    """The largest that is at most x."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=range(6, 34))
def prepare(
    q: tl.tensor,
    k: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor | None,
    tile_table: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    a_log: tl.tensor | None,
    dt_bias: tl.tensor | None,
    q_row: tl.int64,
    q_token: tl.int32,
    q_head: tl.int64,
    k_row: tl.int64,
    k_token: tl.int32,
    k_head: tl.int64,
    g_row: tl.int64,
    g_token: tl.int64,
    g_head: tl.int64,
    beta_row: tl.int64,
    beta_token: tl.int64,
    beta_head: tl.int64,
    a_log_head: tl.int64,
    dt_bias_head: tl.int64,
    lower_bound: float | None,
    beta_scale: float | None,
    scale: float,
    normalize: tl.int32,
    length: tl.int64,
    v_heads: tl.int32,
    group: tl.int32,
    window_start: tl.int64,
    window_size: tl.int64,
    beside: tl.int32,
    LINEAR: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Takes the tiles that begin in the window. With `extras` it serves the backward, and `update` is X in fp16.

    `beside` runs it beside the previous window's chain. Only one more block waits for that, so that both end in order.
    """
    works = tl.program_id(0) < tl.num_programs(0) - beside
    follow((beside == 0) | ~works)
    if not works:
        return
    head = tl.program_id(0) % v_heads
    row, start, tokens = load_tile(tile_table, window_start // TILE + tl.program_id(0) // v_heads)
    place = row * length + start - window_start
    if (tokens == 0) | (place < 0) | (place >= window_size):
        return
    dtype: tl.constexpr = q.dtype.element_ty
    operand: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    token = tl.arange(0, TILE)
    live = token < tokens

    # The loads come first, so that their waits overlap.
    if a_log is not None:
        a_log = tl.load(a_log + head * a_log_head)
    if dt_bias is not None:
        dt_bias = tl.load(dt_bias + head * dt_bias_head)
    g = tl.load(g + row * g_row + (start + token) * g_token + head * g_head, live)
    beta = tl.load(beta + row * beta_row + (start + token) * beta_token + head * beta_head, live)
    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, K)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    qk, kk, q_square, k_square = grams(q, k, q_token, k_token, tokens, K)

    # Gates.
    g = tl.where(live, gates.log_decay(g, a_log, dt_bias, lower_bound, LINEAR), 0.0)
    beta = tl.where(live, gates.strength(beta, beta_scale), 0.0)
    beta = tl.where(g == g, beta, g)  # a NaN would not survive the integer sums
    total, total_low, rest = accumulate(g)

    # Lengths.
    if dtype == tl.float16 and extras is not None:  # `scaled` has normalised. A short key's write must stay in range.
        k_square = tl.maximum(k_square, 2.0**-6)
    q_unit, q_kept = lengths(q_square, normalize)
    k_unit, k_kept = lengths(k_square, normalize)
    strength = beta * k_kept

    # The solve.
    weight = decay_between(total, total_low, kk, token[:, None] >= token[None, :], dtype) * k_unit[None, :]
    scores = (qk * weight * q_unit[:, None]).to(operand)
    inverse = invert(kk * weight * -(strength * k_kept * k_unit)[:, None], operand)
    readout = product(scores, inverse.to(operand), None)

    # The scales.
    place += head * (window_size + TILE)
    own = (place + token) * tiles.SCALES
    decay = tl.exp2(total)
    if extras is None and dtype != tl.float32:
        rest += rounding.wide_dither(token, dtype)
    output_scale, write_scale = scale * q_kept, tl.exp2(rest) * k_unit
    key_scale, query_scale = -decay * (k_unit * k_kept), decay * q_unit
    if dtype == tl.float16 and extras is None:
        # fp16 has little range. So the chain multiplies each key by a power of two near 1 / |k|, and scales the output.
        power = power_of_two(tl.clamp(k_unit, 2.0**-14, 2.0**15))
        tiles.store_pair(scales + own + tiles.OTHER_SCALES, output_scale, power, live)
        write_scale = tl.where(k_square == 0, 0.0, write_scale / power)
    else:
        query_scale *= output_scale
        readout *= output_scale[:, None]
    tiles.store_pair(scales + own + tiles.READ_SCALES, key_scale, query_scale, live)
    if extras is None:
        update = inverse * strength[None, :] * write_scale[:, None]
        readout *= strength[None, :]
        tiles.store_pair(scales + own + tiles.DECAY, decay, tl.exp2(-rounding.wide_dither(token, dtype)), live)
    else:
        update = inverse
        tiles.store_pair(scales + own + tiles.DECAY, decay, strength * key_scale, live)
        tiles.store_pair(scales + own + tiles.OTHER_SCALES, strength, write_scale, live)
        tiles.store_pair(extras + own, total, total_low, live)
        tiles.store_pair(extras + own + 2, k_unit, k_kept, live)
        tiles.store_pair(extras + own + 4, output_scale * q_unit, q_unit, live)

    matrices += place * tiles.TRIANGLE
    tiles.store_triangle(matrices if extras is None else matrices.to(tl.pointer_type(operand)), tokens, 0, update)
    tiles.store_triangle(matrices, tokens, 1, readout)
