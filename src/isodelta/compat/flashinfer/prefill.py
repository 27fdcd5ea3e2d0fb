"""FlashInfer's prefill."""

import torch
import torch.nn.functional as F
from torch import Tensor

from isodelta._core import checks, plans
from isodelta._core.checks import FLOATS, INDICES
from isodelta._delta.call import TILE, GateForm
from isodelta._delta.pool import FP8, Batch, Checkpoints
from isodelta.compat import _options

STATES = FLOATS + FP8


@plans.planned
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    use_cp: bool | str = "auto",
    state_indices: Tensor | None = None,
    _cp_chunk_len: int | None = None,
    backend: str = "auto",
    max_seqlen: int | None = None,
    *,
    gate_domain: str = "linear",
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_is_logit: bool = False,
    cu_seqlens_cpu: object = None,
    output_state_indices: Tensor | None = None,
    checkpoint_state_indices: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    use_affine_split: bool = False,
    _affine_split_count: int | None = None,
    batch_invariant: bool = False,
    train_states: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """Returns the output, or with `output_final_state` the output and the final state.

    Tensors have no batch axis, states are [rows, heads, V, K], and by default g is the linear decay exp(log decay).
    With `state_indices` both states are pools, and a negative index is padding; with `output_state_indices` as well, it
    starts a sequence from zero.
    """
    checks.flag("output_final_state", output_final_state)
    gates = _gate_form(g, beta, gate_domain, use_gate_in_kernel, A_log, dt_bias, beta_is_logit)
    batch = _batch(q, k, v, g, beta, gates, None if scale == 0 else scale, use_qk_l2norm_in_kernel, cu_seqlens)
    if batch_invariant:
        reason = "with batch_invariant=True, FlashInfer keeps an open chunk beside each state; leave the flag out"
        _options.refuse(reason, initial_state=initial_state, output_final_state=output_final_state)
    if output is None:
        output = batch.v.new_empty(batch.v.shape[1:])
    checks.tensor("output", output, (q.dtype,), q.device)
    checks.shape("output", output, "T, heads, V", batch.v.shape[1:])
    checks.writable("output", output)

    slots = None
    if initial_state is not None:
        batch.check_pool("initial_state", initial_state, "state_indices", slots := state_indices, STATES, written=False)
    final, targets = _final(batch, output_final_state, output_state, state_indices, output_state_indices)

    every, places = checkpoint_every_n_tokens, None
    _check_checkpoints(batch, every, state_checkpoints, checkpoint_cu_starts, checkpoint_state_indices, prefix_lens)
    if prefix_lens is not None:
        batch, places = _aligned(batch, prefix_lens)
    kept = state_checkpoints
    wanted = Checkpoints(checkpoint_cu_starts, None, every, checkpoint_state_indices, prefix_lens)
    if train_states is not None:
        if not batch_invariant or every:
            raise ValueError("train_states needs batch_invariant=True, and no checkpoints")
        batch.check_states("train_states", train_states, None, (torch.float32,), written=True)
        kept = train_states

    out = output[None] if places is None else batch.output("output", None)
    restart = output_state_indices is not None
    batch.prefill(out, initial_state, final, slots, targets, kept, wanted, restart=restart)
    if places is not None:
        output.copy_(out[0, places])
    return (output, final) if output_final_state else output


def _gate_form(
    g: Tensor | None,
    beta: Tensor | None,
    domain: str,
    fused: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    beta_is_logit: bool,
) -> GateForm:
    if domain not in ("linear", "log"):
        raise ValueError(f"gate_domain is {domain!r}; it must be 'linear' or 'log'")
    _options.check_fused_gate(fused, A_log, dt_bias)
    checks.flag("beta_is_logit", beta_is_logit)
    if fused and g is None:
        raise ValueError("use_gate_in_kernel needs g, the raw gate")
    if beta_is_logit and beta is None:
        raise ValueError("beta_is_logit needs beta")
    linear = domain == "linear" and not fused and g is not None
    return GateForm(A_log, dt_bias, None, 1.0 if beta_is_logit else None, linear)


