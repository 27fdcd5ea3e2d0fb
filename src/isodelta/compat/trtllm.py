"""The functions of TensorRT-LLM 1.3."""

from torch import Tensor

from isodelta._core import plans
from isodelta._core.checks import FLOATS
from isodelta._delta.call import GateForm
from isodelta.compat import _decode

__all__ = ["fused_sigmoid_gating_delta_rule_update"]


@plans.planned
def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """Decode on a pool of [slots, HV, V, K], in place. A negative index is padding, and gives zero rows."""
    _decode.check_softplus("softplus_beta", softplus_beta, "softplus_threshold", softplus_threshold)
    gates = GateForm(A_log, dt_bias, beta_scale=1.0)
    batch = _decode.gated(q, k, v, a, b, gates, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    pool, slots = _decode.source(batch, initial_state_source, initial_state_indices, written=True)
    output = batch.output("output", output, FLOATS)
    batch.recur(output, pool, pool, slots, slots)
    return output
