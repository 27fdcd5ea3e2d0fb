"""FLA's l2norm."""

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._norm import api, ops


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    return api.l2norm(x, eps, output_dtype=output_dtype)


def l2norm_fwd(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """y, and each row's factor in fp32."""
    y, rstd = api.l2norm_with_scales(x, eps, output_dtype, True)
    return y, rstd


def l2norm_bwd(y: Tensor, rstd: Tensor, dy: Tensor, eps: float = 1e-6) -> Tensor:
    """The gradient of x in y's dtype, from the results of `l2norm_fwd`. `rstd` already holds `eps`."""
    checks.tensor("y", y, checks.FLOATS)
    api.check_like("dy", dy, y, checks.FLOATS)
    checks.tensor("rstd", rstd, (torch.float32,), y.device)
    if not y.ndim or rstd.numel() * y.shape[-1] != y.numel():
        raise ValueError(
            f"rstd has shape {list(rstd.shape)}; it must have one value for each row of y, {list(y.shape)}"
        )
    return ops.backward_op(dy, y, None, None, rstd.reshape(y.shape[:-1]), "unit", False, False)[0]
