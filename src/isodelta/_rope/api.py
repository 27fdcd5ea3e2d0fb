"""The tables of the 3-D rotary embedding, and the checks of a call."""

from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._core.checks import FLOATS


class Rope3DTables(NamedTuple):
    """Cosines and sines in fp32, [positions, pairs of channels], for frames (t), rows (h) and columns (w).

    A head's channels are the frames' pairs, then the rows', then the columns'.
    """

    cos_t: Tensor
    sin_t: Tensor
    cos_h: Tensor
    sin_h: Tensor
    cos_w: Tensor
    sin_w: Tensor


def rope_3d_tables(
    frames: int | Tensor,
    height: int,
    width: int,
    head_dim: int,
    *,
    base: float = 10000.0,
    device: torch.device | str | int | None = None,
) -> Rope3DTables:
    """The tables of the LTX-2.5 video decoder.

    Args:
        frames: their number, for positions 0, 1, 2 and so on, or a 1-D tensor of their positions, which may be
            fractions.
        head_dim: a multiple of 8. About a quarter of it turns with the frame, and the rest evenly with row and column.
        device: by default that of `frames`, or torch's. Build the tables where they are used: the CPU and GPUs round
            cosines differently.
    """
    sizes: dict[str, object] = {"height": height, "width": width, "head_dim": head_dim}
    if isinstance(frames, Tensor):
        checks.tensor("frames", frames, (*FLOATS, torch.float64, *checks.INDICES))
        checks.rank("frames", frames, "frames")
        times = frames.to(device=device, dtype=torch.float32)
        device = times.device
    else:
        sizes["frames"] = frames
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, (int, torch.SymInt)):
            raise TypeError(f"{name} is a {checks.kind(size)}; it must be an int")
        if size < 0:
            raise ValueError(f"{name} is {size}; it must be at least 0")
    if head_dim % 8 or not head_dim:
        raise ValueError(f"head_dim is {head_dim}; it must be a positive multiple of 8")
    if checks.number("base", base) <= 0:
        raise ValueError(f"base is {base}; it must be positive")

    spatial = -(-3 * head_dim // 16) * 2  # three eighths each, rounded up to whole pairs
    tables: list[Tensor] = []
    for size, channels in ((frames, head_dim - 2 * spatial), (height, spatial), (width, spatial)):
        positions = times if isinstance(size, Tensor) else torch.arange(size, dtype=torch.float32, device=device)
        tables += axis_tables(positions, channels, base)
    return Rope3DTables(*tables)


def axis_tables(positions: Tensor, channels: int, base: float) -> tuple[Tensor, Tensor]:
    exponents = torch.arange(0, channels, 2, dtype=torch.float64, device=positions.device) / channels
    angles = positions[:, None] * (1.0 / base**exponents).float()
    return angles.cos(), angles.sin()


def check(q: Tensor, k: Tensor, tables: Rope3DTables) -> None:
    axes = "B, frames, height, width, heads, D"
    checks.tensor("q", q, FLOATS)
    checks.rank("q", q, axes)
    device, shape = q.device, q.shape
    checks.tensor("k", k, (q.dtype,), device)
    checks.shape("k", k, axes, shape)
    if not isinstance(tables, Rope3DTables):
        raise TypeError(f"tables is a {type(tables).__name__}; it must be an isodelta.Rope3DTables")
    channels, training = 0, torch.is_grad_enabled()
    for i, table in enumerate(tables):
        checks.tensor(_NAMES[i], table, (torch.float32,), device)
        sizes = table.shape
        if i % 2 == 0:
            wanted = (shape[1 + i // 2], sizes[-1] if sizes else 0)
        if sizes != wanted:
            checks.shape(_NAMES[i], table, _AXES[i // 2], wanted)
        if training and table.requires_grad:
            raise ValueError(f"{_NAMES[i]} requires a gradient; tables get none, so it must be detached")
        channels += wanted[1]
    if channels != shape[5]:
        raise ValueError(f"tables cover {channels} channels; they must cover the {shape[5]} of each head of q and k")


_NAMES = tuple(f"tables.{name}" for name in Rope3DTables._fields)
_AXES = ("frames, pairs", "height, pairs", "width, pairs")
