"""The tables for splitting time over ranks, worked out on the host once for each context and kind of call.

There are two levels of chains (see `_delta.split.scan`). Across ranks a chain is a sequence, with a row for each border
between its pieces. Within a rank it is a piece, with a row for each of its segments.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._delta.split import segments
from isodelta._delta.split.segments import Rule
from isodelta.distributed.context import Context, Piece, bounds, evenly

Rows = slice | Tensor  # neighbours are a slice, so that reading them costs no copy
Chain = tuple[int, int, int]


class Side(NamedTuple):
    """The pieces that a state leaves for another, or those that it enters from one, rank after rank."""

    borders: Rows  # of each
    order: Rows  # and the inverse: the piece at each border
    counts: tuple[list[int], list[int]]  # of each rank: its pieces, and the heads that it scans


class Across(NamedTuple):
    leaving: Side
    entering: Side
    chains: Tensor


class Summary(NamedTuple):
    """A scan through some pieces for one result each, in a table of its own."""

    chains: Tensor
    size: int
    firsts: Rows
    lasts: Rows


class Forward(NamedTuple):
    """A segment has a map if its state goes on to another, on any rank."""

    map_slots: Tensor  # as in `Segments`
    spans: Tensor
    longest: int  # of those
    leaving: Rows  # the first segments of the pieces that a state leaves, or without an initial state their maps
    summary: Summary  # of those pieces
    entering: Rows  # the first segments of the pieces that a state enters
    openers: tuple[Rows, Tensor]  # the other pieces, and their first segments
    chains: Tensor


class Backward(NamedTuple):
    """Row r of its table is first the gradient that segment r owes, and then that which segment r - 1 is owed."""

    runs: list[tuple[slice, slice, Tensor, Tensor]]  # of neighbours that owe one: segments, tokens, offsets and spans
    entering: Rows  # all segments of the pieces that a state enters
    summary: Summary  # of those pieces
    leaving: Rows  # the rows after the pieces that a state leaves
    closing: Rows  # and after the others
    chains: Tensor


class Links(NamedTuple):
    offsets: Tensor  # of all segments
    closers: Rows  # each piece's last segment
    across: Across
    forward: Forward
    backward: Backward


class _Cut(NamedTuple):
    """A piece, in segments."""

    first: int
    size: int
    first_map: int
    entered: bool
    left: bool

    @property
    def maps(self) -> int:
        return self.size - 1 + self.left


class _Tables(NamedTuple):
    context: Context
    like: Tensor

    def integers(self, values: Iterable[int]) -> Tensor:
        return self.context.indices(values, self.like, torch.int32)

    def triples(self, values: Iterable[Chain]) -> Tensor:
        return self.integers(itertools.chain.from_iterable(values)).view(-1, 3)

    def chains(self, values: Iterable[Chain]) -> Tensor:
        return self.triples(chain for chain in values if chain[1] > 0)

    def rows(self, values: Iterable[int]) -> Rows:
        rows = [*values]
        run = range(first := rows[0] if rows else 0, first + len(rows))
        return slice(run.start, run.stop) if rows == [*run] else self.context.indices(rows, self.like)

    def summary(self, chains: Sequence[tuple[int, int]]) -> Summary:
        """From the steps and the first map of each."""
        *firsts, size = 0, *itertools.accumulate(steps + 1 for steps, _ in chains)
        whole = [(first, *chain) for first, chain in zip(firsts, chains, strict=True)]
        return Summary(self.chains(whole), size, self.rows(firsts), self.rows(x[0] + x[1] for x in whole))


def link(context: Context, v: Tensor, shared_rule: Rule, rule: Rule | None, stateful: bool) -> Links:
    """`shared_rule` cuts the pieces of sequences that straddle ranks, and `rule` the others."""
    tables, pieces = _Tables(context, v), context.pieces[context.rank]
    leaving, entering = ([p for chain in context.chains for p in chain[part]] for part in (slice(-1), slice(1, None)))
    left, entered = set(leaving), set(entering)
    offsets: list[int] = []
    cuts, maps = [], 0
    for piece in pieces:
        own_rule = shared_rule if piece in left or piece in entered else rule
        starts = own_rule.starts(piece.row, piece.row + piece.length) if own_rule else [piece.row]
        cuts.append(cut := _Cut(len(offsets), len(starts), maps, piece in entered, piece in left))
        offsets += starts
        maps += cut.maps
    offsets.append(bounds(pieces)[-1])

    firsts = [0, *itertools.accumulate(len(chain) - 1 for chain in context.chains)]
    chains = tables.chains((first, end - first - 1, first + 1) for first, end in itertools.pairwise(firsts))
    return Links(
        tables.integers(offsets),
        tables.rows(cut.first + cut.size - 1 for cut in cuts),
        Across(_side(tables, leaving), _side(tables, entering), chains),
        _forward(tables, cuts, offsets, stateful),
        _backward(tables, cuts, offsets),
    )


def _side(tables: _Tables, pieces: list[Piece]) -> Side:
    ranks, indices = tables.context.ranks, range(len(pieces))
    borders, counts = sorted(indices, key=lambda i: (pieces[i].rank, pieces[i].number)), [0] * ranks
    for piece in pieces:
        counts[piece.rank] += 1
    heads = [*map(len, evenly(tables.like.shape[2], ranks))]
    return Side(tables.rows(borders), tables.rows(sorted(indices, key=borders.__getitem__)), (counts, heads))


def _forward(tables: _Tables, cuts: list[_Cut], offsets: list[int], stateful: bool) -> Forward:
    slots = [cut.first_map + i if i < cut.maps else -1 for cut in cuts for i in range(cut.size)]
    spans = segments.spans_of([(offsets[i], offsets[i + 1]) for i, slot in enumerate(slots) if slot >= 0])
    left, openers = [cut for cut in cuts if cut.left], [i for i, cut in enumerate(cuts) if not cut.entered]
    skipped = int(not stateful)
    return Forward(
        tables.integers(slots),
        tables.triples(spans),
        max((span[1] for span in spans), default=0),
        tables.rows(cut.first if stateful else cut.first_map for cut in left),
        tables.summary([(cut.size - skipped, cut.first_map + skipped) for cut in left]),
        tables.rows(cut.first for cut in cuts if cut.entered),
        (tables.rows(openers), tables.context.indices((cuts[i].first for i in openers), tables.like)),
        tables.chains((cut.first, cut.size - 1, cut.first_map) for cut in cuts),
    )


def _backward(tables: _Tables, cuts: list[_Cut], offsets: list[int]) -> Backward:
    owing, runs = [i > 0 or cut.entered for cut in cuts for i in range(cut.size)], []
    for owes, group in itertools.groupby(range(len(owing)), owing.__getitem__):
        if owes:
            run = [*group]
            ends = offsets[run[0] : run[-1] + 2]
            own = tables.integers(x - ends[0] for x in ends)
            spans = tables.triples((a - ends[0], b - a, i) for i, (a, b) in enumerate(itertools.pairwise(ends)))
            runs.append((slice(run[0], run[-1] + 1), slice(ends[0], ends[-1]), own, spans))
    entered = [cut for cut in cuts if cut.entered]
    return Backward(
        runs,
        tables.rows(cut.first + i for cut in entered for i in range(cut.size)),
        tables.summary([(cut.size - 1, cut.first_map) for cut in entered]),
        tables.rows(cut.first + cut.size for cut in cuts if cut.left),
        tables.rows(cut.first + cut.size for cut in cuts if not cut.left),
        tables.chains((cut.first + 1, cut.maps - 1, cut.first_map + 1) for cut in cuts),
    )
