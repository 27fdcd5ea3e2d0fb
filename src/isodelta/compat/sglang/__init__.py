"""The functions of SGLang 1.0."""

from isodelta.compat.sglang.delta import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_sigmoid_gating_delta_rule_update,
)
from isodelta.compat.sglang.rows import causal_conv1d_fn, causal_conv1d_update, fused_ltx25_decoder_rope, l2norm_fwd

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_ltx25_decoder_rope",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
    "l2norm_fwd",
]
