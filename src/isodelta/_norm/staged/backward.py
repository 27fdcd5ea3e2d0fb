"""The backward. Programs form lanes that take the tiles in turn, and a `team` of threads takes each row of a tile.

Tiles come in through a ring of `stages`. Each thread keeps its columns' weights and its share of their gradient. If a
lane has several programs, they exchange their parts of each row's sum through global memory, and publish them `lead`
turns before they need the total.
"""

import triton
import triton.language as tl

from isodelta._core import staging, tiles
from isodelta._core.launch import Launcher
from isodelta._norm import kernels, memory, stages, tiling
from isodelta._norm.staged import parts

MISSING = tl.constexpr(-1)  # the bits of a part that has not come yet: a NaN
HEADER = tl.constexpr(tiling.HEADER)
SLOT = tl.constexpr(128)  # bytes; the header has one for the barriers and three for `_sum_teams`


@triton.jit
def _own_row(PLAN: tl.constexpr) -> tl.tensor:
    """A warp's teams take rows that lie apart, and so in other banks."""
    thread = parts.threads(PLAN)
    return thread * 0 if PLAN.rows == 1 else thread % 32 // PLAN.team * PLAN.warps + thread // 32


@triton.jit
def _column(INDEX: tl.constexpr, span: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """One of each thread's columns, and whether it exists."""
    column = parts.threads(PLAN) % PLAN.team + INDEX * PLAN.team
    SURE: tl.constexpr = (INDEX + 1) * PLAN.team <= PLAN.width - (PLAN.blocks - 1) * PLAN.block
    return column, tl.full(column.shape, True, tl.int1) if SURE else column < span


@triton.jit
def _extent(tile: tl.tensor, span: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """How many values a tile has."""
    return span if PLAN.rows == 1 else tl.minimum(count - tile * PLAN.rows, PLAN.rows).to(tl.int32) * PLAN.width


@triton.jit
def _stage(header: tl.tensor, turn: tl.tensor, SOURCES: tl.constexpr, PLAN: tl.constexpr) -> tl.tuple:
    """A turn's buffers and their barrier."""
    stage = (turn.to(tl.uint32) % PLAN.stages).to(tl.int32)
    return header + HEADER + stage * (SOURCES * PLAN.room), header + 8 * stage


@triton.jit
def _fetch(
    header: tl.tensor, turn: tl.tensor, sources: tl.tuple, tile: tl.tensor, left: tl.tensor, span: tl.tensor,
    count: tl.tensor, warp: tl.tensor, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    if not PLAN.scattered:
        buffers, barrier = _stage(header, turn, len(sources), PLAN)
        span = _extent(tile, span, count, PLAN)
        parts.fetch(buffers, barrier, sources, tile * PLAN.rows, left, span, count, warp, PLAN)


@triton.jit
def _values(
    buffers: tl.tensor, sources: tl.tuple, tile: tl.tensor, left: tl.tensor, count: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """For each of a thread's columns, each source's value."""
    EACH: tl.constexpr = PLAN.each
    values: tl.tuple = ()
    if PLAN.scattered:
        row = tile * PLAN.rows + _own_row(PLAN)
        starts = _starts(sources, row, 0, PLAN)
        for i in tl.static_range(EACH):
            column, inside = _column(i, PLAN.width, PLAN)
            values += (_load(starts, column, inside & (row < count)),)
    else:
        places = parts.places(buffers, sources, tile * PLAN.rows, left, PLAN)
        own = _own_row(PLAN) * PLAN.width + parts.threads(PLAN) % PLAN.team
        for i in tl.static_range(EACH):
            values += (parts.read(places, sources, own, i * PLAN.team),)
    return values


@triton.jit
def _starts(sources: tl.tuple, row: tl.tensor, left: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    starts: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        starts += (parts.start(sources[i], row, PLAN) + left,)
    return starts


@triton.jit
def _load(starts: tl.tuple, column: tl.tensor, inside: tl.tensor) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(starts)):
        values += (tl.load(starts[i] + column, inside).to(tl.float32),)
    return values


@triton.jit
def _load_scales(scales: tl.tensor, tile: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The second test always holds. Without it ptxas waits for the load at once, to fill a uniform register."""
    row = tile * PLAN.rows + _own_row(PLAN)
    return tl.load(scales + row, (row < count) & (parts.threads(PLAN) < count + 1024), other=0.0)


# A row's sum


@triton.jit
def _add_product(
    part: tl.tensor, values: tl.tuple, scale: tl.tensor, factor: tl.tensor, inside: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    unit, gradient, _ = stages.recall(values, scale, PLAN)
    return tl.where(inside, tl.fma(gradient * factor, unit, part), part)


@triton.jit
def _sum_teams(terms: tl.tuple, slot: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Each term's sum over a team, with one barrier of the program where Triton takes three.

    A thread has one value, so the team's size alone decides the order.
    """
    LANES: tl.constexpr = min(PLAN.team, 32)
    thread = parts.threads(PLAN)
    sums: tl.tuple = ()
    for i in tl.static_range(len(terms)):
        lanes = tl.reshape(terms[i], (32 * PLAN.warps // LANES, LANES))
        sums += (tl.reshape(tl.broadcast_to(tl.sum(lanes, 1, keep_dims=True), lanes.shape), thread.shape),)
        if PLAN.team > 32:
            staging.write(slot, thread // 32, sums[i], thread % 32 == 0, 16 * i)
    tl.debug_barrier()
    if PLAN.team > 32:
        WARPS: tl.constexpr = PLAN.warps
        sums = ()
        for i in tl.static_range(len(terms)):
            words = staging.read_words(slot + 64 * i, (WARPS + 3) // 4)
            warps: tl.tuple = ()
            for j in tl.static_range(WARPS):
                warps += (words[j].to(tl.float32, bitcast=True),)
            sums += (tiles.tree(warps),)
    return sums


@triton.jit
def _poll(sums: tl.tensor, row: tl.tensor, wanted: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The parts of a row's sum. Each is read by one thread, so that all come to see the same ones."""
    peer = parts.threads(PLAN)
    return tl.load(sums + row * PLAN.blocks + peer, (peer < PLAN.blocks) & wanted, other=0.0, volatile=True)


@triton.jit
def _await(
    sums: tl.tensor, sources: tl.tuple, weight: tl.tensor | None, scale: tl.tensor, row: tl.tensor, slot: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row's total. Its other programs may not be running, so after a while this one does their parts."""
    tries = 0
    total, missing = 0.0, tries == 0
    while missing & (tries <= PLAN.patience):
        if tries == PLAN.patience:
            for block in range(PLAN.blocks):
                left, span = parts.columns(block, PLAN)
                starts, part = _starts(sources, row, left, PLAN), tl.zeros((32 * PLAN.warps,), tl.float32)
                for first in range(0, span, PLAN.team):
                    column = first + parts.threads(PLAN)
                    factor = stages.factor(parts.load_weight(weight, left, column, column < span), PLAN)
                    part = _add_product(part, _load(starts, column, column < span), scale, factor, column < span, PLAN)
                tl.store(sums + row * PLAN.blocks + block, _sum_teams((part,), slot, PLAN)[0], cache_modifier=".cg")
                tl.debug_barrier()
        polled = _poll(sums, row, True, PLAN)
        gaps = tl.where(polled.to(tl.int32, bitcast=True) == MISSING, polled, 0.0)
        total, any_gap = _sum_teams((polled, gaps), slot, PLAN)
        missing, tries = any_gap != any_gap, tries + 1
        tl.debug_barrier()
    return total


@Launcher
@kernels.jit
def staged_backward(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64,
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    weight: tl.tensor | None, scales: tl.tensor,
    dx: tl.tensor, dgate: tl.tensor | None, shares: tl.tensor | None, sums: tl.tensor | None,
    count: tl.int64, group: tl.int64, divisor: float, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` start as MISSING."""
    EACH: tl.constexpr = PLAN.each
    LEAD: tl.constexpr = PLAN.lead
    EARLY: tl.constexpr = LEAD >= 3 and EACH <= 12  # a short turn cannot hide a poll, so that starts a turn early
    sources: tl.tuple = (dy, dy_step, dy_gap, group), (x, x_step, x_gap, group)
    if other is not None:
        sources += ((other, other_step, other_gap, group),)
    summed: tl.tuple = sources[:2] if dgate is None else sources
    outputs: tl.tuple = (dx,) if dgate is None else (dx, dgate)
    lane, block = (tl.program_id(0) // PLAN.blocks).to(tl.int64), tl.program_id(0) % PLAN.blocks
    lanes = (tl.num_programs(0) // PLAN.blocks).to(tl.uint32).to(tl.int64)
    turns = tl.cdiv(tl.cdiv(count, PLAN.rows) - lane, lanes).to(tl.int32)
    left, span = parts.columns(block, PLAN)
    down = _own_row(PLAN) * PLAN.width

    header, warp = staging.reserved(PLAN.shared), staging.warp()
    outboxes = header + HEADER + PLAN.stages * len(sources) * PLAN.room  # two for each output, used in turn
    staging.start_barriers(header, parts.threads(PLAN), PLAN.stages, len(sources))
    for turn in range(tl.minimum(turns, PLAN.stages)):
        _fetch(header, turn, sources, lane + turn * lanes, left, span, count, warp, PLAN)
    factors: tl.tuple = ()
    share: tl.tuple = ()
    for i in tl.static_range(EACH):
        column, inside = _column(i, span, PLAN)
        factors += (stages.factor(parts.load_weight(weight, left, column, inside), PLAN),)
        share += (tl.zeros(column.shape, tl.float32),)
    queue: tl.tuple = (_load_scales(scales, lane, count, PLAN),)  # from this turn's scale to the leading one's
    for _ in tl.static_range(LEAD):
        queue = (queue[0],) + queue
    polled = tl.zeros((32 * PLAN.warps,), tl.float32)

    for leading in range(turns + LEAD + 1):
        turn, early = leading - LEAD, lane + tl.cast(leading, tl.uint32).to(tl.int64) * lanes
        tile, working = early - LEAD * lanes, (turn >= 0) & (turn < turns)
        coming = _load_scales(scales, early + lanes, count, PLAN)
        if sums is not None and not EARLY:
            polled = _poll(sums, tile, working, PLAN)

        # The leading tile's sums. Their barrier also tells that all threads have finished the last turn.
        part = tl.zeros((32 * PLAN.warps,), tl.float32)
        if leading < turns:
            buffers, barrier = _stage(header, leading, len(sources), PLAN)
            if not PLAN.scattered:
                staging.wait(barrier, tl.cast(leading, tl.uint32) // PLAN.stages)
            values = _values(buffers, summed, early, left, count, PLAN)
            for i in tl.static_range(EACH):
                part = _add_product(part, values[i], queue[LEAD], factors[i], _column(i, span, PLAN)[1], PLAN)
        staging.wait_for_sends()
        slot = header + SLOT * (1 + (leading & 1))
        if sums is None:
            total = _sum_teams((part,), slot, PLAN)[0]
        else:
            own, total = _sum_teams((part, polled), slot, PLAN)
            tl.store(sums + early * PLAN.blocks + block, own, leading < turns, cache_modifier=".cg")
            if EARLY:
                polled = _poll(sums, tile + lanes, (turn >= -1) & (turn + 1 < turns), PLAN)

        # Send the last turn's results, and refill its stage.
        if turn > 0:
            if PLAN.boxed:
                boxes, offset = (
                    outboxes + (~turn & 1) * len(outputs) * PLAN.room,
                    (tile - lanes) * PLAN.rows * PLAN.width,
                )
                parts.send(boxes, outputs, offset + left, _extent(tile - lanes, span, count, PLAN), warp, PLAN)
            if turn - 1 + PLAN.stages < turns:
                later = tile + (PLAN.stages - 1) * lanes
                _fetch(header, turn - 1, sources, later, left, span, count, warp, PLAN)
                for i in tl.static_range(len(sources)):
                    memory.prefetch(sources[i], later + PLAN.ahead * lanes, block, count, PLAN)

        if working:
            if sums is not None:  # noqa: SIM102 (one test is made when compiling, the other when running)
                if total != total:
                    total = _await(sums, summed, weight, queue[0], tile, header + 3 * SLOT, PLAN)
            values = _values(_stage(header, turn, len(sources), PLAN)[0], sources, tile, left, count, PLAN)
            exists = down < _extent(tile, span, count, PLAN)
            updated: tl.tuple = ()
            results: tl.tuple = ()
            for i in tl.static_range(EACH):
                unit, gradient, extra = stages.recall(values[i], queue[0], PLAN)
                added = tl.fma(gradient, unit, share[i])
                updated += (added if PLAN.rows == 1 else tl.where(exists, added, share[i]),)
                result = stages.input_gradient(unit, gradient * factors[i], total, queue[0], divisor)
                results += ((result + extra if len(summed) < len(sources) else result, extra * unit * factors[i]),)
            share = updated
            for j in tl.static_range(len(outputs)):
                first = outputs[j] + tile * PLAN.rows * PLAN.width + left
                place = staging.skewed(outboxes + ((turn & 1) * len(outputs) + j) * PLAN.room, first)
                for i in tl.static_range(EACH):
                    column, inside = _column(i, span, PLAN)
                    if PLAN.boxed:
                        own_column, value = down + _column(0, span, PLAN)[0], results[i][j].to(first.dtype.element_ty)
                        staging.write(place, own_column, value, inside, i * PLAN.team)
                    else:
                        tl.store(first + down + column, results[i][j], inside & exists)
        queue = queue[1:] + (coming,)

    if shares is not None:
        for i in tl.static_range(EACH):
            column = i * PLAN.team + tl.arange(0, PLAN.team)
            folded = tl.sum(tl.reshape(share[i], (PLAN.rows, PLAN.team)), 0) if PLAN.rows > 1 else share[i]
            tl.store(shares + lane * PLAN.pitch + left + column, folded, column < span)
    staging.wait_for_sends()
