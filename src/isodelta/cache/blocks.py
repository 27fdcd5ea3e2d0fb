"""A slot's bytes as tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._delta.call import TILE
from isodelta._delta.history import MAX_LENGTH, Geometry


class Parts(NamedTuple):
    """Views of storage [..., bytes], as `Geometry` lists them."""

    cursors: Tensor
    conv: Tensor
    state: Tensor  # bytes
    k: Tensor
    v: Tensor
    gates: Tensor


def parts(storage: Tensor, geometry: Geometry) -> Parts:
    def part(at: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return storage.narrow(-1, at, math.prod(shape) * dtype.itemsize).view(dtype).unflatten(-1, shape)

    dtype, group, rows = geometry.dtype, geometry.group, geometry.rows
    return Parts(
        cursors(storage, geometry),
        part(geometry.conv_at, dtype, geometry.conv_rows, geometry.conv_channels),
        part(geometry.state_at, torch.uint8, group, geometry.state_bytes),
        part(geometry.k_at, dtype, rows, geometry.key_dim),
        part(geometry.v_at, dtype, group, rows, geometry.value_dim),
        part(geometry.gates_at, geometry.gate_dtype, group, rows, geometry.gate_width),
    )


def cursors(storage: Tensor, geometry: Geometry) -> Tensor:
    """[..., cursors, 4]."""
    return storage[..., : 16 * geometry.cursors].view(torch.int32).unflatten(-1, (geometry.cursors, 4))


def owners(geometry: Geometry, conv: bool) -> slice:
    """Which cursors are the convolution's, or else the rule's."""
    return slice(geometry.group, None) if conv else slice(geometry.group)


def are_sound(found: Tensor, geometry: Geometry) -> Tensor:
    """[..., H, cursors, 4] to [...]: whether all agree, and pass `cursors.is_sound`."""
    found = found.flatten(-3, -2)
    length, pending, folded, stamp = found[..., 0, :].long().unbind(-1)
    ours = ((stamp | 1) == (geometry.stamp | 1)) | ((length | pending | stamp) == 0)
    counts = (pending >= 0) & (pending <= geometry.max_drafts) & (folded >= 0) & (folded % TILE == 0)
    fits = (folded <= length) & (length <= MAX_LENGTH) & (length + pending - folded < TILE + geometry.max_drafts)
    return ours & counts & fits & (found == found[..., :1, :]).flatten(-2).all(-1)


def plain_states(stored: Tensor, geometry: Geometry) -> Tensor:
    """`Parts.state` as a view [..., K, V], on the paths that keep plain states."""
    sizes = geometry.value_dim, geometry.key_dim
    return stored[..., : 4 * math.prod(sizes)].view(torch.float32).unflatten(-1, sizes).mT


def split_gates(gates: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """[..., gate_width] to views of the log decay and the strength."""
    return gates[..., : geometry.decays] if geometry.rule == "kda" else gates[..., 0], gates[..., geometry.decays]


def joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Under the CPU's autocast, `torch.cat` refuses the other 16-bit type."""
    with torch._C._DisableAutocast():
        return torch.cat(tuple(pieces), axis)


def by_head(x: Tensor, geometry: Geometry) -> Tensor:
    """The convolution's channels, from [..., D] to [..., H, conv_channels]."""
    heads = x.shape[-1] // geometry.conv_channels
    widths = geometry.key_dim, geometry.key_dim, geometry.group * geometry.value_dim
    pieces = x.split_with_sizes([heads * width for width in widths], -1)
    return joined([piece.unflatten(-1, (heads, width)) for piece, width in zip(pieces, widths, strict=True)], -1)


def by_channel(x: Tensor, geometry: Geometry) -> Tensor:
    """The inverse of `by_head`."""
    pieces = x.tensor_split((geometry.key_dim, 2 * geometry.key_dim), -1)
    return joined([piece.flatten(-2) for piece in pieces], -1)
