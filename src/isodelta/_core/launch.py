"""Launching Triton kernels with little host work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_compiled: dict[tuple[Any, ...], Any] = {}


class Launcher:
    """Calls a `triton.jit` kernel as `launcher(grid, *arguments, **options)`.

    Triton's own entry binds and hashes a call anew each time. This one keys the compiled kernel on just what Triton
    specialises on. Pass every parameter by position, the constexprs too; `options` are the compiler's, such as
    `num_warps`. The first argument is a tensor, and names the device. Multiplies and adds are never fused, since
    the compiler would choose where: write `tl.fma`.

    List lengths and counts in the kernel's `do_not_specialize`, or 1 and multiples of 16 each compile again.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._kinds = [_kind(parameter) for parameter in getattr(kernel, "params", ())]  # the interpreter has none

    def __call__(self, grid: tuple[int, int, int], *arguments: Any, **options: Any) -> None:
        if 0 in grid:
            return
        device = arguments[0].get_device()
        if device < 0:  # Triton's interpreter
            self.kernel[grid](*arguments, enable_fp_fusion=False, **options)
            return
        key, values = [self, device, *options.items()], []
        for kind, value in zip(self._kinds, arguments, strict=True):
            if isinstance(value, Tensor):
                dtype, value = value.dtype, value.data_ptr()
                key.append((dtype, kind(value)))
            else:
                key.append(kind(value))
            values.append(value)
        compiled = _compiled.get(lookup := tuple(key))
        if compiled is None or device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                _compiled[lookup] = self.kernel[grid](*arguments, enable_fp_fusion=False, **options)
            return
        stream = torch._C._cuda_getCurrentRawStream(device)
        compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *values)


def _kind(parameter: Any) -> Callable[[Any], Any]:
    if parameter.is_constexpr:
        return lambda value: value
    if parameter.do_not_specialize:
        return lambda value: -(2**31) <= value < 2**31 if type(value) is int else type(value)
    return lambda value: (value == 1, value % 16 == 0, -(2**31) <= value < 2**31) if type(value) is int else type(value)
