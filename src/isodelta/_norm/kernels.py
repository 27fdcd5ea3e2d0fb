"""The norms' Triton kernels. `PLAN` is a `gpu.Plan`, and inputs come as `rows.locate` gives them.

A row that fits a program's registers is read once, by `forward` or `backward`. A wider one is first read by
`sum_squares` or `sum_products`, and `add_chunks` then finishes its sum, in the same order.
"""

import triton
import triton.language as tl

from isodelta._core import tiles
from isodelta._core.launch import Launcher

_jit = triton.jit(
    do_not_specialize=("x_step", "x_gap", "other_step", "other_gap", "dy_step", "dy_gap", "count", "group")
)


@triton.jit
def _place(tile: tl.tensor, block: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """A tile's rows [rows, 1], its columns [1, block], and which of its elements exist."""
    row = tile.to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    column = _columns(block, PLAN)
    return row, column, (row < count) & (column < PLAN.width)


@triton.jit
def _columns(block: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, PLAN.block)[None, :]
    if PLAN.blocks > 1:
        column += block.to(tl.int64) * PLAN.block
    return column


@triton.jit
def _load(
    x: tl.tensor, step: tl.int64, gap: tl.int64, group: tl.int64, place: tl.tuple, PLAN: tl.constexpr
) -> tl.tensor:
    row, column, inside = place
    return tl.load(x + tiles.row_start(row, group, step, gap, PLAN.unit) + column, inside, other=0.0).to(tl.float32)


@triton.jit
def _store(y: tl.tensor, values: tl.tensor, place: tl.tuple, PLAN: tl.constexpr) -> None:
    row, column, inside = place
    tl.store(y + row * PLAN.width + column, values, inside)


@triton.jit
def _factors(weight: tl.tensor | None, column: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if weight is None:
        factors = tl.full((1, 1), 1.0, tl.float32)
    else:
        column = tl.broadcast_to(column, (PLAN.rows, PLAN.block))  # loaded in the tile's layout, it needs no exchange
        factors = tl.load(weight + column, column < PLAN.width, other=0.0).to(tl.float32)
        if PLAN.zero_centered:
            factors += 1.0
    return factors


@triton.jit
def _activate(gate: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The activation and its slope."""
    opening = tiles.sigmoid(gate)
    slope = opening * (1.0 - opening)
    if PLAN.kind == "silu":
        opening, slope = gate * opening, tl.fma(gate, slope, opening)
    return opening, slope


# The sums


@triton.jit
def _add_square(total: tl.tensor, x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Only fp32 inputs can tell these apart: the square of a 16-bit value is exact."""
    if PLAN.family == "serving_no_residual":
        total = tl.fma(x, x, total)
    else:
        total += x * x
    return total


@triton.jit
def serving_sums(x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[M, chunk] -> [M, 1]: sums of squares in the order that SGLang's kernels get from Triton on NVIDIA GPUs.

    They deal 1024 columns to four warps, `run` neighbours to each thread in turn. A thread adds up its own, a warp
    folds its 32 threads' sums, and those of the warps are folded last. A narrower chunk leaves out additions of zero.
    """
    M: tl.constexpr = x.shape[0]
    THREADS: tl.constexpr = min(PLAN.chunk // PLAN.run, 128)
    LANES: tl.constexpr = min(THREADS, 32)
    HELD: tl.constexpr = PLAN.chunk // THREADS
    dealt = tl.permute(tl.reshape(x, (M, HELD // PLAN.run, THREADS, PLAN.run)), (0, 2, 1, 3))
    if HELD == 1:
        sums = x * x
    elif PLAN.chained:
        held = tiles.columns(tl.reshape(dealt, (M * THREADS, HELD)))
        sums = _add_square(held[1] * held[1], held[0], PLAN)
        for i in tl.static_range(2, HELD):
            sums = _add_square(sums, held[i], PLAN)
    else:
        even, odd = tl.split(tl.reshape(dealt, (M * THREADS, HELD // 2, 2)))
        sums = tiles.pairwise_sum(_add_square(odd * odd, even, PLAN), 4)
    warps = tiles.folded_sum(tl.reshape(sums, (M * THREADS // LANES, LANES)), 1)
    return tiles.folded_sum(tl.reshape(warps, (M, THREADS // LANES)), 1)


@triton.jit
def _chunk_sums(a: tl.tensor, b: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[rows, block] -> [rows, chunks]: sums of a * b. The serving families only ever square."""
    CHUNKS: tl.constexpr = PLAN.block // PLAN.chunk
    if PLAN.family == "pairwise":
        sums = tiles.pairwise_sum(tl.reshape(a * b, (PLAN.rows * CHUNKS, PLAN.chunk)), PLAN.vector)
    else:
        sums = serving_sums(tl.reshape(a, (PLAN.rows * CHUNKS, PLAN.chunk)), PLAN)
    return tl.reshape(sums, (PLAN.rows, CHUNKS))


@triton.jit
def _store_chunk_sums(sums: tl.tensor, a: tl.tensor, b: tl.tensor, PLAN: tl.constexpr) -> None:
    CHUNKS: tl.constexpr = PLAN.block // PLAN.chunk
    tl.static_assert(PLAN.rows == 1)
    tl.store(sums + tl.program_id(0).to(tl.int64) * CHUNKS + tl.arange(0, CHUNKS)[None, :], _chunk_sums(a, b, PLAN))


@triton.jit
def _row_sums(
    a: tl.tensor, b: tl.tensor, totals: tl.tensor | None, row: tl.tensor, count: tl.int64, PLAN: tl.constexpr
) -> tl.tensor:
    if totals is None:
        total = tiles.chained_sum(_chunk_sums(a, b, PLAN))
    else:
        total = tl.load(totals + row, row < count, other=0.0)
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
def _add(x: tl.tensor, residual: tl.tensor, summed: tl.tensor, place: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """The sum is normalised as it is stored: rounded."""
    rounded = (x + residual).to(summed.dtype.element_ty)
    _store(summed, rounded, place, PLAN)
    return rounded.to(tl.float32)


@triton.jit
def _scale(total: tl.tensor, divisor: float, eps: float, PLAN: tl.constexpr) -> tl.tensor:
    """Each family as its original compiles: whether the width is a constant, and what is fused, shows in the bits."""
    if PLAN.family == "serving_no_residual":
        scale = 1.0 / tl.sqrt(tl.fma(total, tl.full((), 1.0 / PLAN.width, tl.float32), eps))
    elif PLAN.family == "serving_residual_tree":
        scale = tl.rsqrt(total / divisor + eps)
    else:
        scale = tiles.inverse_root(total, divisor, eps)
    return scale


@Launcher
@_jit
def sum_squares(
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    summed: tl.tensor | None, sums: tl.tensor,
    count: tl.int64, group: tl.int64, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    place = _place(tl.program_id(0) // PLAN.blocks, tl.program_id(0) % PLAN.blocks, count, PLAN)
    values = _load(x, x_step, x_gap, group, place, PLAN)
    if summed is not None:
        values = _add(values, _load(other, other_step, other_gap, group, place, PLAN), summed, place, PLAN)
    _store_chunk_sums(sums, values, values, PLAN)


@Launcher
@_jit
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
    block = program % PLAN.blocks
    place = _place(program // PLAN.blocks, block, count, PLAN)
    row, column, _ = place

    values = _load(x, x_step, x_gap, group, place, PLAN)
    if other is not None:
        others = _load(other, other_step, other_gap, group, place, PLAN)
    if PLAN.early:
        factors = _factors(weight, column, PLAN)
    if summed is not None:
        values = _add(values, others, summed, place, PLAN)

    scale = _scale(_row_sums(values, values, totals, row, count, PLAN), divisor, eps, PLAN)
    if not PLAN.early:
        factors = _factors(weight, column, PLAN)
    result = values * scale * factors
    if PLAN.kind == "silu" or PLAN.kind == "sigmoid":
        result *= _activate(others, PLAN)[0]
    _store(y, result, place, PLAN)
    if scales is not None:
        tl.store(scales + row, scale, (row < count) & (block == 0))


# Backward. With u = x * scale and du its gradient, dx = scale * (du - u * sum(du * u) / divisor).


@triton.jit
def _recall(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64,
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    scales: tl.tensor, count: tl.int64, group: tl.int64, place: tl.tuple, PLAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The scale, u, and the gradient of u * weight. Last, dy times the gate's slope, or else the sum's gradient."""
    scale = tl.load(scales + place[0], place[0] < count, other=0.0)
    gradient = _load(dy, dy_step, dy_gap, group, place, PLAN)
    unit = _load(x, x_step, x_gap, group, place, PLAN)
    extra = gradient
    if other is not None:
        extra = _load(other, other_step, other_gap, group, place, PLAN)
    if PLAN.kind != "unit":
        unit *= scale
    if PLAN.kind == "silu" or PLAN.kind == "sigmoid":
        opening, slope = _activate(extra, PLAN)
        gradient, extra = gradient * opening, gradient * slope
    return scale, unit, gradient, extra


@Launcher
@_jit
def sum_products(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64,
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    weight: tl.tensor | None, scales: tl.tensor, sums: tl.tensor,
    count: tl.int64, group: tl.int64, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    place = _place(tl.program_id(0) // PLAN.blocks, tl.program_id(0) % PLAN.blocks, count, PLAN)
    _, unit, gradient, _ = _recall(
        dy, dy_step, dy_gap, x, x_step, x_gap, other, other_step, other_gap, scales, count, group, place, PLAN
    )
    _store_chunk_sums(sums, gradient * _factors(weight, place[1], PLAN), unit, PLAN)


@Launcher
@_jit
def backward(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64,
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    weight: tl.tensor | None, scales: tl.tensor,
    dx: tl.tensor, dgate: tl.tensor | None, shares: tl.tensor | None, totals: tl.tensor | None,
    count: tl.int64, group: tl.int64, divisor: float, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Programs form lanes that take the tiles in turn. Each lane leaves its share of the weight's gradient."""
    lane, block = tl.program_id(0) // PLAN.blocks, tl.program_id(0) % PLAN.blocks
    column = _columns(block, PLAN)
    factors = _factors(weight, column, PLAN)
    share = tl.full((PLAN.rows, PLAN.block), 0.0, tl.float32)
    lanes = tl.num_programs(0) // PLAN.blocks
    for tile in tl.range(
        lane, (count + PLAN.rows - 1) // PLAN.rows, lanes, num_stages=1 if shares is None else PLAN.stages
    ):
        place = _place(tl.cast(tile, tl.int64), block, count, PLAN)
        scale, unit, gradient, extra = _recall(
            dy, dy_step, dy_gap, x, x_step, x_gap, other, other_step, other_gap, scales, count, group, place, PLAN
        )
        share = tl.fma(gradient, unit, share)
        dunit = gradient * factors
        mean = _row_sums(dunit, unit, totals, place[0], count, PLAN) / divisor
        result = tl.fma(unit, -mean, dunit) * scale
        if dgate is not None:
            _store(dgate, extra * unit * factors, place, PLAN)
        elif other is not None:
            result += extra
        _store(dx, result, place, PLAN)
    if shares is not None:
        share = tiles.folded_sum(tl.reshape(share, (1, PLAN.rows * PLAN.block)), PLAN.block)
        tl.store(shares + lane.to(tl.int64) * PLAN.width + column, share, column < PLAN.width)


@Launcher
@triton.jit(do_not_specialize=("lanes",))
def add_shares(
    shares: tl.tensor, dweight: tl.tensor, lanes: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Both tensors are fresh, so the width alone decides the layout, and with it the order inside `tl.sum`."""
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, lanes, ROWS):
        lane = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(shares + lane.to(tl.int64) * WIDTH + column, (lane < lanes) & (column < WIDTH), other=0.0)
    tl.store(dweight + column, tl.sum(total, 0), column < WIDTH)
