"""The modules around the linear-attention layers whose bits depend on the batch, and which isodelta can replace."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from isodelta import nn
from isodelta._core import rows
from isodelta._norm.api import rms_norm
from isodelta.integrations.transformers.classes import Extended
from isodelta.nn import layouts


class Linear(Extended):
    forward = nn.Linear.forward


class Norm(Extended):
    def forward(self: Any, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.variance_epsilon, family="pairwise")


class ZeroCenteredNorm(Extended):
    def forward(self: Any, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, family="pairwise", zero_centered=True)


class Silu(Extended):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return torch.nn.functional.silu(x)
        wide = x.float()
        return (wide * rows.sigmoid(wide.clamp(min=-80))).to(x.dtype)  # below that the gradient would be 0 * inf


_BY_NAME = {
    **dict.fromkeys(("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm"), ZeroCenteredNorm),
    **dict.fromkeys(("OlmoHybridRMSNorm", "KimiLinearRMSNorm"), Norm),
    **dict.fromkeys(("SiLU", "SiLUActivation"), Silu),
}


def mixins(model: Module) -> dict[Module, type]:
    found: dict[Module, type] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or "base_layer" in module._modules:  # the latter is one of PEFT's
            layouts.check_plain(name, module)
            found[module] = Linear
        elif mixin := _BY_NAME.get(type(module).__name__):
            found[module] = mixin
    return found
