"""Long sequences go on from the step kernel to the forward kernel.

The step kernel takes such a sequence to the end of its open tile, and keeps the rows of its last one. The forward does
all between, on the slot's own state. It learns where from a table, which has a row for each long sequence in the
batch's order and none for the others, so that a batch's decodes do not weigh on its schedule.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx

# A row of the table. OFFSET is as `cu_seqlens` would be with only the long sequences. The forward computes the tokens
# from FIRST to LAST, counted through the whole batch, from the state in SLOT. It goes in three legs, each given as the
# token before which it ends and the slot that then gets the state; either may be -1. Row 0 holds only an OFFSET and, as
# FIRST, the count of rows.
OFFSET, FIRST, SNAPSHOT, TARGET, FOLD, SLOT, LAST, NOWHERE, WIDTH = map(gl.constexpr, range(9))
FEWEST = 4


class Spans(NamedTuple):
    table: Any
    above: Any  # a sequence with more tokens is long


@gluon.jit
def field(spans: Spans, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    """Where it is. Rows count from 1."""
    return spans.table + (WIDTH * row + column)


@gluon.jit
def count(spans: Spans) -> gl.tensor:
    """Of the rows. The load takes the first few along into L1, so the table has at least FEWEST."""
    words = gl.load(spans.table + ptx.lane())
    return ptx.across_lanes("max", gl.where(ptx.lane() == FIRST, words, 0))
