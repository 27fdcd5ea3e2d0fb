"""The state that enters each 64-token chunk, which several libraries return as `h`."""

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
