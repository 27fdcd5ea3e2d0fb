"""Long sequences go on from the step kernel to the forward kernel.

The step kernel takes such a sequence to the end of its open tile, and keeps the rows of its last one. The forward does
all between, on the slot's own state. It learns where from a table, which has a row for each long sequence in the
batch's order and none for the others, so that a batch's decodes do not weigh on its schedule.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# A row of the table. OFFSET is as `cu_seqlens` would be with only the long sequences. The forward computes the tokens
# from FIRST to LAST, counted through the whole batch, and stores the state before two of them: FOLD's in SLOT, and
# SNAPSHOT's in TARGET. Row 0 holds only an OFFSET and, as FIRST, the count of rows.
OFFSET, FIRST, LAST, _, FOLD, SLOT, SNAPSHOT, TARGET, WIDTH = map(gl.constexpr, range(9))


class Spans(NamedTuple):
    table: Any
    above: Any  # a sequence with more tokens is long


@gluon.jit
def field(spans: Spans, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    """Where it is. Rows count from 1."""
    return spans.table + (WIDTH * row + column)
