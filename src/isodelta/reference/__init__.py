"""Float64 oracles: slow, plain and differentiable. They import only torch."""

from isodelta.reference.delta import gated_delta_rule, kimi_delta_attention
from isodelta.reference.rows import add_rms_norm, causal_conv1d, gated_rms_norm, l2norm, rms_norm, rope_3d

__all__ = [
    "add_rms_norm",
    "causal_conv1d",
    "gated_delta_rule",
    "gated_rms_norm",
    "kimi_delta_attention",
    "l2norm",
    "rms_norm",
    "rope_3d",
]
