"""Who computes which tiles. Nothing here affects a bit of the result.

A stream is one sequence for one value head. A team is a few clusters that take neighbouring value heads of one key
head in step, so that only one of them misses L2 for K and Q. All of a team's possible streams lie end to end on a line,
counted in tiles, and each team takes an equal stretch of it, no shorter than the longest stream. It works through its
stretch backwards. So a stream that is cut in two begins at once in one team and ends last in the next, which picks up
the fp32 state. Blocks start in index order, so a team only ever waits for one that is already running.

The grid is (blocks of a cluster, team size, teams). A bundle is the value heads that a team takes at once.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.step.spans import FIRST, LAST, OLD, Spans, field, image

PAD = gl.constexpr(4)  # tiles added to each stream's length: its state costs time too, and an empty one needs a place

# What becomes of a sequence. The last two read no state: they start from zeros and from NaN.
LIVE, PADDING, FAULTY = map(gl.constexpr, range(3))

# Which tiles of each stream a launch takes: all, the first half, or the others.
WHOLE, EARLY, LATE = map(gl.constexpr, range(3))


class Indices(NamedTuple):
    pointer: Any
    stride: Any


class Slots(NamedTuple):
    indices: Indices
    limit: Any


class Batch(NamedTuple):
    sequences: Any
    tokens: Any  # in a row of the batch
    bundles: Any  # value heads / team size
    offsets: Indices | None
    initial_slots: Slots | None
    final_slots: Slots | None
    spans: Spans | None = None  # for the cache: which part of each sequence to compute, and where that lies
    parts: Indices | None = None  # `Call.spans`
    heads: Any = None  # if given, each sequence is one stream, and they take so many heads in turns
    leg: Any = None  # WHOLE, EARLY or LATE


class Stretch(NamedTuple):
    batch: Batch
    sound: Any  # how many sequences come before the first bad offset
    low: Any
    cursor: Any  # (sequence, bundle, position) at its high end
    tiles: Any


class Piece(NamedTuple):
    """The part of a stream that falls in one stretch."""

    sequence: Any
    head: Any
    start: Any  # tokens, counted through the whole batch
    end: Any
    status: Any
    resumes: Any  # another team began the stream
    pauses: Any  # another team ends it


class Tile(NamedTuple):
    batch_row: Any
    head: Any
    start: Any  # in its row of the batch
    rows: Any
    blank: Any  # its output is zero, whatever its inputs hold


class Opening(NamedTuple):
    """A stream's first tile, if that begins with rows of a cache. Those are not counted in `start` and `rows`."""

    batch_row: Any
    head: Any
    start: Any
    rows: Any
    blank: Any
    old: Any  # how many there are
    image: Any  # of all 64 rows: see `spans`


@gluon.jit
def index(indices: Indices, i: gl.tensor) -> gl.tensor:
    return gl.load(indices.pointer + i.to(gl.int64) * indices.stride)


@gluon.jit
def count_used(batch: Batch, slots: Slots) -> gl.tensor:
    """Empty sequences without a request need no work. At the batch's end they need no place on the line either."""
    used, base = 1, 0
    while base < batch.sequences:
        s = gl.minimum(base + ptx.lane(), batch.sequences - 1)
        spare = (index(batch.offsets, s) == index(batch.offsets, s + 1)) & (index(slots.indices, s) < 0)
        used = gl.maximum(used, gl.where(spare, 0, s + 1))
        base += 32
    return ptx.across_lanes("max", used)


@gluon.jit
def _on_line(batch: Batch, tokens: gl.tensor) -> gl.tensor:
    return tokens >> (6 if batch.leg is None else 6 + (batch.leg != WHOLE))


