"""The backward's launches."""

import dataclasses
import math
from typing import NamedTuple

import torch
import triton

from isodelta._core.launch import Launcher
from isodelta._delta.call import Call
from isodelta._delta.grads import Grads
from isodelta._delta.portable import config, forward, gradients, sweeps
from isodelta._delta.portable.kda import gradients as kda_gradients

_sweeps, _gradients = Launcher(sweeps.sweeps), Launcher(gradients.gradients)
_finish, _fill = Launcher(gradients.finish), Launcher(gradients.fill)
_undecayed, _gradients_by_channel = Launcher(kda_gradients.undecayed), Launcher(kda_gradients.gradients)


class Tuned(NamedTuple):
    """Kernels that take the place of `kda`'s. This `gradients` accounts for the normalisation itself."""

    prepare: Launcher
    gradients: Launcher
    handed: int  # bytes for each tile and value head, which the first leaves to the second


def rewind(call: Call, d_initial: torch.Tensor, tuned: Tuned | None = None) -> None:
    """Only the initial state's gradient. The other gradients' memory is scratch, and the initial state is not read."""
    rows, d_g = (x.new_empty(x.shape) for x in (call.q, call.k, call.v)), d_initial.new_empty(call.g.shape)
    backward(dataclasses.replace(call, initial=d_initial), Grads._make((*rows, d_g, d_g, d_initial)), tuned, True)


def backward(call: Call, grads: Grads, tuned: Tuned | None = None, rewinding: bool = False) -> None:
    batch, length, heads, key_dim = call.q.shape
    _, _, v_heads, value_dim = call.v.shape
    if batch == 0:
        return
    q, k, v, d_out = (forward.readable(x) for x in (call.q, call.k, call.v, call.out))
    g, dt_bias = forward.gate_inputs(call)
    sequence_table, tile_table = forward.make_plan(call)
    matrices, scales = forward.make_scratch(call, batch * length)
    extras = torch.empty_like(scales)
    parts = grads[:2] if heads == v_heads else [q.new_empty(batch, length, v_heads, key_dim) for _ in range(2)]
    rows, decayed, group = (q, k, v, d_out), None, v_heads // heads
    if call.per_channel:  # The sweeps are done with these rows before any gradient is written.
        writers = grads.g.view(-1).view(q.dtype)[: g.numel()].view(g.shape)
        decayed = forward.Decayed(parts[0], parts[1], writers, forward.make_decays(call, tile_table))
        rows = (parts[0], parts[1], v, d_out)
    by_channel = (None, None) if decayed is None else decayed[2:]
    handed = [] if tuned is None else [q.new_empty(len(tile_table), v_heads, tuned.handed, dtype=torch.uint8)]
    results, kernel = (matrices, scales, extras, *handed), None if tuned is None else tuned.prepare
    forward.run_prepare(call, q, k, g, dt_bias, results, decayed, tile_table, 0, batch * length, kernel)

    kept, d_kept = (q.new_empty(len(tile_table), v_heads, value_dim, key_dim) for _ in range(2))
    swept = (v.new_empty(v.shape), grads.v, kept, d_kept, scales)
    ends = (None if x is None else x.float().contiguous() for x in (call.initial, call.final))
    gpu = config.gpu_of(q.device)
    blocks = config.serial(gpu, q.dtype, key_dim, value_dim, call.per_channel)
    _sweeps(
        (call.sequences * v_heads * triton.cdiv(value_dim, blocks.width), 1 if rewinding else 2, 1),
        *(*rows, *swept, matrices, sequence_table, *by_channel, *ends, grads.initial, *_strides(*rows)),
        *(length, v_heads, v_heads // rows[1].shape[2], scales.shape[1]),
        *(key_dim, value_dim, blocks.width, blocks.stages),
        num_warps=blocks.warps,
        num_stages=1,
        **config.registers(gpu, q.dtype, key_dim),
    )
    if rewinding:
        return

    blocks = config.gradients(gpu, q.dtype, key_dim, value_dim, call.per_channel)
    grid, options = (len(tile_table) * v_heads, 1, 1), {"num_warps": blocks.warps, "num_stages": blocks.stages}
    common = (*swept, extras, tile_table, *parts, grads.g, grads.beta)
    sizes, normalize = (length, v_heads, group, scales.shape[1]), int(call.normalize)
    if decayed is None:
        keys = config.key_width(gpu, blocks, key_dim)
        finishes = call.normalize and heads == v_heads and key_dim <= keys
        widths = (key_dim, value_dim, blocks.width, keys)
        _gradients(grid, *rows, *common, *_strides(*rows), *sizes, *widths, finishes, **options)
        normalize -= finishes
    elif tuned is None:
        a_log, bound = call.gates.A_log, forward.as_float(call.gates.lower_bound)
        gates = (g, dt_bias, a_log, *map(forward.first_stride, (a_log, dt_bias)), bound)
        inputs = (d_out, *common, *_strides(d_out), length, v_heads, scales.shape[1], key_dim, value_dim, blocks.width)
        _undecayed(grid, matrices, decayed.decays, *inputs, **options)
        inputs = (q, k, tile_table, *parts, grads.g, *gates, *_strides(g, q, k), *sizes, key_dim)
        _gradients_by_channel(grid, matrices, decayed.decays, *inputs, **options)
    else:
        tuned.gradients(grid, q, k, d_out, *common, *handed, *_strides(q, k, d_out), *sizes, normalize)
        normalize = 0

    if normalize or heads != v_heads:
        width = triton.next_power_of_2(key_dim)
        per_block = min(64, 2048 // width)
        for x, part, d_x in zip((q, k), parts, grads[:2], strict=True):
            _finish(
                (batch * triton.cdiv(length, per_block) * heads, 1, 1),
                *(x, part, d_x, *forward.row_strides(x), length, heads, group, normalize),
                *(key_dim, width, per_block),
            )
    if call.cu_seqlens is not None:
        _fill((128, 2, 1), sequence_table[-2:], *grads[:5], *(math.prod(x.shape[2:]) for x in grads[1:5]))


def _strides(*rows: torch.Tensor) -> list[int]:
    return [stride for x in rows for stride in forward.row_strides(x)]
