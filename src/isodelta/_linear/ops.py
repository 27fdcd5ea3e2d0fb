"""The registered operator. Its gradients are the same product, of transposed views."""

import functools
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from isodelta._core import library, plans
from isodelta._linear import cpu


@functools.cache
def path(on_gpu: bool) -> ModuleType:
    if not on_gpu:
        return cpu
    from isodelta._linear import gpu  # needs Triton

    return gpu


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _allocate(x, weight, bias)
    if x.numel() and weight.numel():
        path(x.is_cuda).forward(_matrix(x), weight, bias, _matrix(y))
    else:
        y[...] = 0 if bias is None else bias
    return y


def _sum(dy: Tensor, dtype: torch.dtype) -> Tensor:
    if dy.storage_offset() or not dy.is_contiguous():  # torch's order of adding follows the layout
        dy = dy.clone(memory_format=torch.contiguous_format)
    return dy.sum(0, dtype=torch.float32).to(dtype)


# Inductor would add the rows in another order.
_sum_op = library.define(
    "linear_bias_backward(Tensor dy, ScalarType dtype) -> Tensor",
    _sum,
    lambda dy, dtype: dy.new_empty(dy.shape[1], dtype=dtype),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias = inputs
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)  # a frozen layer keeps no activations
    ctx.bias_dtype = None if bias is None else bias.dtype


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    want_x, want_weight, want_bias = ctx.needs_input_grad
    sum_rows = _sum_op if plans.is_watched() and not torch.is_grad_enabled() else _sum  # the operator has no gradient
    return (
        apply(dy, weight.T, None) if want_x else None,
        apply(_matrix(dy).T, _matrix(x).T, None) if want_weight else None,
        sum_rows(_matrix(dy), ctx.bias_dtype) if want_bias else None,
    )


forward_op = library.define_differentiable(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", forward, _allocate, _save, _differentiate
)
_planned_forward = plans.planned(forward)


def apply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (forward_op if library.needs_dispatch(x, weight, bias) else _planned_forward)(x, weight, bias)
