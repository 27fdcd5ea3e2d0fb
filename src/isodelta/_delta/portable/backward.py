"""The backward's launches."""

import dataclasses

import torch
import triton

from isodelta._core.launch import Launcher
from isodelta._delta.call import Call
from isodelta._delta.grads import Grads
from isodelta._delta.portable import config, forward, gradients, sweeps

_sweeps, _gradients = Launcher(sweeps.sweeps), Launcher(gradients.gradients)
_finish, _fill = Launcher(gradients.finish), Launcher(gradients.fill)


def backward(call: Call, grads: Grads) -> None:
    if call.q.dtype == torch.float16:
        _in_fp32(call, grads)
        return
    batch, length, heads, key_dim = call.q.shape
    _, _, v_heads, value_dim = call.v.shape
    if batch == 0:
        return
    q, k, v, _ = rows = [forward.readable(x) for x in (call.q, call.k, call.v, call.out)]
    sequence_table, tile_table = forward.make_plan(call)
    matrices, scales = forward.make_scratch(call, batch * length)
    extras = torch.empty_like(scales)
    forward.run_prepare(call, q, k, (matrices, scales, extras), tile_table, 0, batch * length)

    kept, d_kept = (q.new_empty(len(tile_table), v_heads, value_dim, key_dim) for _ in range(2))
    common = (*rows, v.new_empty(v.shape), grads.v, kept, d_kept, scales)
    strides = [stride for x in rows for stride in forward.row_strides(x)]
    numbers = (*strides, length, v_heads, v_heads // heads, scales.shape[1])
    ends = (None if x is None else x.float().contiguous() for x in (call.initial, call.final))
    gpu = config.gpu_of(q.device)
    blocks = config.serial(gpu, q.dtype, key_dim, value_dim)
    _sweeps(
        (call.sequences * v_heads * triton.cdiv(value_dim, blocks.width), 2, 1),
        *(*common, matrices, sequence_table, *ends, grads.initial, *numbers),
        *(key_dim, value_dim, blocks.width, blocks.stages),
        num_warps=blocks.warps,
        num_stages=1,
    )

    parts = grads[:2] if heads == v_heads else [q.new_empty(batch, length, v_heads, key_dim) for _ in range(2)]
    blocks = config.gradients(gpu, q.dtype)
    _gradients(
        (len(tile_table) * v_heads, 1, 1),
        *(*common, extras, tile_table, *parts, grads.g, grads.beta, *numbers),
        *(key_dim, value_dim, blocks.width),
        num_warps=blocks.warps,
        num_stages=blocks.stages,
    )

    if call.normalize or heads != v_heads:
        count, width = batch * length * heads, triton.next_power_of_2(key_dim)
        per_block = min(64, 2048 // width)
        for x, part, d_x in zip((q, k), parts, grads[:2], strict=True):
            _finish(
                (triton.cdiv(count, per_block), 1, 1),
                *(x, part, d_x, *forward.row_strides(x), count, length, heads, v_heads // heads, int(call.normalize)),
                *(key_dim, width, per_block),
            )
    if call.cu_seqlens is not None:
        _fill((128, 2, 1), sequence_table[-2:], *grads[:5], heads * key_dim, v_heads * value_dim, v_heads)


def _in_fp32(call: Call, grads: Grads) -> None:
    """Intermediate gradients would leave fp16's range, and bf16 has fewer digits than the inputs."""
    q, k, v, d_out = (x.float() for x in (call.q, call.k, call.v, call.out))
    d_q, d_k, d_v = wide = [x.new_empty(x.shape) for x in (q, k, v)]
    backward(dataclasses.replace(call, q=q, k=k, v=v, out=d_out), grads._replace(q=d_q, k=d_k, v=d_v))
    for target, source in zip(grads[:3], wide, strict=True):
        target.copy_(source)
