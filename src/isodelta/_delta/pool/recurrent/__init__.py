"""The recurrence itself, on plain states: decode and speculative verify for engines that keep their own pool."""

import functools
import importlib
from collections.abc import Callable

from isodelta._core import checks
from isodelta._delta import validate
from isodelta._delta.pool.recurrent import cpu
from isodelta._delta.pool.recurrent.steps import Steps, check_values

__all__ = ["Steps", "run"]


@functools.cache
def _gpu_forward() -> Callable[[Steps], None]:
    """Imported late, since it needs Triton."""
    return importlib.import_module("isodelta._delta.pool.recurrent.kernel").forward


def uses_kernel(steps: Steps) -> bool:
    return steps.q.is_cuda


def run(steps: Steps) -> None:
    checked = check_values(steps) if checks.values_wanted(steps.q) else None
    if uses_kernel(steps):
        _gpu_forward()(steps)
    elif checked is not None:  # as it always is on the CPU
        cpu.forward(checked)
    if checked is not None:
        validate.divergence(checked)
