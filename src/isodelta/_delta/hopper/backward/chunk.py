"""The gradients of q and k on one chunk, which two warpgroups sum over a key head's value heads, a tile each.

With D_ij = exp(G_i - G_j) beta_j / |k_j|, and the lengths of q and k held constant until `project`:

    B = diag(scale / |q|) lower(dO U^T * D);     H = -diag(1 / |k|) strict_lower(dV U^T * D)
    dQ = diag(q_scale) dO S + B K
    dK = diag(k_scale) dV S + diag(write) U dS + B^T Q + (H + H^T) K

The first warpgroup makes B and the second H, by the same code. On the way they leave the sums that dg is made of.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import mma, prepare, ptx
from isodelta._delta.hopper.backward import places, products
from isodelta._delta.hopper.backward.places import CHUNK, CORNER, D_OUT, D_V, KEYS, QUERIES, SUMS, at
from isodelta._delta.hopper.backward.products import HALF
from isodelta._delta.hopper.backward.stages import floored
from isodelta._delta.hopper.fragments import (
    BLOCK,
    MATRIX,
    ROWS,
    cut,
    halves,
    indices,
    load_block,
    load_vector,
    narrow,
    recast,
    store_block,
    store_vector,
    strip_at,
    widen,
)
from isodelta._delta.hopper.ptx import settled

_TURNS = gl.constexpr(6)  # the first of three named barriers


@gluon.jit
def _operand(place: gl.tensor) -> gl.tensor:
    return mma.locate(at(place))


@gluon.jit
def _start_in_turn(
    rows: gl.constexpr, state: gl.constexpr, tile: gl.tensor, barrier: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """A tile's product with a state. If the warpgroups started theirs together, each would wait for both."""
    ptx.do("{ .reg .pred p; setp.ne.b32 p, $1, 0; @p bar.sync $2, 256; }", ",r,n", (tile, barrier))
    x = products.through_state(_operand(rows + tile * MATRIX), _operand(state), dtype)
    ptx.do("{ .reg .pred p; setp.eq.b32 p, $1, 0; @p bar.arrive $2, 256; }", ",r,n", (tile, barrier))
    ptx.pin()
    return x


@gluon.jit
def _own_rows(place: gl.tensor) -> gl.tuple:
    """A tile, and the warp and lane that name its rows."""
    thread = ptx.thread_here()
    return at(place), thread >> 5 & 3, thread & 31


@gluon.jit
def _strip_at(rows: gl.tuple, j: gl.constexpr) -> gl.tensor:
    return strip_at(rows[0], rows[1], j % 4, rows[2]) + j // 4 * HALF


