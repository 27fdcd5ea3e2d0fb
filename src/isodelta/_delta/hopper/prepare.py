"""The part of a tile's arithmetic that needs no state, run by one warpgroup.

With q and k scaled to unit length, G the cumulative log gate and D_ij = exp(G_i - G_j):

    X = (I + diag(beta) strict_lower(k k^T * D))^-1
    update = diag(exp(G_C - G) / |k|) X diag(beta)           k_scale = -exp(G) / |k|
    readout = scale lower(q k^T * D) X diag(beta)            q_scale = scale exp(G) / |q|
    decay = exp(G_C)

K and Q themselves stay raw, and their norms enter as fp32 scales. No row of `readout`, `k_scale` or `q_scale` depends
on a later token, so replaying part of a tile gives the whole tile's bits.

X is found in fp16, whose range suffices for unit vectors only. So without normalisation the same steps run on
the equivalent rule that has unit keys, strength beta |k|^2 and values v / |k|.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta import call
from isodelta._delta.hopper import inverse, mma, ptx, record
from isodelta._delta.hopper.fragments import (
    ROWS,
    cut,
    diagonal,
    halves,
    load_rows,
    load_vector,
    narrow,
    own_block,
    store_vector,
    widen,
)
from isodelta._delta.rounding import LOG2E, dithered

EPSILON = gl.constexpr(call.EPSILON)

# Vectors that a warpgroup's warps exchange, as byte offsets.
_EXPONENTS, _UPDATE_COLUMNS, READOUT_COLUMNS, VECTORS_SIZE = (gl.constexpr(256 * i) for i in range(4))


@gluon.jit
def store_gates(gates: gl.tensor, even: gl.tuple, odd: gl.tuple) -> None:
    """One warp, with (g, beta) of two neighbouring tokens in each lane, writes (G in base 2, beta) for each token."""
    first = even[0] * LOG2E
    total = first + odd[0] * LOG2E
    for step in gl.static_range(5):
        total += ptx.from_lower_lane(total, 1 << step)
    operands = (gates + 16 * ptx.lane(), ptx.from_lower_lane(total, 1) + first, even[1], total, odd[1])
    ptx.do("st.shared.v4.f32 [$1], {$2, $3, $4, $5};", ",r,f,f,f,f", operands)


@gluon.jit
def four_squares(x: gl.tensor) -> gl.tensor:
    """The sum of the squares of four strips. In bf16 it is taken in pairs: the roundings average out over a row."""
    a, b, c, d = cut(x)
    if x.dtype == gl.bfloat16:
        text: gl.constexpr = """mul.bf16x2 $0, $1, $1; fma.rn.bf16x2 $0, $2, $2, $0;
            fma.rn.bf16x2 $0, $3, $3, $0; fma.rn.bf16x2 $0, $4, $4, $0;"""
        return widen(gl.inline_asm_elementwise(text, "=&r,r,r,r,r", [a, b, c, d], gl.bfloat16, True, 2))
    else:
        a, b, c, d = widen(a), widen(b), widen(c), widen(d)
        return gl.fma(d, d, gl.fma(c, c, gl.fma(b, b, a * a)))


@gluon.jit
def own_diagonal(x: gl.tensor) -> gl.tensor:
    a, b, c, d = cut(x)
    block = own_block()
    return diagonal(gl.where(block < 2, gl.where(block == 0, a, b), gl.where(block == 2, c, d)))


@gluon.jit
def log_inverse_norm(squared: gl.tensor, NORMALIZE: gl.constexpr) -> gl.tensor:
    return -0.5 * ptx.log2(squared + (EPSILON if NORMALIZE else 1e-24))


@gluon.jit
def key_power(log_k: gl.tensor, beta: gl.tensor) -> gl.tensor:
    """fp16 cannot hold beta v / |k| for every key. Where it might not, the chain scales the key by a power of two."""
    log_beta = ptx.log2(beta)
    wanted = gl.floor(gl.minimum(gl.maximum(log_k + 0.5 * log_beta, -24.0), 10.0))
    return gl.where((beta > 0.0) & ((log_k + log_beta < -9.0) | (log_k > 2.0)), wanted, 0.0)


@gluon.jit
def store_columns(vectors: gl.tensor, columns: gl.tensor, scale: gl.tensor, row: gl.tensor | None = None) -> None:
    """The column scales that `solve` reads."""
    store_vector(vectors + _UPDATE_COLUMNS, columns, row)
    store_vector(vectors + READOUT_COLUMNS, columns * scale, row)


@gluon.jit
def squares(x: gl.tensor) -> gl.tensor:
    """Each row's squared length, in 16 parts."""
    left, right = halves(x)
    return four_squares(left) + four_squares(right)


@gluon.jit
def load_gates(gates: gl.tensor, row: gl.tensor) -> gl.tuple:
    """G and beta of each row, and G at the tile's end."""
    return ptx.load_shared(gates + 8 * row), ptx.load_shared(gates + 8 * row + 4), ptx.load_shared(gates + 8 * 63)


