"""Launching the norms' kernels."""

import torch
import triton
from torch import Tensor

from isodelta._core import rows
from isodelta._core.shares import add
from isodelta._norm import kernels, tiling
from isodelta._norm.staged.backward import MISSING, staged_backward
from isodelta._norm.staged.forward import staged_forward
from isodelta._norm.tiling import Plan, Staged


def dense(*tensors: Tensor | None) -> bool:
    return all(x is None or x.is_contiguous() for x in tensors)


def _chunk_sums(x: Tensor, count: int, plan: Plan) -> Tensor:
    return x.new_empty((count, plan.blocks * plan.block // plan.chunk), dtype=torch.float32)


def _totals(sums: Tensor) -> Tensor:
    count, chunks = sums.shape
    totals = sums.new_empty(count)
    kernels.add_chunks((count, 1, 1), sums, totals, chunks, num_warps=1)
    return totals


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
    shape = x.shape
    width = shape[-1]
    count = x.numel() // width
    group, unit, inputs = rows.locate(shape, x, other)
    dtypes = tuple((x if tensor is None else tensor).dtype for tensor in (x, other, weight, y))
    plan = tiling.forward(kind, family, zero_centered, width, unit, dense(*inputs[::3]), dtypes, x.device)
    grid = (-(-count // plan.rows) * plan.blocks, 1, 1)
    weight = None if weight is None else weight.contiguous()
    divisor = 1.0 if kind == "l2" else float(width)
    numbers, totals = (count, group, divisor, eps, plan), None
    if plan.blocks > 1:
        sums = _chunk_sums(x, count, plan)
        first = inputs if kind == "add" else (*inputs[:3], None, 0, 0)
        if isinstance(plan, Staged):
            staged_forward(grid, *first, *[None] * 5, sums, *numbers, **plan.options)
        else:
            kernels.sum_squares(grid, *first, summed, sums, count, group, plan, num_warps=plan.warps)
            if kind == "add":
                (group, _, inputs), summed = rows.locate(shape, summed, None), None
                inputs[1], numbers = width // unit, (count, group, *numbers[2:])
        totals = _totals(sums)
    if isinstance(plan, Staged):
        staged_forward(grid, *inputs, weight, y, summed, scales, totals, None, *numbers, **plan.options)
    else:
        kernels.forward(grid, *inputs, weight, y, summed, scales, totals, *numbers, **plan.options)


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
    width, count = x.shape[-1], scales.numel()
    group, unit, inputs = rows.locate(x.shape, dy, x, other)
    widest = max(x.dtype, dy.dtype, (x if other is None else other).dtype, key=lambda dtype: dtype.itemsize)
    plan = tiling.backward(kind, zero_centered, width, unit, dense(*inputs[::3]), widest, x.device)
    inputs += (None if weight is None else weight.contiguous(), scales)
    tiles = triton.cdiv(count, plan.rows)
    lanes = min(tiles, plan.lanes) if dweight is not None or plan.ahead or isinstance(plan, Staged) else tiles
    shares = dweight if dweight is None or plan.lanes == 1 else new_shares(x, lanes, plan)
    sums = None
    if plan.blocks > 1 and isinstance(plan, Staged):
        sums = x.new_full((count, plan.blocks), MISSING.value, dtype=torch.int32).view(torch.float32)
    elif plan.blocks > 1:
        chunks = _chunk_sums(x, count, plan)
        kernels.sum_products((tiles * plan.blocks, 1, 1), *inputs, chunks, count, group, plan, num_warps=plan.warps)
        sums = _totals(chunks)
    divisor = 1.0 if kind in ("l2", "unit") else float(width)
    (staged_backward if isinstance(plan, Staged) else kernels.backward)(
        (lanes * plan.blocks, 1, 1), *inputs, dx, dgate, shares, sums, count, group, divisor, plan, **plan.options
    )
    if shares is not None and dweight is not None and shares is not dweight:
        add_shares(shares, dweight)


def new_shares(x: Tensor, lanes: int, plan: Plan) -> Tensor:
    """For each lane's share of the weight's gradient."""
    return x.new_empty((lanes, plan.pitch), dtype=torch.float32)


def add_shares(shares: Tensor, dweight: Tensor) -> None:
    width = len(dweight)
    add(shares, dweight, 8 if width <= 1024 else 32 if width <= 16384 else 512)  # wide rows leave few shares
