"""The forward and the backward of a split call, built on those of any path."""

from collections.abc import Callable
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
    rewind: Callable[[Call, Tensor], None]  # of the backward, only the initial state's gradient
    maps: Callable[[Call, Tensor, Tensor], None] | None = None  # given `Segments.spans`; else `forward` finds them
    advance: Callable[[Tensor, Tensor, Tensor], None] = scan.advance


def forward(call: Call, setting: int, path: Routines) -> None:
    """The call has no slots or checkpoints."""
    rule = segments.rule_for(setting, call, fewest=8 if path.maps else 16)
    if rule is None:
        return path.forward(call)
    table = segments.cut(call, rule)
    call = _packed(call, table)
    path.advance(_maps(call, table, path), table.firsts, table.entries)
    final_slots = None if call.final is None else table.final_slots
    return path.forward(replace(call, initial=table.entries, initial_slots=table.own_slots, final_slots=final_slots))


def backward(call: Call, grads: Grads, setting: int, path: Routines) -> None:
    """Only two of a backward's parts are serial, and they run side by side. So it takes more segments to pay."""
    rule = segments.rule_for(setting, call, fewest=32)
    if rule is None:
        return path.backward(call, grads)
    table = segments.cut(replace(call, final=None), rule)
    call = _packed(call, table)
    path.advance(maps := _maps(call, table, path), table.firsts, table.entries)

    d_entries, d_exits = torch.empty_like(table.entries), torch.zeros_like(table.entries)
    if call.final is not None:
        d_exits[table.firsts[1:] - 1] = call.final.float()
    call = replace(call, initial=table.entries, final=d_exits)
    path.rewind(call, d_entries)
    scan.retreat(maps, table.firsts, d_exits, d_entries)
    del maps

    path.backward(call, Grads._make((*map(_flat, grads[:5]), None if grads.initial is None else d_entries)))
    if grads.initial is not None:
        torch.index_select(d_entries, 0, table.firsts[:-1], out=grads.initial)
    return None


def transfer(call: Call, path: Routines) -> Tensor:
    """Each whole sequence's map, [N, HV, K, V + K]. Its N is the state that `call.initial` becomes."""
    start = _identity(call, call.sequences)
    if call.initial is not None:
        start = torch.cat((call.initial.float(), start[..., call.v.shape[3] :]), 3)
    table = segments.cut(replace(call, initial=start), segments.filling(call.v.shape[2]), through=True)
    path.advance(_maps(_packed(call, table), table, path), table.firsts, table.entries)
    return table.entries[table.firsts[1:] - 1]


def _flat(x: Tensor) -> Tensor:
    return x.flatten(0, 1).unsqueeze(0)


def _packed(call: Call, table: Segments) -> Call:
    q, k, v, g, beta, out = map(_flat, (call.q, call.k, call.v, call.g, call.beta, call.out))
    return replace(call, q=q, k=k, v=v, g=g, beta=beta, out=out, cu_seqlens=table.offsets)


def _identity(call: Call, count: int) -> Tensor:
    """The map of no tokens."""
    _, _, v_heads, value_dim = call.v.shape
    identity = torch.eye(call.k.shape[3], dtype=torch.float32, device=call.k.device)
    return F.pad(identity, (value_dim, 0)).expand(count, v_heads, -1, -1)


def _maps(call: Call, table: Segments, path: Routines) -> Tensor:
    """N is the state that zeros become, and M is the one that the identity becomes when all values are zero."""
    key_dim, (_, _, v_heads, value_dim) = call.k.shape[3], call.v.shape
    maps = table.entries.new_empty((len(table.spans), v_heads, key_dim, value_dim + key_dim))
    if path.maps is not None:
        path.maps(call, table.spans, maps)
        return maps
    spans = F.pad((table.offsets.diff() * (table.map_slots >= 0))[:, None], (1, 0))  # spares a GPU the other rows
    call = replace(call, initial_slots=table.map_slots, final_slots=table.map_slots, spans=spans)
    values = call.v, call.v.new_zeros(key_dim).expand(*call.v.shape[:3], -1)
    starts, results = (x.split((value_dim, key_dim), 3) for x in (_identity(call, len(maps)), maps))
    for v, initial, final in zip(values, starts, results, strict=True):
        path.forward(replace(call, v=v, out=v.new_empty(v.shape), initial=initial, final=final))
    return maps