@gluon.jit
def _load_strip(rows: gl.tuple, j: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return load_block(_strip_at(rows, j), gl.zeros([64, 16], dtype, BLOCK), False)


@gluon.jit
def load_tile(side: gl.constexpr, tile: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """The strips of Q, or on side 1 of K."""
    rows = _own_rows(side * CHUNK + tile * MATRIX)
    strips: gl.tuple = ()
    for j in gl.static_range(8):
        strips += (_load_strip(rows, j, dtype),)
    return strips


@gluon.jit
def _row() -> gl.tensor:
    thread = ptx.thread_here()
    return (thread >> 1 & 48) + (thread >> 2 & 7) + (gl.arange(0, 64, ROWS) & 8)


@gluon.jit
def _add_products(a: gl.tensor, b: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Of two strips, to eight columns of sums."""
    a_left, a_right = halves(a)
    b_left, b_right = halves(b)
    return gl.fma(a_right, b_right, gl.fma(a_left, b_left, total))


@gluon.jit
def _log_norm(
    side: gl.constexpr, tile: gl.tensor, fresh: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> gl.tensor:
    """log2(1 / length) of the rows of Q or K. Only a key head's first value head finds them `fresh`."""
    if not NORMALIZE:
        return gl.zeros([64], gl.float32, ROWS)
    else:
        if fresh:
            rows, squares = _own_rows(side * CHUNK + tile * MATRIX), gl.zeros([64, 8], gl.float32, BLOCK)
            for j in gl.static_range(8):
                strip = widen(_load_strip(rows, j, dtype))
                squares = _add_products(strip, strip, squares)
            log_norm = prepare.log_inverse_norm(gl.sum(squares, 1), True)
        else:
            log_norm = ptx.load_shared(_norms_at(side, tile))
        return log_norm


@gluon.jit
def _norms_at(side: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return at(places.NORMS) + 512 * side + 256 * tile + 4 * _row()


@gluon.jit
def _total(tile: gl.tensor) -> gl.tensor:
    """G, in base 2 and from the tile's start."""
    return ptx.load_shared(at(places.GATES) + 512 * tile + 8 * _row())


@gluon.jit
def _last(tile: gl.tensor) -> gl.tensor:
    return ptx.load_shared(at(places.GATES + 8 * 63) + 512 * tile)


@gluon.jit
def _add_term(
    x: gl.tensor,
    factor: gl.tensor,
    gradient: gl.tensor,
    sums: gl.tensor,
    side: gl.constexpr,
    tile: gl.tensor,
    dtype: gl.constexpr,
    LAST: gl.constexpr = False,
) -> gl.tuple:
    """Adds diag(factor) x, a running product, to the gradient, and its rows' products with Q or K to eight `sums`.

    The LAST such product frees the states.
    """
    rows = _own_rows(side * CHUNK + tile * MATRIX)
    strips: gl.tuple = _load_strip(rows, 0, dtype), _load_strip(rows, 1, dtype)
    factor = settled(factor)[:, None]
    x = mma.finish(x, 0)
    if LAST:
        places.arrive(places.STATES_FREE)
    for j in gl.static_range(2, 4):
        strips += (_load_strip(rows, j, dtype),)
    ptx.pin()
    gradient = settled(gl.fma(x, factor, gradient))
    ptx.pin()
    dots, terms = gl.zeros([64, 8], gl.float32, BLOCK), cut(x)
    for j in gl.static_range(8):
        dots = _add_products(widen(strips[j]), terms[j], dots)
        if j < 4:
            strips += (_load_strip(rows, j + 4, dtype),)
    sums = settled(dots * factor if sums is None else gl.fma(dots, factor, sums))
    ptx.pin()
    return gradient, sums


@gluon.jit
def write_state(
    d_k: gl.tensor, tile: gl.tensor, turn: gl.tensor, fresh: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> gl.tuple:
    """Adds the term of U dS, and gives its rows' products with K. Also leaves the exponents of D's columns."""
    beta = ptx.load_shared(at(places.GATES + 4) + 512 * tile + 8 * _row())
    total, last, later = _total(tile), _last(tile), _last(1)
    x = _start_in_turn(places.WRITTEN, places.D_STATE, tile, _TURNS, dtype)
    log_beta = ptx.log2(floored(beta))
    places.wait(places.HAS_K, turn)
    log_k = _log_norm(1, tile, fresh, dtype, NORMALIZE)
    ptx.store_shared(_norms_at(1, tile), log_k if dtype == gl.bfloat16 else log_beta)  # see `stages`
    store_vector(at(places.COLUMNS) + 256 * tile, total - log_beta - log_k)
    write = gl.exp2(last - total + gl.where(tile == 0, later, 0.0) + log_beta + log_k)
    return _add_term(x, write, d_k, None, 1, tile, dtype)


@gluon.jit
def read_state(
    gradient: gl.tensor,
    sums: gl.tensor | None,
    side: gl.constexpr,
    tile: gl.tensor,
    factor: gl.tensor,
    turn: gl.tensor,
    fresh: gl.tensor,
    dtype: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> gl.tuple:
    """The same for dO S and Q, or on side 1 for dV S and K."""
    total, earlier = _total(tile), _last(0)
    if side == 1:
        log_norm = ptx.load_shared(_norms_at(1, tile))
    x = _start_in_turn(D_OUT + side * CHUNK, places.STATE, tile, _TURNS + 1 + side, dtype)
    if side == 0:
        places.wait(places.HAS_Q, turn)
        log_norm = _log_norm(0, tile, fresh, dtype, NORMALIZE)
        ptx.store_shared(_norms_at(0, tile), log_norm)
    factor *= gl.exp2(total + gl.where(tile == 1, earlier, 0.0) + log_norm)
    return _add_term(x, factor, gradient, sums, side, tile, dtype, side == 1)


@gluon.jit
def _fold_lanes(x: gl.tensor, bit: gl.constexpr) -> gl.tensor:
    """Two lanes add up what they hold: the lower one takes the left half of the columns, the other the right."""
    left, right = x.reshape([32, 2, x.shape[1] // 2]).permute([0, 2, 1]).split()
    upper = ptx.lane() & bit != 0
    text: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    sent = gl.inline_asm_elementwise(text, "=f,f,n", [gl.where(upper, left, right), bit], gl.float32, False, 1)
    return gl.where(upper, right, left) + sent


@gluon.jit
def _two_rows(x: gl.tensor) -> gl.tuple:
    """A thread's upper and lower row."""
    top, bottom = x.reshape([4, 2, 8, 64]).permute([0, 2, 3, 1]).split()
    return top.reshape([32, 64]), bottom.reshape([32, 64])


@gluon.jit
def _sums(a: gl.tensor, b: gl.tensor, rows: gl.tensor, columns: gl.tensor | None) -> gl.tuple:
    """Adds a * b to this thread's shares of the sums by rows and by columns."""
    a_strips, b_strips = cut(a), cut(b)
    for n in gl.static_range(4):
        rows = _add_products(a_strips[n], b_strips[n], rows)
    a_top, a_bottom = _two_rows(a)
    b_top, b_bottom = _two_rows(b)
    columns = a_bottom * b_bottom if columns is None else gl.fma(a_bottom, b_bottom, columns)
    return settled(rows), settled(gl.fma(a_top, b_top, columns))


@gluon.jit
def _diagonal(x: gl.tensor) -> gl.tensor:
    """In each element of eight columns, but right only in the thread that holds a row's."""
    a, b, c, d = cut(x)
    thread = ptx.thread_here()
    left, right = halves(gl.where(thread & 64 == 0, gl.where(thread & 32 == 0, a, b), gl.where(thread & 32 == 0, c, d)))
    pairs = gl.where(gl.arange(0, 64, ROWS)[:, None] & 8 == 0, left, right)
    text: gl.constexpr = "{ .reg .pred p; setp.eq.b32 p, $4, 0; selp.f32 $0, $2, $3, p; mov.b32 $1, $0; }"
    return gl.inline_asm_elementwise(text, "=f,=f,f,f,r,r", [pairs, thread & 4], gl.float32, False, 2)


@gluon.jit
def _block(
    side: gl.tensor,
    i: gl.constexpr,
    j: gl.constexpr,
    factor: gl.tensor,
    by_rows: gl.tensor,
    by_columns: gl.tensor | None,
    dtype: gl.constexpr,
) -> gl.tuple:
    """Stores the block of B or H that has tile i's rows and tile j's columns.

    Adds what passes through it to the sums, less the factor's sign, and gives the diagonal of dO U^T or dV U^T. A
    token's reading of its own write passes no gate, and would swamp the rest where the decay is strong.
    """
    place = D_OUT + side * CHUNK
    total, log_norm, last = _total(i), ptx.load_shared(_norms_at(side, i)), _last(0) if i != j else 0.0
    columns = load_vector(at(places.COLUMNS + 256 * j), 64)
    ptx.pin()
    x = products.between_tiles(_operand(place + i * MATRIX), _operand(places.WRITTEN + j * MATRIX), dtype)
    ptx.pin()
    exponent = total + (log_norm + ptx.log2(gl.abs(factor)))
    if i != j:
        columns = last - columns
    weight = settled(gl.exp2(exponent[:, None] - columns) if i == j else gl.exp2(exponent)[:, None] * gl.exp2(columns))
    ptx.pin()
    x = mma.finish(x, 0)
    own = _diagonal(x) if i == j else exponent
    x = settled(x * weight)
    overlaps = products.between_tiles(_operand(side * CHUNK + i * MATRIX), _operand(KEYS + j * MATRIX), dtype)
    ptx.pin()
    passing = x
    if i == j:
        thread = ptx.thread_here()
        below = (thread >> 1 & 48) + (thread >> 2 & 7) - 2 * (thread & 3)  # the thread's first row, less its column
        row, column = indices(64)
        beyond = (column & ~6) - (row & 8)
        passing = gl.where(below > beyond, x, 0.0)
        x = gl.where((beyond & 8 == 0) & (below + side * 64 == beyond), x, passing)  # B has a diagonal
    sign = factor.to(gl.int32, bitcast=True) >> 31 & -0x7FFF8000  # that of both halves of a register
    text: gl.constexpr = "xor.b32 $0, $1, $2;"
    strips = cut(gl.inline_asm_elementwise(text, "=r,r,r,r", [narrow(x, dtype), sign], dtype.value, True, 2))
    rows = _own_rows(place + (i * MATRIX if i == j else CORNER))
    for n in gl.static_range(4):
        store_block(_strip_at(rows, n), strips[n], False)
    sums = _sums(settled(passing), mma.finish(overlaps, 0), by_rows, by_columns)
    ptx.pin()
    return sums + (own,)


@gluon.jit
def _pairs(x: gl.tensor) -> gl.tensor:
    """Of eight columns of sums, a thread's two."""
    left, right = x.reshape([64, 4, 2]).split()
    return settled(left + right)


@gluon.jit
def make_blocks(
    side: gl.tensor, scale: gl.tensor, to_state: gl.tensor, from_state: gl.tensor, dtype: gl.constexpr
) -> gl.tuple:
    """`to_state` and `from_state` belong to the tile of the same number as `side`. Returns shares of the sums."""
    factor = gl.where(side == 0, scale, -1.0)
    from_state, to_state = settled(gl.sum(from_state, 1)), settled(gl.sum(to_state, 1))
    zero = gl.zeros([64, 8], gl.float32, BLOCK)
    early_rows, early_columns, early_own = _block(side, 0, 0, factor, zero, None, dtype)
    early_rows = _pairs(early_rows)
    late_rows, early_columns, _ = _block(side, 1, 0, factor, zero, early_columns, dtype)
    early_columns = settled(_fold_lanes(_fold_lanes(early_columns, 16), 8))  # frees registers
    late_rows, late_columns, late_own = _block(side, 1, 1, factor, late_rows, None, dtype)
    ptx.fence_copy_engine()
    return (early_rows, _pairs(late_rows)), (early_columns, late_columns), (early_own, late_own), to_state, from_state


@gluon.jit
def _leave_sums(side: gl.tensor, scale: gl.tensor, shares: gl.tuple) -> None:
    """A lane gets the two columns from twice its number on."""
    rows, columns, own, to_state, from_state = shares
    thread, sign = ptx.thread_here(), gl.where((side == 1) | (scale < 0), -1.0, 1.0)
    sums = at(D_OUT + SUMS) + side * CHUNK + 64 * (thread & 96)
    for i in gl.static_range(2):
        folded = _fold_lanes(_fold_lanes(_fold_lanes(columns[i], 16), 8) if i else columns[i], 4)
        operands = sign * folded, sums + places.COLUMN_SUMS + 256 * i + 8 * (thread & 31)
        gl.inline_asm_elementwise("st.shared.v2.f32 [$4], {$2, $3};", "=r,=r,f,f,r,r", operands, gl.int32, False, 2)
        total = recast(gl.sum(rows[i], 1), ROWS) * sign - gl.where(side == i, to_state, 0.0)
        ptx.store_shared(sums + places.ROW_SUMS + 256 * i + 4 * _row(), total)
    if thread & 3 == thread >> 3 & 3:
        for i in gl.static_range(2):
            owns = own[i], (sums + places.OWN + 256 * i + 4 * _row())[:, None]
            gl.inline_asm_elementwise("st.shared.f32 [$4], $2;", "=r,=r,f,f,r,r", owns, gl.int32, False, 2)
    ptx.store_shared(sums + places.FROM_STATE + 4 * _row(), from_state)
    places.arrive(places.SUMS_MADE)


@gluon.jit
def apply_blocks(
    d_q: gl.tensor, d_k: gl.tensor, tile: gl.tensor, scale: gl.tensor, shares: gl.tuple, dtype: gl.constexpr
) -> gl.tuple:
    """These products leave the warps idle, so the sums are finished under them."""
    q, k = _operand(QUERIES + tile * MATRIX), _operand(KEYS + tile * MATRIX)
    b, h = _operand(D_OUT + tile * MATRIX), _operand(D_V + tile * MATRIX)
    d_q = products.mix(b, k, d_q, dtype, False)
    d_k = products.mix(h, k, products.mix(b, q, d_k, dtype, True), dtype, True)
    ptx.pin()
    _leave_sums(tile, scale, shares)
    ptx.pin()
    d_k = products.mix(h, k, d_k, dtype, False)
    d_q, d_k = mma.finish(d_q, 0), mma.finish(d_k, 0)
    # The branches must share no address: ptxas would build its descriptor in one of them and use it in both.
    if tile == 0:
        late = ptx.uniform(_operand(MATRIX))
        d_k = products.mix(late + (D_OUT + CORNER - MATRIX) // 16, late + QUERIES // 16, d_k, dtype, True)
        d_k = mma.finish(products.mix(late + (D_V + CORNER - MATRIX) // 16, late + KEYS // 16, d_k, dtype, True), 0)
    else:
        early = ptx.uniform(_operand(0))
        d_q = products.mix(early + (D_OUT + CORNER) // 16, early + KEYS // 16, d_q, dtype, False)
        d_k = products.mix(early + (D_V + CORNER) // 16, early + KEYS // 16, d_k, dtype, False)
        d_q, d_k = mma.finish(d_q, 0), mma.finish(d_k, 0)
    return d_q, d_k


@gluon.jit
def project(
    gradient: gl.tensor, x: gl.tuple, side: gl.constexpr, tile: gl.tensor, to: gl.constexpr, NORMALIZE: gl.constexpr
) -> None:
    """Takes dQ or dK through the normalisation of x, the strips of Q or K, and stores it."""
    strips, rows = cut(gradient), _own_rows(to + tile * MATRIX)
    if NORMALIZE:
        log_norm, dots = ptx.load_shared(_norms_at(side, tile)), gl.zeros([64, 8], gl.float32, BLOCK)
        for j in gl.static_range(8):
            dots = _add_products(widen(x[j]), strips[j], dots)
        along = -(gl.sum(dots, 1) * gl.exp2(2 * log_norm))[:, None]
    for j in gl.static_range(8):
        strip = gl.fma(widen(x[j]), along, strips[j]) if NORMALIZE else strips[j]
        store_block(_strip_at(rows, j), narrow(strip, x[j].dtype), False)
    ptx.fence_copy_engine()
