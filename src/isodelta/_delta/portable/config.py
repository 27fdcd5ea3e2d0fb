"""How the kernels are cut into blocks.

On Hopper, a kernel's `wgmma` operands should all have one width: see `tiles.channels`.
"""

import functools
from dataclasses import dataclass

import torch
import triton

from isodelta._delta.call import TILE


@dataclass(frozen=True)
class Gpu:
    generation: int | None  # NVIDIA's major compute capability, or None for AMD
    shared_bytes: int  # the most that one block may use
    processors: int


@dataclass(frozen=True)
class Blocks:
    width: int  # value channels at a time
    warps: int
    stages: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Gpu(None if torch.version.hip else properties.major, shared_bytes, properties.multi_processor_count)


def prepare(gpu: Gpu, dtype: torch.dtype) -> dict[str, int]:
    """The compiler's options. Three blocks on an SM hide each other's waits, which is worth a few spills."""
    return {"num_stages": 1} | ({"maxnreg": 168} if gpu.generation and dtype != torch.float32 else {})


def registers(gpu: Gpu, dtype: torch.dtype, key_dim: int) -> dict[str, int]:
    """For a kernel that holds a state and may spill. Without a limit, ptxas can give up and use only 32 registers."""
    return {"maxnreg": 255} if gpu.generation and (dtype == torch.float32 or key_dim > 128) else {}


def level_stages(gpu: Gpu, dtype: torch.dtype) -> int:
    """For KDA's prepare."""
    return 2 if gpu.generation and dtype != torch.float32 else 1


@functools.cache
def serial(gpu: Gpu, dtype: torch.dtype, key_dim: int, value_dim: int, per_channel: bool) -> Blocks:
    """For a kernel that holds a state in registers."""
    wide = dtype == torch.float32
    width = min(32 if wide or key_dim > 128 else 64, max(16, triton.next_power_of_2(value_dim)))
    if wide or gpu.generation is None:
        return Blocks(width, 8 if wide else 4, 1)
    rows, triangles = (3, 1) if per_channel else (2, 2)
    tile_bytes = TILE * (rows * triton.cdiv(key_dim, 64) * 64 + width + triangles * TILE) * dtype.itemsize
    buffers = (gpu.shared_bytes - 2**14) // tile_bytes
    in_place = gpu.generation in (9, 10) and width == 64  # products read shared memory, which takes one more buffer
    return Blocks(width, 4, max(1, min(3, buffers + (not in_place))))


def chain(gpu: Gpu, dtype: torch.dtype, key_dim: int, value_dim: int, per_channel: bool, streams: int) -> Blocks:
    """With large states and a full GPU, wider blocks read the keys less often. On Hopper they give the same bits."""
    blocks = serial(gpu, dtype, key_dim, value_dim, per_channel)
    large = gpu.generation == 9 and dtype == torch.bfloat16 and key_dim > 128 and value_dim >= 256
    if large and not per_channel and streams * value_dim > 2 * blocks.width * gpu.processors:
        return Blocks(128, 8, 2)
    return blocks


def gradients(gpu: Gpu, dtype: torch.dtype, key_dim: int, value_dim: int, per_channel: bool) -> Blocks:
    """Where one block is all, two small ones on an SM are faster."""
    if dtype == torch.float32:
        return Blocks(32, 4, 1)
    if per_channel or gpu.generation is None or max(key_dim, value_dim) <= 64:
        return Blocks(64, 4, 2 if gpu.generation == 9 else 1)
    return Blocks(64, 8, 3 if gpu.generation == 9 else 1)


def key_width(gpu: Gpu, blocks: Blocks, key_dim: int) -> int:
    """The key channels that GDN's gradients take at a time. Two warpgroups get a part each, if that wastes none."""
    return 128 if gpu.generation == 9 and blocks.warps == 8 and triton.cdiv(key_dim, 64) % 2 == 0 else blocks.width
