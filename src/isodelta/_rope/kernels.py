"""The rotation's Triton kernel. It rounds wherever eager PyTorch does, and so fuses no multiply with an add."""

import triton
import triton.language as tl

from isodelta._core import tiles
from isodelta._core.launch import Launcher


@triton.jit
def _look_up(t: tl.tensor, h: tl.tensor, w: tl.tensor, at: tl.tuple, pair: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[rows, pairs] from the three axes' tables."""
    START_H: tl.constexpr = PLAN.pairs_t
    START_W: tl.constexpr = PLAN.pairs_t + PLAN.pairs_h
    END: tl.constexpr = PLAN.width // 2
    column, line, frame = at[1].to(tl.int64), at[2].to(tl.int64), at[3].to(tl.int64)
    from_t = tl.load(t + frame * PLAN.pairs_t + pair, pair < START_H)
    from_h = tl.load(h + line * PLAN.pairs_h + (pair - START_H), (pair >= START_H) & (pair < START_W))
    from_w = tl.load(w + column * (END - START_W) + (pair - START_W), (pair >= START_W) & (pair < END))
    return tl.where(pair < START_H, from_t, tl.where(pair < START_W, from_h, from_w))


@triton.jit
def position(row: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """A row's head, column, line and frame. `sizes` has how many there are of each."""
    digits: tl.tuple = ()
    for i in tl.static_range(len(sizes)):
        rest = row // sizes[i]
        digits, row = digits + (row - rest * sizes[i],), rest
    return digits


@triton.jit
def angles(tables: tl.tuple, at: tl.tuple, pair: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The cosines and sines at a `position` [rows, 1], for pairs [1, pairs]."""
    cos_t, sin_t, cos_h, sin_h, cos_w, sin_w = tables
    return _look_up(cos_t, cos_h, cos_w, at, pair, PLAN), _look_up(sin_t, sin_h, sin_w, at, pair, PLAN)


@triton.jit
def _scaled(x: tl.tensor, scale: tl.tensor | None) -> tl.tensor:
    if scale is not None:
        x = (x.to(tl.float32) * scale).to(x.dtype)
    return x


@triton.jit
def turn(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, weight: tl.tensor | None, channel: tl.tensor,
    divisor: tl.tensor, eps: tl.tensor, scale: tl.tensor | None, PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if weight is not None:
        tl.static_assert(PLAN.blocks == 1)
        factors = tl.load(weight + tl.broadcast_to(channel, x.shape), channel < PLAN.width, other=0.0).to(tl.float32)
        wide = x.to(tl.float32)
        total = tiles.pairwise_sum(wide * wide, 128 // x.dtype.primitive_bitwidth)
        x = (wide * tiles.inverse_root(total, divisor, eps) * factors).to(x.dtype)
    if not PLAN.transposed:
        x = _scaled(x, scale)
    even, odd = tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], PLAN.block // 2, 2)))
    if PLAN.transposed:
        x = _scaled(tl.interleave(even * cos + odd * sin, odd * cos - even * sin).to(x.dtype), scale)
    else:
        x = tl.interleave(even * cos - odd * sin, even * sin + odd * cos).to(x.dtype)
    return x


@Launcher
@triton.jit(
    do_not_specialize=("q_step", "q_gap", "k_step", "k_gap", "count", "group", "frames", "height", "width", "heads")
)
def rotate(
    q: tl.tensor, q_step: tl.int64, q_gap: tl.int64, k: tl.tensor, k_step: tl.int64, k_gap: tl.int64,
    cos_t: tl.tensor, sin_t: tl.tensor, cos_h: tl.tensor, sin_h: tl.tensor, cos_w: tl.tensor, sin_w: tl.tensor,
    q_weight: tl.tensor | None, k_weight: tl.tensor | None, q_out: tl.tensor, k_out: tl.tensor,
    count: tl.int64, group: tl.int64, frames: tl.int64, height: tl.int64, width: tl.int64, heads: tl.int64,
    divisor: float, eps: float, q_scale: float | None, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) // PLAN.blocks).to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    first_pair = tl.program_id(0) % PLAN.blocks * (PLAN.block // 2)
    channel = first_pair * 2 + tl.arange(0, PLAN.block)[None, :]
    inside = (row < count) & (channel < PLAN.width)
    queries = tl.load(q + tiles.row_start(row, group, q_step, q_gap, PLAN.unit) + channel, inside, other=0.0)
    keys = tl.load(k + tiles.row_start(row, group, k_step, k_gap, PLAN.unit) + channel, inside, other=0.0)

    pair = first_pair + tl.arange(0, PLAN.block // 2)[None, :]
    at = position(row, (heads, width, height, frames))
    cos, sin = angles((cos_t, sin_t, cos_h, sin_h, cos_w, sin_w), at, pair, PLAN)

    offset = row * PLAN.width + channel
    tl.store(q_out + offset, turn(queries, cos, sin, q_weight, channel, divisor, eps, q_scale, PLAN), inside)
    tl.store(k_out + offset, turn(keys, cos, sin, k_weight, channel, divisor, eps, None, PLAN), inside)
