"""How `update` is rounded to 16 bits. This is free of layout, so Triton and Gluon kernels both call it."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def dither(row: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The base-2 logarithm of a factor for each row of `update`, within a third of a rounding step of 1.

    With a repeated key and steady gates all rows would otherwise round alike. Their errors would add up instead of
    averaging out, enough to make the state diverge for beta near 2.
    """
    return ((39 * row & 63) - 31.5) * (0.625 / 31.5 * LOG2E / (256 if dtype == tl.bfloat16 else 2048))


@triton.jit
def wide_dither(row: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Factors that span several rounding steps. They mix better, but must be divided out again after the product."""
    return 8 * dither(row, dtype)
