"""`grads.through_gates` on a GPU, in at most two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta.call import Call
from isodelta._delta.gates import sigmoid, softplus
from isodelta._delta.grads import Grads
from isodelta._delta.portable import forward, tiles

PARTS = tl.constexpr(256)  # the most blocks that share a column


@triton.jit
def _scaled(gradient: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """Zeros stay: a row outside every sequence may hold NaN."""
    return tl.where(gradient == 0.0, 0.0, gradient * slope)


@triton.jit
def _place(step: tl.tensor, steps: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A step's row of the batch, and its tokens."""
    return tl.cast(step // steps, tl.int64), tl.cast(step % steps, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit(do_not_specialize=range(9, 20))
def to_logits(
    d_decay: tl.tensor,
    d_strength: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    a_log: tl.tensor | None,
    dt_bias: tl.tensor | None,
    d_g: tl.tensor | None,
    d_beta: tl.tensor | None,
    parts: tl.tensor | None,
    g_batch: tl.int64,
    g_token: tl.int64,
    g_head: tl.int64,
    beta_batch: tl.int64,
    beta_token: tl.int64,
    beta_head: tl.int64,
    a_log_head: tl.int64,
    bias_head: tl.int64,
    batch_size: tl.int32,
    length: tl.int64,
    v_heads: tl.int32,
    lower_bound: tl.tensor | None,
    beta_scale: tl.tensor | None,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A column is a head of beta, and a head's channel of g. `parts` gets each block's sums for A_log and dt_bias."""
    own, columns, steps = tl.program_id(0), v_heads * CHANNELS, tl.cdiv(length, ROWS).to(tl.int32)
    if d_beta is not None and own * COLUMNS < v_heads:
        heads = own * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        for step in range(tl.program_id(1), batch_size * steps, tl.num_programs(1)):
            batch, token = _place(step, steps, ROWS)
            place, mask = (batch * length + token) * v_heads + heads, (token < length) & (heads < v_heads)
            d_x = tl.load(d_strength + place, mask)
            if beta_scale is not None:
                x = tl.load(beta + batch * beta_batch + token * beta_token + heads * beta_head, mask).to(tl.float32)
                d_x = _scaled(d_x, beta_scale * sigmoid(x) * sigmoid(-x))
            tl.store(d_beta + place, d_x.to(d_beta.dtype.element_ty), mask)
    if d_g is not None:
        if CHANNELS == 1:
            head, channel = own * COLUMNS + tl.arange(0, COLUMNS)[None, :], 0
        else:  # a block stays within a head, so that its loads are wide
            BLOCKS: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
            head, channel = own // BLOCKS, own % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        column, inside = head * CHANNELS + channel, (head < v_heads) & (channel < CHANNELS)
        by_rate, by_bias = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        if a_log is not None:
            rate = tl.exp(tl.load(a_log + head * a_log_head, head < v_heads).to(tl.float32))
        if dt_bias is not None:
            dt_bias = tl.load(dt_bias + head * bias_head + channel, inside).to(tl.float32)
        for step in tl.range(tl.program_id(1), batch_size * steps, tl.num_programs(1), num_stages=3):
            batch, token = _place(step, steps, ROWS)
            place, live = (batch * length + token) * columns + column, (token < length) & inside
            d_x = tl.load(d_decay + place, live, 0.0)
            if a_log is not None:
                at = tiles.first_row(g, (g_batch, g_token, g_head), batch, token, head, CHANNELS)
                x = tl.load(at + channel, live).to(tl.float32)
                if dt_bias is not None:
                    x += dt_bias
                if lower_bound is None:
                    by_rate += _scaled(d_x, -rate * softplus(x))
                    d_x = _scaled(d_x, -rate * sigmoid(x))
                else:
                    d_x = _scaled(d_x, lower_bound * rate * sigmoid(rate * x) * sigmoid(-rate * x))
                    by_rate += _scaled(d_x, x)
                by_bias += d_x
            tl.store(d_g + place, d_x.to(d_g.dtype.element_ty), live)
        if a_log is not None:
            parts += 2 * tl.program_id(1) * columns + column
            tl.store(parts, tl.sum(by_rate, 0)[None, :], inside)
            tl.store(parts + columns, tl.sum(by_bias, 0)[None, :], inside)


@triton.jit(do_not_specialize=[3])
def to_parameters(
    parts: tl.tensor, d_a_log: tl.tensor, d_dt_bias: tl.tensor | None, count: tl.int32, CHANNELS: tl.constexpr
) -> None:
    head, columns, part = tl.program_id(0), tl.num_programs(0) * CHANNELS, tl.arange(0, PARTS)[:, None]
    by_rate = tl.zeros([32], tl.float32)
    for first in tl.static_range(0, CHANNELS, 32):
        channel = first + tl.arange(0, 32)
        at, mask = parts + 2 * part * columns + head * CHANNELS + channel, (part < count) & (channel < CHANNELS)
        by_rate += tl.sum(tl.load(at, mask, 0.0), 0)
        if d_dt_bias is not None:
            by_bias = tl.sum(tl.load(at + columns, mask, 0.0), 0).to(d_dt_bias.dtype.element_ty)
            tl.store(d_dt_bias + head * CHANNELS + channel, by_bias, channel < CHANNELS)
    tl.store(d_a_log + head, tl.sum(by_rate, 0).to(d_a_log.dtype.element_ty))


_to_logits, _to_parameters = Launcher(to_logits), Launcher(to_parameters)


def through_gates(call: Call, grads: Grads) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    form, (batch, length, v_heads) = call.gates, call.beta.shape
    d_g = _target(call.g, grads.g, form.A_log is not None)
    d_beta = _target(call.beta, grads.beta, form.beta_scale is not None)
    d_rate, d_bias = (None if x is None else x.new_empty(x.shape) for x in (form.A_log, form.dt_bias))
    if d_g is not None or d_beta is not None:
        g, dt_bias = forward.gate_inputs(call)
        channels, rows, columns = (g.shape[3], 8, 128) if call.per_channel else (1, 32, 32)
        count = min(max(batch * triton.cdiv(length, rows), 1), PARTS.value)
        parts = None if d_rate is None else grads.g.new_empty(count, 2, v_heads, channels)
        _to_logits(
            (v_heads * triton.cdiv(channels, columns) if channels > 1 else triton.cdiv(v_heads, columns), count, 1),
            *(grads.g, grads.beta, g, call.beta, form.A_log, dt_bias, d_g, d_beta, parts),
            *(forward.row_strides(g) if call.per_channel else g.stride()),
            *(*call.beta.stride(), *map(forward.first_stride, (form.A_log, dt_bias)), batch, length, v_heads),
            *(forward.as_float(form.lower_bound), forward.as_float(form.beta_scale), channels, rows, columns),
        )
        if parts is not None:
            _to_parameters((v_heads, 1, 1), parts, d_rate, d_bias, count, channels, num_warps=16 if channels > 1 else 4)
    return grads.g if d_g is None else d_g, grads.beta if d_beta is None else d_beta, d_rate, d_bias


def _target(x: Tensor, gradient: Tensor, fused: bool) -> Tensor | None:
    """Where x's gradient goes, or None if `gradient` is that already."""
    if x.dtype != torch.float32:
        return x.new_empty(x.shape)
    return gradient if fused else None
