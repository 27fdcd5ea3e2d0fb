"""Long sequences go on to the forward kernel.

The step kernel takes such a sequence to the end of its open tile, and keeps the rows of its last one. It leaves the
forward a table of `schedule.Spans`, with a row for each long sequence in the batch's order and none for the others.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.schedule import Batch, index

# A row of the table. Tokens count through the whole batch. Row 0 holds only an OFFSET and, as FIRST, the count of rows.
OFFSET, FIRST, LAST, SLOT, FOLD, TARGET, SNAPSHOT, _, WIDTH = map(gl.constexpr, range(9))


class Relay(NamedTuple):
    table: Any
    above: Any  # a sequence with more tokens is long


@gluon.jit
def _before(relay: Relay, batch: Batch, sequence: gl.tensor) -> gl.tuple:
    """How many long sequences come before this one, and their tokens."""
    if batch.offsets is None:
        return sequence, sequence * batch.tokens
    else:
        count, tokens = 0, 0
        for s in range(ptx.lane(), sequence, 32):
            length = (index(batch.offsets, s + 1) - index(batch.offsets, s)).to(gl.int32)
            count, tokens = count + (length > relay.above), tokens + gl.where(length > relay.above, length, 0)
        return ptx.across_lanes("add", count), ptx.across_lanes("add", tokens)


@gluon.jit
def count(relay: Relay, batch: Batch, sound: gl.tensor) -> None:
    if (gl.program_id(0) == 0) & (batch.tokens > relay.above):
        rows, _ = _before(relay, batch, sound)
        gl.store(relay.table + OFFSET, 0)
        gl.store(relay.table + FIRST, rows)


@gluon.jit
def hand_on(
    relay: Relay,
    batch: Batch,
    sequence: gl.tensor,
    shift: gl.tensor,
    start: gl.tensor,
    tokens: gl.tensor,
    stop: gl.tensor,
    stores: gl.tuple,
) -> None:
    """The forward takes over at position `stop`. `shift` leads from positions to tokens."""
    slot, folded, target, snapshot = stores
    row, earlier = _before(relay, batch, sequence)
    at, live = relay.table + WIDTH * (row + 1), slot >= 0
    gl.store(at + OFFSET, earlier + tokens)
    gl.store(at + FIRST, gl.where(live, stop, start + tokens) + shift)
    gl.store(at + LAST, start + tokens + shift)
    gl.store(at + SLOT, slot)
    gl.store(at + FOLD, gl.where(live & (folded > stop), folded + shift, -1))
    gl.store(at + TARGET, target)
    gl.store(at + SNAPSHOT, gl.where(live & (snapshot > stop), snapshot + shift, -1))
