"""isodelta as a backend of flash-linear-attention, so that its own functions, layers and models run these kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_enabled = False


def enable() -> None:
    """From now on, in this process, FLA's `chunk_gated_delta_rule` and `chunk_kda` run on isodelta.

    That holds wherever they have been imported. Calls with a `cp_context` stay with FLA.
    """
    global _enabled
    _register()
    _enabled = True


def disable() -> None:
    """Undo `enable`."""
    global _enabled
    _enabled = False


@functools.cache
def _register() -> None:
    from fla import backends
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    from isodelta.compat import fla as adapters

    if backends._DISPATCH_DISABLED:
        raise RuntimeError("FLA_DISABLE_BACKEND_DISPATCH is 1; it must be unset for FLA to call a backend")

    class Backend(backends.BaseBackend):
        backend_type = "isodelta"
        priority = 1  # ahead of FlashQLA

        def is_enabled(self) -> bool:
            return _enabled

    for theirs, ours in ((chunk_gated_delta_rule, adapters.chunk_gated_delta_rule), (chunk_kda, adapters.chunk_kda)):
        adapted = _Adapted(ours)
        backends.register(theirs, backend=Backend, verifier=adapted.verify)(adapted)


class _Adapted:
    """An adapter, as lenient as FLA: it ignores keywords that it does not know or use, and models count on that."""

    def __init__(self, adapter: Callable[..., Any]) -> None:
        self.adapter, self.names = adapter, inspect.signature(adapter).parameters.keys()

    def _named(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        positional = dict(zip(self.names, arguments, strict=False))
        return dict(positional, **{name: value for name, value in keywords.items() if name in self.names})

    def verify(self, *arguments: Any, **keywords: Any) -> tuple[bool, str]:
        return self._named(arguments, keywords).get("cp_context") is None, "only FLA can use its cp_context"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        named = self._named(arguments, keywords)
        if not named.get("use_gate_in_kernel"):
            named |= {"A_log": None, "dt_bias": None}
        return self.adapter(**named)
