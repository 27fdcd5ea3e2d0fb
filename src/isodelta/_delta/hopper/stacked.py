"""`prepare` for a whole tile, with its bits and three quarters of its work.

Every matrix there is lower triangular, so the first 32 tokens have no use for the last 32 columns. To leave those out
evenly, each warp here takes eight early tokens and eight late ones. Products want 16 rows of one length, so for them
the rows are stacked: one matrix has the early tokens' rows of K on their rows of Q, and another has the late tokens'.

The shared stages still name the early tokens' last columns. Nothing uses the results, so ptxas drops that work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import inverse, mma, prepare, ptx, record
from isodelta._delta.hopper.fragments import (
    BLOCK,
    MATRIX,
    ROWS,
    beside,
    blend,
    cut,
    glue,
    halves,
    indices,
    load_block,
    own_block,
    store_block,
)


@gluon.jit
def tokens() -> gl.tensor:
    """The token of each row of a matrix that is not stacked."""
    row = gl.arange(0, 64, ROWS)
    return 4 * (row & 8) + (row >> 1 & 24) + (row & 7)


@gluon.jit
def _trade(a: gl.tensor, b: gl.tensor) -> gl.tuple:
    """Each warp's upper eight rows of a on those of b, and the same of the lower eight. This stacks, and unstacks."""
    if a.dtype == gl.float32:
        text: gl.constexpr = """mov.b32 $0, $8; mov.b32 $1, $9; mov.b32 $2, $12; mov.b32 $3, $13;
            mov.b32 $4, $10; mov.b32 $5, $11; mov.b32 $6, $14; mov.b32 $7, $15;"""
        return gl.inline_asm_elementwise(text, "=&f," * 8 + "f," * 7 + "f", [a, b], (gl.float32,) * 2, True, 4)
    else:
        moves: gl.constexpr = "mov.b32 $0, $4; mov.b32 $1, $6; mov.b32 $2, $5; mov.b32 $3, $7;"
        return gl.inline_asm_elementwise(moves, "=&r," * 4 + "r,r,r,r", [a, b], (a.dtype, a.dtype), True, 4)


