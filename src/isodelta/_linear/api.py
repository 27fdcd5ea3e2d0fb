"""The public matrix product."""

import torch
from torch import Tensor

from isodelta._core import checks, library, plans
from isodelta._core.checks import FLOATS
from isodelta._linear import ops


@plans.planned
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x weight^T + bias, summed in fp32 and rounded once.

    A row of the result, and of x's gradient, has the same bits whatever other rows are in the call.

    Args:
        x: [..., K] in bf16, fp16 or fp32.
        weight: [N, K] in x's dtype. Autocast rounds both.
        bias: [N] in any of those dtypes.

    Returns:
        [..., N] in x's dtype.
    """
    if torch._C._is_any_autocast_enabled():
        x, weight = library.autocast(x), library.autocast(weight)
    checks.tensor("x", x, FLOATS)
    checks.tensor("weight", weight, (x.dtype,), x.device)
    if not x.ndim:
        raise ValueError("x has shape []; it must be [..., K]")
    checks.rank("weight", weight, "N, K")
    width = weight.shape[0]
    checks.shape("weight", weight, "N, K", (width, x.shape[-1]))
    if bias is not None:
        checks.tensor("bias", bias, FLOATS, x.device)
        checks.shape("bias", bias, "N", (width,))
    return ops.apply(x, weight, bias)