@gluon.jit
def survey(batch: Batch) -> gl.tuple:
    """How many sequences come before the first bad offset, and a bound on a stream's length on the line."""
    if batch.offsets is None:
        return batch.sequences, _on_line(batch, batch.tokens - 1) + 1 + PAD
    else:
        sound, longest, base = batch.sequences, 0, 0
        while base < batch.sequences:
            s = gl.minimum(base + ptx.lane(), batch.sequences - 1)
            first, last = index(batch.offsets, s), index(batch.offsets, s + 1)
            bad = (first < 0) | (first > last) | (last > batch.tokens)
            sound = gl.minimum(sound, ptx.across_lanes("min", gl.where(bad, s, sound)))
            longest = gl.maximum(longest, gl.where(bad, 0, _on_line(batch, last) - _on_line(batch, first)).to(gl.int32))
            base += 32
        return sound, ptx.across_lanes("max", longest) + PAD


@gluon.jit
def offset(batch: Batch, sound: gl.tensor, sequence: gl.tensor) -> gl.tensor:
    """The tokens before a sequence. From the first bad offset on, sequences are empty."""
    if batch.offsets is None:
        return sequence * batch.tokens
    else:
        return gl.where(sound > 0, index(batch.offsets, gl.minimum(sequence, sound)).to(gl.int32), 0)


@gluon.jit
def extent(batch: Batch, sound: gl.tensor, sequence: gl.tensor) -> gl.tuple:
    """A sequence's first and last token."""
    first, last = offset(batch, sound, sequence), offset(batch, sound, sequence + 1)
    if batch.parts is not None:
        first, last = first + index(batch.parts, 2 * sequence), first + index(batch.parts, 2 * sequence + 1)
    if batch.spans is not None:
        first, last = gl.load(field(batch.spans, sequence + 1, FIRST)), gl.load(field(batch.spans, sequence + 1, LAST))
    return first, last


@gluon.jit
def _measure(batch: Batch, sound: gl.tensor, sequence: gl.tensor) -> gl.tuple:
    """The leg's first and last token, where the sequence's streams begin on the line, and the length of each there."""
    begin, end = _on_line(batch, offset(batch, sound, sequence)), _on_line(batch, offset(batch, sound, sequence + 1))
    mark, size = begin - _on_line(batch, offset(batch, sound, 0)) + PAD * sequence, end - begin + PAD
    first, last = extent(batch, sound, sequence)
    if batch.leg is not None:
        middle = first + 64 * (last - first >> 7)
        first, last = gl.where(batch.leg == LATE, middle, first), gl.where(batch.leg == EARLY, middle, last)
    return first, last, batch.bundles * mark, size


