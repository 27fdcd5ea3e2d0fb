"""The gradients of one tile and value head, by one warpgroup, 64 key channels at a time.

Two blocks fit on an SM, and one computes while the other waits for memory.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta import call
from isodelta._delta.hopper import mma, ptx
from isodelta._delta.hopper.fragments import (
    BLOCK,
    MATRIX,
    ROWS,
    cut,
    diagonal,
    glue,
    indices,
    load_rows,
    load_transposed,
    load_vector,
    narrow,
    own_block,
    store_block,
    store_vector,
    strip_at,
    times_transposed,
    widen,
)
from isodelta._delta.hopper.kda.backward import decays, logs
from isodelta._delta.hopper.kda.backward.memory import (
    CHUNKS,
    await_all_but,
    chunks,
    fetch,
    load_chunks,
    reserve,
    turned_rows,
)
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.portable import plan, tiles

EPSILON = gl.constexpr(call.EPSILON)

# Shared memory, as byte offsets.
D_OUT, Y, Z, STATE, D_STATE, Q, K, BY_SCORES, BY_OVERLAPS, VECTORS = (
    gl.constexpr(MATRIX.value * i) for i in (0, 2, 4, 6, 8, 10, 11, 12, 13, 14)
)
Q_ROWS, K_ROWS = D_OUT, gl.constexpr(3 * MATRIX.value)  # once the states are done
Q_FACTORS, PULLS, PUSHES, STRENGTHS, SIZE = (gl.constexpr(VECTORS.value + 256 * i) for i in range(5))


@gluon.jit
def _fetch_states(kept: gl.tensor, d_kept: gl.tensor) -> None:
    for i in gl.static_range(2):
        fetch(STATE + i * MATRIX, kept + i * 64 * 128, 16, 64)
        fetch(D_STATE + i * MATRIX, d_kept + i * 64 * 128, 16, 64)
    ptx.do("cp.async.commit_group;")


@gluon.jit
def _fetch_keys(q: gl.tensor, q_stride: gl.tensor, k: gl.tensor, k_stride: gl.tensor, tokens: gl.tensor) -> None:
    fetch(Q, q, q_stride, tokens)
    fetch(K, k, k_stride, tokens)
    ptx.do("cp.async.commit_group;")


@gluon.jit
def _times_rows(a: gl.tensor, offset: gl.constexpr) -> gl.tensor:
    return mma.with_rows(a, mma.locate(shared(offset)))


@gluon.jit
def _store_triangles(q_factor: gl.tensor, pull: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Returns the row sums of Z * Y. No reader looks above the diagonal."""
    oy, zy = _times_rows(load_rows(shared(D_OUT), dtype), Y), _times_rows(load_rows(shared(Z), dtype), Y)
    oy, zy = mma.finish(oy, 0), mma.finish(zy, 0)
    push = load_vector(shared(PUSHES), 64)
    by_scores, by_overlaps = narrow(oy * q_factor[:, None] * push, dtype), narrow(zy * pull[:, None] * push, dtype)
    for j in gl.static_range(4):
        store_block(strip_at(shared(BY_SCORES), own_block(), j, ptx.lane()), cut(by_scores)[j], False)
        store_block(strip_at(shared(BY_OVERLAPS), own_block(), j, ptx.lane()), cut(by_overlaps)[j], False)
    row, column = indices(64)
    return gl.sum(gl.where(row == column, zy, 0.0), 1)


