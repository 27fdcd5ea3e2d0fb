"""The norms, the convolution and the rotation. Each has its namesake's arguments, and works in float64."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    x = x.double()
    return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, zero_centered: bool = False) -> Tensor:
    x = x.double()
    y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return y if weight is None else y * (weight.double() + zero_centered)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, *, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    summed = x.double() + residual.double()
    return rms_norm(summed, weight, eps, zero_centered=zero_centered), summed


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    return rms_norm(x, weight, eps) * _activate(gate.double(), activation)


def _activate(x: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return x
    return {"silu": x * x.sigmoid(), "swish": x * x.sigmoid(), "sigmoid": x.sigmoid()}[activation]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    x, (channels, width) = x.double(), weight.shape
    if cu_seqlens is None:
        spans = [(n, 0, x.shape[1]) for n in range(len(x))]
    else:
        spans = [(0, start, end) for start, end in itertools.pairwise(cu_seqlens.tolist())]
    y, final = torch.zeros_like(x), x.new_zeros(len(spans), channels, width - 1)
    for n, (row, start, end) in enumerate(spans):
        history = x.new_zeros(channels, width - 1) if initial_state is None else initial_state[n].double()
        inputs = torch.cat([history, x[row, start:end].T], 1)
        final[n] = inputs[:, end - start :]
        if end > start:
            total = (inputs.unfold(1, width, 1) * weight.double()[:, None]).sum(2).T
            y[row, start:end] = _activate(total if bias is None else total + bias.double(), activation)
    return y, final if output_final_state else None


def rope_3d(
    q: Tensor,
    k: Tensor,
    tables: Sequence[Tensor],
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    q_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    q = q.double() if q_norm_weight is None else rms_norm(q, q_norm_weight, eps)
    k = k.double() if k_norm_weight is None else rms_norm(k, k_norm_weight, eps)
    t, h, w = (torch.complex(tables[i].double(), tables[i + 1].double()) for i in (0, 2, 4))
    turns = torch.cat([x.expand(*q.shape[1:4], -1) for x in (t[:, None, None], h[:, None], w)], 3)[:, :, :, None]
    q, k = (torch.view_as_real(torch.complex(x[..., 0::2], x[..., 1::2]) * turns).flatten(-2) for x in (q, k))
    return q if q_scale is None else q * q_scale, k
