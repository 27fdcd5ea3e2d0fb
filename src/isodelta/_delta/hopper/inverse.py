"""Solving with a unit lower triangular 64 x 64 matrix I - N in fp16, each warp taking 16 rows.

N is kept in shared memory as 16 x 16 blocks, those on the diagonal replaced by the inverses of I - N there.
No row of a result depends on a later row of N.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import (
    BLOCK,
    beside,
    blend,
    cut,
    halves,
    indices,
    load_block,
    narrow,
    operand,
    own_block,
    store_block,
)

# A [64, 8] matrix is two 8 x 8 blocks a warp.


@gluon.jit
def _transpose_eights(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [x], gl.float16, True, 2)


@gluon.jit
def _swap_eights(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $3; mov.b32 $1, $2;", "=&r,=&r,r,r", [x], gl.float16, True, 4)


@gluon.jit
def _product_eights(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """a b^T + c on each block."""
    text: gl.constexpr = (
        "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {$0, $1}, {$2, 0, 0, $3}, {$4, $5}, {$6, $7};"
    )
    return gl.inline_asm_elementwise(text, "=r,=r,r,r,r,r,r,r", [a, b, c], gl.float16, True, 4)


@gluon.jit
def _invert_block(n: gl.tensor, n_t: gl.tensor) -> gl.tensor:
    """By doubling: [[A, 0], [-C, B]]^-1 = [[A', 0], [B' C A', B']]. A power series fails on near-parallel keys.

    `n_t` is n with each 8 x 8 quarter transposed.
    """
    left, right = halves(n)
    left_t, right_t = halves(n_t)
    row, column = indices(8)
    top, row = row // 8 % 2 == 0, row % 8
    zero, eights = gl.zeros([64, 8], gl.float16, BLOCK), blend(top, left, right)
    x = blend((row == column + 1) & (row % 2 == 1), eights, blend(row == column, gl.full_like(zero, 1.0), zero))
    transposed = blend(top, left_t, right_t)
    for level in gl.static_range(1, 3):
        corner = blend(((row ^ column) >> level == 1) & (row < column), transposed, zero)
        x = _product_eights(_product_eights(x, corner, zero), _transpose_eights(x), x)
    corner = _product_eights(x, blend(top, zero, left_t), zero)
    corner = _product_eights(corner, _swap_eights(_transpose_eights(x)), zero)
    return beside(blend(top, x, corner), blend(top, zero, x))


@gluon.jit
def _block_at(at: gl.tensor, i: gl.tensor, j: gl.tensor) -> gl.tensor:
    return at + 16 * ptx.lane() + 512 * (4 * i + j)


@gluon.jit
def store_block_at(at: gl.tensor, i: gl.tensor, j: gl.tensor, x: gl.tensor, TRANSPOSED: gl.constexpr) -> None:
    """Block (i, j) of N, from itself or from its transpose, whose quarters off the diagonal change places too."""
    lane = ptx.lane()
    store_block(_block_at(at, i, j) + (16 * (lane & 8) - 8 * (lane & 16) if TRANSPOSED else 0), x, TRANSPOSED)


@gluon.jit
def invert_diagonal(at: gl.tensor, i: gl.tensor) -> None:
    ptx.sync_warp()
    diagonal, like = _block_at(at, i, i), gl.zeros([64, 16], gl.float16, BLOCK)
    store_block(diagonal, _invert_block(load_block(diagonal, like, False), load_block(diagonal, like, True)), False)


@gluon.jit
def store(at: gl.tensor, n: gl.tensor, TRANSPOSED: gl.constexpr = False) -> None:
    """Takes 8 KiB. What lies on and above N's diagonal is ignored."""
    strips = cut(n)
    for j in gl.static_range(4):
        if TRANSPOSED:
            store_block_at(at, j, own_block(), strips[j], True)
        else:
            store_block_at(at, own_block(), j, strips[j], False)
    invert_diagonal(at, own_block())


@gluon.jit
def _right_sides(p: gl.tensor, below: gl.tensor) -> gl.tuple:
    """A strip of I and of lower(P), for a warp whose block is `below` blocks under the diagonal.

    Written out because the compiler would keep a mask for each register of each strip, and spill them.
    """
    lane = ptx.lane()
    excess = (lane >> 2) - 2 * (lane & 3)  # of the row over the first of a thread's two columns, within 8 x 8
    causal = gl.where(excess > 0, -1, gl.where(excess == 0, 0xFFFF, 0))
    ones = gl.where(excess == 1, 0x3C000000, gl.where(excess == 0, 0x3C00, 0))
    text: gl.constexpr = """{ .reg .b32 mask;
        lop3.b32 $0, $20, $36, $28, 0x40; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, $0;
        lop3.b32 mask, $12, $36, $28, 0xea; and.b32 $4, $8, mask; and.b32 $5, $9, $36; and.b32 $6, $10, $28;
        and.b32 $7, $11, mask; }"""
    operands = (p, causal, ones, gl.where(below > 0, -1, 0), gl.where(below >= 0, -1, 0))
    return gl.inline_asm_elementwise(text, "=&r," * 8 + "r," * 35 + "r", operands, (gl.float16,) * 2, False, 8)


@gluon.jit
def solve_strip(at: gl.tensor, own: gl.tensor, p: gl.tensor, later: gl.tuple, STRIPS: gl.constexpr = 4) -> gl.tuple:
    """One strip of X = (I - N)^-1 and of lower(P) X, in fp32, by substitution from the right.

    `p` is that strip of P, and `later` the strips of both results that lie to its right, as this returned them.
    All but the first STRIPS must be zero in this warp's rows.
    """
    return substitute(at, _right_sides(p, own - (STRIPS - 1 - len(later))), later, STRIPS, STRIPS)


@gluon.jit
def substitute(at: gl.tensor, sides: gl.tuple, later: gl.tuple, FIRST: gl.constexpr, STRIPS: gl.constexpr) -> gl.tuple:
    """`solve_strip` for any two right sides. Of the first, all but the FIRST strips are zero."""
    j: gl.constexpr = STRIPS - 1 - len(later)
    like = gl.zeros([16, 16], gl.float16, gl.DotOperandLayout(1, BLOCK, 2))
    a, b = sides
    for i in gl.static_range(STRIPS - 1, j, -1):
        block = load_block(_block_at(at, i, j), like, True)
        if i < FIRST:
            a = mma_v2(later[STRIPS - 1 - i][0], block, a)
        b = mma_v2(later[STRIPS - 1 - i][1], block, b)
    block, zero = load_block(_block_at(at, j, j), like, True), gl.zeros([64, 16], gl.float32, BLOCK)
    a, b = mma_v2(operand(a), block, zero) if j < FIRST else zero, mma_v2(operand(b), block, zero)
    return a, b, later + ((operand(narrow(a, gl.float16)), operand(narrow(b, gl.float16))),)
