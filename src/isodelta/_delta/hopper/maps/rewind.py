"""What each segment's own outputs add to the gradient of the state that enters it.

That is the backward's sweep back, but a head's tiles count only up to its `reach` from the segment's start. So each
head of each segment is given to the sweep as a sequence of its own.
"""

import dataclasses
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta.call import Call
from isodelta._delta.hopper import driver, forward
from isodelta._delta.hopper.backward import host as backward
from isodelta._delta.hopper.driver import Constant, Pointer
from isodelta._delta.hopper.maps import host, reach

_LANES = tl.constexpr(256)


@triton.jit(do_not_specialize=range(7))
def _line_up(
    offsets: tl.tensor,
    parts: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    reaches: tl.tensor,
    count: tl.int32,
    v_heads: tl.int32,
) -> None:
    """One block writes a call's offsets, `Call.spans` and slots, for `count` streams."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(offsets, 0)
    done = 0
    for base in range(0, count, _LANES):
        i = base + tl.arange(0, _LANES)
        span, wanted = spans + 3 * (i // v_heads), i < count
        start, length, row = tl.load(span, wanted, 0), tl.load(span + 1, wanted, -1), tl.load(span + 2, wanted)
        size = tl.where(length > 64 * reach.SHORT, 64 * tl.load(reaches + i, wanted), length)
        size = tl.maximum(tl.minimum(size, length), 0)
        end = done + tl.cumsum(size, 0)
        tl.store(offsets + i + 1, end, wanted)
        tl.store(parts + 2 * i, start - (end - size), wanted)
        tl.store(parts + 2 * i + 1, start - (end - size) + size, wanted)
        tl.store(slots + i, tl.where(length < 0, -1, row), wanted)
        done += tl.sum(size, 0)


_launch_line_up = Launcher(_line_up)


def rewind(call: Call, d_initial: Tensor, spans: Tensor) -> None:
    """Of the segments in `spans`: each one's first token, its length or -1 if it is spare, and its row of the states.

    A head that stops short of the segment's end starts there from `call.final`, of which nothing survives the decay.
    """
    call, v_heads = forward.aligned(call), call.v.shape[2]
    count, tensors = len(spans) * v_heads, forward.tensors_of(call)
    reaches, offsets, parts, slots = (spans.new_empty(shape) for shape in (count, count + 1, (count, 2), count))
    addresses = [0 if x is None else x.data_ptr() for x in (*tensors, spans, reaches)]
    _plan(call.k.get_device(), len(spans), *forward.describe(call, tensors))(addresses)
    _launch_line_up((1, 1, 1), offsets, parts, slots, spans, reaches, count, v_heads, launch_pdl=True)
    call = dataclasses.replace(call, cu_seqlens=offsets, spans=parts, initial_slots=slots, final_slots=slots)
    backward.rewind(dataclasses.replace(call, initial=call.final), d_initial)


@functools.lru_cache(256)
def _plan(device: int, count: int, forms: tuple[Any, ...], *options: Any) -> driver.Launch:
    base, tables = forward.arguments(forms, *options), (Pointer(len(forms) + i, torch.int32) for i in range(2))
    values = base.gates, reach.Spans._make((*tables, count, base.batch.bundles)), Constant(True)
    program = host.program_of(
        driver.Variant.of(reach.gated_delta_reach, values, resident=2), device, reach.SHARED.value
    )
    return driver.Launch(program, [((count * base.batch.bundles, 1, 1), values)])
