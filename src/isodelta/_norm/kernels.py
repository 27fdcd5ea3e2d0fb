"""The norms' Triton kernels. `PLAN` is a `tiling.Plan`, and inputs come as `rows.locate` gives them.

A row that fits a program's registers is read once, by `forward` or `backward`. A wider one is first read by
`sum_squares` or `sum_products`, and `add_chunks` then finishes its sum, in the same order. Where the GPU allows, odd
and wide rows go to `staged` instead.
"""

import triton
import triton.language as tl

from isodelta._core.launch import Launcher
from isodelta._norm import memory, stages

jit = triton.jit(
    do_not_specialize=("x_step", "x_gap", "other_step", "other_gap", "dy_step", "dy_gap", "count", "group")
)


@triton.jit
def _store_chunk_sums(sums: tl.tensor, a: tl.tensor, b: tl.tensor, where: tl.tuple, PLAN: tl.constexpr) -> None:
    CHUNKS: tl.constexpr = PLAN.block // PLAN.chunk
    tl.static_assert(PLAN.rows == 1)
    top, left, exists, _ = where
    sums += top * (PLAN.blocks * CHUNKS) + left // PLAN.chunk
    tl.store(sums + tl.arange(0, CHUNKS)[None, :], stages.chunk_sums(a, b, PLAN), exists)


