"""The rotation in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isodelta._core import rows


def _spread(t: Tensor, h: Tensor, w: Tensor) -> Tensor:
    """Three axes' tables as one, [frames, height, width, 1, 2 pairs]: each entry twice."""
    grid = (len(t), len(h), len(w), -1)
    t, h, w = (torch.stack((x, x), 2).flatten(1) for x in (t, h, w))
    return torch.cat([t[:, None, None].expand(grid), h[:, None].expand(grid), w.expand(grid)], 3)[:, :, :, None]


def rotate(
    q: Tensor,
    k: Tensor,
    tables: Sequence[Tensor],
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_out: Tensor,
    k_out: Tensor,
    eps: float,
    q_scale: float | None,
    transposed: bool,
) -> None:
    cos, sin = _spread(*tables[0::2]), _spread(*tables[1::2])
    if transposed:
        sin = -sin
    for x, weight, scale, out in ((q, q_weight, q_scale, q_out), (k, k_weight, None, k_out)):
        for at in rows.blocks((*x.shape[:4], x.shape[4] * x.shape[5])):
            block = x[at]
            if weight is not None:
                wide = block.contiguous().float()
                block = (wide * rows.inverse_root(wide, x.shape[-1], eps) * weight.float()).to(x.dtype)
            if scale is not None and not transposed:
                block = block * scale
            _turn(block, cos[at[1:]], sin[at[1:]], turned := out[at])
            if scale is not None and transposed:
                turned *= scale


def _turn(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
    """The tables have an entry for each element, since only products of whole rows are vectorised."""
    wide = x.contiguous().float()
    turned, across = wide * cos, wide * sin
    turned[..., 0::2].sub_(across[..., 1::2])
    turned[..., 1::2].add_(across[..., 0::2])
    out.copy_(turned)
