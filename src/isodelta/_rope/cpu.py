"""The rotation in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isodelta._core import rows


def _spread(t: Tensor, h: Tensor, w: Tensor) -> Tensor:
    """Three axes' tables as one, [frames, height, width, 1, pairs]."""
    grid = (len(t), len(h), len(w), -1)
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
        if weight is not None:
            wide = x.contiguous().float()
            x = (wide * rows.inverse_root(wide, x.shape[-1], eps) * weight.float()).to(x.dtype)
        if scale is not None and not transposed:
            x = x * scale
        even, odd = x[..., 0::2].float(), x[..., 1::2].float()
        out[..., 0::2] = even * cos - odd * sin
        out[..., 1::2] = even * sin + odd * cos
        if scale is not None and transposed:
            out *= scale
