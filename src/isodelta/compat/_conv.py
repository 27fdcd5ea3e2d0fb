"""What the engines' convolutions share. Their x is [D, T] or [B, D, T], usually as a view with channels contiguous."""

import torch
from torch import Tensor

from isodelta._conv.call import Pool
from isodelta._conv.pool import convolve
from isodelta._core import checks


def _named(activation: bool | str | None) -> str | None:
    return ("silu" if activation else None) if isinstance(activation, bool) else activation


def packed(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: bool | str | None, offsets: Tensor, pool: Pool
) -> Tensor:
    """y for x [D, T]. Unless `has_state` says otherwise, the engines start each sequence from zeros."""
    checks.tensor("x", x, checks.FLOATS)
    checks.rank("x", x, "D, T")
    checks.tensor("query_start_loc", offsets, checks.INDICES, x.device)
    if pool.has_state is None:
        pool.has_state = x.new_zeros(checks.packing(offsets, 1, x.device), dtype=torch.bool)
    return convolve(x.T[None], weight, bias, _named(activation), offsets, pool)[0].T


def step(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: bool | str | None, offsets: Tensor | None, pool: Pool,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """y for x [B, D] or [B, D, T], or with offsets [T, D]. `out` is like x."""
    checks.tensor("x", x, checks.FLOATS)
    if offsets is not None or x.ndim != 2:
        checks.rank("x", x, "B, D, T" if offsets is None else "T, D")
    axis = 1 if offsets is None else 0

    def arranged(rows: Tensor) -> Tensor:
        return rows.mT if rows.ndim == 3 else rows.unsqueeze(axis)

    y = convolve(arranged(x), weight, bias, _named(activation), offsets, pool, None if out is None else arranged(out))
    return y.mT if x.ndim == 3 else y.squeeze(axis)


def null_slot(**markers: int | None) -> int:
    """The slot that means "no request", besides the negative ones."""
    for name, slot in markers.items():
        if slot is not None and (isinstance(slot, bool) or not isinstance(slot, int)):
            raise TypeError(f"{name} is a {checks.kind(slot)}; it must be an int or None")
    slots = {slot for slot in markers.values() if slot is not None and slot >= 0}
    if len(slots) > 1:
        raise ValueError(f"{' and '.join(markers)} are {sorted(slots)}; at most one slot from 0 up can be padding")
    return slots.pop() if slots else -1
