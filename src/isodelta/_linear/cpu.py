"""The product in PyTorch.

The BLAS picks its kernel by shape, strides and alignment, and may share one product's sum among threads. So it only
sees fresh fp32 blocks of one height, in a batch of two or more.
"""

import torch
from torch import Tensor

from isodelta._core import rows

BLOCK = 32  # rows; part of the arithmetic
_PANEL = 1024  # columns at a time, which bounds the fp32 copy of a large weight; part of the arithmetic too


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    height = x.shape[0]
    blocks = max(2, -(-height // BLOCK))
    with torch.no_grad(), rows.plain_fp32():
        left = _padded(x, blocks * BLOCK).unflatten(0, (blocks, BLOCK))
        for first in range(0, weight.shape[0], _PANEL):
            panel = weight[first : first + _PANEL]
            columns = slice(first, first + len(panel))
            right = _padded(panel, _round_up(len(panel))).T.expand(blocks, -1, -1)
            total = torch.bmm(left, right).flatten(0, 1)[:height, : len(panel)]
            y[:, columns] = total if bias is None else total + bias[columns]


def _round_up(size: int) -> int:
    return -(-size // 16) * 16


def _padded(x: Tensor, height: int) -> Tensor:
    padded = x.new_zeros((height, _round_up(x.shape[1])), dtype=torch.float32)
    padded[: x.shape[0], : x.shape[1]] = x
    return padded
