"""FlashInfer's decode and verify. Batches are dense, and a negative index is padding, with zero rows."""

from torch import Tensor

from isodelta._core import checks, plans
from isodelta._core.checks import FLOATS
from isodelta._delta.call import GateForm
from isodelta._delta.pool import Batch
from isodelta.compat import _decode, _options


@plans.planned
def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Updates `state`, which here is [B, HV, K, V], in place. Returns the output and `state`."""
    batch = _decode.gated(q, k, v, a, b, GateForm(A_log, dt_bias, beta_scale=1.0), scale, use_qk_l2norm)
    batch.v_first = False
    batch.check_states("state", state, batch.sequences, written=True)
    output = batch.output("output", output, FLOATS)
    batch.recur(output, state, state)
    return output, state


@plans.planned
def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Updates `state` [B, HV, V, K], or else the pool `initial_state`, in place. Returns the output and that tensor."""
    _options.check_paired("initial_state", initial_state, "initial_state_indices", initial_state_indices)
    pool = state if initial_state is None else initial_state
    if pool is None or (state is not None and initial_state is not None):
        raise ValueError("pass either state, with a row for each sequence, or initial_state, a pool")
    if output_state_indices is not None and initial_state is None:
        raise ValueError("output_state_indices names slots of a pool, so it needs initial_state")
    batch = _decode.gated(q, k, v, a, b, GateForm(A_log, dt_bias, beta_scale=1.0), scale, use_qk_l2norm)
    name = "state" if initial_state is None else "initial_state"
    batch.check_pool(name, pool, "initial_state_indices", initial_state_indices, written=not disable_state_update)
    slots = (initial_state_indices, output_state_indices)
    return _advance(batch, output, pool, *slots, intermediate_states_buffer, None, disable_state_update), pool


@plans.planned
def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    cache_replayssm: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    verify_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Verify drafts on a pool of [slots, HV, V, K]. Returns the output and the pool.

    The pool stays as it is unless `disable_state_update` is False. The state after token t of sequence n goes to
    `intermediate_states_buffer[n, t]`, or to the pool's slot `ssm_state_indices[n, t]` in place of a final state.
    """
    _options.refuse(
        _options.NO_REPLAY,
        cache_replayssm=cache_replayssm,
        replayssm_rawv=replayssm_rawv,
        replayssm_rawk=replayssm_rawk,
        replayssm_g=replayssm_g,
        replayssm_beta=replayssm_beta,
    )
    batch = _decode.gated(q, k, v, a, b, GateForm(A_log, dt_bias, beta_scale=1.0), scale, use_qk_l2norm)
    pool, slots, buffer = initial_state, initial_state_indices, intermediate_states_buffer
    frozen = True if disable_state_update is None else disable_state_update
    batch.check_pool("initial_state", pool, "initial_state_indices", slots, written=not frozen)
    if ssm_state_indices is None:
        return _advance(batch, output, pool, slots, output_state_indices, buffer, verify_parents, frozen), pool

    if frozen is not False:
        raise ValueError("ssm_state_indices writes to the pool, so it needs disable_state_update=False")
    _options.refuse(
        "ssm_state_indices already says where each token's state goes",
        intermediate_states_buffer=buffer,
        output_state_indices=output_state_indices,
        verify_parents=verify_parents,
    )
    batch.check_token_indices("ssm_state_indices", ssm_state_indices)
    output = batch.output("output", output, FLOATS)
    batch.recur(output, pool, None, slots, None, pool, ssm_state_indices)
    return output, pool


def _advance(
    batch: Batch,
    output: Tensor | None,
    pool: Tensor,
    slots: Tensor | None,
    targets: Tensor | None,
    buffer: Tensor | None,
    parents: Tensor | None,
    frozen: bool,
) -> Tensor:
    checks.flag("disable_state_update", frozen)
    if targets is not None:
        if frozen:
            raise ValueError("output_state_indices writes to the pool, so it needs disable_state_update=False")
        batch.check_indices("output_state_indices", targets)
    _decode.check_drafts(batch, buffer, None, "verify_parents", parents)
    output = batch.output("output", output, FLOATS)
    final, final_slots = (None, None) if frozen else (pool, slots if targets is None else targets)
    batch.recur(output, pool, final, slots, final_slots, buffer, parents=parents)
    return output
