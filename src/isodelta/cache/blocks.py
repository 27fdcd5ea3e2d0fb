"""A slot's bytes as tensors, and histories as plain states. All is PyTorch without a sync, so it serves every path."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._delta import ops
from isodelta._delta.call import TILE, Call, GateForm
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


def by_head(x: Tensor, geometry: Geometry) -> Tensor:
    """The convolution's channels, from [..., D] to [..., H, conv_channels]."""
    heads = x.shape[-1] // geometry.conv_channels
    widths = geometry.key_dim, geometry.key_dim, geometry.group * geometry.value_dim
    pieces = x.split_with_sizes([heads * width for width in widths], -1)
    return torch.cat([piece.unflatten(-1, (heads, width)) for piece, width in zip(pieces, widths, strict=True)], -1)


def by_channel(x: Tensor, geometry: Geometry) -> Tensor:
    """The inverse of `by_head`."""
    pieces = x.tensor_split((geometry.key_dim, 2 * geometry.key_dim), -1)
    return torch.cat([piece.flatten(-2) for piece in pieces], -1)


def conv_history(conv: Tensor, geometry: Geometry, slots: Tensor, ends: Tensor) -> Tensor:
    """[N, D, W - 1]: the inputs before token `ends[n]` of each slot."""
    tokens = ends[:, None] + torch.arange(1 - geometry.conv_width, 0, device=conv.device)
    return by_channel(conv[slots[:, None], :, tokens % geometry.conv_rows], geometry).mT


class _Found(NamedTuple):
    parts: Parts
    slots: Tensor  # all in range
    cursor: Tensor  # [N, 4]; zero unless live
    live: Tensor
    faulty: Tensor

    def finish(self, x: Tensor) -> Tensor:
        """Zero where there was no request, and NaN at a fault."""
        spread = (-1, *[1] * (x.ndim - 1))
        return x.contiguous().masked_fill_(~self.live.view(spread), 0).masked_fill_(self.faulty.view(spread), math.nan)


def _find(storage: Tensor, geometry: Geometry, slots: Tensor, conv: bool) -> _Found:
    exists = (slots >= 0) & (slots < len(storage))
    views = parts(storage if len(storage) else storage.new_zeros(1, *storage.shape[1:]), geometry)
    safe = slots.where(exists, 0).long()
    found = views.cursors[safe][:, :, owners(geometry, conv)]
    live = exists & are_sound(found, geometry)
    return _Found(views, safe, found[:, 0, 0] * live[:, None], live, (slots >= 0) & ~live)


def lengths(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    found = _find(storage, geometry, slots, conv=False)
    return found.cursor[:, 0].masked_fill(found.faulty, -1)


def conv_state(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    found = _find(storage, geometry, slots, conv=True)
    return found.finish(conv_history(found.parts.conv, geometry, found.slots, found.cursor[:, 0]))


def state(storage: Tensor, geometry: Geometry, slots: Tensor) -> Tensor:
    """Runs the committed rows through the forward. Each slot's other rows make a sequence without a request."""
    found, device = _find(storage, geometry, slots, conv=False), storage.device
    length, _, folded, stamp = found.cursor.unbind(1)
    numbers = torch.arange(len(slots) + 1, dtype=torch.int32, device=device)
    offsets = (numbers * geometry.rows).repeat_interleave(2)[:-1]
    offsets[1::2] += length - folded

    slot, row = found.slots[:, None], (folded[:, None] + torch.arange(geometry.rows, device=device)) % geometry.rows
    k = found.parts.k[slot, :, row].flatten(0, 1)[None]
    v, gates = (x[slot, :, :, row].flatten(2, 3).flatten(0, 1)[None] for x in (found.parts.v, found.parts.gates))
    states = _unpack(found.parts.state[found.slots].flatten(1, 2), geometry).contiguous()
    for normalize in (False, True):  # the host cannot see which each slot needs
        wanted = numbers[:-1].where((length > folded) & ((stamp & 1) == normalize), -1)
        wanted = torch.nn.functional.pad(wanted[:, None], (0, 1), value=-1).flatten()
        tokens = (k, k, v, *split_gates(gates, geometry), torch.empty_like(v))
        ops.run(Call(*tokens, 1.0, normalize, GateForm(), offsets, states, states, wanted, wanted))
    return found.finish(states)


def from_states(geometry: Geometry, state: Tensor, conv_state: Tensor | None) -> Tensor:
    """Blocks [N, H, bytes] whose histories start from these states."""
    heads = state.shape[1] // geometry.group
    blocks = state.new_zeros((len(state), heads, geometry.size), dtype=torch.uint8)
    views, state = parts(blocks, geometry), state.float().unflatten(1, (heads, geometry.group))
    views.cursors[..., 3].fill_(geometry.stamp)
    if geometry.path == "hopper":
        from isodelta._delta.hopper.step import layout

        views.state[..., : layout.state_bytes(geometry.dtype)] = layout.pack(state, geometry.dtype)
    else:
        plain_states(views.state, geometry).copy_(state)
    if conv_state is not None:
        views.conv[:, :, 1 - geometry.conv_width :] = by_head(conv_state.mT, geometry).transpose(1, 2)
    return blocks


def _unpack(stored: Tensor, geometry: Geometry) -> Tensor:
    if geometry.path != "hopper":
        return plain_states(stored, geometry)
    from isodelta._delta.hopper.step import layout

    return layout.unpack(stored[..., : layout.state_bytes(geometry.dtype)], geometry.dtype)
