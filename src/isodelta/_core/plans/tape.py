"""Repeating a small computation in PyTorch without its Python, its views and its allocations.

On a CPU those take longer than the arithmetic of a few chunks. A tape keeps the intermediate tensors of one run, and
the operations that wrote them. Each runs again on tensors of the same shapes and strides, so the bits are the same.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isodelta._core.plans.recorder import ALLOCATIONS, QUESTIONS

CAPACITY = 8  # kinds of call

_COPIES = {"clone", "contiguous", "double", "float", "to"}
_WITH_OUT = {name: getattr(torch, name) for name in ("add", "bmm", "cat", "clamp", "mul", "stack", "sub", "sum")}

_SEEN, _REFUSED = "seen", "refused"

_tapes: dict[Hashable, Callable[..., None] | str] = {}  # the latest last
_lock = threading.Lock()


def run(function: Callable[..., None], tensors: tuple[Tensor | None, ...], key: Hashable) -> None:
    """`function(*tensors)`, which writes its results into some of them. Beside their forms, all that it depends on
    must be in `key`. If it reads any value, it keeps running as written.
    """
    watched = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    if watched or not _lock.acquire(blocking=False):  # threads cannot share a tape's tensors, and need not wait
        function(*tensors)
        return
    try:
        key = key, *[x is None or (x.dtype, x.shape, x.stride()) for x in tensors]
        if (replay := _tapes.pop(key, None)) is _SEEN:
            with _Tape([None if x is None else x.detach() for x in tensors]) as tape:  # two that are one may part later
                function(*tape.given)
            replay = tape.finish()
        elif callable(replay):
            replay(*tensors)
        else:
            function(*tensors)
        _tapes[key] = replay or _SEEN  # a call that never comes again is not worth recording
        if len(_tapes) > CAPACITY:
            del _tapes[next(iter(_tapes))]
    finally:
        _lock.release()


class _Tape(TorchFunctionMode):
    """A tensor is a variable if each replay makes it anew, as it does the views of the arguments. Others are kept."""

    def __init__(self, given: list[Tensor | None]) -> None:
        self.given, self.complete = given, True
        self.variables = {id(x): (f"v{i}", x) for i, x in enumerate(given) if x is not None}
        self.lines = [f"def replay({', '.join(f'v{i}' for i in range(len(given)))}):"]
        self.scope: dict[str, Any] = {}

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        result = function(*arguments, **keywords)
        name, first = getattr(function, "__name__", ""), arguments[0] if arguments else None
        made = [x for x in (result if type(result) in (tuple, list) else (result,)) if isinstance(x, Tensor)]
        varies = id(first) in self.variables
        if "out" in keywords or name == "__setitem__" or (name.endswith("_") and result is first):
            self._call("", function, arguments, keywords)
        elif not made:
            self.complete &= name in QUESTIONS and not (varies and name == "storage_offset")
        elif result is first or name in ALLOCATIONS:
            pass
        elif isinstance(first, Tensor) and made[0].untyped_storage() is first.untyped_storage():
            if varies:
                self._assign(result, made, function, arguments, keywords)
        elif name in _COPIES:
            self._call("", Tensor.copy_, (result, first), {})
        elif name in _WITH_OUT:
            self._call("", _WITH_OUT[name], arguments, keywords | {"out": result})
        else:
            self._assign(result, made, function, arguments, keywords)
        return result

    def _assign(self, result: Any, made: list[Tensor], *call: Any) -> None:
        names = [f"v{len(self.lines)}_{i}" for i in range(len(made))]
        self._call(f"{names[0]} = " if isinstance(result, Tensor) else f"[{', '.join(names)}] = ", *call)
        self.variables |= {id(x): (name, x) for name, x in zip(names, made, strict=True)}

    def _call(self, target: str, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        texts = [*map(self._text, arguments), *(f"{name}={self._text(x)}" for name, x in keywords.items())]
        self.lines.append(f"{target}{self._text(function)}({', '.join(texts)})")

    def _text(self, value: Any) -> str:
        if id(value) in self.variables:
            return self.variables[id(value)][0]
        if type(value) in (tuple, list) and any(isinstance(x, Tensor) for x in value):
            return ("({},)" if type(value) is tuple else "[{}]").format(", ".join(map(self._text, value)))
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def finish(self) -> Callable[..., None] | str:
        if not self.complete:
            return _REFUSED
        exec(compile("\n    ".join([*self.lines, "return"]), "<isodelta tape>", "exec"), self.scope)
        return self.scope.pop("replay")
