"""Offsets and slots, checked on the device and turned into two tables. No other kernel reads them.

`sequences` has a record for each sequence, then one for the rows before the first and one for those after the last:
its row of the batch, start, length, state to read, state to write or -1, and what to do with its rows.
`tiles` has one for each entry of the checkpoint table (see `Call`): its row, start and tokens, which may be 0.
"""

import triton
import triton.language as tl

from isodelta._core.tiles import follow
from isodelta._delta.portable.tiles import TILE

SEQUENCE_FIELDS, TILE_FIELDS = tl.constexpr(6), tl.constexpr(3)
COMPUTE, FILL_ZERO, FILL_NAN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
BLOCK = tl.constexpr(256)


@triton.jit
def _entry(table: tl.tensor | None, stride: int, i: tl.tensor, mask: tl.tensor, default: tl.tensor) -> tl.tensor:
    if table is not None:
        default = tl.load(table + i * stride, mask, 0).to(tl.int64)
    return default


@triton.jit
def _narrow(spans: tl.tensor | None, i: tl.tensor, mask: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tuple:
    if spans is not None:
        start, end = start + tl.load(spans + 2 * i, mask, 0), start + tl.load(spans + 2 * i + 1, mask, 0)
    return start, end


@triton.jit
def count_good(offsets: tl.tensor, stride: int, count: int, length: int) -> tl.tensor:
    """The sequences before the first whose offsets are negative, fall or pass the end."""
    good = tl.zeros([BLOCK], tl.int64) + count
    for first in range(0, count, BLOCK):
        n = first + tl.arange(0, BLOCK).to(tl.int64)
        start = tl.load(offsets + n * stride, n < count, 0)
        end = tl.load(offsets + (n + 1) * stride, n < count, 0)
        good = tl.where((start < 0) | (end < start) | (end > length), tl.minimum(good, n), good)
    return tl.min(good, 0)


@triton.jit(do_not_specialize=range(14))
def plan(
    sequences: tl.tensor,
    tiles: tl.tensor,
    offsets: tl.tensor | None,
    sources: tl.tensor | None,
    targets: tl.tensor | None,
    spans: tl.tensor | None,
    offset_stride: tl.int64,
    source_stride: tl.int64,
    target_stride: tl.int64,
    source_count: tl.int64,
    target_count: tl.int64,
    count: tl.int64,
    length: tl.int64,
    tile_count: tl.int64,
) -> None:
    """Each lane writes record i of both tables."""
    follow()
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    zero = tl.zeros([BLOCK], tl.int64)
    good = count
    if offsets is not None:
        good = count_good(offsets, offset_stride, count, length)
    live = i < good

    # Positions count tokens in the flattened batch.
    start = _entry(offsets, offset_stride, i, live, i * length)
    end = _entry(offsets, offset_stride, i + 1, live, start + length)
    start, end = _narrow(spans, i, live, start, end)
    source = _entry(sources, source_stride, i, live, i)
    target = _entry(targets, target_stride, i, live, i)
    task = tl.where(source < 0, FILL_ZERO, COMPUTE)
    task = tl.where((source >= 0) & ((source >= source_count) | (target >= target_count)), FILL_NAN, task)
    task = tl.where(live, task, FILL_NAN)
    target = tl.where(task == COMPUTE, target, -1)
    if targets is None:
        target = tl.where(~live & (i < count), i, target)
    row = tl.where(live, i, 0)
    if offsets is None:
        start, end = tl.where(live, start - i * length, zero), tl.where(live, end - i * length, zero)
    else:
        row = zero
        lead = tl.load(offsets, good > 0, 0).to(tl.int64)
        tail = tl.load(offsets + good * offset_stride, good > 0, 0).to(tl.int64)
        start = tl.where(i == count + 1, tail, start)
        end = tl.where(i == count, lead, tl.where(i == count + 1, length, end))
        task = tl.where((i == count) | ((i == count + 1) & (good == count)), FILL_ZERO, task)
    record = (row, start, end - start, source, target, task)
    for field in tl.static_range(SEQUENCE_FIELDS):
        tl.store(sequences + i * SEQUENCE_FIELDS + field, record[field], i < count + 2)

    # Bisect for the last sequence whose first tile is at most i.
    owner, span = zero, good
    while span > 1:
        middle = owner + span // 2
        start = _entry(offsets, offset_stride, middle, middle < good, middle * length)
        start, _ = _narrow(spans, middle, middle < good, start, start)
        owner = tl.where(start // TILE + middle <= i, middle, owner)
        span -= span // 2
    start = _entry(offsets, offset_stride, owner, owner < good, owner * length)
    end = _entry(offsets, offset_stride, owner + 1, owner < good, start + length)
    start, end = _narrow(spans, owner, owner < good, start, end)
    first = start + (i - start // TILE - owner) * TILE
    tokens = tl.where(first < start, 0, tl.maximum(0, tl.minimum(end - first, TILE)))
    if offsets is not None:
        owner = zero
    tile = (owner, first - owner * length, tokens)
    for field in tl.static_range(TILE_FIELDS):
        tl.store(tiles + i * TILE_FIELDS + field, tile[field], i < tile_count)


@triton.jit
def load_sequence(sequences: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, ...]:
    at = sequences + n * SEQUENCE_FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def load_tile(tiles: tl.tensor, i: tl.tensor) -> tuple[tl.tensor, ...]:
    at = tiles + i * TILE_FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2).to(tl.int32)


@triton.jit
def filler(task: tl.tensor) -> tl.tensor:
    return tl.where(task == FILL_NAN, float("nan"), 0.0)
