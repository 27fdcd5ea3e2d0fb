"""Registration of `torch.ops.isodelta`, and the test for when an eager call may go round it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from isodelta._core import plans
from isodelta._core.checks import FLOATS

_LIBRARY = torch.library.Library("isodelta", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register an operator for the CPU and GPUs."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CPU")
    _LIBRARY.impl(name, run, "CUDA")
    torch.library.register_fake(f"isodelta::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.isodelta, name).default


def needs_dispatch(*tensors: Tensor | None, autograd: bool = True) -> bool:
    """Whether autograd, a tracer or a tensor subclass must see this call. The dispatcher costs several microseconds."""
    if plans.is_watched():
        return True
    grad = autograd and torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (type(x) not in (Tensor, torch.nn.Parameter) or (grad and x.requires_grad) or x.is_meta):
            return True
    return False


def autocast(x: Tensor) -> Tensor:
    """An operand of a matrix product, as autocast wants it. Anything invalid is left for the checks."""
    if isinstance(x, Tensor) and x.dtype in FLOATS and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("this call has no backward; train with isodelta.gated_delta_rule or its like")


def without_backward(out: Tensor, *inputs: Tensor | None) -> Tensor:
    """`out`, such that a backward through it raises and does not quietly lose the gradient."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _NoBackward.apply(out, *inputs)
    return out
