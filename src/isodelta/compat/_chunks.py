"""The state that enters each 64-token chunk, which several libraries return as `h`."""

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._delta.call import TILE
from isodelta._delta.pool import Batch


def count(batch: Batch, chunk_indices: Tensor | None) -> int:
    """Chunks in each row of the batch. For packed sequences without `chunk_indices`, an upper bound."""
    if batch.cu_seqlens is not None and chunk_indices is not None:
        checks.tensor("chunk_indices", chunk_indices, checks.INDICES)
        checks.rank("chunk_indices", chunk_indices, "chunks, 2")
        return chunk_indices.shape[0]
    return of(batch.v.shape[1]) + (0 if batch.cu_seqlens is None else max(batch.sequences - 1, 0))


def of(length: int) -> int:
    return (length + TILE - 1) // TILE


def rows(batch: Batch, chunk_offsets: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The call's `checkpoint_rows`, and each sequence's first row and number of rows."""
    sequence, tile, lengths = batch.tiles()
    counts = (lengths + (TILE - 1)) // TILE
    firsts = counts.cumsum(0) - counts if chunk_offsets is None else chunk_offsets[: batch.sequences]
    return torch.where(tile < counts[sequence], firsts[sequence] + tile, -1), firsts, counts
