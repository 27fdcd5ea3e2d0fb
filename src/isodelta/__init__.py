"""Kernels for hybrid linear-attention models, with the same bits in any batch."""

from isodelta import nn, reference
from isodelta._conv.api import causal_conv1d
from isodelta._core.version import __version__, fingerprint
from isodelta._delta.api import Gates, gated_delta_rule, gated_delta_rule_path
from isodelta._fused import rope_3d
from isodelta._norm.api import add_rms_norm, gated_rms_norm, l2norm, rms_norm
from isodelta._rope.api import Rope3DTables, rope_3d_tables

__all__ = [
    "Gates",
    "Rope3DTables",
    "__version__",
    "add_rms_norm",
    "causal_conv1d",
    "fingerprint",
    "gated_delta_rule",
    "gated_delta_rule_path",
    "gated_rms_norm",
    "l2norm",
    "nn",
    "reference",
    "rms_norm",
    "rope_3d",
    "rope_3d_tables",
]
