"""Moving states in and out of the slots of the portable path, which hold them as fp32 [V, K]."""

import triton  # noqa: F401  # first, as in `_core.launch`
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta.history import Geometry
from isodelta._delta.portable import states
from isodelta.cache.gpu import requests
from isodelta.cache.gpu.requests import typed

WIDTH = tl.constexpr(32)  # value channels in a program


def move(storage: Tensor, geometry: Geometry, slots: Tensor, plain: Tensor, inward: bool) -> None:
    """Between `plain[n]` and slot `slots[n]`. Outward, a negative slot gives zeros, and one past the end NaN."""
    count, v_heads, _, value_dim = plain.shape
    move_states(
        (count * v_heads * -(-value_dim // WIDTH.value), 1, 1), storage, *requests.outer_strides(storage), len(storage),
        *requests.strided(slots), v_heads, plain, *plain.stride(), inward, geometry,
    )  # fmt: skip


@Launcher
@requests.jit
def move_states(
    storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64, slots: tl.tensor,
    slots_stride: tl.int64, v_heads: tl.int32, plain: tl.tensor, plain_row: tl.tensor, plain_head: tl.tensor,
    plain_key: tl.tensor, plain_value: tl.tensor, INWARD: tl.constexpr, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """The strides of `plain` are left to Triton's specialisation, which finds how wide an access may be."""
    K: tl.constexpr = GEOMETRY.key_dim
    V: tl.constexpr = GEOMETRY.value_dim
    n, head, value = states.share(tl.program_id(0), v_heads, V, WIDTH)
    slot = tl.load(slots + n * slots_stride).to(tl.int64)
    storage += (slot * slot_stride + head // GEOMETRY.group * head_stride) * 16 + GEOMETRY.state_at
    own = typed(storage + head % GEOMETRY.group * GEOMETRY.state_bytes, tl.float32)
    plain += n * plain_row + head * plain_head
    strides = plain_key, plain_value
    exists, state = (slot >= 0) & (slot < slot_count), states.constant(tl.where(slot < 0, 0.0, float("nan")), K, WIDTH)
    if INWARD:
        state = states.load(plain, strides, exists, value, state, K, V)
        states.store(own, (1, K), exists, value, state, K, V)
    else:
        state = states.load(own, (1, K), exists, value, state, K, V)
        states.store(plain, strides, True, value, state, K, V)
