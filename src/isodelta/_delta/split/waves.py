"""The segments as two packed batches: each sequence's first, and all the others. From Hopper on."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta.call import Call
from isodelta._delta.portable import plan
from isodelta._delta.portable.tiles import TILE
from isodelta._delta.split import gpu, segments

_FILL = tl.constexpr(2048)  # elements of the output that a block fills at a time
_FILLERS = 128  # blocks


class Waves(NamedTuple):
    """Offsets only give lengths here, and `Call.spans` say where the tokens are. From a bad offset on they are -1.

    Of the M later segments, number m is the one that map m of `Segments` leads to. Spare ones at the end are empty.
    """

    first_offsets: Tensor  # [N + 1]
    first_spans: Tensor  # [N, 2]
    offsets: Tensor  # [M + 1]
    later_spans: Tensor  # [M, 2]
    chains: Tensor  # [N, 3]: through each sequence's later segments. Without any, it has -1 steps
    own_slots: Tensor  # [M]: these three are as in `Segments`
    final_slots: Tensor  # [M]
    spans: Tensor  # [M, 3]: a first segment's map counts as spare


@triton.jit
def _fill_rows(out: tl.tensor, start: tl.tensor, end: tl.tensor, width: tl.tensor, value: tl.tensor) -> None:
    start, end, lanes = start.to(tl.int64) * width, end.to(tl.int64) * width, tl.arange(0, _FILL)
    for base in range(start + tl.program_id(0) * _FILL, end, tl.num_programs(0) * _FILL):
        tl.store(out + base + lanes, value.to(out.dtype.element_ty), base + lanes < end)


@triton.jit
def _store_rows(table: tl.tensor, row: tl.tensor, values: tl.tuple, wanted: tl.tensor) -> None:
    for i in tl.static_range(len(values)):
        tl.store(table + len(values) * row + i, values[i], wanted)


@triton.jit(do_not_specialize=range(9, 20))
def _cut_in_waves(
    first_offsets: tl.tensor,
    first_spans: tl.tensor,
    offsets: tl.tensor,
    later_spans: tl.tensor,
    chains: tl.tensor,
    own_slots: tl.tensor,
    final_slots: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    given: tl.tensor | None,
    stride: tl.int64,
    count: tl.int32,
    length: tl.int32,
    maps: tl.int32,
    above: tl.int32,
    least: tl.int32,
    pieces: tl.int32,
    ample: tl.int32,
    lead: tl.int32,
    width: tl.int32,
) -> None:
    """Block n writes the rows of sequence n, and block N the spare ones. All share the output's margins."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    n, good, origin, tail = tl.program_id(0), count, 0, count * length
    if given is not None:
        good = plan.count_good(given, stride, count, length).to(tl.int32)
        origin = tl.load(given, good > 0, 0).to(tl.int32)
        tail = tl.load(given + good * stride, good > 0, 0).to(tl.int32)
        _fill_rows(out, tl.zeros_like(origin), origin, width, tl.zeros([], tl.float32))
        _fill_rows(out, tail, length, width, tl.where(good == count, 0.0, float("nan")))
    if n <= count:
        batch, rule = (given, stride, length, good), (above, least, pieces, ample, lead)
        first, done, leading = gpu.before(batch, rule, n)
        start, end, opening, step, parts, _ = gpu.measure(batch, rule, n)
        first, start, used = first - n, tl.where(n < good, start, tail), n < count
        trailing = start - origin - leading  # tokens in the later segments so far
        tl.store(first_offsets + n, tl.where(n <= good, leading, -1))
        tl.store(offsets, 0, n == 0)
        _store_rows(first_spans, n, (start - leading, start - leading + opening), used)
        _store_rows(chains, n, (first, parts - 2, first + 1), used)
        rows, shift = tl.where(used, parts - 1, maps - first), start + opening - trailing
        for base in range(0, rows, plan.BLOCK):
            j = base + tl.arange(0, plan.BLOCK)
            m, wanted, mapped = first + j, j < rows, used & (j > 0)
            size = tl.where(used, tl.minimum(step, end - start - opening - j * step), 0)
            tl.store(offsets + m + 1, trailing + tl.where(used, j * step, 0) + size, wanted)
            _store_rows(later_spans, m, (shift + 0 * j, shift + size), wanted)
            tl.store(own_slots + m, tl.where(used, m, -1), wanted)
            tl.store(final_slots + m, tl.where(used & (j == rows - 1), n, -1), wanted)
            left = tl.where(mapped, opening + (j - 1) * step, 0)  # of the segment before, in its sequence
            _store_rows(spans, m, (start + left, tl.where(mapped, step, -1), done + left // TILE), wanted)


_launch = Launcher(_cut_in_waves)


def cut(call: Call, rule: segments.Rule) -> Waves:
    """It also fills the rows of `call.out`, which is contiguous, that are in no sequence."""
    given, count, maps = call.cu_seqlens, call.sequences, segments.most_maps(call, rule)
    shapes = (count + 1, (count, 2), maps + 1, (maps, 2), (count, 3), maps, maps, (maps, 3))
    table = Waves._make(call.q.new_empty(shape, dtype=torch.int32) for shape in shapes)
    _launch(
        (max(count + 1, 1 if given is None else _FILLERS), 1, 1),
        *(*table, call.out, given, 0 if given is None else given.stride(0), count, call.q.shape[1], maps),
        *(*rule, call.out.shape[2] * call.out.shape[3]),
        launch_pdl=True,
    )
    return table
