"""The registered operators of the normalised rotation. The backward keeps only the inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isodelta._core import library, plans, rows
from isodelta._norm import ops as norm
from isodelta._rope import cpu
from isodelta._rope import ops as rope

_INPUTS = "Tensor q, Tensor k, Tensor[] tables, Tensor? q_weight, Tensor? k_weight, float eps, float? q_scale"

forward_op = library.define(
    f"normalized_rope_3d({_INPUTS}) -> (Tensor, Tensor)",
    plans.planned(lambda q, k, tables, a, b, eps, scale: rope.rotate(q, k, tables, a, b, eps, scale, False)),
    lambda q, k, *rest: (rows.fresh(q), rows.fresh(k)),
)


def _allocate(q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(q.new_empty(0) if x is None else rows.fresh(x) for x in (q, k, q_weight, k_weight))


@plans.planned
def _backward(
    dq: Tensor, dk: Tensor, q: Tensor, k: Tensor, tables: Sequence[Tensor], q_weight: Tensor | None,
    k_weight: Tensor | None, eps: float, q_scale: float | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of q, k and their weights, each in one pass or with the same bits in several."""
    fits = q.numel() and max(q.shape[1:5]) < 2**30  # the kernel adds positions in 32 bits
    if fits and q_weight is not None and k_weight is not None and rope.path(q.is_cuda) is not cpu:
        from isodelta._fused import gpu  # needs Triton

        dq, dq_weight = gpu.backward(dq, q, tables, q_weight, eps, q_scale)
        dk, dk_weight = gpu.backward(dk, k, tables, k_weight, eps, None)
    else:
        dq, dk = rope.rotate(dq, dk, tables, None, None, eps, q_scale, True)
        (dq, dq_weight), (dk, dk_weight) = _through_norm(dq, q, q_weight, eps), _through_norm(dk, k, k_weight, eps)
    return dq, dk, dq_weight, dk_weight


def _through_norm(dy: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    if weight is None:
        return dy, dy.new_empty(0)
    scales = norm.forward(x, None, weight, "rms", "pairwise", False, eps, None)[2]
    return norm.backward(dy, x, None, weight, scales, "rms", False, True)[::2]


_backward_op = library.define_backward(
    f"normalized_rope_3d_backward(Tensor dq, Tensor dk, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    lambda dq, dk, q, k, tables, q_weight, k_weight, *rest: _allocate(q, k, q_weight, k_weight),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, tables, q_weight, k_weight, *ctx.numbers = inputs
    ctx.save_for_backward(q, k, q_weight, k_weight, *tables)


def _differentiate(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Any, ...]:
    q, k, q_weight, k_weight, *tables = ctx.saved_tensors
    dq, dk, dq_weight, dk_weight = _backward_op(dq, dk, q, k, tables, q_weight, k_weight, *ctx.numbers)
    dweights = None if q_weight is None else dq_weight, None if k_weight is None else dk_weight
    return dq, dk, [None] * 6, *dweights, None, None


torch.library.register_autograd("isodelta::normalized_rope_3d", _differentiate, setup_context=_save)
