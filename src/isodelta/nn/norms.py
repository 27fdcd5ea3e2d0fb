"""The norms as modules. Their one parameter is `weight`, as in the checkpoints of the models that use them."""

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._norm import api, families
from isodelta._norm.families import Family

Device = torch.device | str | int | None


class L2Norm(torch.nn.Module):
    """See `isodelta.l2norm`."""

    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        api.check_output_dtype(output_dtype)
        self.eps, self.output_dtype = api.check_eps(eps), output_dtype

    def forward(self, x: Tensor) -> Tensor:
        return api.l2norm(x, self.eps, output_dtype=self.output_dtype)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, output_dtype={self.output_dtype}"


class _Weighted(torch.nn.Module):
    def __init__(self, size: int, eps: float, zero_centered: bool, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        checks.flag("zero_centered", zero_centered)
        self.eps, self.zero_centered = api.check_eps(eps), zero_centered
        self.weight = torch.nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered else 1)


class RMSNorm(_Weighted):
    """See `isodelta.rms_norm`. Given a residual, it is `isodelta.add_rms_norm`, and returns the sum too.

    A family given to a call overrides the module's.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        family: Family | None = None,
        zero_centered: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, zero_centered, device, dtype)
        families.check(family, False)
        self.family = family

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, family: Family | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        family = self.family if family is None else family
        if residual is None:
            return api.rms_norm(x, self.weight, self.eps, family=family, zero_centered=self.zero_centered)
        return api.add_rms_norm(x, residual, self.weight, self.eps, family=family, zero_centered=self.zero_centered)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, family={self.family!r}, zero_centered={self.zero_centered}"


class GatedRMSNorm(_Weighted):
    """See `isodelta.gated_rms_norm`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        activation: str = "silu",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, False, device, dtype)
        self.activation = api.gate_kind(activation)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return api.gated_rms_norm(x, gate, self.weight, self.eps, activation=self.activation)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, activation={self.activation!r}"
