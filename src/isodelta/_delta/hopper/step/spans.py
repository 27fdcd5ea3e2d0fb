"""Long sequences go on from the step kernel to the forward kernel.

The step kernel keeps the rows of such a sequence's last tile. The forward does the rest, on the slot's own state. It
learns where from a table, which has a row for each long sequence in the batch's order and none for the others, so that
a batch's decodes do not weigh on its schedule.

A first tile that begins with rows of the slot cannot be read from the call's tensors. The step kernel gathers it and
leaves an image of its shared memory. Where there is no room for that, and for KDA, it computes that tile itself. Of a
key head's value heads, only the first has K in its image, and only the last has Q.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import MATRIX

# A row of the table. OFFSET is as `cu_seqlens` would be with only the long sequences. The forward computes the tokens
# from FIRST to LAST, counted through the whole batch, from the state in SLOT. It goes in three legs, each given as the
# token before which it ends and the slot that then gets the state, unless that is negative. OLD always is. Its
# complement counts the slot's rows in the image, and FIRST lies so many before the sequence. Row 0 holds only an OFFSET
# and, as FIRST, the count of rows.
OFFSET, FIRST, SNAPSHOT, TARGET, FOLD, SLOT, LAST, OLD, WIDTH = map(gl.constexpr, range(9))
FEWEST = 4

# In an image, in bytes.
KEYS, QUERIES, VALUES, GATES = (gl.constexpr(2 * i * MATRIX.value) for i in range(4))
IMAGE = gl.constexpr(GATES.value + 512)


class Spans(NamedTuple):
    table: Any
    imaged: Any  # a constant: whether there can be images
    images: Any  # [room, HV]
    heads: Any  # HV
    room: Any  # for the images of so many rows
    above: Any  # a sequence with more tokens is long


@gluon.jit
def image(spans: Spans, row: gl.tensor, head: gl.tensor) -> gl.tensor:
    """Its address."""
    return spans.images.to(gl.int64) + ((row - 1) * spans.heads + head) * IMAGE


@gluon.jit
def field(spans: Spans, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    """Where it is. Rows count from 1."""
    return spans.table + (WIDTH * row + column)


@gluon.jit
def count(spans: Spans) -> gl.tensor:
    """Of the rows. The load takes the first few along into L1, so the table has at least FEWEST."""
    words = gl.load(spans.table + ptx.lane())
    return ptx.across_lanes("max", gl.where(ptx.lane() == FIRST, words, 0))
