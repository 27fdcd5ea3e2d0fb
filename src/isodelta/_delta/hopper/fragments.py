"""Matrices of 64 rows in one warpgroup's registers: layouts, conversions, and moves to and from shared memory.

The layouts span all the warps of a block, so to Gluon each warpgroup holds a copy of the same matrix. In fact each
holds its own. That lets warpgroups share one copy of the code, and is sound because nothing here crosses a warp.
In shared memory a matrix is 64 x 64 16-bit floats with the 128-byte swizzle; wider ones are several of those.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx

WARPS = 16
MATRIX = gl.constexpr(64 * 64 * 2)  # bytes


class _Stacked(gl.NVMMADistributedLayout):
    """Warps one above another, as many as the kernel that is being compiled has."""

    __hash__ = gl.NVMMADistributedLayout.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, gl.NVMMADistributedLayout) and other.version == self.version

    def _to_ir(self, builder: Any) -> Any:
        return gl.NVMMADistributedLayout(self.version, [builder.options.num_warps, 1], self.instr_shape)._to_ir(builder)


# `wgmma` places elements like this too.
BLOCK = gl.constexpr(_Stacked([2, 0], [WARPS, 1], [16, 8]))
ROWS = gl.constexpr(gl.SliceLayout(1, BLOCK.value))
COLUMNS = gl.constexpr(gl.SliceLayout(0, BLOCK.value))


# Gluon handles 16-bit floats singly. These take them in pairs.


@gluon.jit
def narrow(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """After `.to`, pairs would be packed only where they are used, which holds twice the registers."""
    text: gl.constexpr = "cvt.rn." + ("bf16" if dtype == gl.bfloat16 else "f16") + "x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [x], dtype.value, True, 2)


@gluon.jit
def widen(x: gl.tensor) -> gl.tensor:
    if x.dtype == gl.bfloat16:
        text: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return gl.inline_asm_elementwise(text, "=&r,=r,r", [x], gl.float32, True, 2)
    else:
        return x.to(gl.float32)


@gluon.jit
def blend(condition: gl.tensor, a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """`where`."""
    mask, a = gl.broadcast(gl.where(condition, -1, 0).to(gl.int16), a)
    return gl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xca;", "=r,r,r,r", [mask, a, b], a.dtype, False, 2)


# Cutting and joining by columns. None of these moves data.


@gluon.jit
def recast(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, layout, assert_trivial=True)


@gluon.jit
def operand(x: gl.tensor) -> gl.tensor:
    return recast(x, gl.DotOperandLayout(0, BLOCK, 2))


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    left, right = x.reshape([64, 2, x.shape[1] // 2]).permute([0, 2, 1]).split()
    return recast(left, BLOCK), recast(right, BLOCK)


@gluon.jit
def beside(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return recast(gl.join(left, right).permute([0, 2, 1]).reshape([64, 2 * left.shape[1]]), BLOCK)


@gluon.jit
def cut(x: gl.tensor) -> gl.tuple:
    """Into strips of 16 columns, so that each warp holds one 16 x 16 block of each."""
    if x.shape[1] == 16:
        return (x,)
    else:
        left, right = halves(x)
        return cut(left) + cut(right)


@gluon.jit
def glue(strips: gl.tuple) -> gl.tensor:
    if len(strips) == 1:
        return strips[0]
    else:
        return beside(glue(strips[: len(strips) // 2]), glue(strips[len(strips) // 2 :]))


@gluon.jit
def indices(width: gl.constexpr) -> gl.tuple:
    return gl.broadcast(gl.arange(0, 64, ROWS)[:, None], gl.arange(0, width, COLUMNS)[None, :])


# Each warp's own 16 x 16 block of a strip.


@gluon.jit
def times_transposed(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """a b^T + c."""
    kind: gl.constexpr = ".bf16" if a.dtype == gl.bfloat16 else ".f16"
    product: gl.constexpr = "mma.sync.aligned.m16n8k16.row.col.f32" + kind + kind + ".f32 "
    left: gl.constexpr = product + "{$0, $1, $2, $3}, {$16, $17, $18, $19}, {$20, $22}, {$0, $1, $2, $3};"
    right: gl.constexpr = product + "{$4, $5, $6, $7}, {$16, $17, $18, $19}, {$21, $23}, {$4, $5, $6, $7};"
    constraints: gl.constexpr = "=f," * 8 + "0,1,2,3,4,5,6,7" + ",r" * 8
    return gl.inline_asm_elementwise(left + right, constraints, [c, a, b], gl.float32, True, 8)


@gluon.jit
def diagonal(x: gl.tensor) -> gl.tensor:
    left, right = halves(x)
    row, column = indices(8)
    return gl.sum(gl.where(row % 8 == column, gl.where(row // 8 % 2 == 0, left, right), 0.0), 1)


# Shared memory.


@gluon.jit
def own_block() -> gl.tensor:
    """Which 16 rows this warp holds."""
    return ptx.read("%tid.x") >> 5 & 3


@gluon.jit
def load_block(address: gl.tensor, like: gl.tensor, TRANSPOSE: gl.constexpr) -> gl.tensor:
    """16 x 16 elements a warp, in `like`'s dtype and layout.

    Each lane names one row of an 8 x 8 quarter, the quarters going down and then across. TRANSPOSE acts on each.
    """
    text: gl.constexpr = "ldmatrix.sync.aligned.m8n8.x4" + ".trans" * TRANSPOSE + ".shared.b16 {$0, $1, $2, $3}, [$4];"
    address, _ = gl.broadcast(address, like)
    return gl.inline_asm_elementwise(text, "=r,=r,=r,=r" + ",r" * 8, [address], like.dtype, False, 8)


@gluon.jit
def store_block(address: gl.tensor, x: gl.tensor, TRANSPOSE: gl.constexpr) -> None:
    text: gl.constexpr = "stmatrix.sync.aligned.m8n8.x4" + ".trans" * TRANSPOSE + ".shared.b16 [$8], {$4, $5, $6, $7};"
    gl.inline_asm_elementwise(text, "=r,=r,=r,=r" + ",r" * 12, [x, address], x.dtype, False, 8)


@gluon.jit
def strip_at(at: gl.tensor, block: gl.tensor, j: gl.constexpr, lane: gl.tensor) -> gl.tensor:
    """A lane's address in strip j of 16 of a matrix's rows."""
    at += 2048 * block + 128 * (lane & 15) + 16 * (lane >> 4 ^ lane & 7)
    return (at ^ 32 * (j % 4)) + j // 4 * MATRIX


@gluon.jit
def for_right(x: gl.tensor) -> gl.tensor:
    """Puts in order a block that was loaded with its quarters going across first, as right operands are."""
    text: gl.constexpr = "mov.b32 $0, $4; mov.b32 $1, $6; mov.b32 $2, $5; mov.b32 $3, $7;"
    return gl.inline_asm_elementwise(text, "=&r,=&r,=&r,=&r,r,r,r,r", [x], x.dtype, True, 8)


@gluon.jit
def load_strip(
    at: gl.tensor, block: gl.tensor, j: gl.constexpr, dtype: gl.constexpr, RIGHT: gl.constexpr = False
) -> gl.tensor:
    """Strip j of a matrix, each warp taking the 16 rows that it names.

    RIGHT puts it in the registers that `times_transposed` wants for its right operand.
    """
    lane = ptx.lane()
    if RIGHT:
        lane = lane & 7 | lane >> 1 & 8 | lane << 1 & 16
    x = load_block(strip_at(at, block, j, lane), gl.zeros([64, 16], dtype, BLOCK), False)
    return for_right(x) if RIGHT else x


@gluon.jit
def load_rows(at: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A 64 x 128 matrix."""
    strips: gl.tuple = ()
    for j in gl.static_range(8):
        strips += (load_strip(at, own_block(), j, dtype),)
    return glue(strips)


