"""SGLang's delta rules. States are [slots, HV, V, K], and a negative index is padding, with zero rows."""

import torch
from torch import Tensor

from isodelta._core import checks, plans
from isodelta._core.checks import INDICES
from isodelta._delta.call import GateForm
from isodelta._delta.pool import Batch, Checkpoints, checkpoints
from isodelta.compat import _chunks, _decode, _options


@plans.planned
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
) -> tuple[Tensor, None, Tensor | None]:
    """Prefill on a pool, in place. Returns o, None and h, the state entering each 64-token chunk.

    For packed sequences h has a row for each of `chunk_indices`, or else ceil(T / 64) + N - 1. Spare rows and those of
    padding are undefined.
    """
    _options.refuse(_options.NO_HEAD_FIRST, head_first=head_first)
    checks.flag("inplace_update", inplace_update)
    _options.check_paired("out", out, "output_indices", output_indices)
    batch = Batch(q, k, v, g, beta, GateForm(), scale, use_qk_l2norm_in_kernel, cu_seqlens)
    if out is not None and output_indices is not None:
        _check_mapped_output(batch, out, output_indices)
    o = batch.output("out", None) if out is None else out
    chunks = (chunk_indices, chunk_offsets, track_state, track_chunk_idx)
    h = _prefill(batch, o, output_indices, initial_state, initial_state_indices, inplace_update, True, *chunks)
    return batch.guarded(o), None, h


@plans.planned
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_intermediate_states: bool = False,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    beta_is_raw: bool = False,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """Prefill on a pool, in place. Returns o or, with `output_intermediate_states`, o and the states h.

    With `A_log`, g holds raw logits. Without it `lower_bound` is taken to have been applied already.
    """
    checks.flag("output_intermediate_states", output_intermediate_states)
    checks.flag("beta_is_raw", beta_is_raw)
    gates = GateForm(beta_scale=1.0 if beta_is_raw else None)
    if A_log is not None:
        checks.tensor("A_log", A_log, checks.FLOATS)
        gates.A_log, gates.dt_bias, gates.lower_bound = A_log.flatten(), dt_bias, lower_bound
    elif dt_bias is not None:
        raise ValueError("dt_bias would have no effect; it needs A_log")
    batch = Batch(q, k, v, g, beta, gates, scale, use_qk_l2norm_in_kernel, cu_seqlens, per_channel=True)
    o, chunks = batch.output("o", None), (chunk_indices, chunk_offsets, track_state, track_chunk_idx)
    h = _prefill(batch, o, None, initial_state, initial_state_indices, True, output_intermediate_states, *chunks)
    return (batch.guarded(o), h) if output_intermediate_states else batch.guarded(o)


def _prefill(
    batch: Batch,
    o: Tensor,
    output_indices: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    update: bool,
    keep_chunks: bool,
    chunk_indices: Tensor | None,
    chunk_offsets: Tensor | None,
    track_state: Tensor | None,
    track_chunk_idx: Tensor | None,
) -> Tensor | None:
    """Checks the arguments that concern states, runs the call, and with `keep_chunks` returns h."""
    v = batch.v
    _options.check_paired("track_state", track_state, "track_chunk_idx", track_chunk_idx)
    if pool is None:
        slots = None
    else:
        batch.check_pool("initial_state", pool, "initial_state_indices", slots, written=update)
    if chunk_offsets is not None:
        checks.tensor("chunk_offsets", chunk_offsets, INDICES, v.device)
        checks.shape("chunk_offsets", chunk_offsets, "N + 1", (batch.sequences + 1,))
    if track_state is not None and track_chunk_idx is not None:
        batch.check_states("track_state", track_state, batch.sequences, (torch.float32,), written=True)
        batch.check_indices("track_chunk_idx", track_chunk_idx)

    chunks = _chunks.count(batch, chunk_indices)
    final, final_slots = (pool, slots) if update else (None, None)
    if not keep_chunks and track_state is None:
        batch.prefill(o, pool, final, slots, final_slots)
        return None
    h = batch.new_states(v.shape[0] * chunks, v.dtype if track_state is None else torch.float32)
    batch.prefill(o, pool, final, slots, final_slots, h, Checkpoints(chunk_offsets), output_indices)
    if track_state is not None and track_chunk_idx is not None and h.shape[0]:
        firsts, counts = checkpoints.spans(checkpoints.bounds(v, batch.cu_seqlens)[1], chunk_offsets)
        tracked = (track_chunk_idx >= 0) & (track_chunk_idx < counts)
        if pool is not None and slots is not None:
            tracked &= (slots >= 0) & (slots < pool.shape[0])
        states = h[(firsts + track_chunk_idx).clamp(0, h.shape[0] - 1)]
        track_state.copy_(torch.where(tracked.view(-1, 1, 1, 1), states, track_state))
    return h.to(v.dtype).unflatten(0, (v.shape[0], chunks)) if keep_chunks else None


