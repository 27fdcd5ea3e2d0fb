"""The checks of slots, counts and positions, on the host. On a GPU, `cursors.admit` holds the same rules."""

import itertools
from typing import NamedTuple

from torch import Tensor

from isodelta._core import checks
from isodelta._delta.call import TILE
from isodelta._delta.history import MAX_LENGTH, Cursor, Geometry, Requests
from isodelta.cache import blocks


class Move(NamedTuple):
    """A request that has tokens."""

    sequence: int
    place: tuple[int, slice]  # in [B, T]
    slot: int
    before: Cursor
    after: Cursor
    position: int
    target: int


def admit(requests: Requests, x: Tensor, cu_seqlens: Tensor | None, normalize: bool | None) -> list[Move]:
    """x is [B, T, ...]. `normalize` is None for the convolution."""
    geometry, (batch, length) = requests.geometry, x.shape[:2]
    if cu_seqlens is None:
        places = [(n, slice(0, length)) for n in range(batch)]
    else:
        checks.offsets(cu_seqlens, length)
        places = [(0, slice(*bounds)) for bounds in itertools.pairwise(cu_seqlens.tolist())]
    checks.slots("slots", requests.slots, len(requests.storage), written=False)
    slots = requests.slots.where(requests.slots.new_tensor([span.stop - span.start for _, span in places]) > 0, -1)
    positions, targets = _snapshots(requests.slots, requests.positions, requests.targets)
    _written_once(slots, targets, len(requests.storage))
    drafts = requests.drafts.tolist() if isinstance(requests.drafts, Tensor) else [requests.drafts] * len(places)

    moves, stamp = [], geometry.stamp + bool(normalize)
    for n, (slot, before) in enumerate(read_cursors(requests.storage, geometry, slots, conv=normalize is None)):
        if before is None:
            _reaches(n, positions[n], targets[n], 0, 0)
            continue
        if before.stamp != stamp and before.length + before.pending > before.folded:
            raise ValueError(
                f"normalize_qk is {normalize}; it must be {not normalize}, as in the history of slot {slot}"
            )
        tokens = places[n][1].stop - places[n][1].start
        if not 0 <= drafts[n] <= tokens:
            raise ValueError(f"drafts is {drafts[n]} for sequence {n}; it must be from 0 to its {tokens} tokens")
        pending = drafts[n] + (before.pending if drafts[n] == tokens else 0)
        if pending > geometry.max_drafts:
            raise ValueError(
                f"drafts would leave {pending} pending in slot {slot}; the cache's max_drafts is {geometry.max_drafts}"
            )
        committed = before.length + before.pending + tokens - pending
        if committed > MAX_LENGTH:
            raise ValueError(f"slot {slot} would hold {committed} tokens; a history must have at most {MAX_LENGTH}")
        _reaches(n, positions[n], targets[n], before.length, committed)
        after = Cursor(committed, pending, committed - committed % TILE, stamp)
        moves.append(Move(n, places[n], slot, before, after, positions[n], targets[n]))
    return moves


def commit(
    storage: Tensor, geometry: Geometry, slots: Tensor, counts: Tensor, positions: Tensor | None, targets: Tensor | None
) -> None:
    marks, copies = _snapshots(slots, positions, targets)
    _written_once(slots, copies, storage.shape[1])
    kept = counts.tolist()
    parts = list(itertools.product(range(len(storage)), (False, True)[: 1 + bool(geometry.conv_width)]))
    found = [read_cursors(storage[layer], geometry, slots, conv) for layer, conv in parts]
    for n, slot in enumerate(slots.tolist()):
        own = {part: cursor for part, cursors in zip(parts, found, strict=True) if (cursor := cursors[n][1])}
        in_use = {part: cursor for part, cursor in own.items() if cursor.length or cursor.pending}
        for (layer, conv), cursor in (in_use or own).items():
            if not 0 <= kept[n] <= cursor.pending:
                raise ValueError(
                    f"counts[{n}] is {kept[n]}; it must be from 0 to the {cursor.pending} drafts that slot {slot} has"
                    f" pending in layer {layer}" + "'s convolution" * conv
                )
            _reaches(n, marks[n], copies[n], cursor.length, cursor.length + kept[n])


def read_cursors(storage: Tensor, geometry: Geometry, slots: Tensor, conv: bool) -> list[tuple[int, Cursor | None]]:
    """Each slot and, unless it is negative, its cursor."""
    found = blocks.cursors(storage, geometry)[slots[slots >= 0]][:, :, blocks.owners(geometry, conv)]
    live = zip(found[:, 0, 0].tolist(), blocks.are_sound(found, geometry).tolist(), strict=True)
    results: list[tuple[int, Cursor | None]] = []
    for slot in slots.tolist():
        cursor, sound = next(live) if slot >= 0 else (None, True)
        if not sound:
            raise ValueError(
                f"storage holds no history of this format in slot {slot}; a slot's bytes must be zero, or all come from"
                f" one slot of a cache whose format is {geometry.format!r}"
            )
        results.append((slot, cursor and Cursor(*cursor)))
    return results


def _snapshots(slots: Tensor, positions: Tensor | None, targets: Tensor | None) -> tuple[list[int], list[int]]:
    if positions is None or targets is None:
        return [0] * len(slots), [-1] * len(slots)
    return positions.tolist(), targets.where(slots >= 0, -1).tolist()


def _written_once(slots: Tensor, targets: list[int], count: int) -> None:
    checks.slots("slots", slots, count, written=True)
    checks.slots("snapshot's targets", slots.long().new_tensor(targets), count, written=True)
    if both := [slot for slot in {*slots.tolist()} & {*targets} if slot >= 0]:
        raise ValueError(f"snapshot's targets repeat slot {both[0]} of slots; a call must write each slot at most once")


def _reaches(n: int, position: int, target: int, before: int, after: int) -> None:
    if target >= 0 and (position % TILE or not before < position <= after):
        span = f"after {before} and up to {after}" if before < after else "but it commits no token"
        raise ValueError(
            f"snapshot's positions[{n}] is {position}; it must be a multiple of {TILE} that this call reaches, {span}"
        )