@gluon.jit
def _locate(distance: gl.tensor, bundles: gl.tensor, size: gl.tensor, tiles: gl.tensor) -> gl.tuple:
    """At a distance into a sequence's streams: the bundle that ends at or after it, and the tiles before it.

    A stream's padding comes before its tiles.
    """
    distance = gl.minimum(gl.maximum(distance, 1), bundles * size)
    bundle = ((distance - 1).to(gl.uint32) // size.to(gl.uint32)).to(gl.int32)
    return bundle, bundle * tiles + gl.maximum(distance - (bundle + 1) * size + tiles, 0)


@gluon.jit
def measure_line(batch: Batch) -> gl.tuple:
    """The count of sound sequences, and the lengths of the longest stream and of one bundle's streams together."""
    sound, longest = survey(batch)
    tiles = _on_line(batch, offset(batch, sound, batch.sequences)) - _on_line(batch, offset(batch, sound, 0))
    return sound, longest, tiles + PAD * batch.sequences


@gluon.jit
def find_stretch(
    batch: Batch, sound: gl.tensor, longest: gl.tensor, length: gl.tensor, among: gl.tuple | None = None
) -> gl.tuple:
    """The rest of this team's `Stretch`. Each warp works it out for itself, a sequence a lane.

    If only some neighbouring teams share the line, `among` is this one's place among them, and their count.
    """
    team, teams = (gl.program_id(2), gl.num_programs(2)) if among is None else among
    total = batch.bundles * length
    quota = gl.cdiv(total, teams)
    # A cut costs about PAD tiles. For less than that, take whole streams, which cuts none if all are as long.
    whole = gl.cdiv(quota, longest) * longest
    quota = gl.where((quota < longest) | (whole - quota <= PAD), whole, quota)
    low = gl.minimum(team.to(gl.int64) * quota, total).to(gl.int32)
    high = low + gl.minimum(quota, total - low)

    sequence, bundle, count, base = 0, 0, 0, 0
    while base < batch.sequences:
        s = gl.minimum(base + ptx.lane(), batch.sequences - 1)
        first, last, begin, size = _measure(batch, sound, s)
        tiles = gl.where(s == base + ptx.lane(), (last - first + 63) >> 6, 0)
        _, below = _locate(low - begin, batch.bundles, size, tiles)
        whole, above = _locate(high - begin, batch.bundles, size, tiles)
        count += ptx.across_lanes("add", above - below)
        ends_here = (begin < high) & (high <= begin + batch.bundles * size)
        sequence, bundle = gl.where(ends_here, s, sequence), gl.where(ends_here, whole, bundle)
        base += 32
    return sound, low, (ptx.across_lanes("max", sequence), ptx.across_lanes("max", bundle), high), count


@gluon.jit
def _status(stretch: Stretch, sequence: gl.tensor) -> gl.tensor:
    batch = stretch.batch
    status = gl.where(sequence < stretch.sound, LIVE, FAULTY)
    if batch.final_slots is not None:
        status = gl.where(index(batch.final_slots.indices, sequence) >= batch.final_slots.limit, FAULTY, status)
    if batch.initial_slots is not None:
        slot = index(batch.initial_slots.indices, sequence)
        status = gl.where(slot < 0, PADDING, gl.where(slot >= batch.initial_slots.limit, FAULTY, status))
    return ptx.uniform(status) if batch.initial_slots is not None or batch.final_slots is not None else status


@gluon.jit
def next_piece(stretch: Stretch, cursor: gl.tuple) -> gl.tuple:
    """The piece that ends at the cursor, and the cursor before it. There is one while cursor[2] > stretch.low."""
    sequence, bundle, position = cursor
    first, last, begin, size = _measure(stretch.batch, stretch.sound, sequence)
    origin = begin + bundle * size
    tiles_from = origin + size - ((last - first + 63) >> 6)
    start = first + 64 * gl.maximum(stretch.low - tiles_from, 0)
    end = gl.minimum(first + 64 * gl.maximum(position - tiles_from, 0), last)
    head = bundle * gl.num_programs(1) + gl.program_id(1)
    if stretch.batch.heads is not None:
        head = sequence % stretch.batch.heads
    piece = Piece(
        sequence, head, start, end, _status(stretch, sequence), origin < stretch.low, position < origin + size
    )
    wraps = bundle == 0
    return piece, (sequence - wraps.to(gl.int32), gl.where(wraps, stretch.batch.bundles, bundle) - 1, origin)


@gluon.jit
def each_tile(stretch: Stretch, visit: gl.constexpr, arguments: gl.tuple) -> None:
    """Call `visit(t, tile, *arguments)` for the stretch's tiles, t counting them in the order of work."""
    t, cursor = 0, stretch.cursor
    while cursor[2] > stretch.low:
        piece, cursor = next_piece(stretch, cursor)
        batch_row = piece.sequence if stretch.batch.offsets is None else 0
        first = piece.start
        if stretch.batch.spans is not None and stretch.batch.spans.imaged:
            spans, row = stretch.batch.spans, piece.sequence + 1
            old = ~gl.load(field(spans, row, OLD))
            if (old > 0) & (first == gl.load(field(spans, row, FIRST))) & (first < piece.end):
                place = (
                    batch_row,
                    piece.head,
                    first + old - batch_row * stretch.batch.tokens,
                    gl.minimum(piece.end - first, 64) - old,
                )
                visit(t, Opening(*place, False, old, image(spans, row, piece.head)), *arguments)
                t, first = t + 1, first + 64
        for start in range(first, piece.end, 64):
            rows = gl.minimum(piece.end - start, 64)
            tile = Tile(batch_row, piece.head, start - batch_row * stretch.batch.tokens, rows, piece.status == PADDING)
            visit(t, tile, *arguments)
            t += 1
