"""Triton functions on tiles of rows. The source fixes the order of each sum.

The order inside `tl.sum` follows the tile's layout, and so the tensor's alignment and the number of warps. Here it only
ever adds two values, which has one result.
"""

import triton
import triton.language as tl


@triton.jit
def row_start(row: tl.tensor, group: tl.tensor, step: tl.tensor, gap: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """See `rows.locate`. `row` is int64."""
    start = row * step
    if gap != 0:  # spares dense tensors the division
        start += row // group * gap
    return start * UNIT


@triton.jit
def columns(x: tl.tensor) -> tl.tuple:
    """[M, n] -> n tensors [M]. Each thread comes to hold whole rows."""
    if x.shape[1] == 1:
        result: tl.tuple = (tl.reshape(x, (x.shape[0],)),)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        evens, odds = columns(even), columns(odd)
        result = ()
        for i in tl.static_range(len(evens)):
            result += (evens[i], odds[i])
    return result


@triton.jit
def stacked(values: tl.tuple) -> tl.tensor:
    """The inverse of `columns`, for two or more."""
    if len(values) == 2:
        result = tl.join(values[0], values[1])
    else:
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for i in tl.static_range(0, len(values), 2):
            evens, odds = evens + (values[i],), odds + (values[i + 1],)
        result = tl.reshape(tl.join(stacked(evens), stacked(odds)), (values[0].shape[0], len(values)))
    return result


@triton.jit
def tree(terms: tl.tuple) -> tl.tensor:
    """The pairwise sum of a power of two of them."""
    HALF: tl.constexpr = len(terms) // 2
    if HALF == 0:
        total = terms[0]
    else:
        total = tree(terms[:HALF]) + tree(terms[HALF:])
    return total


@triton.jit
def add_neighbours(x: tl.tensor) -> tl.tensor:
    """[M, n] -> [M, 1]: `pairwise_sum` in whatever layout x has."""
    if x.shape[1] > 1:
        x = add_neighbours(tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2))
    return x


@triton.jit
def pairwise_sum(x: tl.tensor, VECTOR: tl.constexpr, GATHERED: tl.constexpr = 32) -> tl.tensor:
    """[M, n] -> [M, 1]: add neighbours, 0 + 1, 2 + 3 and so on, level by level.

    VECTOR changes no bit. It is fastest as the number of elements in 16 bytes of the tensor that x was loaded from.
    Nor does GATHERED: how many of the warps' sums every thread may hold, which takes registers and spares barriers.
    """
    M: tl.constexpr = x.shape[0]
    HELD: tl.constexpr = min(x.shape[1], VECTOR)
    LANES: tl.constexpr = min(x.shape[1] // HELD, 32)
    # Within threads, within warps, then across them. Narrow loads spread neighbours, which the first stage gathers.
    threads = tree(columns(tl.reshape(x, (x.numel // HELD, HELD))))
    warps = add_neighbours(tl.reshape(threads, (threads.numel // LANES, LANES)))
    warps = tl.reshape(warps, (M, warps.numel // M))
    if warps.shape[1] > 1 and warps.numel > GATHERED:
        total = add_neighbours(warps)
    else:
        total = tree(columns(warps))[:, None]
    return total


@triton.jit
def folded_sum(x: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    """[M, n] -> [M, LEFT]: add the upper half to the lower, again and again."""
    if x.shape[1] > LEFT:
        x = folded_sum(tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1), LEFT)
    return x


@triton.jit
def chained_sum(x: tl.tensor) -> tl.tensor:
    """[M, n] -> [M, 1], from left to right."""
    terms = columns(x)
    total = terms[0]
    for i in tl.static_range(1, len(terms)):
        total += terms[i]
    return total[:, None]


@triton.jit
def inverse_root(total: tl.tensor, count: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """The pairwise family's 1 / sqrt(total / count + eps). The reciprocal is the GPU's, so `count` is no constant."""
    return tl.rsqrt(tl.fma(total, 1.0 / count, eps))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Within a few ulps, in a third of `tl.sigmoid`'s instructions, most of which guard against subnormals."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def follow(waits: tl.tensor = True) -> None:
    """A kernel with `launch.overlap` starts here: it waits for the one before, and lets the next be loaded."""
    if tl.target_info.cuda_capability_geq(9):
        if waits:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


# These start data on its way to the L2 cache, without holding registers. They need an NVIDIA GPU from Hopper on.


@triton.jit
def prefetch_lines(pointers: tl.tensor, mask: tl.tensor) -> None:
    CODE: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }"
    tl.inline_asm_elementwise(CODE, "=r,l,r", [pointers, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_stretch(start: tl.tensor, count: tl.tensor) -> None:
    """The whole vectors among `count` elements, by one thread of the program."""
    CODE: tl.constexpr = """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;
        @p cp.async.bulk.prefetch.L2.global [$1], $2; }"""
    skip = -start.to(tl.int64).to(tl.int32) & 15
    size = count * (start.dtype.element_ty.primitive_bitwidth // 8) - skip & -16
    tl.inline_asm_elementwise(CODE, "=&r,l,r", [start.to(tl.int64) + skip, size], tl.int32, is_pure=False, pack=1)
