"""Turning plain states into a slot's form, and back. A block is one warpgroup, and takes half of a state."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._core.launch import Launcher
from isodelta._delta.history import Geometry
from isodelta._delta.hopper import states


def move(storage: Tensor, geometry: Geometry, slots: Tensor, plain: Tensor, inward: bool) -> None:
    """Between `plain[n]` and slot `slots[n]`. Outward, a negative slot gives zeros, and one past the end NaN."""
    count, v_heads = plain.shape[:2]
    convert_states(
        (2 * count * v_heads, 1, 1), storage, *storage.stride()[:2], len(storage), slots, slots.stride(0), v_heads,
        plain, *plain.stride(), inward, geometry.group, geometry.state_at, geometry.state_bytes,
        gl.bfloat16 if geometry.dtype is torch.bfloat16 else gl.float16, num_warps=4,
    )  # fmt: skip


@Launcher
@gluon.jit(do_not_specialize=range(10))
def convert_states(
    storage: gl.tensor, slot_stride: gl.int64, head_stride: gl.int64, slot_count: gl.int64, slots: gl.tensor,
    slots_stride: gl.int64, v_heads: gl.int32, plain: gl.tensor, plain_row: gl.int64, plain_head: gl.int64,
    KEY_STRIDE: gl.constexpr, VALUE_STRIDE: gl.constexpr, INWARD: gl.constexpr, GROUP: gl.constexpr,
    STATE_AT: gl.constexpr, STATE_BYTES: gl.constexpr, DTYPE: gl.constexpr,
) -> None:  # fmt: skip
    half, head, n = gl.program_id(0) % 2, gl.program_id(0) // 2 % v_heads, gl.program_id(0) // 2 // v_heads
    slot = gl.load(slots + n * slots_stride).to(gl.int64)
    at = storage.to(gl.int64) + slot * slot_stride + head // GROUP * head_stride + STATE_AT + head % GROUP * STATE_BYTES
    pool = states.Pool(plain, plain_row, plain_head, KEY_STRIDE, VALUE_STRIDE)
    exists = (slot >= 0) & (slot < slot_count)
    states.convert(pool, (n, head, half), at, exists, gl.where(slot < 0, 0.0, float("nan")), INWARD, DTYPE)
