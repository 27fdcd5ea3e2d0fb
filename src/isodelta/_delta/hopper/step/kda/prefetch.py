"""Asking L2 early for the rows and notes of a block of tokens. As in `step.prefetch`, no value is trusted."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.step import requests, stored
from isodelta._delta.hopper.step.kda import gates as ring
from isodelta._delta.hopper.step.kda import notes
from isodelta._delta.hopper.step.prefetch import to_l2
from isodelta._delta.hopper.step.stored import Storage


@gluon.jit
def rings(home: gl.tuple, storage: Storage, row: gl.tensor, count: gl.tensor, STEP: gl.constexpr) -> None:
    """So many rows of k, v and the gates. A STEP of 2 leaves out v."""
    before_end = gl.minimum(count, storage.rows - row)
    for i in gl.static_range(0, 3, STEP):
        to_l2(home[i] + (256, 256, ring.ROW)[i] * row, (256, 256, ring.ROW)[i] * before_end)
    if count > before_end:
        for i in gl.static_range(0, 3, STEP):
            to_l2(home[i], (256, 256, ring.ROW)[i] * (count - before_end))


@gluon.jit
def prefetch_rows(slot: gl.tensor, storage: Storage) -> None:
    """What this head will read before the state. Doing so for blocks that have yet to start gains nothing."""
    if requests.exists(storage, slot):
        home = stored.home(storage, slot, gl.program_id(0))
        length, pending, folded, _ = requests.load_cursor(home.cursor, True)
        start, noted = gl.minimum(gl.maximum(length + pending - folded, 0), 63), notes.locate(home, storage)
        rings(home, storage, requests.ring_row(folded + (start & 48), storage), start & 15, 1)
        to_l2(noted, gl.where(start < 16, 0, notes.SOLVED + notes.image_size(start >> 4)))
        to_l2(noted + notes.NEXT, notes.PER_BLOCK * (start >> 4 & 1))
        to_l2(noted + notes.FAR, notes.PER_BLOCK * (start >> 4 & 2))


@gluon.jit
def prefetch_cursor(slot: gl.tensor, storage: Storage) -> None:
    """And the count of noted blocks, for a block of threads that starts soon."""
    home = stored.home(storage, slot, gl.program_id(0))
    operands = home.cursor, notes.locate(home, storage) + notes.MARKS, requests.exists(storage, slot)
    ptx.do("@$3 prefetch.global.L2 [$1]; @$3 prefetch.global.L2 [$2];", ",l,l,b", operands)
