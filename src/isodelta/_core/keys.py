"""Giving a kernel the same key in Triton's disk cache in every process.

Triton hashes a function's constants with those of the callees that it has hashed before, and leaves out the others'.
So a key would depend on which kernel a process compiled first, and the next process might compile it again.
"""

import threading
from types import ModuleType
from typing import Any

from triton.runtime.jit import JITCallable

_lock = threading.Lock()
_settled: set[str] = set()


def settle(kernel: Any) -> None:
    """Hash the functions of its module in the order of their definitions, after those of all that it imports."""
    with _lock:
        _settle(kernel.__globals__)


def _settle(names: dict[str, Any]) -> None:
    module = names["__name__"]
    if module in _settled or not module.startswith("isodelta.") or "__path__" in names:  # a package only holds modules
        return
    _settled.add(module)
    functions = [x for x in names.values() if isinstance(x, JITCallable)]
    for x in [*names.values()]:
        if isinstance(x, (ModuleType, JITCallable)):
            _settle(vars(x) if isinstance(x, ModuleType) else x.__globals__)
    for function in functions:
        hash(function)
