"""The functions of FlashQLA 0.1."""

from torch import Tensor

from isodelta._core import checks
from isodelta._delta import api
from isodelta._delta.call import GateForm
from isodelta.compat import _options

__all__ = ["chunk_gated_delta_rule"]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    state_v_first: bool = False,
    auto_cp: bool = True,
    enable_fwd_cp_cache: bool = True,
    cp_context: object = None,
    force_intra_cp: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`isodelta.gated_delta_rule`, with normalisation off by default. No option makes it drop history."""
    _options.refuse(_options.NO_HEAD_FIRST, head_first=head_first)
    _options.refuse(_options.NO_CONTEXT_PARALLELISM, cp_context=cp_context)
    checks.flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)
    options = (use_qk_l2norm_in_kernel, cu_seqlens, initial_state, output_final_state, state_v_first)
    return api.apply(q, k, v, g, beta, GateForm(), scale, *options)
