"""One warp of a block asks L2 for the slot of a block that starts a little later.

It may rest on values that the previous kernel is still writing. So it trusts none, and leaves none in L1.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.step import requests, stored
from isodelta._delta.hopper.step.requests import Requests
from isodelta._delta.hopper.step.stored import CHUNK, ROUNDED, Storage


class Lookahead(NamedTuple):
    first: Any  # so many sequences prefetch for themselves, while the previous kernel ends
    distance: Any  # in sequences
    tokens: Any  # that a sequence is expected to get


@gluon.jit
def _to_l2(address: gl.tensor, size: gl.tensor) -> None:
    if size > 0:
        ptx._do_once("cp.async.bulk.prefetch.L2.global [$1], $2;", ",l,r", (address, size))


@gluon.jit
def _slot(asked: Requests, sequence: gl.tensor, sequences: gl.tensor) -> gl.tensor:
    address = asked.slots.pointer + sequence.to(gl.int64) * asked.slots.stride
    return gl.load(address, sequence < sequences, -1, cache_modifier=".cg")


@gluon.jit
def prefetch(asked: Requests, storage: Storage, ahead: Lookahead, sequence: gl.tensor, sequences: gl.tensor) -> None:
    """What this head will read for the sequence, and the cursor that the next such call will start from."""
    slot, later = _slot(asked, sequence, sequences), _slot(asked, sequence + ahead.distance, sequences)
    if (slot >= 0) & (slot < storage.slot_count):
        home = stored.home(storage, slot, gl.program_id(0))
        length, pending, folded, _ = requests.load_cursor(home.cursor, True)
        _to_l2(home.state, gl.to_tensor(ROUNDED * CHUNK))
        _to_l2(home.gates & -16, 8 * storage.rows + 8 & -16)
        wanted = (later >= 0) & (later < storage.slot_count)
        ptx.do("@$2 prefetch.global.L2 [$1];", ",l,b", (stored.home(storage, later, gl.program_id(0)).cursor, wanted))

        first, count = requests.ring_row(folded, storage), gl.maximum(length + pending - folded, 0)
        count = gl.minimum(count, storage.rows)
        before_end = gl.minimum(count, storage.rows - first)
        for i in gl.static_range(2):
            _to_l2(home[i] + 256 * first, 256 * before_end)
            _to_l2(home[i], 256 * (count - before_end))
        if count + ahead.tokens >= 64:
            _to_l2(home.state + ROUNDED * CHUNK, storage.state_bytes - ROUNDED * CHUNK)
