"""The part of a KDA tile that needs no state, run by one warpgroup. Compare `hopper.prepare`.

With q and k scaled to unit length, G the cumulative log gates, and A and P the decayed k k^T and q k^T of `levels`:

    X = (I + diag(beta) strict_lower(A))^-1
    update = X diag(beta)            readout = scale lower(P) X diag(beta)           decay = exp(G_C)
    keys = k * exp(G)                queries = q * exp(G)                            writes = k * exp(G_C - G)

A power of two takes each row of q and k near unit length without rounding it, and the record's scales do the rest.
The keys and queries take the raw ones' places in shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.gates import log_decay
from isodelta._delta.hopper import inverse, prepare, ptx, record
from isodelta._delta.hopper.fragments import (
    BLOCK,
    MATRIX,
    ROWS,
    diagonal,
    glue,
    indices,
    load_strip,
    load_vector,
    narrow,
    own_block,
    store_vector,
    times_transposed,
    vector_offset,
    widen,
)
from isodelta._delta.hopper.kda import channels, levels
from isodelta._delta.hopper.schedule import Indices, index
from isodelta._delta.rounding import LOG2E, dithered

WRITES = gl.constexpr(2 * MATRIX)  # bytes after the keys, in the forward's buffers

# Vectors after those of `hopper.prepare`, as byte offsets. The caller stores the strengths, and may leave notes.
# A step keeps those before the strengths.
NOTES, K_POWERS, K_RESTS, WRITE_POWERS, STRENGTHS, Q_POWERS, N_COLUMNS, P_ROWS, VECTORS_SIZE = (
    gl.constexpr(prepare.VECTORS_SIZE.value + 256 * i) for i in range(9)
)


class Places(NamedTuple):
    """In shared memory."""

    keys: gl.tensor
    queries: gl.tensor
    record: gl.tensor
    decay: gl.tensor
    vectors: gl.tensor
    writes: gl.tensor


@gluon.jit
def log_decays(g: gl.tensor, half: gl.tensor, gates: gl.tuple, head: gl.tensor) -> gl.tensor:
    """The gate formulas on 64 channels, in the layout of `channels`. `gates` is a `copies.Gates`."""
    a_log = None if gates.a_log is None else index(gates.a_log, head)
    dt_bias = None
    if gates.dt_bias is not None:
        channel = 64 * half + channels.channels()[None, :]
        dt_bias = index(Indices(gates.dt_bias.pointer + channel * gates.channel_stride, gates.dt_bias.stride), head)
    return log_decay(widen(g), a_log, dt_bias, gates.lower_bound, gates.linear)


@gluon.jit
def _own_products(k_at: gl.tensor, q_at: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """|k|^2, |q|^2 and q k for each token."""
    kk = gl.zeros([64, 16], gl.float32, BLOCK)
    qq, qk = kk, kk
    for j in gl.static_range(8):
        k, q = load_strip(k_at, own_block(), j, dtype), load_strip(q_at, own_block(), j, dtype)
        kk, qq, qk = times_transposed(k, k, kk), times_transposed(q, q, qq), times_transposed(q, k, qk)
    return diagonal(kk), diagonal(qq), diagonal(qk)


@gluon.jit
def _split(log: gl.tensor) -> gl.tuple:
    """2^log as a power of two and a rest in [1, 2)."""
    whole = gl.floor(log)
    return gl.exp2(whole), gl.exp2(log - whole)


@gluon.jit
def measure(places: Places, scale: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr) -> gl.tuple:
    """All that follows from the rows' lengths. Returns P's diagonal, as a block, and the solve's row scales."""
    row, at, vectors = gl.arange(0, 64, ROWS), places.record, places.vectors
    kk, qq, qk = _own_products(places.keys, places.queries, dtype)
    log_k, log_q = prepare.log_inverse_norm(kk, NORMALIZE), prepare.log_inverse_norm(qq, NORMALIZE)
    k_power, k_rest = _split(log_k)
    q_power, q_rest = _split(log_q)
    beta = ptx.load_shared(vectors + STRENGTHS + 4 * row)
    if NORMALIZE:
        k_length, q_length, readout_rows = 1.0, 1.0, 1.0
    else:
        k_length, q_length = gl.exp2(-log_k), gl.exp2(-log_q)
        readout_rows = q_length[:, None]
    columns, update_rows = beta * k_length, k_rest
    if dtype == gl.float16:
        write_power = prepare.key_power(0.0, columns)
        ptx.store_shared(vectors + WRITE_POWERS + 4 * row, gl.exp2(write_power))
        update_rows *= gl.exp2(-write_power)

    ptx.store_shared(vectors + K_POWERS + 4 * row, k_power)
    ptx.store_shared(vectors + Q_POWERS + 4 * row, q_power)
    ptx.store_shared(vectors + P_ROWS + 4 * row, q_rest)
    store_vector(vectors + K_RESTS, k_rest)
    store_vector(vectors + N_COLUMNS, -(columns * k_length * k_rest))
    prepare.store_columns(vectors, columns, scale)
    store_vector(at + record.K_SCALE, -(k_rest * k_length))
    store_vector(at + record.Q_SCALE, scale * q_length * q_rest)
    ptx.sync_warp()
    token, column = indices(16)
    near = gl.where(token % 16 == column, (qk * q_power * k_power)[:, None], 0.0)
    return near, (ptx.settled(dithered(update_rows, columns, row, dtype))[:, None], readout_rows)


