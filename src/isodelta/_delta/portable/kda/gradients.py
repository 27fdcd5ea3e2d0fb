"""The gradients of one tile and value head, from what `sweeps` left. Compare `portable.gradients`.

`y` holds U before its rows are scaled by the strength, so the strength's gradient is the row sum of Z * Y. Each
weight hands its gradient to just the gates in its span, which keeps the small gradients of strong gates.

There are two kernels, so that the tiles that each hands to `wgmma` have one width. See `tiles.channels`.
"""

import triton
import triton.language as tl

from isodelta._delta.portable import gradients as shared
from isodelta._delta.portable import plan, tiles
from isodelta._delta.portable.kda import levels
from isodelta._delta.portable.tiles import TILE, product


@triton.jit
def _through_states(
    d_out: tl.tensor,
    out_stride: int,
    u: tl.tensor,
    z: tl.tensor,
    stride: int,
    kept: tl.tensor,
    d_kept: tl.tensor,
    tokens: tl.tensor,
    key: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For some key channels: dO S, Z S, U dS, and the sums of S * dS."""
    BLOCK: tl.constexpr = key.shape[0]
    os, zs = tl.zeros([TILE, BLOCK], tl.float32), tl.zeros([TILE, BLOCK], tl.float32)
    us, both = os, tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, V, BLOCK):
        value = first + tl.arange(0, BLOCK)
        at, inside = value[:, None] * K + key[None, :], (value[:, None] < V) & (key[None, :] < K)
        state, d_state = tl.load(kept + at, inside, 0.0), tl.load(d_kept + at, inside, 0.0)
        os = product(tiles.load_rows(d_out, out_stride, tokens, value, V), state, os)
        zs = product(tiles.load_rows(z, stride, tokens, value, V), state, zs)
        us = product(tiles.load_rows(u, stride, tokens, value, V), d_state, us)
        both = product(tl.trans(state), d_state, both)
    return os, zs, us, tiles.diagonal(both)


@triton.jit
def _to_gates(spans: tl.tensor, d_logs: tl.tensor, d_g: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Strong gates have tiny gradients, for which fp16 lacks the range. Two terms in bf16 take its place."""
    high = d_logs.to(tl.bfloat16 if dtype == tl.float16 else dtype)
    if dtype == tl.float16:
        d_g = levels.apply(spans, (d_logs - high).to(tl.bfloat16), d_g)
    return levels.apply(spans, high, d_g)


@triton.jit
def _add_level(
    totals: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    matrices: tl.tuple,
    ones: tl.tensor,
    level: int,
    dtype: tl.constexpr,
) -> tl.tuple:
    """`totals` are dq, dk and dg. The matrices are symmetric, so a product serves both sides of a cut."""
    d_q, d_k, d_g = totals
    by_scores, by_overlaps = matrices
    i, j = levels.pairs(len(ones.shape) == 3)
    weight = levels.weights(tl.where(levels.span(i, j, level), ones, 0.0), g)
    spanned = tl.where(levels.span(j, i, level), ones, 0.0)
    late = (tl.arange(0, TILE)[:, None] >> level) & 1 == 1
    mixed, keys = tl.where(late, q, k) * weight, k * weight
    i, j = levels.pairs(len(by_scores.shape) == 3)
    own = levels.parted(i, j, level)
    d_mixed = levels.apply(tl.where(own, by_scores, 0.0), mixed.to(dtype), None)
    d_keys = levels.apply(tl.where(own, by_overlaps, 0.0), keys.to(dtype), None)
    d_g = _to_gates(spanned, tl.fma(mixed, d_mixed, keys * d_keys), d_g, dtype)
    d_k = tl.fma(d_keys, weight, d_k)
    return tl.where(late, tl.fma(d_mixed, weight, d_q), d_q), tl.where(late, d_k, tl.fma(d_mixed, weight, d_k)), d_g


@triton.jit
def _load_near(matrices: tl.tensor, tokens: tl.tensor, SECOND: tl.constexpr) -> tl.tensor:
    """The diagonal blocks of a triangle plus its transpose. Products leave them in the layout that uses them."""
    i, j = levels.pairs(True)
    lower = tl.load(*tiles.triangle(matrices, tokens, i, j, SECOND), 0.0)
    identity = tl.where(i == j, 1.0, 0.0)
    return product(identity, lower, product(identity, levels.transposed(lower), None))


@triton.jit(do_not_specialize=range(14, 20))
def undecayed(
    matrices: tl.tensor,
    decays: tl.tensor,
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
    out_row: tl.int64,
    out_token: tl.int32,
    out_head: tl.int64,
    length: tl.int64,
    v_heads: tl.int32,
    scratch_rows: tl.int64,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turns `z` into dv, and writes dbeta. What passes between the tile's own tokens and through the states, still
    without any decay, waits in `matrices`, `decays` and the other gradients.
    """
    head = tl.program_id(0) % v_heads
    row, start, tokens = plan.load_tile(tile_table, tl.program_id(0) // v_heads)
    if tokens == 0:
        return
    token, place = tl.arange(0, TILE), (row * length + start) * v_heads + head
    i, j = levels.pairs(False)
    d_out = tiles.first_row(d_out, (out_row, out_token, out_head), row, start, head, V)
    y, z, entry = y + place * V, z + place * V, tl.program_id(0).to(tl.int64)
    kept, d_kept = kept + entry * (K * V), d_kept + entry * (K * V)
    key_step, value_step = tiles.dense(v_heads, K), tiles.dense(v_heads, V)
    d_q, d_k, d_g, decays = d_q + place * K, d_k + place * K, d_g + place * K, decays + entry * K
    prepared = head * scratch_rows + row * length + start
    matrices += prepared * tiles.TRIANGLE
    strength, k_kept = tiles.load_pair(scales + prepared * tiles.SCALES + tiles.OTHER_SCALES, tokens)
    q_factor, k_unit = tiles.load_pair(extras + prepared * tiles.SCALES, tokens)
    push = strength * k_unit
    pull = -push * k_kept

    oy, zy, _, _ = shared.pairings(d_out, out_token, y, z, value_step, tokens, V, BLOCK)
    tl.store(d_beta + place + token * v_heads, tiles.diagonal(zy) * k_kept, token < tokens)
    tiles.store_triangle(matrices, tokens, 0, tl.where(i >= j, oy * q_factor[:, None] * push[None, :], 0.0))
    tiles.store_triangle(matrices, tokens, 1, tl.where(i > j, zy * pull[:, None] * push[None, :], 0.0))
    for first_key in range(0, K, BLOCK):
        key = first_key + tl.arange(0, BLOCK)
        os, zs, ys, both = _through_states(d_out, out_token, y, z, value_step, kept, d_kept, tokens, key, K, V)
        tiles.store_rows(d_g, key_step, tokens, key, os * q_factor[:, None], K)
        tiles.store_rows(d_k, key_step, tokens, key, zs * pull[:, None], K)
        tiles.store_rows(d_q, key_step, tokens, key, ys * push[:, None], K)
        tl.store(decays + key, both * tl.load(decays + key, key < K), key < K)
    tl.debug_barrier()  # all have read Z
    for first in range(0, V, BLOCK):
        value = first + tl.arange(0, BLOCK)
        solved = tiles.load_rows(z, value_step, tokens, value, V)
        tiles.store_rows(z, value_step, tokens, value, solved * strength[:, None], V)


@triton.jit(do_not_specialize=range(10, 27))
def gradients(
    matrices: tl.tensor,
    decays: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    tile_table: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_g: tl.tensor,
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
    length: tl.int64,
    v_heads: tl.int32,
    group: tl.int32,
    scratch_rows: tl.int64,
    K: tl.constexpr,
) -> None:
    """Applies the decays to what `undecayed` left. `d_q` and `d_k` have a row for each value head."""
    head = tl.program_id(0) % v_heads
    row, start, tokens = plan.load_tile(tile_table, tl.program_id(0) // v_heads)
    if tokens == 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    operand: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    i, j = levels.pairs(False)
    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, K)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    g = tiles.first_row(g, (g_row, g_token, g_head), row, start, head, K)
    if a_log is not None:
        a_log = tl.load(a_log + head * a_log_head)
    if dt_bias is not None:
        dt_bias += head * dt_bias_head
    first, key_step = ((row * length + start) * v_heads + head) * K, tiles.dense(v_heads, K)
    d_q, d_k, d_g, decays = d_q + first, d_k + first, d_g + first, decays + tl.program_id(0).to(tl.int64) * K
    matrices += (head * scratch_rows + row * length + start) * tiles.TRIANGLE

    far_scores, far_overlaps = tiles.load_triangle(matrices, tokens, 0), tiles.load_triangle(matrices, tokens, 1)
    far_scores, far_overlaps = far_scores + tl.trans(far_scores), far_overlaps + tl.trans(far_overlaps)
    near_scores, near_overlaps = _load_near(matrices, tokens, 0), _load_near(matrices, tokens, 1)
    far_ones, near_ones = tl.full([TILE, TILE], 1.0, tl.float32), tl.fma(near_scores, 0.0, 1.0)
    own = tl.load(*tiles.triangle(matrices, tokens, i, i, 0), 0.0).to(tl.float32)
    for first_key in tl.range(0, K, levels.WIDTH, num_stages=1):
        key = first_key + tl.arange(0, levels.WIDTH)
        logs = levels.load_gates(g, g_token, tokens, key, a_log, dt_bias, lower_bound, operand, K)
        queries, keys = levels.load_rows(q, q_token, tokens, key, K), levels.load_rows(k, k_token, tokens, key, K)
        decay = levels.weights(j <= i, logs)
        os = levels.load_rows(d_g, key_step, tokens, key, K) * decay
        zs = levels.load_rows(d_k, key_step, tokens, key, K) * decay
        ys = levels.load_rows(d_q, key_step, tokens, key, K) * levels.weights(j > i, logs)
        d_gates = tl.broadcast_to(tl.load(decays + key, key < K, 0.0)[None, :], [TILE, levels.WIDTH])
        d_gates = _to_gates((i <= j).to(tl.float32), tl.fma(os, queries, zs * keys), d_gates, dtype)
        d_gates = _to_gates((i > j).to(tl.float32), ys * keys, d_gates, dtype)
        totals = (tl.fma(own, keys, os), tl.fma(own, queries, zs + ys), d_gates)
        far, near = (far_scores, far_overlaps), (near_scores, near_overlaps)
        if dtype == tl.float32:  # in a loop, since each level's matrices would not all fit in shared memory
            for level in range(levels.BLOCK_LEVELS, levels.LEVELS):
                totals = _add_level(totals, queries, keys, logs, far, far_ones, level, dtype)
        else:
            totals = _add_level(totals, queries, keys, logs, far, far_ones, levels.LEVELS - 1, dtype)
            totals = _add_level(totals, queries, keys, logs, far, near_ones, levels.BLOCK_LEVELS, dtype)
        for level in range(levels.BLOCK_LEVELS):
            totals = _add_level(totals, queries, keys, logs, near, near_ones, level, dtype)
        tiles.store_rows(d_q, key_step, tokens, key, totals[0], K)
        tiles.store_rows(d_k, key_step, tokens, key, totals[1], K)
        tiles.store_rows(d_g, key_step, tokens, key, totals[2], K)
