"""The host's side of the maps: describe a call's tensors to both kernels, and launch them."""

import collections
import functools
from typing import Any

import torch
from torch import Tensor

from isodelta._delta.call import TILE, Call
from isodelta._delta.hopper import driver, forward
from isodelta._delta.hopper.driver import Pointer
from isodelta._delta.hopper.maps import compose, records

_Records = collections.namedtuple("_Records", records.gated_delta_records.arg_names)  # type: ignore[misc]
_Compose = collections.namedtuple("_Compose", compose.gated_delta_compose.arg_names)  # type: ignore[misc]
_GRID_LIMIT = 2**15  # of the second axis


def maps(call: Call, spans: Tensor, result: Tensor) -> None:
    """The call is packed and has tokens. `result` is contiguous."""
    call = forward.aligned(Call(call.k, call.k, call.v, call.g, call.beta, call.v, 1.0, call.normalize, call.gates))
    tensors, (_, tokens, v_heads, _) = forward.tensors_of(call), call.v.shape
    scratch = call.k.new_empty((tokens // TILE + len(spans), v_heads, records.SIZE.value // 2))
    addresses = [0 if x is None else x.data_ptr() for x in (*tensors, scratch, result, spans)]
    for launch in _plan(call.k.get_device(), len(spans), *forward.describe(call, tensors)):
        launch(addresses)


@functools.cache
def _program(variant: driver.Variant, device: int, shared: int) -> driver.Program:
    return driver.Program(variant, device, {1: shared})


@functools.lru_cache(256)
def _plan(device: int, count: int, *description: Any) -> list[driver.Launch]:
    first, second = arguments(count, *description)
    blocks = records.RESIDENT * torch.cuda.get_device_properties(device).multi_processor_count
    grids = (blocks, 1, 1), (second.v_heads, min(count, _GRID_LIMIT), -(-count // _GRID_LIMIT))
    parts = zip(variants(first, second), (records.SHARED, compose.SHARED), grids, (first, second), strict=True)
    return [driver.Launch(_program(x, device, shared.value), [(grid, values)]) for x, shared, grid, values in parts]


def variants(first: Any, second: Any) -> tuple[driver.Variant, driver.Variant]:
    solving = driver.Variant.of(records.gated_delta_records, first, warps=4, resident=records.RESIDENT)
    return solving, driver.Variant.of(compose.gated_delta_compose, second, warps=8)


def arguments(count: int, forms: tuple[Any, ...], *options: Any) -> tuple[Any, Any]:
    """Those of both kernels. The addresses are the forward's, then the scratch's, the result's and the spans'."""
    base = forward.arguments(forms, *options)
    scratch, result, table = (
        Pointer(len(forms) + i, x) for i, x in enumerate((forms[0][0], torch.float32, torch.int32))
    )
    sizes = records.Spans(table, count), base.batch.bundles, base.group
    bundle = max(n for n in range(1, 5) if base.group % n == 0)
    first = _Records._make((base.k_map, scratch, base.gates, *sizes, bundle, base.NORMALIZE))
    return first, _Compose._make((base.k_map, base.v_map, scratch, result, *sizes))
