"""Moving a tile of rows. A source is a tensor with its step and gap and the call's group, as from `rows.locate`.

A place is a tile's first row, its first column, which of its rows exist [rows, 1], and which of its elements do.
"""

import triton
import triton.language as tl

from isodelta._core import tiles


@triton.jit
def place(tile: tl.tensor, block: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The tile must hold a row."""
    top, left = tl.cast(tile, tl.int64) * PLAN.rows, tl.cast(block, tl.int64) * PLAN.block
    held = 1 if PLAN.rows == 1 else tl.minimum(count - top, PLAN.rows).to(tl.int32)
    exists = tl.arange(0, PLAN.rows)[:, None] < held
    return top, left, exists, exists & (columns(PLAN) < _span(left, PLAN))


@triton.jit
def columns(PLAN: tl.constexpr) -> tl.tensor:
    return tl.arange(0, PLAN.block)[None, :]


@triton.jit
def _span(left: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The tile's columns, written so that the compiler sees what divides them."""
    if PLAN.blocks == 1:
        span = tl.full((), PLAN.width, tl.int32)
    else:
        span = tl.minimum((PLAN.width - left) // PLAN.unit, PLAN.block // PLAN.unit).to(tl.int32) * PLAN.unit
    return span


@triton.jit
def each_row(x: tl.tensor, where: tl.tuple, STRIDE: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    return x + where[0] * STRIDE + tl.arange(0, PLAN.rows)[:, None] * STRIDE


@triton.jit
def _starts(source: tl.tuple, where: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    x, step, gap, group = source
    if PLAN.dense:
        starts = each_row(x + where[1], where, PLAN.width, PLAN)
    else:
        row = where[0] + tl.arange(0, PLAN.rows)[:, None]
        starts = x + where[1] + tiles.row_start(row, group, step, gap, PLAN.unit)
    return starts


@triton.jit
def load(source: tl.tuple, where: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    return unpack(fetch(source, where, PLAN), where, PLAN)


@triton.jit
def fetch(source: tl.tuple, where: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    """Issue a tile's loads. A 16-bit row that may start anywhere is best read as the aligned vectors that hold it."""
    starts = _starts(source, where, PLAN)
    if PLAN.realign and starts.dtype.element_ty.primitive_bitwidth == 16:
        fetched = _vectors(starts, where[2], _span(where[1], PLAN), PLAN.block)
    else:
        fetched = (tl.load(starts + columns(PLAN), where[3], other=0.0),)
    return fetched


@triton.jit
def unpack(fetched: tl.tuple, where: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """The tile in fp32, with zeros outside."""
    if len(fetched) == 1:
        values = fetched[0].to(tl.float32)
    else:
        values = tl.where(where[3], _realigned(fetched[0], fetched[1], fetched[2]).to(tl.float32), 0.0)
    return values


@triton.jit
def _vectors(starts: tl.tensor, exists: tl.tensor, span: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """For each eight values, the two vectors that hold them. No vector is read that holds nothing of the row."""
    address = starts.to(tl.int64)
    skew = (address & 15).to(tl.int32)
    first = (address - skew).to(tl.pointer_type(tl.uint32))
    pointers = first[:, :, None] + tl.reshape(tl.arange(0, BLOCK // 2), (1, BLOCK // 8, 4))
    pointers = tl.max_contiguous(tl.multiple_of(pointers, [16, 16, 16]), [1, 1, 4])
    ahead = (tl.where(exists, skew + 2 * span, 0) - 16 * tl.arange(0, BLOCK // 8)[None, :])[:, :, None]  # in bytes
    return tl.load(pointers, ahead > 0), tl.load(pointers + 4, ahead > 16), starts


@triton.jit
def _realigned(low: tl.tensor, high: tl.tensor, starts: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = low.shape[0]
    BLOCK: tl.constexpr = low.shape[1] * 8
    VECTORS: tl.constexpr = ROWS * BLOCK // 8
    words = tiles.columns(tl.reshape(low, (VECTORS, 4))) + tiles.columns(tl.reshape(high, (VECTORS, 4)))
    skew = (starts.to(tl.int64) & 15).to(tl.int32)
    skew = tl.reshape(tl.broadcast_to(skew, (ROWS, BLOCK // 8)), (VECTORS,))
    words = _skip(_skip(words, (skew & 8) != 0, 2), (skew & 4) != 0, 1)
    pairs: tl.tuple = ()
    for i in tl.static_range(4):
        pairs += (((words[i + 1].to(tl.uint64) << 32 | words[i]) >> (skew & 2) * 8).to(tl.uint32),)
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    halves = tl.join(joined.to(tl.uint16), (joined >> 16).to(tl.uint16))
    return tl.reshape(halves, (ROWS, BLOCK)).to(starts.dtype.element_ty, bitcast=True)


@triton.jit
def _skip(words: tl.tuple, wanted: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    rest: tl.tuple = ()
    for i in tl.static_range(len(words) - COUNT):
        rest += (tl.where(wanted, words[i + COUNT], words[i]),)
    return rest


@triton.jit
def store(y: tl.tensor, values: tl.tensor, where: tl.tuple, PLAN: tl.constexpr) -> None:
    tl.store(each_row(y + where[1], where, PLAN.width, PLAN) + columns(PLAN), values, where[3])


@triton.jit
def prefetch(source: tl.tuple, tile: tl.tensor, block: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> None:
    """Start a later tile on its way, where the registers cannot hold enough loads in flight."""
    x, step, gap, group = source
    if PLAN.ahead > 0:
        top, left = tl.cast(tile, tl.int64) * PLAN.rows, tl.cast(block, tl.int64) * PLAN.block
        start = top * PLAN.width if PLAN.dense else tiles.row_start(top, group, step, gap, PLAN.unit)
        rows = tl.where(top < count, tl.minimum(count - top, PLAN.rows), 0).to(tl.int32)
        tiles.prefetch_stretch(x + start + left, rows * _span(left, PLAN))


@triton.jit
def factors(weight: tl.tensor | None, block: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if weight is None:
        values = tl.full((1, 1), 1.0, tl.float32)
    else:
        left = tl.cast(block, tl.int64) * PLAN.block
        column = columns(PLAN)
        if PLAN.spread:  # loaded in the tile's layout, it needs no exchange
            column = tl.broadcast_to(column, (PLAN.rows, PLAN.block))
        values = tl.load(weight + left + column, column < _span(left, PLAN), other=0.0).to(tl.float32)
        if PLAN.zero_centered:
            values += 1.0
    return values
