"""Tiling and launching the convolution's kernels. Of all results, only the filter's gradients depend on tiles."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isodelta._conv import kernels
from isodelta._conv.call import Call, Pool
from isodelta._core import launch, rows, shares


@dataclass(frozen=True, eq=False)  # made once each, and hashed by identity at every launch
class Plan:
    """What a kernel is compiled for. A program takes `tile` tokens of `span` channels, loading `group` at a time.

    The backward may `fold` a tile into parts. Their channels then lie side by side, as if in one wider row.
    """

    channels: int
    width: int
    padded_width: int
    silu: bool
    unit: int  # see `rows.locate`
    block: int  # a power of two that holds the span
    span: int
    blocks: int
    warps: int
    tile: int
    group: int
    fold: int
    merged: bool  # a program holds several parts of a channel, and adds up their shares of the filter's gradient
    skewed: bool  # rows start inside lines of the cache


def _tiling(channels: int, each: int, warps: int, *others: tuple[int, int]) -> tuple[int, int]:
    """A program's span and warps. Threads without a channel cost as much as the others, so there are few."""
    choices = [(32 * each * n, n) for n in (4, 2, 1) if n <= warps]
    choices[1:1] = others
    span, warps = min(choices, key=lambda choice: max(-channels % choice[0], channels // 8))
    return min(rows.power_of_two(channels), span), warps


@functools.cache
def plan_for(channels: int, width: int, silu: bool, unit: int, dtype: torch.dtype, backward: bool = False) -> Plan:
    light = dtype.itemsize == 2 and width <= 4  # which leaves registers for more channels in a thread
    skewed, fold = channels * dtype.itemsize % 128 != 0, 1
    if backward:  # which overruns each part by W - 1 tokens. Long ones leave processors idle at the end
        if skewed:
            fold = next(n for n in itertools.count(1) if -n * channels % 256 <= n * channels / 8)
        span, warps = _tiling(fold * channels, 2, 4)
        tile = fold * ((128 if fold * channels > 256 else 256) - (width - 1))
        group = 16 if light and channels <= 2**19 else 8  # the widest have few tokens, and a last group wastes work
    else:
        each = (8 if unit == 2 and channels > 512 else 4) if light else 2
        threes, group = ([(384, 4), (192, 2)], 8) if light and unit == 1 else ([], 16)
        span, warps = _tiling(channels, each, {1: 2, 2: 1}.get(unit, 4), *threes)
        tile = 64 if channels > 2**19 else 16 if width <= 4 else 32  # L2 cannot keep the widest for the next tile
    sizes = rows.power_of_two(span), span, -(-fold * channels // span), warps, tile, group, fold
    merged = fold > 1 and channels < span
    return Plan(channels, width, rows.power_of_two(width), silu, unit, *sizes, merged, skewed)


def _prepare(call: Call, *others: Tensor, backward: bool = False) -> tuple[Plan, int, list[Any], tuple[Any, ...]]:
    """The plan, the number of tiles, and the arguments for the inputs and filter, and for the sequences."""
    x, weight, bias, cu_seqlens, sequences = call.x, call.weight, call.bias, call.cu_seqlens, call.sequences
    _, tokens, channels = shape = x.shape
    _, unit, inputs = rows.locate(shape, *others, x)
    plan = plan_for(channels, weight.shape[1], call.silu, unit, x.dtype, backward)
    inputs += (weight.contiguous(), None if bias is None else bias.contiguous())
    if cu_seqlens is None:
        return plan, sequences * (-(-tokens // plan.tile) or 1), inputs, (None, 0, sequences, tokens)
    return plan, tokens // plan.tile + sequences + 2, inputs, (cu_seqlens, cu_seqlens.stride(0), sequences, tokens)


def _strided(x: Tensor | None, rank: int) -> tuple[Any, ...]:
    return (None,) + (0,) * rank if x is None else (x, *x.stride())


def forward(call: Call, initial: Tensor | None, y: Tensor, final: Tensor | None) -> None:
    plan, tiles, inputs, packing = _prepare(call)
    kernels.forward(
        (tiles * plan.blocks, 1, 1), *inputs, y, *packing, *_strided(initial, 3), final, plan, num_warps=plan.warps
    )


def forward_on_pool(call: Call, pool: Pool, y: Tensor) -> None:
    plan, tiles, inputs, packing = _prepare(call, y)
    slots, _, columns = pool.states.shape
    tree = [None if x is None else x.contiguous() for x in (pool.children, pool.siblings, pool.parents)]
    kernels.forward_on_pool(
        (tiles * plan.blocks, 1, 1), *inputs, *packing, *_strided(pool.states, 3), slots, columns,
        *_strided(pool.slots, 1), pool.null_slot, *_strided(pool.has_state, 1), *_strided(pool.accepted, 1),
        *_strided(pool.windows, 4), 0 if pool.windows is None else pool.windows.shape[0],
        *_strided(pool.window_slots, 1), *tree, plan, num_warps=plan.warps,
    )  # fmt: skip
    if pool.parents is not None and tree[2] is not None and tree[2] is not pool.parents:
        pool.parents.copy_(tree[2])


def backward(
    call: Call, initial: Tensor | None, dy: Tensor, dfinal: Tensor | None,
    dx: Tensor, dinitial: Tensor | None, dfilter: Tensor,
) -> None:  # fmt: skip
    plan, tiles, inputs, packing = _prepare(call, dy, backward=True)
    pitch = -(-dfilter.numel() // 16) * 16  # for the sum's wide loads
    parts = dfilter.new_empty((tiles * (plan.blocks if plan.merged else plan.fold), pitch), dtype=torch.float32)
    if dinitial is not None and call.cu_seqlens is not None:
        dinitial.fill_(torch.nan)  # stays where the offsets are at fault
    dfinal = None if dfinal is None else dfinal.contiguous()
    limit = {"maxnreg": 128 if plan.unit > 1 else 168} if plan.group == 16 and launch.from_hopper_on(dx.device) else {}
    dense = plan.fold > 1 and inputs[1] == inputs[4] == plan.channels // plan.unit
    kernels.backward(
        (tiles * plan.blocks, 1, 1), *inputs, *packing, *_strided(initial, 3), dfinal, dx, dinitial, dfilter,
        parts, pitch // 16, plan, dense, num_warps=plan.warps, **limit,
    )  # fmt: skip
    if (tiles, plan.fold) != (1, 1):
        shares.add(parts, dfilter, 8 if plan.channels <= 400 else 32 if plan.channels <= 16384 else 512)
