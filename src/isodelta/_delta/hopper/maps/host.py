"""The host's side of the maps: describe a call's tensors to the kernels, and launch them."""

import functools
from typing import Any

import torch
from torch import Tensor

from isodelta._delta.call import TILE, Call
from isodelta._delta.hopper import driver, forward
from isodelta._delta.hopper.driver import Constant, Pointer
from isodelta._delta.hopper.maps import compose, jobs, reach, records, scan


def maps(call: Call, spans: Tensor, longest: int, result: Tensor, meanwhile: Call | None = None) -> None:
    """The call is packed and has tokens. `result` is contiguous.

    The forward of `meanwhile` runs beside `compose`, whose long jobs are bound by latency and leave SMs idle.
    """
    call = forward.aligned(Call(call.k, call.k, call.v, call.g, call.beta, call.v, 1.0, call.normalize, call.gates))
    tensors, (_, tokens, v_heads, _) = forward.tensors_of(call), call.v.shape
    scratch = call.k.new_empty((tokens // TILE + len(spans), v_heads, records.SIZE.value // 2))
    job_list = spans.new_empty((1 + 4 * len(spans) * v_heads, jobs.WIDTH.value))
    own = scratch, result, job_list, spans, spans.new_empty((len(spans), v_heads))
    addresses = [0 if x is None else x.data_ptr() for x in (*tensors, *own)]
    all_short = longest <= TILE * reach.SHORT.value
    beside = 0 if meanwhile is None else meanwhile.sequences * v_heads
    *earlier, composing = _plan(call.k.get_device(), len(spans), beside, *forward.describe(call, tensors))
    for launch in earlier[all_short:]:
        launch(addresses)
    if meanwhile is not None:
        forward.forward(meanwhile)
    composing(addresses)


def run_scan(maps: Tensor, chains: Tensor, states: Tensor, back: bool, starts: Tensor | None = None) -> None:
    """With `starts`, fp32 and a row for each chain, a chain's first row comes from there, unless it has -1 steps."""
    (_, v_heads, _, width), strides = states.shape, None if starts is None else starts.stride()
    launch = _plan_scan(states.get_device(), len(maps) * v_heads, len(chains), v_heads, width, back, strides)
    launch([x.data_ptr() for x in (maps, chains, states, starts) if x is not None])


@functools.lru_cache(256)
def _plan_scan(
    device: int, matrices: int, chains: int, v_heads: int, width: int, back: bool, strides: Any
) -> driver.Launch:
    values, columns = scan_arguments(matrices, chains, width, back, strides), width // scan.SPAN.value
    program = program_of(driver.Variant.of(scan.gated_delta_scan, values), device, scan.SHARED.value)
    at_once = min(chains, max(1, _processors(device) // (columns * v_heads)))
    return driver.Launch(program, [((columns, v_heads, at_once), values)])


def scan_arguments(matrices: int, chains: int, width: int, back: bool, strides: Any = None) -> tuple[Any, ...]:
    halves = driver.TensorMap(0, 4 * 128, (256, 128, matrices, 1, 1), (4 * 256, *[4 * 128 * 256] * 3))  # of M's floats
    tensors = Pointer(0, torch.float32), Pointer(1, torch.int32), Pointer(2, torch.float32)
    starts = strides and forward.as_pool(forward.Form(Pointer(3, torch.float32), (), strides))
    return halves, *tensors, starts, chains, width, Constant(back)


def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def program_of(variant: driver.Variant, device: int, shared: int) -> driver.Program:
    return driver.Program(variant, device, {1: shared})


@functools.lru_cache(256)
def _plan(device: int, count: int, beside: int, *description: Any) -> list[driver.Launch]:
    """A few streams `beside` the maps hold four SMs each. More take the whole GPU, and the maps come after."""
    processors = _processors(device)
    free = processors - 4 * beside if 8 * beside < processors else processors
    values = arguments(count, *description, free=free, follows=beside > 0)
    grids = count * values[0][1].v_heads, records.RESIDENT.value * processors, processors
    parts = zip(variants(*values), (reach.SHARED, records.SHARED, compose.SHARED), grids, values, strict=True)
    return [driver.Launch(program_of(x, device, shared.value), [((grid, 1, 1), own)]) for x, shared, grid, own in parts]


def variants(reaching: Any, solving: Any, composing: Any) -> tuple[driver.Variant, ...]:
    return (
        driver.Variant.of(reach.gated_delta_reach, reaching, resident=2),
        driver.Variant.of(records.gated_delta_records, solving, warps=4, resident=records.RESIDENT.value),
        driver.Variant.of(compose.gated_delta_compose, composing),
    )


def arguments(
    count: int, forms: tuple[Any, ...], *options: Any, free: int = 1, follows: bool = False
) -> tuple[Any, Any, Any]:
    """Those of the three kernels. The addresses are the forward's, and then those that `maps` adds."""
    base, dtypes = forward.arguments(forms, *options), (forms[0][0], torch.float32, *[torch.int32] * 3)
    scratch, result, job_list, *tables = (Pointer(len(forms) + i, x) for i, x in enumerate(dtypes))
    spans = reach.Spans._make((*tables, count, base.batch.bundles))
    bundle = max(n for n in range(1, 5) if base.group % n == 0)
    return (
        (base.gates, spans, Constant(False)),
        (base.k_map, scratch, job_list, base.gates, spans, base.group, bundle, free, base.NORMALIZE),
        (base.k_map, base.v_map, scratch, job_list, result, spans, base.group, free, int(follows)),
    )
