"""Turning a recording into a plan: a function without loops, which takes half the time of one that walks tables.

For `rms_norm(x, weight)` it reads like this. Every value is a name, so one compiled text serves all shapes.

    def plan(arguments, keywords):
        if len(arguments) != 2 or [*keywords] != c0: return MISMATCH
        [r0, r1] = arguments
        if not c1(r0, r1): return MISMATCH
        if (p0 := r0.data_ptr()) & 15 != c2: return MISMATCH
        if (p1 := r1.data_ptr()) & 15 != c3: return MISMATCH
        r2 = allocate(c4, c5, c6)
        p2 = r2.data_ptr()
        c7([c8, c9, p0, p1, p2, c10])
        return r2
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

from isodelta._core.plans.recorder import Address, Recorder

Plan = Callable[[tuple[Any, ...], dict[str, Any]], Any]
MISMATCH = object()  # a plan's answer to a call that it does not serve

_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device}
# In half the time of `torch.empty`.
allocate: Callable[..., Tensor] = guards._empty_strided_cuda  # type: ignore[attr-defined]


@functools.cache
def _fields(kind: Any) -> list[str] | None:
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None


def leaves(values: Iterable[Any]) -> list[Any] | None:
    """The tensors and plain values among them, or None if there is anything else."""
    found = []
    for value in values:
        kind: Any = type(value)
        if kind in _PLAIN or (kind in _TENSORS and torch._C._has_storage(value) and not value.is_nested):
            found.append(value)
            continue
        if fields := _fields(kind):
            value = [getattr(value, name) for name in fields]
        if not isinstance(value, (tuple, list)) or (inner := leaves(value)) is None:
            return None
        found += inner
    return found


@functools.lru_cache(1024)
def _compiled(text: str) -> Any:
    return compile(text, "<isodelta plan>", "exec")


class Writer:
    """Made before the call is recorded, since the function may change the objects that it is given."""

    def __init__(self, recorder: Recorder, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.recorder = recorder
        self.lines = ["def plan(arguments, keywords):"]
        self.scope: dict[str, Any] = {"MISMATCH": MISMATCH, "allocate": allocate}
        self.found: set[int] = set()  # roots that have their name
        self.returned: set[int] = set()
        self.refuse(f"len(arguments) != {len(arguments)} or [*keywords] != {self.name([*keywords])}")
        self.unpack("arguments", arguments)
        if keywords:
            self.unpack("keywords.values()", keywords.values())
        self.check_tensors()

    def finish(self, function: Callable[..., Any], result: Any) -> Plan:
        for read, value in self.recorder.settings.items():
            self.refuse(f"{self.name(read)}() != {self.name(value)}")
        self.forms = [(tuple(x.shape), x.stride(), x.dtype) for x in self.recorder.roots]
        returned = self.describe(result)  # before the allocations, whose forms it may change
        if self.recorder.saw_everything():
            self.allocate_and_launch()
        elif (last := self.recorder.last) and last[2] is result:
            names = (f"r{self.recorder.origins[id(x)][0]}" if isinstance(x, Tensor) else self.name(x) for x in last[1])
            returned = f"{self.name(last[0])}({', '.join(names)})"
        else:
            returned = f"{self.name(function)}(*arguments, **keywords)"
        exec(_compiled("\n    ".join([*self.lines, f"return {returned}"])), self.scope)
        return self.scope.pop("plan")

    def name(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def refuse(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return MISMATCH")

    def unpack(self, source: str, values: Iterable[Any]) -> None:
        """Check each value, but for the tensors' forms. The type counts too, since True == 1."""
        named = {f"a{len(self.lines)}_{i}": value for i, value in enumerate(values)}
        self.lines.append(f"[{', '.join(named)}] = {source}")
        for name, value in named.items():
            if isinstance(value, Tensor):
                root = self.recorder.origins[id(value)][0]
                if root in self.found:
                    self.refuse(f"{name} is not r{root}")
                else:
                    self.lines.append(f"r{root} = {name}")
                self.found.add(root)
            elif value is None or type(value) is bool:
                self.refuse(f"{name} is not {value}")
            elif type(value) in _PLAIN:
                same, kind = self.name(value), self.name(type(value))
                self.refuse(f"{name} is not {same} and (type({name}) is not {kind} or {name} != {same})")
            elif fields := _fields(value.__class__):
                self.refuse(f"type({name}) is not {self.name(type(value))}")
                self.unpack("".join(f"{name}.{x}, " for x in fields), [getattr(value, x) for x in fields])
            else:
                self.refuse(f"type({name}) is not {self.name(type(value))} or len({name}) != {self.name(len(value))}")
                self.unpack(name, value)

    def check_tensors(self) -> None:
        """Torch's guard compares all but addresses, and also fails if two of the tensors are one."""
        given = self.recorder.roots
        matches = guards.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self.refuse(f"not {self.name(matches)}({', '.join(f'r{i}' for i in range(len(given)))})")
        for i, x in enumerate(given):
            self.refuse(f"(p{i} := r{i}.data_ptr()) & 15 != {self.name(x.data_ptr() & 15)}")

    def describe(self, result: Any) -> str:
        recorder = self.recorder
        if type(result) in (tuple, list):
            return ("({})" if type(result) is tuple else "[{}]").format(
                "".join(f"{self.describe(x)}, " for x in result)
            )
        if id(result) not in recorder.origins:
            recorder.complete &= result is None
            return "None"
        i = recorder.origins[id(result)][0]
        root, form = recorder.roots[i], (tuple(result.shape), result.stride(), result.dtype)
        if i >= recorder.given and i not in self.returned and result.nbytes == root.nbytes and 0 not in form[1]:
            self.forms[i] = form  # allocate it as it is returned
        self.returned.add(i)
        if form == self.forms[i] and (result is root or i >= recorder.given):
            return f"r{i}"
        recorder.complete &= result.dtype == self.forms[i][2] == root.dtype
        offset = self.name(result.storage_offset() - root.storage_offset())
        return f"r{i}.as_strided({self.name(form[0])}, {self.name(form[1])}, r{i}.storage_offset() + {offset})"

    def allocate_and_launch(self) -> None:
        for i in range(self.recorder.given, len(self.forms)):
            self.lines += f"r{i} = allocate({', '.join(map(self.name, self.forms[i]))})", f"p{i} = r{i}.data_ptr()"
        if written := [f"r{i}" for i in sorted(self.recorder.written) if i < self.recorder.given]:
            self.lines.append(f"{self.name(torch._C._increment_version)}([{', '.join(written)}])")
        for launch, arguments in self.recorder.launches:
            self.lines.append(f"{self.name(launch)}([{', '.join(map(self._argument, arguments))}])")

    def _argument(self, value: Any) -> str:
        if type(value) is not Address:
            return self.name(value)
        return f"p{value.root} + {self.name(value.offset)}" if value.offset else f"p{value.root}"
