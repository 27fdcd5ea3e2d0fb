"""Taking states through chains of maps, in fp32.

A chain is the rows `firsts[n]` to `firsts[n + 1]` of a table of states [R, HV, K, V]. `maps` is [R - N, HV, K, V + K],
each N beside its M, and map r - n leads from row r of chain n to the next.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from isodelta._core import rows
from isodelta._delta.cpu import product
from isodelta._delta.split import segments


def run(maps: Tensor, firsts: Tensor, states: Tensor, back: bool) -> None:
    """Fills each chain's rows from its first. The states may have more columns than N, which is then zero there.

    Going back, each row holds its state's gradient through its own segment's results, and gains the later rows' part.
    """
    if segments.on_gpu(states):
        from isodelta._delta.split import gpu

        gpu.scan(maps, firsts, states, back)
        return
    constants, matrices = maps.split((maps.shape[3] - maps.shape[2], maps.shape[2]), 3)
    for n, (first, end) in enumerate(itertools.pairwise(firsts.tolist())):
        for r in reversed(range(first, end - 1)) if back else range(first, end - 1):
            if back:
                states[r] = _step(matrices[r - n].mT, states[r + 1], states[r])
            else:
                states[r + 1] = _step(matrices[r - n], states[r], constants[r - n])


def _step(matrix: Tensor, state: Tensor, constant: Tensor) -> Tensor:
    """Under the rules of `cpu`: fresh operands, whose sizes are multiples of 16."""
    _, key_dim, width = state.shape
    a, b = (F.pad(x, (0, -x.shape[2] % 16, 0, -key_dim % 16)).contiguous() for x in (matrix, state))
    with torch.no_grad(), rows.plain_fp32():
        result = product(a, b)[:, :key_dim, :width]
    result[..., : constant.shape[2]] += constant
    return result
