"""Bookkeeping in all layers at once. It moves cursors and bytes, and computes nothing."""

import functools

import torch
import triton  # noqa: F401  # first, as in `_core.launch`
import triton.language as tl
from torch import Tensor

from isodelta._core import launch, rows
from isodelta._core.launch import Launcher
from isodelta._delta import cursors
from isodelta._delta.history import Geometry
from isodelta.cache.gpu import requests
from isodelta.cache.gpu.requests import entry, outer_strides, strided, typed

CURSORS = 128  # in a program of `commit`, unless one sequence has more
SPOILT = tl.constexpr(-1)  # no format's stamp
UNITS = 2048  # of 16 bytes, which a program of `copy` holds
MOST_PAIRS = 2**15  # for that kernel, which takes minutes to compile for more, and then fails to


def commit(
    storage: Tensor, geometry: Geometry, slots: Tensor, counts: Tensor, positions: Tensor | None, targets: Tensor | None
) -> None:
    layers, slot_count, heads, _ = storage.shape
    indices = [x for i in (slots, counts, positions, targets) for x in strided(i)]
    columns = rows.power_of_two(layers * geometry.cursors)
    lanes, overlap = min(max(CURSORS // columns, 1), 32), launch.from_hopper_on(storage.device)
    move_cursors(
        (-(-len(slots) // lanes) * heads * (1 if targets is None else layers), 1, 1), storage, *outer_strides(storage),
        slot_count, heads, layers, len(slots), *indices, lanes, columns, geometry, overlap, num_warps=4,
        **({"launch_pdl": True} if overlap else {}),
    )  # fmt: skip


def reset(storage: Tensor, slots: Tensor) -> None:
    layers, slot_count, heads, size = storage.shape
    clear_blocks(
        (len(slots) * layers * heads, 1, 1), storage, *outer_strides(storage), slot_count, heads, layers,
        *strided(slots), size, num_warps=8,
    )  # fmt: skip


def copy(storage: Tensor, source: Tensor, target: Tensor) -> None:
    layers, slot_count, heads, size = storage.shape
    if len(source) > MOST_PAIRS:
        return _copy_through_scratch(storage, source.long(), target.long())
    pairs = rows.power_of_two(len(source))
    units = max(UNITS, pairs)
    chunks = -(-size // 16 // (units // pairs))
    exchange(
        (min(layers * heads * chunks * len(source), _resident(storage.device)), 1, 1), storage, *outer_strides(storage),
        slot_count, heads, layers, len(source), *strided(source), *strided(target), units // pairs, chunks, size, units,
        num_warps=8,
    )  # fmt: skip


@torch.inference_mode()  # the storage may have been allocated in this mode
def _copy_through_scratch(storage: Tensor, source: Tensor, target: Tensor) -> None:
    """Leaving out a pair would take a sync. So it repeats a live one or, if there is none, copies slot 0 to itself."""
    live = (torch.minimum(source, target) >= 0) & (torch.maximum(source, target) < storage.shape[1])
    chosen = torch.where(live, torch.arange(len(live), device=live.device), live.int().argmax())
    source, target = (x.where(live, 0)[chosen] for x in (source, target))
    if storage.shape[1]:
        storage[:, target] = storage[:, source]


@functools.cache
def _resident(device: torch.device) -> int:
    return 4 * (torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1)


@Launcher
@requests.jit
def move_cursors(
    storage: tl.tensor, layer_stride: tl.int64, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64,
    heads: tl.int32, layers: tl.int32, sequences: tl.int32, slots: tl.tensor, slots_stride: tl.int64, counts: tl.tensor,
    counts_stride: tl.int64, positions: tl.tensor | None, positions_stride: tl.int64, targets: tl.tensor | None,
    targets_stride: tl.int64, LANES: tl.constexpr, COLUMNS: tl.constexpr, GEOMETRY: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of several sequences in all layers, so it sees whether their cursors agree.

    With snapshots there is such a program for each layer, whose bytes it copies.
    """
    groups = tl.cdiv(sequences, LANES)
    head, own_layer = tl.program_id(0) // groups % heads, tl.program_id(0) // groups // heads
    lane, column = tl.arange(0, LANES)[:, None], tl.arange(0, COLUMNS)[None, :]
    n, layer, index = tl.program_id(0) % groups * LANES + lane, column // GEOMETRY.cursors, column % GEOMETRY.cursors
    storage += head * head_stride * 16
    if OVERLAP:  # the launch overlaps the end of the kernel before it
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    slot = entry(slots, slots_stride, n, n < sequences, -1)
    count = entry(counts, counts_stride, n, n < sequences, 0)
    position = entry(positions, positions_stride, n, n < sequences, 0)
    target = entry(targets, targets_stride, n, n < sequences, -1)

    # A request that no cursor can follow is skipped. Otherwise one that is in use must follow, or be spoilt.
    wanted = (slot >= 0) & (slot < slot_count) & ((own_layer == 0) | (target >= 0)) & (layer < layers)
    blocks = storage + (slot * slot_stride + layer * layer_stride) * 16
    before = requests.load_cursor(blocks, index, wanted)
    length, pending, folded, stamp = before
    follows = wanted & cursors.is_sound(before, GEOMETRY.stamp, GEOMETRY.max_drafts) & (count >= 0) & (count <= pending)
    follows &= ~cursors.misses(length, length + count, slot, slot_count, position, target)
    taken = tl.max(follows.to(tl.int32), 1, keep_dims=True) != 0
    stamp = tl.where(follows | ((length | pending) == 0), stamp, SPOILT)
    length, pending = tl.where(follows, length + count, length), tl.where(follows, 0, pending)
    tl.debug_barrier()  # the thread that overwrites a cursor need not be the only one that read it

    writes = taken
    if targets is not None:  # of a snapshot's programs, the last to have read the cursors moves them
        left = taken & (target >= 0)
        ticket = typed(storage + slot * slot_stride * 16 + GEOMETRY.spare_at, tl.int32)
        writes &= tl.where(left, tl.atomic_add(ticket, 1, left) % layers == layers - 1, True)
        tl.atomic_add(ticket, -layers, left & writes)
    requests.store_cursor(blocks, index, (length, pending, folded, stamp), wanted & writes)
    if GEOMETRY.path == "hopper":
        tl.store(typed(blocks + GEOMETRY.spare_at, tl.int32) + 1, length, wanted & writes & (index == 0))

    if targets is not None:
        storage += own_layer * layer_stride * 16
        copied = (tl.where(follows, position, length), pending, folded, stamp)
        requests.store_cursor(storage + target * slot_stride * 16, index, copied, left & (layer == own_layer))
        while tl.max(left.to(tl.int32)) != 0:
            chosen = lane == tl.min(tl.where(left, lane, LANES))
            left &= ~chosen
            source = storage + tl.sum(tl.where(chosen, slot, 0)) * slot_stride * 16 + GEOMETRY.conv_at
            other = storage + tl.sum(tl.where(chosen, target, 0)) * slot_stride * 16 + GEOMETRY.conv_at
            requests.move_bytes(other, source, GEOMETRY.spare_at - GEOMETRY.conv_at)


@Launcher
@requests.jit
def clear_blocks(
    storage: tl.tensor, layer_stride: tl.int64, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64,
    heads: tl.int32, layers: tl.int32, slots: tl.tensor, slots_stride: tl.int64, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + block // heads // layers * slots_stride).to(tl.int64)
    if (slot >= 0) & (slot < slot_count):
        storage += (block // heads % layers * layer_stride + slot * slot_stride + block % heads * head_stride) * 16
        requests.move_bytes(storage, None, SIZE)


@Launcher
@requests.jit
def exchange(
    storage: tl.tensor, layer_stride: tl.int64, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64,
    heads: tl.int32, layers: tl.int32, pairs: tl.int32, source: tl.tensor, source_stride: tl.int64, target: tl.tensor,
    target_stride: tl.int64, width: tl.int32, chunks: tl.int32, SIZE: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds the same `width` units of every source before it writes one. So slots may even swap."""
    i = tl.arange(0, UNITS)[:, None]
    n, unit, word = i // width, i % width, tl.arange(0, 4)[None, :]
    origin, goal = entry(source, source_stride, n, n < pairs, -1), entry(target, target_stride, n, n < pairs, -1)
    live = (tl.minimum(origin, goal) >= 0) & (tl.maximum(origin, goal) < slot_count)
    origin, goal = origin * slot_stride + unit, goal * slot_stride + unit
    total = layers.to(tl.int64) * heads * chunks * tl.max(live.to(tl.int32))
    for job in range(tl.program_id(0).to(tl.int64), total, tl.num_programs(0)):
        block, first = job // chunks, job % chunks * width
        at = typed(storage, tl.int32) + (block // heads * layer_stride + block % heads * head_stride + first) * 4
        wanted = live & (unit < SIZE // 16 - first)
        words = tl.load(at + (origin * 4 + word), wanted)
        tl.debug_barrier()
        tl.store(at + (goal * 4 + word), words, wanted)
