"""What depends on Triton's release.

The kernels spell out their copies, barriers and `wgmma`s in PTX, so they use little of Gluon that changes. But they
count on its compiler for some things that no interface promises: the order of a kernel's parameters, the order of a
layout's registers, and no block-wide barrier of its own. So they run only on releases where that has been checked.
"""

import functools
import warnings
from typing import Any

import triton

OLDEST, NEWEST = (3, 6), (3, 9)


def _release() -> tuple[int, ...]:
    return tuple(int(part) for part in triton.__version__.split(".")[:2])


def has_twins() -> bool:
    """Whether to use clusters of six. They are tuned for 3.6; under 3.9 their loop leaves the uniform registers."""
    return _release() == OLDEST


@functools.cache
def supported() -> bool:
    if OLDEST <= _release() <= NEWEST:
        return True
    warnings.warn(
        f"isodelta's Hopper kernels serve Triton {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and this is "
        f"{triton.__version__}; the slower portable kernels run instead",
        stacklevel=2,
    )
    return False


def source(function: Any, signature: dict[str, Any], constants: dict[tuple[int, ...], Any]) -> Any:
    from triton.experimental.gluon._runtime import GluonASTSource  # public only from 3.9 on

    return GluonASTSource(function, signature, constants)
