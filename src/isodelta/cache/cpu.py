"""The cache on the CPU. `extend` runs each slot's open rows through the forward again, followed by the new ones."""

import itertools
from typing import Any

import torch
from torch import Tensor

from isodelta._conv import ops as conv_ops
from isodelta._conv.call import Call as ConvCall
from isodelta._delta import cpu, ops
from isodelta._delta.call import TILE, Call, GateForm
from isodelta._delta.history import Cursor, Geometry, Requests
from isodelta.cache import blocks, values
from isodelta.cache.values import Move

# Each is `tensor[index] = value`. All are made before the first, so that running out of memory changes no slot.
Writes = list[tuple[Tensor, Any, Tensor]]


@torch.inference_mode()  # as on a GPU, memory that was allocated in this mode may be written outside it
def _apply(writes: Writes) -> None:
    for tensor, index, value in writes:
        tensor[index] = value


@torch.inference_mode()  # for `out`
def extend(call: Call, requests: Requests, moves: list[Move]) -> None:
    if not moves:
        call.out.zero_()
        return
    geometry, parts = requests.geometry, blocks.parts(requests.storage, requests.geometry)
    rings = _rings(parts)
    sequences = [_with_open_rows(call, geometry, rings, move) for move in moves]
    q, k, v, gates = (torch.cat(pieces)[None] for pieces in zip(*sequences, strict=True))
    offsets = [0, *itertools.accumulate(len(rows[0]) for rows in sequences)]

    # The states to keep are checkpoints, each named by its sequence and the tokens that it has taken in.
    marks = {(n, move.after.folded) for n, move in enumerate(moves) if move.after.folded > move.before.folded}
    marks |= {(n, move.position) for n, move in enumerate(moves) if move.target >= 0}
    numbers = {mark: i for i, mark in enumerate(marks)}
    table = torch.full((offsets[-1] // TILE + len(moves),), -1, device="cpu")
    for (n, position), i in numbers.items():
        table[offsets[n] // TILE + n + (position - moves[n].before.folded) // TILE] = i
    states = blocks.plain_states(parts.state, geometry)
    initial = states[[move.slot for move in moves]].flatten(1, 2)
    kept = initial.new_empty(len(marks), *initial.shape[1:])

    v, out = v.flatten(2, 3), torch.empty_like(v).flatten(2, 3)
    tokens = (q, k, v, *blocks.split_gates(gates.flatten(2, 3), geometry), out, call.scale, call.normalize, GateForm())
    ops.run(Call(*tokens, table.new_tensor(offsets), initial, checkpoints=kept, checkpoint_rows=table))

    call.out.zero_()
    writes: Writes = []
    for n, (move, (_, *rows)) in enumerate(zip(moves, sequences, strict=True)):
        stored, end = move.before.length + move.before.pending, move.after.length + move.after.pending
        call.out[move.place] = out[0, offsets[n] + stored - move.before.folded : offsets[n + 1]]
        first = max(stored, move.after.folded)
        for ring, x in zip(rings, rows, strict=True):
            writes.append((ring, (move.slot, _rows(first, end, geometry.rows)), x[first - move.before.folded :]))
        for slot, position in ((move.slot, move.after.folded), (move.target, move.position)):
            if slot >= 0 and position > move.before.folded:
                writes.append((states, slot, kept[numbers[n, position]].view_as(states[slot])))
        writes += _moved_cursors(parts.cursors[:, :, blocks.owners(geometry, conv=False)], move)
    _apply(writes)


def _rings(parts: blocks.Parts) -> tuple[Tensor, ...]:
    """k, v and the gates as [slots, rows, H, ...]."""
    return parts.k.movedim(2, 1), parts.v.movedim(3, 1), parts.gates.movedim(3, 1)


def _with_open_rows(call: Call, geometry: Geometry, rings: tuple[Tensor, ...], move: Move) -> list[Tensor]:
    """q, k, v and gates as [tokens, H, ...], from the slot's last fold to the sequence's end."""
    q, k, v, g, beta = (x[move.place] for x in (call.q, call.k, call.v, call.g, call.beta))
    gates = beta.new_zeros((*beta.shape, geometry.gate_width), dtype=geometry.gate_dtype)
    decay, strength = blocks.split_gates(gates, geometry)
    decay.copy_(cpu.log_decay(g, call.gates, call.per_channel))
    strength.copy_(cpu.strength(beta, call.gates))
    new = (k, *(x.unflatten(1, (-1, geometry.group)) for x in (v, gates)))
    rows = _rows(move.before.folded, move.before.length + move.before.pending, geometry.rows)
    q = torch.nn.functional.pad(q, (0, 0, 0, 0, len(rows), 0))
    return [q, *(torch.cat((ring[move.slot, rows], x)) for ring, x in zip(rings, new, strict=True))]


def _rows(first: int, end: int, size: int) -> Tensor:
    """Where a ring of this size holds these tokens."""
    return torch.arange(first, end, device="cpu") % size


def _moved_cursors(cursors: Tensor, move: Move) -> Writes:
    places = (move.slot, move.after), (move.target, Cursor(move.position, 0, move.position, move.after.stamp))
    return [(cursors, slot, cursors.new_tensor(cursor)) for slot, cursor in places if slot >= 0]


def conv(call: ConvCall, requests: Requests, moves: list[Move], y: Tensor) -> None:
    geometry, parts = requests.geometry, blocks.parts(requests.storage, requests.geometry)
    ring, size, lag = parts.conv.movedim(2, 1), geometry.conv_rows, geometry.conv_width - 1
    y.zero_()
    writes: Writes = []
    for move in moves:
        x, stored = call.x[move.place], move.before.length + move.before.pending
        old = blocks.by_channel(ring[move.slot, _rows(stored - size, stored, size)], geometry)
        y[move.place] = conv_ops.forward(x[None], call.weight, call.bias, None, old[None, -lag:].mT, call.silu, False)[
            0
        ]
        inputs = blocks.joined((old, x), 0)  # from token `stored - size` on
        for slot, count, end in ((move.slot, size, stored + len(x)), (move.target, lag, move.position)):
            if slot >= 0:
                last = inputs[: end - (stored - size)][-count:]
                writes.append((ring, (slot, _rows(end - count, end, size)), blocks.by_head(last, geometry)))
        writes += _moved_cursors(parts.cursors[:, :, blocks.owners(geometry, conv=True)], move)
    _apply(writes)


def commit(
    storage: Tensor, geometry: Geometry, slots: Tensor, counts: Tensor, positions: Tensor | None, targets: Tensor | None
) -> None:
    cursors, live = blocks.cursors(storage, geometry), slots >= 0
    moved = cursors[:, slots[live]]
    moved[..., 0] += counts[live].int()[:, None, None] * moved[..., :2].any(-1)
    moved[..., 1] = 0
    writes: Writes = [(cursors, (slice(None), slots[live]), moved)]
    if positions is not None and targets is not None:
        forked, places = moved[:, targets[live] >= 0], live & (targets >= 0)
        forked[..., 0] = positions[places].int()[:, None, None] * (forked[..., 0] > 0)
        index = slice(None), targets[places]
        writes += [(storage, index, storage[:, slots[places]]), (cursors, index, forked)]
    _apply(writes)


def copy(storage: Tensor, source: Tensor, target: Tensor) -> None:
    live = (source >= 0) & (target >= 0)
    _apply([(storage, (slice(None), target[live]), storage[:, source[live]])])


def reset(storage: Tensor, slots: Tensor) -> None:
    _apply([(storage, (slice(None), slots[slots >= 0]), storage.new_zeros(()))])


def _histories(storage: Tensor, geometry: Geometry, slots: Tensor, conv: bool) -> list[tuple[int, int, Cursor]]:
    """The number, slot and cursor of each request."""
    found = values.read_cursors(storage, geometry, slots, conv)
    return [(n, slot, cursor) for n, (slot, cursor) in enumerate(found) if cursor]


def lengths(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    found = values.read_cursors(storage, geometry, slots, conv=False)
    return storage.new_tensor([cursor.length if cursor else 0 for _, cursor in found], dtype=torch.int32)


def conv_state(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    ring, lag = blocks.parts(storage, geometry).conv.movedim(2, 1), geometry.conv_width - 1
    result = ring.new_zeros(len(slots), storage.shape[1] * geometry.conv_channels, lag)
    for n, slot, cursor in _histories(storage, geometry, slots, conv=True):
        rows = _rows(cursor.length - lag, cursor.length, geometry.conv_rows)
        result[n] = blocks.by_channel(ring[slot, rows], geometry).T
    return result


def state(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    """Runs each slot's committed open rows through the forward."""
    parts = blocks.parts(storage, geometry)
    stored, rings = blocks.plain_states(parts.state, geometry), _rings(parts)
    result = stored.new_zeros(len(slots), *stored.shape[1:])
    for n, slot, cursor in _histories(storage, geometry, slots, conv=False):
        result[n] = stored[slot]
        if cursor.length > cursor.folded:
            k, v, gates = (ring[slot, _rows(cursor.folded, cursor.length, geometry.rows)][None] for ring in rings)
            v, own = v.flatten(2, 3), result[n].flatten(0, 1)[None]
            tokens = (k, k, v, *blocks.split_gates(gates.flatten(2, 3), geometry), torch.empty_like(v))
            ops.run(Call(*tokens, 1.0, bool(cursor.stamp & 1), GateForm(), None, own, own))
    return result.flatten(1, 2)


def load(storage: Tensor, geometry: Geometry, slots: Tensor, state: Tensor, conv_state: Tensor | None) -> None:
    contents = storage.new_zeros(len(slots), *storage.shape[1:])
    parts, live = blocks.parts(contents, geometry), slots >= 0
    parts.cursors[..., 3] = geometry.stamp
    blocks.plain_states(parts.state, geometry).copy_(state.unflatten(1, (storage.shape[1], geometry.group)))
    if conv_state is not None:
        inputs = blocks.by_head(conv_state.mT, geometry).transpose(1, 2)
        parts.conv[:, :, geometry.conv_rows - inputs.shape[2] :] = inputs
    _apply([(storage, slots[live], contents[live])])
