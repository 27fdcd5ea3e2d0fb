"""y = x w^T + bias. Each element is one fp32 chain over the k steps in rising order, so no tile shape changes a bit."""

import triton
import triton.language as tl

from isodelta._core import rows
from isodelta._core.launch import Launcher

VECTOR = tl.constexpr(rows.VECTOR)


@triton.jit
def _load_block(
    x: tl.tensor, stride: int, outer: int, inner: int, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, COLUMNS] of a matrix as it lies, with zeros outside it. `stride` and `inner` count vectors."""
    if isinstance(x, tl.tensor_descriptor):
        block = x.load([row, column])
    else:
        i, j = (row + tl.arange(0, ROWS))[:, None], (column + tl.arange(0, COLUMNS))[None, :]
        block = tl.load(x + (i.to(tl.int64) * stride * VECTOR + j), (i < outer) & (j < inner * VECTOR), 0.0)
    return block


@triton.jit(do_not_specialize=["height", "depth", "x_stride", "x_inner", "w_stride", "w_inner"])
def _linear(
    y: tl.tensor, bias: tl.tensor | None, y_map: tl.tensor_descriptor | None, height: int, width: tl.tensor, depth: int,
    x: tl.tensor, x_stride: tl.int64, x_inner: int, X_TRANSPOSED: tl.constexpr,
    w: tl.tensor, w_stride: tl.int64, w_inner: int, W_TRANSPOSED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    M: tl.constexpr = TILE.rows
    N: tl.constexpr = TILE.columns
    K: tl.constexpr = TILE.depth
    down, across = tl.cdiv(height, M), tl.cdiv(width, N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=TILE.persistent):
        # Tiles that run at once form a band of 8 tiles' height, and so share their operands in L2.
        top = tile // (8 * across) * 8
        band, within = min(down - top, 8), tile % (8 * across)
        row, column = (top + within % band) * M, within // band * N

        total = tl.zeros((M, N), tl.float32)
        for step in range(tl.cdiv(depth, K)):
            if X_TRANSPOSED:
                left = _load_block(x, x_stride, depth, x_inner, step * K, row, K, M).T
            else:
                left = _load_block(x, x_stride, height, x_inner, row, step * K, M, K)
            if W_TRANSPOSED:
                right = _load_block(w, w_stride, depth, w_inner, step * K, column, K, N)
            else:
                right = _load_block(w, w_stride, width, w_inner, column, step * K, N, K).T
            total = tl.dot(left, right, total, input_precision="ieee")

        i, j = (row + tl.arange(0, M))[:, None], (column + tl.arange(0, N))[None, :]
        if bias is not None:  # the fma keeps Triton from starting the chain at the bias, which it does for some shapes
            total = tl.fma(total, 1.0, tl.load(bias + j, j < width).to(tl.float32))
        result = total.to(y.dtype.element_ty)
        if y_map is not None:
            y_map.store([row, column], result)
        else:
            tl.store(y + (i.to(tl.int64) * width + j), result, (i < height) & (j < width))


linear = Launcher(_linear)
