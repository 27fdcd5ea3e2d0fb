"""Repeating an eager call without its checks and its planning.

A model's layers make the same call over and over on other memory. When a `planned` function sees a call for the second
time, it runs under a recorder. If all it did was to look at shapes, take views, allocate and launch kernels, then later
calls with equal options and with tensors of equal type, dtype, device, shape, strides and alignment only allocate and
launch. Any other torch operation, such as a copy, a check of values or an operator with autograd, leaves that call
unplanned, and it keeps running as written.

So the function may depend only on its arguments, on grad mode and autocast, and on what it reads through `setting`.
"""

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.overrides import TorchFunctionMode

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

CAPACITY = 4096  # kinds of call
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_QUESTIONS = {
    *("__get__", "__len__", "dim", "element_size", "get_device", "is_contiguous", "is_floating_point", "numel"),
    *("size", "storage_offset", "stride", "_set_grad_enabled", "device"),
}
_VIEWS = {  # where they do not copy
    *("__get__", "__getitem__", "as_strided", "chunk", "contiguous", "expand", "flatten", "float", "movedim"),
    *("narrow", "permute", "reshape", "select", "split", "split_with_sizes", "squeeze", "to", "transpose", "unbind"),
    *("unflatten", "unsqueeze", "view", "view_as"),
}

_plans: dict[tuple[Any, ...], list["_Plan"]] = {}
_recorders: dict[int, "_Recorder"] = {}  # by thread
_address, _numel = Tensor.data_ptr, Tensor.numel


def planned(function: F) -> F:
    """Its arguments are tensors, plain values, and tuples, lists and dataclasses of these. It returns a tensor, None
    or a tuple of such.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_watched() or (_recorders and threading.get_ident() in _recorders):
            return function(*arguments, **keywords)
        autocast = torch._C._is_any_autocast_enabled() and torch.get_autocast_dtype("cuda")
        key: list[Any] = [function, torch.is_grad_enabled(), autocast, *keywords]
        tensors: list[Tensor] = []
        try:
            _split((*arguments, *keywords.values()), key, tensors)
            addresses = [*map(_address, tensors)]
        except (_Opaque, RuntimeError):  # a sparse tensor has no address
            pass
        else:
            lookup = (*key, *map(_numel, tensors), *[address & 15 for address in addresses])
            if (known := _plans.get(lookup)) is None:  # a call that never comes again is not worth recording
                if len(_plans) >= CAPACITY:
                    forget()
                _plans[lookup] = []
            else:
                for plan in known:
                    if plan.serves(tensors):
                        return plan.run(tensors, addresses) if plan.launches else function(*arguments, **keywords)
                if tensors and _on_gpu(tensors[0]):
                    with _Recorder(tensors) as recorder:
                        result = function(*arguments, **keywords)
                    known[:] = [recorder.plan(result), *known[:7]]
                    return result
        return function(*arguments, **keywords)

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # torch.compile counts recompiles by code object
    return cast(F, call)


def is_watched() -> bool:
    """Whether a compiler, a tracer or a dispatch mode must see every operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def forget() -> None:
    _plans.clear()


def note(launch: Callable[[list[Any]], None], arguments: Sequence[Any]) -> None:
    """Every launcher reports here: `launch(arguments)` would launch again, on the stream that is then current.

    Those arguments that came from `data_ptr()`, with or without an offset, will follow their tensors.
    """
    if _recorders and (recorder := _recorders.get(threading.get_ident())):
        recorder.launches.append((launch, list(arguments)))


def setting(read: Callable[[], T]) -> T:
    """`read()`. The plan will hold only while that gives the same."""
    value = read()
    if _recorders and (recorder := _recorders.get(threading.get_ident())):
        recorder.settings[read] = value
    return value


def refuse() -> None:
    """The call has an effect that the recorder cannot see."""
    if _recorders and (recorder := _recorders.get(threading.get_ident())):
        recorder.complete = False


def _on_gpu(x: Tensor) -> bool:
    return x.is_cuda


_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_allocate: Callable[..., Tensor] = guards._empty_strided_cuda  # half the time of `torch.empty`


# Taking arguments apart


class _Opaque(Exception):
    """An argument that is neither a tensor nor a value."""


@dataclasses.dataclass(eq=False, slots=True)
class _Layout:
    tensors: list[bool]
    plain: list[bool]
    nested: list[tuple[int, Callable[[Any], Sequence[Any]]]]


@functools.lru_cache(CAPACITY)
def _layout(*kinds: type) -> _Layout:
    layout = _Layout([kind in (Tensor, torch.nn.Parameter) for kind in kinds], [kind in _PLAIN for kind in kinds], [])
    for i, kind in enumerate(kinds):
        if issubclass(kind, (tuple, list)):
            layout.nested.append((i, tuple))
        elif dataclasses.is_dataclass(kind):  # with one name, the getter would give no tuple
            layout.nested.append((i, operator.attrgetter(*(x.name for x in dataclasses.fields(kind)), "__class__")))
        elif kind is type:
            layout.plain[i] = True
        elif not (layout.tensors[i] or layout.plain[i]):
            raise _Opaque
    return layout


def _split(values: Sequence[Any], key: list[Any], tensors: list[Tensor]) -> None:
    """The layout stands for the types, so True and 1 get different keys."""
    key.append(layout := _layout(*map(type, values)))
    key += compress(values, layout.plain)
    tensors += compress(values, layout.tensors)
    for i, parts in layout.nested:
        _split(parts(values[i]), key, tensors)


