"""How a slot holds a value head's fp32 state, so that a step reads only the half that it multiplies with.

The state is a series of chunks, each 16 bytes for every thread of a warpgroup, with elements in the order of the
chain's registers. The first 16 chunks are the state rounded to 16 bits. In fp16 the fp32 state follows. In bf16 it
suffices to add its low 16 bits, and a bit for each element that says whether the rounding carried.

This file needs no Triton. `stored` is the same on the device.
"""

import torch
from torch import Tensor

CHUNK = 16 * 128  # bytes
ROUNDED = 16  # chunks
NOTES = 31 * 1024  # bytes that follow a state of KDA's: see `kda.notes`

# A value channel is (half, warp, register, lane), and a key channel is (strip, register, lane, register).
_CHANNELS, _TO_REGISTERS = (2, 4, 2, 8, 8, 2, 4, 2), (0, 4, 1, 3, 6, 5, 2, 7)


def state_bytes(dtype: torch.dtype) -> int:
    return CHUNK * (2 * ROUNDED + 1 if dtype == torch.bfloat16 else 3 * ROUNDED)


def pack(state: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 [..., K, V] to uint8 [..., state_bytes]."""
    x = state.mT.reshape(-1, *_CHANNELS).permute(0, *(1 + axis for axis in _TO_REGISTERS)).reshape(-1, 2, 8, 128, 8)
    x = torch.where(x.isnan(), torch.nan, x)  # whose rounding keeps its upper half
    rounded = x.to(dtype)
    if dtype == torch.bfloat16:
        low, high = x.view(torch.int16).unflatten(-1, (8, 2)).unbind(-1)
        carried = ((rounded.view(torch.int16) ^ high) & 1).int().view(-1, 2, 2, 4, 128, 8)
        words = (carried << _carry_places(x.device)).sum((3, 5), dtype=torch.int32)
        parts = [rounded, low, words.permute(0, 3, 1, 2)]
    else:
        parts = [rounded, x.view(-1, 2, 8, 128, 2, 4).transpose(3, 4)]
    packed = torch.cat([part.contiguous().flatten(1).view(torch.uint8) for part in parts], 1)
    return packed.view(*state.shape[:-2], state_bytes(dtype))


def unpack(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `pack`."""
    rounded, rest = packed.reshape(-1, state_bytes(dtype)).tensor_split([ROUNDED * CHUNK], 1)
    if dtype == torch.bfloat16:
        low, words = rest.tensor_split([ROUNDED * CHUNK], 1)
        words = words.view(torch.int32).unflatten(1, (128, 2, 2)).permute(0, 2, 3, 1)[:, :, :, None, :, None]
        carried = (words >> _carry_places(packed.device) & 1).short().flatten(1)
        x = torch.stack([low.view(torch.int16), rounded.view(torch.int16) - carried], -1).view(torch.float32)
    else:
        x = rest.view(torch.float32).unflatten(1, (16, 2, 128, 4)).transpose(2, 3)
    x = x.reshape(-1, *(_CHANNELS[axis] for axis in _TO_REGISTERS))
    return x.permute(0, *(1 + _TO_REGISTERS.index(axis) for axis in range(8))).reshape(*packed.shape[:-1], 128, 128).mT


def _carry_places(device: torch.device) -> Tensor:
    """[4 strips, 1, 8 elements]: where in their word the bits lie."""
    i = torch.arange(32, dtype=torch.int32, device=device).view(4, 1, 8)
    return 15 - i // 2 + 16 * (i % 2)
