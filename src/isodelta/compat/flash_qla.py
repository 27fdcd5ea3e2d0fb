"""The functions of FlashQLA 0.1."""

import torch
from torch import Tensor

from isodelta._core import checks, library, plans
from isodelta._delta import api, ops, terms
from isodelta._delta.call import TILE, GateForm
from isodelta._delta.pool import Batch
from isodelta.compat import _chunks, _options, _parallel

__all__ = ["chunk_gated_delta_rule", "chunk_gated_delta_rule_bwd", "chunk_gated_delta_rule_fwd"]


@plans.planned
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    state_v_first: bool = False,
    auto_cp: bool = True,
    enable_fwd_cp_cache: bool = True,
    cp_context: object = None,
    force_intra_cp: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`isodelta.gated_delta_rule`, with normalisation off by default. No option makes it drop history."""
    _options.refuse(_options.NO_HEAD_FIRST, head_first=head_first)
    checks.flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)
    tokens, options = (q, k, v, g, beta), (GateForm(), scale, use_qk_l2norm_in_kernel)
    states = (initial_state, output_final_state, state_v_first)
    if cp_context is not None:
        return _parallel.apply(cp_context, tokens, options, states)
    return api.apply(*tokens, *options, cu_seqlens, *states)


@plans.planned
def chunk_gated_delta_rule_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    output_final_state: bool = True,
    output_h: bool = False,
    auto_cp: bool = True,
    state_v_first: bool = False,
    enable_fwd_cp_cache: bool = False,
    cp_context: object = None,
    is_train: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, None]:
    """Without normalisation or autograd. Returns g summed within each chunk, A, o, h, the final state and None.

    A is [B, T, HV, 64], each chunk's (I + diag(beta) strict_lower(k k^T))^-1. h is the state that enters each chunk.
    For packed sequences it has ceil(T / 64) + N - 1 of them, and the spare ones are undefined.
    """
    checks.flag("output_h", output_h)
    if cp_context is not None:
        _options.refuse("it does not go with cp_context", output_h=output_h)
        options, states = (GateForm(), scale or None, False), (initial_state, output_final_state, state_v_first)
        with torch.no_grad():
            o, final = _parallel.apply(cp_context, (q, k, v, g, beta), options, states)
            sums, inverses = terms.sums_and_inverses(k, g, beta, _parallel.offsets(cp_context, k))
        return sums, inverses, o, None, final, None
    batch = Batch(q, k, v, g, beta, GateForm(), scale or None, False, cu_seqlens, v_first=state_v_first)
    o, final = batch.output("o", None), _options.fresh_final(batch, initial_state, output_final_state)
    chunks = _chunks.count(batch, None)
    h = batch.new_states(v.shape[0] * chunks, k.dtype) if output_h else None
    batch.prefill(o, initial_state, final, kept=h)
    sums, inverses = terms.sums_and_inverses(k, g, beta, cu_seqlens)
    return sums, inverses, batch.guarded(o), None if h is None else h.unflatten(0, (v.shape[0], chunks)), final, None


@plans.planned
def chunk_gated_delta_rule_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A: Tensor,
    do: Tensor,
    dht: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    auto_cp: bool = True,
    cp_cache: object = None,
    cp_context: object = None,
) -> tuple[Tensor | None, ...]:
    """g and A are the forward's first two results. Returns dq, dk, dv, dbeta, dg and dh0.

    dg is the gradient of each token's own log gate. It and dh0, which is None without an initial state, are fp32.
    """
    if cp_context is not None:
        checks.tensor("q", q, checks.FLOATS)
        cu_seqlens = _parallel.offsets(cp_context, q)
    batch = Batch(q, k, v, g, beta, GateForm(), scale or None, False, cu_seqlens, v_first=state_v_first)
    checks.tensor("A", A, checks.FLOATS, v.device)
    checks.shape("A", A, "B, T, HV, 64", (*g.shape, TILE))
    checks.tensor("do", do, (v.dtype,), v.device)
    checks.shape("do", do, "B, T, HV, V", v.shape)
    if dht is not None:
        batch.check_states("dht", dht, batch.sequences)
    if initial_state is not None:
        batch.check_states("initial_state", initial_state, batch.sequences if cp_context is None else None)
    batch.check_offsets()
    with torch.no_grad():
        initial = None if initial_state is None else initial_state.float()
        tensors = (q, k, v, terms.gates_of(g, cu_seqlens), beta, cu_seqlens, initial, None, None)
        if cp_context is None:
            backward = ops.backward_op if library.needs_dispatch(*tensors, do, dht) else ops.backward
            grads = backward(*tensors, None, None, batch.scale, False, state_v_first, do, dht)
        else:
            grads = _parallel.gradients(cp_context, tensors[:5], initial, batch.scale, state_v_first, do, dht)
    d_q, d_k, d_v, d_g, d_beta, d_initial = grads[:6]
    return d_q, d_k, d_v, d_beta, d_g, None if initial is None else d_initial
