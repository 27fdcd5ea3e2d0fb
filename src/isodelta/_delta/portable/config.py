"""Block sizes. They depend on the device, the dtype and the head sizes alone."""

import functools
from dataclasses import dataclass

import torch
import triton


@dataclass(frozen=True)
class Gpu:
    amd: bool
    shared_bytes: int  # the most that one block may use


@dataclass(frozen=True)
class Config:
    precision: str  # of products of fp32 operands
    block_k: int
    block_v: int
    warps: int  # of the chain
    stages: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Gpu(torch.version.hip is not None, properties["max_shared_mem"])


@functools.cache
def choose(gpu: Gpu, dtype: torch.dtype, key_dim: int, value_dim: int) -> Config:
    block_k = min(64, max(16, triton.next_power_of_2(key_dim)))
    block_v = min(64, max(16, triton.next_power_of_2(value_dim)))
    stage_bytes = 64 * (2 * triton.cdiv(key_dim, 32) * 32 + block_v + 128) * dtype.itemsize
    stages = 1 if dtype == torch.float32 or gpu.amd else max(1, min(3, (gpu.shared_bytes - 2**15) // stage_bytes))
    return Config("ieee" if gpu.amd else "tf32x3", block_k, block_v, 4, stages)
