"""Choosing the shape of cluster by its expected time. The choice never affects a bit of the result."""

import math
from typing import NamedTuple

from isodelta._delta.hopper.schedule import PAD

# Microseconds a tile on an H100, by blocks in the cluster: for one stream alone, and for each on a full GPU.
PACE = {1: (2.37, 2.48), 2: (1.14, 1.31), 4: (0.74, 0.78), 6: (0.67, 0.69)}


class Shape(NamedTuple):
    blocks: int
    team_size: int
    teams: int
    low: float  # it is the fastest when the longest stream's share of a head's tiles is in (low, high]
    high: float


def _teams(clusters: int, group: int) -> tuple[int, int]:
    """The team size, and the count. A size of 1 costs a tenth in K and Q read again, and one of 2 next to nothing."""
    sizes = [n for n in range(1, min(group, clusters) + 1) if group % n == 0]
    size = max(sizes, key=lambda n: clusters // n * n * (1 - 0.1 / n**2))
    return size, clusters // size


def candidates(
    clusters: dict[int, int],
    v_heads: int,
    group: int,
    tokens: int,
    sequences: int,
    packed: bool,
    or_fewer: bool = False,
    pace: dict[int, tuple[float, float]] = PACE,
) -> list[Shape]:
    """The shapes to launch, the one for equal lengths first. `clusters` says how many of each size run at once.

    For each tile of a head, a shape takes the larger of its time for the longest stream and its time for all work.
    """
    least = 1 / sequences
    most = (tokens / 64 + PAD.value) / (tokens / 64 + PAD.value * (1 if or_fewer else sequences)) if packed else least
    shapes: list[Shape] = []
    high, work_of_larger = math.inf, math.inf
    for blocks in sorted((blocks for blocks in pace if clusters.get(blocks)), reverse=True):
        alone, loaded = pace[blocks]
        size, teams = _teams(clusters[blocks], group)
        work = loaded * v_heads / (size * teams)
        if shapes:
            high = work_of_larger / alone  # up to here this shape beats the next larger one
            if work >= work_of_larger or high <= least:
                continue
            shapes[-1] = shapes[-1]._replace(low=high)
        shapes.append(Shape(blocks, size, teams, -math.inf, high))
        work_of_larger = work
    possible = [shape for shape in reversed(shapes) if shape.low < most]
    if len(possible) > 1:  # each further launch costs every batch a microsecond or two
        slower, faster = (pace[shape.blocks][0] for shape in possible[-2:])
        if faster > 0.85 * slower and (slower - faster) * tokens / 64 < 40:
            possible.pop()
    return [*possible[:-1], possible[-1]._replace(high=math.inf)]
