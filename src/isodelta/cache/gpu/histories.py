"""Reading a layer's histories as plain states, and starting them anew from such."""

import importlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta import cursors, ops
from isodelta._delta.call import Call, GateForm
from isodelta._delta.history import CONV_PIECE, Geometry
from isodelta.cache import blocks
from isodelta.cache.gpu import requests, rerun
from isodelta.cache.gpu.requests import typed

PIECE = tl.constexpr(CONV_PIECE)


def lengths(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    result = storage.new_empty(len(slots), dtype=torch.int32)
    read_lengths((len(slots), 1, 1), *_place(storage, slots), result, geometry, num_warps=1)
    return result


def conv_state(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    count, heads = len(slots), storage.shape[1]
    result = storage.new_empty((count, heads * geometry.conv_channels, geometry.conv_width - 1), dtype=geometry.dtype)
    read_inputs((count * heads, 1, 1), *_place(storage, slots), result, geometry)
    return result


def state(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    """Runs the committed open rows through the forward. The host cannot see which slots normalise theirs, so there is
    a forward of each kind, and a slot makes no request of the other.
    """
    count, heads, rows = len(slots), storage.shape[1], geometry.rows
    v_heads, key_dim, value_dim = heads * geometry.group, geometry.key_dim, geometry.value_dim
    states = storage.new_empty((count, v_heads, key_dim, value_dim), dtype=torch.float32)
    if count == 0:
        return states
    k = states.new_empty((count, rows, heads, key_dim), dtype=geometry.dtype)
    v, gates = k.new_empty(count, rows, v_heads, value_dim), states.new_empty(count, rows, v_heads, geometry.gate_width)
    dropped = v.new_empty(1, *v.shape[1:]).expand(v.shape)
    records = states.new_empty((count, 3), dtype=torch.int64)
    spans = [records.new_empty(count, 2) for _ in range(2)]

    read_rows((count * heads, 1, 1), *_place(storage, slots), records, *spans, k, v, gates, geometry)
    _move(storage, geometry, records[:, 2], states, inward=False)
    for normalize in (False, True):
        wanted, tokens = records[:, int(normalize)], (k, k, v, *blocks.split_gates(gates, geometry), dropped)
        call = Call(*tokens, 1.0, normalize, GateForm(), None, states, states, wanted, wanted, spans=spans[normalize])
        ops.forward_of(ops.path_of(call))(call)
    return states


def load(storage: Tensor, geometry: Geometry, slots: Tensor, state: Tensor, conv_state: Tensor | None) -> None:
    inputs = None if conv_state is None else conv_state.to(geometry.dtype)
    strides = (0, 0, 0) if inputs is None else inputs.stride()
    begin_blocks((len(slots) * storage.shape[1], 1, 1), *_place(storage, slots), inputs, *strides, geometry)
    _move(storage, geometry, slots, state, inward=True)


def _place(storage: Tensor, slots: Tensor) -> tuple[Tensor | int | None, ...]:
    return storage, *requests.outer_strides(storage), *storage.shape[:2], *requests.strided(slots)


def _move(storage: Tensor, geometry: Geometry, slots: Tensor, plain: Tensor, inward: bool) -> None:
    package = "_delta.hopper.step" if geometry.path == "hopper" else "cache.gpu"
    importlib.import_module(f"isodelta.{package}.plain").move(storage, geometry, slots, plain, inward)


@triton.jit
def _find(place: tl.tuple, n: tl.tensor, CONV: tl.constexpr, GEOMETRY: tl.constexpr) -> tl.tuple:
    """Sequence n's slot, whether that holds a history, and if so the cursor on which all of its heads agree."""
    storage, slot_stride, head_stride, slot_count, heads, slots, slots_stride = place
    FIRST: tl.constexpr = GEOMETRY.group if CONV else 0
    COUNT: tl.constexpr = GEOMETRY.conv_pieces if CONV else GEOMETRY.group
    slot = tl.load(slots + n * slots_stride).to(tl.int64)
    storage += slot * slot_stride * 16
    exists = (slot >= 0) & (slot < slot_count)
    cursor = requests.load_cursor(storage, FIRST, exists)
    live = exists & cursors.is_sound(cursor, GEOMETRY.stamp, GEOMETRY.max_drafts)
    for first in range(0, heads * COUNT, 128):
        i = first + tl.arange(0, 128)
        wanted = exists & (i < heads * COUNT)
        other = requests.load_cursor(storage + i // COUNT * head_stride * 16, FIRST + i % COUNT, wanted)
        for field in tl.static_range(4):
            live &= tl.max((wanted & (other[field] != cursor[field])).to(tl.int32)) == 0
    return slot, live, (cursor[0] * live, cursor[1] * live, cursor[2] * live, cursor[3] * live)


@Launcher
@requests.jit
def read_lengths(
    storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64, heads: tl.int32,
    slots: tl.tensor, slots_stride: tl.int64, result: tl.tensor, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0)
    place = (storage, slot_stride, head_stride, slot_count, heads, slots, slots_stride)
    slot, live, cursor = _find(place, n, False, GEOMETRY)
    tl.store(result + n, tl.where(live | (slot < 0), cursor[0], -1))


@Launcher
@requests.jit
def read_inputs(
    storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64, heads: tl.int32,
    slots: tl.tensor, slots_stride: tl.int64, result: tl.tensor, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the convolution's last inputs from one block."""
    OWN: tl.constexpr = GEOMETRY.conv_channels
    LAG: tl.constexpr = GEOMETRY.conv_width - 1
    n, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    place = (storage, slot_stride, head_stride, slot_count, heads, slots, slots_stride)
    slot, live, cursor = _find(place, n, True, GEOMETRY)
    ring = typed(storage + (slot * slot_stride + head * head_stride) * 16 + GEOMETRY.conv_at, result.dtype.element_ty)
    filler = tl.where(slot < 0, 0.0, float("nan")).to(result.dtype.element_ty)
    for first in range(0, OWN, PIECE):
        own = first + tl.arange(0, PIECE)
        to = result + (n * heads * OWN + (own + requests.conv_shift(own, head, heads, GEOMETRY))) * LAG
        for i in tl.static_range(LAG):
            row = (cursor[0] + (GEOMETRY.conv_rows - LAG + i)) % GEOMETRY.conv_rows
            tl.store(to + i, tl.load(ring + row * OWN + own, live & (own < OWN), filler), own < OWN)


@Launcher
@requests.jit
def read_rows(
    storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64, heads: tl.int32,
    slots: tl.tensor, slots_stride: tl.int64, records: tl.tensor, raw_spans: tl.tensor, normalized_spans: tl.tensor,
    k: tl.tensor, v: tl.tensor, gates: tl.tensor, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the committed open rows of one block. A record holds the request for each forward, and the slot,
    which is past the end if it holds no history.
    """
    n, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    place = (storage, slot_stride, head_stride, slot_count, heads, slots, slots_stride)
    slot, live, cursor = _find(place, n, False, GEOMETRY)
    length, _, folded, stamp = cursor
    if head == 0:
        tl.store(records + 3 * n + 2, tl.where(live | (slot < 0), slot, slot_count))
        for normalize in tl.static_range(2):
            wanted, second = (length > folded) & (stamp & 1 == normalize), tl.arange(0, 2)
            tl.store(records + 3 * n + normalize, tl.where(wanted, n, -1))
            tl.store((raw_spans, normalized_spans)[normalize] + 2 * n + second, second * wanted * (length - folded))
    rings = rerun.rings_of(storage + (slot * slot_stride + head * head_stride) * 16, k.dtype.element_ty, GEOMETRY)
    rerun.lay_out((None, k, v, gates), n * GEOMETRY.rows, heads, head, rings, folded, length - folded, GEOMETRY)


@Launcher
@requests.jit
def begin_blocks(
    storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64, heads: tl.int32,
    slots: tl.tensor, slots_stride: tl.int64, inputs: tl.tensor | None, inputs_row: tl.int64, inputs_channel: tl.int64,
    inputs_token: tl.int64, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes all of a block but its states."""
    OWN: tl.constexpr = GEOMETRY.conv_channels
    LAG: tl.constexpr = GEOMETRY.conv_width - 1
    SURE: tl.constexpr = GEOMETRY.key_dim * GEOMETRY.value_dim // 4 * 16  # bytes that a state fills in any form
    n, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    slot = tl.load(slots + n * slots_stride).to(tl.int64)
    if (slot < 0) | (slot >= slot_count):
        return
    block = storage + (slot * slot_stride + head * head_stride) * 16
    requests.move_bytes(block, None, GEOMETRY.state_at)
    rest = block + GEOMETRY.state_at + SURE
    for member in range(GEOMETRY.group - 1):
        requests.move_bytes(rest + member * GEOMETRY.state_bytes, None, GEOMETRY.state_bytes - SURE)
    LAST: tl.constexpr = GEOMETRY.state_at + (GEOMETRY.group - 1) * GEOMETRY.state_bytes + SURE
    requests.move_bytes(block + LAST, None, GEOMETRY.size - LAST)

    tl.debug_barrier()  # the thread that overwrites a zero need not be the one that wrote it
    zero = tl.zeros([], tl.int32)
    for index in range(GEOMETRY.cursors):
        requests.store_cursor(block, index, (zero, zero, zero, zero + GEOMETRY.stamp), True)
    if inputs is not None:
        ring = typed(block + GEOMETRY.conv_at, inputs.dtype.element_ty) + (GEOMETRY.conv_rows - LAG) * OWN
        for first in range(0, OWN, PIECE):
            own = first + tl.arange(0, PIECE)
            at = inputs + n * inputs_row + (own + requests.conv_shift(own, head, heads, GEOMETRY)) * inputs_channel
            for i in tl.static_range(LAG):
                tl.store(ring + i * OWN + own, tl.load(at + i * inputs_token, own < OWN), own < OWN)
