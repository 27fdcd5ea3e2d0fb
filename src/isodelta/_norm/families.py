"""RMSNorm's families, and what happens to a call that declares none."""

import os
import warnings
from dataclasses import dataclass, field
from typing import Literal, get_args

from isodelta._core import plans

Family = Literal["pairwise", "serving_no_residual", "serving_residual_tree"]
FAMILIES: tuple[Family, ...] = get_args(Family)


class UndeclaredFamilyWarning(UserWarning):
    """In parity mode, an RMSNorm ran without a declared family."""


@dataclass(eq=False)
class Watch:
    """One entry into parity mode."""

    family: Family | None  # of `aten::rms_norm`
    variables: tuple[str, ...]  # of the environment; any of them turns the warning into an error
    warned: set[bool] = field(default_factory=set)


watches: list[Watch] = []  # for the whole process, since autograd recomputes checkpoints on threads of its own


def check(family: object, residual: bool) -> None:
    if family is not None and family not in FAMILIES:
        raise ValueError(f"family is {family!r}; it must be None or one of {', '.join(map(repr, FAMILIES))}")
    if residual and family == "serving_no_residual":
        raise ValueError(
            "family is 'serving_no_residual', but the call has a residual; it must be 'serving_residual_tree' or "
            "'pairwise'"
        )


def undeclared(residual: bool) -> Family:
    """The family of a call that names none. In parity mode, first complain."""
    if plans.setting(watches.__len__):
        plans.refuse()
        watch = watches[-1]
        problem = (
            f"an RMSNorm {'with' if residual else 'without'} a residual ran in parity mode with no declared family"
        )
        for variable in watch.variables:
            if os.environ.get(variable, "").lower() in ("1", "true", "yes", "on"):
                raise RuntimeError(f"{problem}, which {variable} forbids; pass family=, or call declare_families")
        if residual not in watch.warned:
            watch.warned.add(residual)
            warnings.warn(f"{problem}, and used 'pairwise'", UndeclaredFamilyWarning, stacklevel=4)
    return "pairwise"
