"""The host's side of the forward: describe a call's tensors to the kernel, and launch it."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isodelta._core.rows import MAP_STRIDE
from isodelta._delta.call import Call
from isodelta._delta.hopper import buffers, driver, releases, shapes
from isodelta._delta.hopper.copies import Gates, PerToken
from isodelta._delta.hopper.driver import Constant, Pointer, TensorMap
from isodelta._delta.hopper.kernel import Turn, gated_delta_forward
from isodelta._delta.hopper.schedule import Batch, Indices, Slots
from isodelta._delta.hopper.states import HANDOVER_FLOATS, RELAY_FLOATS, Pool, States


class Form(NamedTuple):
    """A tensor less its address."""

    pointer: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# The driver refuses an address below zero, and a map starts up to 128 tokens before its tensor: at this stride, 4 GiB.
_TOKEN_STRIDE = 2**24
_Arguments = collections.namedtuple("_Arguments", gated_delta_forward.arg_names[:-1])  # type: ignore[misc]


def forward(call: Call) -> None:
    tensors = tensors_of(call)
    plan = _plan(call.q.get_device(), call.largest_cluster, *describe(call, tensors))
    addresses = [0 if x is None else x.data_ptr() for x in tensors]
    if plan is None or any(address % 16 for address in addresses[: 4 + call.per_channel]):
        return _forward_otherwise(call)
    launch, scratch = plan
    handover = call.q.new_empty(scratch)
    return launch([*addresses, handover.data_ptr()])


def _forward_otherwise(call: Call) -> None:
    """The copy engine needs dense, aligned rows. Other tensors are copied, and so get the same bits."""
    if call.sequences == 0:
        call.out.zero_()
        return
    forward(copied := aligned(call))
    if copied.out is not call.out:
        call.out.copy_(copied.out)


def aligned(call: Call) -> Call:
    rows = {name: getattr(call, name) for name in ("k", "q", "v", "out", "g")[: 4 + call.per_channel]}
    unfit = {name: x for name, x in rows.items() if not _mappable(x.shape, x.stride()) or x.data_ptr() % 16}
    return dataclasses.replace(call, **{n: x.clone(memory_format=torch.contiguous_format) for n, x in unfit.items()})


def _mappable(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    batch, token, head, channel = strides
    near = token <= max(_TOKEN_STRIDE, shape[2] * shape[3])
    return near and channel == 1 and (batch | token | head) % 8 == 0 and max(strides) < MAP_STRIDE


def tensors_of(call: Call) -> tuple[Tensor | None, ...]:
    gates = call.g, call.beta, call.gates.A_log, call.gates.dt_bias
    states = call.initial, call.initial_slots, call.final, call.final_slots, call.checkpoints, call.checkpoint_rows
    return call.k, call.q, call.v, call.out, *gates, call.cu_seqlens, *states, call.spans


def forms_of(tensors: tuple[Tensor | None, ...]) -> tuple[Any, ...]:
    return tuple([None if x is None else (x.dtype, x.shape, x.stride()) for x in tensors])


def describe(call: Call, tensors: tuple[Tensor | None, ...]) -> tuple[Any, ...]:
    """All of a call but its addresses."""
    forms = forms_of(tensors)
    return forms, call.scale, call.normalize, call.gates.lower_bound, call.gates.beta_scale, call.gates.linear


@functools.cache
def program_of(variant: driver.Variant, device: int, kinds: tuple[int, ...]) -> driver.Program:
    return driver.Program(variant, device, {abs(blocks): buffers.total_size(blocks) for blocks in kinds})


@functools.lru_cache(256)
def _plan(device: int, largest: int | None, *description: Any) -> tuple[driver.Launch, int] | None:
    """The launch and its scratch in 16-bit elements, if the call can run as it is. A model's layers share one."""
    base = arguments(*description)
    if base.batch.sequences == 0 or not all(len(x[1]) < 4 or _mappable(*x[1:]) for x in description[0][:5]):
        return None
    return plan_for(base, device, largest)


def kinds_for(base: Any) -> tuple[int, ...]:
    """The shapes of cluster. A twin's checkpoint could overwrite a state that the other has yet to read."""
    if base.gates.channel_stride is not None:
        return (buffers.KDA.value,)
    twins = releases.has_twins() and base.states.checkpoints is None
    return tuple(blocks for blocks in shapes.PACE if blocks != 6 or twins)


