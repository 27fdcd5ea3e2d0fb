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

from isodelta._delta import api, ops, split
from isodelta._delta.api import Arguments
from isodelta._delta.call import Call, GateForm
from isodelta._delta.split import segments
from isodelta.distributed import exchange, links
from isodelta.distributed.context import Context
from isodelta.distributed.links import Across, Within


def run(context: Context, arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The states have a row for each of this rank's pieces. Initial ones count only where a sequence begins."""
    v, setting = arguments.v, arguments.segment
    if not context.chains:
        return api.launch(arguments._replace(cu_seqlens=context.own_offsets(v)))
    call = call_of(arguments, None, v)
    path = ops.routines_of(call)
    rule = split.forward_rule(setting, call, path)
    rules = rule if setting > 0 and rule else segments.filling(v.shape[2]), rule
    across, within = context.once((v.device, v.shape[2], rules), lambda: links.link(context, v, *rules))

    given = arguments.initial
    if given is not None:
        given = (given.mT if arguments.v_first else given)[within.openers[0]].float()
    with torch.no_grad():
        *maps, initial = _enter(context, across, within, replace(call, cu_seqlens=within.offsets, initial=given), path)
    if given is not None:
        initial.index_copy_(0, within.openers[1], given)  # for autograd
    plain = arguments._replace(cu_seqlens=within.offsets, initial=initial, v_first=False, keep_state=True, segment=0)
    out, final = api.launch(plain)
    if out.requires_grad:
        out, final = _Rewind.apply(
            out, final, (context, across, within, path, plain[9:]), *maps, *plain[:5], *plain[7:9]
        )
    if arguments.keep_state:
        final = (final.mT if arguments.v_first else final)[within.closers].contiguous()
    return out, final


def call_of(arguments: Arguments, offsets: Tensor | None, out: Tensor) -> Call:
    gates = GateForm(*arguments[7:11])
    return Call(*arguments[:5], out, arguments.scale, arguments.normalize, gates, offsets)


def _table(maps: Tensor, firsts: Tensor) -> Tensor:
    """Zero states for these chains, and one more."""
    count, v_heads, key_dim, width = maps.shape
    return maps.new_zeros(count + len(firsts), v_heads, key_dim, width - key_dim)


def _enter(context: Context, across: Across, within: Within, call: Call, path: split.Routines) -> tuple[Tensor, ...]:
    """The maps of this rank's segments, those of the pieces that it scans, and the state that enters each segment."""
    maps = split.find_maps(call, within.map_slots, within.spans, path)
    states = _table(maps, within.firsts)
    if call.initial is not None:
        states.index_copy_(0, within.entries[within.openers[1]], call.initial)[-1] = 0

    # The scan takes [S | I] to [M S + N | M], which is a piece's map with any initial state folded in.
    composed = F.pad(states, (0, call.k.shape[3]))
    composed.diagonal(states.shape[3], 2, 3).fill_(1)
    path.advance(maps, within.firsts, composed)
    pieces = exchange.to_heads(context, composed[across.leaving.own], *across.leaving.counts)[across.order]
    path.advance(pieces, across.firsts, scanned := _table(pieces, across.firsts))
    entering = exchange.to_rows(context, scanned[across.entering.rows], *across.entering.counts)
    path.advance(maps, within.firsts, states.index_copy_(0, across.entering.own, entering))
    return maps, pieces, states[within.entries]


class _Rewind(torch.autograd.Function):
    """Changes nothing. Its backward adds what later segments contribute to the gradient of each one's final state."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, final: Tensor, plan: tuple[Any, ...], *saved: Any) -> tuple[Tensor, Tensor]:
        ctx.plan = plan
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(out, final)  # or they would become views, which cannot be changed in place
        return out, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        (context, across, within, path, options), (maps, pieces, *tensors) = ctx.plan, ctx.saved_tensors
        d_states = _table(maps, within.firsts)
        for rows, tokens, offsets in within.runs:
            arguments = Arguments._make((*(x[:, tokens] for x in tensors[:5]), None, None, *tensors[5:], *options))
            call = replace(call_of(arguments, offsets, d_out[:, tokens]), final=d_final[rows])
            path.rewind(call, own := d_final.new_empty(d_final[rows].shape))
            d_states.index_copy_(0, within.entries[rows], own)

        path.retreat(maps, within.firsts, composed := d_states.clone())
        gathered = exchange.to_heads(context, composed[across.entering.own], *across.entering.counts)
        scanned = _table(pieces, across.firsts).index_copy_(0, across.entering.rows, gathered)
        path.retreat(pieces, across.firsts, scanned)
        later = exchange.to_rows(context, scanned[across.leaving.rows], *across.leaving.counts)
        path.retreat(maps, within.firsts, d_states.index_copy_(0, across.leaving.own, later))
        return d_out, d_states[within.exits].add_(d_final), *[None] * (len(ctx.needs_input_grad) - 2)