def _batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    gates: GateForm,
    scale: float | None,
    normalize: bool,
    cu_seqlens: Tensor | None,
) -> Batch:
    checks.tensor("cu_seqlens", cu_seqlens, INDICES)
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.tensor(name, x, FLOATS)
        checks.rank(name, x, "T, heads, D")
    if 0 < k.shape[1] == v.shape[1] < q.shape[1] and q.shape[1] % k.shape[1] == 0:  # each query head has its own state
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    for name, gate in (("g", g), ("beta", beta)):
        if gate is not None:
            checks.tensor(name, gate, FLOATS)
            checks.shape(name, gate, "T, heads", v.shape[:2])
    v = v[None]
    g = _options.or_constant(g if g is None else g[None], 0.0, v)
    beta = _options.or_constant(beta if beta is None else beta[None], 1.0, v)
    return Batch(q[None], k[None], v, g, beta, gates, scale, normalize, cu_seqlens)


def _final(
    batch: Batch, returned: bool, state: Tensor | None, slots: Tensor | None, targets: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Where the final states go: a tensor, and slots if that is a pool."""
    if targets is not None:
        if slots is None or state is None:
            raise ValueError("output_state_indices needs state_indices and the pool output_state")
        batch.check_indices("output_state_indices", targets)
        assert batch.cu_seqlens is not None
        targets = torch.where(batch.cu_seqlens.diff() == 0, -1, targets)  # here an empty sequence writes nothing
    if state is not None:
        batch.check_pool("output_state", state, "state_indices", slots, STATES, written=True)
        return state, slots if targets is None else targets
    if returned and slots is not None:
        raise ValueError("with state_indices the final states go to a pool, so output_state must be given")
    return batch.new_states(batch.sequences) if returned else None, None


def _check_checkpoints(
    batch: Batch, every: int, states: Tensor | None, starts: Tensor | None, pages: Tensor | None, prefix: Tensor | None
) -> None:
    if not isinstance(every, int) or every < 0 or every % TILE:
        raise ValueError(f"checkpoint_every_n_tokens is {every!r}; it must be 0 or a positive multiple of {TILE}")
    if every == 0:
        options = {"checkpoint_cu_starts": starts, "checkpoint_state_indices": pages, "prefix_lens": prefix}
        _options.refuse("checkpoint_every_n_tokens is 0", state_checkpoints=states, **options)
        return
    if states is None or starts is None:
        raise ValueError("checkpoint_every_n_tokens needs state_checkpoints and checkpoint_cu_starts")
    batch.check_states("state_checkpoints", states, None, STATES, written=True)
    checks.tensor("checkpoint_cu_starts", starts, INDICES, batch.v.device)
    if pages is None or starts.shape != (batch.sequences,):
        checks.shape("checkpoint_cu_starts", starts, "N + 1", (batch.sequences + 1,))
    if pages is not None:
        checks.tensor("checkpoint_state_indices", pages, INDICES, batch.v.device)
        checks.rank("checkpoint_state_indices", pages, "checkpoints")
    if prefix is not None:
        batch.check_indices("prefix_lens", prefix)


def _aligned(batch: Batch, prefix_lens: Tensor) -> tuple[Batch, Tensor]:
    """A copy of the batch whose tiles start at absolute multiples of 64, and where each token went.

    Each sequence gets a lead of tokens that neither decay nor write.
    """
    batch.check_offsets()
    offsets, tokens = batch.cu_seqlens, batch.v.shape[1]
    assert offsets is not None
    offsets, rows = offsets.long(), torch.arange(tokens, device=offsets.device)
    leads = torch.where(offsets.diff() > 0, prefix_lens % TILE, 0)
    shifts = F.pad(leads.cumsum(0), (1, 0))
    places = rows + shifts[torch.searchsorted(offsets.contiguous(), rows, right=True).clamp(max=batch.sequences)]
    good = (offsets >= F.pad(offsets[:-1], (1, 0))) & (offsets <= tokens)  # or a shift could hide a fault

    def spread(x: Tensor, filler: float) -> Tensor:
        room = x.new_full((1, tokens + (TILE - 1) * batch.sequences, *x.shape[2:]), filler)
        return room.index_copy_(1, places, x.detach())

    gates = batch.gates
    no_decay = -torch.inf if gates.A_log is not None else 1.0 if gates.linear else 0.0
    inputs = (spread(batch.q, 0), spread(batch.k, 0), spread(batch.v, 0), spread(batch.g, no_decay))
    offsets = torch.where(good, offsets + shifts, -1)
    return Batch(*inputs, spread(batch.beta, 0), gates, batch.scale, batch.normalize, offsets), places
