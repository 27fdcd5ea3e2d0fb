"""The cache's checks of forms, which come before every call."""

import torch
from torch import Tensor

from isodelta._conv.api import MAX_WIDTH, MIN_WIDTH
from isodelta._core import checks
from isodelta._delta import history
from isodelta._delta.validate import MAX_KEY_DIM, MAX_VALUE_DIM

MAX_DRAFTS = 32
MAX_BLOCK = 2**31 - 1  # bytes: the kernels' offsets within a key head's block have 32 bits


def count(name: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is a {checks.kind(value)}; it must be an int")
    if value < least or (most is not None and value > most):
        needed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value}; it must be {needed}")


def sizes(
    num_slots: int,
    heads: int,
    v_heads: int,
    key_dim: int,
    value_dim: int,
    dtype: torch.dtype,
    rule: str,
    layers: int,
    conv_width: int | None,
    max_drafts: int,
) -> None:
    count("num_slots", num_slots, 0)
    count("heads", heads, 1)
    count("v_heads", v_heads, 1)
    if v_heads % heads:
        raise ValueError(f"v_heads is {v_heads}; it must be a multiple of heads, {heads}")
    count("key_dim", key_dim, 1, MAX_KEY_DIM)
    count("value_dim", value_dim, 1, MAX_VALUE_DIM)
    if dtype not in checks.FLOATS:
        raise TypeError(f"dtype is {dtype!r}; it must be {' or '.join(map(str, checks.FLOATS))}")
    if rule not in ("gdn", "kda"):
        raise ValueError(f"rule is {rule!r}; it must be 'gdn' or 'kda'")
    count("layers", layers, 1)
    if conv_width is not None:
        count("conv_width", conv_width, MIN_WIDTH, MAX_WIDTH)
    count("max_drafts", max_drafts, 0, MAX_DRAFTS)


def device(name: torch.device | str | int) -> torch.device:
    """With its index."""
    if not isinstance(name, (torch.device, str, int)):
        raise TypeError(f"device is a {type(name).__name__}; it must be a torch.device or its name")
    if not isinstance(name, int) and str(name).partition(":")[0] not in ("cpu", "cuda", "meta"):
        raise ValueError(f"device is {name}; it must be the CPU or a CUDA or ROCm GPU")
    return torch.empty(0, device=name).device


def format(given: str, own: str) -> None:
    if not isinstance(given, str):
        raise TypeError(f"format is a {type(given).__name__}; it must be a cache's format, which is a string")
    if given != own:
        theirs = history.fields_of(given)
        differing = [name for name, value in history.fields_of(own).items() if theirs.get(name) != value]
        raise ValueError(
            f"format is {given!r}; it must be this cache's, {own!r}, and differs in"
            f" {', '.join(differing) or 'its form'}. Move histories between formats with state() and load()"
        )


def block(size: int, heads: int, v_heads: int) -> None:
    if size > MAX_BLOCK:
        raise ValueError(
            f"v_heads is {v_heads}, so each of {heads} key heads would take {size / 2**30:.1f} GiB of a slot; it must"
            " take less than 2. Repeat q and k, and raise heads"
        )


def storage(x: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    checks.tensor("storage", x, (torch.uint8,), device)
    checks.shape("storage", x, "layers, slots, H, bytes", shape)
    *outer, inner = x.stride()
    if inner != 1 or any(n % 16 for n in (*outer, x.storage_offset(), x.data_ptr())):
        raise ValueError(
            f"storage has strides {list(x.stride())} and starts {x.data_ptr() % 16} bytes past a multiple of 16; its"
            " last stride must be 1, and its address and other strides multiples of 16"
        )
    if _overlaps(x):
        raise ValueError(f"storage has strides {list(x.stride())}; they must keep its blocks from overlapping")


def out(x: Tensor, v: Tensor) -> None:
    checks.tensor("out", x, (v.dtype,), v.device)
    checks.shape("out", x, "B, T, HV, V", v.shape)
    checks.writable("out", x)


def _overlaps(x: Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < extent and x.numel():
            return True
        extent += stride * (size - 1)
    return False


def indices(name: str, x: Tensor, device: torch.device, sequences: int | None = None) -> int:
    checks.tensor(name, x, checks.INDICES, device)
    checks.rank(name, x, "N")
    if sequences is not None:
        checks.shape(name, x, "N", (sequences,))
    return x.shape[0]


def drafts(
    given: Tensor | int, most: int, sequences: int, x: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor | None, int]:
    """A count for each sequence, or else the one for all."""
    if isinstance(given, Tensor):
        indices("drafts", given, x.device, sequences)
        return given, 0
    count("drafts", given, 0)
    if given > most:
        raise ValueError(f"drafts is {given}; it must be at most the cache's max_drafts, {most}")
    if cu_seqlens is None and 0 < x.shape[1] < given:
        raise ValueError(f"drafts is {given}; it must be at most the number of tokens, {x.shape[1]}")
    return None, given


def snapshot(given: object, device: torch.device, sequences: int) -> tuple[Tensor | None, Tensor | None]:
    if given is None:
        return None, None
    if not isinstance(given, (tuple, list)) or len(given) != 2:
        raise TypeError(f"snapshot is a {type(given).__name__}; it must be a pair of tensors, (positions, targets)")
    positions, targets = given
    indices("snapshot's positions", positions, device, sequences)
    indices("snapshot's targets", targets, device, sequences)
    return positions, targets
