"""The functions of FlashQLA 0.1."""

from torch import Tensor

from isodelta._core import checks
from isodelta._delta import api
from isodelta._delta.call import GateForm
from isodelta.compat import _options, _parallel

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
    checks.flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)
    tokens, options = (q, k, v, g, beta), (GateForm(), scale, use_qk_l2norm_in_kernel)
    states = (initial_state, output_final_state, state_v_first)
    if cp_context is not None:
        return _parallel.apply(cp_context, tokens, options, states)
    return api.apply(*tokens, *options, cu_seqlens, *states)
