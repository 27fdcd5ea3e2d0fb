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
        backends.register(theirs, backend=Backend, verifier=_verifier(theirs))(_lenient(ours))


def _verifier(function: Callable[..., Any]) -> Callable[..., tuple[bool, str | None]]:
    place = list(inspect.signature(function).parameters).index("cp_context")

    def verify(*arguments: Any, cp_context: object = None, **_: Any) -> tuple[bool, str | None]:
        if cp_context is None and (len(arguments) <= place or arguments[place] is None):
            return True, None
        return False, "FLA's cp_context describes FLA's own exchange of states"

    return verify


def _lenient(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """FLA ignores keywords that it does not know or use, and models count on that to pass it all of theirs."""
    known = inspect.signature(adapter).parameters.keys()

    def call(*arguments: Any, **keywords: Any) -> Any:
        return adapter(*arguments, **{name: value for name, value in keywords.items() if name in known})

    return call
