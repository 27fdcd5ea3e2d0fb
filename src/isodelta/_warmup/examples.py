"""Making an example call again on scratch tensors, at the sizes that together reach all of its kernels."""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from isodelta._conv.api import causal_conv1d
from isodelta._delta.api import gated_delta_rule, kimi_delta_attention
from isodelta._fused import rope_3d
from isodelta._linear.api import linear
from isodelta._norm.api import add_rms_norm, gated_rms_norm, l2norm, rms_norm
from isodelta.cache import StateCache
from isodelta.nn.mixing import mix

Example = functools.partial[Any]

_OVER_TIME = (gated_delta_rule, kimi_delta_attention, causal_conv1d, StateCache.extend, StateCache.conv)
FUNCTIONS = (*_OVER_TIME, l2norm, rms_norm, add_rms_norm, gated_rms_norm, linear, rope_3d)

# Sequences and their length. A cache sends one of over 64 + `max_drafts` tokens to other kernels.
_SIZES = ((1, 1), (3, 1), (1, 3), (3, 5), (1, 200), (3, 200))
_PER_TOKEN = ("q", "k", "v", "g", "beta", "x", "out", "projections")


def function_of(example: Example) -> Any:
    return getattr(example.func, "__func__", example.func)


def rehearse(example: Example, training: bool) -> None:
    """Changes nothing of the example's: a cache is only given requests for no slot."""
    function = function_of(example)
    if function not in (*_OVER_TIME, mix):  # one call compiles for any size
        return _run(example, training and not isinstance(getattr(example.func, "__self__", None), StateCache))
    arguments = inspect.signature(example.func).bind(*example.args, **example.keywords).arguments
    arguments |= arguments.pop("options", {})
    training = training and "slots" not in arguments  # a cache has no backward
    for count, length in _sizes(arguments):
        _run(functools.partial(example.func, **_resized(arguments, count, length, training)), training)
    return None


def _sizes(arguments: dict[str, Any]) -> Iterator[tuple[int, int]]:
    yield from _SIZES
    if split_time := arguments.get("split_time"):  # the first sizes have checked it
        yield 1, max(2 * split_time, 2048 * min(max(arguments["v"].shape[2], 2), 16))


def _resized(arguments: dict[str, Any], count: int, length: int, training: bool) -> dict[str, Any]:
    packed = arguments.get("cu_seqlens") is not None
    batch, tokens = (1, count * length) if packed else (count, length)
    makers = dict.fromkeys(_PER_TOKEN, lambda x: _zeros_like(x, batch, tokens).requires_grad_(training)) | {
        "cu_seqlens": lambda x: torch.arange(count + 1, dtype=x.dtype, device=x.device) * length,
        "initial_state": lambda x: _zeros_like(x, count).requires_grad_(x.requires_grad),
        "slots": lambda x: x.new_full((count,), -1),
        "drafts": lambda x: x.new_zeros(count),
        "snapshot": lambda x: x.new_full((count,), -1),
    }
    resized = {name: tree_map_only(Tensor, makers[name], x) if name in makers else x for name, x in arguments.items()}
    if isinstance(resized.get("drafts"), int):
        resized["drafts"] = min(resized["drafts"], length)
    return resized


def _zeros_like(x: Tensor, *leading: int) -> Tensor:
    """With other leading sizes. A kernel is compiled for the inner strides, the alignment and whether there are gaps
    between rows, so those stay.
    """
    shape, inner = (*leading, *x.shape[len(leading) :]), x.stride()[len(leading) :]
    if len(shape) != x.ndim:  # left for the call's own checks
        return x.detach()
    row = 1 + sum((size - 1) * stride for size, stride in zip(shape[len(leading) :], inner, strict=True))
    step = x.stride(len(leading) - 1)
    if step < row:  # time is not the outer axis
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).zero_()
    gap = step - row and (step - row - 1) % 16 + 1
    step, offset = row + gap, x.data_ptr() % 16 // x.itemsize
    outer = [step * math.prod(leading[i + 1 :]) for i in range(len(leading))]
    memory = torch.zeros(offset + step * math.prod(leading), dtype=x.dtype, device=x.device)
    return memory.as_strided(shape, (*outer, *inner), offset)


def _run(call: Example, training: bool) -> None:
    with torch.no_grad():
        call()
    if not training:
        return
    bound = inspect.signature(call.func).bind(*call.args, **call.keywords)  # x or q first, however it was passed
    args, keywords = tree_map_only(Tensor, _leaf, (bound.args, bound.kwargs))
    first, *rest = (x for x in tree_leaves((args, keywords)) if isinstance(x, Tensor))
    inputs = [first.requires_grad_(), *(x for x in rest if x.requires_grad)]
    with torch.enable_grad():
        results = [x for x in tree_leaves(call.func(*args, **keywords)) if isinstance(x, Tensor) and x.requires_grad]
    for count in range(1, len(results) + 1):  # a result that the loss does not use has no gradient
        used = results[:count]
        torch.autograd.grad(used, inputs, [*map(torch.zeros_like, used)], retain_graph=True, allow_unused=True)


def _leaf(x: Tensor) -> Tensor:
    """Cut from the caller's graph and hooks, and from inference mode, as `detach` would not be."""
    alias = x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return alias.requires_grad_(x.requires_grad)
