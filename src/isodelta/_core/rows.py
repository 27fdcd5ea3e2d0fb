"""What the row operators share on the host: reading views in place, and CPU arithmetic that ignores position."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

PAIRWISE_CHUNK = 4096  # columns; on a GPU a wider row's sum is the chain of its chunks' pairwise sums
BLOCK = 2**19  # elements at most for each CPU thread, so that their fp32 temporaries stay in cache
VECTOR = 8  # elements in the widest load of a 16-bit type
MAP_STRIDE = 2**39  # 16-bit elements; a tensor map's strides must be less, even on an axis of one entry


def power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def locate(shape: torch.Size, *tensors: Tensor | None) -> tuple[int, int, list[Any]]:
    """Where the rows of tensors of one shape lie, as kernel arguments: `group`, `unit`, and each `tensor, step, gap`.

    Row i starts at element `unit * (i * step + i // group * gap)`. That covers slices of a fused projection; any other
    tensor is copied. A kernel is compiled for `unit`, which tells it how wide its loads may be, and not for strides.
    """
    width = shape[-1]
    unit = math.gcd(width, VECTOR)
    located: list[Any] = []
    for x in tensors:
        if x is not None and not x.is_contiguous():
            break
        located += (x, width // unit, 0)
    else:
        return 1, unit, located

    group = shape[-2] if len(shape) > 1 else 1
    views = [
        None if x is None else (x if x.stride(-1) == 1 else x.contiguous()).reshape(-1, group, width) for x in tensors
    ]
    strides = [(0, 0, 1) if x is None else x.stride() for x in views]
    unit = math.gcd(unit, *(stride for outer, step, _ in strides for stride in (outer, step)))
    located = []
    for x, (outer, step, _) in zip(views, strides, strict=True):
        located += (x, step // unit, (outer - group * step) // unit)
    return group, unit, located


def fresh(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised contiguous tensor of x's shape."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def fitting(size: int) -> int:
    """How many pieces of `size` elements make a block on the CPU. It is a power of two, and must affect no bit."""
    return power_of_two(BLOCK * torch.get_num_threads() // max(2 * size, 1))


def blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that cut a tensor into blocks of whole rows, in order."""
    steps = [fitting(math.prod(shape[axis + 1 :])) for axis in range(len(shape) - 1)]
    return itertools.product(
        *([slice(i, i + step) for i in range(0, n, step)] for n, step in zip(shape, steps, strict=False))
    )


def pairwise_sum(x: Tensor) -> Tensor:
    """[..., n] -> [..., 1], adding neighbours level by level. `torch.sum`'s order follows shape and threads."""
    while x.shape[-1] != 1:
        if x.shape[-1] % 2 or not x.shape[-1]:
            x = torch.nn.functional.pad(x, (0, 1))
        else:
            x = x[..., 0::2] + x[..., 1::2]
    return x


def inverse_root(x: Tensor, divisor: int, eps: float) -> Tensor:
    """1 / sqrt(sum(x^2) / divisor + eps), for a contiguous fp32 x."""
    return pairwise_sum(x * x).div_(divisor).add_(eps).sqrt_().reciprocal_()


def sigmoid(x: Tensor) -> Tensor:
    """`torch.sigmoid` rounds the elements that fill a vector register differently from those left over."""
    return (1 + x.neg().exp_()).reciprocal_()


_lock, _inside, _reduced = threading.Lock(), 0, None


@contextlib.contextmanager
def plain_fp32() -> Iterator[None]:
    """Autocast and `set_float32_matmul_precision` would each round the products' operands. Threads share the latter,
    so the last to leave restores it.
    """
    global _inside, _reduced
    with _lock:
        _inside += 1
        if (precision := torch._C._get_fp32_precision_getter("mkldnn", "matmul")) in ("bf16", "tf32"):
            _reduced = precision
            torch._C._set_fp32_precision_setter("mkldnn", "matmul", "ieee")
    try:
        with torch._C._DisableAutocast():
            yield
    finally:
        with _lock:
            _inside -= 1
            if _reduced and not _inside:
                torch._C._set_fp32_precision_setter("mkldnn", "matmul", _reduced)
                _reduced = None
