"""`extend` on any GPU: each slot's open rows go through the portable forward again, followed by the new ones.

`gather` lays both out in scratch memory, and `scatter` returns the new outputs and stores the rows that stay open.
Each key head of a request becomes a sequence of its own, a stream, so that the forward can use the states where they
lie. A stream has room for its tokens and a full slot of rows, which fixes its place whatever the other slots hold.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from isodelta._conv import stages
from isodelta._core.launch import Launcher
from isodelta._delta import cursors, gates
from isodelta._delta.call import Call, GateForm
from isodelta._delta.history import Extend, Requests
from isodelta._delta.portable import forward, tiles
from isodelta._delta.portable.tiles import TILE
from isodelta.cache import blocks
from isodelta.cache.gpu import requests
from isodelta.cache.gpu.requests import entry, typed

# A stream's record. The forward reads the first three fields; `STORED` is negative for a request that is not served.
OFFSET, TOKENS, STATE, STORED, FOLDED, LENGTH, PENDING, TARGET, POSITION, FIELDS = map(tl.constexpr, range(10))
NO_REQUEST, REFUSED = tl.constexpr(-1), tl.constexpr(-2)


@dataclass(frozen=True)
class _Tiling:
    """For `stages.find`."""

    tile: int


_TILING = _Tiling(TILE.value)


def extend(job: Extend) -> None:
    call, batch, geometry = job.call, job.requests, job.requests.geometry
    (rows, length, heads, key_dim), group, sequences = call.q.shape, geometry.group, call.sequences
    if rows * length == 0:
        return
    q, k, v = map(forward.readable, (call.q, call.k, call.v))
    out = call.out if forward.addressable(call.out) else call.out.new_empty(call.out.shape)
    streams, size = sequences * heads, (rows * length + sequences * geometry.rows) * heads
    records = q.new_empty((streams + 1, FIELDS.value), dtype=torch.int64)
    marks = records.new_empty(size // TILE.value + streams)
    all_q, all_k = (q.new_empty(1, size, 1, key_dim) for _ in range(2))
    all_v, all_out = (q.new_empty(1, size, group, geometry.value_dim) for _ in range(2))
    all_gates = q.new_empty((1, size, group, geometry.gate_width), dtype=torch.float32)
    states, unit = _states(batch)

    count = rows * -(-length // TILE.value) if call.cu_seqlens is None else length // TILE.value + sequences + 2
    grid, form, stamp = (count * heads, 1, 1), call.gates, geometry.stamp + call.normalize
    shared = (records, all_k, all_v, all_gates, *requests.strided(call.cu_seqlens), sequences, length, unit, stamp)
    gather(
        grid, *shared, *requests.arguments(batch), marks, all_q, size,
        *(x for rows in (q, k, v) for x in (rows, *forward.row_strides(rows))),
        call.g, *(*call.g.stride(), 0)[:4], call.beta, *call.beta.stride(), *requests.strided(form.A_log),
        form.dt_bias, *(*(() if form.dt_bias is None else form.dt_bias.stride()), 0, 0)[:2],
        *(None if x is None else float(x) for x in (form.lower_bound, form.beta_scale)), _TILING, geometry,
    )  # fmt: skip
    if sequences:
        tokens = (all_q, all_k, all_v, *blocks.split_gates(all_gates, geometry), all_out, call.scale, call.normalize)
        forward.forward(
            Call(
                *tokens, GateForm(), records[:, OFFSET.value], states, None, records[:-1, STATE.value], None, states,
                marks, records[:-1, TOKENS.value],
            )
        )  # fmt: skip
    scatter(grid, *shared, batch.storage, heads, all_out, out, *forward.row_strides(out), _TILING, geometry)
    if out is not call.out:
        call.out.copy_(out)


def _states(batch: Requests) -> tuple[Tensor, int]:
    """A view [places, group, K, V] with a place every `unit` bytes, some of which are blocks' states."""
    storage, geometry = batch.storage, batch.geometry
    (slots, heads, _), (slot_stride, head_stride, _) = storage.shape, storage.stride()
    unit, floats = math.gcd(slot_stride, head_stride, 128), storage.view(torch.float32)
    places = ((slots - 1) * slot_stride + (heads - 1) * head_stride) // unit + 1 if slots else 0
    shape = (places, geometry.group, geometry.key_dim, geometry.value_dim)
    strides = (unit // 4, geometry.state_bytes // 4, 1, geometry.key_dim)
    return floats.as_strided(shape, strides, floats.storage_offset() + geometry.state_at // 4), unit


@triton.jit
def _copy_rows(
    target: tl.tensor, to: tl.tensor, source: tl.tensor, at: tl.tensor, live: tl.tensor, filled: tl.tensor,
    filler: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Rows at the offsets `at` go to the offsets `to`. Those that are `live` but not `filled` become `filler`."""
    for first in tl.static_range(0, WIDTH, 64):
        column = (first + tl.arange(0, 64 if WIDTH - first > 8 else 8))[None, :]
        rows = tl.load(source + (at[:, None] + column), (live & filled)[:, None] & (column < WIDTH), 0.0)
        rows = tl.where(filled, rows, tl.cast(filler, tl.float32).to(rows.dtype))
        tl.store(target + (to[:, None] + column), rows, live[:, None] & (column < WIDTH))


@triton.jit
def _swap_rows(
    block: tl.tensor, scratch: tl.tuple, origin: tl.tensor, first: tl.tensor, end: tl.tensor, GEOMETRY: tl.constexpr,
    STORE: tl.constexpr,
) -> None:  # fmt: skip
    """Move the rows of tokens `first` to `end` out of the block or into it. Token p is the scratch's row origin + p."""
    dtype: tl.constexpr = scratch[0].dtype.element_ty
    rings = (
        typed(block + GEOMETRY.k_at, dtype),
        typed(block + GEOMETRY.v_at, dtype),
        typed(block + GEOMETRY.gates_at, tl.float32),
    )
    for begin in range(first, end, 32):
        token = begin + tl.arange(0, 32)
        for part in tl.static_range(3):
            _swap_part(
                rings[part], scratch[part], token % GEOMETRY.rows, origin + token, token < end, GEOMETRY.rows,
                1 if part == 0 else GEOMETRY.group,
                GEOMETRY.key_dim if part == 0 else GEOMETRY.value_dim if part == 1 else GEOMETRY.gate_width, STORE,
            )  # fmt: skip


@triton.jit
def _swap_part(
    ring: tl.tensor, scratch: tl.tensor, row: tl.tensor, place: tl.tensor, live: tl.tensor, ROWS: tl.constexpr,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, STORE: tl.constexpr,
) -> None:  # fmt: skip
    for member in range(GROUP):
        kept, loose = (member * ROWS + row) * WIDTH, (place * GROUP + member) * WIDTH
        if STORE:
            _copy_rows(ring, kept, scratch, loose, live, True, 0.0, WIDTH)
        else:
            _copy_rows(scratch, loose, ring, kept, live, True, 0.0, WIDTH)


@Launcher
@requests.jit
def gather(
    records: tl.tensor, all_k: tl.tensor, all_v: tl.tensor, all_gates: tl.tensor,
    cu_seqlens: tl.tensor | None, cu_stride: tl.int64, sequences: tl.int64, tokens: tl.int64, unit: tl.int64,
    stamp: tl.int32,
    storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64, heads: tl.int32,
    drafts: tl.int64, slots: tl.tensor, slots_stride: tl.int64, each_drafts: tl.tensor | None, drafts_stride: tl.int64,
    positions: tl.tensor | None, positions_stride: tl.int64, targets: tl.tensor | None, targets_stride: tl.int64,
    marks: tl.tensor, all_q: tl.tensor, size: tl.int64,
    q: tl.tensor, q_row: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k: tl.tensor, k_row: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v: tl.tensor, v_row: tl.int64, v_token: tl.int64, v_head: tl.int64,
    g: tl.tensor, g_row: tl.int64, g_token: tl.int64, g_head: tl.int64, g_key: tl.tensor,
    beta: tl.tensor, beta_row: tl.int64, beta_token: tl.int64, beta_head: tl.int64,
    a_log: tl.tensor | None, a_log_head: tl.int64, dt_bias: tl.tensor | None, dt_bias_head: tl.int64,
    dt_bias_key: tl.int64, lower_bound: float | None, beta_scale: float | None, TILING: tl.constexpr,
    GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of one stream's new tokens. That of the first tile also takes the slot's rows."""
    K: tl.constexpr = GEOMETRY.key_dim
    V: tl.constexpr = GEOMETRY.value_dim
    GROUP: tl.constexpr = GEOMETRY.group
    tile, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    sequence, row, start, length, first, fault = stages.find(tile, cu_seqlens, cu_stride, sequences, tokens, TILING)
    if tl.program_id(0) == 0:
        tl.store(records + sequences * heads * FIELDS + OFFSET, size)
    if (sequence < 0) | (sequence >= sequences) | (~fault & (first > 0) & (first >= length)):
        return
    length, first = tl.where(fault, 0, length), tl.where(fault, 0, first)

    # The request.
    slot = entry(slots, slots_stride, sequence, length > 0, -1)
    drafts = entry(each_drafts, drafts_stride, sequence, length > 0, drafts)
    position = entry(positions, positions_stride, sequence, length > 0, 0)
    target = entry(targets, targets_stride, sequence, length > 0, -1)
    own, other = (slot * slot_stride + head * head_stride) * 16, (target * slot_stride + head * head_stride) * 16
    before = requests.load_cursor(storage + own, 0, (slot >= 0) & (slot < slot_count))
    refused, after = cursors.admit(
        before, stamp, slot, slot_count, length, drafts, position, target, GEOMETRY.max_drafts
    )
    live, folded = (slot >= 0) & ~refused, before[2]
    stored = before[0] + before[1] - folded
    total, state = tl.where(live, stored + length, 0), tl.where(live, own // unit, -1)

    # The stream's record, and which states before its tiles to keep.
    stream = sequence * heads + head
    offset = (start + sequence * GEOMETRY.rows) * heads + head * (length + GEOMETRY.rows)
    if first == 0:
        status = tl.where(live, stored, tl.where(slot < 0, NO_REQUEST, REFUSED))
        record = (offset, total, state, status, folded, after[0], after[1], tl.where(target < 0, -1, other), position)
        for field in tl.static_range(FIELDS):
            tl.store(records + stream * FIELDS + field, record[field])
    if live == 0:
        return
    mark = first // TILE + tl.arange(0, 4)
    copy = tl.where((target >= 0) & (folded + mark * TILE == position), other // unit, -1)
    keep = tl.where((mark > 0) & (folded + mark * TILE == after[2]), state, copy)
    tl.store(marks + offset // TILE + stream + mark, keep, mark <= total // TILE)

    # The slot's rows. Their outputs are dropped, but their queries must not be left to chance.
    token = tl.arange(0, TILE)
    if first == 0:
        _swap_rows(storage + own, (all_k, all_v, all_gates), offset - folded, folded, folded + stored, GEOMETRY, False)
        for begin in range(0, stored, TILE):
            _copy_rows(all_q, (offset + begin + token) * K, all_q, token, begin + token < stored, False, 0.0, K)

    # The new ones.
    place, inside, token = offset + stored + first + token, first + token < length, start - row * tokens + first + token
    _copy_rows(
        all_q, place * K, q, tiles.aligned(row * q_row + token * q_token + head * q_head, K), inside, True, 0.0, K
    )
    _copy_rows(
        all_k, place * K, k, tiles.aligned(row * k_row + token * k_token + head * k_head, K), inside, True, 0.0, K
    )
    for member in range(GROUP):
        v_index, to = head * GROUP + member, place * GROUP + member
        at = tiles.aligned(row * v_row + token * v_token + v_index * v_head, V)
        _copy_rows(all_v, to * V, v, at, inside, True, 0.0, V)
        kept = all_gates + to * GEOMETRY.gate_width
        strength = tl.load(beta + row * beta_row + token * beta_token + v_index * beta_head, inside, 0.0)
        tl.store(kept + GEOMETRY.decays, gates.strength(strength, beta_scale), inside)
        rate = None if a_log is None else tl.load(a_log + v_index * a_log_head)
        for first_key in range(0, GEOMETRY.decays, 32):
            key = (first_key + tl.arange(0, 1 if GEOMETRY.decays == 1 else 32))[None, :]
            wanted = key < GEOMETRY.decays
            bias = (
                None if dt_bias is None else tl.load(dt_bias + v_index * dt_bias_head + key * dt_bias_key, wanted, 0.0)
            )
            at_g = g + row * g_row + token[:, None] * g_token + v_index * g_head + key.to(tl.int64) * g_key
            decay = gates.log_decay(tl.load(at_g, inside[:, None] & wanted, 0.0), rate, bias, lower_bound, False)
            tl.store(kept[:, None] + key, decay, inside[:, None] & wanted)


@Launcher
@requests.jit
def scatter(
    records: tl.tensor, all_k: tl.tensor, all_v: tl.tensor, all_gates: tl.tensor,
    cu_seqlens: tl.tensor | None, cu_stride: tl.int64, sequences: tl.int64, tokens: tl.int64, unit: tl.int64,
    stamp: tl.int32, storage: tl.tensor, heads: tl.int32, all_out: tl.tensor,
    out: tl.tensor, out_row: tl.int64, out_token: tl.int64, out_head: tl.int64, TILING: tl.constexpr,
    GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    V: tl.constexpr = GEOMETRY.value_dim
    GROUP: tl.constexpr = GEOMETRY.group
    tile, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    sequence, row, start, length, first, fault = stages.find(tile, cu_seqlens, cu_stride, sequences, tokens, TILING)
    if first >= length:
        return
    record, known = records + (sequence * heads + head) * FIELDS, (sequence >= 0) & (sequence < sequences) & ~fault
    offset, stored = tl.load(record + OFFSET, known, 0), tl.load(record + STORED, known, NO_REQUEST)

    token, filler = first + tl.arange(0, TILE), stages.filler(fault | (stored == REFUSED))
    for member in range(GROUP):
        to = tiles.aligned(
            row * out_row + (start - row * tokens + token) * out_token + (head * GROUP + member) * out_head, V
        )
        at = ((offset + stored + token) * GROUP + member) * V
        _copy_rows(out, to, all_out, at, token < length, stored >= 0, filler, V)
    if (first > 0) | (stored < 0):
        return

    block, folded = storage + tl.load(record + STATE) * unit // 16 * 16, tl.load(record + FOLDED).to(tl.int32)
    committed, pending = tl.load(record + LENGTH).to(tl.int32), tl.load(record + PENDING).to(tl.int32)
    after = (committed, pending, committed & -TILE, stamp)
    begin = tl.maximum(folded + stored.to(tl.int32), after[2])
    _swap_rows(block, (all_k, all_v, all_gates), offset - folded, begin, committed + pending, GEOMETRY, True)
    other, position = tl.load(record + TARGET), tl.load(record + POSITION)
    for member in range(GROUP):
        requests.store_cursor(block, member, after, known)
        requests.store_cursor(storage + other, member, requests.snapshot_cursor(position, after), other >= 0)
    if (other >= 0) & (position == after[2]):  # the forward keeps a state in one place only
        at_state: tl.constexpr = GEOMETRY.state_at
        requests.move_bytes(storage + other // 16 * 16 + at_state, block + at_state, GROUP * GEOMETRY.state_bytes)