@gluon.jit
def _through_states(dtype: gl.constexpr) -> gl.tuple:
    """The transposes of dO S, Z S and Y dS, in strips and with their tokens' factors, and the sums of S * dS."""
    state = glue((load_transposed(shared(STATE), dtype), load_transposed(shared(STATE + MATRIX), dtype)))
    os, zs = _times_rows(state, D_OUT), _times_rows(state, Z)
    d_state = glue((load_transposed(shared(D_STATE), dtype), load_transposed(shared(D_STATE + MATRIX), dtype)))
    ys = _times_rows(d_state, Y)
    os, zs, ys = mma.finish(os, 0), mma.finish(zs, 0), mma.finish(ys, 0)
    both = gl.zeros([64, 16], gl.float32, BLOCK)
    for j in gl.static_range(8):
        both = times_transposed(cut(state)[j], cut(d_state)[j], both)
    os *= load_vector(shared(Q_FACTORS), 64)
    zs = narrow(zs * load_vector(shared(PULLS), 64), dtype)  # in fp32 these would spill
    return cut(os), cut(zs), cut(narrow(ys * load_vector(shared(PUSHES), 64), dtype)), diagonal(both)


@gluon.jit
def _fetch_rows(
    offset: gl.constexpr, x: gl.tensor, x_stride: gl.tensor, d_x: gl.tensor, stride: gl.tensor, tokens: gl.tensor
) -> None:
    """For `_finish`: both halves of q or k, and the first of its gradient."""
    fetch(offset, x, x_stride, tokens)
    fetch(offset + MATRIX, x + 64, x_stride, tokens)
    fetch(offset + 2 * MATRIX, d_x, stride, tokens)


@gluon.jit
def _finish(
    rows: gl.constexpr, offset: gl.constexpr, d_x: gl.tensor, stride: gl.tensor, tokens: gl.tensor, normalize: gl.tensor
) -> None:
    """Stores the second half of a gradient. With `normalize`, both halves lose their part along the row."""
    dtype: gl.constexpr = d_x.dtype.element_ty
    address, pointer, mask = chunks(offset, d_x, stride, tokens)
    second = load_chunks(address, dtype)
    if normalize != 0:
        address += rows - offset
        a, b = widen(load_chunks(address, dtype)), widen(load_chunks(address + MATRIX, dtype))
        d_a, d_b = widen(load_chunks(address + 2 * MATRIX, dtype)), widen(second)
        along = -gl.sum(gl.fma(a, d_a, b * d_b), 1) / (gl.sum(gl.fma(a, a, b * b), 1) + EPSILON)
        gl.store(pointer, narrow(gl.fma(a, along[:, None], d_a), dtype), mask)
        second = narrow(gl.fma(b, along[:, None], d_b), dtype)
    gl.store(pointer + 64, second, mask)


