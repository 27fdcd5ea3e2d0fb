"""The gradients of one tile and value head, from what `sweeps` left. The formulas are those of `cpu_backward`.

The lengths of q and k count as constants until the end, or until `finish`. Both orientations of a matrix are
multiplied out: on Hopper, Triton 3.4 to 3.7 can miscompile a product whose operand is another's transposed result.
"""

import triton
import triton.language as tl

from isodelta._delta import call
from isodelta._delta.portable import plan, prepare, tiles
from isodelta._delta.portable.tiles import TILE, product

EPSILON = tl.constexpr(call.EPSILON)


@triton.jit
def pairings(
    d_out: tl.tensor,
    out_stride: int,
    u: tl.tensor,
    z: tl.tensor,
    stride: int,
    tokens: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """dO U^T, Z U^T and their transposes."""
    ou, zu = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    uo, uz = ou, zu
    for first in range(0, V, BLOCK):
        value = first + tl.arange(0, BLOCK)
        o_part = tiles.load_rows(d_out, out_stride, tokens, value, V)
        u_part, z_part = tiles.load_rows(u, stride, tokens, value, V), tiles.load_rows(z, stride, tokens, value, V)
        ou, uo = product(o_part, tl.trans(u_part), ou), product(u_part, tl.trans(o_part), uo)
        zu, uz = product(z_part, tl.trans(u_part), zu), product(u_part, tl.trans(z_part), uz)
    return ou, zu, uo, uz


@triton.jit
def _load_states(
    states: tl.tuple, value: tl.tensor, key: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at, inside = value[:, None] * K + key[None, :], (value[:, None] < V) & (key[None, :] < K)
    return tl.load(states[0] + at, inside, 0.0), tl.load(states[1] + at, inside, 0.0)


@triton.jit
def _through_states(
    d_out: tl.tensor,
    out_stride: int,
    u: tl.tensor,
    z: tl.tensor,
    stride: int,
    states: tl.tuple,
    tokens: tl.tensor,
    key: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """dO S, Z S, U dS, and the terms of the sum of S * dS, for some key channels."""
    os, through = tl.zeros([TILE, key.shape[0]], tl.float32), tl.zeros([BLOCK], tl.float32)
    zs, us = os, os
    for first in range(0, V, BLOCK):
        value = first + tl.arange(0, BLOCK)
        state, d_state = _load_states(states, value, key, K, V)
        os = product(tiles.load_rows(d_out, out_stride, tokens, value, V), state, os)
        zs = product(tiles.load_rows(z, stride, tokens, value, V), state, zs)
        us = product(tiles.load_rows(u, stride, tokens, value, V), d_state, us)
        through += _inner(state, d_state)
    return os, zs, us, through


@triton.jit
def _load_pair(scales: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Triton loads single vectors in each layout that uses them, where a pair would pass through shared memory."""
    token = tl.arange(0, TILE)
    scales += token * tiles.SCALES
    return tl.load(scales, token < tokens, 0.0), tl.load(scales + 1, token < tokens, 0.0)


@triton.jit
def _inner(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)


@triton.jit
def _across(d_x: tl.tensor, x: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """What the normalisation of whole rows leaves of their gradient."""
    return tl.fma(x.to(tl.float32), (_inner(d_x, x) * -unit * unit)[:, None], d_x)


@triton.jit(do_not_specialize=range(15, 31))
def gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    u: tl.tensor,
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
    q_row: tl.int64,
    q_token: tl.int32,
    q_head: tl.int64,
    k_row: tl.int64,
    k_token: tl.int32,
    k_head: tl.int64,
    v_row: tl.int64,
    v_token: tl.int32,
    v_head: tl.int64,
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
    KEYS: tl.constexpr,
    FINISH: tl.constexpr,
) -> None:
    """Turns `z` into dv. `d_q` and `d_k` have a row for each value head, which with FINISH is their result."""
    head = tl.program_id(0) % v_heads
    row, start, tokens = plan.load_tile(tile_table, tl.program_id(0) // v_heads)
    if tokens == 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    token, place = tl.arange(0, TILE), (row * length + start) * v_heads + head
    i, j = token[:, None], token[None, :]
    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, K)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    v = tiles.first_row(v, (v_row, v_token, v_head), row, start, head, V)
    d_out = tiles.first_row(d_out, (out_row, out_token, out_head), row, start, head, V)
    u, z, entry = u + place * V, z + place * V, tl.program_id(0).to(tl.int64) * (K * V)
    states = kept + entry, d_kept + entry
    key_step, value_step = tiles.dense(v_heads, K), tiles.dense(v_heads, V)
    prepared = (head * scratch_rows + row * length + start) * tiles.SCALES
    scales, extras = scales + prepared, extras + prepared

    # Where one block is all, everything is loaded at once. Each product then waits until its result is needed.
    HELD: tl.constexpr = K <= BLOCK and V <= BLOCK
    if HELD:
        every = tl.arange(0, BLOCK)
        o_all = tiles.load_rows(d_out, out_token, tokens, every, V)
        u_all = tiles.load_rows(u, value_step, tokens, every, V)
        z_all = tiles.load_rows(z, value_step, tokens, every, V)
        v_all = tiles.load_rows(v, v_token, tokens, every, V)
        queries, keys = tiles.load_rows(q, q_token, tokens, every, K), tiles.load_rows(k, k_token, tokens, every, K)
        state, d_state = _load_states(states, every, every, K, V)
    key_scale, query_scale = _load_pair(scales + tiles.READ_SCALES, tokens)
    strength, write_scale = _load_pair(scales + tiles.OTHER_SCALES, tokens)
    total, total_low = _load_pair(extras, tokens)
    k_unit, k_kept = _load_pair(extras + 2, tokens)
    q_factor, q_unit = _load_pair(extras + 4, tokens)
    k_factor = k_unit * k_kept

    # Between the tile's own tokens.
    if HELD:
        terms, by_values = _inner(state, d_state), _inner(z_all, v_all)
        tl.debug_barrier()  # all have read Z
        tiles.store_rows(z, value_step, tokens, every, z_all * strength[:, None], V)
        uo, uz = product(u_all, tl.trans(o_all), None), product(u_all, tl.trans(z_all), None)
    else:
        ou, zu, uo, uz = pairings(d_out, out_token, u, z, value_step, tokens, V, BLOCK)
    pull = -strength * k_factor
    mirrored = prepare.decay_between(-total, -total_low, uo, (j >= i) & (j < tokens), dtype) * k_unit[:, None]
    by_queries = (uo * mirrored * q_factor[None, :]).to(dtype)
    uz = (uz * (mirrored * pull[None, :])).to(dtype)
    if HELD:
        by_queries, uz = tiles.settled(by_queries), tiles.settled(uz)
        ou, zu = product(o_all, tl.trans(u_all), None), product(z_all, tl.trans(u_all), None)
    weight = prepare.decay_between(total, total_low, ou, (i >= j) & (i < tokens), dtype) * k_unit[None, :]
    ou *= weight * q_factor[:, None]
    zu = tl.where(i > j, zu * weight, 0.0)
    by_keys = tl.where(i < j, uz, (zu * pull[:, None]).to(dtype))
    if HELD:
        by_keys = tiles.settled(by_keys)
        qk, kk = product(queries, tl.trans(keys), None), product(keys, tl.trans(keys), None)
    else:
        qk, kk, _, _ = pairings(q, q_token, k, k, k_token, tokens, K, BLOCK)
    zu *= kk
    d_strength = -k_factor * tl.sum(zu, 1)
    # Gate t scales whatever passes from before t to t or later. Summing just those terms, rather than taking a
    # difference of running sums, keeps the small gradients of strong gates.
    passing = product(ou * qk + zu * pull[:, None], tl.where(i < j, 1.0, 0.0).to(dtype), None)
    d_decay = tl.sum(tl.where(i >= j, passing, 0.0), 0)
    ou = ou.to(dtype)

    # Through the states.
    q_reads, k_reads, writes = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    through = tl.zeros([BLOCK], tl.float32)
    for first_key in range(0, K, KEYS):
        key = first_key + tl.arange(0, KEYS)
        if HELD:
            os = product(o_all, state, None)
        else:
            os, zs, us, terms = _through_states(d_out, out_token, u, z, value_step, states, tokens, key, K, V, BLOCK)
            queries, keys = tiles.load_rows(q, q_token, tokens, key, K), tiles.load_rows(k, k_token, tokens, key, K)
        q_reads += _inner(os, queries)
        d_x = product(ou, keys, os * query_scale[:, None])
        tiles.store_rows(d_q + place * K, key_step, tokens, key, _across(d_x, queries, q_unit) if FINISH else d_x, K)
        if HELD:
            zs, us = product(z_all, state, None), product(u_all, d_state, None)
        through += terms
        k_reads += _inner(zs, keys)
        writes += _inner(us, keys)
        d_x = tl.fma(zs, (strength * key_scale)[:, None], us * write_scale[:, None])
        d_x = product(by_keys, keys, product(by_queries, queries, d_x))
        tiles.store_rows(d_k + place * K, key_step, tokens, key, _across(d_x, keys, k_unit) if FINISH else d_x, K)

    k_reads *= key_scale
    from_state, to_state = q_reads * query_scale + k_reads * strength, writes * write_scale
    d_decay += tl.sum(tl.where(i >= j, from_state[:, None], to_state[:, None]), 0)
    d_decay += tl.sum(through, 0) * tiles.load_decay(scales, tokens)
    tl.store(d_g + place + token * v_heads, d_decay, token < tokens)

    if HELD:
        d_strength += by_values
    else:
        tl.debug_barrier()  # all have read Z
        for first in range(0, V, BLOCK):
            value = first + tl.arange(0, BLOCK)
            solved = tiles.load_rows(z, value_step, tokens, value, V)
            d_strength += _inner(solved, tiles.load_rows(v, v_token, tokens, value, V))
            tiles.store_rows(z, value_step, tokens, value, solved * strength[:, None], V)
    tl.store(d_beta + place + token * v_heads, (d_strength + k_reads) * k_kept, token < tokens)


@triton.jit(do_not_specialize=range(3, 10))
def finish(
    x: tl.tensor,
    parts: tl.tensor,
    d_x: tl.tensor,
    x_row: tl.int64,
    x_token: tl.int64,
    x_head: tl.int64,
    length: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    normalize: tl.int32,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Sums the gradient of q or k over a key head's value heads, in order, and takes it through the normalisation."""
    head, step, steps = tl.program_id(0) % heads, tl.program_id(0) // heads, tl.cdiv(length, ROWS).to(tl.int32)
    batch, token = step // steps, (step % steps).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, key = (batch * length + token) * heads + head, tl.arange(0, WIDTH)[None, :]
    mask = (token < length) & (key < K)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for member in range(group):
        total += tl.load(parts + (row * group + member) * K + key, mask, 0.0)
    if normalize != 0:
        at = tiles.first_row(x, (x_row, x_token, x_head), batch, token, head, K)
        raw = tl.load(at + key, mask, 0.0).to(tl.float32)
        total -= raw * (tl.sum(raw * total, 1) / (tl.sum(raw * raw, 1) + EPSILON))[:, None]
    tl.store(d_x + row * K + key, total.to(d_x.dtype.element_ty), mask)


@triton.jit(do_not_specialize=range(10))
def fill(
    sequences: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    key_width: tl.int64,
    value_width: tl.int64,
    gate_width: tl.int64,
    v_heads: tl.int64,
) -> None:
    """Writes the rows outside every sequence. `sequences` are the plan's last two records."""
    _, start, size, _, _, task = plan.load_sequence(sequences, tl.program_id(1))
    targets, widths = (d_q, d_k, d_v, d_g, d_beta), (key_width, key_width, value_width, gate_width, v_heads)
    for n in tl.static_range(5):
        for first in range(tl.program_id(0) * 1024, size * widths[n], tl.num_programs(0) * 1024):
            at = first + tl.arange(0, 1024)
            tl.store(targets[n] + start * widths[n] + at, plan.filler(task), at < size * widths[n])
