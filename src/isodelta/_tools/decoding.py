"""Each library's decode step, bound to one workload: a token for each sequence, or drafts for it to verify.

Successive calls walk through a pool that is much larger than L2, and the gates are fused, as an engine has them.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import isodelta
from isodelta._delta.call import TILE
from isodelta._tools.contenders import OURS, Bound
from isodelta._tools.workloads import Prefill

SLOTS, MOST_CALLS = 512, 128
HEADS, BATCHES = [(16, 32)], [f"{n}x{tokens}" for tokens in (1, 4) for n in (1, 8, 32, 128, 256)]
UNTUNED_BATCHES = ["3x1", "17x1", "65x1", "5x2", "17x3", "40x7"]


@dataclass
class Decode:
    """Slot 0 holds the first sequence's state and nothing else."""

    w: Prefill
    tokens: tuple[Tensor, ...]  # q, k, v and the gates' logits, each [N, T, ...]
    A_log: Tensor
    dt_bias: Tensor
    calls: int  # that it takes to walk through the pool

    @property
    def slots(self) -> Tensor:
        return torch.arange(self.calls * len(self.w.lengths), dtype=torch.int32, device=self.w.q.device)

    def in_turn(self, *per_slot: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return itertools.cycle(zip(*(x.chunk(self.calls) for x in per_slot), strict=True))


def decode(w: Prefill) -> Decode:
    """`w` gets the gates that the logits stand for."""
    a, b = (torch.randn_like(x, dtype=w.q.dtype) for x in (w.g, w.beta))
    A_log, dt_bias = torch.full_like(w.beta[0, 0], -3.0), torch.zeros_like(w.g[0, 0])
    w.g, w.beta = -A_log[0].exp() * F.softplus(a.float()), b.float().sigmoid()
    tokens = tuple(x[0].unflatten(0, (len(w.lengths), -1)) for x in (w.q, w.k, w.v, a, b))
    return Decode(w, tokens, A_log, dt_bias, min(-(-SLOTS // len(w.lengths)), MOST_CALLS) if w.q.is_cuda else 1)


def _isodelta(d: Decode) -> Bound:
    """Each 64 slots stand at all the positions of a tile, in a random order, and accept from one to all drafts."""
    (q, _, v, *_), slots, count = d.tokens, d.slots, d.w.lengths[0]
    drafts, gates = count * (count > 1), isodelta.Gates(d.A_log, d.dt_bias)
    sizes = q.shape[2], v.shape[2], q.shape[3], v.shape[3]
    cache = isodelta.StateCache(
        len(slots), *sizes, dtype=q.dtype, device=q.device, rule=d.w.rule, max_drafts=max(drafts, 8)
    )
    extend: Callable[..., Tensor] = functools.partial(cache.extend, gates=gates, normalize_qk=d.w.normalize)
    cache.load(slots[:1], d.w.state[:1])
    for group in slots[1:].split(TILE) if len(slots) > 1 else ():
        offsets = F.pad(torch.randperm(TILE)[: len(group)].cumsum(0), (1, 0))
        rows = torch.arange(int(offsets[-1]), device=q.device) % d.w.q.shape[1]
        extend(*(x.flatten(0, 1)[None, rows] for x in d.tokens), group, cu_seqlens=offsets.to(slots))
    turns = d.in_turn(slots, slots % count + 1)

    def call() -> Tensor:
        chosen, accepted = next(turns)
        out = extend(*d.tokens, chosen, drafts=drafts)
        if drafts:
            cache.commit(chosen, accepted)
        return out

    return call


def _flashinfer(d: Decode) -> Bound:
    """On fp32 states. To verify, it writes the state after each draft. Copying back the accepted one is not timed."""
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose, gated_delta_rule_mtp

    q, k, v, a, b = d.tokens
    turns = itertools.cycle([x.clone() for x in d.slots.chunk(d.calls)])  # it refuses a slice that is not aligned
    pool = d.w.state.mT.repeat(d.calls, 1, 1, 1).contiguous()
    common = {"initial_state": pool, "A_log": d.A_log, "a": a, "dt_bias": d.dt_bias, "b": b}
    if q.shape[1] == 1:
        step = functools.partial(gated_delta_rule_decode_pretranspose, state=None)
    else:
        states = pool.new_empty(*q.shape[:2], *pool.shape[1:])
        step = functools.partial(gated_delta_rule_mtp, intermediate_states_buffer=states, disable_state_update=True)
    return lambda: step(q, k, v, **common, initial_state_indices=next(turns), use_qk_l2norm=d.w.normalize)[0]


def _fla(d: Decode) -> Bound:
    """On fp32 states with V first, its faster layout. It writes only the state after the last draft."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
    from fla.ops.kda import fused_recurrent_kda

    q, k, v, a, b = d.tokens
    turns = d.in_turn(d.w.state.mT.repeat(d.calls, 1, 1, 1).contiguous())
    step = functools.partial(
        fused_recurrent_kda if d.w.rule == "kda" else fused_recurrent_gated_delta_rule,
        A_log=d.A_log,
        dt_bias=d.dt_bias.flatten(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=d.w.normalize,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
    )
    return lambda: step(q, k, v, a, beta=b, initial_state=next(turns)[0])[0]


DECODERS: dict[str, Callable[[Decode], Bound]] = {OURS: _isodelta, "flashinfer": _flashinfer, "fla": _fla}
