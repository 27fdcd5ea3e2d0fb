"""Who composes which map. Nothing here affects a bit of the result.

A job is one head of one segment, or half of that. Halves take a little more of the GPU, but end sooner. So the long
jobs are halved if they would end well after the rest, and so are those of a last round that leaves most blocks idle.
Blocks take the jobs by ticket, the long ones first. The list's head holds the next ticket and the count.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.maps.reach import Spans, reach, span

WIDTH = gl.constexpr(8)  # integers in the list's head, and in each job
BOTH = gl.constexpr(2)  # halves
_HALVED = gl.constexpr(0.6)  # the time of half a job, over that of a whole one


class Job(NamedTuple):
    number: Any
    head: Any
    half: Any
    tiles: Any  # that count
    start: Any  # these three are the segment's `span`
    length: Any
    first: Any


@gluon.jit
def _store(at: gl.tensor, values: gl.tuple) -> None:
    for i in gl.static_range(len(values)):
        ptx.store_global(at + i, values[i], False)


@gluon.jit
def _describe(spans: Spans, i: gl.tensor) -> Job:
    number, head = gl.minimum(i // spans.v_heads, spans.maps - 1), i % spans.v_heads
    tiles = gl.where(i < spans.maps * spans.v_heads, reach(spans, number, head), 0)
    return Job(number, head, BOTH, tiles, *span(spans, number))


@gluon.jit
def _lanes_below(wanted: gl.tensor) -> gl.tensor:
    """How many of them want it."""
    text: gl.constexpr = """{ .reg .b32 below; mov.u32 below, %lanemask_lt;
        vote.sync.ballot.b32 $0, $1, -1; and.b32 $0, $0, below; popc.b32 $0, $0; }"""
    return gl.inline_asm_elementwise(text, "=r,b", [wanted], gl.int32, False, 1)


@gluon.jit
def write(jobs: gl.tensor, spans: Spans, blocks: gl.tensor) -> None:
    """By one warp."""
    longest, total, count = 0, 0, 0
    for base in range(0, spans.maps * spans.v_heads, 32):
        tiles = _describe(spans, base + ptx.lane()).tiles
        longest, total, count = gl.maximum(longest, tiles), total + tiles, count + gl.minimum(tiles, 1)
    longest, count = ptx.across_lanes("max", longest), ptx.across_lanes("add", count)
    halving, longs = _HALVED * longest * blocks >= ptx.across_lanes("add", total), 0
    for base in range(0, count, 32):  # spare maps come last
        longs += ptx.across_lanes("add", (2 * _describe(spans, base + ptx.lane()).tiles > longest).to(gl.int32))
    early = gl.where(halving, longs, 0)
    free = gl.maximum(blocks - 2 * early, 1)
    late = (count - early) % free
    late = gl.where(2 * late <= free, late, 0)
    _store(jobs, (blocks, count + early + late))

    longs = 0
    for base in range(0, count, 32):
        job = _describe(spans, base + ptx.lane())
        long = 2 * job.tiles > longest
        before = longs + _lanes_below(long)
        place = gl.where(long, before, count - 1 - (base + ptx.lane() - before))
        halved = ((place < early) | (place >= count - late)).to(gl.int32)
        place += gl.minimum(place, early) + gl.maximum(place - (count - late), 0)
        if job.tiles > 0:
            for i in range(1 + halved):
                _store(jobs + WIDTH * (1 + place + i), job[:2] + (gl.where(halved != 0, i, BOTH),) + job[3:])
        longs += ptx.across_lanes("add", long.to(gl.int32))


@gluon.jit
def read(jobs: gl.tensor, ticket: gl.tensor) -> Job:
    fields: gl.tuple = ()
    for i in gl.static_range(7):
        fields += (ptx.uniform(gl.load(jobs + WIDTH * (1 + ticket) + i)),)
    return Job(*fields)


@gluon.jit
def next_ticket(jobs: gl.tensor) -> gl.tensor:
    """For one warp."""
    text: gl.constexpr = "mov.u32 $0, 0; @$2 atom.global.add.u32 $0, [$1], 1;"
    return ptx.uniform(gl.inline_asm_elementwise(text, "=&r,l,b", [jobs, ptx.lane() == 0], gl.int32, False, 1))
