"""Kernels for hybrid linear-attention models, with the same bits in any batch."""

from isodelta import distributed, integrations, nn, reference
from isodelta._conv.api import causal_conv1d
from isodelta._core.version import __version__, fingerprint
from isodelta._delta.api import Gates, gated_delta_rule, gated_delta_rule_path, kimi_delta_attention
from isodelta._fused import rope_3d
from isodelta._linear.api import linear
from isodelta._norm.api import add_rms_norm, gated_rms_norm, l2norm, rms_norm
from isodelta._norm.families import UndeclaredFamilyWarning
from isodelta._norm.mode import parity_mode
from isodelta._rope.api import Rope3DTables, rope_3d_tables
from isodelta._warmup import warmup
from isodelta.cache import StateCache
from isodelta.integrations.norm_sites import audit_families, compare_families, declare_families
from isodelta.integrations.parity import parity

__all__ = [
    "Gates",
    "Rope3DTables",
    "StateCache",
    "UndeclaredFamilyWarning",
    "__version__",
    "add_rms_norm",
    "audit_families",
    "causal_conv1d",
    "compare_families",
    "declare_families",
    "distributed",
    "fingerprint",
    "gated_delta_rule",
    "gated_delta_rule_path",
    "gated_rms_norm",
    "integrations",
    "kimi_delta_attention",
    "l2norm",
    "linear",
    "nn",
    "parity",
    "parity_mode",
    "reference",
    "rms_norm",
    "rope_3d",
    "rope_3d_tables",
    "warmup",
]
