"""The delta rules over a sharded batch."""

from typing import Any

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._delta import api, validate
from isodelta._delta.api import Arguments, Gates
from isodelta._delta.call import GateForm
from isodelta.distributed import by_time, exchange
from isodelta.distributed.context import Context, evenly
from isodelta.distributed.exchange import Trade


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    context: Context,
    scale: float | None = None,
    normalize_qk: bool = True,
    gates: Gates | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    split_time: bool | int = False,
) -> tuple[Tensor, Tensor | None]:
    """`isodelta.gated_delta_rule` on this rank's tokens, in a batch of one. The states are [N, HV, K, V], for all N
    sequences of the context. `split_time` applies to the work of each rank."""
    options = (initial_state, output_final_state, state_v_first, False, split_time)
    return apply(q, k, v, g, beta, gates, scale, normalize_qk, context, *options)


def kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    context: Context,
    scale: float | None = None,
    normalize_qk: bool = True,
    gates: Gates | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    split_time: bool | int = False,
) -> tuple[Tensor, Tensor | None]:
    """`isodelta.kimi_delta_attention`, sharded like `gated_delta_rule`."""
    options = (initial_state, output_final_state, state_v_first, True, split_time)
    return apply(q, k, v, g, beta, gates, scale, normalize_qk, context, *options)


@torch._disable_dynamo
def apply(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    gates: Gates | GateForm | None,
    scale: float | None,
    normalize: bool,
    context: Context,
    initial: Tensor | None,
    keep_state: bool,
    v_first: bool,
    per_channel: bool = False,
    split_time: bool | int = False,
    *,
    by_piece: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Either rule. With `by_piece`, states have a row for each of this rank's pieces instead of each sequence."""
    with exchange.agreement(context, "kimi_delta_attention" if per_channel else "gated_delta_rule", q) as facts:
        form = gates if isinstance(gates, GateForm) else api.gate_form(gates)
        options = (None, None, keep_state, v_first, per_channel, split_time)
        call = api.check(q, k, v, g, beta, form, scale, normalize, *options)._replace(initial=initial)
        facts |= _describe(context, call, by_piece)

    if context.by == "heads":
        out, final = _by_heads(context, call)
        return out, final if keep_state else None
    if initial is not None and not by_piece:
        call = call._replace(initial=initial[context.indices((p.sequence for p in context.pieces[context.rank]), q)])
    out, final = by_time.run(context, call)
    return out, None if not keep_state else final if by_piece else context.whole_states(final)


def _describe(context: Context, call: Arguments, by_piece: bool) -> dict[str, Any]:
    """Also checks what is left to check. A fault that showed later, on one rank only, would leave the rest waiting."""
    others = {"A_log": call.A_log, "dt_bias": call.dt_bias}
    if call.initial is not None:
        rows = len(context.pieces[context.rank]) if by_piece else context.sequences
        validate.state("initial_state", call.initial, call.k, call.v, rows, call.v_first)
        others["initial_state"] = call.initial[:0] if by_piece else call.initial
    facts = exchange.describe(
        context, dict(zip(call._fields[:5], call[:5], strict=True)), {"initial_state": None} | others
    )
    if context.by == "heads" and (v_heads := call.v.shape[2]) < context.ranks:
        raise ValueError(
            f"v has {v_heads} heads; by heads it needs one for each of {context.ranks} ranks, so split by time"
        )
    if checks.values_wanted(call.q):
        validate.values(by_time.call_of(call, context.own_offsets(call.v), call.v))
    names = ("lower_bound", "beta_scale", "scale", "normalize_qk", "state_v_first", "output_final_state")
    return facts | dict(zip(names, call[9:], strict=False))


def _by_heads(context: Context, call: Arguments) -> tuple[Tensor, Tensor]:
    """A key head stays with its value heads, unless there are fewer of them than ranks."""
    q, k, v_heads = call.q, call.k, call.v.shape[2]
    heads = next(n for n in range(q.shape[2], v_heads + 1, q.shape[2]) if n >= context.ranks and v_heads % n == 0)
    if heads > q.shape[2]:
        q, k = (x.unsqueeze(3).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3) for x in (q, k))
    shares, group = evenly(heads, context.ranks), v_heads // heads
    counts, v_counts = ([size * len(share) for share in shares] for size in (1, group))
    own = range(group * shares[context.rank].start, group * shares[context.rank].stop)

    q, k = (Trade.apply(x, context, counts, True) for x in (q, k))
    v, g, beta = (Trade.apply(x, context, v_counts, True) for x in (call.v, call.g, call.beta))
    initial, A_log, dt_bias = (
        None if x is None else x.narrow(axis, own.start, len(own))
        for x, axis in ((call.initial, 1), (call.A_log, 0), (call.dt_bias, 0))
    )
    offsets = context.indices(context.offsets, q, torch.int32)
    out, final = api.launch(Arguments._make((q, k, v, g, beta, offsets, initial, A_log, dt_bias, *call[9:])))
    return Trade.apply(out, context, v_counts, False), exchange.among_heads(final, own, v_heads)
