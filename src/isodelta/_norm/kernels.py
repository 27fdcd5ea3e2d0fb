"""The norms' Triton kernels. `PLAN` is a `tiling.Plan`, and inputs come as `rows.locate` gives them.

A row that fits a program's registers is read once, by `forward` or `backward`. A wider one is first read by
`sum_squares` or `sum_products`, and `add_chunks` then finishes its sum, in the same order. Or the programs of
`backward` that share a row exchange their sums.
"""

import triton
import triton.language as tl

from isodelta._core import tiles
from isodelta._core.launch import Launcher
from isodelta._norm import memory, stages, tiling

MOST_PEERS = tl.constexpr(tiling.MOST_PEERS)
MISSING = tl.constexpr(-1)  # the bits of a sum that has not come yet: a NaN
LEAD = tl.constexpr(2)  # rows by which a program's sums precede its results

_jit = triton.jit(
    do_not_specialize=("x_step", "x_gap", "other_step", "other_gap", "dy_step", "dy_gap", "count", "group")
)


@triton.jit
def _store_chunk_sums(sums: tl.tensor, a: tl.tensor, b: tl.tensor, where: tl.tuple, PLAN: tl.constexpr) -> None:
    CHUNKS: tl.constexpr = PLAN.block // PLAN.chunk
    tl.static_assert(PLAN.rows == 1)
    top, left, exists, _ = where
    sums += top * (PLAN.blocks * CHUNKS) + left // PLAN.chunk
    tl.store(sums + tl.arange(0, CHUNKS)[None, :], stages.chunk_sums(a, b, PLAN), exists, cache_modifier=".cg")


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
@_jit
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
    result = values * scale * factors
    if PLAN.kind == "silu" or PLAN.kind == "sigmoid":
        result *= stages.activate(others, PLAN)[0]
    memory.store(y, result, where, PLAN)
    if scales is not None:
        tl.store(memory.each_row(scales, where, 1, PLAN), scale, where[2] & (block == 0))


# Backward. With u = x * scale and du its gradient, dx = scale * (du - u * sum(du * u) / divisor).


