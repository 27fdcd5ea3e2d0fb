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


def _allocate_gradients(x: Tensor, weight: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    return rows.fresh(x), _new_state(x, weight, 0) if initial is None else rows.fresh(initial)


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
    """The gradients of x and the initial state, and [W + 1, D] in fp32 for the taps and the bias."""
    dx, dinitial = _allocate_gradients(x, weight, initial)
    call = Call(x, weight, bias, silu, cu_seqlens)
    return dx, dinitial, path(x.is_cuda).backward(call, initial, dy, dfinal, dx, None if initial is None else dinitial)


def _fake_backward(dy: Tensor, dfinal: Any, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    dfilter = x.new_empty((weight.shape[1] + 1, weight.shape[0]), dtype=torch.float32)
    return *_allocate_gradients(x, weight, rest[-2]), dfilter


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
    dweight = dfilter[:-1].T.to(weight.dtype, memory_format=torch.contiguous_format)
    dbias = None if bias is None else dfilter[-1].to(bias.dtype)
    return dx, dweight, dbias, None, None if initial is None else dinitial, None, None


forward_op = library.define_differentiable(
    "causal_conv1d(Tensor x, Tensor weight, Tensor? bias, Tensor? cu_seqlens, Tensor? initial, bool silu,"
    " bool keep_state) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    _save,
    _differentiate,
)
