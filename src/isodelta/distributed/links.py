"""The tables for splitting time over ranks, worked out on the host once for each context and kind of call.

There are two levels of chains (see `_delta.split.scan`). Across ranks a chain is a sequence, with a row for each of its
pieces. Within a rank it is a piece, with a row for each of its segments and one more for the state that leaves it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._delta.split import segments
from isodelta._delta.split.segments import Rule
from isodelta.distributed.context import Context, Piece, bounds, evenly


class Side(NamedTuple):
    """The pieces that a state leaves for another, or those that it enters from one."""

    own: Tensor  # this rank's: the rows of those states in its own table
    rows: Tensor  # all, rank after rank: the rows of those states in the table across ranks
    counts: tuple[list[int], list[int]]  # of each rank: its pieces, and the heads that it scans


class Across(NamedTuple):
    leaving: Side
    entering: Side
    firsts: Tensor
    order: Tensor  # of the gathered maps, for the scan


class Within(NamedTuple):
    """Only pieces that are shared or cut have chains. The table ends in a row of zeros, for all other segments."""

    offsets: Tensor  # of all segments
    map_slots: Tensor  # as in `Segments`
    spans: Tensor
    firsts: Tensor
    entries: Tensor  # for each segment, the row of the state that enters it
    exits: Tensor  # and that leaves it
    runs: list[tuple[slice, slice, Tensor]]  # of neighbours that have maps: their segments, their tokens and offsets
    openers: tuple[Tensor, Tensor]  # the pieces that begin a sequence, and their first segments
    closers: Tensor  # each piece's last segment


def link(context: Context, v: Tensor, shared_rule: Rule, rule: Rule | None) -> tuple[Across, Within]:
    """`shared_rule` cuts the pieces of sequences that straddle ranks, and `rule` the others."""
    shared, pieces = set(itertools.chain.from_iterable(context.chains)), context.pieces[context.rank]
    starts: list[int] = []
    entries: list[int] = []
    heads, firsts, rows = [0], [0], {}
    for piece in pieces:
        own_rule = shared_rule if piece in shared else rule
        cuts = own_rule.starts(piece.row, piece.row + piece.length) if own_rule else [piece.row]
        if piece in shared or len(cuts) > 1:
            rows[piece] = firsts[-1], firsts[-1] + len(cuts)
            firsts.append(rows[piece][1] + 1)
        entries += range(*rows[piece]) if piece in rows else [-1]
        starts += cuts
        heads.append(len(starts))

    def table(values: Sequence[int]) -> Tensor:
        return context.indices(values, v, torch.int32)

    offsets, numbers, runs = [*starts, bounds(pieces)[-1]], itertools.count(), []
    for mapped, group in itertools.groupby(range(len(starts)), lambda i: entries[i] >= 0):
        if mapped:
            run = [*group]
            ends = offsets[run[0] : run[-1] + 2]
            runs.append((slice(run[0], run[-1] + 1), slice(ends[0], ends[-1]), table([x - ends[0] for x in ends])))
    spans = segments.spans_of([(offsets[i], offsets[i + 1]) for i, row in enumerate(entries) if row >= 0])
    openers = [piece.number for piece in pieces if piece.position == 0]
    within = Within(
        table(offsets),
        table([next(numbers) if row >= 0 else -1 for row in entries]),
        table([x for span in spans for x in span]).view(-1, 3),
        table(firsts),
        context.indices((row if row >= 0 else firsts[-1] for row in entries), v),
        context.indices((row + 1 if row >= 0 else firsts[-1] for row in entries), v),
        runs,
        (context.indices(openers, v), context.indices((heads[i] for i in openers), v)),
        context.indices((head - 1 for head in heads[1:]), v),
    )
    return _across(context, v, rows), within


def _across(context: Context, v: Tensor, own_rows: dict[Piece, tuple[int, int]]) -> Across:
    chains, heads = context.chains, [*map(len, evenly(v.shape[2], context.ranks))]
    rows = {piece: row for row, piece in enumerate(itertools.chain.from_iterable(chains))}

    def side(pieces: list[Piece], leaving: bool) -> Side:
        pieces = sorted(pieces, key=lambda p: (p.rank, p.number))
        counts = [0] * context.ranks
        for piece in pieces:
            counts[piece.rank] += 1
        own = context.indices((own_rows[p][leaving] for p in pieces if p.rank == context.rank), v)
        return Side(own, context.indices((rows[p] + leaving for p in pieces), v), (counts, heads))

    leaving, entering = ([p for chain in chains for p in chain[part]] for part in (slice(-1), slice(1, None)))
    arrival = {p: i for i, p in enumerate(sorted(leaving, key=lambda p: (p.rank, p.number)))}
    firsts = context.indices([0, *itertools.accumulate(map(len, chains))], v, torch.int32)
    return Across(
        side(leaving, True), side(entering, False), firsts, context.indices(map(arrival.__getitem__, leaving), v)
    )
