"""The forward and the backward of a split call, built on those of any path."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isodelta._delta.call import Call
from isodelta._delta.grads import Grads
from isodelta._delta.split import scan, segments
from isodelta._delta.split.segments import Segments


class Routines(NamedTuple):
    """What a path does for this package."""

    forward: Callable[[Call], None]
    backward: Callable[[Call, Grads], None]
    rewind: Callable[..., None]  # of the backward, only the initial state's gradient. See `owe`
    maps: Callable[..., None] | None = None  # see `find_maps`, which can do without, and `_forward_in_waves`
    scan: Callable[..., None] = scan.run

    def owe(self, call: Call, d_initial: Tensor, owing: Tensor) -> None:
        """Rewinds at least the sequences in `owing`, a table as in `Segments`. A path with maps keeps to it."""
        self.rewind(call, d_initial, *[owing] * (self.maps is not None))

    def advance(self, maps: Tensor, chains: Tensor, states: Tensor) -> None:
        if maps.numel() and len(chains):
            self.scan(maps, chains, states, False)

    def retreat(self, maps: Tensor, chains: Tensor, d_states: Tensor) -> None:
        if maps.numel() and len(chains):
            self.scan(maps, chains, d_states, True)


def forward_rule(setting: int, call: Call, path: Routines) -> segments.Rule | None:
    return segments.rule_for(setting, call, fewest=8 if path.maps else 32)


def forward(call: Call, setting: int, path: Routines) -> tuple[Tensor, ...]:
    """The call has no slots or checkpoints. Returns what `backward` would otherwise have to find again."""
    if rule := _rule_of_both(setting, call, path):
        *fields, maps = _enter(call, rule, path)
        table = Segments._make(fields)
        call = replace(_packed(call, table.offsets), initial=table.entries, initial_slots=table.own_slots)
        path.forward(replace(call, final_slots=None if call.final is None else table.final_slots, largest_cluster=4))
        return *table, maps
    if path.maps and (rule := segments.rule_for_waves(setting, call)):
        _forward_in_waves(call, rule, path)
    else:
        path.forward(call)
    return ()


def _rule_of_both(setting: int, call: Call, path: Routines) -> segments.Rule | None:
    """Only two of a backward's parts are serial, and they run side by side. So it takes many segments to pay."""
    return segments.rule_for(setting, call, fewest=16 if path.maps else 32)


def _enter(call: Call, rule: segments.Rule, path: Routines) -> tuple[Tensor, ...]:
    """The fields of `Segments` with all entries, and the maps."""
    table, longest = segments.cut(call, rule), rule.longest(call.q.shape[1])
    maps = find_maps(_packed(call, table.offsets), table.map_slots, table.spans, longest, path)
    path.advance(maps, table.chains, table.entries)
    return *table, maps


def _forward_in_waves(call: Call, rule: segments.Rule, path: Routines) -> None:
    """A sequence's first segment needs no map, so it runs while the others' are found, and leaves them half the GPU."""
    from isodelta._delta.split import waves

    assert path.maps is not None
    table, longest = waves.cut(call, rule), rule.longest(call.q.shape[1])
    shape = call.v.shape[2], call.k.shape[3], call.v.shape[3]
    starts = call.q.new_empty((call.sequences, *shape), dtype=torch.float32) if call.final is None else call.final
    call = _packed(call, table.offsets)
    first = replace(call, cu_seqlens=table.first_offsets, spans=table.first_spans, final=starts, largest_cluster=4)
    maps, entries = _empty_maps(call, table.spans), starts.new_empty((len(table.spans), *shape))
    path.maps(call, table.spans, longest, maps, first)
    path.scan(maps, table.chains, entries, False, starts)
    call = replace(call, initial=entries, initial_slots=table.own_slots, spans=table.later_spans)
    path.forward(replace(call, final_slots=None if call.final is None else table.final_slots, largest_cluster=2))


