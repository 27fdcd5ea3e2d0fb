"""Tiling and launching the product. No choice made here changes a bit."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton  # noqa: F401  # first, as in `_core.launch`
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from isodelta._core import plans
from isodelta._core.rows import MAP_STRIDE, VECTOR
from isodelta._linear import kernels

LONGEST = 2**31 - 256  # the kernel rounds each axis up to whole tiles, in 32 bits


@dataclass(frozen=True, eq=False)  # made once each, and hashed by identity at every launch
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    mapped: bool = False  # the copy engine moves it
    persistent: bool = False

    def count(self, height: int, width: int) -> int:
        return -(-height // self.rows) * -(-width // self.columns)


# Each with the microseconds that one wave of it takes on an H100, at a depth of 2048.
BY_THREADS = {
    Tile(16, 32, 256, 4, 5): 4.9,
    Tile(64, 16, 256, 4, 4): 5.6,
    Tile(64, 32, 128, 4, 6): 6.0,
    Tile(64, 64, 128, 4, 5): 7.2,
}
BY_COPY_ENGINE = {
    Tile(64, 64, 128, 4, 6, mapped=True): 6.1,
    Tile(64, 128, 128, 4, 4, mapped=True): 8.2,
    Tile(128, 128, 64, 4, 5, mapped=True, persistent=True): 12.0,
    Tile(128, 256, 64, 8, 3, mapped=True, persistent=True): 23.0,
}
# Other GPUs may pick their instruction by the tile's shape, and nothing says that two instructions round alike.
PORTABLE = Tile(64, 64, 64, 4, 3)
# In fp32 an element is a chain of fused multiply-adds on any GPU.
FP32_FEW, FP32_SMALL, FP32_LARGE = Tile(16, 16, 64, 4, 3), Tile(16, 16, 32, 1, 6), Tile(64, 64, 16, 4, 3)


class Gpu(NamedTuple):
    hopper: bool
    processors: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter
        return Gpu(False, 1)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(torch.version.hip is None and properties.major == 9, properties.multi_processor_count)


@functools.lru_cache(4096)
def choose(gpu: Gpu, dtype: torch.dtype, height: int, width: int) -> Tile:
    if dtype == torch.float32:
        if height > 32 and FP32_LARGE.count(height, width) > gpu.processors // 2:
            return FP32_LARGE
        return FP32_SMALL if FP32_SMALL.count(height, width) > gpu.processors else FP32_FEW
    if not gpu.hopper:
        return PORTABLE
    paces = BY_THREADS if min(height, width) <= 64 else BY_THREADS | BY_COPY_ENGINE  # descriptors cost host time
    return min(paces, key=lambda tile: -(-tile.count(height, width) // gpu.processors) * paces[tile])


class Operand(NamedTuple):
    """A matrix as it lies in memory, in rows of whole, aligned vectors."""

    lying: Tensor
    transposed: bool

    @staticmethod
    def of(x: Tensor) -> "Operand":
        transposed = x.stride(1) != 1 and x.stride(0) == 1
        lying = x.T if transposed else x
        (outer, inner), (stride, step) = lying.shape, lying.stride()
        if step != 1 or not inner <= stride < MAP_STRIDE or (stride | inner) % VECTOR or lying.data_ptr() % 16:
            lying, source = x.new_zeros((outer, inner + -inner % VECTOR)), lying
            lying[:, :inner] = source.detach()
        return Operand(lying, transposed)

    def arguments(self, tile: Tile, size: int) -> tuple[Any, int, int, bool]:
        x, transposed = self
        if tile.mapped:
            box = [tile.depth, size] if transposed else [size, tile.depth]
            return TensorDescriptor.from_tensor(x, box), 0, 0, transposed
        return x, x.stride(0) // VECTOR, x.shape[1] // VECTOR, transposed


_compiled: set[tuple[Any, ...]] = set()


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    gpu, (height, depth), width = gpu_of(x.device), x.shape, y.shape[1]
    if max(depth, width) > LONGEST:
        raise ValueError(
            f"linear has K = {depth} and N = {width}; on a GPU each must be at most {LONGEST}. For the weight's "
            "gradient, K is x's number of rows"
        )
    if height > LONGEST:
        for rows, results in zip(x.split(LONGEST), y.split(LONGEST), strict=True):
            forward(rows, weight, bias, results)
        return
    left, right = Operand.of(x), Operand.of(weight)
    if bias is not None:
        bias = bias.contiguous()

    def run(tile: Tile, y: Tensor) -> None:
        turn = tile is FP32_LARGE and not right.transposed  # its rows would all lie in one bank of shared memory
        launch(gpu, tile, left, Operand.of(weight.T.contiguous().T) if turn else right, bias, y, depth)

    kind = x.device, x.dtype, width, right.transposed, None if bias is None else bias.dtype
    if kind not in _compiled and not left.transposed:  # one row on each tile now, so that no later height compiles
        plans.setting(lambda: kind in _compiled)  # no plan may repeat that
        for tile in {choose(gpu, x.dtype, rows, width) for i in range(21) for rows in (2**i, 3 * 2**i)}:
            run(tile, y[:1])
        _compiled.add(kind)
    run(choose(gpu, x.dtype, height, width), y)


def launch(gpu: Gpu, tile: Tile, x: Operand, weight: Operand, bias: Tensor | None, y: Tensor, depth: int) -> None:
    height, width = y.shape
    mapped = tile.mapped and width % VECTOR == 0
    y_map = TensorDescriptor.from_tensor(y, [tile.rows, tile.columns]) if mapped else None
    tiles = tile.count(height, width)
    kernels.linear(
        (min(tiles, gpu.processors) if tile.persistent else tiles, 1, 1), y, bias, y_map, height, width, depth,
        *x.arguments(tile, tile.rows), *weight.arguments(tile, tile.columns), tile,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
