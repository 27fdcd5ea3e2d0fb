"""The backward of norm, scale and rotation in one pass, tiled as the norm's so that it has the same bits."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from isodelta._core import launch, rows
from isodelta._core.launch import Launcher
from isodelta._norm import gpu as norm
from isodelta._norm import memory, stages, tiling
from isodelta._rope import gpu as rope
from isodelta._rope import kernels as rotation


@triton.jit
def _narrow(digits: tl.tuple) -> tl.tuple:
    narrow: tl.tuple = ()
    for i in tl.static_range(len(digits)):
        narrow += (digits[i].to(tl.int32),)
    return narrow


@triton.jit
def _add(at: tl.tuple, stride: tl.tuple, sizes: tl.tuple) -> tl.tuple:
    """The sum of two positions, which spares the loop their divisions."""
    digits: tl.tuple = ()
    carry = 0
    for i in tl.static_range(len(at)):
        digit = at[i] + stride[i] + carry
        carry = (digit >= sizes[i]).to(tl.int32)
        digits += (digit - carry * sizes[i],)
    return digits


@Launcher
@triton.jit(
    do_not_specialize=("dy_step", "dy_gap", "x_step", "x_gap", "count", "group", "frames", "height", "width", "heads")
)
def rotate_backward(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64, x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    cos_t: tl.tensor, sin_t: tl.tensor, cos_h: tl.tensor, sin_h: tl.tensor, cos_w: tl.tensor, sin_w: tl.tensor,
    weight: tl.tensor, dx: tl.tensor, shares: tl.tensor,
    count: tl.int64, group: tl.int64, frames: tl.int64, height: tl.int64, width: tl.int64, heads: tl.int64,
    divisor: float, eps: float, q_scale: float | None, NORM: tl.constexpr, ROPE: tl.constexpr,
) -> None:  # fmt: skip
    gradients, inputs = (dy, dy_step, dy_gap, group), (x, x_step, x_gap, group)
    tables, sizes = (cos_t, sin_t, cos_h, sin_h, cos_w, sin_w), (heads, width, height, frames)
    lane, lanes = tl.program_id(0), tl.num_programs(0)
    factors = memory.factors(weight, 0, NORM)
    share = tl.full((NORM.rows, NORM.block), 0.0, tl.float32)
    at = _narrow(rotation.position(lane.to(tl.int64) * NORM.rows + tl.arange(0, NORM.rows)[:, None], sizes))
    stride = _narrow(rotation.position(lanes.to(tl.int64) * NORM.rows, sizes))
    for tile in tl.range(lane, (count + NORM.rows - 1) // NORM.rows, lanes, num_stages=1):
        where = memory.place(tile, 0, count, NORM)
        gradient, values = memory.load(gradients, where, NORM), memory.load(inputs, where, NORM)
        memory.prefetch(gradients, tile + NORM.ahead * lanes, 0, count, NORM)
        memory.prefetch(inputs, tile + NORM.ahead * lanes, 0, count, NORM)
        cos, sin = rotation.angles(tables, at, tl.arange(0, ROPE.block // 2)[None, :], ROPE)
        at = _add(at, stride, _narrow(sizes))

        gradient = rotation.turn(gradient.to(dx.dtype.element_ty), cos, sin, None, 0, divisor, eps, q_scale, ROPE)
        gradient = tl.where(where[3], gradient.to(tl.float32), 0.0)
        scale = tl.where(where[2], stages.scale(stages.row_sums(values, values, NORM), divisor, eps, NORM), 0.0)
        unit, dunit = values * scale, gradient * factors
        share = tl.fma(gradient, unit, share)
        total = stages.row_sums(dunit, unit, NORM)
        memory.store(dx, stages.input_gradient(unit, dunit, total, scale, divisor), where, NORM)
    stages.store_share(shares, share, lane, 0, NORM)


@functools.cache
def _plan(channels: int, unit: int, dense: bool, dtype: torch.dtype, device: torch.device) -> tiling.Plan:
    plan = tiling.backward("rms", False, channels, unit, dense, dtype, device)
    recent = launch.from_hopper_on(device)
    ahead = 1 if recent and dense else 0
    return dataclasses.replace(plan, dense=dense, ahead=ahead, registers=128 if recent else 0)


def backward(
    dy: Tensor, x: Tensor, tables: Sequence[Tensor], weight: Tensor, eps: float, q_scale: float | None
) -> tuple[Tensor, Tensor]:
    """The gradients of x, which is q or k, and of its weight."""
    channels, count = x.shape[5], x.shape[:5].numel()
    group, unit, inputs = rows.locate(x.shape, dy, x)
    plan = _plan(channels, unit, norm.dense(*inputs[::3]), x.dtype, x.device)
    turning = rope.plan_for(tables[0].shape[1], tables[2].shape[1], channels, unit, True)
    lanes = min(triton.cdiv(count, plan.rows), plan.lanes)
    dx, dweight, shares = rows.fresh(x), rows.fresh(weight), norm.new_shares(x, lanes, plan)
    rotate_backward(
        (lanes, 1, 1), *inputs, *(constant.contiguous() for constant in (*tables, weight)), dx, shares,
        count, group, *x.shape[1:5], float(channels), eps, q_scale, plan, turning, **plan.options,
    )  # fmt: skip
    norm.add_shares(shares, dweight)
    return dx, dweight
