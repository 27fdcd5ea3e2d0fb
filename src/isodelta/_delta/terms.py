"""What FlashQLA passes from its forward to its backward. Our own backward needs neither.

For each tile and value head they are the running sum of the log gates, and (I + diag(beta) strict_lower(k k^T))^-1.
"""

import importlib
import itertools

import torch
from torch import Tensor

from isodelta._core import library
from isodelta._delta.call import GATE_FLOOR, TILE


def _allocate(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Rows outside every sequence stay zero."""
    new = k.new_empty if cu_seqlens is None else k.new_zeros
    return new(g.shape, dtype=torch.float32), new((*g.shape, TILE))


def _compute(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    sums, inverses = _allocate(k, g, beta, cu_seqlens)
    write = importlib.import_module("isodelta._delta.portable.terms").write if k.is_cuda else _write
    write(k, g, beta, cu_seqlens, sums, inverses)
    return sums, inverses


def _write(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, sums: Tensor, inverses: Tensor) -> None:
    for first, last in itertools.pairwise([0, k.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()):
        for start in range(first, last, TILE):
            rows = slice(start, min(start + TILE, last))
            sums[:, rows] = g[:, rows].double().clamp(min=GATE_FLOOR).cumsum(1)
            keys = k[:, rows].double().transpose(1, 2)
            lower = (keys @ keys.mT).repeat_interleave(g.shape[2] // k.shape[2], 1) * beta[:, rows].mT[..., None]
            identity = torch.eye(keys.shape[2], TILE, dtype=torch.float64)
            inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
            inverses[:, rows] = inverse.transpose(1, 2)


sums_and_inverses = library.define(
    "tile_terms(Tensor k, Tensor g, Tensor beta, Tensor? cu_seqlens) -> (Tensor, Tensor)", _compute, _allocate
)


def gates_of(sums: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The log gates again."""
    place = torch.arange(sums.shape[1], device=sums.device)
    if cu_seqlens is not None:
        place = place - cu_seqlens[torch.searchsorted(cu_seqlens[1:].contiguous(), place, right=True)]
    return torch.where((place % TILE == 0)[:, None], sums, sums.float() - sums.roll(1, 1))
