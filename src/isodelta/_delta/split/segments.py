"""Where sequences are cut. That affects the bits, so it never depends on the rest of the batch."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._delta.call import TILE, Call

AUTO = -1  # as a setting; 0 cuts nothing, and any other is the length of a segment
_STREAMS = 128  # about as many as a large GPU runs at once
_LEAST = 1024  # tokens; shorter segments spend too much of their time on states
_AMPLE = 4096  # under this length, half as many segments do as well, and their scan is shorter


class Rule(NamedTuple):
    """A sequence longer than `above` is cut into `pieces` equal runs of tiles, unless they would be under `least`.
    One shorter than `ample` gets half as many. With a `lead`, one more comes first, of that many 16ths of their length.
    """

    above: int
    least: int
    pieces: int
    ample: int = 0
    lead: int = 0

    def most(self, length: int) -> int:
        return self.pieces if length >= self.ample else (self.pieces + 1) // 2

    def step(self, length: int) -> int:
        tiles = -(-length // TILE)
        return max(self.least, -(-16 * tiles // (16 * self.most(length) + self.lead)) * TILE)

    def first(self, length: int) -> int:
        return -(-self.step(length) * (self.lead or 16) // (16 * TILE)) * TILE

    def longest(self, tokens: int) -> int:
        """Of the segments that have maps, in sequences of at most this length."""
        return max(self.step(tokens), self.step(min(tokens, self.ample - 1)))

    def starts(self, start: int, end: int) -> list[int]:
        length = end - start
        return [start] if length <= self.above else [start, *range(start + self.first(length), end, self.step(length))]


def setting(split_time: object) -> int:
    if isinstance(split_time, bool):
        return AUTO if split_time else 0
    if not isinstance(split_time, int):
        raise TypeError(f"split_time is a {checks.kind(split_time)}; it must be True, False or a number of tokens")
    if not 0 < split_time < 2**30 or split_time % TILE:
        raise ValueError(f"split_time is {split_time}; a segment must be a positive multiple of {TILE}, below 2^30")
    return split_time


def filling(v_heads: int) -> Rule:
    """Enough segments for one sequence to fill a GPU."""
    pieces = max(1, _STREAMS // v_heads)
    return Rule(0, _LEAST, pieces, _AMPLE * max(pieces, 8))


def rule_for(setting: int, call: Call, fewest: int) -> Rule | None:
    """None if no sequence of the call can be cut. Under `fewest` segments, their maps cost more than they save.
    Under 2048 tokens for each value head, one sequence gains less than a batch of them loses."""
    v_heads = call.v.shape[2]
    if setting == AUTO:
        rule = filling(v_heads)._replace(above=2048 * max(v_heads, 2) - 1)
    else:
        rule = Rule(setting, setting, 2**20)
    worthwhile = setting != 0 and rule.pieces >= fewest
    return rule if worthwhile and call.q.shape[1] > rule.above and call.sequences > 0 else None


def rule_for_waves(setting: int, call: Call) -> Rule | None:
    """With so many heads that there are few segments, it pays to spare the first its map. The others then fill half
    the streams, and the first is about as long as a stream gets while their maps are found."""
    v_heads, above = call.v.shape[2], 1536 * call.v.shape[2] - 1
    applies = setting == AUTO and 8 < v_heads <= 16 and call.q.shape[1] > above and call.sequences > 0
    return Rule(above, _LEAST, _STREAMS // 2 // v_heads, lead=12) if applies else None


class Segments(NamedTuple):
    """A packed batch of R segments. Each sequence has at least one, and spare ones at the end are empty.

    Each segment but its sequence's last has a map. That of segment r, in sequence n, is number r - n.
    From a bad offset on, every sequence has one segment, whose end is -1.
    """

    offsets: Tensor  # [R + 1]
    chains: Tensor  # [N, 3]: each sequence's first segment, how many maps it has, and the first of those
    own_slots: Tensor  # [R]: r, or -1 if it is spare
    final_slots: Tensor  # [R]: n if it ends its sequence, or -1
    map_slots: Tensor  # [R]: its map, or -1
    spans: Tensor  # [R - N, 3]: each map's first token, its length or -1 if it is spare, and the tiles of earlier maps
    owing: Tensor  # [R - N, 3]: likewise the segment that each map leads to, but with its number last
    entries: Tensor  # [R, HV, K, V]: the state that enters each, in fp32. The other fields are int32


def most_maps(call: Call, rule: Rule) -> int:
    batch, length = call.q.shape[:2]
    most = min(call.sequences, batch * length // (rule.above + 1)) * (rule.most(length) - (not rule.lead))
    return most if rule.lead else min(max(batch * length - 1, 0) // rule.least, most)  # a lead may be under `least`


def cut(call: Call, rule: Rule) -> Segments:
    """Of the entries, only each sequence's first is filled in. After a bad offset, `call.final` becomes NaN."""
    batch, length = call.q.shape[:2]
    count, maps = call.sequences, most_maps(call, rule)
    rows = count + maps
    shapes = (rows + 1, (count, 3), rows, rows, rows, (maps, 3), (maps, 3))
    entries = call.q.new_empty((rows, call.v.shape[2], call.k.shape[3], call.v.shape[3]), dtype=torch.float32)
    table = Segments._make((*(call.q.new_empty(shape, dtype=torch.int32) for shape in shapes), entries))
    if on_gpu(call.q):
        from isodelta._delta.split import gpu

        gpu.cut(table, call, rule)
    else:
        offsets = [n * length for n in range(batch + 1)] if call.cu_seqlens is None else call.cu_seqlens.tolist()
        _fill(table, offsets, rule)
        entries[table.chains[:, 0]] = 0 if call.initial is None else call.initial.float()
    return table


