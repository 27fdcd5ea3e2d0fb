"""Adding up the programs' shares of a parameter's gradient, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from isodelta._core import tiles
from isodelta._core.launch import Launcher, overlap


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


def add(shares: Tensor, total: Tensor, columns: int) -> None:
    """`shares` is [lanes, at least the total's size]. A program takes that many `columns`, which affects the order."""
    (lanes, pitch), width = shares.shape, total.numel()
    grid = triton.cdiv(width, columns), 1, 1
    add_shares(grid, shares, total, lanes, width, pitch, 4096 // columns, columns, **overlap(total.device))