@gluon.jit
def transposed_at(at: gl.tensor, block: gl.tensor, strip: gl.tensor) -> gl.tensor:
    lane = ptx.lane()
    return at + (128 * (lane & 7) + 64 * (lane & 16) + 16 * (2 * strip + (lane >> 3 & 1) ^ lane & 7)) + 2048 * block


@gluon.jit
def load_transposed(at: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    like = gl.zeros([64, 16], dtype, BLOCK)
    strips: gl.tuple = ()
    for j in gl.static_range(4):
        strips += (load_block(transposed_at(at, j, own_block()), like, True),)
    return glue(strips)


@gluon.jit
def store_transposed(at: gl.tensor, x: gl.tensor) -> None:
    strips = cut(x)
    for j in gl.static_range(4):
        store_block(transposed_at(at, j, own_block()), strips[j], True)


@gluon.jit
def vector_offset(i: gl.tensor) -> gl.tensor:
    """Of float i of 64, in the order that lets `load_vector` read 16 bytes at a time."""
    return 4 * ((i & 0b110001) + 2 * (i & 6)) + (i & 8)


@gluon.jit
def vector_places(at: gl.tensor, row: gl.tensor | None = None) -> gl.tensor:
    """Of a float for each row. `row` numbers the rows, if they are out of order."""
    return at + vector_offset(gl.arange(0, 64, ROWS) if row is None else row)


@gluon.jit
def store_vector(at: gl.tensor, x: gl.tensor, row: gl.tensor | None = None) -> None:
    ptx.store_shared(vector_places(at, row), x)


@gluon.jit
def load_vector(at: gl.tensor, width: gl.constexpr) -> gl.tensor:
    """As a scale for each column."""
    address = ptx.opaque_add(at, 16 * (ptx.lane() & 3)) + 4 * (gl.arange(0, width, COLUMNS) & -16)
    return ptx.load_shared_fours(address)[None, :]
