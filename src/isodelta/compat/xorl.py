"""xorl's RMSNorm functions: the two original families, and the one tree of its second version."""

from contextlib import AbstractContextManager
from typing import Literal

from torch import Tensor

from isodelta._norm import api, families, mode

RMSNormFamily = Literal["serving_no_residual", "serving_residual_tree"]
RMS_NORM_FAMILY_NO_RESIDUAL: RMSNormFamily = "serving_no_residual"
RMS_NORM_FAMILY_RESIDUAL_TREE: RMSNormFamily = "serving_residual_tree"
RMS_NORM_FAMILIES = (RMS_NORM_FAMILY_NO_RESIDUAL, RMS_NORM_FAMILY_RESIDUAL_TREE)


def bi_rms_norm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, *, family: RMSNormFamily, zero_centered: bool = False
) -> Tensor:
    _check(family)
    if zero_centered and family == RMS_NORM_FAMILY_RESIDUAL_TREE:
        raise ValueError(f"family is {family!r}; with zero_centered it must be {RMS_NORM_FAMILY_NO_RESIDUAL!r}")
    return api.rms_norm(input, weight, eps, family=family, zero_centered=zero_centered)


def bi_fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, family: RMSNormFamily
) -> tuple[Tensor, Tensor]:
    _check(family)
    return api.add_rms_norm(input, residual, weight, eps, family=family)


def rms_norm_v2(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, residual: Tensor | None = None, zero_centered: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return api.rms_norm(x, weight, eps, family="pairwise", zero_centered=zero_centered)
    return api.add_rms_norm(x, residual, weight, eps, family="pairwise", zero_centered=zero_centered)


def parity_mode() -> AbstractContextManager[None]:
    """`isodelta.parity_mode` as xorl's batch-invariant mode treats norms.

    `aten::rms_norm` runs "serving_no_residual", and XORL_RMSNORM_REQUIRE_FAMILY also makes an undeclared call raise.
    """
    return mode.watching(families.Watch(RMS_NORM_FAMILY_NO_RESIDUAL, (mode.VARIABLE, "XORL_RMSNORM_REQUIRE_FAMILY")))


def _check(family: object) -> None:
    if family not in RMS_NORM_FAMILIES:
        raise ValueError(f"family is {family!r}; it must be {' or '.join(map(repr, RMS_NORM_FAMILIES))}")
