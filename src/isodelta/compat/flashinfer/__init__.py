"""The functions of FlashInfer 0.7."""

from isodelta.compat.flashinfer.decode import (
    gated_delta_rule_decode,
    gated_delta_rule_decode_pretranspose,
    gated_delta_rule_mtp,
)
from isodelta.compat.flashinfer.prefill import chunk_gated_delta_rule

__all__ = [
    "chunk_gated_delta_rule",
    "gated_delta_rule_decode",
    "gated_delta_rule_decode_pretranspose",
    "gated_delta_rule_mtp",
]