# Recording and replaying. A root is a tensor among the arguments or an allocation, and they are numbered in that order.


class _Address(int):
    """What `data_ptr()` gives while recording: it remembers where it came from."""

    root: int
    offset: int

    @staticmethod
    def of(value: int, root: int, offset: int) -> "_Address":
        address = _Address(value)
        address.root, address.offset = root, offset
        return address

    def __add__(self, more: int) -> "_Address":
        return _Address.of(int(self) + more, self.root, self.offset + more)

    def __sub__(self, less: int) -> "_Address":
        return self + -less

    __radd__ = __add__


class _View(NamedTuple):
    root: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


@dataclasses.dataclass(eq=False, slots=True)
class _Plan:
    """Without launches it stands for a call that must run as written."""

    matches: Callable[..., bool]
    twins: list[int] | None  # if a tensor is passed twice: for each, where it first appears
    settings: list[tuple[Callable[[], Any], Any]]
    allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    launches: list[tuple[Callable[[list[Any]], None], list[Any], list[tuple[int, int, int]]]]
    result: Any

    def serves(self, tensors: list[Tensor]) -> bool:
        if self.twins is not None:
            if not all(map(operator.is_, tensors, map(tensors.__getitem__, self.twins))):
                return False
            tensors = [tensors[i] for i in dict.fromkeys(self.twins)]
        for read, value in self.settings:
            if read() != value:
                return False
        return self.matches(*tensors)  # which also fails if two of them are one

    def run(self, roots: list[Tensor], addresses: list[int]) -> Any:
        for form in self.allocations:
            roots.append(fresh := _allocate(*form))
            addresses.append(_address(fresh))
        for launch, arguments, places in self.launches:
            arguments = arguments.copy()
            for place, root, offset in places:
                arguments[place] = addresses[root] + offset
            launch(arguments)
        return _build(self.result, roots)


def _build(result: Any, roots: list[Tensor]) -> Any:
    if type(result) is int:
        return roots[result]
    if type(result) is _View:
        root = roots[result.root]
        return root.as_strided(result.shape, result.strides, root.storage_offset() + result.offset)
    return result and type(result)([_build(part, roots) for part in result])


class _Recorder(TorchFunctionMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        self.arguments, self.roots = tensors, list(tensors)
        self.origins: dict[int, tuple[int, Tensor]] = {}  # by id; holding the tensor keeps that id its own
        for i, x in enumerate(tensors):
            self.origins.setdefault(id(x), (i, x))
        self.addressed: set[int] = set()
        self.launches: list[tuple[Callable[[list[Any]], None], list[Any]]] = []
        self.settings: dict[Callable[[], Any], Any] = {_current_device: _current_device()}
        self.complete = not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))

    def __enter__(self) -> "_Recorder":
        _recorders[threading.get_ident()] = self
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        del _recorders[threading.get_ident()]
        super().__exit__(*exception)

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        if not self.complete:
            return result
        name = getattr(function, "__name__", "")
        origin = self.origins.get(id(arguments[0])) if arguments else None
        made = [x for x in (result if type(result) in (tuple, list) else (result,)) if isinstance(x, Tensor)]
        if name == "data_ptr" and origin:
            self.addressed.add(root := origin[0])
            return _Address.of(result, root, result and result - _address(self.roots[root]))
        if name in _ALLOCATIONS and result.get_device() == self.settings[_current_device]:
            self.origins[id(result)] = len(self.roots), result
            self.roots.append(result)
        elif made and name in _VIEWS and origin and all(torch._C._is_alias_of(x, origin[1]) for x in made):
            for x in made:
                self.origins.setdefault(id(x), (origin[0], x))
        elif made or name not in _QUESTIONS:
            self.complete = False
        return result

    def plan(self, result: Any) -> _Plan:
        twins = [self.origins[id(x)][0] for x in self.arguments]
        distinct = [self.arguments[i] for i in dict.fromkeys(twins)]
        matches = guards.TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        plan = _Plan(matches, twins if len(distinct) < len(twins) else None, [*self.settings.items()], [], [], None)
        self.forms = [(tuple(x.shape), x.stride(), x.dtype) for x in self.roots]
        self.returned: set[int] = set()
        plan.result = self._describe(result)
        launches = [
            (launch, arguments, [(i, x.root, x.offset) for i, x in enumerate(arguments) if type(x) is _Address])
            for launch, arguments in self.launches
        ]
        # An address that reached no launch may have gone to a launcher that does not report.
        if self.complete and self.addressed == {root for *_, places in launches for _, root, _ in places}:
            plan.allocations, plan.launches = self.forms[len(twins) :], launches
        return plan

    def _describe(self, result: Any) -> Any:
        if type(result) in (tuple, list):
            return type(result)(map(self._describe, result))
        if result is None or id(result) not in self.origins:
            self.complete &= result is None
            return None
        number = self.origins[id(result)][0]
        root, alone = self.roots[number], number >= len(self.arguments) and number not in self.returned
        self.returned.add(number)
        form = tuple(result.shape), result.stride(), result.dtype
        if alone and result.nbytes == root.nbytes and 0 not in form[1]:  # allocate it in the shape that is returned
            self.forms[number] = form
            return number
        if result is root and form == self.forms[number]:
            return number
        self.complete &= result.dtype == self.forms[number][2]
        return _View(number, result.shape, result.stride(), result.storage_offset() - root.storage_offset())
