"""The operators as `torch.nn` modules."""

from isodelta.nn.norms import GatedRMSNorm, L2Norm, RMSNorm

__all__ = ["GatedRMSNorm", "L2Norm", "RMSNorm"]
