"""Block sizes. Those that affect the bits depend on the device, the dtype and the head sizes alone."""

import functools
from dataclasses import dataclass

import torch
import triton

from isodelta._delta.call import TILE


@dataclass(frozen=True)
class Gpu:
    amd: bool
    shared_bytes: int  # the most that one block may use


@dataclass(frozen=True)
class Chain:
    block_v: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Config:
    prepare_options: dict[str, int]
    chain: Chain
    sweeps: Chain
    gradient_blocks: tuple[int, int]
    gradient_warps: int
    gradient_stages: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Gpu(torch.version.hip is not None, properties["max_shared_mem"])


def _block(size: int, most: int) -> int:
    return min(most, max(16, triton.next_power_of_2(size)))


@functools.cache
def choose(gpu: Gpu, dtype: torch.dtype, key_dim: int, value_dim: int) -> Config:
    wide = dtype == torch.float32
    block_v = _block(value_dim, 64)
    stage_bytes = TILE * (2 * triton.cdiv(key_dim, 32) * 32 + block_v + 2 * TILE) * dtype.itemsize
    stages = 1 if wide or gpu.amd else max(1, min(3, (gpu.shared_bytes - 2**15) // stage_bytes))
    chain = Chain(_block(value_dim, 32), 8, 1) if wide else Chain(block_v, 4, stages)
    options = {} if wide or gpu.amd else {"maxnreg": 168}
    blocks = (_block(key_dim, 32 if wide else 64), _block(value_dim, 32 if wide else 64))
    return Config(options, chain, chain, blocks, 4, 1)
