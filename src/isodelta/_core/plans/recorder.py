"""Watching one call. A root is a tensor among the arguments or an allocation, and they are numbered in that order."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
QUESTIONS = {
    *("__get__", "__len__", "dim", "element_size", "get_device", "is_contiguous", "is_floating_point", "numel"),
    *("size", "storage_offset", "stride", "_set_grad_enabled", "device", "is_neg", "_is_zerotensor"),
}
_VIEWS = {  # where they do not copy
    *("__get__", "__getitem__", "as_strided", "chunk", "contiguous", "expand", "flatten", "float", "movedim"),
    *("narrow", "permute", "reshape", "select", "split", "split_with_sizes", "squeeze", "to", "transpose", "unbind"),
    *("unflatten", "unsqueeze", "view", "view_as"),
}

current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def _settings() -> list[Callable[[], Any]]:
    """What every call depends on."""
    always = [current_device, torch.is_grad_enabled, torch._C._is_any_autocast_enabled]
    return [*always, functools.partial(torch.get_autocast_dtype, "cuda")] if always[-1]() else always


class Address(int):
    """What `data_ptr()` gives while recording: it remembers where it came from."""

    root: int
    offset: int

    @staticmethod
    def of(value: int, root: int, offset: int) -> "Address":
        address = Address(value)
        address.root, address.offset = root, offset
        return address

    def __add__(self, more: int) -> "Address":
        return Address.of(int(self) + more, self.root, self.offset + more)

    def __sub__(self, less: int) -> "Address":
        return self + -less

    __radd__ = __add__


class Recorder(TorchFunctionMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        self.roots = list({id(x): x for x in tensors}.values())
        self.given = len(self.roots)
        self.origins = {id(x): (i, x) for i, x in enumerate(self.roots)}  # holding a tensor keeps its id its own
        self.addressed: set[int] = set()
        self.written: set[int] = set()
        self.launches: list[tuple[Callable[[list[Any]], None], list[Any]]] = []
        self.settings: dict[Callable[[], Any], Any] = {read: read() for read in _settings()}
        self.complete = True
        self.differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        self.last: tuple[Callable[..., Any], tuple[Any, ...], Any] | None = None  # see `hand_over`

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        self.last = None
        if not self.complete:
            return result
        name = getattr(function, "__name__", "")
        made = [x for x in (result if type(result) in (tuple, list) else (result,)) if isinstance(x, Tensor)]
        if not made and name in QUESTIONS:
            return result
        origin = self.origins.get(id(arguments[0])) if arguments else None
        if name == "data_ptr" and origin:
            self.addressed.add(root := origin[0])
            return Address.of(result, root, result and result - self.roots[root].data_ptr())
        if name in ALLOCATIONS and result.get_device() == self.settings[current_device]:
            self.origins[id(result)] = len(self.roots), result
            self.roots.append(result)
        elif (
            made and name in _VIEWS and origin and all(x.untyped_storage() is origin[1].untyped_storage() for x in made)
        ):
            for x in made:
                self.origins.setdefault(id(x), (origin[0], x))
        else:
            self.complete = False
        return result

    def hand_over(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        given = {id(x) for x in self.roots[: self.given]}
        checked_only = self.complete and not self.launches and len(self.roots) == self.given
        self.complete = False
        result = function(*arguments)
        if checked_only and all(id(x) in given for x in arguments if isinstance(x, Tensor)):
            self.last = function, arguments, result
        return result

    def saw_everything(self) -> bool:
        """An address that reached no launch may have gone to a launcher that does not report."""
        launched = {x.root for _, arguments in self.launches for x in arguments if type(x) is Address}
        return self.complete and not self.differentiable and bool(launched) and launched == self.addressed
