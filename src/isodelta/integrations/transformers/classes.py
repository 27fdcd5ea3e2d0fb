"""Changing one module's `forward` by giving it a subclass of its own class.

A `forward` set on the instance would stay bound to it in `DataParallel`'s replicas, and hooks are skipped by wrappers
that call `forward` directly, as PEFT does. The subclass takes its base's names, by which transformers finds a model's
configuration, recorded outputs and checkpoint format.
"""

import functools
import inspect
from typing import Any

from torch.nn import Module


class Extended:
    """The base of every mixin."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[attr-defined, unused-ignore]


@functools.cache
def _subclass(mixin: Any, base: Any) -> type:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    if hasattr(mixin, "around"):  # callers read a model's signature to see which inputs it takes

        @functools.wraps(base.forward)
        def forward(self: Module, *arguments: Any, **keywords: Any) -> Any:
            return mixin.around(self, base.forward, *arguments, **keywords)

        names["forward"] = forward
    return type(base.__name__, (mixin, base), names)


def _blank(mixin: type, base: type) -> object:
    return object.__new__(_subclass(mixin, base))


def check(name: str, module: Module) -> None:
    kind = type(module)
    if isinstance(module, Extended) and not issubclass(kind.__bases__[0], Extended):
        raise ValueError(f"{name} has since become a {kind.__name__}; enable or disable a model before sharding it")
    own = vars(module).get(_slot(module))
    if own is not None and getattr(own, "__func__", None) is not kind.forward:
        raise ValueError(f"{name} has a forward of its own, from {inspect.getmodule(own)}; it must have its class's")


def extend(module: Any, mixin: type) -> None:
    _assign(module, _subclass(mixin, module.__class__))


def restore(module: Module) -> None:
    _assign(module, type(module).__bases__[1])


def _assign(module: Module, kind: Any) -> None:
    module.__class__ = kind
    if (slot := _slot(module)) in vars(module):
        vars(module)[slot] = kind.forward.__get__(module)


def _slot(module: Module) -> str:
    """Where an instance may hold its bound `forward`. accelerate moves it aside to attach its device hooks."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
