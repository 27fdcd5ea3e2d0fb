"""The gradients' way through a tile's decays. `portable.kda.gradients` has the same formulas.

Matrices are 64 channels by 64 tokens, in four strips of 16 tokens. A warp holds all tokens of its 16 channels, so it
never waits for another, and each result is the next product's left operand as it stands. Right operands are 16 x 16
blocks, of which each warp has a copy.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import (
    BLOCK,
    blend,
    indices,
    load_block,
    load_strip,
    narrow,
    own_block,
    store_block,
    strip_at,
    times_transposed,
    transposed_at,
    widen,
)
from isodelta._delta.portable.kda.levels import BLOCK_LEVELS, GAIN, parted, span


class Places(NamedTuple):
    """In shared memory. dq and dk take the places of q and k."""

    q: gl.tensor
    k: gl.tensor
    by_scores: gl.tensor  # lower triangles
    by_overlaps: gl.tensor


@gluon.jit
def _turned(at: gl.tensor, block: gl.tensor, strip: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The transpose of a matrix's block."""
    return load_block(transposed_at(at, block, strip), gl.zeros([64, 16], dtype, BLOCK), True)


@gluon.jit
def _upright(at: gl.tensor, b: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A diagonal block."""
    return load_block(strip_at(at, b, 0, ptx.lane()) ^ 32 * b, gl.zeros([64, 16], dtype, BLOCK), False)


@gluon.jit
def _product(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return times_transposed(a, b, gl.zeros([64, 16], gl.float32, BLOCK))


@gluon.jit
def _holds(lane: gl.tensor, relation: gl.constexpr, level: gl.constexpr, TRANSPOSE: gl.constexpr = False) -> gl.tensor:
    """A relation between a right operand's tokens: the result's, and the one that is summed over.

    It is taken apart by quarters, so that the compiler sees which are constant or equal, and keeps few registers.
    """
    row, column = indices(16)
    near_row, near_column = lane >> 2 & 7, 2 * (lane & 3) + column % 2
    i, j = (near_column, near_row) if TRANSPOSE else (near_row, near_column)
    first_i, first_j = (column & 8, row & 8) if TRANSPOSE else (row & 8, column & 8)
    inside = gl.where(first_i == 0, relation(i, j, level), relation(i + 8 * (level == 3), j + 8 * (level == 3), level))
    return gl.where(first_i == first_j, inside, relation(first_i, first_j, level))


@gluon.jit
def _since(i: gl.tensor, t: gl.tensor, _: gl.constexpr) -> gl.tensor:
    return t <= i


@gluon.jit
def _until(i: gl.tensor, t: gl.tensor, _: gl.constexpr) -> gl.tensor:
    return t > i


@gluon.jit
def _weights(lane: gl.tensor, g: gl.tensor, spans: gl.constexpr, level: gl.constexpr = 0) -> gl.tensor:
    ones = narrow(gl.where(_holds(lane, spans, level), 1 / GAIN, 0.0), gl.float16)
    g = gl.inline_asm_elementwise("// $0", "=r,0", [g], gl.float16, False, 2)  # cheaper to repeat than to keep
    return gl.exp2(_product(g, ones))


@gluon.jit
def _to_gates(
    lane: gl.tensor,
    d_logs: gl.tensor,
    d_g: gl.tensor,
    dtype: gl.constexpr,
    spans: gl.constexpr,
    level: gl.constexpr = 0,
) -> gl.tensor:
    """In bf16, for its range: strong gates have tiny gradients. For the digits of fp16 that takes two terms."""
    ones, high = narrow(gl.where(_holds(lane, spans, level, True), 1.0, 0.0), gl.bfloat16), narrow(d_logs, gl.bfloat16)
    if dtype == gl.float16:
        d_g = times_transposed(narrow(d_logs - widen(high), gl.bfloat16), ones, d_g)
    return times_transposed(high, ones, d_g)


@gluon.jit
def across_blocks(
    places: Places, g: gl.tuple, wholes: gl.tuple, os: gl.tuple, zs: gl.tuple, ys: gl.tuple, through: gl.tensor
) -> gl.tuple:
    """dq, dk and dg of each strip, from all that enters or leaves its block: the states and the other blocks.

    `wholes` are the blocks' decays. Sums advance block by block, as a state would, so no far level is needed.
    """
    dtype: gl.constexpr = zs[0].dtype
    lane = ptx.thread_here()
    queries: gl.tuple = ()
    readers: gl.tuple = ()
    writers: gl.tuple = ()
    passing: gl.tuple = ()  # all that goes past a block, for each of its gates
    for b in gl.static_range(4):
        q, k = widen(_turned(places.q, b, own_block(), dtype)), widen(_turned(places.k, b, own_block(), dtype))
        since, written = _weights(lane, g[b], _since), k * _weights(lane, g[b], _until)
        queries, readers = queries + (narrow(q * since, dtype),), readers + (narrow(k * since, dtype),)
        writers += (narrow(written, dtype),)
        through *= wholes[b]
        passing += (through * _decay(wholes, b + 1, 4),)
        through += gl.sum(written * widen(ys[b]), 1)
        ptx.pin()

    totals: gl.tuple = ()
    for b in gl.static_range(3, -1, -1):
        q, k, d_q, d_k, d_written = widen(queries[b]), widen(readers[b]), os[b], widen(zs[b]), widen(ys[b])
        if dtype == gl.float16:  # under strong decay the operands have underflowed
            since = _weights(lane, g[b], _since)
            q = widen(_turned(places.q, b, own_block(), dtype)) * since
            k = widen(_turned(places.k, b, own_block(), dtype)) * since
        passed: gl.tuple = ()
        for m in gl.static_range(b):
            passed += (gl.fma(gl.sum(gl.fma(q, d_q, k * d_k), 1), _decay(wholes, m, b), passing[m]),)
            whole = wholes[m][:, None]
            d_q = times_transposed(writers[m], load_strip(places.by_scores, b, m, dtype, True), d_q * whole)
            d_k = times_transposed(writers[m], load_strip(places.by_overlaps, b, m, dtype, True), d_k * whole)
        for m in gl.static_range(3, b, -1):
            d_written = times_transposed(
                queries[m], _turned(places.by_scores, m, b, dtype), d_written * wholes[m][:, None]
            )
            d_written = times_transposed(readers[m], _turned(places.by_overlaps, m, b, dtype), d_written)
        d_g, _ = gl.broadcast(passing[b][:, None], d_q)
        d_g = _to_gates(lane, gl.fma(q, d_q, k * d_k), d_g, dtype, _since)
        written = widen(writers[b])
        if dtype == gl.float16:
            written = widen(_turned(places.k, b, own_block(), dtype)) * _weights(lane, g[b], _until)
        d_g = _to_gates(lane, written * d_written, d_g, dtype, _until)
        since = _weights(lane, g[b], _since)
        totals, passing = (
            ((d_q * since, gl.fma(d_k, since, d_written * _weights(lane, g[b], _until)), d_g),) + totals,
            passed,
        )
        ptx.pin()
    return totals


@gluon.jit
def _decay(wholes: gl.tuple, first: gl.constexpr, stop: gl.constexpr) -> gl.tensor:
    decay = 1.0
    for b in gl.static_range(first, stop):
        decay = decay * wholes[b]
    return decay


@gluon.jit
def within_block(
    places: Places, g: gl.tensor, totals: gl.tuple, b: gl.tensor, lane: gl.tensor, dtype: gl.constexpr
) -> gl.tensor:
    """Adds the block's own pairs, stores dq and dk, and returns dg. `lane` is from `ptx.thread_here`."""
    d_q, d_k, d_g = totals
    lower, token = _holds(lane, _since, 0), indices(16)[1]
    q, k = _turned(places.q, b, own_block(), dtype), _turned(places.k, b, own_block(), dtype)
    by_scores = blend(lower, _upright(places.by_scores, b, dtype), _turned(places.by_scores, b, b, dtype))
    by_overlaps = blend(lower, _upright(places.by_overlaps, b, dtype), _turned(places.by_overlaps, b, b, dtype))
    zero = gl.zeros_like(q)
    own = blend(lower & _holds(lane, _since, 0, True), by_scores, zero)
    d_q, d_k = times_transposed(k, own, d_q), times_transposed(q, own, d_k)
    q, k = widen(q), widen(k)
    for level in gl.static_range(BLOCK_LEVELS):
        weight, late = _weights(lane, g, span, level), token >> level & 1 == 1
        mixed, keys = gl.where(late, q, k) * weight, k * weight
        d_mixed = _product(narrow(mixed, dtype), blend(_holds(lane, parted, level), by_scores, zero))
        d_keys = _product(narrow(keys, dtype), blend(_holds(lane, parted, level), by_overlaps, zero))
        d_g = _to_gates(lane, gl.fma(mixed, d_mixed, keys * d_keys), d_g, dtype, span, level)
        d_q = gl.where(late, gl.fma(d_mixed, weight, d_q), d_q)
        d_k = gl.fma(gl.where(late, d_keys, d_keys + d_mixed), weight, d_k)
    store_block(transposed_at(places.q, b, own_block()), narrow(d_q, dtype), True)
    store_block(transposed_at(places.k, b, own_block()), narrow(d_k, dtype), True)
    return d_g
