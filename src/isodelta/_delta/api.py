"""The public delta rules."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isodelta._core import checks, library, plans
from isodelta._delta import ops, split, validate
from isodelta._delta.call import GateForm


@dataclass(frozen=True, eq=False)
class Gates:
    """Makes a call take g and beta as raw logits, and apply the model's gate formulas in fp32.

        log decay = -exp(A_log) * softplus(g + dt_bias)
                    lower_bound * sigmoid(exp(A_log) * (g + dt_bias))      with `lower_bound`
        strength  = beta_scale * sigmoid(beta)

    `A_log` is [HV]. So is `dt_bias`, or for KDA [HV * K] or [HV, K]. Both are read at each call.
    """

    A_log: Tensor
    dt_bias: Tensor | None = None
    _: KW_ONLY
    beta_scale: float = 1.0
    lower_bound: float | None = None


@plans.planned
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = True,
    gates: Gates | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    split_time: bool | int = False,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule. For each value head, with a state S of K x V:

        S <- exp(g_t) S;    S <- S + beta_t k_t (v_t - S^T k_t)^T;    o_t = scale S^T q_t

    Args:
        q, k: [B, T, H, K] in bf16, fp16 or fp32, with K up to 256.
        v: [B, T, HV, V] in q's dtype, with V up to 512. Value head j uses key head j // (HV / H).
        g: [B, T, HV], the log decay, from -inf to 0.
        beta: [B, T, HV], the write strength, from 0 to 2.
        scale: K ** -0.5 by default.
        normalize_qk: divide each q and k by sqrt(sum of its squares + 1e-6). Without it the rule diverges once
            beta |k|^2 passes 2.
        gates: makes g and beta raw logits.
        cu_seqlens: [N + 1] int32 or int64 offsets of N sequences that lie end to end in a batch of one. Rows
            outside them come back zero.
        initial_state: [N, HV, K, V], zero by default. N is B without `cu_seqlens`.
        output_final_state: also return each sequence's last state, in fp32.
        state_v_first: both states are [N, HV, V, K].
        split_time: cut long sequences into segments that run at once, which is faster with few heads. No history is
            dropped and the batch still has no effect, but the bits differ from the default's. True picks the
            segments from a sequence's own length and HV; a multiple of 64 is their length.

    Returns:
        o, with v's shape and dtype, and the final state or None.
    """
    states = (initial_state, output_final_state, state_v_first)
    return apply(q, k, v, g, beta, gate_form(gates), scale, normalize_qk, cu_seqlens, *states, False, split_time)


@plans.planned
def kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = True,
    gates: Gates | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    split_time: bool | int = False,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention (KDA): `gated_delta_rule` with a decay for each key channel, S <- diag(exp(g_t)) S.

    g is [B, T, HV, K], from -inf to 0. The other arguments and the results are those of `gated_delta_rule`.
    """
    states = (initial_state, output_final_state, state_v_first)
    return apply(q, k, v, g, beta, gate_form(gates), scale, normalize_qk, cu_seqlens, *states, True, split_time)


def gate_form(gates: Gates | None) -> GateForm:
    if gates is None:
        return GateForm()
    if not isinstance(gates, Gates):
        raise TypeError(f"gates is a {type(gates).__name__}; it must be an isodelta.Gates or None")
    checks.tensor("A_log", gates.A_log, checks.FLOATS)
    return GateForm(gates.A_log, gates.dt_bias, gates.lower_bound, checks.number("beta_scale", gates.beta_scale))


class Arguments(NamedTuple):
    """Those of the operator, checked."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    cu_seqlens: Tensor | None
    initial: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None
    beta_scale: float | None
    scale: float
    normalize: bool
    v_first: bool
    keep_state: bool
    segment: int


_Entry = Callable[..., tuple[Tensor, Tensor]]
_KEEP_STATE = Arguments._fields.index("keep_state")


def apply(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Either rule, with the arguments of `check`. It also serves callers that fuse only one of the two gates."""
    call = check(*arguments, **options)
    return plans.hand_over(_results, _entry(call), *call)


def _results(entry: _Entry, *call: Any) -> tuple[Tensor, Tensor | None]:
    out, state = entry(*call)
    return out, state if call[_KEEP_STATE] else None


def launch(call: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """`call` holds `Arguments`."""
    return _entry(call)(*call)


def _entry(call: tuple[Any, ...]) -> _Entry:
    """The cheapest that serves. A plan checks all that this depends on."""
    if not library.needs_dispatch(*call[:9]):
        return ops.forward
    return ops.forward_op if library.needs_dispatch(*call[:9], autograd=False) else ops.forward_eagerly


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    gates: GateForm,
    scale: float | None,
    normalize: bool,
    cu_seqlens: Tensor | None,
    initial: Tensor | None,
    keep_state: bool,
    v_first: bool,
    per_channel: bool = False,
    split_time: bool | int = False,
) -> Arguments:
    if torch._C._is_any_autocast_enabled():
        q, k, v = map(library.autocast, (q, k, v))  # gates and states never follow it
    sequences = validate.tokens(q, k, v, g, beta, cu_seqlens, per_channel)
    gates = validate.gates(gates, v, q.shape[3] if per_channel else None)
    checks.flag("normalize_qk", normalize)
    checks.flag("output_final_state", keep_state)
    checks.flag("state_v_first", v_first)
    if initial is not None:
        validate.state("initial_state", initial, k, v, sequences, v_first)
    scale = q.shape[3] ** -0.5 if scale is None else checks.number("scale", scale)

    tensors = (q, k, v, g, beta, cu_seqlens, initial, gates.A_log, gates.dt_bias)
    options = (gates.lower_bound, gates.beta_scale, scale, normalize, v_first, keep_state, split.setting(split_time))
    return Arguments(*tensors, *options)


def gated_delta_rule_path(k: Tensor, v: Tensor) -> ops.Path:
    """Which kernels `gated_delta_rule` runs on such keys and values: "hopper", "portable" or "cpu"."""
    for name, x in (("k", k), ("v", v)):
        checks.tensor(name, x, checks.FLOATS)
    return ops.choose_path(k.device, k.dtype, k.shape[-1], v.shape[-1])
