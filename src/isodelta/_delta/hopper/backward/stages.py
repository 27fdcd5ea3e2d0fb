"""The arithmetic of the two sweeps on one tile, in the notation of `prepare` and `chain`.

With write = beta exp(G_C - G) / |k| and Y = diag(1 / beta) X diag(beta), whose diagonal is 1:

    forward    U^T = (V^T + (S K^T) diag(k_scale)) Y^T;      S' = decay S + U^T diag(write) K
    back       dV^T = (dS K^T) diag(write) Y + dO^T readout
               dS' = decay dS + dO^T diag(q_scale) Q + dV^T diag(k_scale) K

Repeated keys cancel in U, and dq sums its errors over a chunk. So the forward sweep holds Y as two 16-bit terms.

In fp16, where a small beta would push dv out of range, the sweep back leaves dv / beta, with X in the place of Y.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import chain, inverse, mma, prepare, ptx, record, stacked
from isodelta._delta.hopper.backward import products
from isodelta._delta.hopper.fragments import (
    ROWS,
    cut,
    load_transposed,
    load_vector,
    narrow,
    store_transposed,
    store_vector,
    widen,
)
from isodelta._delta.rounding import dither

# A smaller beta is raised to this, so that it can be divided out of dv again.
BETA_FLOOR = gl.constexpr(2.0**-50)

_WRITE_BACK = gl.constexpr(2 * products.TRIANGLE)  # in a record, where the sweep back finds `write`
_EXPONENTS, _COLUMNS = gl.constexpr(0), gl.constexpr(256)  # as `prepare` reads them


@gluon.jit
def floored(beta: gl.tensor) -> gl.tensor:
    return gl.where(beta < BETA_FLOOR, BETA_FLOOR, beta)


@gluon.jit
def _scale_keys(log_k: gl.tensor, gates: gl.tuple, NORMALIZE: gl.constexpr) -> gl.tuple:
    """From log2(1 / |k|): the length of the key that the rule sees, and k_scale, write and decay."""
    total, beta, last = gates
    log_read, length = (log_k, 1.0) if NORMALIZE else (0.0, gl.exp2(-log_k))
    write, power = beta * gl.exp2(last - total + log_read), 0.0  # no key is rescaled
    return length, (-gl.exp2(total + log_read), write, gl.exp2(last), power)


@gluon.jit
def score_forward(
    k_at: gl.tensor,
    q_at: gl.tensor,
    gates_at: gl.tensor,
    vectors: gl.tensor,
    scale: gl.tensor,
    dtype: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> gl.tuple:
    """As `prepare.score`. Y is inverted directly, with the strength on its columns: a tiny beta would not survive X."""
    kk = mma.gram(mma.locate(k_at), dtype)
    ptx.pin()
    total, beta, last = prepare.load_gates(gates_at, gl.arange(0, 64, ROWS))
    beta, kk = floored(beta), mma.finish(kk, 0)
    log_k = prepare.log_inverse_norm(prepare.own_diagonal(kk), NORMALIZE)
    length, scales = _scale_keys(log_k, (total, beta, last), NORMALIZE)
    store_vector(vectors + _EXPONENTS, total - log_k - ptx.log2(beta * length * length))
    if not NORMALIZE:
        store_vector(vectors + _COLUMNS, gl.exp2(log_k))
    return (kk, kk, total + log_k, total), length, scales


@gluon.jit
def record_forward(
    at: gl.tensor, warp: gl.tensor, scored: gl.tuple, vectors: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> None:
    """Its matrices are Y's two terms."""
    scores, length, scales = scored
    n = prepare.weigh(scores, vectors)[0]
    inverse.store(at, n)
    prepare.store_scales(at, scales, gl.bfloat16)  # which has no powers for the keys
    ptx.sync_warpgroup()
    unused, later = cut(n), ()
    high: gl.tuple = ()
    low: gl.tuple = ()
    for j in gl.static_range(3, -1, -1):
        y, _, later = inverse.solve_strip(at, warp & 3, unused[j], later)
        if not NORMALIZE:
            y = y * load_vector(vectors + _COLUMNS + 64 * j, 16) * length[:, None]
        high = (narrow(y, dtype),) + high
        low = (narrow(y - widen(high[0]), dtype),) + low
    ptx.sync_warpgroup()
    record.store_matrix(at, record.UPDATE, high)
    record.store_matrix(at, record.READOUT, low)


