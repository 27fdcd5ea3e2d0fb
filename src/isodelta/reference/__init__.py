"""Float64 oracles: slow, plain and differentiable. They import only torch."""

from isodelta.reference.delta import gated_delta_rule

__all__ = ["gated_delta_rule"]
