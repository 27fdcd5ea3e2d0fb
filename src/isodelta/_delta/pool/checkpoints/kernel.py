"""The table of checkpoints in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta import call

TILE = tl.constexpr(call.TILE)
ENTRIES, SCAN = tl.constexpr(16), tl.constexpr(128)  # a program's entries, and the sequences it looks at together


@triton.jit
def _offset(cu_seqlens: tl.tensor | None, n: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    offset = n * tokens
    if cu_seqlens is not None:
        offset = tl.load(cu_seqlens + n, n <= sequences, 0).to(tl.int64)
    return offset


@triton.jit
def _owner(entry: tl.tensor, cu_seqlens: tl.tensor | None, sequences: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The first sequence that ends after each entry, so that later faults do no harm, and the tiles before it."""
    owner, tiles = entry * 0 + sequences - 1, entry * 0
    for first in range(0, sequences - 1, SCAN):
        n = first + tl.arange(0, SCAN).to(tl.int64)[None, :]
        start, stop = _offset(cu_seqlens, n, sequences, tokens), _offset(cu_seqlens, n + 1, sequences, tokens)
        owner = tl.minimum(owner, tl.min(tl.where(entry[:, None] <= stop // TILE + n, n, sequences), 1))
        tiles += tl.sum(tl.where(n < owner[:, None], (stop - start + TILE - 1) // TILE, 0), 1)
    return owner, tiles


@Launcher
@triton.jit(
    do_not_specialize=("count", "cu_seqlens", "sequences", "tokens", "starts", "at", "every", "pages", "size", "prefix")
)
def _fill(
    table: tl.tensor, count: tl.int64, cu_seqlens: tl.tensor | None, sequences: tl.int64, tokens: tl.int64,
    starts: tl.tensor | None, at: tl.tensor | None, every: tl.int64, pages: tl.tensor | None, size: tl.int64,
    prefix: tl.tensor | None, PERIODIC: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    n, row = _owner(entry, cu_seqlens, sequences, tokens)
    start = _offset(cu_seqlens, n, sequences, tokens)
    tile, length = entry - (start // TILE + n), _offset(cu_seqlens, n + 1, sequences, tokens) - start
    position = tile * TILE
    if starts is not None:
        row = tl.load(starts + n).to(tl.int64)
    if at is not None:
        due, row = (position == tl.load(at + n)) & (position > 0) & (position < length), n
    elif not PERIODIC:
        due, row = (position >= 0) & (position < length), row + tile
    else:
        before = n * 0
        if prefix is not None:
            before += tl.load(prefix + n) // TILE * TILE
        due = (position > 0) & (position <= length) & ((before + position) % every == 0)
        row += (before + position) // every - before // every - 1
        if pages is None:
            due &= row < tl.load(starts + n + 1)
        else:
            row = tl.load(pages + row, due & (row >= 0) & (row < size), -1).to(tl.int64)
    tl.store(table + entry, tl.where(due, row, -1), entry < count)


def fill(
    table: Tensor, cu_seqlens: Tensor | None, sequences: int, tokens: int,
    starts: Tensor | None, at: Tensor | None, every: int, pages: Tensor | None, prefix: Tensor | None,
) -> None:  # fmt: skip
    """The last five are a `Checkpoints`."""
    cu_seqlens, starts, at, pages, prefix = (
        None if x is None else x.contiguous() for x in (cu_seqlens, starts, at, pages, prefix)
    )
    count, size = table.shape[0], 0 if pages is None else pages.shape[0]
    grid = triton.cdiv(count, ENTRIES.value), 1, 1
    _fill(grid, table, count, cu_seqlens, sequences, tokens, starts, at, every, pages, size, prefix, every > 0)
