"""The delta rules by time: every rank runs its own pieces, from the states that truly enter them.

A piece that its sequence outlives is an affine map of the state (see `_delta.split`). Each rank scans all such maps for
a few heads, and sends each state to the rank where it enters a piece. So a rank's traffic does not grow with the group.
In the backward the scan takes the state's gradient the other way, through the same matrices.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isodelta._delta import api, ops, split
from isodelta._delta.api import Arguments
from isodelta._delta.call import Call, GateForm
from isodelta._delta.split import scan
from isodelta.distributed import exchange
from isodelta.distributed.context import Context, Piece, bounds, evenly


class _Side(NamedTuple):
    """The pieces of chains that a state leaves, or those that one enters."""

    own: list[Piece]
    numbers: Tensor  # of those
    rows: Tensor  # in the table of chains, rank after rank
    counts: tuple[list[int], list[int]]  # of each rank: its pieces, and the heads that it scans


class _Links(NamedTuple):
    leaving: _Side
    entering: _Side
    firsts: Tensor  # each chain's first row
    order: Tensor  # of the gathered maps, for the scan


def _link(context: Context, v: Tensor) -> _Links:
    chains, heads = context.chains, [*map(len, evenly(v.shape[2], context.ranks))]
    rows = {piece: row for row, piece in enumerate(itertools.chain.from_iterable(chains))}

    def side(part: slice) -> _Side:
        by_rank: list[list[Piece]] = [[] for _ in range(context.ranks)]
        for piece in sorted((p for chain in chains for p in chain[part]), key=lambda p: p.number):
            by_rank[piece.rank].append(piece)
        own, places = by_rank[context.rank], context.indices((rows[p] for row in by_rank for p in row), v)
        return _Side(own, context.indices((p.number for p in own), v), places, ([*map(len, by_rank)], heads))

    leaving = [(p.rank, p.number) for chain in chains for p in chain[:-1]]
    arrival = {key: i for i, key in enumerate(sorted(leaving))}
    firsts = context.indices([0, *itertools.accumulate(map(len, chains))], v, torch.int32)
    return _Links(side(slice(-1)), side(slice(1, None)), firsts, context.indices(map(arrival.__getitem__, leaving), v))


def run(context: Context, call: Arguments) -> tuple[Tensor, Tensor]:
    """The states have a row for each of this rank's pieces. Initial ones count only where a sequence begins."""
    pieces, (_, _, v_heads, value_dim) = context.pieces[context.rank], call.v.shape
    call = call._replace(cu_seqlens=context.own_offsets(call.v))
    if not context.chains:
        return api.launch(call)

    links = _link(context, call.v)
    if call.initial is None:
        initial = call.v.new_zeros((len(pieces), v_heads, call.k.shape[3], value_dim), dtype=torch.float32)
    else:
        initial = (call.initial.mT if call.v_first else call.initial).float().index_fill(0, links.entering.numbers, 0)
    plain = call._replace(initial=initial, v_first=False, keep_state=True)
    with torch.no_grad():
        maps, entries = _enter(context, links, plain)
    out, final = api.launch(plain._replace(initial=initial.index_copy(0, links.entering.numbers, entries)))
    if out.requires_grad:
        out, final = _Rewind.apply(out, final, context, links, call[9:], maps, *call[:5], call.A_log, call.dt_bias)
    return out, final.mT.contiguous() if call.v_first and call.keep_state else final


def _enter(context: Context, links: _Links, call: Arguments) -> tuple[Tensor, Tensor]:
    """The maps that this rank scans, and the states that enter its pieces."""
    assert call.initial is not None
    _, v_heads, key_dim, value_dim = call.initial.shape
    path = ops.routines_of(call_on(context, call._replace(initial=None), [], call.v))
    own = [call.initial.new_empty(0, v_heads, key_dim, value_dim + key_dim)]
    own += [split.transfer(call_on(context, call, pieces, call.v), path) for pieces in _runs(links.leaving.own)]
    maps = exchange.to_heads(context, torch.cat(own), *links.leaving.counts)[links.order]
    states = maps.new_zeros(len(maps) + len(context.chains), maps.shape[1], key_dim, value_dim)
    if states.numel():  # the ranks may outnumber the heads
        path.advance(maps, links.firsts, states)
    return maps, exchange.to_rows(context, states[links.entering.rows], *links.entering.counts)


class _Rewind(torch.autograd.Function):
    """Changes nothing. Its backward adds what later ranks contribute to the gradients of this rank's final states."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, final: Tensor, context: Context, links: _Links, options: tuple[Any, ...], *saved: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.context, ctx.links, ctx.options = context, links, options
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(out, final)  # or they would become views, which cannot be changed in place
        return out, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        context, links, (maps, *tensors) = ctx.context, ctx.links, ctx.saved_tensors
        call = Arguments._make((*tensors[:5], None, None, *tensors[5:], *ctx.options))
        own, done = d_final.new_empty(len(links.entering.own), *d_final.shape[1:]), 0
        for pieces in _runs(links.entering.own):
            part = call_on(context, call, pieces, d_out)
            part.final = d_final.narrow(0, pieces[0].number, len(pieces))
            ops.routines_of(part).rewind(part, own.narrow(0, done, len(pieces)))
            done += len(pieces)

        gathered = exchange.to_heads(context, own, *links.entering.counts)
        d_entries, d_exits = gathered.new_empty(2, len(maps) + len(context.chains), *gathered.shape[1:])
        d_entries.index_copy_(0, links.entering.rows, gathered)
        scan.retreat(maps, links.firsts, d_exits, d_entries)
        later = exchange.to_rows(context, d_exits[links.leaving.rows], *links.leaving.counts)
        return d_out, d_final.index_add(0, links.leaving.numbers, later), *[None] * (len(ctx.needs_input_grad) - 2)


def _runs(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Neighbours, which one call can take."""
    for _, run in itertools.groupby(enumerate(pieces), lambda pair: pair[1].number - pair[0]):
        yield [piece for _, piece in run]


def call_on(context: Context, call: Arguments, pieces: Sequence[Piece], out: Tensor) -> Call:
    """Just some neighbouring pieces."""
    offsets = bounds(pieces)
    q, k, v, g, beta, out = (x[:, offsets[0] : offsets[-1]] for x in (*call[:5], out))
    packing = None if len(pieces) == 1 else context.indices((x - offsets[0] for x in offsets), q, torch.int32)
    initial = None if call.initial is None else call.initial.narrow(0, pieces[0].number, len(pieces))
    gates = GateForm(call.A_log, call.dt_bias, call.lower_bound, call.beta_scale)
    return Call(q, k, v, g, beta, out, call.scale, call.normalize, gates, packing, initial)
