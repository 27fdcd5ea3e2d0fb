"""The convolution on the cache's slots. A program takes one piece of one key head's channels."""

import dataclasses
import functools

import torch
import triton  # noqa: F401  # first, as in `_core.launch`
import triton.language as tl
from torch import Tensor

from isodelta._conv import gpu, stages
from isodelta._conv.call import Call
from isodelta._core import launch, rows
from isodelta._core.launch import Launcher
from isodelta._delta import cursors
from isodelta._delta.history import CONV_PIECE, Geometry, Requests
from isodelta.cache.gpu import requests
from isodelta.cache.gpu.requests import entry, typed


def conv(call: Call, batch: Requests, y: Tensor) -> None:
    x, geometry, cu_seqlens, sequences = call.x, batch.geometry, call.cu_seqlens, call.sequences
    _, tokens, channels = x.shape
    _, unit, located = rows.locate(x.shape, x)
    plan = _plan(geometry, channels, call.silu, unit, x.dtype)
    tiles = sequences * -(-tokens // plan.tile) if cu_seqlens is None else tokens // plan.tile + sequences + 2
    overlap = launch.from_hopper_on(x.device)
    convolve_slots(
        (tiles * plan.blocks, 1, 1), *located, call.weight.contiguous(),
        None if call.bias is None else call.bias.contiguous(), y, *requests.strided(cu_seqlens), sequences, tokens,
        *requests.arguments(batch), plan, geometry, overlap, num_warps=plan.warps,
    )  # fmt: skip


@functools.cache
def _plan(geometry: Geometry, channels: int, silu: bool, unit: int, dtype: torch.dtype) -> gpu.Plan:
    """A sequence of drafts alone must fit in one tile, since only the first can tell whether they are too many."""
    plain = gpu.plan_for(channels, geometry.conv_width, silu, unit, dtype)
    block = min(CONV_PIECE, rows.power_of_two(geometry.conv_channels))
    return dataclasses.replace(
        plain,
        block=block,
        blocks=channels // geometry.conv_channels * geometry.conv_pieces,
        warps=max(1, block * plain.warps // plain.block),
        tile=max(plain.tile, rows.power_of_two(geometry.max_drafts)),
    )


@Launcher
@requests.jit
def convolve_slots(
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64, weight: tl.tensor, bias: tl.tensor | None, y: tl.tensor,
    cu_seqlens: tl.tensor | None, cu_stride: tl.int64, sequences: tl.int64, tokens: tl.int64,
    storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64, heads: tl.int32,
    drafts: tl.int64, slots: tl.tensor, slots_stride: tl.int64, each_drafts: tl.tensor | None, drafts_stride: tl.int64,
    positions: tl.tensor | None, positions_stride: tl.int64, targets: tl.tensor | None, targets_stride: tl.int64,
    PLAN: tl.constexpr, GEOMETRY: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence's first tile is the only one to use its slot's rows and counts, so that one also writes them."""
    K: tl.constexpr = GEOMETRY.key_dim
    OWN: tl.constexpr = GEOMETRY.conv_channels
    ROWS: tl.constexpr = GEOMETRY.conv_rows
    LAG: tl.constexpr = PLAN.width - 1
    dtype: tl.constexpr = x.dtype.element_ty
    if OVERLAP:  # `extend` comes next, and can prefetch its slots meanwhile
        tl.extra.cuda.gdc_launch_dependents()
    tile, share = (tl.program_id(0) // PLAN.blocks).to(tl.int64), tl.program_id(0) % PLAN.blocks
    head, piece = share // GEOMETRY.conv_pieces, share % GEOMETRY.conv_pieces
    own = piece * PLAN.block + tl.arange(0, PLAN.block)
    # The sum is made here, since Triton 3.8 drops a hint on the result of a call.
    channel, inside = own + requests.conv_shift(own, head, heads, GEOMETRY), own < OWN
    RUN: tl.constexpr = min(K & -K, OWN & -OWN, PLAN.block)  # channels that are sure to stay neighbours
    channel = tl.max_contiguous(tl.multiple_of(channel, RUN), RUN)
    sequence, batch, start, length, first, fault = stages.find(tile, cu_seqlens, cu_stride, sequences, tokens, PLAN)

    # The request.
    live, leads = (sequence >= 0) & (sequence < sequences) & ~fault & (first < length), first == 0
    slot = entry(slots, slots_stride, sequence, live, -1)
    drafts = entry(each_drafts, drafts_stride, sequence, live, drafts)
    position = entry(positions, positions_stride, sequence, live & leads, 0)
    target = entry(targets, targets_stride, sequence, live & leads, -1)
    x += (start * x_step + batch * x_gap) * PLAN.unit + channel
    step = x_step * PLAN.unit
    opening = tl.load(x, inside & live & leads)  # a decode's one row arrives while the slot is looked up
    live &= slot >= 0
    block = storage + (slot * slot_stride + head * head_stride) * 16
    found = requests.load_cursor(block, GEOMETRY.group + piece, live & (slot < slot_count))
    before = (tl.where(leads, found[0], 0), tl.where(leads, found[1], 0), tl.where(leads, found[2], 0), found[3])
    refused, after = cursors.admit(
        before, GEOMETRY.stamp, slot, slot_count, length, drafts, position, target, GEOMETRY.max_drafts
    )
    fault |= live & refused
    live &= ~fault
    wanted, stored = inside & live, before[0] + before[1]

    ring = typed(block + GEOMETRY.conv_at, dtype) + own
    taps, base = stages.load_filter(weight, bias, channel, inside & (first < length), PLAN)
    history = stages.load_history(x, step, first, wanted, None, 0, live, PLAN)
    if leads:
        history = ()
        for i in tl.static_range(LAG):
            history += (tl.load(ring + (stored + (ROWS - LAG + i)) % ROWS * OWN, wanted, 0.0),)
        if live & (target >= 0):
            other = storage + (target * slot_stride + head * head_stride) * 16
            for i in tl.static_range(LAG):
                token = position - LAG + i
                old = tl.load(ring + token % ROWS * OWN, inside & (token < stored))
                row = tl.where(token < stored, old, tl.load(x + (token - stored) * step, inside & (token >= stored)))
                tl.store(typed(other + GEOMETRY.conv_at, dtype) + own + token % ROWS * OWN, row, inside)
            requests.store_cursor(other, GEOMETRY.group + piece, requests.snapshot_cursor(position, after), live)

    y += start * PLAN.channels + channel
    base = tl.where(live, base, stages.filler(fault))
    stages.walk(x, step, y, first, tl.minimum(first + PLAN.tile, length), history, taps, base, wanted, inside, PLAN)
    if leads & live:
        tl.debug_barrier()  # the thread that overwrites a value need not be the one that read it
        requests.store_cursor(block, GEOMETRY.group + piece, after, live)
        tl.store(ring + stored % ROWS * OWN, opening, inside & (length <= LAG + drafts))
        for new in range(tl.maximum(length - (LAG + drafts), 1), length):
            tl.store(ring + (stored + tl.cast(new, tl.int32)) % ROWS * OWN, tl.load(x + new * step, inside), inside)
