"""The host's side of the maps: describe a call's tensors to the kernels, and launch them."""

import collections
import functools
from typing import Any

import torch
from torch import Tensor

from isodelta._delta.call import TILE, Call
from isodelta._delta.hopper import driver, forward
from isodelta._delta.hopper.driver import Constant, Pointer
from isodelta._delta.hopper.maps import compose, records, scan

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


def run_scan(maps: Tensor, firsts: Tensor, states: Tensor, back: bool) -> None:
    _, v_heads, _, width = states.shape
    launch = _plan_scan(states.get_device(), len(firsts) - 1, v_heads, width, back)
    launch([x.data_ptr() for x in (maps, firsts, states)])


@functools.lru_cache(256)
def _plan_scan(device: int, chains: int, v_heads: int, width: int, back: bool) -> driver.Launch:
    values, columns = scan_arguments(chains, width, back), width // scan.COLUMNS.value
    program = _program(driver.Variant.of(scan.gated_delta_scan, values), device, scan.SHARED.value)
    at_once = min(chains, max(1, _processors(device) // (columns * v_heads)))
    return driver.Launch(program, [((columns, v_heads, at_once), values)])


def scan_arguments(chains: int, width: int, back: bool) -> tuple[Any, ...]:
    return Pointer(0, torch.float32), Pointer(1, torch.int32), Pointer(2, torch.float32), chains, width, Constant(back)


def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def _program(variant: driver.Variant, device: int, shared: int) -> driver.Program:
    return driver.Program(variant, device, {1: shared})


@functools.lru_cache(256)
def _plan(device: int, count: int, *description: Any) -> list[driver.Launch]:
    first, second = arguments(count, *description)
    blocks = records.RESIDENT * _processors(device)
    second = second._replace(apart=int(2 * count * second.v_heads <= _processors(device)))
    grids = (blocks, 1, 1), (second.v_heads << second.apart, min(count, _GRID_LIMIT), -(-count // _GRID_LIMIT))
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
    return first, _Compose._make((base.k_map, base.v_map, scratch, result, *sizes, 0))
