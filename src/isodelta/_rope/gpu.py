"""Tiling and launching the rotation's kernel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from isodelta._core import rows
from isodelta._rope import kernels


@dataclass(frozen=True, eq=False)  # made once each, and hashed by identity at every launch
class Plan:
    """What the kernel is compiled for. A program takes `rows` heads by `block` channels, of both q and k."""

    pairs_t: int
    pairs_h: int
    width: int
    unit: int  # see `rows.locate`
    transposed: bool
    rows: int
    block: int
    blocks: int
    warps: int


def _tiling(width: int) -> tuple[int, int, int]:
    """Rows, channels and warps."""
    block = min(rows.power_of_two(width), rows.PAIRWISE_CHUNK)
    tile = max(block, 1024)
    return tile // block, block, tile // 256


@functools.cache
def plan_for(pairs_t: int, pairs_h: int, width: int, unit: int, transposed: bool) -> Plan:
    tile_rows, block, warps = _tiling(width)
    return Plan(pairs_t, pairs_h, width, unit, transposed, tile_rows, block, -(-width // block), warps)


def rotate(
    q: Tensor,
    k: Tensor,
    tables: Sequence[Tensor],
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_out: Tensor,
    k_out: Tensor,
    eps: float,
    q_scale: float | None,
    transposed: bool,
) -> None:
    _, frames, height, width, heads, channels = shape = q.shape
    count = q.numel() // channels
    group, unit, inputs = rows.locate(shape, q, k)
    plan = plan_for(tables[0].shape[1], tables[2].shape[1], channels, unit, transposed)
    constants = [None if x is None else x.contiguous() for x in (*tables, q_weight, k_weight)]
    kernels.rotate(
        (-(-count // plan.rows) * plan.blocks, 1, 1), *inputs, *constants, q_out, k_out,
        count, group, frames, height, width, heads, float(channels), eps, q_scale, plan, num_warps=plan.warps,
    )  # fmt: skip
