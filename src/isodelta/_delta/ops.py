"""The registered operator, and the only choice of path."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from isodelta._core import checks, library
from isodelta._delta import validate
from isodelta._delta.call import Call, GateForm

Path = Literal["cpu", "portable", "hopper"]


@functools.cache
def choose_path(device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> Path:
    """Nothing else may take part in this choice: the paths' bits differ."""
    if device.type != "cuda":
        return "cpu"
    tuned = dtype != torch.float32 and key_dim == value_dim == 128
    if tuned and torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0):
        from isodelta._delta.hopper import releases

        if releases.supported():
            return "hopper"
    return "portable"


@functools.cache
def _forward_of(path: Path) -> Callable[[Call], None]:
    """Imported late, since the GPU paths need Triton."""
    module = {"cpu": "cpu", "portable": "portable.forward", "hopper": "hopper.forward"}[path]
    return importlib.import_module(f"isodelta._delta.{module}").forward


def run(call: Call) -> None:
    checking = checks.values_wanted(call.q)
    if checking:
        validate.values(call)
    _forward_of(choose_path(call.q.device, call.q.dtype, call.q.shape[3], call.v.shape[3]))(call)
    if checking:
        validate.divergence(call)


def _allocate(
    k: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool, keep_state: bool
) -> tuple[Tensor, Tensor]:
    batch, _, v_heads, value_dim = shape = v.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    sizes = (value_dim, k.shape[3]) if v_first else (k.shape[3], value_dim)
    return v.new_empty(shape), v.new_empty((sequences if keep_state else 0, v_heads, *sizes), dtype=torch.float32)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor | None,
    initial: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    beta_scale: float | None,
    scale: float,
    normalize: bool,
    v_first: bool,
    keep_state: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the final state, which has no rows unless `keep_state`."""
    out, state = _allocate(k, v, cu_seqlens, v_first, keep_state)
    final = (state.mT if v_first else state) if keep_state else None
    if v_first and initial is not None:
        initial = initial.mT
    gates = GateForm(A_log, dt_bias, lower_bound, beta_scale)
    run(Call(q, k, v, g, beta, out, scale, normalize, gates, cu_seqlens, initial, final))
    return out, state


def _fake(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    return _allocate(k, v, cu_seqlens, *rest[-2:])


forward_op = library.define(
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? cu_seqlens, Tensor? initial,"
    " Tensor? A_log, Tensor? dt_bias, float? lower_bound, float? beta_scale, float scale, bool normalize,"
    " bool v_first, bool keep_state) -> (Tensor, Tensor)",
    forward,
    _fake,
)


def _no_backward(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError("gated_delta_rule has no backward yet")


torch.library.register_autograd("isodelta::gated_delta_rule", _no_backward)