@gluon.jit
def find_scales(
    log_q: gl.tensor,
    log_k: gl.tensor,
    gates: gl.tuple,
    row: gl.tensor,
    vectors: gl.tensor,
    scale: gl.tensor,
    dtype: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> gl.tuple:
    """What `score` returns, less the products. `row` is each row's token."""
    total, beta, last = gates
    store_vector(vectors + _EXPONENTS, total - log_k, row)
    if NORMALIZE:
        strength, columns, log_read = beta, beta, log_k
        q_scale, readout_rows = scale * gl.exp2(total + log_q), 1.0
    else:
        norm = gl.exp2(-log_k)
        strength, columns, log_read = beta * norm * norm, beta * norm, gl.zeros_like(log_k)
        q_scale, readout_rows = scale * gl.exp2(total), gl.exp2(-log_q)[:, None]
    store_columns(vectors, columns, scale, row)
    # One exponential serves both matrices, so the strength must be possible to divide out again.
    log_row = log_k + ptx.log2(strength + 1e-12)
    power = key_power(log_read, beta) if dtype == gl.float16 else 0.0
    update_rows = dithered(gl.exp2(last - total + log_k - power), columns, row, dtype)[:, None]
    scales = (-gl.exp2(total + log_read - power), q_scale, gl.exp2(last), power)
    return (total + log_row, gl.exp2(log_q - log_row)), (update_rows, readout_rows), scales


@gluon.jit
def score(
    k_at: gl.tensor,
    q_at: gl.tensor,
    gates: gl.tensor,
    vectors: gl.tensor,
    scale: gl.tensor,
    dtype: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> gl.tuple:
    """Everything that reads K, Q or the gates.

    Returns what `weigh` takes; the row scales of `update` and `readout`, whose column scales are left in `vectors`;
    and the chain's scales.
    """
    k, queries = mma.locate(k_at), load_rows(q_at, dtype)
    ptx.pin()
    kk, qk = mma.gram(k, dtype), mma.with_rows(queries, k)
    ptx.pin()
    log_q, row = log_inverse_norm(gl.sum(squares(queries), 1), NORMALIZE), gl.arange(0, 64, ROWS)
    loaded = load_gates(gates, row)
    kk = mma.finish(kk, 1)
    log_k = log_inverse_norm(own_diagonal(kk), NORMALIZE)
    weights, rows, scales = find_scales(log_q, log_k, loaded, row, vectors, scale, dtype, NORMALIZE)
    return (kk, mma.finish(qk, 0)) + weights, rows, scales


@gluon.jit
def weigh(scores: gl.tuple, vectors: gl.tensor) -> gl.tuple:
    """-diag(beta) (k k^T * D) and q k^T * D, both garbage above the diagonal."""
    kk, qk, exponent, ratio = scores
    ptx.sync_warpgroup()
    weight = gl.exp2(exponent[:, None] - load_vector(vectors + _EXPONENTS, 64))  # beta_i D_ij / (|k_i| |k_j|)
    return narrow(kk * (weight * -1.0), gl.float16), narrow(qk * weight * ratio[:, None], gl.float16)


@gluon.jit
def rescale(
    x: gl.tensor, px: gl.tensor, j: gl.constexpr, rows: gl.tuple, vectors: gl.tensor, dtype: gl.constexpr
) -> gl.tuple:
    """Strip j of `update` and of `readout`, from that of X and of P X."""
    update = narrow(x * load_vector(vectors + _UPDATE_COLUMNS + 64 * j, 16) * rows[0], dtype)
    return update, narrow(px * load_vector(vectors + READOUT_COLUMNS + 64 * j, 16) * rows[1], dtype)


@gluon.jit
def solve(
    n_at: gl.tensor,
    own: gl.tensor,
    p: gl.tensor,
    rows: gl.tuple,
    vectors: gl.tensor,
    dtype: gl.constexpr,
    STRIPS: gl.constexpr = 4,
) -> gl.tuple:
    """The strips of `update` and of `readout`. A warp may leave out those after its own, which are zero."""
    p, later = cut(p), ()
    update: gl.tuple = ()
    readout: gl.tuple = ()
    for j in gl.static_range(STRIPS - 1, -1, -1):
        x, px, later = inverse.solve_strip(n_at, own, p[j], later, STRIPS)
        x, px = rescale(x, px, j, rows, vectors, dtype)
        update, readout = (x,) + update, (px,) + readout
    return update, readout


@gluon.jit
def finish(
    at: gl.tensor, own: gl.tensor, p: gl.tensor, rows: gl.tuple, vectors: gl.tensor, dtype: gl.constexpr
) -> None:
    """Turn N, which each warp has stored in the place of the record's matrices, into those."""
    ptx.sync_warpgroup()
    update, readout = solve(at, own, p, rows, vectors, dtype)
    ptx.sync_warpgroup()
    record.store_matrix(at, record.UPDATE, update)
    record.store_matrix(at, record.READOUT, readout)


@gluon.jit
def store_scales(at: gl.tensor, scales: gl.tuple, dtype: gl.constexpr, row: gl.tensor | None = None) -> None:
    k_scale, q_scale, decay, power = scales
    store_vector(at + record.K_SCALE, k_scale, row)
    store_vector(at + record.Q_SCALE, q_scale, row)
    ptx.store_shared(at + record.DECAY + 16 * (ptx.lane() & 3), decay)
    if dtype == gl.float16:
        ptx.store_shared(at + record.KEY_POWERS + (gl.arange(0, 64, ROWS) if row is None else row), power.to(gl.int8))
