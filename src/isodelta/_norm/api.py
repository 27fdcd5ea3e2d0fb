"""The public norms. Each works on the last axis in fp32, and rounds its result once."""

import torch
from torch import Tensor

from isodelta._core import checks, library, plans
from isodelta._core.checks import FLOATS
from isodelta._norm import families, ops
from isodelta._norm.families import Family


@plans.planned
def l2norm(x: Tensor, eps: float = 1e-6, *, output_dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(sum(x^2) + eps), over the last axis, in `output_dtype` or else x's."""
    return l2norm_with_scales(x, eps, output_dtype, False)[0]


@plans.planned
def l2norm_with_scales(x: Tensor, eps: float, output_dtype: torch.dtype | None, wanted: bool) -> tuple[Tensor, ...]:
    """`l2norm`, and if `wanted` the fp32 factor of each row."""
    _check(x, None)
    check_output_dtype(output_dtype)
    return _apply(x, None, None, "l2", "pairwise", False, eps, output_dtype, wanted)[::2]


@plans.planned
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, family: Family | None = None, zero_centered: bool = False
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, over the last axis.

    Args:
        x: [..., D] in bf16, fp16 or fp32. The result has its shape and dtype.
        weight: [D] in any of those dtypes, or None for ones.
        family: the order of the sum, and so the last bit: "pairwise", "serving_no_residual" or
            "serving_residual_tree". None is "pairwise", undeclared.
        zero_centered: multiply by 1 + weight, formed in fp32.
    """
    _check(x, weight)
    _check_options(weight, family, zero_centered, False)
    return _apply(x, None, weight, "rms", family, zero_centered, eps)[0]


@plans.planned
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    family: Family | None = None,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, with the bits of those two steps, in one pass.

    `residual` has x's shape and dtype. The family "serving_no_residual" is refused.
    """
    _check(x, weight)
    check_like("residual", residual, x, (x.dtype,))
    _check_options(weight, family, zero_centered, True)
    return _apply(x, residual, weight, "add", family, zero_centered, eps)[:2]


@plans.planned
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight * activation(gate), over the last axis, with the pairwise family's sum.

    `gate` has x's shape, in any float dtype. `activation` is "silu" (also "swish") or "sigmoid".
    """
    _check(x, weight)
    check_like("gate", gate, x, FLOATS)
    return _apply(x, gate, weight, gate_kind(activation), "pairwise", False, eps)[0]


def _apply(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    kind: str,
    family: Family | None,
    zero_centered: bool,
    eps: float,
    dtype: torch.dtype | None = None,
    keep_scales: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    eps = check_eps(eps)
    if library.needs_dispatch(x, other, weight):
        return ops.forward_op(x, other, weight, kind, family, zero_centered, eps, dtype)
    return ops.forward(x, other, weight, kind, family, zero_centered, eps, dtype, keep_scales)


def _check(x: Tensor, weight: Tensor | None) -> None:
    checks.tensor("x", x, FLOATS)
    if not x.ndim:
        raise ValueError("x has shape []; it must be [..., D]")
    check_weight("weight", weight, x)


def check_weight(name: str, weight: Tensor | None, x: Tensor) -> None:
    if weight is not None:
        checks.tensor(name, weight, FLOATS, x.device)
        checks.shape(name, weight, "D", (x.shape[-1],))


def _check_options(weight: Tensor | None, family: Family | None, zero_centered: bool, residual: bool) -> None:
    families.check(family, residual)
    checks.flag("zero_centered", zero_centered)
    if zero_centered and weight is None:
        raise ValueError("weight is None; with zero_centered it must be a tensor")


def check_like(name: str, other: Tensor, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    checks.tensor(name, other, dtypes, x.device)
    checks.shape(name, other, "..., D", x.shape)


def check_eps(eps: float) -> float:
    if (eps := checks.number("eps", eps)) < 0:
        raise ValueError(f"eps is {eps}; it must be at least 0")
    return eps


def check_output_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"output_dtype is {dtype}; it must be None or {' or '.join(map(str, FLOATS))}")


def gate_kind(activation: str) -> str:
    if activation not in ("silu", "swish", "sigmoid"):
        raise ValueError(f"activation is {activation!r}; it must be 'silu', 'swish' or 'sigmoid'")
    return "sigmoid" if activation == "sigmoid" else "silu"
