"""The part of a tile that needs no state, for one value head. Compare `portable.prepare`.

With q and k scaled to unit length, e = exp(G), f = exp(G_last - G), and A and P the decayed k k^T and q k^T:

    X = (I + diag(beta) strict_lower(A))^-1
    readout = scale lower(P) X diag(beta)
    queries = scale e * q;    readers = -e * k;    writers = diag(beta) X^T (f * k)

The chain takes these three in the place of q and k. Repeated keys cancel in the writers before they are rounded.
"""

import triton
import triton.language as tl

from isodelta._delta import gates
from isodelta._delta.portable import prepare as shared
from isodelta._delta.portable import tiles
from isodelta._delta.portable.kda import levels
from isodelta._delta.portable.plan import load_tile
from isodelta._delta.portable.tiles import TILE, product


@triton.jit
def _squares(x: tl.tensor, stride: int, tokens: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """They come from a product: the order of `tl.sum` follows the layout."""
    total = None
    for part in tl.static_range((K + tiles.PART - 1) // tiles.PART):
        rows = tiles.load_rows(x, stride, tokens, tiles.channels(part, K), K)
        total = levels.gram(rows, rows, total, True)
    i, j = levels.pairs(True)
    return tl.reshape(tl.sum(tl.where(i == j, total, 0.0), 2), [TILE])


@triton.jit
def _add_level(pairs: tl.tensor, q: tl.tensor, k: tl.tensor, g: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """`pairs` holds P up to its diagonal and A^T above it, so one product serves both."""
    i, j = levels.pairs(LEVEL <= levels.BLOCK_LEVELS)  # a span is half as long as the pairs that its level parts
    weight = levels.weights(levels.span(i, j, LEVEL), g).to(k.dtype)
    late = ((tl.arange(0, TILE)[:, None] >> LEVEL) & 1).to(k.dtype)
    i, j = levels.pairs(LEVEL < levels.BLOCK_LEVELS)
    total = levels.gram(tl.fma(q, late, k * (1 - late)) * weight, k * weight, pairs, LEVEL < levels.BLOCK_LEVELS)
    return tl.where(levels.parted(i, j, LEVEL), total, pairs)


@triton.jit(do_not_specialize=range(11, 37))
def prepare(
    queries: tl.tensor,
    readers: tl.tensor,
    writers: tl.tensor,
    decays: tl.tensor,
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
    g_token: tl.int32,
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
    K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Takes the tiles that begin in the window.

    With `extras` it serves the backward. Then diag(beta) is left out, and X' = diag(beta)^-1 X diag(beta) is added,
    in fp16.
    """
    head, entry = tl.program_id(0) % v_heads, window_start // TILE + tl.program_id(0) // v_heads
    row, start, tokens = load_tile(tile_table, entry)
    place = row * length + start - window_start
    if (tokens == 0) | (place < 0) | (place >= window_size):
        return
    dtype: tl.constexpr = q.dtype.element_ty
    operand: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    token = tl.arange(0, TILE)
    live = token < tokens
    if a_log is not None:
        a_log = tl.load(a_log + head * a_log_head)
    if dt_bias is not None:
        dt_bias += head * dt_bias_head
    beta = tl.load(beta + row * beta_row + (start + token) * beta_token + head * beta_head, live)
    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, K)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    g = tiles.first_row(g, (g_row, g_token, g_head), row, start, head, K)
    first, dense = (place * v_heads + head) * K, tiles.dense(v_heads, K)
    queries, readers, writers = queries + first, readers + first, writers + first
    unsolved = writers.to(tl.pointer_type(operand))

    # Lengths. A power of two takes each row into fp16's range without rounding it, and `unit` does the rest.
    q_unit, q_kept = shared.lengths(_squares(q, q_token, tokens, K), normalize)
    k_unit, k_kept = shared.lengths(_squares(k, k_token, tokens, K), normalize)
    q_power, k_power = shared.power_of_two(q_unit), shared.power_of_two(k_unit)
    q_rest, k_rest, output_scale = q_unit / q_power, k_unit / k_power, scale * q_kept
    query_scale = q_rest if dtype == tl.float16 and extras is None else q_rest * output_scale

    # The levels.
    far = tl.zeros([TILE, TILE], tl.float32)
    near = tl.zeros([TILE // levels.BLOCK, levels.BLOCK, levels.BLOCK], tl.float32)
    for first_key in tl.range(0, K, levels.WIDTH, num_stages=STAGES):
        key = first_key + tl.arange(0, levels.WIDTH)
        logs = levels.load_gates(g, g_token, tokens, key, a_log, dt_bias, lower_bound, operand, K)
        q_rows = levels.load_rows(q, q_token, tokens, key, K) * q_power[:, None]
        k_rows = levels.load_rows(k, k_token, tokens, key, K) * k_power[:, None]
        q_part, k_part = q_rows.to(operand), k_rows.to(operand)
        i, j = levels.pairs(True)
        near = tl.where(i == j, levels.gram(q_part, k_part, near, True), near)
        for level in tl.static_range(levels.BLOCK_LEVELS):
            near = _add_level(near, q_part, k_part, logs, level)
        for level in tl.static_range(levels.BLOCK_LEVELS, levels.LEVELS):
            far = _add_level(far, q_part, k_part, logs, level)

        i, j = levels.pairs(False)
        decay = levels.weights(j <= i, logs)
        last = tl.broadcast_to(decays + (entry * v_heads + head) * K + key[None, :], decay.shape)
        tl.store(last, decay, (i == TILE - 1) & (key[None, :] < K))
        tiles.store_rows(queries, dense, tokens, key, q_rows * decay * query_scale[:, None], K)
        tiles.store_rows(readers, dense, tokens, key, k_rows * decay * -(k_rest * k_kept)[:, None], K)
        decay = levels.weights(j > i, logs)
        tiles.store_rows(unsolved, dense, tokens, key, k_rows * decay * k_rest[:, None], K)

    # The solve.
    strength = tl.where(live, gates.strength(beta, beta_scale), 0.0) * k_kept
    i, j = levels.pairs(False)
    pairs = levels.with_blocks(far, near) * k_rest[None, :]
    scores = tl.where(i >= j, pairs * q_rest[:, None], 0.0).to(operand)
    overlaps = tl.trans(tl.where(i < j, pairs * k_rest[:, None], 0.0))
    inverse = shared.invert(overlaps * -(strength * k_kept)[:, None], operand).to(operand)
    readout = product(scores, inverse, None)

    place += head * (window_size + TILE)
    own, matrices = (place + token) * tiles.SCALES, matrices + place * tiles.TRIANGLE
    if dtype == tl.float16 and extras is None:  # which has too little range for this scale
        tiles.store_pair(scales + own + tiles.OTHER_SCALES, output_scale, strength, live)
    else:
        readout *= output_scale[:, None]
    if extras is None:
        readout *= strength[None, :]
    else:
        tiles.store_pair(scales + own + tiles.OTHER_SCALES, strength, k_kept, live)
        tiles.store_pair(extras + own, output_scale * q_unit, k_unit, live)
        similar = product(overlaps, inverse, None) * -k_kept[:, None] * strength[None, :]
        tiles.store_triangle(matrices.to(tl.pointer_type(operand)), tokens, 0, tl.where(i == j, 1.0, similar))
    tiles.store_triangle(matrices, tokens, 1, readout)

    tl.debug_barrier()  # threads now read what others stored
    for first_key in range(0, K, tiles.PART):
        key = first_key + tl.arange(0, tiles.PART)
        solved = product(tl.trans(tiles.load_rows(unsolved, dense, tokens, key, K)), inverse, None)
        if extras is None:
            solved *= strength[None, :]
        tiles.store_transposed(writers, dense, tokens, key, solved, K)