def gather(target: Tensor, source: Tensor | None, rows: Tensor, wanted: Tensor | None = None) -> None:
    """Rows of states. A negative one is zeros, and so is an absent source. Where `wanted` is negative, target stays."""
    if on_gpu(target):
        from isodelta._delta.split import gpu

        gpu.gather(target, source, rows, wanted)
        return
    for i, (row, flag) in enumerate(
        zip(rows.tolist(), (rows.abs() if wanted is None else wanted).tolist(), strict=True)
    ):
        if flag >= 0:
            target[i] = 0 if source is None or row < 0 else source[row]


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def spans_of(segments: list[tuple[int, int]], spare: int = 0) -> list[tuple[int, int, int]]:
    """`Segments.spans`, from the first token and the end of each segment that has a map."""
    tiles = [0, *itertools.accumulate(-(-(end - start) // TILE) for start, end in segments)]
    return [(start, end - start, tiles[i]) for i, (start, end) in enumerate(segments)] + [(0, -1, tiles[-1])] * spare


def _fill(table: Segments, offsets: list[int], rule: Rule) -> None:
    records: list[tuple[int, ...]] = []
    mapped: list[tuple[int, int]] = []
    chains, owing = [], []
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        starts = rule.starts(start, end)
        chains.append((len(records), len(starts) - 1, len(mapped)))
        owing += [(a, b - a, len(records) + i) for i, (a, b) in enumerate(itertools.pairwise([*starts, end])) if i]
        for segment in itertools.pairwise(starts):
            records.append((segment[0], len(records), -1, len(mapped)))
            mapped.append(segment)
        records.append((starts[-1], len(records), n, -1))
    spare = len(table.spans) - len(mapped)
    bounds, *slots = zip(*records, *[(offsets[-1], -1, -1, -1)] * spare, strict=True)
    fields = (*bounds, offsets[-1]), chains, *slots, spans_of(mapped, spare), owing + [(0, -1, 0)] * spare
    for target, values in zip(table, fields, strict=False):
        target.copy_(torch.tensor(values, device="cpu").view(target.shape))
