"""A decay for each key channel inside one chunk, in PyTorch. It does not factor out of q k^T, as one decay does.

Halve the chunk again and again. Tokens j < i are parted by exactly one cut, at some level, and the decay between them
is that from j to the cut times that from the cut to i. So each level is one product of rows that are weighted by
their decay to or from the cut. No exponent is positive, and none holds a later gate than i's.
"""

import functools

import torch
from torch import Tensor


@functools.cache
def spans(size: int) -> Tensor:
    """[levels + 2, size, size]: which gates weight each token at each level, since the start and until the end."""
    i, t = torch.arange(size, device="cpu")[:, None], torch.arange(size, device="cpu")
    levels = [(i >> n == t >> n) & ((t <= i) == (i >> n & 1 == 1)) for n in range(size.bit_length() - 1)]
    return torch.stack((*levels, t <= i, t > i)).float()


@functools.cache
def parted(size: int) -> Tensor:
    """[levels, size, size]: whether that level's cut lies between token i and the earlier token j."""
    i, j = torch.arange(size, device="cpu")[:, None], torch.arange(size, device="cpu")
    return torch.stack([((i ^ j) >> n == 1) & (j < i) for n in range(size.bit_length() - 1)])


def merge(levels: Tensor) -> Tensor:
    """[..., levels, size, size] to [..., size, size], with each pair's own level. Only j < i has a meaning."""
    level = parted(levels.shape[-1]).byte().argmax(0, keepdim=True)
    return levels.gather(-3, level.expand(*levels.shape[:-3], -1, -1, -1)).squeeze(-3)


def split(matrix: Tensor) -> Tensor:
    """The inverse of `merge`, with zeros at the other levels."""
    return torch.where(parted(matrix.shape[-1]), matrix.unsqueeze(-3), 0.0)
