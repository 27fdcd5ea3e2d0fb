"""What the portable kernels share: matrix products, and where a tile's data lie."""

import triton
import triton.language as tl

from isodelta._delta import call

TILE = tl.constexpr(call.TILE)
PART = tl.constexpr(64)  # key channels; rows and states are cut into such parts, so that no size wastes much

# Scratch is counted by tokens, so short sequences waste none. For each token and value head it has on average
# TRIANGLE elements of the two lower-triangular matrices, and SCALES floats.
TRIANGLE = tl.constexpr(80)
SCALES = tl.constexpr(6)
# The floats come in pairs, which make one load. The first scales the key and the query where they read the state, and
# `prepare` describes the second. Last come the decay since the tile's start, and the scale of what a token writes.
READ_SCALES, OTHER_SCALES, DECAY = tl.constexpr(0), tl.constexpr(2), tl.constexpr(4)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, into: tl.tensor | None) -> tl.tensor:
    """into + a b, in fp32. `a` is first rounded to the dtype of `b`."""
    PRECISION: tl.constexpr = "ieee" if tl.target_info.is_hip() else "tf32x3"
    if into is not None and b.dtype == tl.float32:
        # Tensor cores truncate their sums, which would show in fp32 results. The fma keeps Triton from merging this.
        result = tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, into)
    else:
        result = tl.dot(a.to(b.dtype), b, into, input_precision=PRECISION)
    return result


@triton.jit
def add_transposed(x: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """x + rows^T, for a tile that a loop loads. Triton prefetches 16-bit tiles well only for products."""
    if rows.dtype == tl.float32:
        result = x + tl.trans(rows)
    else:
        token = tl.arange(0, TILE)
        result = tl.dot(tl.trans(rows), tl.where(token[:, None] == token[None, :], 1.0, 0.0).to(rows.dtype), x)
    return result


@triton.jit
def diagonal(x: tl.tensor) -> tl.tensor:
    i = tl.arange(0, x.shape[0])
    return tl.sum(tl.where(i[:, None] == i[None, :], x, 0.0), 1)


@triton.jit
def channels(INDEX: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """Those of one part. On Hopper no part is narrower. If two of `wgmma`'s descriptors share an address and differ in
    their width, or a narrow tile is read in both orientations, ptxas 12.8 can build the second from a stray register.
    """
    HOPPER: tl.constexpr = tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10)
    REST: tl.constexpr = PART if HOPPER else K - INDEX * PART
    return tl.arange(0, 16 if REST <= 16 else 32 if REST <= 32 else PART) + INDEX * PART


@triton.jit
def aligned(offset: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Strides arrive in units of gcd(WIDTH, 8) elements, from which the compiler sees how wide a load may be."""
    return offset * (8 if WIDTH % 8 == 0 else 4 if WIDTH % 4 == 0 else 2 if WIDTH % 2 == 0 else 1)


@triton.jit
def dense(heads: int, WIDTH: tl.constexpr) -> tl.tensor:
    """The stride between the tokens of a contiguous tensor."""
    return heads * (WIDTH // aligned(1, WIDTH))


@triton.jit
def first_row(
    x: tl.tensor, strides: tl.tuple, row: tl.tensor, token: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return x + aligned(row * strides[0] + token * strides[1] + head * strides[2], WIDTH)


@triton.jit
def load_rows(x: tl.tensor, stride: int, tokens: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[TILE, channels], with zeros past `tokens` and WIDTH."""
    token, channel = tl.arange(0, TILE)[:, None], channel[None, :]
    return tl.load(x + (aligned(token * stride, WIDTH) + channel), (token < tokens) & (channel < WIDTH), 0.0)


@triton.jit
def settled(x: tl.tensor) -> tl.tensor:
    """x, computed once. Triton would repeat the work for each layout in which x is used."""
    if tl.target_info.is_cuda():
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth)
    return x


@triton.jit
def store_rows(
    x: tl.tensor, stride: int, tokens: tl.tensor, channel: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    token, channel = tl.arange(0, TILE)[:, None], channel[None, :]
    pointers = x + (aligned(token * stride, WIDTH) + channel)
    tl.store(pointers, tile.to(x.dtype.element_ty), (token < tokens) & (channel < WIDTH))


@triton.jit
def store_transposed(
    x: tl.tensor, stride: int, tokens: tl.tensor, channel: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """`tile` is [channels, TILE]."""
    token, channel = tl.arange(0, TILE)[None, :], channel[:, None]
    pointers = x + (aligned(token * stride, WIDTH) + channel)
    tl.store(pointers, tile.to(x.dtype.element_ty), (token < tokens) & (channel < WIDTH))


@triton.jit
def load_decay(scales: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Over the whole tile."""
    return tl.load(scales + (tokens - 1) * SCALES + DECAY)


@triton.jit
def load_pair(scales: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    token = tl.arange(0, TILE)[:, None]
    return tl.load(scales + (token * SCALES + tl.arange(0, 2)[None, :]), token < tokens, 0.0).split()


@triton.jit
def load_scale(scales: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """One of a pair, as a row. It holds 16 registers from here on, so load it where it is used."""
    return load_pair(scales, tokens)[0][None, :]


@triton.jit
def store_pair(at: tl.tensor, first: tl.tensor, second: tl.tensor, live: tl.tensor) -> None:
    tl.store(at, first, live)
    tl.store(at + 1, second, live)


@triton.jit
def triangle(
    x: tl.tensor, tokens: tl.tensor, i: tl.tensor, j: tl.tensor, SECOND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and mask of one of two packed [TILE, TILE] matrices. Their rows alternate, each cut after its last
    16 x 16 block that is not zero, so the first n rows of both take at most n * TRIANGLE elements."""
    block = i // 16
    begins = (block + 1) * (block * 16 + i % 16 * 2 + SECOND) * 16
    return x + (begins + j), (i < tokens) & (j // 16 <= block)


@triton.jit
def load_triangle(x: tl.tensor, tokens: tl.tensor, SECOND: tl.constexpr) -> tl.tensor:
    pointers, mask = triangle(x, tokens, tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :], SECOND)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_triangle(x: tl.tensor, tokens: tl.tensor, SECOND: tl.constexpr, matrix: tl.tensor) -> None:
    pointers, mask = triangle(x, tokens, tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :], SECOND)
    tl.store(pointers, matrix.to(x.dtype.element_ty), mask)
