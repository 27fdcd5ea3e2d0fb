"""How far back into a segment its map reaches, for each head.

A tile enters the map times the decay of all later ones. Once that underflows fp32, the tile and all before it add
exactly zero, and so does the state that enters the segment. They need not be visited. The state's gradient likewise
owes nothing to a tile once the decay of all earlier ones underflows.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import copies, ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.schedule import Tile, index
from isodelta._delta.rounding import LOG2E

SHORT = gl.constexpr(32)  # tiles; in a segment of no more, all count, since looking would cost more than it saves
SHARED = gl.constexpr(2 * 32 * 4)
_EACH = gl.constexpr(8)  # tiles that a warp sums at a time
# Gates are summed as integers, rounded towards no decay, with this many to a halving.
_HALVING = gl.constexpr(1024)
_UNDERFLOW = gl.constexpr(127 * _HALVING.value)


class Spans(NamedTuple):
    """`Segments.spans`, and the [maps, HV] tiles that count in those that are not short."""

    pointer: Any
    reaches: Any
    maps: Any
    v_heads: Any


@gluon.jit
def follow() -> None:
    """Waits for the kernel before, and lets the next one get ready."""
    ptx.do("griddepcontrol.wait;")
    ptx.do("griddepcontrol.launch_dependents;")


@gluon.jit
def span(spans: Spans, number: gl.tensor) -> gl.tuple:
    """The first token, the length and the first record."""
    at = spans.pointer + 3 * number
    return gl.load(at), gl.load(at + 1), gl.load(at + 2)


@gluon.jit
def reach(spans: Spans, number: gl.tensor, head: gl.tensor) -> gl.tensor:
    """How many of the segment's last tiles count."""
    tiles = (span(spans, number)[1] + 63) >> 6
    return gl.where(tiles > SHORT, gl.load(spans.reaches + number * spans.v_heads + head), tiles)


@gluon.jit
def load_gates(gates: Gates, tile: Tile) -> gl.tuple:
    return copies.load_gates(gates, tile, 2 * ptx.lane()), copies.load_gates(gates, tile, 2 * ptx.lane() + 1)


@gluon.jit
def apply_gates(gates: Gates, loaded: gl.tuple, head: gl.tensor) -> gl.tuple:
    """(g, beta) of each lane's two tokens."""
    a_log = None if gates.a_log is None else index(gates.a_log, head)
    dt_bias = None if gates.dt_bias is None else index(gates.dt_bias, head)
    return copies.apply_gates(gates, loaded[0], a_log, dt_bias), copies.apply_gates(gates, loaded[1], a_log, dt_bias)


@gluon.jit
def _halvings(g: gl.tensor) -> gl.tensor:
    return gl.where(g < 0.0, g * (-LOG2E * _HALVING), 0.0).to(gl.int32)


@gluon.jit
def gated_delta_reach(gates: Gates, spans: Spans, BACK: gl.constexpr) -> None:
    """A block takes one head of one segment, from its end or, going BACK, its start. Each warp sums a few tiles."""
    warp, lane = ptx.warp(), ptx.lane()
    ptx.declare_shared()
    ptx.do("bar.sync 1, 512;")
    follow()
    head = gl.program_id(0) % spans.v_heads
    start, length, _ = span(spans, gl.program_id(0) // spans.v_heads)
    tiles = ptx.uniform((length + 63) >> 6)
    left, spent, sums = gl.where(tiles > SHORT, tiles, 0), 0, 0
    while (left > 0) & (spent < _UNDERFLOW):
        last, own = left - 1 - _EACH * warp, gl.to_tensor(0)
        loaded: gl.tuple = ()
        for i in gl.static_range(_EACH):
            token = 64 * (tiles - 1 - (last - i) if BACK else last - i)
            tile = Tile(0, head, start + token, gl.where(last >= i, length - token, 0), False)
            loaded += ((copies.load_gates(gates, tile, lane), copies.load_gates(gates, tile, 32 + lane)),)
        totals: gl.tuple = ()
        for i in gl.static_range(_EACH):
            early, late = apply_gates(gates, loaded[i], head)
            own += gl.minimum(ptx.across_lanes("add", _halvings(early[0]) + _halvings(late[0])), _UNDERFLOW)
            totals += (own,)
        ptx.store_shared(ptx.shared(0) + sums + 4 * warp, own.to(gl.float32))
        ptx.do("bar.sync 1, 512;")
        of_warp = ptx.load_shared(ptx.shared(0) + sums + 4 * (lane & 15)).to(gl.int32)
        later = spent + ptx.across_lanes("add", gl.where(lane < warp, of_warp, 0))
        if (last >= 0) & (later < _UNDERFLOW) & ((later + own >= _UNDERFLOW) | (last < _EACH)):
            count = tiles - last
            for i in gl.static_range(_EACH - 1):
                count += (later + totals[i] < _UNDERFLOW).to(gl.int32)
            ptx.store_global(spans.reaches + gl.program_id(0), gl.minimum(count, tiles), False)
        spent += ptx.across_lanes("add", gl.where(lane < 16, of_warp, 0))
        left, sums = left - 16 * _EACH, sums ^ 64
