"""Operators that write their arguments, made safe under `torch.compile`.

Engines pass views of one large allocation. Torch loses such a view's offset in several ways, each without an error,
and the operator then writes another layer's memory. All that this takes of torch's internals is here, and none of it
runs in an eager call.
"""

import functools
import re
from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import auto_functionalize
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental import proxy_tensor

from isodelta._core import library
from isodelta._core.checks import FLOATS, INDICES

_WRITTEN = re.compile(r"Tensor\(\w!\)")
_DTYPES = (*FLOATS, *INDICES, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)  # all that an operator writes


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """As `library.define`. `fake` must not look at the arguments that the operator writes."""

    def traced(*inputs: Any) -> Any:
        for argument, x in zip(operator._schema.arguments, inputs, strict=True):
            if argument.is_write and x is not None:
                _pin_offsets(x)
        return fake(*inputs)

    operator = library.define(schema, run, traced)
    _write_through_bases(operator, schema, run, fake)
    return operator


def _pin_offsets(written: Tensor) -> None:
    """Torch merges a graph's inputs that interleave with a written one, and rebuilds them at the offsets that it first
    saw. Neither its guards nor its cache's key hold those, so every later layer would write the first one's memory.
    """
    from torch._C._dynamo.guards import compute_overlapping_tensors
    from torch._dynamo import guards, source, symbolic_convert

    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is None:
        return

    def pin(module: torch.fx.GraphModule) -> None:
        inputs = [x for x in translator.output.graphargs if x.is_tensor and _share_memory(x.fake_tensor, written)]
        offsets = []
        for i in sorted(compute_overlapping_tensors([x.example for x in inputs], symbolic=False)):
            if isinstance(offset := inputs[i].fake_tensor.storage_offset(), int):
                place = source.TensorPropertySource(inputs[i].source, source.TensorProperty.STORAGE_OFFSET)
                guards.install_guard(place.make_guard(guards.GuardBuilder.EQUALS_MATCH))
                offsets.append(offset)
        if offsets:
            with module.graph.inserting_before(module.graph.output_node()):
                module.graph.call_function(max, (0, *offsets))  # unused, but part of the key
            module.recompile()

    translator.output.add_graph_finalizer(pin)


def _write_through_bases(operator: Any, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """In a traced graph, give written views to a twin operator as their bases and their places in those.

    Torch would rebuild each view from its offset in the storage, and miss it whenever the base has an offset too.
    """
    written = [i for i, argument in enumerate(operator._schema.arguments) if argument.is_write]

    def run_in(bases: list[Tensor], *inputs: Any) -> Any:
        return run(*[_view(bases, *x) if i in written and x is not None else x for i, x in enumerate(inputs)])

    twin_schema = _WRITTEN.sub("SymInt[]", schema).replace("(", "_in_bases(Tensor(a!)[] bases, ", 1)
    twin = library.define(twin_schema, run_in, lambda bases, *inputs: fake(*inputs))

    def functionalize(mode: Any, _: Any, types: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        _mend_inductor()
        targets = {i: inputs[i] for i in written if inputs[i] is not None}
        bases = {id(_base(x)): _base(x) for x in targets.values()}
        if unsafe := {id(x): x for x in targets.values() if _needs_copy(_base(x), list(bases.values()))}:
            return through_copies(mode, inputs, list(unsafe.values()))
        if all(_base(x) is x for x in targets.values()):
            return mode.__torch_dispatch__(operator, types, inputs, keywords)
        places = {i: [list(bases).index(id(_base(x))), *_place(x)] for i, x in targets.items()}
        inputs = list(bases.values()), *[places.get(i, x) for i, x in enumerate(inputs)]
        return mode.__torch_dispatch__(twin, types, inputs, keywords)

    def through_copies(mode: Any, inputs: tuple[Any, ...], targets: list[Tensor]) -> Any:
        if len({id(_base(x)) for x in targets}) < len(targets):  # one copy might undo the other's writes
            raise NotImplementedError(
                "this call writes two views of a tensor that the compiled function has computed, written or viewed as "
                "another dtype; do that outside it"
            )
        with mode:
            copies = {id(x): x.clone(memory_format=torch.contiguous_format) for x in targets}
            result = operator(*[copies.get(id(x), x) for x in inputs])
            for x in targets:
                x.copy_(copies[id(x)])
        return result

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, functionalize, lib=library.LIBRARY)


def _base(x: Tensor) -> Any:
    base = auto_functionalize.get_base(x)
    return x if base is None else base


def _share_memory(x: Tensor, y: Tensor) -> bool:
    return x.untyped_storage()._cdata == y.untyped_storage()._cdata


def _needs_copy(base: Any, bases: list[Any]) -> bool:
    """Views as another dtype count as bases, and each is written back whole, over what was written through another.

    And Inductor confuses the strides of a tensor that it computes, unless that is contiguous.
    """
    if any(x is not base and _share_memory(x.elem, base.elem) for x in bases):
        return True
    mode, value = proxy_tensor.get_proxy_mode(), base.from_functional()
    slot = None if mode is None else proxy_tensor.get_proxy_slot(value, mode.tracer, None)
    if slot is None or slot.proxy.node.op != "call_function" or slot.proxy.node.target is getitem:
        return False
    return not value.is_contiguous()


def _place(x: Any) -> list[int]:
    """The last arguments of `_view`."""
    x, base = x.from_functional(), _base(x).from_functional()  # an earlier write may have changed their layouts
    start = _start(x, base)
    if isinstance(start, torch.SymInt):  # as one node, since Inductor may yet move both tensors
        start = _traced_start(x, base)
    return [_DTYPES.index(x.dtype), start, *x.shape, *x.stride()]


def _view(bases: list[Tensor], index: int, kind: int, start: int, *layout: int) -> Tensor:
    """`start` counts bytes from the base's first element, and `layout` is the sizes and then the strides."""
    base, dtype, rank = bases[index], _DTYPES[kind], len(layout) // 2
    offset = (base.storage_offset() * base.itemsize + start) // dtype.itemsize
    base = base if base.dtype == dtype else base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
    return base.as_strided(layout[:rank], layout[rank:], offset)


def _start(x: Tensor, base: Tensor) -> Any:
    return x.storage_offset() * x.itemsize - base.storage_offset() * base.itemsize


def _room(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride())


_traced_start = library.define("view_start(Tensor x, Tensor base) -> SymInt", _start, _start)
_copy = library.define(
    "strided_copy(Tensor x) -> Tensor", lambda x: _room(x).copy_(x), _room
)  # Inductor drops plain ones


@functools.cache
def _mend_inductor() -> None:
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def start(*_: Any) -> Any:
        value = V.graph.current_node.meta["val"]
        return value.node.expr if isinstance(value, torch.SymInt) else value

    def expand(op: Any, _only_clone_these_bases: tuple[int, ...] | None = None, **inputs: Any) -> Any:
        """A base that must not change is copied first. Torch's copy loses its offset, and is pools[0] for pools[1]."""
        if getattr(op, "namespace", None) != "isodelta" or not _only_clone_these_bases:
            return original(op, _only_clone_these_bases, **inputs)
        bases = [_copy(x) if i in _only_clone_these_bases else x for i, x in enumerate(inputs["_all_bases"])]
        return original(op, (), **inputs | {"_all_bases": bases})

    lowering.lowerings[_traced_start] = start
    original = auto_functionalize.auto_functionalized_v2_dense
    auto_functionalize.auto_functionalized_v2_dense = expand  # type: ignore[assignment]