def _check_mapped_output(batch: Batch, out: Tensor, rows: Tensor) -> None:
    v = batch.v
    if batch.cu_seqlens is None:
        raise ValueError("out and output_indices place the tokens of a packed batch, so they need cu_seqlens")
    checks.tensor("out", out, (v.dtype,), v.device)
    checks.rank("out", out, "1, rows, HV, V")
    checks.shape("out", out, "1, rows, HV, V", (1, out.shape[1], *v.shape[2:]))
    checks.writable("out", out)
    checks.tensor("output_indices", rows, INDICES, v.device)
    checks.shape("output_indices", rows, "T", (v.shape[1],))


@plans.planned
def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    ring_indices: Tensor | None = None,
    match_cutedsl_decode: bool = False,
    round_beta_to_input_dtype: bool = False,
    u_states_buffer: Tensor | None = None,
    k_states_buffer: Tensor | None = None,
    g_states_buffer: Tensor | None = None,
) -> Tensor:
    """Decode, or verify a chain or a tree of drafts.

    The state after token t of sequence n goes to `intermediate_states_buffer[intermediate_state_indices[n], t]`. With
    `retrieve_parent_token`, each token but the first starts from its parent's state in that buffer.
    """
    _options.refuse(
        _options.NO_REPLAY,
        cache_ring=cache_ring,
        replayssm_rawv=replayssm_rawv,
        replayssm_rawk=replayssm_rawk,
        replayssm_g=replayssm_g,
        replayssm_beta=replayssm_beta,
        ring_indices=ring_indices,
        u_states_buffer=u_states_buffer,
        k_states_buffer=k_states_buffer,
        g_states_buffer=g_states_buffer,
    )
    _options.refuse("isodelta does not copy another kernel's rounding", match_cutedsl_decode=match_cutedsl_decode)
    _decode.check_softplus("softplus_beta", softplus_beta, "softplus_threshold", softplus_threshold)
    checks.flag("disable_state_update", disable_state_update)
    checks.flag("round_beta_to_input_dtype", round_beta_to_input_dtype)
    gates = GateForm(A_log, dt_bias, lower_bound, 1.0)
    batch = _decode.gated(q, k, v, a, b, gates, scale, use_qk_l2norm_in_kernel, cu_seqlens, is_kda)
    pool, slots = _decode.source(batch, initial_state_source, initial_state_indices, written=not disable_state_update)
    buffer, rows = intermediate_states_buffer, None
    if buffer is not None and intermediate_state_indices is not None:
        rows = _decode.leading(batch, "intermediate_state_indices", intermediate_state_indices)
    _decode.check_drafts(batch, buffer, rows, "retrieve_parent_token", retrieve_parent_token)

    o = batch.output("o", None)
    final, final_slots = (None, None) if disable_state_update else (pool, slots)
    drafts = (buffer, rows, None, retrieve_parent_token)
    batch.recur(o, pool, final, slots, final_slots, *drafts, round_beta=round_beta_to_input_dtype)
    return o


@plans.planned
def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """One token for each row of `mixed_qkv`, in place. Returns `out` and the pool."""
    gates = GateForm(A_log, dt_bias, beta_scale=1.0)
    return _decode.packed(mixed_qkv, a, b, gates, scale, initial_state, out, ssm_state_indices, use_qk_l2norm_in_kernel)
