"""The delta rules by time: every rank runs its own segments, from the states that truly enter them.

A rank finds its segments' affine maps (see `_delta.split`), and composes those of each piece that its sequence
outlives. It then scans all ranks' pieces for a few heads, and sends each state to the rank where it enters a piece. So
its traffic does not grow with the group. The backward takes the state's gradient back through the same maps.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isodelta._core import library
from isodelta._delta import api, ops, split
from isodelta._delta.api import Arguments
from isodelta._delta.call import Call, GateForm
from isodelta._delta.split import segments
from isodelta.distributed import exchange
from isodelta.distributed.context import Context
from isodelta.distributed.links import Forward, Links, link


def run(context: Context, arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The states have a row for each of this rank's pieces. Initial ones count only where a sequence begins."""
    v, setting = arguments.v, arguments.segment
    if not context.chains:
        return api.launch(arguments._replace(cu_seqlens=context.own_offsets(v)))
    call = call_of(arguments, None, v)
    path = ops.routines_of(call)
    rule = split.forward_rule(setting, call, path)
    rules = rule if setting > 0 and rule else segments.filling(v.shape[2]), rule
    stateful = arguments.initial is not None
    links = context.once((v.device, v.shape[2], rules, stateful), lambda: link(context, v, *rules, stateful))

    given, (openers, opening) = arguments.initial, links.forward.openers
    if given is not None:
        given = (given.mT if arguments.v_first else given)[openers].float()
    with torch.no_grad():
        *maps, initial = _enter(context, links, replace(call, cu_seqlens=links.offsets, initial=given), path)
    if given is not None:
        initial.index_copy_(0, opening, given)  # for autograd
    plain = arguments._replace(cu_seqlens=links.offsets, initial=initial, v_first=False, keep_state=True, segment=0)
    out, final = api.launch(plain)
    if out.requires_grad:
        out, final = _Rewind.apply(out, final, (context, links, path, plain[9:]), *maps, *plain[:5], *plain[7:9])
    if arguments.keep_state:
        final = (final.mT if arguments.v_first else final)[links.closers].clone(memory_format=torch.contiguous_format)
    return out, final


def call_of(arguments: Arguments, offsets: Tensor | None, out: Tensor) -> Call:
    gates = GateForm(*arguments[7:11])
    return Call(*arguments[:5], out, arguments.scale, arguments.normalize, gates, offsets)


def _enter(context: Context, links: Links, call: Call, path: split.Routines) -> tuple[Tensor, ...]:
    """The maps of this rank's segments, those of the pieces that it scans, and the state that enters each segment."""
    within, across, (v_heads, value_dim) = links.forward, links.across, call.v.shape[2:]
    maps = split.find_maps(call, within.map_slots, within.spans, within.longest, path)
    states = maps.new_empty(len(within.map_slots), v_heads, call.k.shape[3], value_dim)
    if call.initial is None:
        states.index_fill_(0, within.openers[1], 0)
    else:
        states.zero_().index_copy_(0, within.openers[1], call.initial)

    own = _compose(maps, None if call.initial is None else states, within, path)
    pieces = exchange.to_heads(context, own, *across.leaving.counts)[across.leaving.order]
    path.advance(pieces, across.chains, scanned := pieces[..., :value_dim].clone(memory_format=torch.contiguous_format))
    states[within.entering] = exchange.to_rows(context, scanned[across.entering.borders], *across.entering.counts)
    path.advance(maps, within.chains, states)
    return maps, pieces, states


def _compose(maps: Tensor, states: Tensor | None, within: Forward, path: split.Routines) -> Tensor:
    """The maps of the pieces that a state leaves. The scan takes [S | I] to [M S + N | M], which folds S in."""
    if states is None:
        starts = maps[within.leaving]
    else:
        starts = F.pad(states[within.leaving], (0, states.shape[2]))
        starts.diagonal(states.shape[3], 2, 3).fill_(1)
    if not len(within.summary.chains):
        return starts
    table = maps.new_empty(within.summary.size, *maps.shape[1:])
    table[within.summary.firsts] = starts
    path.advance(maps, within.summary.chains, table)
    return table[within.summary.lasts]


class _Rewind(torch.autograd.Function):
    """Changes nothing. Its backward adds what later segments contribute to the gradient of each one's final state."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, final: Tensor, plan: tuple[Any, ...], *saved: Any) -> tuple[Tensor, Tensor]:
        ctx.plan = plan
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(out, final)  # or they would become views, which cannot be changed in place
        return out, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        (context, links, path, options), (maps, pieces, *tensors) = ctx.plan, ctx.saved_tensors
        within, across, v = links.backward, links.across, tensors[2]
        d_out = torch.zeros_like(v) if d_out is None else d_out
        d_out = d_out if library.is_plain(d_out) else d_out.clone()
        owed = maps.new_empty(len(links.offsets), *maps.shape[1:3], v.shape[3])
        for rows, tokens, offsets, spans in within.runs:
            arguments = Arguments._make((*(x[:, tokens] for x in tensors[:5]), None, None, *tensors[5:], *options))
            final = torch.zeros_like(owed[rows]) if d_final is None else d_final[rows]  # None would compile again
            path.owe(replace(call_of(arguments, offsets, d_out[:, tokens]), final=final), owed[rows], spans)

        own = owed[within.entering]
        if len(within.summary.chains):
            path.retreat(maps, within.summary.chains, own := own.clone())
        scanned = exchange.to_heads(context, own[within.summary.firsts], *across.entering.counts)[across.entering.order]
        path.retreat(pieces, across.chains, scanned)
        owed[within.leaving] = exchange.to_rows(context, scanned[across.leaving.borders], *across.leaving.counts)
        owed[within.closing] = 0
        path.retreat(maps, within.chains, owed)
        return d_out, owed[1:] if d_final is None else owed[1:].add_(d_final), *[None] * (len(ctx.needs_input_grad) - 2)
