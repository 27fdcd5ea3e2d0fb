"""Who composes which map. Nothing here affects a bit of the result.

A job is the N or the M of one head of one segment, or half of that. Halves take more of the GPU, but end sooner. So the
long jobs are halved if they would end well after the rest, and so are those of a last round that leaves most blocks
idle. Blocks take the jobs by ticket, the long ones first. The list's head holds the next ticket and the count.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.maps.reach import Spans, reach, span

WIDTH = gl.constexpr(8)  # integers in the list's head, and in each job
BOTH = gl.constexpr(2)  # halves
_HALVED = gl.constexpr(0.65)  # the time of half a job, over that of a whole one


class Job(NamedTuple):
    half: Any
    of_m: Any
    number: Any
    head: Any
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
    """A spare map has no tiles, and nor has an M that does not reach its segment's start: it is zero."""
    number, head = (i >> 1) // spans.v_heads, (i >> 1) % spans.v_heads
    tiles = reach(spans, gl.minimum(number, spans.maps - 1), head)
    start, length, first = span(spans, gl.minimum(number, spans.maps - 1))
    wanted = (number < spans.maps) & ((i & 1 == 0) | (64 * tiles >= length))
    return Job(BOTH, i & 1, number, head, gl.where(wanted, tiles, 0), start, length, first)


@gluon.jit
def _lanes_below(wanted: gl.tensor) -> gl.tensor:
    """How many of them want it."""
    text: gl.constexpr = """{ .reg .b32 below; mov.u32 below, %lanemask_lt;
        vote.sync.ballot.b32 $0, $1, -1; and.b32 $0, $0, below; popc.b32 $0, $0; }"""
    return gl.inline_asm_elementwise(text, "=r,b", [wanted], gl.int32, False, 1)


@gluon.jit
def _last_round(count: gl.tensor, blocks: gl.tensor, taken: gl.tensor, rounds: gl.tensor) -> gl.tensor:
    """How many jobs to halve at the end, if some blocks are `taken` for the first few rounds."""
    free = gl.maximum(blocks - taken, 1)
    after = count - free * gl.ceil(rounds).to(gl.int32)
    count, blocks = gl.where(after > 0, after, count), gl.where(after > 0, blocks, free)
    return gl.where(2 * (count % blocks) <= blocks, count % blocks, 0)


@gluon.jit
def write(jobs: gl.tensor, spans: Spans, blocks: gl.tensor) -> None:
    """By one warp."""
    longest, total, count, end = 0, 0, 0, 0
    for base in range(0, 2 * spans.maps * spans.v_heads, 32):
        tiles = _describe(spans, base + ptx.lane()).tiles
        longest, total, count = gl.maximum(longest, tiles), total + tiles, count + gl.minimum(tiles, 1)
        end = gl.where(tiles > 0, base + 32, end)
    longest, count, end = ptx.across_lanes("max", longest), ptx.across_lanes("add", count), ptx.across_lanes("max", end)
    total, longs, of_longs = ptx.across_lanes("add", total), 0, 0
    for base in range(0, end, 32):
        tiles = _describe(spans, base + ptx.lane()).tiles
        longs, of_longs = longs + (2 * tiles > longest).to(gl.int32), of_longs + gl.where(2 * tiles > longest, tiles, 0)
    of_longs = ptx.across_lanes("add", of_longs)
    pays = total + (2 * _HALVED - 1) * of_longs <= 0.9 * longest * blocks  # with a margin for uneven rounds
    early = gl.where(pays, ptx.across_lanes("add", longs), 0)
    short_time = (total - of_longs) / gl.maximum(count - early, 1)
    late = _last_round(count - early, blocks, 2 * early, _HALVED * longest / gl.maximum(short_time, 1.0))
    _store(jobs, (blocks, count + early + late))

    longs, shorts = 0, 0
    for base in range(0, end, 32):
        job = _describe(spans, base + ptx.lane())
        long, short = 2 * job.tiles > longest, (job.tiles > 0) & (2 * job.tiles <= longest)
        place = gl.where(long, longs + _lanes_below(long), count - 1 - shorts - _lanes_below(short))
        halved = ((place < early) | (place >= count - late)).to(gl.int32)
        place += gl.minimum(place, early) + gl.maximum(place - (count - late), 0)
        if job.tiles > 0:
            for i in range(1 + halved):
                _store(jobs + WIDTH * (1 + place + i), (gl.where(halved != 0, i, BOTH),) + job[1:])
        longs += ptx.across_lanes("add", long.to(gl.int32))
        shorts += ptx.across_lanes("add", short.to(gl.int32))


@gluon.jit
def read(jobs: gl.tensor, ticket: gl.tensor) -> Job:
    fields: gl.tuple = ()
    for i in gl.static_range(WIDTH):
        fields += (ptx.uniform(gl.load(jobs + WIDTH * (1 + ticket) + i)),)
    return Job(*fields)