def backward(call: Call, grads: Grads, setting: int, path: Routines, kept: Sequence[Tensor] = ()) -> None:
    """`kept` is what `forward` returned, if that is at hand."""
    rule = _rule_of_both(setting, call, path)
    if rule is None:
        return path.backward(call, grads)
    *fields, maps = kept or _enter(replace(call, final=None), rule, path)
    table = Segments._make(fields)
    call = _packed(call, table.offsets)

    d_entries, d_exits = torch.empty_like(table.entries), torch.empty_like(table.entries)
    segments.gather(d_exits, call.final, table.final_slots)
    call = replace(call, initial=table.entries, final=d_exits)
    path.owe(call if path.maps else replace(call, cu_seqlens=_around(table)), d_entries, table.owing)
    path.retreat(maps, table.chains, d_entries)
    segments.gather(d_exits[:-1], d_entries[1:], table.own_slots[:-1], table.map_slots[:-1])
    del maps

    path.backward(call, Grads._make((*map(_flat, grads[:5]), None if grads.initial is None else d_entries)))
    if grads.initial is not None:
        segments.gather(grads.initial, d_entries, table.chains[:, 0])
    return None


def find_maps(call: Call, slots: Tensor, spans: Tensor, longest: int, path: Routines) -> Tensor:
    """Of some of a packed call's sequences, as `Segments.map_slots` and `spans` name them. None is above `longest`.

    N is the state that zeros become, and M is the one that the identity becomes when all values are zero.
    """
    maps = _empty_maps(call, spans)
    if len(maps) and path.maps is not None:
        path.maps(call, spans, longest, maps)
    elif len(maps):
        _maps_by_forward(call, slots, maps, path)
    return maps


def _empty_maps(call: Call, spans: Tensor) -> Tensor:
    key_dim, (_, _, v_heads, value_dim) = call.k.shape[3], call.v.shape
    return call.v.new_empty((len(spans), v_heads, key_dim, value_dim + key_dim), dtype=torch.float32)


def _maps_by_forward(call: Call, slots: Tensor, maps: Tensor, path: Routines) -> None:
    assert call.cu_seqlens is not None
    key_dim, value_dim = call.k.shape[3], call.v.shape[3]
    wanted = F.pad((call.cu_seqlens.diff() * (slots >= 0))[:, None], (1, 0))  # spares a GPU the other rows
    call = replace(call, initial_slots=slots, final_slots=slots, spans=wanted)
    start = F.pad(torch.eye(key_dim, dtype=maps.dtype, device=maps.device), (value_dim, 0))
    if mixed := segments.on_gpu(maps) and call.k.dtype != torch.float32:
        from isodelta._delta.split import gpu

        gpu.mix(start, undo=False)
    values = call.v, call.v.new_zeros(key_dim).expand(*call.v.shape[:3], -1)
    parts = (x.split((value_dim, key_dim), 3) for x in (start.expand_as(maps), maps))
    for v, initial, final in zip(values, *parts, strict=True):
        path.forward(replace(call, v=v, out=v.new_empty(v.shape), initial=initial, final=final))
    if mixed:
        gpu.mix(maps, undo=True)


def _around(table: Segments) -> Tensor:
    """Empties the segments before the first that follows an inner one, and after the last. They owe no gradient."""
    offsets, inner = table.offsets, table.map_slots[:-1] >= 0
    first, last = torch.where(inner, offsets[1:-1], 2**31 - 1).min(), torch.where(inner, offsets[2:], 0).max()
    return offsets.clamp(first, last)


def _flat(x: Tensor) -> Tensor:
    return x.flatten(0, 1).unsqueeze(0)


def _packed(call: Call, offsets: Tensor) -> Call:
    q, k, v, g, beta, out = map(_flat, (call.q, call.k, call.v, call.g, call.beta, call.out))
    return replace(call, q=q, k=k, v=v, g=g, beta=beta, out=out, cu_seqlens=offsets)
