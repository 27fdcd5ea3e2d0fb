"""How a kernel finds a request's block and cursor, and on the host the arguments for that."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from isodelta._delta.history import Requests

WORDS = tl.constexpr(4096)  # of four bytes, which a program moves at a time
_INDICES = ("cu_seqlens", "slots", "each_drafts", "positions", "targets", "counts", "source", "target")


def jit(function: Any) -> Any:
    """`triton.jit`, such that neither a number typed in the signature nor where indices start compiles anything."""
    numbers = [name for name, kind in function.__annotations__.items() if kind in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=numbers, do_not_specialize_on_alignment=_INDICES)


def strided(x: Tensor | None) -> tuple[Tensor | None, int]:
    return x, 0 if x is None else x.stride(0)


def outer_strides(storage: Tensor) -> list[int]:
    """In units of 16 bytes, from which the compiler sees that each block is aligned."""
    return [stride // 16 for stride in storage.stride()[:-1]]


def arguments(requests: Requests) -> tuple[Any, ...]:
    storage, drafts = requests.storage, requests.drafts
    each, common = (drafts, 0) if isinstance(drafts, Tensor) else (None, drafts)
    indices = (requests.slots, each, requests.positions, requests.targets)
    return storage, *outer_strides(storage), *storage.shape[:2], common, *(x for i in indices for x in strided(i))


@triton.jit
def typed(at: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return at.to(tl.pointer_type(dtype))


@triton.jit
def entry(indices: tl.tensor | None, stride: tl.tensor, n: tl.tensor, wanted: tl.tensor, other: tl.tensor) -> tl.tensor:
    result = tl.where(wanted, other, other).to(tl.int64)
    if indices is not None:
        result = tl.where(wanted, tl.load(indices + n * stride, wanted).to(tl.int64), result)
    return result


@triton.jit
def load_cursor(block: tl.tensor, index: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    at = typed(block, tl.int32) + 4 * index
    return tl.load(at, wanted, 0), tl.load(at + 1, wanted, 0), tl.load(at + 2, wanted, 0), tl.load(at + 3, wanted, 0)


@triton.jit
def store_cursor(block: tl.tensor, index: tl.tensor, cursor: tl.tuple, wanted: tl.tensor) -> None:
    for field in tl.static_range(4):
        tl.store(typed(block, tl.int32) + 4 * index + field, cursor[field], wanted)


@triton.jit
def snapshot_cursor(position: tl.tensor, after: tl.tuple) -> tl.tuple:
    return position.to(tl.int32), position.to(tl.int32) * 0, position.to(tl.int32), after[3]


@triton.jit
def conv_shift(own: tl.tensor, head: tl.tensor, heads: tl.tensor, GEOMETRY: tl.constexpr) -> tl.tensor:
    """What takes a key head's own channels to their places among all of the convolution's."""
    K: tl.constexpr = GEOMETRY.key_dim
    for_v = 2 * K * (heads - 1) + head * (GEOMETRY.conv_channels - 2 * K)
    return tl.where(own < K, head * K, tl.where(own < 2 * K, (heads + head - 1) * K, for_v))


@triton.jit
def move_bytes(target: tl.tensor, source: tl.tensor | None, SIZE: tl.constexpr) -> None:
    """Without a source, zeros."""
    for first in range(0, SIZE // 4, WORDS):
        word = first + tl.arange(0, WORDS)
        if source is None:
            words = tl.zeros([WORDS], tl.int32)
        else:
            words = tl.load(typed(source, tl.int32) + word, word < SIZE // 4)
        tl.store(typed(target, tl.int32) + word, words, word < SIZE // 4)
