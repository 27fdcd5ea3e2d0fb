"""The decays inside a tile, level by level. `cpu_channels` explains the levels.

Levels below BLOCK_LEVELS stay within blocks of 16 tokens. There tiles are [4, 16, ...], so that each warp multiplies
its own block, in its registers. A weight's logarithm is a sum of gates, which a product with a matrix of ones forms.
"""

import triton
import triton.language as tl

from isodelta._delta import gates, rounding
from isodelta._delta.portable import tiles
from isodelta._delta.portable.tiles import TILE, product

BLOCK, BLOCK_LEVELS, LEVELS = tl.constexpr(16), tl.constexpr(4), tl.constexpr(6)
WIDTH = tl.constexpr(32)  # key channels at a time; more do not fit in registers
GAIN = tl.constexpr(256.0)  # lifts weak gates out of fp16's subnormal range, and leaves GATE_FLOOR finite


@triton.jit
def blocks(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, [TILE // BLOCK, BLOCK, x.shape[1]])


@triton.jit
def whole(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, [TILE, x.shape[2]])


@triton.jit
def pairs(IN_BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tokens of a matrix's rows and columns."""
    if IN_BLOCKS:
        first = tl.arange(0, TILE // BLOCK)[:, None, None] * BLOCK
        i, j = first + tl.arange(0, BLOCK)[None, :, None], first + tl.arange(0, BLOCK)[None, None, :]
    else:
        i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    return i, j


@triton.jit
def parted(i: tl.tensor, j: tl.tensor, level: int) -> tl.tensor:
    """Whether this level's cut lies between the two tokens."""
    return (i >> level) ^ 1 == j >> level


@triton.jit
def span(i: tl.tensor, t: tl.tensor, level: int) -> tl.tensor:
    """Whether gate t lies between token i and its cut."""
    return (i >> level == t >> level) & ((t <= i) == ((i >> level) & 1 == 1))


@triton.jit
def load_rows(x: tl.tensor, stride: int, tokens: tl.tensor, key: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """In fp32. A product with the identity leaves 16-bit rows in the layout of other products, at the least cost."""
    if x.dtype.element_ty == tl.float32:
        rows = tiles.load_rows(x, stride, tokens, key, K)
    else:
        i, j = pairs(True)
        key = key[None, None, :]
        rows = tl.load(x + (tiles.aligned(i * stride, K) + key), (i < tokens) & (key < K), 0.0)
        rows = whole(product(tl.where(i == j, 1.0, 0.0), rows, None))
    return rows


@triton.jit
def load_gates(
    g: tl.tensor,
    stride: int,
    tokens: tl.tensor,
    key: tl.tensor,
    a_log: tl.tensor | None,
    dt_bias: tl.tensor | None,
    lower_bound: tl.tensor | None,
    operand: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """The operand for `weights`. `a_log` is the head's value, and `dt_bias` points to its row.

    In fp16 a gate is off by 2^-11 of itself at most. That moves a decay exp(-x) by 2^-11 x exp(-x), under 2^-12.
    """
    if dt_bias is not None:
        dt_bias = tl.load(dt_bias + key, key < K, 0.0)[None, :]
    g = gates.log_decay(tiles.load_rows(g, stride, tokens, key, K), a_log, dt_bias, lower_bound, False)
    if a_log is not None:
        g = tl.where(tl.arange(0, TILE)[:, None] < tokens, g, 0.0)
    return tiles.settled((g * (rounding.LOG2E * GAIN)).to(operand))


@triton.jit
def apply(matrix: tl.tensor, rows: tl.tensor, into: tl.tensor | None) -> tl.tensor:
    """into + matrix rows, for a whole matrix or its diagonal blocks."""
    if len(matrix.shape) == 2:
        result = product(matrix, rows, into)
    else:
        result = whole(product(matrix, blocks(rows), None if into is None else blocks(into)))
    return result


@triton.jit
def weights(spans: tl.tensor, g: tl.tensor) -> tl.tensor:
    """Each token's decay over its span. `spans` holds ones and zeros."""
    return tl.exp2(apply(spans * (1 / GAIN), g, None))


@triton.jit
def gram(a: tl.tensor, b: tl.tensor, into: tl.tensor | None, IN_BLOCKS: tl.constexpr) -> tl.tensor:
    """into + a b^T, or only its diagonal blocks."""
    return product(blocks(a), transposed(blocks(b)), into) if IN_BLOCKS else product(a, tl.trans(b), into)


@triton.jit
def transposed(matrix: tl.tensor) -> tl.tensor:
    return tl.trans(matrix) if len(matrix.shape) == 2 else tl.trans(matrix, 0, 2, 1)


@triton.jit
def with_blocks(matrix: tl.tensor, diagonal: tl.tensor) -> tl.tensor:
    """`matrix` with other diagonal blocks."""
    i, j = pairs(False)
    spread = tl.broadcast_to(whole(diagonal)[:, None, :], [TILE, TILE // BLOCK, BLOCK])
    return tl.where(i // BLOCK == j // BLOCK, tl.reshape(spread, [TILE, TILE]), matrix)
