"""What FlashQLA passes from its forward to its backward. Our own backward needs neither.

For each tile and value head they are the running sum of the log gates, and (I + diag(beta) strict_lower(k k^T))^-1.
"""

import importlib
import itertools
from types import ModuleType

import torch
from torch import Tensor

from isodelta._core import library
from isodelta._delta.call import GATE_FLOOR, TILE


def _allocate(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    return k.new_empty(g.shape, dtype=torch.float32), k.new_empty((*g.shape, TILE))


def _gpu() -> ModuleType:
    """It needs Triton."""
    return importlib.import_module("isodelta._delta.portable.terms")


def _compute(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    sums, inverses = _allocate(k, g, beta, cu_seqlens)
    (_gpu().write if k.is_cuda else _write)(k, g, beta, cu_seqlens, sums, inverses)
    return sums, inverses


def _write(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, sums: Tensor, inverses: Tensor) -> None:
    if cu_seqlens is not None:
        sums.zero_()
        inverses.zero_()
    for first, last in itertools.pairwise([0, k.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()):
        for start in range(first, last, TILE):
            rows = slice(start, min(start + TILE, last))
            sums[:, rows] = g[:, rows].double().clamp(min=GATE_FLOOR).cumsum(1)
            keys = k[:, rows].double().transpose(1, 2)
            lower = (keys @ keys.mT).repeat_interleave(g.shape[2] // k.shape[2], 1) * beta[:, rows].mT[..., None]
            identity = torch.eye(keys.shape[2], TILE, dtype=torch.float64, device=k.device)
            inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
            inverses[:, rows] = inverse.transpose(1, 2)


_operator = library.define(
    "tile_terms(Tensor k, Tensor g, Tensor beta, Tensor? cu_seqlens) -> (Tensor, Tensor)", _compute, _allocate
)


def sums_and_inverses(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Without autograd. Rows outside every sequence are zero."""
    with torch.no_grad():
        return (_operator if library.needs_dispatch(k, g, beta, cu_seqlens) else _compute)(k, g, beta, cu_seqlens)


def gates_of(sums: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The log gates again. Rows outside every sequence hold anything."""
    if sums.is_cuda and not library.needs_dispatch(sums, cu_seqlens):
        return _gpu().gates_of(sums, cu_seqlens)
    place = torch.arange(sums.shape[1], device=sums.device)
    if cu_seqlens is not None:
        place = place - cu_seqlens[torch.searchsorted(cu_seqlens[1:].contiguous(), place, right=True)]
    return torch.where((place % TILE == 0)[:, None], sums, sums.float() - sums.roll(1, 1))
