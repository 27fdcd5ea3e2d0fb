"""Adding up the programs' shares of a parameter's gradient, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from isodelta._core import launch, tiles
from isodelta._core.launch import Launcher

_TILE = 4096  # values that a program of the sum loads at once


@Launcher
@triton.jit(do_not_specialize=("lanes",))
def add_shares(
    shares: tl.tensor, dweight: tl.tensor, lanes: int,
    WIDTH: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Both tensors are fresh, so the width alone decides the layout, and with it the order inside `tl.sum`."""
    tiles.follow()
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # There are few programs, so each keeps several tiles in flight.
    for first in tl.range(0, lanes, ROWS, num_stages=4):
        lane = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(shares + lane.to(tl.int64) * PITCH + column, (lane < lanes) & (column < PITCH), other=0.0)
    tl.store(dweight + column, tl.sum(total, 0), column < WIDTH)


@Launcher
@triton.jit(do_not_specialize=("lanes",))
def fold_shares(shares: tl.tensor, lanes: int, PITCH: tl.constexpr, ROWS: tl.constexpr) -> None:
    """Runs the loop of `add_shares` on the whole GPU, and leaves its totals in the first ROWS shares."""
    tiles.follow()
    place = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total, size = tl.zeros((ROWS,), tl.float32), tl.cast(lanes, tl.int64) * PITCH
    for first in range(0, lanes, 16 * ROWS):
        for i in tl.static_range(16):
            at = tl.cast(first + i * ROWS, tl.int64) * PITCH + place
            total += tl.load(shares + at, at < size, other=0.0)
    tl.store(shares + place, total, place < size)


def add(shares: Tensor, total: Tensor, columns: int, *, many: bool = False) -> None:
    """`shares` is [lanes, at least the total's size]. A program takes that many `columns`, which affects the order.

    `many` affects no bit. It serves thousands of narrow shares, for which there would be too few programs.
    """
    (lanes, pitch), width, rows = shares.shape, total.numel(), _TILE // columns
    options = launch.overlap(total.device)
    if many:
        grid = triton.cdiv(min(lanes, rows) * pitch, rows), 1, 1
        fold_shares(grid, shares, lanes, pitch, rows, num_warps=16, **options)  # so that all loads are in flight
        lanes = min(lanes, rows)
    add_shares((triton.cdiv(width, columns), 1, 1), shares, total, lanes, width, pitch, rows, columns, **options)
