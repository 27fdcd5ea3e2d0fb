"""Kernels for hybrid linear-attention models, with the same bits in any batch."""

from isodelta import reference
from isodelta._core.version import __version__, fingerprint
from isodelta._delta.api import Gates, gated_delta_rule, gated_delta_rule_path

__all__ = [
    "Gates",
    "__version__",
    "fingerprint",
    "gated_delta_rule",
    "gated_delta_rule_path",
    "reference",
]
