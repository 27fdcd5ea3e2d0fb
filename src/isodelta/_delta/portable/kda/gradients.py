"""The gradients of one tile and value head, from what `sweeps` left. Compare `portable.gradients`.

`y` holds U before its rows are scaled by the strength, so the strength's gradient is the row sum of Z * Y. Each
weight hands its gradient to just the gates in its span, which keeps the small gradients of strong gates.
"""

import triton
import triton.language as tl

from isodelta._delta.portable import gradients as shared
from isodelta._delta.portable import plan, tiles
from isodelta._delta.portable.kda import levels
from isodelta._delta.portable.tiles import TILE, product


@triton.jit
def _add_level(
    totals: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    by_scores: tl.tensor,
    by_overlaps: tl.tensor,
    level: tl.tensor,
    IN_BLOCKS: tl.constexpr,
) -> tl.tuple:
    """`totals` are dq, dk and dg. The two matrices hold their lower triangle on both sides."""
    d_q, d_k, d_g = totals
    i, j = levels.pairs(IN_BLOCKS)
    own, span = levels.parted(i, j, level), levels.span(i, j, level)
    weight = tl.exp2(levels.logarithms(span, g))
    queries, keys = q * weight, k * weight
    d_queries = levels.apply(tl.where(own & (i > j), by_scores, 0.0), keys.to(k.dtype), None)
    d_keys = levels.apply(tl.where(own, by_overlaps, 0.0), keys.to(k.dtype), None)
    d_keys = levels.apply(tl.where(own & (i < j), by_scores, 0.0), queries.to(q.dtype), d_keys)
    d_logs = tl.fma(queries, d_queries, keys * d_keys).to(q.dtype)
    d_g = levels.apply(tl.where(levels.span(j, i, level), 1.0, 0.0), d_logs, d_g)
    return tl.fma(d_queries, weight, d_q), tl.fma(d_keys, weight, d_k), d_g


