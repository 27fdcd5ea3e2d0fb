"""`warmup`: its checks, and the threads that compile."""

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn import Module

from isodelta._core import checks
from isodelta._warmup import examples, modules
from isodelta._warmup.examples import Example
from isodelta.cache import StateCache

_INDICES = torch.int32, torch.int64


def warmup(
    *targets: Module | StateCache | Example,
    training: bool = False,
    index_dtypes: Sequence[torch.dtype] = _INDICES,
    jobs: int | None = None,
) -> None:
    """Compile every kernel that the targets can reach, so that no length or batch size compiles later.

    Parameters, gradients, caches and random generators stay as they are. Call it under the autocast that will be used.

    Args:
        targets: any mix of these three.
            A module: all of isodelta's layers, linears and norms in it, and what `enable` has replaced.
            A `StateCache`: its bookkeeping, and the modules' layers on it.
            An example call, as a `functools.partial` of a rule, a row operator, `linear`, `cache.extend` or
            `cache.conv`: all calls with its options, dtypes and layout, of any size.
        training: the backward too.
        index_dtypes: those of the offsets, slots and counts that layers and caches will get.
        jobs: threads that compile at once. By default one for each core, up to eight.
    """
    checks.flag("training", training)
    if not (isinstance(index_dtypes, Sequence) and index_dtypes and set(index_dtypes) <= set(_INDICES)):
        raise ValueError(f"index_dtypes is {index_dtypes!r}; it must list torch.int32, torch.int64 or both")
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise ValueError(f"jobs is {jobs!r}; it must be a positive whole number")
    calls, caches, rows, layers = _sort(targets)

    with ThreadPoolExecutor(jobs or min(8, os.cpu_count() or 1)) as threads:

        def rehearse(found: Iterable[Example], training: bool) -> None:
            for _ in threads.map(functools.partial(_rehearse, training=training, casts=_autocasts()), found):
                pass

        rehearse([*calls, *rows], training)  # first, since finding a layer's examples calls its projections
        found = [x for layer in layers for x in modules.of_layer(layer, caches, index_dtypes)]
        rehearse([*found, *(x for cache in caches for x in modules.of_cache(cache, index_dtypes))], training)


def _sort(targets: Sequence[object]) -> tuple[list[Example], list[StateCache], list[Example], list[Module]]:
    """Example calls, caches, the examples of linears and norms, and layers."""
    if not targets:
        raise TypeError("warmup needs a module, a StateCache or an example call")
    calls, caches, rows = [], [], []
    layers: list[Module] = []
    for i, target in enumerate(targets):
        if isinstance(target, StateCache):
            caches.append(target)
        elif isinstance(target, Module):
            if not (found := modules.distinct(target)):
                raise ValueError(f"targets[{i}] is a {type(target).__name__} in which nothing runs on isodelta")
            layers += filter(modules.is_layer, found)
            rows += [x for module in found if not modules.is_layer(module) for x in modules.of_rows(module, target)]
        elif isinstance(target, functools.partial) and examples.function_of(target) in examples.FUNCTIONS:
            calls.append(target)
        else:
            names = ", ".join(function.__qualname__ for function in examples.FUNCTIONS)
            raise TypeError(
                f"targets[{i}] is a {type(target).__name__}; it must be a module, a StateCache, or a "
                f"functools.partial of one of {names}"
            )
    return calls, caches, rows, layers


def _autocasts() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


def _rehearse(example: Example, *, training: bool, casts: dict[str, torch.dtype]) -> None:
    """Autocast belongs to a thread. So does the backward here, or all would queue for autograd's one."""
    with contextlib.ExitStack() as modes, torch.autograd.set_multithreading_enabled(False):
        for kind, dtype in casts.items():
            modes.enter_context(torch.autocast(kind, dtype))
        examples.rehearse(example, training)