def plan_for(base: Any, device: int, largest: int | None = None) -> tuple[driver.Launch, int]:
    program = program_of(driver.Variant.of(gated_delta_forward, base), device, kinds_for(base))
    batch, launches = base.batch, []
    sizes = batch.bundles, base.group, batch.tokens, batch.sequences
    clusters = {blocks: n for blocks, n in program.resident_clusters.items() if blocks <= (largest or blocks)}
    chosen = shapes.candidates(clusters, *sizes, batch.offsets is not None, batch.spans is not None)
    for i, shape in enumerate(chosen):
        bundled = batch._replace(bundles=batch.bundles // shape.team_size)
        grid = shape.blocks, shape.team_size, shape.teams
        launches.append((grid, base._replace(batch=bundled, turn=Turn(shape.low, shape.high, i))))
    floats = max((HANDOVER_FLOATS.value + RELAY_FLOATS.value * (x.blocks == 6)) * x.team_size * x.teams for x in chosen)
    return driver.Launch(program, launches), 2 * floats


def arguments(
    forms: tuple[Any, ...],
    scale: float,
    normalize: bool,
    lower_bound: float | None,
    beta_scale: float | None,
    linear: bool,
) -> Any:
    """For one shape that always runs, with teams of one."""
    named: list[Any] = [form and Form(Pointer(i, form[0]), *form[1:]) for i, form in enumerate(forms)]
    k, q, v, out, g, beta, a_log, dt_bias, offsets = named[:9]
    initial, initial_slots, final, final_slots, saved, saved_rows, parts = named[9:]
    (rows, tokens, v_heads, _), heads = v.shape, k.shape[2]
    sequences = rows if offsets is None else offsets.shape[0] - 1
    numbers = (None if x is None else float(x) for x in (lower_bound, beta_scale))
    channel_stride = None if len(g.shape) == 3 else dt_bias.strides[1] if dt_bias else 0
    gates = Gates._make(
        (
            as_per_token(g),
            as_per_token(beta),
            as_indices(a_log),
            as_indices(dt_bias),
            *numbers,
            Constant(linear),
            channel_stride,
        )
    )
    handover = Pointer(len(forms), torch.float32)
    # A tensor without tokens has no address, and its map needs one.
    maps = (tile_map(x if tokens else x._replace(pointer=handover)) for x in (k, q, v, out))
    slots = as_slots(initial_slots, initial), as_slots(final_slots, final)
    states = States(
        as_pool(initial),
        as_pool(final),
        as_pool(saved),
        as_slots(saved_rows, saved),
        None,
        handover,
        Constant(True),
    )
    batch = Batch(sequences, tokens, v_heads, as_indices(offsets), *slots, None, parts and Indices(parts.pointer, 1))
    rest = Turn(0.0, 1.0, 0), v_heads // heads, float(scale), Constant(normalize)
    return _Arguments._make((*maps, as_per_token(out), gates, batch, states, *rest))


def tile_map(x: Form, rows: int = 64) -> TensorMap:
    """Describe x [B, T, heads, 128] so that the copy engine itself cuts a tile at its sequence's end.

    Two overlapping axes both step by one token: one has 64 entries, and the other names the row after the tile's
    last. A tile of n rows starts at entry 64 - n, so the rest is out of bounds: zeros on a load, dropped on a store.
    Nothing before x is touched, provided that n is at least 1: a box that is wholly out of bounds faults if the
    map's own address, which lies before x, is not mapped.
    """
    batch, tokens, heads, _ = x.shape
    batch_stride, token_stride, head_stride, _ = (2 * stride for stride in x.strides)
    strides = (token_stride, token_stride, head_stride, batch_stride)
    return TensorMap(x.pointer.index, -rows * token_stride, (128, rows, tokens + 1, heads, batch), strides)


def as_per_token(x: Form) -> PerToken:
    return PerToken(x.pointer, *x.strides[:3])


def as_indices(x: Form | None) -> Indices | None:
    return None if x is None else Indices(x.pointer, x.strides[0])


def as_slots(x: Form | None, pool: Form | None) -> Slots | None:
    return None if x is None or pool is None else Slots(Indices(x.pointer, x.strides[0]), pool.shape[0])


def as_pool(x: Form | None) -> Pool | None:
    if x is None:
        return None
    slot, head, key, value = x.strides
    return Pool(x.pointer, slot, head, Constant(key), Constant(value))
