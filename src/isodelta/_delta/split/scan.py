"""Taking states through chains of maps, in fp32.

`maps` is [M, HV, K, V + K], each N beside its M, and `states` is a table [R, HV, K, V]. A chain is three numbers: a row
of that table, a count of steps and a map. That map leads from that row to the next, and so on.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from isodelta._core import rows
from isodelta._delta.cpu import product
from isodelta._delta.split import segments


def run(maps: Tensor, chains: Tensor, states: Tensor, back: bool) -> None:
    """Fills each chain's rows from its first. The states may have more columns than N, which is then zero there.

    Going back, each row holds its state's gradient through its own segment's results, and gains the later rows' part.
    """
    if segments.on_gpu(states):
        from isodelta._delta.split import gpu

        gpu.scan(maps, chains, states, back)
        return
    constants, matrices = maps.split((maps.shape[3] - maps.shape[2], maps.shape[2]), 3)
    for first, steps, first_map in chains.tolist():
        for i in reversed(range(steps)) if back else range(steps):
            r, matrix = first + i, matrices[first_map + i]
            if back:
                states[r] = _step(matrix.mT, states[r + 1], states[r])
            else:
                states[r + 1] = _step(matrix, states[r], constants[first_map + i])


def _step(matrix: Tensor, state: Tensor, constant: Tensor) -> Tensor:
    """Under the rules of `cpu`: fresh operands, whose sizes are multiples of 16."""
    _, key_dim, width = state.shape
    a, b = (F.pad(x, (0, -x.shape[2] % 16, 0, -key_dim % 16)).contiguous() for x in (matrix, state))
    with torch.no_grad(), rows.plain_fp32():
        result = product(a, b)[:, :key_dim, :width]
    result[..., : constant.shape[2]] += constant
    return result
