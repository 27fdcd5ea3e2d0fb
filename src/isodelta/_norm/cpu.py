"""The norms in PyTorch. The serving families copy GPU kernels, so here every family sums pairwise."""

from typing import Any

import torch
from torch import Tensor

from isodelta._core.rows import blocks, fitting, inverse_root, pairwise_sum, sigmoid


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
    factors = _factors(weight, zero_centered)
    for at in blocks(x.shape):
        wide = _wide(x[at] if other is None or summed is None else torch.add(x[at], other[at], out=summed[at]))
        scale = inverse_root(wide, _count(x, kind), eps)
        result = wide * scale
        if weight is not None:
            result *= factors
        if other is not None and summed is None:
            gate = _wide(other[at])
            result *= gate * sigmoid(gate) if kind == "silu" else sigmoid(gate)
        y[at] = result
        if scales is not None:
            scales[at] = scale[..., 0]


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
    width, factors, sums = x.shape[-1], _factors(weight, zero_centered), []
    tensors = [None if y is None else y.reshape(-1, y.shape[-1]) for y in (dy, x, other, scales[..., None], dx, dgate)]
    count, step = x.numel() // width, fitting(width)
    for first in range(0, count, step):
        block: list[Any] = [None if y is None else y[first : first + step] for y in tensors]
        dy, unit = _backward_rows(factors, kind, *block)
        if dweight is not None:  # each block is a whole subtree of the sum over all rows
            terms, missing = dy * unit, step - len(dy) if first else 0
            sums.append(
                pairwise_sum((torch.nn.functional.pad(terms, (0, 0, 0, missing)) if missing else terms).T)[:, 0]
            )
    if dweight is not None:
        dweight.copy_(pairwise_sum(torch.stack(sums).T)[:, 0])


def _backward_rows(
    factors: Tensor | float,
    kind: str,
    dy: Tensor,
    x: Tensor,
    other: Tensor | None,
    scale: Tensor,
    dx: Tensor,
    dgate: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradient before any gate, and the normalised rows."""
    dy, unit = _wide(dy), _wide(x) if kind == "unit" else _wide(x) * scale
    if other is not None and dgate is not None:
        gate, other = _wide(other), None
        opening = sigmoid(gate)
        slope = opening * sigmoid(-gate)
        if kind == "silu":
            opening, slope = gate * opening, opening + gate * slope
        dgate.copy_(dy * unit * factors * slope)
        dy = dy * opening
    dunit = dy * factors
    result = dunit.sub_(unit * (pairwise_sum(dunit * unit) / _count(x, kind))).mul_(scale)
    dx.copy_(result if other is None else result + other)
    return dy, unit
