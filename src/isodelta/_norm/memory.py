"""Moving a tile of rows. A source is a tensor with its step and gap and the call's group, as from `rows.locate`.

A place is a tile's first row, its first column, which of its rows exist [rows, 1], and which of its elements do.
"""

import triton
import triton.language as tl

from isodelta._core import tiles
from isodelta._norm import stages


@triton.jit
def place(tile: tl.tensor, block: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The tile must hold a row."""
    top, left = tl.cast(tile, tl.int64) * PLAN.rows, tl.cast(block, tl.int64) * PLAN.block
    held = 1 if PLAN.rows == 1 else tl.minimum(count - top, PLAN.rows).to(tl.int32)
    exists = tl.arange(0, PLAN.rows)[:, None] < held
    return top, left, exists, exists & (columns(PLAN) < _span(left, PLAN))


@triton.jit
def columns(PLAN: tl.constexpr) -> tl.tensor:
    return tl.arange(0, PLAN.block)[None, :]


@triton.jit
def _span(left: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The tile's columns, written so that the compiler sees what divides them."""
    if PLAN.blocks == 1:
        span = tl.full((), PLAN.width, tl.int32)
    else:
        span = tl.minimum((PLAN.width - left) // PLAN.unit, PLAN.block // PLAN.unit).to(tl.int32) * PLAN.unit
    return span


@triton.jit
def each_row(x: tl.tensor, where: tl.tuple, STRIDE: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    return x + where[0] * STRIDE + tl.arange(0, PLAN.rows)[:, None] * STRIDE


@triton.jit
def _starts(source: tl.tuple, where: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    x, step, gap, group = source
    if PLAN.dense:
        starts = each_row(x + where[1], where, PLAN.width, PLAN)
    else:
        row = where[0] + tl.arange(0, PLAN.rows)[:, None]
        starts = x + where[1] + tiles.row_start(row, group, step, gap, PLAN.unit)
    return starts


@triton.jit
def load(source: tl.tuple, where: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """The tile in fp32, with zeros outside."""
    return tl.load(_starts(source, where, PLAN) + columns(PLAN), where[3], other=0.0).to(tl.float32)


@triton.jit
def store(y: tl.tensor, values: tl.tensor, where: tl.tuple, PLAN: tl.constexpr) -> None:
    tl.store(each_row(y + where[1], where, PLAN.width, PLAN) + columns(PLAN), values, where[3])


@triton.jit
def prefetch(source: tl.tuple, tile: tl.tensor, block: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> None:
    """Start a later tile on its way, where the registers cannot hold enough loads in flight."""
    x, step, gap, group = source
    if PLAN.ahead > 0:
        top, left = tl.cast(tile, tl.int64) * PLAN.rows, tl.cast(block, tl.int64) * PLAN.block
        start = top * PLAN.width if PLAN.dense else tiles.row_start(top, group, step, gap, PLAN.unit)
        rows = tl.where(top < count, tl.minimum(count - top, PLAN.rows), 0).to(tl.int32)
        tiles.prefetch_stretch(x + start + left, rows * _span(left, PLAN))


@triton.jit
def factors(weight: tl.tensor | None, block: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if weight is None:
        values = tl.full((1, 1), 1.0, tl.float32)
    else:
        left = tl.cast(block, tl.int64) * PLAN.block
        column = columns(PLAN)
        if PLAN.spread:  # loaded in the tile's layout, it needs no exchange
            column = tl.broadcast_to(column, (PLAN.rows, PLAN.block))
        values = stages.factor(tl.load(weight + left + column, column < _span(left, PLAN), other=0.0), PLAN)
    return values
