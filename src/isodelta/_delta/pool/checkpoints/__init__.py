"""Making a call's `checkpoint_rows` from each library's way of asking for states, without a sync."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isodelta._core import library
from isodelta._delta.call import TILE


class Checkpoints(NamedTuple):
    """By default, the state that enters each tile. Sequence n's rows begin at `starts[n]`, or follow the one before.

    With `at`, row n gets the state after `at[n]` tokens, if that is strictly inside the sequence.

    With `every`, the states after each multiple of it, counting the whole tiles of `prefix[n]` earlier tokens. The j-th
    of sequence n goes to row `starts[n] + j` if that is below `starts[n + 1]`, or with `pages` to that entry's row.
    """

    starts: Tensor | None = None
    at: Tensor | None = None
    every: int = 0
    pages: Tensor | None = None
    prefix: Tensor | None = None


def rows(wanted: Checkpoints, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """See `Call`. There is at least one sequence. In eager mode PyTorch would take about twenty launches."""
    batch, length = v.shape[:2]
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    count = batch * length // TILE + sequences
    if not uses_kernel(v) or library.needs_dispatch(cu_seqlens):
        return _in_pytorch(wanted, torch.arange(count, device=v.device), *bounds(v, cu_seqlens))
    from isodelta._delta.pool.checkpoints import kernel  # needs Triton

    table = v.new_empty(count, dtype=torch.int64)
    kernel.fill(table, cu_seqlens, sequences, length, *wanted)
    return table


def uses_kernel(v: Tensor) -> bool:
    return v.is_cuda


def bounds(v: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each sequence's first token in the flattened batch, and its length."""
    if cu_seqlens is not None:
        return cu_seqlens[:-1], cu_seqlens.diff()
    numbers = torch.arange(v.shape[0], device=v.device)
    return numbers * v.shape[1], torch.full_like(numbers, v.shape[1])


def spans(lengths: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each sequence's first row and number of rows, in the default form."""
    counts = (lengths + (TILE - 1)) // TILE
    return counts.cumsum(0) - counts if starts is None else starts[: lengths.shape[0]], counts


def _in_pytorch(wanted: Checkpoints, entries: Tensor, offsets: Tensor, lengths: Tensor) -> Tensor:
    starts, at, every, pages, prefix = wanted
    firsts = offsets // TILE + entries[: offsets.shape[0]]
    n = torch.searchsorted(firsts, entries, right=True).clamp(min=1) - 1  # Inductor cannot search a slice
    tile, length = entries - firsts[n], lengths[n]
    position = tile * TILE
    if at is not None:
        return torch.where((position == at[n]) & (position > 0) & (position < length), n, -1)
    if not every:
        return torch.where((position >= 0) & (position < length), spans(lengths, starts)[0][n] + tile, -1)
    assert starts is not None
    before = torch.zeros_like(tile) if prefix is None else prefix[n] // TILE * TILE
    due = (position > 0) & (position <= length) & ((before + position) % every == 0)
    row = starts[n] + (before + position) // every - before // every - 1
    if pages is None:
        return torch.where(due & (row < starts[n + 1]), row, -1)
    due &= (row >= 0) & (row < pages.shape[0])
    return F.pad(pages.long(), (1, 0), value=-1)[torch.where(due, row + 1, 0)]
