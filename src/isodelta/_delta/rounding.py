"""How `update` is rounded to 16 bits. This is free of layout, so Triton and Gluon kernels both call it.

With a repeated key and steady gates all of its rows would round alike. Their errors would add up instead of averaging
out, enough to make the state diverge for beta near 2. So each row gets a factor of its own near 1: a dither.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _spread(row: tl.tensor) -> tl.tensor:
    """From -31.5 to 31.5, with neighbours far apart."""
    return (39 * row & 63) - 31.5


@triton.jit
def dither(row: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The base-2 logarithm of a factor within a third of a rounding step of 1."""
    return _spread(row) * (0.625 / 31.5 * LOG2E / (256 if dtype == tl.bfloat16 else 2048))


@triton.jit
def wide_dither(row: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Factors that span several rounding steps. They mix better, but must be divided out again after the product."""
    return 8 * dither(row, dtype)


@triton.jit
def dithered(row_scale: tl.tensor, column_scale: tl.tensor, row: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For a triangle with a unit diagonal, whose dither is not divided out.

    It moves each diagonal element only among the numbers that round as it does. Unless keys repeat, the diagonal is
    most of a row, so the dither adds next to no error.
    """
    STEP: tl.constexpr = 1 << (16 if dtype == tl.bfloat16 else 13)
    mantissa = (row_scale * column_scale).to(tl.int32, bitcast=True) & 0x7FFFFF | 0x3F800000
    moved = (mantissa + STEP // 2 & -STEP) + (_spread(row) * (0.49 / 31.5 * STEP)).to(tl.int32)
    operands = [mantissa.to(tl.float32, bitcast=True)]
    inverse = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", operands, tl.float32, True, 1)
    return row_scale * (moved.to(tl.float32, bitcast=True) * inverse)
