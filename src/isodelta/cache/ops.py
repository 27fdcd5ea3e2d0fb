"""The registered operators, and the choice of path. Each takes all layers' storage, so that torch sees it change."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from isodelta._conv.call import Call as ConvCall
from isodelta._core import checks, inplace, library, plans, rows
from isodelta._delta import history, validate
from isodelta._delta import ops as delta_ops
from isodelta._delta.call import Call, GateForm
from isodelta._delta.history import Extend, Geometry, Requests
from isodelta.cache import cpu, values


def format_on(
    device: torch.device,
    rule: str,
    dtype: torch.dtype,
    group: int,
    key_dim: int,
    value_dim: int,
    conv_width: int | None,
    max_drafts: int,
) -> str:
    path = delta_ops.choose_path(device, dtype, key_dim, value_dim)
    return history.format_of(path, rule, dtype, group, key_dim, value_dim, conv_width or 0, max_drafts)


@functools.cache
def geometry_of(format: str) -> Geometry:
    geometry = history.geometry_of(format)
    if geometry.path != "hopper":
        return geometry
    from isodelta._delta.hopper.step import layout

    notes = layout.NOTES if geometry.rule == "kda" else 0
    return history.geometry_of(format, layout.state_bytes(geometry.dtype) + notes)


@functools.cache
def _late(name: str) -> ModuleType:
    """The GPU paths need Triton."""
    return importlib.import_module(f"isodelta.{name}")


def _bookkeeper(geometry: Geometry) -> ModuleType:
    return cpu if geometry.path == "cpu" else _late("cache.gpu.moves")


def _historian(geometry: Geometry) -> ModuleType:
    return cpu if geometry.path == "cpu" else _late("cache.gpu.histories")


def _operator(schema: str, fake: Callable[..., Any] = lambda *_: None) -> Callable[[Any], Callable[..., Any]]:
    """Registers a function, and gives one that goes through the dispatcher only when it must. None has a gradient."""

    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        operator = (inplace if "!" in schema else library).define(f"cache_{run.__name__}{schema}", run, fake)

        def call(*arguments: Any) -> Any:
            with torch.no_grad():
                watched = library.needs_dispatch(*[x for x in arguments if isinstance(x, Tensor)])
                return (operator if watched else run)(*arguments)

        return call

    return register


_PLACE = "Tensor(a!) storage, str format, SymInt layer, Tensor slots"
_READ = _PLACE.replace("(a!)", "")
_REQUESTS = f"{_PLACE}, Tensor? each_drafts, SymInt drafts, Tensor? positions, Tensor? targets"


def _requests(
    storage: Tensor, format: str, layer: int, slots: Tensor, each: Tensor | None, drafts: int, *snapshot: Any
) -> Requests:
    return Requests(storage[layer], geometry_of(format), slots, drafts if each is None else each, *snapshot)


@_operator(
    f"({_REQUESTS}, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias,"
    " Tensor? cu_seqlens, float? lower_bound, float? beta_scale, float scale, bool normalize, Tensor(b!) out) -> ()"
)
def extend(*arguments: Any) -> None:
    requests = _requests(*arguments[:8])
    q, k, v, g, beta, A_log, dt_bias, cu_seqlens, lower_bound, beta_scale, scale, normalize, out = arguments[8:]
    tokens = (q, k, v, g, beta, out, scale, normalize, GateForm(A_log, dt_bias, lower_bound, beta_scale), cu_seqlens)
    call, path = Call(*tokens), requests.geometry.path
    if checking := checks.values_wanted(q):
        moves = values.admit(requests, q, cu_seqlens, normalize)
        validate.values(Call(*tokens, initial_slots=requests.slots))
    if path == "cpu":
        return cpu.extend(call, requests, moves)
    plans.will_write(out)
    _late("_delta.hopper.step.extend" if path == "hopper" else "cache.gpu.rerun").extend(Extend(call, requests))
    if checking:
        validate.divergence(Call(*tokens, initial_slots=requests.slots))


@_operator(
    f"({_REQUESTS}, Tensor x, Tensor weight, Tensor? bias, Tensor? cu_seqlens, bool silu) -> Tensor",
    lambda *arguments: rows.fresh(arguments[8]),
)
def conv(*arguments: Any) -> Tensor:
    requests, (x, weight, bias, cu_seqlens, silu) = _requests(*arguments[:8]), arguments[8:]
    call, y = ConvCall(x, weight, bias, silu, cu_seqlens), rows.fresh(x)
    if checks.values_wanted(x):
        moves = values.admit(requests, x, cu_seqlens, None)
    if requests.geometry.path == "cpu":
        cpu.conv(call, requests, moves, y)
    else:
        _late("cache.gpu.conv").conv(call, requests, y)
    return y


@_operator("(Tensor(a!) storage, str format, Tensor slots, Tensor counts, Tensor? positions, Tensor? targets) -> ()")
def commit(storage: Tensor, format: str, *arguments: Any) -> None:
    geometry = geometry_of(format)
    if checks.values_wanted(storage):
        values.commit(storage, geometry, *arguments)
    _bookkeeper(geometry).commit(storage, geometry, *arguments)


@_operator("(Tensor(a!) storage, str format, Tensor slots) -> ()")
def reset(storage: Tensor, format: str, slots: Tensor) -> None:
    if checks.values_wanted(storage):
        checks.slots("slots", slots, storage.shape[1], written=False)  # zeros agree with each other
    _bookkeeper(geometry_of(format)).reset(storage, slots)


@_operator("(Tensor(a!) storage, str format, Tensor source, Tensor target) -> ()")
def copy(storage: Tensor, format: str, source: Tensor, target: Tensor) -> None:
    if checks.values_wanted(storage):
        checks.slots("source", source.where(target >= 0, -1), storage.shape[1], written=False)
        checks.slots("target", target.where(source >= 0, -1), storage.shape[1], written=True)
    _bookkeeper(geometry_of(format)).copy(storage, source, target)


@_operator(f"({_PLACE}, Tensor state, Tensor? conv_state) -> ()")
def load(storage: Tensor, format: str, layer: int, slots: Tensor, state: Tensor, conv_state: Tensor | None) -> None:
    geometry = geometry_of(format)
    if checks.values_wanted(storage):
        checks.slots("slots", slots, storage.shape[1], written=True)
    _historian(geometry).load(storage[layer], geometry, slots, state, conv_state)


def _reader(name: str, conv: bool, form: Any) -> Callable[..., Tensor]:
    """`form(heads, geometry)` gives the result's dtype and its sizes for one slot."""

    def run(storage: Tensor, format: str, layer: int, slots: Tensor) -> list[Tensor]:
        geometry = geometry_of(format)
        if checks.values_wanted(storage):
            checks.slots("slots", slots, storage.shape[1], written=False)
            values.read_cursors(storage[layer], geometry, slots, conv)
        return [getattr(_historian(geometry), name)(storage[layer], geometry, slots)]

    def fake(storage: Tensor, format: str, layer: int, slots: Tensor) -> list[Tensor]:
        dtype, *sizes = form(storage.shape[2], geometry_of(format))
        return [storage.new_empty((slots.shape[0], *sizes), dtype=dtype)]

    run.__name__ = name
    # Inductor moves a call with a bare result down to its first use, and copies the storage if a write lies between.
    read = _operator(f"({_READ}) -> Tensor[]", fake)(run)
    return lambda *place: read(*place)[0]


state = _reader("state", False, lambda heads, x: (torch.float32, heads * x.group, x.key_dim, x.value_dim))
conv_state = _reader("conv_state", True, lambda heads, x: (x.dtype, heads * x.conv_channels, x.conv_width - 1))
lengths = _reader("lengths", False, lambda *_: (torch.int32,))
