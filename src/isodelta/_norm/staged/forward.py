"""The forward, with the bits of `kernels.forward`. A row stays in shared memory, where its results take its place."""

import triton
import triton.language as tl

from isodelta._core import staging, tiles
from isodelta._core.launch import Launcher
from isodelta._norm import kernels, memory, stages, tiling
from isodelta._norm.staged import parts

HEADER = tl.constexpr(tiling.HEADER)


@triton.jit
def _square_sums(
    places: tl.tuple, sources: tl.tuple, first: tl.tensor, span: tl.tensor, WHOLE: tl.constexpr, PLAN: tl.constexpr
) -> tl.tuple:
    """The sums of a step's chunks. Two sources are added first."""
    dtype: tl.constexpr = sources[0][0].dtype.element_ty
    column = first + PLAN.vector * parts.threads(PLAN)
    within = column if WHOLE else tl.where(column < span, column, 0)
    values = staging.read_run(places[0], within, PLAN.vector, dtype)
    if len(sources) == 2:
        others = staging.read_run(places[1], within, PLAN.vector, dtype)
    terms: tl.tuple = ()
    for i in tl.static_range(len(values)):
        term = values[i].to(tl.float32)
        if len(sources) == 2:
            term = (term + others[i].to(tl.float32)).to(dtype).to(tl.float32)
        terms += (term if WHOLE else tl.where(i < span - column, term, 0.0),)
    tile = tl.reshape(tiles.stacked(terms), (1, PLAN.step))
    return tiles.columns(stages.chunk_sums(tile, tile, PLAN))


@triton.jit
def _load_weights(
    weight: tl.tensor | None, left: tl.tensor, first: tl.tensor, span: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """A step's. Nothing here waits for them."""
    THREADS: tl.constexpr = 32 * PLAN.warps
    COLUMNS: tl.constexpr = min(PLAN.step, PLAN.block)
    thread = parts.threads(PLAN)
    weights: tl.tuple = ()
    for j in tl.static_range(0, COLUMNS, THREADS):
        weights += (parts.load_weight(weight, left + first + j, thread, thread < span - first - j),)
    return weights


@triton.jit
def _normalize(
    places: tl.tuple, sources: tl.tuple, targets: tl.tuple, outputs: tl.tuple, weights: tl.tuple, scale: tl.tensor,
    first: tl.tensor, span: tl.tensor, COLUMNS: tl.constexpr, WHOLE: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """A step. The `targets` lie below the `places`, so its results cover nothing that a later step reads."""
    THREADS: tl.constexpr = 32 * PLAN.warps
    column = first + parts.threads(PLAN)
    results: tl.tuple = ()
    for j in tl.static_range(0, COLUMNS, THREADS):
        values = parts.read(places, sources, column, j)
        value = values[0]
        if len(outputs) == 2:
            value = (value + values[1]).to(outputs[1].dtype.element_ty).to(tl.float32)
        factor = stages.factor(weights[j // THREADS], PLAN)
        results += ((stages.output(value, scale, factor, values[len(values) - 1], PLAN), value),)
    tl.debug_barrier()
    for j in tl.static_range(len(results)):
        inside = tl.full(column.shape, True, tl.int1) if WHOLE else column < span - j * THREADS
        for i in tl.static_range(len(outputs)):
            staging.write(targets[i], column, results[j][i].to(outputs[i].dtype.element_ty), inside, j * THREADS)


@Launcher
@kernels.jit
def staged_forward(
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    other: tl.tensor | None, other_step: tl.int64, other_gap: tl.int64,
    weight: tl.tensor | None,
    y: tl.tensor | None, summed: tl.tensor | None, scales: tl.tensor | None, totals: tl.tensor | None,
    sums: tl.tensor | None, count: tl.int64, group: tl.int64, divisor: float, eps: float, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a row. If that is too wide it takes a block: once to leave `sums`, and again with `totals`."""
    CHUNKS: tl.constexpr = PLAN.step // PLAN.chunk
    WHOLE: tl.constexpr = PLAN.width // PLAN.step * PLAN.step if PLAN.blocks == 1 else 0  # columns without a mask
    REST: tl.constexpr = PLAN.block - WHOLE
    program = tl.program_id(0)
    if totals is not None:  # start with what the first pass left in the cache
        program = tl.num_programs(0) - 1 - program
    row, block = (program // PLAN.blocks).to(tl.int64), program % PLAN.blocks
    left, span = parts.columns(block, PLAN)
    sources: tl.tuple = ((x, x_step, x_gap, group),)
    if other is not None:
        sources += ((other, other_step, other_gap, group),)

    barrier, warp = staging.reserved(PLAN.shared), staging.warp()
    buffers = barrier + HEADER
    staging.start_barriers(barrier, parts.threads(PLAN), 1, len(sources))
    parts.fetch(buffers + PLAN.headroom, barrier, sources, row, left, span, count, warp, PLAN)
    for i in tl.static_range(len(sources)):
        memory.prefetch(sources[i], row + PLAN.ahead, block, count, PLAN)
    weights = _load_weights(weight, left, 0, span, PLAN)
    places = parts.places(buffers + PLAN.headroom, sources, row, left, PLAN)
    staging.wait(barrier, 0)

    if totals is None:
        squared: tl.tuple = sources if PLAN.kind == "add" else sources[:1]
        total = tl.zeros((1,), tl.float32)
        for first in range(0, WHOLE, PLAN.step):
            terms = _square_sums(places, squared, first, span, True, PLAN)
            for i in tl.static_range(CHUNKS):
                total += terms[i]
        for first in range(WHOLE, PLAN.block, PLAN.step):
            terms = _square_sums(places, squared, first, span, False, PLAN)
            for i in tl.static_range(CHUNKS):
                total += terms[i]
                if sums is not None:
                    chunk = (program.to(tl.int64) * PLAN.block + first) // PLAN.chunk + i
                    tl.store(sums + chunk, tl.reshape(terms[i], ()))
        total = tl.reshape(total, ())
    else:
        total = tl.load(totals + row)

    if sums is None:
        scale, offset = stages.scale(total, divisor, eps, PLAN), row * PLAN.width + left
        outputs: tl.tuple = (y,) if summed is None else (y, summed)
        targets: tl.tuple = ()
        for i in tl.static_range(len(outputs)):
            targets += (staging.skewed(buffers + i * PLAN.room, outputs[i] + offset),)
        for first in range(0, WHOLE, PLAN.step):
            coming = _load_weights(weight, left, first + PLAN.step, span, PLAN)
            _normalize(
                places, sources, targets, outputs, weights, scale, first, span, min(WHOLE, PLAN.step), True, PLAN
            )
            weights = coming
        for first in range(WHOLE, PLAN.block, PLAN.step):
            coming = _load_weights(weight, left, first + PLAN.step, span, PLAN) if PLAN.step < REST else weights
            _normalize(
                places, sources, targets, outputs, weights, scale, first, span, min(REST, PLAN.step), False, PLAN
            )
            weights = coming
        tl.debug_barrier()
        parts.send(buffers, outputs, offset, span, warp, PLAN)
        if scales is not None:
            tl.store(scales + row, scale, block == 0)
        staging.wait_for_sends()
