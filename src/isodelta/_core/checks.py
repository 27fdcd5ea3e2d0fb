"""Argument checks. Each message names the argument, what it got and what it needs."""

import functools
import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from isodelta._core import plans

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)


def tensor(name: str, x: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> None:
    """`x` is a dense tensor of one of `dtypes`, on `device` or, without that, on any device that has a path."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; it must be an ordinary strided one")
    if device is None:
        if not (x.is_cuda or x.is_cpu or x.is_meta):
            raise ValueError(f"{name} is on {x.device}; it must be on the CPU or a CUDA or ROCm GPU")
    elif x.device != device:
        raise ValueError(f"{name} is on {x.device}; it must be on {device}, like the other tensors")


def rank(name: str, x: Tensor, axes: str) -> None:
    """`x` has one axis for each name in `axes`, which reads like "B, T, H, K"."""
    if x.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{axes}]")


def shape(name: str, x: Tensor, axes: str, sizes: tuple[int, ...]) -> None:
    if x.shape != sizes:
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{axes}] = {list(sizes)}")


def writable(name: str, x: Tensor) -> None:
    """Refuses an expanded tensor, in which sequences or heads would overwrite each other."""
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)) and x.numel():
        raise ValueError(f"{name} has strides {list(x.stride())}; each of its elements must have memory of its own")


def kind(value: object) -> str:
    """Its type's name. NumPy's scalars are named much like Python's, so theirs says where it is from."""
    return "numpy." * (type(value).__module__ == "numpy") + type(value).__name__


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} is a {kind(value)}; it must be a number")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a {kind(value)}; it must be True or False")


def packing(cu_seqlens: Tensor | None, batch: int, device: torch.device) -> int:
    """Check the form of `cu_seqlens`, and return the number of sequences."""
    if cu_seqlens is None:
        return batch
    tensor("cu_seqlens", cu_seqlens, INDICES, device)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens has shape {list(cu_seqlens.shape)}; it must be [N + 1], for N sequences")
    if batch != 1:
        raise ValueError(f"the batch size is {batch}; with cu_seqlens it must be 1, the sequences lying end to end")
    return cu_seqlens.shape[0] - 1


# The checks below read tensors' values, which on a GPU costs a sync.


def values_wanted(x: Tensor) -> bool:
    """Always on the CPU. On a GPU under ISODELTA_CHECK=1, except while a graph is captured, which forbids a sync."""
    if not x.is_cuda:
        return True
    if plans.setting(_check_variable) not in ("1", b"1"):
        return False
    plans.refuse()
    return not torch.cuda.is_current_stream_capturing()


# Replays read it too, and `os.environ.get` raises and catches two exceptions for a name that is not set.
_check_variable = functools.partial(vars(os.environ)["_data"].get, os.environ.encodekey("ISODELTA_CHECK"))


def offsets(cu_seqlens: Tensor, tokens: int) -> None:
    previous = 0
    for i, offset in enumerate(cu_seqlens.tolist()):
        if not previous <= offset <= tokens:
            raise ValueError(
                f"cu_seqlens[{i}] is {offset}; offsets must not fall or pass the number of tokens, "
                f"so it must be from {previous} to {tokens}"
            )
        previous = offset


def slots(name: str, indices: Tensor, count: int, *, written: bool) -> None:
    """Negative indices are padding."""
    seen = set()
    for i, slot in enumerate(indices.flatten().tolist()):
        if slot >= count:
            raise ValueError(f"{name}[{i}] is {slot}; it must be below the number of slots, {count}")
        if written and slot >= 0 and slot in seen:
            raise ValueError(f"{name}[{i}] repeats slot {slot}; a call must write each slot at most once")
        seen.add(slot)
