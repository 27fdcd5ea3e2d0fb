"""The rotation, with the norms that precede it."""

from torch import Tensor

from isodelta._core import checks, library, plans, rows
from isodelta._fused import ops
from isodelta._norm import api as norm
from isodelta._rope import api as rope
from isodelta._rope import ops as rope_ops


@plans.planned
def rope_3d(
    q: Tensor,
    k: Tensor,
    tables: rope.Rope3DTables,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    q_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn each pair of neighbouring channels (e, o) into (e cos - o sin, e sin + o cos).

    Each product and sum is rounded to fp32, as in eager PyTorch, and the result to q's dtype.

    Args:
        q, k: [B, frames, height, width, heads, D] in bf16, fp16 or fp32.
        tables: from `rope_3d_tables`.
        q_norm_weight, k_norm_weight: [D]. First apply `rms_norm(..., weight, eps, family="pairwise")` to that tensor.
        q_scale: then multiply q by it. Fused or not, these steps give the same bits.
    """
    rope.check(q, k, tables)
    eps = norm.check_eps(eps)
    q_scale = None if q_scale is None else checks.number("q_scale", q_scale)
    weights = (q_norm_weight, k_norm_weight)
    for name, weight in zip(("q_norm_weight", "k_norm_weight"), weights, strict=True):
        norm.check_weight(name, weight, q)
    if q.shape[5] > rows.PAIRWISE_CHUNK:  # only the norm's own kernels take wide rows
        q, k = _normalize(q, q_norm_weight, eps), _normalize(k, k_norm_weight, eps)
        weights = (None, None)
    if not library.needs_dispatch(q, k, *tables, *weights):
        return rope_ops.rotate(q, k, tables, *weights, eps, q_scale, False)
    if weights[0] is None and weights[1] is None:
        return rope_ops.rotate_op(q, k, list(tables), q_scale, False)
    return ops.forward_op(q, k, list(tables), *weights, eps, q_scale)


def _normalize(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else norm.rms_norm(x, weight, eps, family="pairwise")
