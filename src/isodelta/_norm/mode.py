"""Parity mode: every RMSNorm of the process goes through isodelta, and must say which family it means."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._norm import api, families
from isodelta._norm.families import Family

VARIABLE = "ISODELTA_REQUIRE_FAMILY"


def parity_mode(family: Family | None = None) -> contextlib.AbstractContextManager[None]:
    """Inside, `aten::rms_norm`, and so `torch.nn.RMSNorm`, runs `isodelta.rms_norm` with `family`.

    A call without a family, whether torch's or isodelta's, warns once, or raises under ISODELTA_REQUIRE_FAMILY=1. The
    mode holds for all threads, and may be nested. `torch.compile` does not recompile on entering or leaving it.
    """
    families.check(family, False)
    return watching(families.Watch(family, (VARIABLE,)))


@contextlib.contextmanager
def watching(watch: families.Watch) -> Iterator[None]:
    families.watches.append(watch)
    try:
        if len(families.watches) == 1:
            library = _routing.enter_context(torch.library._scoped_library("aten", "IMPL"))
            for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
                library.impl("rms_norm", _rms_norm, key)
        yield
    finally:
        families.watches.remove(watch)
        if not families.watches:
            _routing.close()


_routing = contextlib.ExitStack()


def _rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    shape, first = tuple(normalized_shape), x.ndim - len(normalized_shape)
    if not shape or x.shape[first:] != shape:
        raise ValueError(f"normalized_shape is {list(shape)}; it must be the last axes of the input's {list(x.shape)}")
    if weight is not None:
        checks.shape("weight", weight, "normalized_shape", shape)
        weight = weight.flatten()
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    rows = x.reshape(*x.shape[:first], math.prod(shape))
    return api.rms_norm(rows, weight, eps, family=families.watches[-1].family).view(x.shape)
