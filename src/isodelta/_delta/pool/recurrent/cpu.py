"""The recurrence in PyTorch, one sequence at a time.

A matrix product's rounding would depend on the number of heads, so there are only elementwise steps and row sums.
"""

import torch
from torch import Tensor

from isodelta._delta import cpu
from isodelta._delta.call import EPSILON
from isodelta._delta.pool.recurrent.steps import Steps


def forward(steps: Steps) -> None:
    """`steps` comes from `check_values`."""
    with torch.inference_mode():
        for sequence in cpu.requests(steps, steps.out):
            _run(steps, sequence)


def _fresh(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _slot(table: Tensor | None, n: int) -> int:
    return n if table is None else int(table[n])


def _run(steps: Steps, sequence: cpu.Sequence) -> None:
    n, row, start, length = sequence
    tokens = (row, slice(start, start + length))
    q, k, v = (_fresh(x[tokens]) for x in (steps.q, steps.k, steps.v))
    if steps.normalize:
        q, k = (x / (x * x).sum(2, keepdim=True).add_(EPSILON).sqrt_() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q * steps.scale, k))
    decay, beta = _gates(steps, steps.g[tokens], steps.beta[tokens])

    if steps.initial is None:
        state = v.new_zeros((*v.shape[1:], k.shape[3]))  # [HV, V, K]
    else:
        state = _fresh(steps.initial[_slot(steps.initial_slots, n)].mT)
    for t in range(length):
        if steps.parents is not None and t > 0:
            parent = _snapshot(steps, sequence, int(steps.parents[n, t]))
            assert parent is not None
            state = _fresh(parent.mT)
        state *= decay[t, :, None]
        state += (beta[t] * (v[t] - (state * k[t]).sum(2)))[:, :, None] * k[t]
        steps.out[row, start + t] = (state * q[t]).sum(2)
        if (snapshot := _snapshot(steps, sequence, t)) is not None:
            snapshot.copy_(state.mT)
    if steps.final is not None and (slot := _slot(steps.final_slots, n)) >= 0:
        steps.final[slot] = state.mT


def _gates(steps: Steps, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The decay [T, HV, 1 or K] and the strength [T, HV, 1]."""
    decay = cpu.log_decay(g, steps.gates, steps.per_channel).contiguous().exp().float()
    strength = cpu.strength(beta[:, :, None], steps.gates).float()
    strength = strength.to(beta.dtype).float() if steps.round_beta else strength
    return decay if steps.per_channel else decay[:, :, None], strength


def _snapshot(steps: Steps, sequence: cpu.Sequence, t: int) -> Tensor | None:
    if steps.snapshots is None:
        return None
    if steps.snapshots.ndim == 5:
        slot = _slot(steps.snapshot_slots, sequence.number)
        return steps.snapshots[slot, t] if slot >= 0 else None
    if steps.snapshot_slots is None:
        return steps.snapshots[sequence.row * steps.q.shape[1] + sequence.start + t]
    slot = int(steps.snapshot_slots[sequence.number, t])
    return steps.snapshots[slot] if slot >= 0 else None