@gluon.jit(do_not_specialize=range(15, 29))
def gradients(
    q: gl.tensor,
    k: gl.tensor,
    d_out: gl.tensor,
    y: gl.tensor,
    z: gl.tensor,
    kept: gl.tensor,
    d_kept: gl.tensor,
    scales: gl.tensor,
    extras: gl.tensor,
    tile_table: gl.tensor,
    d_q: gl.tensor,
    d_k: gl.tensor,
    d_g: gl.tensor,
    d_beta: gl.tensor,
    handed: gl.tensor,
    q_row: gl.int64,
    q_token: gl.int32,
    q_head: gl.int64,
    k_row: gl.int64,
    k_token: gl.int32,
    k_head: gl.int64,
    out_row: gl.int64,
    out_token: gl.int32,
    out_head: gl.int64,
    length: gl.int64,
    v_heads: gl.int32,
    group: gl.int32,
    scratch_rows: gl.int64,
    normalize: gl.int32,
) -> None:
    """Turns `z` into dv, or in fp16 into dv / beta. `d_q` and `d_k` have a row for each value head."""
    dtype: gl.constexpr = q.dtype.element_ty
    head = gl.program_id(0) % v_heads
    row, start, tokens = plan.load_tile(tile_table, gl.program_id(0) // v_heads)
    if tokens == 0:
        return
    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, 128)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, 128)
    d_out = tiles.first_row(d_out, (out_row, out_token, out_head), row, start, head, 128)
    place, entry = (row * length + start) * v_heads + head, gl.program_id(0).to(gl.int64) * (128 * 128)
    y, z, d_q, d_k, d_g = y + place * 128, z + place * 128, d_q + place * 128, d_k + place * 128, d_g + place * 128
    kept, d_kept, dense = kept + entry, d_kept + entry, tiles.dense(v_heads, 128)

    token = gl.arange(0, 64, ROWS)
    own = (head * scratch_rows + row * length + start + token) * tiles.SCALES
    strength = gl.load(scales + own + tiles.OTHER_SCALES, token < tokens, 0.0)
    k_kept = gl.load(scales + own + tiles.OTHER_SCALES + 1, token < tokens, 0.0)
    q_factor, k_unit = gl.load(extras + own, token < tokens, 0.0), gl.load(extras + own + 1, token < tokens, 0.0)
    ptx.pin()  # or these would queue behind the matrices
    for i in gl.static_range(2):
        fetch(D_OUT + i * MATRIX, d_out + 64 * i, out_token, tokens)
        fetch(Y + i * MATRIX, y + 64 * i, dense, tokens)
        fetch(Z + i * MATRIX, z + 64 * i, dense, tokens)
    ptx.do("cp.async.commit_group;")
    _fetch_states(kept, d_kept)
    _fetch_keys(q, q_token, k, k_token, tokens)
    logs.prefetch(handed)
    push = strength * k_unit
    pull = -push * k_kept
    store_vector(shared(Q_FACTORS), q_factor)
    store_vector(shared(PULLS), pull)
    store_vector(shared(PUSHES), push)
    ptx.store_shared(shared(STRENGTHS) + 4 * token, k_kept if dtype == gl.float16 else strength)

    await_all_but(2)
    gl.store(d_beta + place + token * v_heads, _store_triangles(q_factor, pull, dtype) * k_kept, token < tokens)
    strengths = ptx.load_shared(shared(STRENGTHS) + 4 * gl.arange(0, 64, gl.SliceLayout(1, CHUNKS)))[:, None]
    for i in gl.static_range(2):
        address, pointer, mask = chunks(Z + i * MATRIX, z + 64 * i, dense, tokens)
        gl.store(pointer, narrow(widen(load_chunks(address, dtype)) * strengths, dtype), mask)

    places = decays.Places(shared(Q), shared(K), shared(BY_SCORES), shared(BY_OVERLAPS))
    for first in tl.range(0, 128, 64, disable_licm=True):  # what is hoisted spills
        await_all_but(1)
        os, zs, ys, through = _through_states(dtype)
        gates, wholes = logs.load(handed, first)
        await_all_but(0, False)
        if first == 0:
            _fetch_states(kept + 64, d_kept + 64)
        elif normalize != 0:
            _fetch_rows(Q_ROWS, q, q_token, d_q, dense, tokens)
            _fetch_rows(K_ROWS, k, k_token, d_k, dense, tokens)
            ptx.do("cp.async.commit_group;")
        totals = decays.across_blocks(places, gates, wholes, os, zs, ys, through)
        lane = ptx.thread_here()
        for b in range(4):
            d_gates = decays.within_block(places, gates[0], totals[0], b, lane, dtype)
            gates, totals = gates[1:] + gates[3:], totals[1:] + totals[3:]
            target, wanted = turned_rows(d_g + first + 128 * b * dense, dense, tokens - 16 * b, 16)
            gl.store(target, d_gates, wanted, eviction_policy="evict_first")
        ptx.sync_warpgroup()
        if first == 0:  # a thread fetches into the chunks that it has just read
            address, pointer, mask = chunks(Q, d_q, dense, tokens)
            gl.store(pointer, load_chunks(address, dtype), mask)
            address, pointer, mask = chunks(K, d_k, dense, tokens)
            gl.store(pointer, load_chunks(address, dtype), mask)
            _fetch_keys(q + 64, q_token, k + 64, k_token, tokens)

    await_all_but(0, False)
    _finish(Q_ROWS, Q, d_q, dense, tokens, normalize)
    _finish(K_ROWS, K, d_k, dense, tokens, normalize)
    reserve(SIZE)