@triton.jit
def _fetch(sources: tl.tuple, scales: tl.tensor, where: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    fetched: tl.tuple = (tl.load(memory.each_row(scales, where, 1, PLAN), where[2], other=0.0),)
    for i in tl.static_range(len(sources)):
        fetched += (memory.fetch(sources[i], where, PLAN),)
    return fetched


@triton.jit
def _recall(fetched: tl.tuple, where: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    """The scale, u, and the gradient of u * weight. Last, dy times the gate's slope, or else the sum's gradient."""
    scale, gradient, unit = fetched[0], memory.unpack(fetched[1], where, PLAN), memory.unpack(fetched[2], where, PLAN)
    extra = gradient
    if len(fetched) == 4:
        extra = memory.unpack(fetched[3], where, PLAN)
    if PLAN.kind != "unit":
        unit *= scale
    if PLAN.kind == "silu" or PLAN.kind == "sigmoid":
        opening, slope = stages.activate(extra, PLAN)
        gradient, extra = gradient * opening, gradient * slope
    return scale, unit, gradient, extra


@triton.jit
def _publish(
    sums: tl.tensor, sources: tl.tuple, scales: tl.tensor, factors: tl.tensor, where: tl.tuple, PLAN: tl.constexpr
) -> None:
    _, unit, gradient, _ = _recall(_fetch(sources, scales, where, PLAN), where, PLAN)
    _store_chunk_sums(sums, gradient * factors, unit, where, PLAN)


@triton.jit
def _poll(sums: tl.tensor, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    peer = tl.arange(0, MOST_PEERS)[None, :]
    return tl.load(sums + row * PLAN.blocks + peer, peer < PLAN.blocks, other=0.0, volatile=True)


@triton.jit
def _chain(polled: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    terms = tiles.columns(polled)[: PLAN.blocks]
    total = tl.zeros((1,), tl.float32)
    for i in tl.static_range(len(terms)):
        total += terms[i]
    return tl.reshape(total, ())


@triton.jit
def _collect(
    polled: tl.tensor, sums: tl.tensor, sources: tl.tuple, scales: tl.tensor, weight: tl.tensor | None,
    row: tl.tensor, count: tl.tensor, PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row's total. Its other programs may not be running, so after a while this one does their sums."""
    total = _chain(polled, PLAN)
    if total != total:
        tries = 0
        while tl.max((_poll(sums, row, PLAN).to(tl.int32, bitcast=True) == MISSING).to(tl.int32)) > 0 and tries >= 0:
            tries += 1
            if tries > PLAN.patience:
                for block in range(PLAN.blocks):
                    where = memory.place(row, block, count, PLAN)
                    _publish(sums, sources, scales, memory.factors(weight, block, PLAN), where, PLAN)
                tl.debug_barrier()
                tries = -1
        total = _chain(_poll(sums, row, PLAN), PLAN)
    return total


@Launcher
@_jit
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
    _publish(sums, sources, scales, memory.factors(weight, block, PLAN), where, PLAN)


@Launcher
@_jit
def backward(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64,
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    weight: tl.tensor | None, scales: tl.tensor,
    dx: tl.tensor, dgate: tl.tensor | None, shares: tl.tensor | None, totals: tl.tensor | None, sums: tl.tensor | None,
    count: tl.int64, group: tl.int64, divisor: float, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Programs form lanes that take the tiles in turn. Each lane leaves its share of the weight's gradient.

    With `sums`, which start as MISSING, a lane's programs publish theirs some rows early. The second read is cached.
    """
    sources: tl.tuple = (dy, dy_step, dy_gap, group), (x, x_step, x_gap, group)
    if other is not None:
        sources += ((other, other_step, other_gap, group),)
    lane, block = tl.program_id(0) // PLAN.blocks, tl.program_id(0) % PLAN.blocks
    lanes = tl.num_programs(0) // PLAN.blocks
    if PLAN.early:
        factors = memory.factors(weight, block, PLAN)
    last = (count - 1) // PLAN.rows  # looking ahead stops at this tile
    if sums is not None:
        for step in range(LEAD):
            early = memory.place(tl.minimum(lane + step * lanes, last), block, count, PLAN)
            _publish(sums, sources, scales, factors, early, PLAN)
    if PLAN.doubled:
        fetched = _fetch(sources, scales, memory.place(lane, block, count, PLAN), PLAN)
    share = tl.full((PLAN.rows, PLAN.block), 0.0, tl.float32)
    for tile in tl.range(lane, last + 1, lanes, num_stages=1 if shares is None else PLAN.stages):
        where = memory.place(tile, block, count, PLAN)
        if sums is not None:
            polled = _poll(sums, tile, PLAN)
        if not PLAN.doubled:
            fetched = _fetch(sources, scales, where, PLAN)
        scale, unit, gradient, extra = _recall(fetched, where, PLAN)
        if PLAN.doubled:
            fetched = _fetch(sources, scales, memory.place(tl.minimum(tile + lanes, last), block, count, PLAN), PLAN)
        for i in tl.static_range(len(sources)):
            memory.prefetch(sources[i], tile + PLAN.ahead * lanes, block, count, PLAN)
        if not PLAN.early:
            factors = memory.factors(weight, block, PLAN)
        if sums is not None:
            later = memory.place(tl.minimum(tile + lanes * LEAD, last), block, count, PLAN)
            _publish(sums, sources, scales, factors, later, PLAN)

        share = tl.fma(gradient, unit, share)
        dunit = gradient * factors
        if sums is None:
            total = _row_sums(dunit, unit, totals, where, PLAN)
        else:
            total = _collect(polled, sums, sources, scales, weight, tile, count, PLAN)
        result = stages.input_gradient(unit, dunit, total, scale, divisor)
        if dgate is not None:
            memory.store(dgate, extra * unit * factors, where, PLAN)
        elif other is not None:
            result += extra
        memory.store(dx, result, where, PLAN)
    if shares is not None:
        stages.store_share(shares, share, lane, block, PLAN)


@Launcher
@triton.jit(do_not_specialize=("lanes",))
def add_shares(
    shares: tl.tensor, dweight: tl.tensor, lanes: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Both tensors are fresh, so the width alone decides the layout, and with it the order inside `tl.sum`."""
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # There are few programs, so each keeps several tiles in flight. With narrow loads that costs more than it gains.
    for first in tl.range(0, lanes, ROWS, num_stages=1 if WIDTH % 4 else 4):
        lane = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(shares + lane.to(tl.int64) * WIDTH + column, (lane < lanes) & (column < WIDTH), other=0.0)
    tl.store(dweight + column, tl.sum(total, 0), column < WIDTH)
