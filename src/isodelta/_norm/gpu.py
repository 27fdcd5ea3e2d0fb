"""Tiling and launching the norms' kernels. Tiles change no row's bits; the weight's gradient depends on them."""

import functools
import math
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from isodelta._core import rows
from isodelta._core.rows import PAIRWISE_CHUNK
from isodelta._norm import kernels

SERVING_CHUNK = 1024  # columns; part of those families' definition

# SGLang leaves the order of its sums to the compiler, which added up a thread's values in a chain before this release.
_SERVING_CHAINS = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


@dataclass(frozen=True, eq=False)  # made once each, and hashed by identity at every launch
class Plan:
    """What a kernel is compiled for. A program takes tiles of `rows` by `block`, and a row spans `blocks` of them."""

    kind: str
    family: str
    zero_centered: bool
    width: int
    unit: int  # see `rows.locate`
    vector: int  # elements in 16 bytes
    rows: int
    block: int
    blocks: int
    warps: int
    stages: int  # tiles in flight in the backward's loop
    chunk: int  # a row's sum is the chain of its chunks' sums
    run: int  # see `kernels.serving_sums`
    chained: bool

    @property
    def early(self) -> bool:
        """Whether to load the weight before the sum. That hides its latency, but narrow loads take many registers."""
        return self.blocks > 1 or self.unit >= 4


def _tiling(width: int, unit: int, row_bytes: int, shared_bytes: int) -> tuple[int, int, int, int]:
    """Rows, columns, warps and stages. Only the backward has `shared_bytes`, to stage `row_bytes` for each column."""
    block = rows.power_of_two(width)
    if block > (16384 if shared_bytes else 32768):  # too wide for the registers, so it is read twice
        block = PAIRWISE_CHUNK
        if not shared_bytes:
            return 1, block, 8, 1
    tile = max(block, 2048)
    if shared_bytes:
        warps = min(tile // 512, 16)
        spare = shared_bytes * warps // 16 - 4 * min(tile, 8192)  # the sums exchange values through shared memory too
        return tile // block, block, warps, min(3, 1 + max(spare, 0) // (tile * row_bytes))
    if unit < 4:  # narrow loads need more of them in flight in each thread
        tile = tile if block >= 1024 else 1024
        return tile // block, block, min(max(tile // 2048, 1), 8), 1
    return tile // block, block, min(max(tile // 1024, 4), 16), 1


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda" or torch.version.hip is not None:
        return 2**16
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def _serving_run(family: str, width: int, dtype: torch.dtype, weight_dtype: torch.dtype) -> int:
    """How many neighbouring columns go to one thread of SGLang's kernel: as many as its widest load fetches."""
    if family == "serving_residual_tree":  # it reads fp32 squares, and knows only whether 16 divides their stride
        return 4 if width % 16 == 0 else 1
    return max(math.gcd(width, 16 // dtype.itemsize), 16 // weight_dtype.itemsize)


@functools.cache
def _plan(
    kind: str, family: str, zero_centered: bool, width: int, unit: int, dtype: torch.dtype, weight_dtype: torch.dtype,
    shared_bytes: int,
) -> Plan:  # fmt: skip
    streams = 2 + (kind in ("add", "silu", "sigmoid"))
    tile_rows, block, warps, stages = _tiling(width, unit, streams * dtype.itemsize, shared_bytes)
    chunk = min(block, PAIRWISE_CHUNK if family == "pairwise" else SERVING_CHUNK)
    served = (torch.float32, torch.float32) if zero_centered else (dtype, weight_dtype)  # engines upcast for that form
    run = min(_serving_run(family, width, *served), chunk)
    tiling = tile_rows, block, triton.cdiv(width, block), warps, stages
    return Plan(kind, family, zero_centered, width, unit, 16 // dtype.itemsize, *tiling, chunk, run, _SERVING_CHAINS)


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
    plan = _plan(kind, family, zero_centered, width, unit, x.dtype, (x if weight is None else weight).dtype, 0)
    grid = (-(-count // plan.rows) * plan.blocks, 1, 1)
    weight = None if weight is None else weight.contiguous()
    divisor = 1.0 if kind == "l2" else float(width)
    totals = None
    if plan.blocks > 1:
        sums = _chunk_sums(x, count, plan)
        first = inputs if kind == "add" else (*inputs[:3], None, 0, 0)
        kernels.sum_squares(grid, *first, summed, sums, count, group, plan, num_warps=plan.warps)
        totals = _totals(sums)
        if kind == "add":
            (group, _, inputs), summed = rows.locate(shape, summed, None), None
            inputs[1] = width // unit
    kernels.forward(
        grid, *inputs, weight, y, summed, scales, totals, count, group, divisor, eps, plan, num_warps=plan.warps
    )


def _programs(plan: Plan) -> int:
    """About how many a large GPU holds at once. Each leaves a share of the weight's gradient to be added up."""
    return 132 * max(1, 16 // plan.warps)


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
    plan = _plan(kind, "pairwise", zero_centered, width, unit, widest, widest, _shared_bytes(x.device))
    inputs += (None if weight is None else weight.contiguous(), scales)
    tiles = triton.cdiv(count, plan.rows)
    totals = shares = None
    if plan.blocks > 1:
        sums = _chunk_sums(x, count, plan)
        kernels.sum_products((tiles * plan.blocks, 1, 1), *inputs, sums, count, group, plan, num_warps=plan.warps)
        totals = _totals(sums)
    lanes = tiles
    if dweight is not None:
        lanes = min(tiles, max(1, _programs(plan) // plan.blocks))
        shares = x.new_empty((lanes, width), dtype=torch.float32)
    divisor = 1.0 if kind in ("l2", "unit") else float(width)
    kernels.backward(
        (lanes * plan.blocks, 1, 1),
        *inputs,
        dx,
        dgate,
        shares,
        totals,
        count,
        group,
        divisor,
        plan,
        num_warps=plan.warps,
    )
    if dweight is not None:
        columns = 32 if plan.blocks == 1 else 512  # wide rows leave few shares
        kernels.add_shares((triton.cdiv(width, columns), 1, 1), shares, dweight, lanes, width, 4096 // columns, columns)
