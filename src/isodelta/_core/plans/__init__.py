"""Repeating an eager call without its checks and its planning.

A model's layers make the same call over and over on other memory. When a `planned` function sees a call for the second
time, it runs under a recorder. If all it did was to look at shapes, take views, allocate and launch kernels, then later
calls with equal options and with tensors of equal type, dtype, device, shape, strides and alignment only allocate and
launch. Any other torch operation, such as a copy, a check of values or an operator with autograd, leaves that call
unplanned, and it keeps running as written.

So the function may depend only on its arguments, on grad mode and autocast, and on what it reads through `setting`.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from isodelta._core.plans import replay
from isodelta._core.plans.recorder import Recorder
from isodelta._core.plans.replay import MISMATCH, Plan

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

CAPACITY = 4096  # kinds of call
RECENT = 6  # plans that are tried before any look-up, and plans that share a key


class _Link:
    """A plan, and the one that served the next call. Calls come in cycles, so that is the first to be tried."""

    __slots__ = ("next", "plan")

    def __init__(self, plan: Plan) -> None:
        self.plan, self.next = plan, self


class _History:
    """Of one function. Threads may race on it, which costs only a wrong guess."""

    __slots__ = ("last", "recent")

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.last = _Link(lambda *_: MISMATCH)
        self.recent: list[_Link] = []

    def add(self, link: _Link) -> None:
        self.last.next = link
        self.last = link
        if link not in self.recent:
            self.recent = [link, *self.recent][:RECENT]


_plans: dict[tuple[Any, ...], list[_Link]] = {}
_histories: list[_History] = []
_recorders: dict[int, Recorder] = {}  # by thread


def planned(function: F) -> F:
    """Its arguments are tensors, plain values, and tuples, lists and dataclasses of these. It returns a tensor, None
    or a tuple of such.
    """
    _histories.append(history := _History())

    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_watched() or (_recorders and threading.get_ident() in _recorders):
            return function(*arguments, **keywords)
        guess = history.last.next
        if (result := guess.plan(arguments, keywords)) is not MISMATCH:
            history.last = guess
            return result
        for link in history.recent:
            if link is not guess and (result := link.plan(arguments, keywords)) is not MISMATCH:
                history.add(link)
                return result
        return _look_up(function, history, arguments, keywords)

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # torch.compile counts recompiles by code object
    return cast(F, functools.wraps(function)(call))


def _look_up(
    function: Callable[..., Any], history: _History, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """The key only narrows the search. Each plan decides for itself whether it serves a call."""
    if arguments and isinstance(arguments[0], Tensor) and not _on_gpu(arguments[0]):  # spares the CPU the walk
        return function(*arguments, **keywords)
    leaves = replay.leaves((*arguments, *keywords.values()))
    tensors = [x for x in leaves or () if isinstance(x, Tensor)]
    if not (leaves and tensors and _on_gpu(tensors[0])):
        return function(*arguments, **keywords)
    key = function, *[(x.numel(), x.data_ptr() & 15) if isinstance(x, Tensor) else x for x in leaves]
    if (known := _plans.get(key)) is None:  # a call that never comes again is not worth recording
        if len(_plans) >= CAPACITY:
            forget()
        _plans[key] = []
        return function(*arguments, **keywords)
    for link in known:
        if (result := link.plan(arguments, keywords)) is not MISMATCH:
            break
    else:
        thread, recorder = threading.get_ident(), Recorder(tensors)
        writer = replay.Writer(recorder, arguments, keywords)
        _recorders[thread] = recorder
        try:
            with recorder:
                result = function(*arguments, **keywords)
        finally:
            del _recorders[thread]
        link = _Link(writer.finish(function, result))
        _plans[key] = [link, *known][:RECENT]
    history.add(link)
    return result


def _on_gpu(x: Tensor) -> bool:
    return x.is_cuda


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
    for history in _histories:
        history.clear()


def is_recording() -> bool:
    return bool(_recorders) and threading.get_ident() in _recorders


def note(launch: Callable[[list[Any]], None], arguments: Sequence[Any]) -> None:
    """Every launcher reports here: `launch(arguments)` would launch again, on the stream that is then current.

    Those arguments that came from `data_ptr()`, with or without an offset, will follow their tensors.
    """
    if _recorders and (recorder := _recorders.get(threading.get_ident())):
        recorder.launches.append((launch, list(arguments)))


def will_write(*tensors: Tensor | None) -> None:
    """Autograd cannot see a kernel's stores, and would use a tensor that it has saved as if it had not changed."""
    written = [x for x in tensors if x is not None]
    torch._C._increment_version(written)
    if _recorders and (recorder := _recorders.get(threading.get_ident())) and recorder.complete:
        recorder.written.update(recorder.origins[id(x)][0] for x in written if id(x) in recorder.origins)


def setting(read: Callable[[], T]) -> T:
    """`read()`. The plan will hold only while that gives the same."""
    value = read()
    if _recorders and (recorder := _recorders.get(threading.get_ident())):
        recorder.settings[read] = value
    return value


def hand_over(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, of tensors and plain values. A call with autograd is never replayed, but if it only
    checks its arguments and then returns this, its plan skips the checks.
    """
    if _recorders and (recorder := _recorders.get(threading.get_ident())) and recorder.differentiable:
        return recorder.hand_over(function, arguments)
    return function(*arguments)


def refuse() -> None:
    """The call has an effect that the recorder cannot see."""
    if _recorders and (recorder := _recorders.get(threading.get_ident())):
        recorder.complete = False
