"""The registered operators. A state that was not asked for has no rows."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from isodelta._conv import cpu
from isodelta._conv.call import Call
from isodelta._core import checks, library, rows


@functools.cache
def path(on_gpu: bool) -> ModuleType:
    if not on_gpu:
        return cpu
    from isodelta._conv import gpu  # needs Triton

    return gpu


def _new_state(x: Tensor, weight: Tensor, sequences: int) -> Tensor:
    return x.new_empty((sequences, weight.shape[0], weight.shape[1] - 1))


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    keep_state: bool,
) -> tuple[Tensor, Tensor | None]:
    if cu_seqlens is not None and checks.values_wanted(x):
        checks.offsets(cu_seqlens, x.shape[1])
    call = Call(x, weight, bias, silu, cu_seqlens)
    y, final = rows.fresh(x), _new_state(x, weight, call.sequences) if keep_state else None
    path(x.is_cuda).forward(call, initial, y, final)
    return y, final


def _forward(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    y, final = forward(x, weight, *rest)
    return y, _new_state(x, weight, 0) if final is None else final


def _fake_forward(x: Tensor, weight: Tensor, bias: Any, cu_seqlens: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    return rows.fresh(x), _new_state(x, weight, Call(x, weight, bias, False, cu_seqlens).sequences if rest[-1] else 0)


def _allocate_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    size = weight.numel() + (0 if bias is None else bias.numel())
    dfilter = weight.new_empty(
        size, dtype=weight.dtype if bias is None or bias.dtype == weight.dtype else torch.float32
    )
    return rows.fresh(x), _new_state(x, weight, 0) if initial is None else rows.fresh(initial), dfilter


def _backward(
    dy: Tensor,
    dfinal: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the initial state and the filter, which is the flattened weight and then any bias."""
    dx, dinitial, dfilter = _allocate_gradients(x, weight, bias, initial)
    call = Call(x, weight, bias, silu, cu_seqlens)
    path(x.is_cuda).backward(call, initial, dy, dfinal, dx, None if initial is None else dinitial, dfilter)
    return dx, dinitial, dfilter


def _fake_backward(dy: Tensor, dfinal: Any, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _allocate_gradients(x, weight, rest[0], rest[2])


backward_op = library.define_backward(
    "causal_conv1d_backward(Tensor dy, Tensor? dfinal, Tensor x, Tensor weight, Tensor? bias, Tensor? cu_seqlens,"
    " Tensor? initial, bool silu) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.silu, ctx.keep_state = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, bias, _, initial = saved = ctx.saved_tensors
    dy = torch.zeros_like(x) if dy is None else dy
    dx, dinitial, dfilter = backward_op(dy, dfinal if ctx.keep_state else None, *saved, ctx.silu)
    dweight = dfilter[: weight.numel()].view(weight.shape).to(weight.dtype)
    dbias = None if bias is None else dfilter[weight.numel() :].to(bias.dtype)
    return dx, dweight, dbias, None, None if initial is None else dinitial, None, None


forward_op = library.define_differentiable(
    "causal_conv1d(Tensor x, Tensor weight, Tensor? bias, Tensor? cu_seqlens, Tensor? initial, bool silu,"
    " bool keep_state) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    _save,
    _differentiate,
)