@triton.jit(do_not_specialize=range(16, 37))
def gradients(
    q: tl.tensor,
    k: tl.tensor,
    d_out: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    kept: tl.tensor,
    d_kept: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    tile_table: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    decays: tl.tensor,
    g: tl.tensor,
    dt_bias: tl.tensor | None,
    a_log: tl.tensor | None,
    a_log_head: tl.int64,
    dt_bias_head: tl.int64,
    lower_bound: float | None,
    g_row: tl.int64,
    g_token: tl.int32,
    g_head: tl.int64,
    q_row: tl.int64,
    q_token: tl.int32,
    q_head: tl.int64,
    k_row: tl.int64,
    k_token: tl.int32,
    k_head: tl.int64,
    out_row: tl.int64,
    out_token: tl.int32,
    out_head: tl.int64,
    length: tl.int64,
    v_heads: tl.int32,
    group: tl.int32,
    scratch_rows: tl.int64,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turns `z` into dv. `d_q` and `d_k` have a row for each value head."""
    head = tl.program_id(0) % v_heads
    row, start, tokens = plan.load_tile(tile_table, tl.program_id(0) // v_heads)
    if tokens == 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    operand: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    token, place = tl.arange(0, TILE), (row * length + start) * v_heads + head
    i, j = levels.pairs(False)
    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, K)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    g = tiles.first_row(g, (g_row, g_token, g_head), row, start, head, K)
    d_out = tiles.first_row(d_out, (out_row, out_token, out_head), row, start, head, V)
    y, z, entry = y + place * V, z + place * V, tl.program_id(0).to(tl.int64)
    kept, d_kept = kept + entry * (K * V), d_kept + entry * (K * V)
    key_step, value_step = tiles.dense(v_heads, K), tiles.dense(v_heads, V)
    if a_log is not None:
        a_log = tl.load(a_log + head * a_log_head)
    if dt_bias is not None:
        dt_bias += head * dt_bias_head
    prepared = (head * scratch_rows + row * length + start) * tiles.SCALES
    strength, k_kept = tiles.load_pair(scales + prepared + tiles.OTHER_SCALES, tokens)
    q_factor, k_unit = tiles.load_pair(extras + prepared, tokens)
    push = strength * k_unit
    pull = -push * k_kept

    # Between the tile's own tokens.
    oy, zy, yo, yz = shared.pairings(d_out, out_token, y, z, value_step, tokens, V, BLOCK)
    tl.store(d_beta + place + token * v_heads, tiles.diagonal(zy) * k_kept, token < tokens)
    own = tiles.diagonal(oy) * q_factor * push
    by_scores = tl.where(i > j, oy * q_factor[:, None] * push[None, :], yo * push[:, None] * q_factor[None, :])
    by_overlaps = tl.where(i > j, zy * pull[:, None] * push[None, :], yz * push[:, None] * pull[None, :])
    near_scores, near_overlaps = (
        levels.diagonal_blocks(by_scores).to(dtype),
        levels.diagonal_blocks(by_overlaps).to(dtype),
    )
    by_scores, by_overlaps = by_scores.to(dtype), by_overlaps.to(dtype)

    for first_key in tl.range(0, K, BLOCK, disable_licm=True):
        key = first_key + tl.arange(0, BLOCK)

        # Through the states.
        os, zs = tl.zeros([TILE, BLOCK], tl.float32), tl.zeros([TILE, BLOCK], tl.float32)
        ys, through = os, tl.zeros([BLOCK], tl.float32)
        for first in range(0, V, BLOCK):
            value = first + tl.arange(0, BLOCK)
            at, inside = value[:, None] * K + key[None, :], (value[:, None] < V) & (key[None, :] < K)
            state, d_state = tl.load(kept + at, inside, 0.0), tl.load(d_kept + at, inside, 0.0)
            os = product(tiles.load_rows(d_out, out_token, tokens, value, V), state, os)
            zs = product(tiles.load_rows(z, value_step, tokens, value, V), state, zs)
            ys = product(tiles.load_rows(y, value_step, tokens, value, V), d_state, ys)
            through += tl.sum(state.to(tl.float32) * d_state, 0)
        logs = levels.load_gates(g, g_token, tokens, key, a_log, dt_bias, lower_bound, operand, K)
        queries, keys = tiles.load_rows(q, q_token, tokens, key, K), tiles.load_rows(k, k_token, tokens, key, K)
        through *= tl.load(decays + entry * K + key, key < K, 0.0)
        decay = tl.exp2(levels.logarithms(j <= i, logs))
        os, zs = os * decay * q_factor[:, None], zs * decay * pull[:, None]
        d_gates = tl.broadcast_to(through[None, :], [TILE, BLOCK])
        d_gates = product(tl.where(i <= j, 1.0, 0.0), tl.fma(os, queries, zs * keys).to(dtype), d_gates)
        ys *= tl.exp2(levels.logarithms(j > i, logs)) * push[:, None]
        d_gates = product(tl.where(i > j, 1.0, 0.0), (ys * keys).to(dtype), d_gates)
        totals = (tl.fma(own[:, None], keys, os), tl.fma(own[:, None], queries, zs + ys), d_gates)

        # The levels.
        for level in range(levels.BLOCK_LEVELS, levels.LEVELS):
            totals = _add_level(totals, queries, keys, logs, by_scores, by_overlaps, level, False)
        for level in range(levels.BLOCK_LEVELS):
            totals = _add_level(totals, queries, keys, logs, near_scores, near_overlaps, level, True)
        tiles.store_rows(d_q + place * K, key_step, tokens, key, totals[0], K)
        tiles.store_rows(d_k + place * K, key_step, tokens, key, totals[1], K)
        tiles.store_rows(d_g + place * K, key_step, tokens, key, totals[2], K)

    tl.debug_barrier()  # all have read Z
    for first in range(0, V, BLOCK):
        value = first + tl.arange(0, BLOCK)
        solved = tiles.load_rows(z, value_step, tokens, value, V)
        tiles.store_rows(z, value_step, tokens, value, solved * strength[:, None], V)
