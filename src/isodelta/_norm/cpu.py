"""The norms in PyTorch. The serving families copy GPU kernels, so here every family sums pairwise."""

import torch
from torch import Tensor

from isodelta._core.rows import inverse_root, pairwise_sum, sigmoid


def _wide(x: Tensor) -> Tensor:
    return x.contiguous().float()


def _factors(weight: Tensor | None, zero_centered: bool) -> Tensor | float:
    if weight is None:
        return 1.0
    return 1 + weight.float() if zero_centered else weight.float()


def _count(x: Tensor, kind: str) -> int:
    return 1 if kind in ("l2", "unit") else x.shape[-1]


def forward(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    y: Tensor,
    summed: Tensor | None,
    scales: Tensor | None,
    kind: str,
    family: str,
    zero_centered: bool,
    eps: float,
) -> None:
    if other is not None and summed is not None:
        x, other = torch.add(x, other, out=summed), None
    x = _wide(x)
    scale = inverse_root(x, _count(x, kind), eps)
    result = (x * scale).mul_(_factors(weight, zero_centered))
    if other is not None:
        gate = _wide(other)
        result *= gate * sigmoid(gate) if kind == "silu" else sigmoid(gate)
    y.copy_(result)
    if scales is not None:
        scales.copy_(scale[..., 0])


def backward(
    dy: Tensor,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    scales: Tensor,
    dx: Tensor,
    dgate: Tensor | None,
    dweight: Tensor | None,
    kind: str,
    zero_centered: bool,
) -> None:
    dy, scale, factors = _wide(dy), scales[..., None], _factors(weight, zero_centered)
    unit = _wide(x) if kind == "unit" else _wide(x) * scale
    if other is not None and dgate is not None:
        gate, other = _wide(other), None
        opening = sigmoid(gate)
        slope = opening * sigmoid(-gate)
        if kind == "silu":
            opening, slope = gate * opening, opening + gate * slope
        dgate.copy_(dy * unit * factors * slope)
        dy = dy * opening
    if dweight is not None:
        dweight.copy_(pairwise_sum((dy * unit).reshape(-1, x.shape[-1]).T)[:, 0])
    dunit = dy * factors
    result = (dunit - unit * (pairwise_sum(dunit * unit) / _count(x, kind))) * scale
    dx.copy_(result if other is None else result + other)
