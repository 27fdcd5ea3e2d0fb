"""A sequence's history as `StateCache` keeps it, and one call that extends it, as every path receives it."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._core.version import ARITHMETIC
from isodelta._delta.call import TILE, Call

LAYOUT = 2  # goes up whenever a slot's bytes change their meaning
CONV_PIECE = 256  # channels of the convolution that share a cursor
MAX_LENGTH = 2**31 - 2**10


class Cursor(NamedTuple):
    """Four int32. Each program that writes a part of a block has its own, so none reads what another writes.

    A commit moves only the cursor, so the next call may find more than a tile of rows that are still to be folded.
    """

    length: int  # committed tokens since the last reset or load
    pending: int  # drafts after them
    folded: int  # tokens that the stored state has taken in, a multiple of 64
    stamp: int  # 0 if never written; else `Geometry.stamp`, plus 1 if the rule's rows are to be normalised


@dataclass(frozen=True, eq=False)  # made once each, and hashed by identity at every launch
class Geometry:
    """What a key head's block of a slot holds, at these offsets in bytes:

        0         cursors [group + conv_pieces]: one for each value head, then the convolution's
        conv_at   the convolution's inputs [conv_rows, conv_channels]: this head's q, k and v channels
        state_at  [group, state_bytes]: fp32 [V, K], or the Hopper path's own form, with KDA's notes
        k_at      raw keys [rows, K]
        v_at      values [group, rows, V]
        gates_at  [group, rows, gate_width] in `gate_dtype`: the log decay or decays, then the strength
        spare_at  four int32 for the GPU paths: a counter that is zero between calls, and the length at the last
                  commit, which affects only the order of work

    Token p lies in row p % rows, and in the convolution's row p % conv_rows. Rows outside the cursor hold anything.
    """

    format: str
    stamp: int
    path: str
    rule: str
    dtype: torch.dtype
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    max_drafts: int
    rows: int
    decays: int  # for each token and value head
    gate_width: int
    gate_dtype: torch.dtype
    conv_width: int  # 0 without a convolution
    conv_rows: int
    conv_channels: int
    conv_pieces: int
    cursors: int
    state_bytes: int
    conv_at: int
    state_at: int
    k_at: int
    v_at: int
    gates_at: int
    spare_at: int
    size: int


def format_of(
    path: str, rule: str, dtype: torch.dtype, group: int, key_dim: int, value_dim: int, conv_width: int, max_drafts: int
) -> str:
    return (
        f"layout={LAYOUT} arithmetic={ARITHMETIC} path={path} rule={rule} dtype={str(dtype).removeprefix('torch.')} "
        f"group={group} key_dim={key_dim} value_dim={value_dim} conv_width={conv_width} max_drafts={max_drafts}"
    )


def fields_of(format: str) -> dict[str, str]:
    return {name: value for name, _, value in (field.partition("=") for field in format.split())}


def geometry_of(format: str, state_bytes: int | None = None) -> Geometry:
    """`state_bytes` is that of a plain state by default."""
    fields = fields_of(format)
    path, rule, dtype = fields["path"], fields["rule"], getattr(torch, fields["dtype"])
    sizes = (int(fields[name]) for name in ("group", "key_dim", "value_dim", "conv_width", "max_drafts"))
    group, key_dim, value_dim, conv_width, max_drafts = sizes
    rows = max(TILE - 1 + max_drafts, TILE)  # a call folds its 64th committed row, and a commit adds none
    state_bytes = state_bytes or _round_up(4 * key_dim * value_dim, 16)
    decays, gate_width = (key_dim, _round_up(key_dim + 1, 8)) if rule == "kda" else (1, 2)
    gate_dtype = torch.float64 if path == "cpu" else torch.float32
    conv_rows, conv_channels = (conv_width - 1 + max_drafts, 2 * key_dim + group * value_dim) if conv_width else (0, 0)
    conv_pieces = -(-conv_channels // CONV_PIECE)
    offsets = [0]
    for size in (
        16 * (group + conv_pieces),
        conv_rows * conv_channels * dtype.itemsize,
        group * state_bytes,
        rows * key_dim * dtype.itemsize,
        group * rows * value_dim * dtype.itemsize,
        group * rows * gate_width * gate_dtype.itemsize,
        16,
    ):
        offsets.append(_round_up(offsets[-1] + size, 128))
    stamp = zlib.crc32(format.encode()) & 0x3FFF_FFFE | 2
    return Geometry(
        format, stamp, path, rule, dtype, group, key_dim, value_dim, max_drafts, rows, decays, gate_width, gate_dtype,
        conv_width, conv_rows, conv_channels, conv_pieces, group + conv_pieces, state_bytes, *offsets[1:],
    )  # fmt: skip


def _round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


@dataclass(slots=True)
class Requests:
    """Where a call's N sequences continue. The tensors are [N], int32 or int64, with any stride and alignment.

    A negative slot means no request: the sequence's rows are zero. That, or an empty sequence, touches no slot.
    Otherwise `cursors.admit` gives the next cursor. The last `drafts` tokens are provisional. Unless `targets[n]` is
    negative, that slot receives the history up to `positions[n]`, which counts from the history's start: its state,
    and the cursor (position, 0, position, stamp).

    Faults in values reach only the GPU paths. A sequence that `admit` refuses gets NaN rows, and nothing is written
    for it. Bad offsets end the batch as in `Call`.
    """

    storage: Tensor  # one layer's, uint8 [slots, H, geometry.size]; its address and strides are multiples of 16
    geometry: Geometry
    slots: Tensor
    drafts: Tensor | int
    positions: Tensor | None
    targets: Tensor | None


@dataclass(slots=True)
class Extend:
    call: Call  # without states
    requests: Requests