@gluon.jit
def score_back(
    k_at: gl.tensor,
    q_at: gl.tensor,
    gates_at: gl.tensor,
    vectors: gl.tensor,
    scale: gl.tensor,
    dtype: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> gl.tuple:
    """As `stacked.score`, with Y in the place of `update`."""
    kk, qk, log_q, log_k, gates = stacked.measure(k_at, q_at, gates_at, dtype, NORMALIZE)
    total, beta, token = gates[0], floored(gates[1]), stacked.tokens()
    share = beta if dtype == gl.bfloat16 else gl.full_like(beta, 1.0)  # of the strength, in what the sweep leaves
    length, key_scales = _scale_keys(log_k, (total, share, gates[2]), NORMALIZE)
    k_scale, write, decay, power = key_scales
    if dtype == gl.float16:
        k_scale *= beta
    columns = share * length
    store_vector(vectors + _EXPONENTS, total - log_k, token)
    prepare.store_columns(vectors, columns, scale, token)
    log_row = log_k + ptx.log2(beta * length * length + 1e-12)
    # The dither is shrunk until it leaves the diagonal at exactly 1.
    y_rows = gl.exp2(0.75 * dither(token, dtype) - ptx.log2(columns))[:, None]
    q_scale, readout_rows = (gl.exp2(total + log_q), 1.0) if NORMALIZE else (gl.exp2(total), gl.exp2(-log_q)[:, None])
    scores = kk, qk, total + log_row, gl.exp2(log_q - log_row)
    return scores, (y_rows, readout_rows), (k_scale, scale * q_scale, decay, power), write


@gluon.jit
def record_back(
    at: gl.tensor, warp: gl.tensor, scored: gl.tuple, vectors: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> None:
    scores, rows, scales, write = scored
    n, p = prepare.weigh(scores, vectors)
    stacked.store_n(at, n)
    prepare.store_scales(at, scales, gl.bfloat16, stacked.tokens())
    store_vector(at + _WRITE_BACK, write, stacked.tokens())
    y, readout = stacked.solve(at, p, rows, vectors, dtype)
    stacked.store_transposed(at, y)
    stacked.store_transposed(at + products.TRIANGLE, readout)


# As in `chain`, each step has a lean order for a block with two chains, and a fast one that leaves its last product
# running and takes what `load_ahead` read under the step before. `s` is the state in 16 bits, and `keep` says where it
# goes, and whether. U takes V's place, and dV takes dO's. In a forward record `write` has the place of `q_scale`.


@gluon.jit
def _weigh(x: gl.tensor, tile: chain.Inputs, scales: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return narrow(x * load_vector(tile.prepared + scales, 64), dtype)


@gluon.jit
def load_ahead(tile: chain.Inputs, dtype: gl.constexpr, BACK: gl.constexpr) -> gl.tuple:
    if BACK:
        d_out, decay = load_transposed(tile.v, dtype), chain.load_decay(tile)
        return (
            d_out,
            decay,
            load_vector(tile.prepared + _WRITE_BACK, 64),
            _weigh(widen(d_out), tile, record.Q_SCALE, dtype),
        )
    else:
        return chain.load_ahead(tile, dtype)


@gluon.jit
def _start_writing(state: gl.tensor, sk: gl.tensor, ahead: gl.tuple, tile: chain.Inputs) -> gl.tensor:
    v, decay, k_scale = ahead
    k, prepared = mma.locate(tile.keys), mma.locate(tile.prepared)
    state = chain.decayed(state, decay)
    r = chain.residual(mma.finish(sk, 0), k_scale, v, v.dtype)
    write = load_vector(tile.prepared + record.Q_SCALE, 64)
    u = mma.with_triangle(r, prepared, record.READOUT, mma.with_triangle(r, prepared, record.UPDATE, None))
    u = mma.finish(u, 0)
    state = mma.with_columns(narrow(u * write, v.dtype), k, state)
    ptx.pin()
    store_transposed(tile.v, narrow(u, v.dtype))
    return state


@gluon.jit
def start_lean_forward(state: gl.tensor, s: gl.tensor, tile: chain.Inputs) -> gl.tensor:
    sk = mma.with_rows(s, mma.locate(tile.keys))
    ptx.pin()
    return _start_writing(state, sk, load_ahead(tile, s.dtype, False), tile)


@gluon.jit
def start_fast_forward(
    state: gl.tensor, s: gl.tensor, tile: chain.Inputs, ahead: gl.tuple, keep: gl.tuple
) -> gl.tensor:
    sk = mma.with_rows(s, mma.locate(tile.keys))
    ptx.pin()
    products.store_state(*keep, s)
    return _start_writing(state, sk, ahead, tile)


@gluon.jit
def start_lean_back(state: gl.tensor, s: gl.tensor, tile: chain.Inputs) -> gl.tensor:
    k, q, prepared = mma.locate(tile.keys), mma.locate(tile.queries), mma.locate(tile.prepared)
    decay = chain.load_decay(tile)
    sk = mma.with_rows(s, k)
    ptx.pin()
    write = load_vector(tile.prepared + _WRITE_BACK, 64)
    state = chain.decayed(state, decay)
    d_out = load_transposed(tile.v, s.dtype)
    d_v = products.with_triangles(narrow(mma.finish(sk, 0) * write, s.dtype), d_out, prepared)
    ptx.pin()
    q_scale = load_vector(tile.prepared + record.Q_SCALE, 64)
    d_v = products.finish_triangles(d_v)
    state = mma.with_columns(narrow(widen(d_out) * q_scale, s.dtype), q, state)
    ptx.pin()
    state = mma.with_columns(_weigh(d_v, tile, record.K_SCALE, s.dtype), k, state)
    ptx.pin()
    store_transposed(tile.v, narrow(d_v, s.dtype))
    return state


@gluon.jit
def start_fast_back(state: gl.tensor, s: gl.tensor, tile: chain.Inputs, ahead: gl.tuple, keep: gl.tuple) -> gl.tensor:
    k, q, prepared = mma.locate(tile.keys), mma.locate(tile.queries), mma.locate(tile.prepared)
    d_out, decay, write, weighed = ahead
    sk = mma.with_rows(s, k)
    ptx.pin()
    state = mma.with_columns(weighed, q, chain.decayed(state, decay))
    ptx.pin()
    products.store_state(*keep, s)
    w = narrow(mma.finish(sk, 1) * write, s.dtype)
    k_scale = load_vector(tile.prepared + record.K_SCALE, 64)
    d_v = products.finish_triangles(products.with_triangles(w, d_out, prepared))
    state = mma.with_columns(narrow(d_v * k_scale, s.dtype), k, state)
    ptx.pin()
    store_transposed(tile.v, narrow(d_v, s.dtype))
    return state
