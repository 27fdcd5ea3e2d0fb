"""The operators as `torch.nn` modules, and whole layers."""

from isodelta.nn.delta import GatedDeltaNet, KimiDeltaAttention
from isodelta.nn.linear import Linear
from isodelta.nn.norms import GatedRMSNorm, L2Norm, RMSNorm

__all__ = ["GatedDeltaNet", "GatedRMSNorm", "KimiDeltaAttention", "L2Norm", "Linear", "RMSNorm"]
