"""What a path's backward writes, and the way from there back through the gate formulas."""

from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._delta.call import Call


class Grads(NamedTuple):
    """Contiguous tensors, all of which `backward(call, grads)` writes.

    Its call has no slots or checkpoints, and `out` and `final` hold those results' gradients. Rows outside every
    sequence are zero, and bad offsets give NaN where they do in the forward.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # of the log decay, in fp32
    beta: Tensor  # of the strength, in fp32
    initial: Tensor | None  # [N, HV, K, V], in fp32


def sigmoid(x: Tensor) -> Tensor:
    """On a CPU, the bits of `torch.sigmoid` depend on an element's position."""
    return 1 / (1 + (-x).exp())


def softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + (-x.abs()).exp().log1p()


def through_gates(call: Call, grads: Grads) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of the tensors g, beta, A_log and dt_bias. See `GateForm`."""
    form, d_g, d_beta = call.gates, grads.g, grads.beta
    d_rate = d_bias = None
    if form.beta_scale is not None:
        logit = call.beta.float()
        d_beta = _scaled(d_beta, form.beta_scale * sigmoid(logit) * sigmoid(-logit))
    if form.A_log is not None:
        rate = (form.A_log[:, None] if call.per_channel else form.A_log).float().exp()
        x = call.g.float() if form.dt_bias is None else call.g.float() + form.dt_bias.float()
        if form.lower_bound is None:
            d_g, d_rate = _scaled(d_g, -rate * sigmoid(x)), _scaled(d_g, -rate * softplus(x))
        else:
            d_g = _scaled(d_g, form.lower_bound * rate * sigmoid(rate * x) * sigmoid(-rate * x))
            d_rate = _scaled(d_g, x)
        d_rate = d_rate.sum((0, 1, 3) if call.per_channel else (0, 1), dtype=torch.float64).to(form.A_log.dtype)
        if form.dt_bias is not None:
            d_bias = d_g.sum((0, 1), dtype=torch.float64).to(form.dt_bias.dtype)
    return d_g.to(call.g.dtype), d_beta.to(call.beta.dtype), d_rate, d_bias


def _scaled(gradient: Tensor, slope: Tensor) -> Tensor:
    """Zeros stay: a row outside every sequence may hold NaN."""
    return (gradient * slope).masked_fill_(gradient == 0, 0).contiguous()
