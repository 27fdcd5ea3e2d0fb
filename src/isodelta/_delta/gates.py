"""The gate formulas on a GPU, in fp32. They are free of layout, so Triton and Gluon kernels both call them."""

import triton
import triton.language as tl

from isodelta._delta import call

GATE_FLOOR = tl.constexpr(call.GATE_FLOOR)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log1p(exp(-|x|)). The quotient undoes the rounding of 1 + small, so weak gates keep their digits."""
    small = tl.exp(-tl.abs(x))
    rounded = 1.0 + small
    return tl.where(x > 0.0, x, 0.0) + tl.where(rounded == 1.0, small, tl.log(rounded) * (small / (rounded - 1.0)))


@triton.jit
def log_decay(
    g: tl.tensor,
    a_log: tl.tensor | None,
    dt_bias: tl.tensor | None,
    lower_bound: tl.tensor | None,
    LINEAR: tl.constexpr,
) -> tl.tensor:
    """See `GateForm`. The arguments are loaded values, and the result is at least GATE_FLOOR."""
    g = g.to(tl.float32)
    if a_log is not None:
        rate = tl.exp(a_log.to(tl.float32))
        if dt_bias is not None:
            g += dt_bias.to(tl.float32)
        if lower_bound is not None:
            g = lower_bound * sigmoid(rate * g)
        else:
            g = -rate * softplus(g)
    elif LINEAR:
        g = tl.log(g)
    return tl.where(g < GATE_FLOOR, GATE_FLOOR, g)  # `maximum` would turn a NaN into a reset


@triton.jit
def strength(beta: tl.tensor, beta_scale: tl.tensor | None) -> tl.tensor:
    beta = beta.to(tl.float32)
    if beta_scale is not None:
        beta = beta_scale * sigmoid(beta)
    return beta
