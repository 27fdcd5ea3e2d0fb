"""FLA's delta rules."""

from typing import Any

import torch
from torch import Tensor

from isodelta._core import checks, library, plans
from isodelta._core.checks import FLOATS
from isodelta._delta import api
from isodelta._delta.call import TILE, GateForm
from isodelta._delta.pool import Batch
from isodelta.compat import _chunks, _options, _parallel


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
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = TILE,
    transpose_state_layout: bool | None = None,
    head_first: bool = False,
) -> tuple[Any, ...]:
    """Returns o, the final state or None, and with `return_intermediate_states` the state entering each chunk.

    For packed sequences that third result has exactly as many chunks as there are if `chunk_indices` or
    `cu_seqlens_cpu` tells how many. Otherwise it has ceil(T / 64) + N - 1, and the spare ones are undefined.
    """
    _options.refuse(_options.NO_HEAD_FIRST, head_first=head_first)
    gates = gate_form(use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    inputs = (q, k, v, g, beta, gates, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    states = (initial_state, output_final_state, layout(state_v_first, transpose_state_layout))
    counts = (chunk_indices, None if use_graph else cu_seqlens_cpu)
    return _chunked(inputs, states, False, chunk_size, cp_context, return_intermediate_states, *counts)


@plans.planned
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = TILE,
    transpose_state_layout: bool | None = None,
) -> tuple[Any, ...]:
    """The results are those of `chunk_gated_delta_rule`. `safe_gate` promises bounded gates, which nothing needs."""
    checks.flag("safe_gate", safe_gate)
    gates = kda_gate_form(
        v, use_gate_in_kernel, use_beta_sigmoid_in_kernel, A_log, dt_bias, lower_bound, allow_neg_eigval
    )
    inputs = (q, k, v, g, beta, gates, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    states = (initial_state, output_final_state, layout(state_v_first, transpose_state_layout))
    counts = (None, None if use_graph else cu_seqlens_cpu)
    return _chunked(inputs, states, True, chunk_size, cp_context, return_intermediate_states, *counts)


def _chunked(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, GateForm, float | None, bool, Tensor | None],
    states: tuple[Tensor | None, bool, bool],
    per_channel: bool,
    chunk_size: int,
    cp_context: object,
    keep_chunks: bool,
    chunk_indices: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
) -> tuple[Any, ...]:
    """The first three are the arguments of `api.apply`."""
    (q, k, v, *_, normalize, cu_seqlens), (initial_state, output_final_state, v_first) = inputs, states
    checks.flag("use_qk_l2norm_in_kernel", normalize)
    checks.flag("return_intermediate_states", keep_chunks)
    if chunk_size not in (16, 32, TILE):
        raise ValueError(f"chunk_size is {chunk_size}; it must be 16, 32 or {TILE}")
    if cp_context is not None:
        _options.refuse("it does not go with cp_context", return_intermediate_states=keep_chunks)
        return _parallel.apply(cp_context, inputs[:5], inputs[5:8], states, per_channel)
    if not keep_chunks:
        return api.apply(*inputs, *states, per_channel)

    if torch.is_grad_enabled():
        raise ValueError("return_intermediate_states has no backward; use it under torch.no_grad()")
    if chunk_size != TILE:
        raise ValueError(f"chunk_size is {chunk_size}; with return_intermediate_states it must be {TILE}")
    if torch._C._is_any_autocast_enabled():
        q, k, v = map(library.autocast, (q, k, v))
    batch = Batch(q, k, v, *inputs[3:], v_first=v_first, per_channel=per_channel)
    o, final = batch.output("o", None), _options.fresh_final(batch, initial_state, output_final_state)
    chunks = _chunks.count(batch, chunk_indices)
    if cu_seqlens is not None and cu_seqlens_cpu is not None and chunk_indices is None:
        checks.tensor("cu_seqlens_cpu", cu_seqlens_cpu, checks.INDICES, torch.device("cpu"))
        checks.shape("cu_seqlens_cpu", cu_seqlens_cpu, "N + 1", cu_seqlens.shape)
        chunks = int(((cu_seqlens_cpu.diff().clamp(min=0) + (TILE - 1)) // TILE).sum().item())
    h = batch.new_states(v.shape[0] * chunks, k.dtype)
    batch.prefill(o, initial_state, final, kept=h)
    return o, final, h.unflatten(0, (v.shape[0], chunks))


@plans.planned
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The rule one token after another, without a backward. The fifth argument is `gk`, a log decay for each key
    channel, and not beta. No decay means none, and no beta means 1."""
    _options.refuse("isodelta has no decay for each value channel", gv=gv)
    gates = gate_form(use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    for name, x, axes in (("k", k, "B, T, H, K"), ("v", v, "B, T, HV, V")):
        checks.tensor(name, x, FLOATS)
        checks.rank(name, x, axes)
    if g is None and use_gate_in_kernel:
        raise ValueError("use_gate_in_kernel needs g, the raw gate")
    if gk is not None:
        checks.tensor("gk", gk, FLOATS, v.device)
        checks.shape("gk", gk, "B, T, HV, K", (*v.shape[:3], k.shape[3]))
        _options.refuse("with gk, add it to each channel of gk", g=g)
        g = gk
    g, beta = _options.or_constant(g, 0.0, v), _options.or_constant(beta, 1.0, v)
    v_first = layout(state_v_first, transpose_state_layout)
    options = (scale, use_qk_l2norm_in_kernel, cu_seqlens)
    batch = Batch(q, k, v, g, beta, gates, *options, v_first=v_first, per_channel=gk is not None)
    return _recur(batch, initial_state, output_final_state)


@plans.planned
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """KDA one token after another, without a backward."""
    fused = use_gate_in_kernel, use_beta_sigmoid_in_kernel
    gates = kda_gate_form(v, *fused, A_log, dt_bias, lower_bound, allow_neg_eigval)
    v_first = layout(state_v_first, transpose_state_layout)
    options = (scale, use_qk_l2norm_in_kernel, cu_seqlens)
    batch = Batch(q, k, v, g, beta, gates, *options, v_first=v_first, per_channel=True)
    return _recur(batch, initial_state, output_final_state)


def _recur(batch: Batch, initial_state: Tensor | None, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
    o, final = batch.output("o", None), _options.fresh_final(batch, initial_state, output_final_state)
    batch.recur(o, initial_state, final)
    return batch.guarded(o), final


def gate_form(fused: bool, A_log: Tensor | None, dt_bias: Tensor | None, sigmoid: bool, doubled: bool) -> GateForm:
    checks.flag("use_beta_sigmoid_in_kernel", sigmoid)
    checks.flag("allow_neg_eigval", doubled)
    _options.check_fused_gate(fused, A_log, dt_bias)
    if doubled and not sigmoid:
        raise ValueError("allow_neg_eigval doubles the sigmoid of beta, so it needs use_beta_sigmoid_in_kernel=True")
    return GateForm(A_log, dt_bias, beta_scale=(2.0 if doubled else 1.0) if sigmoid else None)


def kda_gate_form(
    v: Tensor, fused: bool, sigmoid: bool, A_log: Tensor | None, dt_bias: Tensor | None, bound: float | None,
    doubled: bool,
) -> GateForm:  # fmt: skip
    """Here no `A_log` means zeros. Models pass their lower bound even where they have applied it themselves."""
    if fused and A_log is None:
        checks.tensor("v", v, FLOATS)
        checks.rank("v", v, "B, T, HV, V")
        A_log = v.new_zeros(v.shape[2], dtype=torch.float32)
    elif isinstance(A_log, Tensor):  # Kimi-Linear's is [1, 1, HV, 1]
        A_log = A_log.flatten()
    gates = gate_form(fused, A_log, dt_bias, sigmoid, doubled)
    gates.lower_bound = bound if fused else None
    return gates


def layout(state_v_first: bool, old_name: bool | None) -> bool:
    if old_name is not None and state_v_first:
        raise ValueError("transpose_state_layout is the old name of state_v_first; pass only one of them")
    return state_v_first if old_name is None else old_name
