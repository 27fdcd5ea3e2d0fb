"""Launching Triton kernels with little host work."""

import functools
import threading
from types import SimpleNamespace
from typing import Any

import torch
import triton  # before any part of it, or two threads' first imports can meet halfway
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from isodelta._core import cuda, keys, plans

_compiled: dict[tuple[Any, ...], Any] = {}
_AMD = torch.version.hip is not None  # there Triton also specialises on whether 32-bit offsets reach all of a storage
_turns: dict[object, threading.Lock] = {}


def turn_to_compile(variant: object) -> threading.Lock:
    """Threads that need one kernel take turns, so that all but the first find it compiled."""
    return _turns.setdefault(variant, threading.Lock())


class Launcher:
    """Calls a `triton.jit` kernel as `launcher(grid, *arguments, **options)`.

    Triton's own entry binds and hashes a call anew each time. This one keys the compiled kernel on just what Triton
    specialises on. Pass every parameter by position, the constexprs too; `options` are the compiler's, such as
    `num_warps`. The first argument is a tensor, and names the device. Multiplies and adds are never fused, since
    the compiler would choose where: write `tl.fma`.

    `reserve` adds that many bytes of shared memory, for `staging.reserved`. A kernel that needs over half of
    `claim` bytes takes them all, which keeps other kernels off its SM. Both must follow from the constexprs.

    List lengths and counts in the kernel's `do_not_specialize`, or 1 and multiples of 16 each compile again.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        parameters = getattr(kernel, "params", ())  # the interpreter has none
        self._constants = [p.num for p in parameters if p.is_constexpr]
        # An annotation such as `int` (32 bits) or `tl.int64` fixes a scalar's type, and may leave nothing to look at.
        self._variables = [
            (p.num, not p.do_not_specialize)
            for p in parameters
            if not (p.is_constexpr or p.annotation_type == "fp32" or (p.do_not_specialize and _is_integer(p)))
        ]

    def __call__(
        self, grid: tuple[int, int, int], *arguments: Any, reserve: int = 0, claim: int = 0, **options: Any
    ) -> None:
        if 0 in grid:
            return
        device = arguments[0].get_device()
        if device < 0:  # Triton's interpreter
            plans.refuse()
            self.kernel[grid](*arguments, enable_fp_fusion=False, **options)
            return
        key, values = [self, device, *options.items()], list(arguments)
        maps = []
        for i in self._constants:
            key.append(values[i])
        for i, specialized in self._variables:
            value = values[i]
            if value is None:
                key.append(None)
            elif type(value) is int:
                key.append((specialized and (value == 1, value % 16 == 0), -(2**31) <= value < 2**31))
            elif isinstance(value, Tensor):
                values[i] = address = value.data_ptr()
                key.append((value.dtype, address % 16 == 0, _AMD and value.untyped_storage().size() < 2**31))
            elif type(value) is TensorDescriptor:  # a plan follows its address, and must not keep its tensor
                values[i] = value.base.data_ptr()
                key.append((value.base.dtype, *value.block_shape))
                maps.append((i - len(values), vars(value) | {"base": None}))
            else:
                key.append(type(value))
        compiled: Any = _compiled.get(lookup := tuple(key))
        elsewhere = device != torch._C._cuda_getDevice()
        if launched := compiled is None or elsewhere:
            keys.settle(self.kernel)
            with torch.cuda.device(device), turn_to_compile(lookup):
                torch.cuda.set_device(device)  # a new thread has no context yet, and tensor maps need one
                if reserve or claim:
                    unloaded = self.kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **options)
                    _reserve(unloaded, reserve, claim)
                compiled = _compiled[lookup] = self.kernel[grid](*arguments, enable_fp_fusion=False, **options)
        if elsewhere or _AMD:
            plans.refuse()
        elif plans.is_recording() and not maps:
            plans.note(*cuda.repeater(compiled, device, grid, values))
        values[:0] = *grid, None, compiled.function, compiled.packed_metadata, None, None, None
        launch = functools.partial(_launch, compiled.run, device, maps)
        if maps:
            plans.note(launch, values)
        if not launched:
            launch(values)


def _reserve(compiled: Any, size: int, claim: int) -> None:
    """Add to a kernel's shared memory, once, before it is loaded."""
    if compiled.module is None:
        size += -(-compiled.metadata.shared // 128) * 128
        metadata = compiled.metadata = compiled.metadata._replace(shared=max(size, claim) if 2 * size > claim else size)
        compiled.packed_metadata = triton.compiler.make_backend(metadata.target).pack_metadata(metadata)


def _launch(run: Any, device: int, maps: list[tuple[int, dict[str, Any]]], values: list[Any]) -> None:
    if maps:  # encoding one needs a context, which a new thread lacks
        torch.cuda.set_device(device)
    for i, fields in maps:
        address, values[i] = values[i], object.__new__(TensorDescriptor)
        values[i].__dict__ = fields | {"base": SimpleNamespace(data_ptr=address.__index__)}
    values[3] = torch._C._cuda_getCurrentRawStream(device)
    run(*values)


def _is_integer(parameter: Any) -> bool:
    return parameter.annotation_type in ("i32", "i64")


@functools.cache
def from_hopper_on(device: torch.device) -> bool:
    """Such a GPU has programmatic dependent launch and the bulk copy engine."""
    return device.type == "cuda" and not _AMD and torch.cuda.get_device_capability(device) >= (9, 0)


def overlap(device: torch.device) -> dict[str, bool]:
    """The option that launches a kernel before the previous one has ended. See `tiles.follow`."""
    return {"launch_pdl": True} if from_hopper_on(device) else {}