@triton.jit
def _row_sums(a: tl.tensor, b: tl.tensor, totals: tl.tensor | None, where: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    if totals is None:
        total = stages.row_sums(a, b, PLAN)
    else:
        total = tl.load(memory.each_row(totals, where, 1, PLAN), where[2], other=0.0)
    return total


@Launcher
@triton.jit
def add_chunks(sums: tl.tensor, totals: tl.tensor, CHUNKS: tl.constexpr) -> None:
    BATCH: tl.constexpr = 64
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((), tl.float32)
    for first in range(0, CHUNKS, BATCH):
        for i in tl.static_range(min(CHUNKS, BATCH)):  # unrolled, so that the loads overlap
            total += tl.load(sums + row * CHUNKS + first + i, first + i < CHUNKS, other=0.0)
    tl.store(totals + row, total)


# Forward


@triton.jit
def _add(x: tl.tensor, residual: tl.tensor, summed: tl.tensor, where: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """The sum is normalised as it is stored: rounded."""
    rounded = (x + residual).to(summed.dtype.element_ty)
    memory.store(summed, rounded, where, PLAN)
    return rounded.to(tl.float32)


@Launcher
@jit
def sum_squares(
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    summed: tl.tensor | None, sums: tl.tensor,
    count: tl.int64, group: tl.int64, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    where = memory.place(tl.program_id(0) // PLAN.blocks, tl.program_id(0) % PLAN.blocks, count, PLAN)
    values = memory.load((x, x_step, x_gap, group), where, PLAN)
    if summed is not None:
        values = _add(values, memory.load((other, other_step, other_gap, group), where, PLAN), summed, where, PLAN)
    _store_chunk_sums(sums, values, values, where, PLAN)


@Launcher
@jit
def forward(
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    weight: tl.tensor | None,
    y: tl.tensor, summed: tl.tensor | None, scales: tl.tensor | None, totals: tl.tensor | None,
    count: tl.int64, group: tl.int64, divisor: float, eps: float, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if totals is not None:  # start with what the first pass left in the cache
        program = tl.num_programs(0) - 1 - program
    tile, block = program // PLAN.blocks, program % PLAN.blocks
    where = memory.place(tile, block, count, PLAN)

    memory.prefetch((x, x_step, x_gap, group), tile + PLAN.ahead, block, count, PLAN)
    values = memory.load((x, x_step, x_gap, group), where, PLAN)
    if other is not None:
        memory.prefetch((other, other_step, other_gap, group), tile + PLAN.ahead, block, count, PLAN)
        others = memory.load((other, other_step, other_gap, group), where, PLAN)
    if PLAN.early:
        factors = memory.factors(weight, block, PLAN)
    if summed is not None:
        values = _add(values, others, summed, where, PLAN)

    scale = stages.scale(_row_sums(values, values, totals, where, PLAN), divisor, eps, PLAN)
    if not PLAN.early:
        factors = memory.factors(weight, block, PLAN)
    memory.store(y, stages.output(values, scale, factors, values if other is None else others, PLAN), where, PLAN)
    if scales is not None:
        tl.store(memory.each_row(scales, where, 1, PLAN), scale, where[2] & (block == 0))


# Backward. With u = x * scale and du its gradient, dx = scale * (du - u * sum(du * u) / divisor).


@triton.jit
def _recall(sources: tl.tuple, scales: tl.tensor, where: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    """The scale, and what `stages.recall` gives."""
    scale = tl.load(memory.each_row(scales, where, 1, PLAN), where[2], other=0.0)
    values: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        values += (memory.load(sources[i], where, PLAN),)
    return (scale,) + stages.recall(values, scale, PLAN)


@Launcher
@jit
def sum_products(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64,
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    weight: tl.tensor | None, scales: tl.tensor, sums: tl.tensor,
    count: tl.int64, group: tl.int64, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    sources: tl.tuple = (dy, dy_step, dy_gap, group), (x, x_step, x_gap, group)
    if other is not None:
        sources += ((other, other_step, other_gap, group),)
    block = tl.program_id(0) % PLAN.blocks
    where = memory.place(tl.program_id(0) // PLAN.blocks, block, count, PLAN)
    _, unit, gradient, _ = _recall(sources, scales, where, PLAN)
    _store_chunk_sums(sums, gradient * memory.factors(weight, block, PLAN), unit, where, PLAN)


@Launcher
@jit
def backward(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64,
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    weight: tl.tensor | None, scales: tl.tensor,
    dx: tl.tensor, dgate: tl.tensor | None, shares: tl.tensor | None, totals: tl.tensor | None,
    count: tl.int64, group: tl.int64, divisor: float, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Programs form lanes that take the tiles in turn. Each lane leaves its share of the weight's gradient."""
    sources: tl.tuple = (dy, dy_step, dy_gap, group), (x, x_step, x_gap, group)
    if other is not None:
        sources += ((other, other_step, other_gap, group),)
    lane, block = tl.program_id(0) // PLAN.blocks, tl.program_id(0) % PLAN.blocks
    lanes = tl.num_programs(0) // PLAN.blocks
    if PLAN.early:
        factors = memory.factors(weight, block, PLAN)
    share = tl.full((PLAN.rows, PLAN.block), 0.0, tl.float32)
    ONCE: tl.constexpr = shares is None and PLAN.ahead == 0  # there is a lane for each tile, and a loop costs 5%
    first, stop, step = (0, 1, 1) if ONCE else (lane, (count - 1) // PLAN.rows + 1, lanes)
    for turn in tl.range(first, stop, step, num_stages=1 if shares is None else PLAN.stages):
        tile = lane if ONCE else turn
        where = memory.place(tile, block, count, PLAN)
        scale, unit, gradient, extra = _recall(sources, scales, where, PLAN)
        for i in tl.static_range(len(sources)):
            memory.prefetch(sources[i], tile + PLAN.ahead * lanes, block, count, PLAN)
        if not PLAN.early:
            factors = memory.factors(weight, block, PLAN)

        share = tl.fma(gradient, unit, share)
        dunit = gradient * factors
        result = stages.input_gradient(unit, dunit, _row_sums(dunit, unit, totals, where, PLAN), scale, divisor)
        if dgate is not None:
            memory.store(dgate, extra * unit * factors, where, PLAN)
        elif other is not None:
            result += extra
        memory.store(dx, result, where, PLAN)
    if shares is not None:
        stages.store_share(shares, share, lane, block, PLAN)
