"""The norms' arithmetic on a tile. `PLAN` is a `tiling.Plan`."""

import triton
import triton.language as tl

from isodelta._core import tiles


@triton.jit
def activate(gate: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The activation and its slope."""
    opening = tiles.sigmoid(gate)
    slope = opening * (1.0 - opening)
    if PLAN.kind == "silu":
        opening, slope = gate * opening, tl.fma(gate, slope, opening)
    return opening, slope


@triton.jit
def _add_square(total: tl.tensor, x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Only fp32 inputs can tell these apart: the square of a 16-bit value is exact."""
    if PLAN.family == "serving_no_residual":
        total = tl.fma(x, x, total)
    else:
        total += x * x
    return total


@triton.jit
def _serving_sums(x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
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
def chunk_sums(a: tl.tensor, b: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[rows, columns] -> [rows, chunks]: sums of a * b. The serving families only ever square."""
    CHUNKS: tl.constexpr = a.shape[1] // PLAN.chunk
    if PLAN.family == "pairwise":
        products = tl.reshape(a * b, (PLAN.rows * CHUNKS, PLAN.chunk))
        sums = tiles.pairwise_sum(products, PLAN.vector, PLAN.gathered)
    else:
        sums = _serving_sums(tl.reshape(a, (PLAN.rows * CHUNKS, PLAN.chunk)), PLAN)
    return tl.reshape(sums, (PLAN.rows, CHUNKS))


@triton.jit
def scale(total: tl.tensor, divisor: float, eps: float, PLAN: tl.constexpr) -> tl.tensor:
    """Each family as its original compiles: whether the width is a constant, and what is fused, shows in the bits."""
    if PLAN.family == "serving_no_residual":
        factor = 1.0 / tl.sqrt(tl.fma(total, tl.full((), 1.0 / PLAN.width, tl.float32), eps))
    elif PLAN.family == "serving_residual_tree":
        factor = tl.rsqrt(total / divisor + eps)
    else:
        factor = tiles.inverse_root(total, divisor, eps)
    return factor


@triton.jit
def factor(weight: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return weight.to(tl.float32) + 1.0 if PLAN.zero_centered else weight.to(tl.float32)


@triton.jit
def output(x: tl.tensor, scale: tl.tensor, factor: tl.tensor, gate: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Only the gated kinds read `gate`."""
    result = x * scale * factor
    if PLAN.kind == "silu" or PLAN.kind == "sigmoid":
        result *= activate(gate, PLAN)[0]
    return result


@triton.jit
def row_sums(a: tl.tensor, b: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[rows, 1], where the tile holds whole rows."""
    return tiles.chained_sum(chunk_sums(a, b, PLAN))


@triton.jit
def input_gradient(unit: tl.tensor, dunit: tl.tensor, total: tl.tensor, scale: tl.tensor, divisor: float) -> tl.tensor:
    """With unit = x * scale, and the `total` of unit * dunit along its row."""
    return tl.fma(unit, -(total / divisor), dunit) * scale


@triton.jit
def store_share(shares: tl.tensor, share: tl.tensor, lane: tl.tensor, block: tl.tensor, PLAN: tl.constexpr) -> None:
    """A lane's part of the weight's gradient."""
    column = tl.cast(block, tl.int64) * PLAN.block + tl.arange(0, PLAN.block)[None, :]
    share = tiles.folded_sum(tl.reshape(share, (1, PLAN.rows * PLAN.block)), PLAN.block)
    tl.store(shares + lane.to(tl.int64) * PLAN.pitch + column, share, column < PLAN.width)


@triton.jit
def recall(values: tl.tuple, scale: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """From dy, x and any third input: u = x * scale, and the gradient of u * weight. Last, dy times the gate's slope,
    or else the sum's gradient.
    """
    gradient, unit, extra = values[0], values[1], values[len(values) - 1]
    if PLAN.kind != "unit":
        unit *= scale
    if PLAN.kind == "silu" or PLAN.kind == "sigmoid":
        opening, slope = activate(extra, PLAN)
        gradient, extra = gradient * opening, gradient * slope
    return unit, gradient, extra
