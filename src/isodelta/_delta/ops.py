"""The registered operator, which serves both rules, and the only choice of path."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from isodelta._core import checks, library, plans
from isodelta._delta import split, validate
from isodelta._delta.call import Call, GateForm
from isodelta._delta.grads import Grads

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
def forward_of(path: Path) -> Callable[[Call], None]:
    """Imported late, since the GPU paths need Triton."""
    module = {"cpu": "cpu", "portable": "portable.forward", "hopper": "hopper.forward"}[path]
    return importlib.import_module(f"isodelta._delta.{module}").forward


def routines_of(call: Call) -> split.Routines:
    return _routines(path_of(call), call.per_channel, call.q.dtype)


@functools.cache
def _routines(path: Path, per_channel: bool, dtype: torch.dtype) -> split.Routines:
    gradients = importlib.import_module(f"isodelta._delta.{'cpu_backward' if path == 'cpu' else 'portable.backward'}")
    routines = split.Routines(forward_of(path), gradients.backward, gradients.rewind)
    if path == "hopper":
        from isodelta._delta.hopper.backward import host as tuned
        from isodelta._delta.hopper.kda import backward as kda
        from isodelta._delta.hopper.maps import host, rewind

        if per_channel:
            routines = routines._replace(backward=kda.backward, rewind=kda.rewind, scan=host.run_scan)
        else:
            routines = split.Routines(routines.forward, tuned.backward, rewind.rewind, host.maps, host.run_scan)
    if path != "cpu" and dtype == torch.float16:
        from isodelta._delta.portable import scaled

        return routines._replace(
            backward=functools.partial(scaled.backward, inner=routines.backward, lacks_beta=path == "hopper"),
            rewind=functools.partial(scaled.rewind, inner=routines.rewind),
        )
    return routines


def path_of(call: Call) -> Path:
    return choose_path(call.q.device, call.q.dtype, call.q.shape[3], call.v.shape[3])


def run(call: Call, segment: int = 0) -> tuple[Tensor, ...]:
    """`segment` is the setting for `split`, and the result is what that keeps for a backward."""
    checking, kept = checks.values_wanted(call.q), tuple[Tensor, ...]()
    if checking:
        validate.values(call)
    if segment:
        kept = split.forward(call, segment, routines_of(call))
    else:
        forward_of(path_of(call))(call)
    if checking:
        validate.divergence(call)
    return kept


def _allocate(
    k: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool, keep_state: bool
) -> tuple[Tensor, Tensor]:
    batch, _, v_heads, value_dim = v.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    sizes = (value_dim, k.shape[3]) if v_first else (k.shape[3], value_dim)
    out = torch.empty_like(v, memory_format=torch.contiguous_format)
    return out, v.new_empty((sequences if keep_state else 0, v_heads, *sizes), dtype=torch.float32)


def _forward(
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
    segment: int = 0,
) -> tuple[Tensor, ...]:
    """The output, the final state, which has no rows unless `keep_state`, and what `run` keeps."""
    out, state = _allocate(k, v, cu_seqlens, v_first, keep_state)
    final = (state.mT if v_first else state) if keep_state else None
    if v_first and initial is not None:
        initial = initial.mT
    gates = GateForm(A_log, dt_bias, lower_bound, beta_scale)
    return out, state, *run(Call(q, k, v, g, beta, out, scale, normalize, gates, cu_seqlens, initial, final), segment)


def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    out, state, *_ = _forward(*inputs)
    return out, state


def _fake(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    return _allocate(k, v, cu_seqlens, *rest[7:9])


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? cu_seqlens, Tensor? initial, Tensor? A_log,"
    " Tensor? dt_bias, float? lower_bound, float? beta_scale, float scale, bool normalize, bool v_first"
)
forward_op = library.define(
    f"gated_delta_rule({_INPUTS}, bool keep_state, int segment=0) -> (Tensor, Tensor)", forward, _fake
)


@functools.cache
def _through_gates(on_gpu: bool) -> Callable[[Call, Grads], tuple[Tensor | None, ...]]:
    return importlib.import_module(f"isodelta._delta.{'portable.logits' if on_gpu else 'grads'}").through_gates


def _like(*tensors: Tensor | None) -> list[Tensor]:
    """Contiguous gradients. That of an absent tensor is empty."""
    assert tensors[0] is not None
    return [tensors[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in tensors]


@plans.planned
def backward(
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
    d_out: Tensor,
    d_final: Tensor | None,
    segment: int = 0,
    *kept: Tensor,
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v, g, beta, initial, A_log and dt_bias."""
    first, last = (x.mT if v_first and x is not None else x for x in (initial, d_final))
    gates = GateForm(A_log, dt_bias, lower_bound, beta_scale)
    call = Call(q, k, v, g, beta, d_out, scale, normalize, gates, cu_seqlens, first, last)
    d_q, d_k, d_v = _like(q, k, v)
    d_g, d_beta = (x.new_empty(x.shape, dtype=torch.float32) for x in (g, beta))
    d_first = None if first is None else first.new_empty(first.shape, dtype=torch.float32)
    grads = Grads(d_q, d_k, d_v, d_g, d_beta, d_first)
    split.backward(call, grads, segment, routines_of(call), kept)
    if initial is not None and d_first is not None:
        d_first = (d_first.mT if v_first else d_first).to(initial.dtype).contiguous()
    by_gates = _through_gates(path_of(call) != "cpu")(call, grads)
    return d_q, d_k, d_v, *by_gates[:2], d_first, *by_gates[2:]


backward_op = library.define_backward(
    f"gated_delta_rule_backward({_INPUTS}, Tensor d_out, Tensor? d_final, int segment=0) -> Tensor[]",
    lambda *inputs: [inputs[0].new_empty(0) if x is None else x for x in backward(*inputs)],
    lambda *inputs: _like(*inputs[:5], *inputs[6:9]),
)


@plans.planned
def _gradients(*inputs: Any) -> tuple[Tensor | None, ...]:
    """`backward`, or its operator, which takes nothing that the forward kept. A replay skips this choice too."""
    if library.needs_dispatch(*[x for x in inputs if isinstance(x, Tensor)]):
        return backward_op(*inputs[:17])
    return backward(*inputs)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:9], *output[2:])
    *ctx.options, ctx.keep_state, ctx.segment = inputs[9:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors, needed = ctx.saved_tensors, ctx.needs_input_grad  # a default may be left out of the latter
    d_out = torch.zeros_like(tensors[2]) if d_out is None else d_out
    d_final = d_final if ctx.keep_state else None
    grads = _gradients(*tensors[:9], *ctx.options, d_out, d_final, ctx.segment, *tensors[9:])
    wanted = [x if need else None for x, need in zip((*grads[:5], None, *grads[5:]), needed, strict=False)]
    return *wanted, *[None] * (len(needed) - 9)


torch.library.register_autograd("isodelta::gated_delta_rule", _differentiate, setup_context=_remember)
_planned_forward = plans.planned(_forward)


class _GatedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        results = _planned_forward(*inputs)
        _remember(ctx, inputs, results)
        return results[0], results[1]

    backward = staticmethod(_differentiate)


# The operator and its autograd for plain eager calls. The dispatcher's round trips would double the host's work, and
# `Function.apply` adds only what functorch needs, which goes through the operator.
forward_eagerly = super(torch.autograd.Function, _GatedDeltaRule).apply
