"""The host's side of `StateCache.extend`: launch the step kernel, and then the forward if a sequence may be long."""

import collections
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isodelta._delta.call import TILE, Call
from isodelta._delta.history import Extend, Geometry, Requests
from isodelta._delta.hopper import driver, forward
from isodelta._delta.hopper.driver import Pointer
from isodelta._delta.hopper.schedule import Indices
from isodelta._delta.hopper.step import kernel, requests, spans, stages
from isodelta._delta.hopper.step.kda import kernel as kda
from isodelta._delta.hopper.step.kernel import gated_delta_step
from isodelta._delta.hopper.step.prefetch import Lookahead
from isodelta._delta.hopper.step.stored import Storage

_Arguments = collections.namedtuple("_Arguments", gated_delta_step.arg_names)  # type: ignore[misc]

_TURN = 26  # cycles: see `Lookahead`
_NEVER = 2**31 - 1
_GRID_HEIGHT = 65535
_IMAGES = 32 * 2**20  # bytes at most


class _Plan(NamedTuple):
    step: driver.Launch
    forward: driver.Launch | None
    scratch: int  # 16-bit elements: the forward's own, then the images and the table of `spans`
    offsets: tuple[int, ...]  # of those three, in bytes


def extend(request: Extend) -> None:
    if request.call.out.numel() == 0 or request.call.sequences == 0:
        request.call.out.zero_()
        return
    call = forward.aligned(request.call)
    tensors, description = describe(call, request.requests)
    plan = _plan(call.q.get_device(), *description)
    addresses = [0 if x is None else x.data_ptr() for x in tensors]
    if plan.forward is None:
        plan.step([*addresses, 0, 0, 0])
    else:
        scratch = call.q.new_empty(plan.scratch)
        addresses += [scratch.data_ptr() + offset for offset in plan.offsets]
        plan.step(addresses)
        plan.forward(addresses)
    if call.out is not request.call.out:
        request.call.out.copy_(call.out)


def describe(call: Call, asked: Requests) -> tuple[tuple[Tensor | None, ...], tuple[Any, ...]]:
    """The tensors, and all of the call but their addresses."""
    each, drafts = (asked.drafts, 0) if isinstance(asked.drafts, Tensor) else (None, asked.drafts)
    tensors = (*forward.tensors_of(call), asked.storage, asked.slots, each, asked.positions, asked.targets)
    return tensors, (asked.geometry, drafts, *forward.describe(call, tensors))


@functools.cache
def _program(variant: driver.Variant, device: int) -> driver.Program:
    return driver.Program(
        variant, device, {1: kda.SHARED if variant.function is kda.kimi_delta_step else stages.SHARED}
    )


@functools.lru_cache(256)
def _plan(device: int, *description: Any) -> _Plan:
    step, rest = arguments(*description)
    (sequences, tokens, heads), packed = step.batch[:3], step.batch.offsets is not None
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    resident = variant_of(step).resident * multiprocessors
    first, distance = -(-resident // heads), -(-multiprocessors // heads)
    drafting = step.asked.drafts is not None or step.asked.all_drafts > 0
    last_few = max(sequences - 32, 0) if drafting and sequences > first else _NEVER
    mean = min(-(-tokens // sequences) if packed else tokens, TILE)
    if mean == TILE and step.long.above != _NEVER:  # mostly long sequences, for which the forward should start soon
        first, distance = 0, sequences
    even = tokens // sequences if packed and sequences > 1 and step.long.above != _NEVER else 0
    per_channel = step.gates.channel_stride is not None
    scouts = per_channel and sequences > first and mean == 1 and not drafting
    scouts &= step.long.above == _NEVER
    scouted = max(sequences - 32, first - 1, 1) if scouts else _NEVER
    together = min(min(first, sequences) * heads, resident)
    prompt, rehearsing = multiprocessors // (1 if per_channel else 2), min(together, multiprocessors)
    ahead = Lookahead(first, distance, together, prompt, _TURN, last_few, scouted, rehearsing, even, mean)
    step = step._replace(ahead=ahead)
    depth = -(-(sequences + scouts) // _GRID_HEIGHT)
    grid = heads, -(-(sequences + scouts) // depth), depth
    launch = driver.Launch(_program(variant_of(step), device), [(grid, step)])
    if step.long.above == _NEVER:
        return _Plan(launch, None, 0, ())
    following, scratch = forward.plan_for(rest, device)
    table_at = 2 * scratch + heads * step.long.room * spans.IMAGE.value
    size = table_at + 4 * spans.WIDTH.value * max(rest.batch.sequences + 1, spans.FEWEST)
    return _Plan(launch, following, size // 2, (0, 2 * scratch, table_at))


def variant_of(step: Any) -> driver.Variant:
    if step.gates.channel_stride is not None:
        return driver.Variant.of(kda.kimi_delta_step, step, kernel.WARPS, kda.RESIDENT)
    return driver.Variant.of(gated_delta_step, step, kernel.WARPS, kernel.RESIDENT)


def arguments(geometry: Geometry, drafts: int, forms: tuple[Any, ...], *options: Any) -> tuple[Any, Any]:
    """Those of the step kernel and of the forward."""
    plain = forward.arguments(forms[:-5], *options)
    named: list[Any] = [form and forward.Form(Pointer(i, form[0]), *form[1:]) for i, form in enumerate(forms)]
    (k, q, v, out), (cells, *lists) = map(forward.as_per_token, named[:4]), named[-5:]
    slots, each, positions, targets = map(forward.as_indices, lists)
    place = Pointer(cells.pointer.index, geometry.dtype), *cells.strides[:2], cells.shape[0]
    sizes = (getattr(geometry, name) for name in Storage._fields[5:])
    storage = Storage._make((*place, geometry.stamp + plain.NORMALIZE.value, *sizes))

    # The step kernel takes any length, only more slowly, so the forward is left out when a sequence could be long only
    # if others were empty. Among mostly long sequences, it would have to wait for the few of a tile or so.
    batch, above = plain.batch, TILE + geometry.max_drafts
    packed, sequences = batch.offsets is not None, batch.sequences
    if batch.tokens - (sequences - 1) * max(drafts, 1) * packed <= above:
        above = _NEVER
    elif packed and batch.tokens >= 4 * TILE * sequences:
        above = 16 + geometry.max_drafts
    most = min(sequences, batch.tokens // (above + 1)) if packed else sequences  # long ones
    imaged = geometry.rule == "gdn"
    room = min(most, _IMAGES // (batch.bundles * spans.IMAGE.value)) * imaged
    images, table = (Pointer(len(forms) + i, torch.int32) for i in (1, 2))
    long = spans.Spans(table, driver.Constant(imaged), images, batch.bundles, room, above)
    asked = requests.Requests._make((slots, each, drafts, positions, targets))
    step = (
        requests.Tokens(q, k, v, out),
        plain.gates,
        batch,
        asked,
        storage,
        Lookahead._make([0] * len(Lookahead._fields)),
        long,
        plain.scale,
        plain.NORMALIZE,
    )

    if packed:
        offsets = Indices(long.table, spans.WIDTH.value)
        batch = batch._replace(sequences=most, offsets=offsets)
    states = plain.states._replace(cache=storage, handover=Pointer(len(forms), torch.float32))
    return _Arguments._make(step), plain._replace(batch=batch._replace(spans=long), states=states)
