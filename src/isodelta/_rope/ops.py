"""The registered operator."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from isodelta._core import library, plans, rows
from isodelta._rope import cpu


@functools.cache
def path(on_gpu: bool) -> ModuleType:
    if not on_gpu:
        return cpu
    from isodelta._rope import gpu  # needs Triton

    return gpu


def rotate(
    q: Tensor,
    k: Tensor,
    tables: Sequence[Tensor],
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    q_scale: float | None,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """With weights it first normalises each head. `transposed` gives the gradient: it turns back, and scales last."""
    results = rows.fresh(q), rows.fresh(k)
    if q.numel():
        path(q.is_cuda).rotate(q, k, tables, q_weight, k_weight, *results, eps, q_scale, transposed)
    return results


rotate_op = library.define(
    "rope_3d(Tensor q, Tensor k, Tensor[] tables, float? q_scale, bool transposed) -> (Tensor, Tensor)",
    plans.planned(lambda q, k, tables, *rest: rotate(q, k, tables, None, None, 0.0, *rest)),
    lambda q, k, *rest: (rows.fresh(q), rows.fresh(k)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, tables, ctx.q_scale, ctx.transposed = inputs
    ctx.save_for_backward(*tables)


def _differentiate(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Any, ...]:
    dq, dk = rotate_op(dq, dk, ctx.saved_tensors, ctx.q_scale, not ctx.transposed)
    return dq, dk, [None] * 6, None, None


torch.library.register_autograd("isodelta::rope_3d", _differentiate, setup_context=_save)
