"""A program's part of a row. Tensors hold one value for each thread, and a source is as in `memory`."""

import triton
import triton.language as tl

from isodelta._core import staging, tiles


@triton.jit
def threads(PLAN: tl.constexpr) -> tl.tensor:
    return tl.arange(0, 32 * PLAN.warps)


@triton.jit
def columns(block: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The first column, and how many there are."""
    left = tl.cast(block, tl.int64) * PLAN.block
    return left, tl.cast(tl.minimum(PLAN.width - left, PLAN.block) if PLAN.blocks > 1 else PLAN.width, tl.int32)


@triton.jit
def start(source: tl.tuple, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    x, step, gap, group = source
    return x + (row * PLAN.width if PLAN.dense else tiles.row_start(row, group, step, gap, PLAN.unit))


@triton.jit
def fetch(
    buffers: tl.tensor, barrier: tl.tensor, sources: tl.tuple, row: tl.tensor, left: tl.tensor, span: tl.tensor,
    count: tl.tensor, warp: tl.tensor, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Each source goes to its own buffer, by its own warp."""
    for i in tl.static_range(len(sources)):
        if warp == i % PLAN.warps:
            first = start(sources[i], row, PLAN) + left
            bounds = sources[i][0], start(sources[i], count - 1, PLAN) + PLAN.width
            staging.fetch(buffers + i * PLAN.room, barrier, first, span, bounds, threads(PLAN) % 32)


@triton.jit
def send(
    buffers: tl.tensor, outputs: tl.tuple, offset: tl.tensor, span: tl.tensor, warp: tl.tensor, PLAN: tl.constexpr
) -> None:
    """After a barrier. The last warps do this, as the first ones fetch."""
    for i in tl.static_range(len(outputs)):
        if warp == PLAN.warps - 1 - i % PLAN.warps:
            staging.release()
            staging.send(buffers + i * PLAN.room, outputs[i] + offset, span, threads(PLAN) % 32)


@triton.jit
def places(buffers: tl.tensor, sources: tl.tuple, row: tl.tensor, left: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        found += (staging.skewed(buffers + i * PLAN.room, start(sources[i], row, PLAN) + left),)
    return found


@triton.jit
def read(places: tl.tuple, sources: tl.tuple, column: tl.tensor, MORE: tl.constexpr) -> tl.tuple:
    """Each source's value, in fp32."""
    values: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        values += (staging.read(places[i], column, sources[i][0].dtype.element_ty, MORE).to(tl.float32),)
    return values


@triton.jit
def load_weight(weight: tl.tensor | None, left: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.full(column.shape, 1.0, tl.float32) if weight is None else tl.load(weight + left + column, inside, 0.0)
