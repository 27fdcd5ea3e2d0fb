"""vLLM's gated delta rule. States are [slots, HV, V, K]. Slot 0 and below are padding, with zero rows."""

from torch import Tensor

from isodelta._core import checks, plans
from isodelta._delta.call import GateForm
from isodelta._delta.pool import Batch, Checkpoints
from isodelta.compat import _decode, _options

FIRST_SLOT = 1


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
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    core_attn_out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill. Returns o, which lies at the start of `core_attn_out` if that is given, and the final state or None.

    Row n of `checkpoint_state` gets the state after `checkpoint_offsets[n]` tokens, if that is a multiple of 64
    strictly inside the sequence.
    """
    _options.check_paired("checkpoint_state", checkpoint_state, "checkpoint_offsets", checkpoint_offsets)
    batch = Batch(q, k, v, g, beta, GateForm(), scale, use_qk_l2norm_in_kernel, cu_seqlens)
    final = _options.fresh_final(batch, initial_state, output_final_state)
    o = batch.output("core_attn_out", None if core_attn_out is None else _front(core_attn_out, v))
    if checkpoint_state is not None and checkpoint_offsets is not None:
        batch.check_states("checkpoint_state", checkpoint_state, batch.sequences, written=True)
        batch.check_indices("checkpoint_offsets", checkpoint_offsets)
    batch.prefill(o, initial_state, final, kept=checkpoint_state, wanted=Checkpoints(at=checkpoint_offsets))
    return batch.guarded(o), final


def _front(buffer: Tensor, v: Tensor) -> Tensor:
    checks.tensor("core_attn_out", buffer, (v.dtype,), v.device)
    if buffer.shape == v.shape:
        return buffer
    if buffer.numel() < v.numel() or not (buffer.ndim == 1 or buffer.is_contiguous()):
        raise ValueError(
            f"core_attn_out has shape {list(buffer.shape)}; it must have v's shape, or be flat or contiguous with at "
            f"least {v.numel()} elements"
        )
    return buffer.view(-1)[: v.numel()].view(v.shape)


@plans.planned
def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Decode, or verify a chain of drafts. Returns o and the pool, or without `inplace_final_state` each token's state.

    With `ssm_state_indices` of [N, steps], sequence n starts from the slot in column `num_accepted_tokens[n] - 1`, and
    the state after its token t goes to the slot in column t. With [N], the last state replaces the first.
    """
    _decode.check_softplus("beta", beta, "threshold", threshold)
    checks.flag("inplace_final_state", inplace_final_state)
    gates = GateForm(A_log, dt_bias, beta_scale=checks.number("beta_scale", beta_scale))
    batch = _decode.gated(q, k, v, a, b, gates, scale, use_qk_l2norm_in_kernel, cu_seqlens, is_kda)
    pool, table, accepted = initial_state, ssm_state_indices, num_accepted_tokens
    if pool is None:
        raise TypeError("initial_state is None; it must be the pool of states")
    batch.check_states("initial_state", pool, batch.sequences if table is None else None, written=inplace_final_state)
    if accepted is not None:
        accepted = _decode.leading(batch, "num_accepted_tokens", accepted)
        if table is None:
            raise ValueError("num_accepted_tokens picks a column of ssm_state_indices, so it needs them")
    per_token = isinstance(table, Tensor) and table.ndim > 1
    slots = None
    if table is not None and per_token:
        batch.check_token_indices("ssm_state_indices", table)
        slots = table[: batch.sequences, 0] if accepted is None else table[: batch.sequences]
    elif table is not None:
        table = _decode.leading(batch, "ssm_state_indices", table)
        slots = table if accepted is None else table[:, None]

    o = batch.output("o", None)
    if not inplace_final_state:
        states = batch.new_states(v.shape[0] * v.shape[1], pool.dtype)
        batch.recur(o, pool, None, slots, None, states, None, accepted, first_slot=FIRST_SLOT)
        return o, states
    if per_token:
        batch.recur(o, pool, None, slots, None, pool, table, accepted, first_slot=FIRST_SLOT)
    else:
        batch.recur(o, pool, pool, slots, table, accepted=accepted, first_slot=FIRST_SLOT)
    return o, pool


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
    normalize = use_qk_l2norm_in_kernel
    return _decode.packed(mixed_qkv, a, b, gates, scale, initial_state, out, ssm_state_indices, normalize, FIRST_SLOT)
