"""A warpgroup's asynchronous matrix products, with the left operand in registers and the right one in shared memory.

Each function starts one group of `wgmma`s, and `finish` waits for groups in the order of their start. Gluon's own
product cannot skip the zeros of a triangle, and in Triton 3.9 its wait stops the whole block.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx, record
from isodelta._delta.hopper.fragments import BLOCK, MATRIX, cut, glue

# Forms of product, after those with a record's matrices.
_TRANSPOSED, _UPRIGHT, _GRAM, _PANELS = map(gl.constexpr, range(2, 6))


@gluon.constexpr_function
def descriptor(offset: int, leading: int, eight_rows: int, swizzled: bool) -> int:
    """Of an operand in shared memory, to be added to its address from `locate`."""
    return swizzled << 62 | eight_rows >> 4 << 32 | leading >> 4 << 16 | offset >> 4


@gluon.constexpr_function
def registers(start: int, count: int) -> str:
    return "{" + ", ".join(f"${start + i}" for i in range(count)) + "}"


@gluon.constexpr_function
def _group(dtype: gl.dtype, form: int, depth: int, width: int, accumulate: bool) -> str:
    """PTX for a product that takes `depth` strips to `width` strips.

    Its operands are the sums, the sums again if they accumulate, the left operand, and the right one's address.
    """

    # Each instruction is (first strip of the sums, strips of the sums, strip of the left operand, descriptor).
    if form in (_TRANSPOSED.value, _GRAM.value):
        steps = [(0, width, j, descriptor(j // 4 * MATRIX.value + j % 4 * 32, 0, 1024, True)) for j in range(depth)]
    elif form == _UPRIGHT.value:
        steps = [(0, width, j, descriptor(2048 * j, MATRIX.value, 1024, True)) for j in range(depth)]
    elif form == _PANELS.value:
        steps = [
            (0, 1, j, descriptor(record.PANEL.value * j, 128, record.EIGHT_ROWS.value, False)) for j in range(depth)
        ]
    else:
        panels = [(half, j) for j in range(depth) for half in (1, 0) if j < 2 * half + 2]
        steps = [
            (2 * i, 2, j, descriptor(record.panel(form, i, j), 128, record.EIGHT_ROWS.value, False)) for i, j in panels
        ]

    kind, left = "bf16" if dtype == gl.bfloat16 else "f16", 8 * width * (1 + accumulate)
    address = left if form == _GRAM.value else left + 4 * depth
    lines = [f"{{ .reg .b64 base, b; cvt.u64.u32 base, ${address}; wgmma.fence.sync.aligned;"]
    for i, strips, j, rest in steps:
        upright = form == _UPRIGHT.value
        a, transpose = ("b", "0, 0") if form == _GRAM.value else (registers(left + 4 * j, 4), int(upright))
        lines += [
            f"add.s64 b, base, {rest};",
            f"wgmma.mma_async.sync.aligned.m64n{16 * strips}k16.f32.{kind}.{kind} {registers(8 * i, 8 * strips)}, "
            f"{a}, b, {int(accumulate or j != steps[0][2])}, 1, 1, {transpose};",
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.constexpr_function
def _constraints(depth: int, width: int, accumulate: bool) -> str:
    return ",".join(["=f"] * 8 * width + [str(i) for i in range(8 * width * accumulate)] + ["r"] * (4 * depth + 8))


@gluon.jit
def _start(form: gl.constexpr, width: gl.constexpr, a: gl.tensor, b: gl.tensor, c: gl.tensor | None) -> gl.tensor:
    depth: gl.constexpr = a.shape[1] // 16
    operands = cut(a) + (b,) if c is None else cut(c) + cut(a) + (b,)
    text: gl.constexpr = _group(a.dtype, form, depth, width, c is not None)
    constraints: gl.constexpr = _constraints(depth, width, c is not None)
    return glue(gl.inline_asm_elementwise(text, constraints, operands, (gl.float32,) * width, False, 8))


@gluon.jit
def locate(address: gl.tensor) -> gl.tensor:
    """How the products name their right operand: in units of 16 bytes, within the block."""
    return address >> 4 & 0x3FFF


@gluon.jit
def with_rows(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """a b^T, for a 64 x 128 matrix b."""
    return _start(_TRANSPOSED, 4, a, b, None)


@gluon.jit
def with_strip(a: gl.tensor, b: gl.tensor, STRIPS: gl.constexpr = 1) -> gl.tensor:
    """Some strips of `with_rows`: b is at the first of their rows."""
    return _start(_TRANSPOSED, STRIPS, a, b, None)


@gluon.jit
def with_columns(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """a b + c, for a 64 x 128 matrix b."""
    return _start(_UPRIGHT, 8, a, b, c)


@gluon.jit
def with_triangle(a: gl.tensor, b: gl.tensor, matrix: gl.constexpr, c: gl.tensor | None) -> gl.tensor:
    """a m^T + c, for one of the matrices m of the record b."""
    return _start(matrix, 4, a, b, c)


@gluon.jit
def with_triangle_strip(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """One strip of `with_triangle`, or a part of its sum: b is at 16 rows of a panel, and a has 32 columns."""
    return _start(_PANELS, 1, a, b, c)


@gluon.jit
def gram(b: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """b b^T, for a 64 x 128 matrix b."""
    text: gl.constexpr = _group(dtype, _GRAM, 8, 4, False)
    b += gl.zeros([64, 16], gl.int32, BLOCK)
    return glue(gl.inline_asm_elementwise(text, _constraints(0, 4, False), [b], (gl.float32,) * 4, False, 8))


@gluon.jit
def finish(x: gl.tensor, unfinished: gl.constexpr) -> gl.tensor:
    """Wait for all groups but the latest `unfinished`, and keep every use of x after that."""
    ptx.do("wgmma.wait_group.sync.aligned $1;", ",n", (unfinished,))
    return ptx.settled(x)