@gluon.jit
def _load(k_at: gl.tensor, q_at: gl.tensor, late: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    lane, like = ptx.lane(), gl.zeros([64, 16], dtype, BLOCK)
    at = k_at + (q_at - k_at) * (lane >> 3 & 1) + 1024 * own_block() + 128 * (lane & 7) + 16 * (lane >> 4 ^ lane & 7)
    strips: gl.tuple = ()
    for j in gl.static_range(8):
        strips += (load_block((at ^ 32 * (j % 4)) + (j // 4 * MATRIX + 4096 * late), like, False),)
    return glue(strips)


@gluon.jit
def _diagonal(x: gl.tensor) -> gl.tensor:
    row, _ = indices(32)
    x = gl.where(row & 8 == 0, *halves(x))
    x = gl.where(own_block() < 2, *halves(x))
    x = gl.where(own_block() & 1 == 0, *halves(x))
    row, column = indices(8)
    return gl.sum(gl.where(row % 8 == column, x, 0.0), 1)


@gluon.jit
def measure(
    k_at: gl.tensor, q_at: gl.tensor, gates: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> gl.tuple:
    """K K^T and Q K^T, log2(1 / length) of q and of k, and the gates."""
    k, early, late = mma.locate(k_at), _load(k_at, q_at, 0, dtype), _load(k_at, q_at, 1, dtype)
    ptx.pin()
    short = mma.with_strip(early, k, 2)
    ptx.pin()
    squares = prepare.squares(early)
    ptx.pin()
    short = mma.finish(short, 0)  # there are no registers for both products at once
    long = mma.with_rows(late, k)
    ptx.pin()
    log_q = prepare.log_inverse_norm(gl.sum(_trade(squares, prepare.squares(late))[1], 1), NORMALIZE)
    loaded = prepare.load_gates(gates, tokens())
    kk, qk = _trade(beside(short, gl.zeros_like(short)), mma.finish(long, 0))
    return kk, qk, log_q, prepare.log_inverse_norm(_diagonal(kk), NORMALIZE), loaded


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
    """As `prepare.score`."""
    kk, qk, log_q, log_k, loaded = measure(k_at, q_at, gates, dtype, NORMALIZE)
    weights, rows, scales = prepare.find_scales(log_q, log_k, loaded, tokens(), vectors, scale, dtype, NORMALIZE)
    return (kk, qk) + weights, rows, scales


@gluon.jit
def _store(at: gl.tensor, strips: gl.tuple, across: gl.constexpr, down: gl.constexpr) -> None:
    """All but the early tokens' last two strips. `at` is a lane's address for their first, the next strip lies
    `across` bytes further, and the late tokens lie `down` bytes further."""
    second = ptx.lane() >> 3 & 1
    store_block(at + (down + 2 * across) + across * second, _trade(strips[2], strips[3])[1], False)
    for j in gl.static_range(2):
        store_block(at + down * second + across * j, strips[j], False)


@gluon.jit
def store_n(at: gl.tensor, n: gl.tensor) -> None:
    """As `inverse.store`."""
    lane, warp = ptx.lane(), own_block()
    _store(at + (16 * (lane & 7) + 16 * (lane & 16) + 128 * (warp & 1) + 1024 * (warp & 2)), cut(n), 512, 4096)
    ptx.sync_warpgroup()
    inverse.invert_diagonal(at, warp)


@gluon.jit
def _right_side(p: gl.tensor, j: gl.constexpr) -> gl.tensor:
    """Strip j of I on lower(P), for 32 tokens and their own columns."""
    row, column = indices(16)
    token, column = (row >> 1 & 24) + (row & 7), column + 16 * j
    identity = blend((row & 8 == 0) & (column == token), gl.full_like(p, 1.0), gl.zeros_like(p))
    return blend((row & 8 != 0) & (column <= token), p, identity)


@gluon.jit
def solve(at: gl.tensor, p: gl.tensor, rows: gl.tuple, vectors: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """As `prepare.solve`, after `store_n`. N's place is then free."""
    ptx.sync_warpgroup()
    p, later = cut(p), ()
    update: gl.tuple = ()
    readout: gl.tuple = ()
    for j in gl.static_range(3, -1, -1):
        early, late = _trade(gl.zeros_like(p[j]), p[j])
        sides = (early, _right_side(late, j - 2)) if j >= 2 else (_right_side(early, j), late)
        early, late, later = inverse.substitute(at, sides, later, 2, 4)
        x, px = prepare.rescale(*_trade(early, late), j, rows, vectors, dtype)
        update, readout = (x,) + update, (px,) + readout
    ptx.sync_warpgroup()
    return update, readout


@gluon.jit
def store_transposed(at: gl.tensor, strips: gl.tuple) -> None:
    """The 16 x 16 blocks on and below the diagonal, row by row. One above it lands where a later store goes."""
    lane, warp = ptx.lane(), own_block()
    second, late = lane >> 3 & 1, 2 + (warp >> 1)
    at += 16 * (lane & 7) + 16 * (lane & 16) + 128 * (warp & 1)
    column = gl.where(second == 0, 2, 3 * (warp >> 1))
    store_block(at + 256 * late * (late + 1) + 512 * column, _trade(strips[2], strips[3])[1], True)
    row = (warp >> 1) + 2 * second
    for j in gl.static_range(1, -1, -1):
        store_block(at + 256 * row * (row + 1) + 512 * gl.minimum(j, row), strips[j], True)


@gluon.jit
def finish(at: gl.tensor, p: gl.tensor, rows: gl.tuple, vectors: gl.tensor, dtype: gl.constexpr) -> None:
    """Turn N into the record's matrices."""
    update, readout = solve(at, p, rows, vectors, dtype)
    lane = ptx.lane()
    at += 16 * (lane & 7) + 8 * (lane & 16) + record.EIGHT_ROWS * own_block()
    _store(at + record.panel(record.UPDATE, 0, 0), update, record.PANEL, record.panel(0, 1, 0))
    _store(at + record.panel(record.READOUT, 0, 0), readout, record.PANEL, record.panel(0, 1, 0))
