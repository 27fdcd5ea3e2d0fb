"""The registered operators. `kind` says which norm is meant, and what `other` is:

    "l2", "rms"          nothing
    "add"                forward, the residual; backward, the gradient of the sum
    "silu", "sigmoid"    the gate
    "unit"               nothing; the backward of "l2", given its output in place of x

A row's scale is the factor that normalises it. An operator's result that does not apply has no elements.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from isodelta._core import library, plans, rows
from isodelta._norm import cpu, families

GATED = ("silu", "sigmoid")


@functools.cache
def path(on_gpu: bool) -> ModuleType:
    if not on_gpu:
        return cpu
    from isodelta._norm import gpu  # needs Triton

    return gpu


def _allocate(x: Tensor, kind: str, dtype: torch.dtype | None, keep_scales: bool) -> tuple[Any, Any, Any]:
    summed = rows.fresh(x) if kind == "add" else None
    return rows.fresh(x, dtype), summed, x.new_empty(x.shape[:-1], dtype=torch.float32) if keep_scales else None


def _present(x: Tensor, results: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if result is None else result for result in results)


def forward(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    kind: str,
    family: str | None,
    zero_centered: bool,
    eps: float,
    dtype: torch.dtype | None,
    keep_scales: bool = True,
) -> tuple[Any, Any, Any]:
    """y, the sum or None, and the scales or None."""
    family = family or families.undeclared(kind == "add")  # here, so that compiled graphs obey parity mode too
    y, summed, scales = results = _allocate(x, kind, dtype, keep_scales)
    if x.numel():
        path(x.is_cuda).forward(x, other, weight, y, summed, scales, kind, family, zero_centered, eps)
    elif keep_scales:
        scales.zero_()
    return results


def _allocate_gradients(
    x: Tensor, other: Any, weight: Any, kind: str, want_weight: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return rows.fresh(x), rows.fresh(other) if kind in GATED else None, rows.fresh(weight) if want_weight else None


@plans.planned
def backward(
    dy: Tensor,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    scales: Tensor,
    kind: str,
    zero_centered: bool,
    want_weight: bool,
) -> tuple[Tensor, ...]:
    """The gradients of x, the gate and the weight. For "add", x is the sum."""
    dx, dgate, dweight = results = _allocate_gradients(x, other, weight, kind, want_weight)
    if x.numel():
        path(x.is_cuda).backward(dy, x, other, weight, scales.contiguous(), dx, dgate, dweight, kind, zero_centered)
    elif dweight is not None:
        dweight.zero_()
    return _present(x, results)


backward_op = library.define_backward(
    "norm_backward(Tensor dy, Tensor x, Tensor? other, Tensor? weight, Tensor scales, str kind, bool zero_centered,"
    " bool want_weight) -> (Tensor, Tensor, Tensor)",
    backward,
    lambda dy, x, other, weight, scales, kind, *rest: _present(
        x, _allocate_gradients(x, other, weight, kind, rest[-1])
    ),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, other, weight, ctx.kind, _, ctx.zero_centered, *_ = inputs
    _, summed, scales = output
    ctx.save_for_backward(*((summed, None) if ctx.kind == "add" else (x, other)), weight, scales)
    ctx.mark_non_differentiable(scales)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, dsummed: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    x, gate, weight, scales = ctx.saved_tensors
    adds, want_weight = ctx.kind == "add", weight is not None and ctx.needs_input_grad[2]
    dy = torch.zeros_like(x) if dy is None else dy
    dx, dgate, dweight = backward_op(
        dy, x, dsummed if adds else gate, weight, scales, ctx.kind, ctx.zero_centered, want_weight
    )
    dother = dx if adds else None if gate is None else dgate
    return dx, dother, dweight if want_weight else None, None, None, None, None, None


forward_op = library.define_differentiable(
    "norm(Tensor x, Tensor? other, Tensor? weight, str kind, str? family, bool zero_centered, float eps,"
    " ScalarType? dtype) -> (Tensor, Tensor, Tensor)",
    lambda x, *rest: _present(x, forward(x, *rest)),
    lambda x, other, weight, kind, *rest: _present(x, _allocate(x, kind, rest[-1], True)),
    _save,
    _differentiate,
)
