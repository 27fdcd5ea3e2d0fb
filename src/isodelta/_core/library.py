"""Registration of `torch.ops.isodelta`, and the test for when an eager call may go round it."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from isodelta._core import plans
from isodelta._core.checks import FLOATS

LIBRARY = torch.library.Library("isodelta", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an operator for the CPU and GPUs. One that writes its arguments takes `inplace.define`."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CPU")
    LIBRARY.impl(name, run, "CUDA")
    torch.library.register_fake(f"isodelta::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.isodelta, name).default


def define_backward(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register an operator that computes gradients. Differentiating it raises, where torch would only warn."""
    name = schema.partition("(")[0]

    def refuse(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(f"isodelta::{name} has no gradient: second derivatives are not supported")

    operator = define(schema, run, fake)
    torch.library.register_autograd(f"isodelta::{name}", refuse)

    def call(*inputs: Any) -> Any:
        return (operator if needs_dispatch(*_tensors(inputs)) else run)(*inputs)

    return call


def define_differentiable(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], save: Callable[..., Any], undo: Callable[..., Any]
) -> Callable[..., Any]:
    """Register an operator with its autograd. Plain eager calls go round the dispatcher, and take half the time."""
    name, run = schema.partition("(")[0], plans.planned(run)
    operator = define(schema, run, fake)
    torch.library.register_autograd(f"isodelta::{name}", undo, setup_context=save)

    def forward(ctx: Any, *inputs: Any) -> Any:
        save(ctx, inputs, results := run(*inputs))
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(undo)}
    eager: Any = type(name, (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        return (operator if needs_dispatch(*_tensors(inputs), autograd=False) else eager.apply)(*inputs)

    return call


def _tensors(inputs: tuple[Any, ...]) -> list[Tensor]:
    return [y for x in inputs for y in (x if type(x) is list else (x,)) if isinstance(y, Tensor)]


def needs_dispatch(*tensors: Tensor | None, autograd: bool = True) -> bool:
    """Whether autograd, a tracer or an unusual tensor needs the dispatcher, which costs several microseconds.

    Every call comes here, so this is also where a forward-mode derivative raises. Torch would take it as zero.
    """
    if not torch.compiler.is_compiling() and plans.setting(_dual_level) >= 0:
        _refuse_tangents(tensors)
    if plans.is_watched():
        return True
    grad = autograd and torch.is_grad_enabled()
    return any(x is not None and ((grad and x.requires_grad) or not is_plain(x)) for x in tensors)


def is_plain(x: Tensor) -> bool:
    """Whether x's memory holds its values. Autograd itself makes others: the gradient of `conj` is only marked as
    negated, that of `sgn` has no memory, and `is_grads_batched` hides an axis.
    """
    if type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta:
        return False
    return torch._C._has_storage(x) and not (x.is_neg() or x._is_zerotensor())


# Replays read it too, so it runs no Python.
_dual_level: Callable[[], Any] = functools.partial(vars(forward_ad).get, "_current_level", -1)


def _refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    plans.refuse()  # a plan cannot tell a tensor with a tangent from one without
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("an input has a tangent; isodelta has no forward-mode derivatives")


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
