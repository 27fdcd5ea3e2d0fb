"""The gate formulas on a GPU, in fp32. They are free of layout, so Triton and Gluon kernels both call them."""

import triton
import triton.language as tl

from isodelta._delta import call
from isodelta._delta.rounding import LOG2E

GATE_FLOOR = tl.constexpr(call.GATE_FLOOR)

# A minimax polynomial for log1p(x) / x on [0, 1], good to 2.2e-7. These are the factors of x^7 down to x.
_LOG1P = tl.constexpr((-0.00877893346, 0.0449865683, -0.109022814, 0.17847202, -0.245368641, 0.332840635, -0.499981803))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log1p(exp(-|x|)). Weak gates keep their digits, at a quarter of a logarithm's cost."""
    small = tl.exp2(tl.abs(x) * -LOG2E)
    ratio = tl.fma(small, _LOG1P[0], _LOG1P[1])
    for i in tl.static_range(2, 7):
        ratio = tl.fma(ratio, small, _LOG1P[i])
    return tl.fma(tl.fma(ratio, small, 1.0), small, tl.maximum(x, 0.0))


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
