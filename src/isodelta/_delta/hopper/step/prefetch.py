"""Asking L2 early for what a block will read.

This may rest on values that the previous kernel is still writing. So it trusts none, and leaves none in L1.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.step import requests, stored
from isodelta._delta.hopper.step.requests import Requests
from isodelta._delta.hopper.step.stored import CHUNK, ROUNDED, Home, Storage


class Lookahead(NamedTuple):
    first: Any  # so many sequences start at once, and prefetch their own rows while the previous kernel ends
    distance: Any  # the others' rows are prefetched by the block that is so many sequences ahead
    together: Any  # so many blocks start then. Later ones start when another block ends
    prompt: (
        Any  # so many of the first do not wait their turn. As many of the last find memory idle, and prefetch states
    )
    turn: Any  # cycles, a little less than memory takes to serve a block
    sorted: Any  # from this sequence on, those that may fold go first
    scouted: Any  # from this sequence on, one that folds may be taken over: see `kda.scout`
    rehearsing: Any  # so many blocks work out their job while the previous kernel ends
    even: Any  # the mean length, if a forward follows that may have several shapes, or else 0
    tokens: Any  # that a sequence is expected to get


@gluon.jit
def to_l2(address: gl.tensor, size: gl.tensor) -> None:
    if size > 0:
        ptx.do_once("cp.async.bulk.prefetch.L2.global [$1], $2;", ",l,r", (address, size))


@gluon.jit
def prefetch_state(storage: Storage, slot: gl.tensor, home: Home) -> None:
    if requests.exists(storage, slot):
        to_l2(home.state, gl.to_tensor(ROUNDED * CHUNK))


@gluon.jit
def prefetch_rows(
    asked: Requests, storage: Storage, ahead: Lookahead, sequence: gl.tensor, sequences: gl.tensor
) -> None:
    """What this head will read of the sequence's open tile, and the cursor that the next such call will start from."""
    slot = requests.peek_slot(asked, sequence, sequences)
    later = requests.peek_slot(asked, sequence + ahead.distance, sequences)
    if requests.exists(storage, slot):
        home = stored.home(storage, slot, gl.program_id(0))
        length, pending, folded, _ = requests.load_cursor(home.cursor, True)
        to_l2(home.gates & -16, 4 * storage.gate_width * storage.rows + 8 & -16)
        cursor = stored.home(storage, later, gl.program_id(0)).cursor
        ptx.do("@$2 prefetch.global.L2 [$1];", ",l,b", (cursor, requests.exists(storage, later)))

        first, count = requests.ring_row(folded, storage), gl.maximum(length + pending - folded, 0)
        count = gl.minimum(count, storage.rows)
        before_end = gl.minimum(count, storage.rows - first)
        for i in gl.static_range(2):
            to_l2(home[i] + 256 * first, 256 * before_end)
            to_l2(home[i], 256 * (count - before_end))


@gluon.jit
def await_turn(turns: gl.tensor, ahead: Lookahead) -> None:
    """Blocks that start together would share the memory, and then all compute while it idles, and so on in waves."""
    text: gl.constexpr = """{ .reg .b32 start, now; .reg .pred p; mov.u32 start, %clock;
        again: mov.u32 now, %clock; sub.u32 now, now, start; setp.lt.u32 p, now, $1; @p bra.uni again; }"""
    if ptx.warp() == 0:
        ptx.do(text, ",r", (turns * ahead.turn,))
    ptx.sync_warpgroup()
