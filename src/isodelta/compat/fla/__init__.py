"""The functions of flash-linear-attention 0.6."""

from isodelta.compat.fla.delta import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from isodelta.compat.fla.rows import l2norm, l2norm_bwd, l2norm_fwd

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "l2norm",
    "l2norm_bwd",
    "l2norm_fwd",
]