@gluon.jit
def in_order(pairs: gl.tuple) -> gl.tensor:
    """The strips of `levels`, each in its own place."""
    for bit in gl.static_range(1, 3):
        swapped: gl.tuple = ()
        for j in gl.static_range(4):
            swapped += (gl.where(own_block() & bit != 0, pairs[j ^ bit], pairs[j]),)
        pairs = swapped
    return glue(pairs)


@gluon.jit
def weigh(scores: gl.tensor, vectors: gl.tensor) -> gl.tuple:
    """The transpose of N = -diag(beta) A, and P. Each is garbage on the other's side of the diagonal."""
    token = gl.arange(0, 64, ROWS)
    p = scores * load_vector(vectors + K_RESTS, 64) * ptx.load_shared(vectors + P_ROWS + 4 * token)[:, None]
    n = scores * load_vector(vectors + N_COLUMNS, 64)
    n *= ptx.load_shared(vectors + K_RESTS + vector_offset(token))[:, None]
    return narrow(n, gl.float16), narrow(p, gl.float16)


@gluon.jit
def near_unit(x: gl.tensor, powers: gl.tensor) -> gl.tensor:
    return narrow(x * powers, gl.float16)


@gluon.jit
def decayed(x: gl.tensor, decay: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return narrow(widen(x) * decay, dtype)


@gluon.jit
def load_scaled(queries: gl.tensor, keys: gl.tensor, vectors: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    k = near_unit(channels.load(keys, dtype), channels.load_vector(vectors + K_POWERS))
    q = near_unit(channels.load(queries, dtype), channels.load_vector(vectors + Q_POWERS))
    ptx.pin()
    return q, k


@gluon.jit
def _store_readers(
    queries: gl.tensor, keys: gl.tensor, q: gl.tensor, k: gl.tensor, since: gl.tensor, dtype: gl.constexpr
) -> None:
    ptx.sync_warp()
    ptx.pin()
    channels.store(queries, decayed(q, since, dtype))
    ptx.pin()
    channels.store(keys, decayed(k, since, dtype))
    ptx.pin()


@gluon.jit
def score_tile(
    places: Places,
    blocks: gl.tensor | None,
    fetch_gates: gl.constexpr,
    apply_gates: gl.constexpr,
    keep: gl.constexpr,
    arguments: gl.tuple,
    scale: gl.tensor,
    dtype: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> gl.tuple:
    """N transposed, P, and the solve's row scales. The record's matrices serve as scratch.

    A step passes the number of `blocks` that have tokens, whose warps alone work. It sees the right operands of the
    levels across warps through `keep(level, address, half, *arguments)`.

    The gates come 64 channels at a time, in the layout of `channels`. `fetch_gates(half, *arguments)` starts loading
    them, and nothing for half 2. `apply_gates(fetched, half, *arguments)` gives log decays, zero past the last token.
    """
    k_at, q_at, at, decay_at, vectors, writes_at = places
    fetched = fetch_gates(gl.to_tensor(0), *arguments)
    ptx.pin()
    near, rows = measure(places, scale, dtype, NORMALIZE)
    zero = gl.zeros([64, 16], gl.float32, BLOCK)
    pairs = near, zero, zero, zero
    for half in range(2 if blocks is None else gl.where(ptx.warp() < blocks, 2, 0)):
        logs = apply_gates(fetched, half, *arguments) * LOG2E
        ptx.pin()
        fetched = fetch_gates(half + 1, *arguments)
        keys, queries = k_at + half * MATRIX, q_at + half * MATRIX
        q, k = load_scaled(queries, keys, vectors, dtype)
        scratch, exchange = (queries, writes_at + half * MATRIX, at), at + MATRIX + half * levels.EXCHANGE_SIZE
        pairs, spans, decay = levels.add_levels(pairs, q, k, logs, scratch, exchange, blocks, keep, half, arguments)
        _store_readers(queries, keys, q, k, spans.since, dtype)
        writes = widen(k) * spans.until
        if dtype == gl.float16:
            writes *= channels.load_vector(vectors + WRITE_POWERS)
        channels.store(writes_at + half * MATRIX, narrow(writes, dtype))
        ptx.store_shared(decay_at + 256 * half + vector_offset(channels.channels()), decay)

    n, p = weigh(in_order(pairs), vectors)
    return n, p, rows


@gluon.jit
def prepare_tile(
    places: Places,
    fetch_gates: gl.constexpr,
    apply_gates: gl.constexpr,
    arguments: gl.tuple,
    scale: gl.tensor,
    dtype: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    n, p, rows = score_tile(places, None, fetch_gates, apply_gates, None, arguments, scale, dtype, NORMALIZE)
    ptx.sync_warpgroup()
    inverse.store(places.record, n, True)
    prepare.finish(places.record, ptx.warp() & 3, p, rows, places.vectors, dtype)
