"""The host's side of `StateCache.extend`: describe the call to the step kernel, and launch it."""

import collections
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from isodelta._delta.history import Extend, Geometry
from isodelta._delta.hopper import driver, forward
from isodelta._delta.hopper.driver import Pointer
from isodelta._delta.hopper.step import kernel, relay
from isodelta._delta.hopper.step.kernel import gated_delta_step
from isodelta._delta.hopper.step.prefetch import Lookahead
from isodelta._delta.hopper.step.relay import Relay
from isodelta._delta.hopper.step.requests import Requests, Storage, Tokens

_Arguments = collections.namedtuple("_Arguments", gated_delta_step.arg_names)  # type: ignore[misc]

_FIRST, _AHEAD = 3, 2  # blocks for each SM
_NEVER = 2**31 - 1


def extend(request: Extend) -> None:
    call = request.call
    if call.out.numel() == 0:
        return
    k, q, v, out = (
        x if forward._mappable(x.stride()) and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
        for x in (call.k, call.q, call.v, call.out)
    )
    tensors, description = describe(Extend(dataclasses.replace(call, k=k, q=q, v=v, out=out), request.requests))
    launch = _plan(q.get_device(), *description)
    launch([0 if x is None else x.data_ptr() for x in tensors] + [0])
    if out is not call.out:
        call.out.copy_(out)


def describe(request: Extend) -> tuple[tuple[Tensor | None, ...], tuple[Any, ...]]:
    """The tensors, and all of the call but their addresses."""
    asked, counted = request.requests, isinstance(request.requests.drafts, Tensor)
    drafts: Any = asked.drafts
    own = asked.storage, asked.slots, drafts if counted else None, asked.positions, asked.targets
    tensors = forward.tensors_of(request.call) + own
    return tensors, (asked.geometry, 0 if counted else drafts, *forward.describe(request.call, tensors))


@functools.cache
def _program(variant: driver.Variant, device: int) -> driver.Program:
    return driver.Program(variant, device, {1: kernel.SHARED})


@functools.lru_cache(256)
def _plan(device: int, *description: Any) -> driver.Launch:
    step = arguments(*description)
    batch, multiprocessors = step.batch, torch.cuda.get_device_properties(device).multi_processor_count
    first, distance = (-int(-n * multiprocessors // batch.bundles) for n in (_FIRST, _AHEAD))
    step = step._replace(ahead=Lookahead(first, distance, -(-batch.tokens // (batch.sequences or 1)) if batch.offsets else batch.tokens))
    height = batch.sequences + (batch.offsets is not None)
    depth = -(-height // 65535)
    return driver.Launch(_program(variant_of(step), device), [((batch.bundles, -(-height // depth), depth), step)])


def variant_of(step: Any) -> driver.Variant:
    return driver.Variant.of(gated_delta_step, step, kernel.WARPS, kernel.RESIDENT)


def arguments(geometry: Geometry, drafts: int, forms: tuple[Any, ...], *options: Any) -> Any:
    plain = forward.arguments(forms[:-5], *options)
    named: list[Any] = [form and forward._Form(Pointer(i, form[0]), *form[1:]) for i, form in enumerate(forms)]
    k, q, v, out = map(forward._per_token, named[:4])
    storage, *lists = named[-5:]
    slots, counts, positions, targets = map(forward._indices, lists)
    place = Pointer(storage.pointer.index, torch.int32), *storage.strides[:2], storage.shape[0]
    sizes = (getattr(geometry, name) for name in Storage._fields[5:])
    return _Arguments._make((
        Tokens(q, k, v, out),
        plain.gates,
        plain.batch,
        Requests(slots, counts, drafts, positions, targets),
        Storage(*place, geometry.stamp + plain.NORMALIZE.value, *sizes),
        Lookahead(0, 0, 0),
        Relay(Pointer(len(forms), torch.int32), _NEVER),
        plain.scale,
        plain.NORMALIZE,
    ))
