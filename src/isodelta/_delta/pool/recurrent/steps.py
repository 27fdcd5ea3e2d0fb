"""One recurrent call, and the checks of its values."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._delta import validate
from isodelta._delta.call import Call


@dataclass(slots=True)
class Steps(Call):
    """A `Call` without checkpoints. The state stays in fp32 from its load to the end, and only stores round it.

    `out` may have any float dtype. Slots below `first_slot` count as negative. `round_beta` rounds the strength to
    beta's dtype.

    With `accepted`, `initial_slots` is [N, columns] and sequence n starts from column `accepted[n] - 1`.

    The state after token t of sequence n goes to `snapshots`:

        snapshots          snapshot_slots    place
        [rows, steps, ...] [N] or None       [snapshot_slots[n] or n, t]
        [slots, ...]       [N, steps]        [snapshot_slots[n, t]]
        [B * T, ...]       None              the token's own row

    A negative slot skips that write. With `parents` [N, steps], which needs the first form, each token t > 0 starts
    from the snapshot of token `parents[n, t]`.

    More faults, each giving NaN rows and no write: a count outside the columns, a snapshot's slot past the end, more
    tokens than steps, and a parent that is not an earlier token or has no snapshot.
    """

    snapshots: Tensor | None = None
    snapshot_slots: Tensor | None = None
    accepted: Tensor | None = None
    parents: Tensor | None = None
    first_slot: int = 0
    round_beta: bool = False

    @property
    def capacity(self) -> int:
        """The most tokens that a sequence may have."""
        room = self.q.shape[1]
        if self.snapshots is not None and self.snapshots.ndim == 5:
            room = min(room, self.snapshots.shape[1])
        for table in (self.snapshot_slots, self.parents):
            if table is not None and table.ndim == 2:
                room = min(room, table.shape[1])
        return room


def check_values(steps: Steps) -> Steps:
    """Raise on any fault. Returns the same call with one initial slot for each sequence, and slots from zero."""
    steps = _plain(steps)
    validate.values(steps)
    lengths = [steps.q.shape[1]] * steps.sequences if steps.cu_seqlens is None else steps.cu_seqlens.diff().tolist()
    if steps.initial_slots is not None:
        lengths = [0 if slot < 0 else n for slot, n in zip(steps.initial_slots.tolist(), lengths, strict=True)]
    for n, length in enumerate(lengths):
        if length > steps.capacity:
            raise ValueError(f"sequence {n} has {length} tokens; its per-token buffers have room for {steps.capacity}")
    if steps.snapshots is not None and steps.snapshot_slots is not None:
        slots = steps.snapshot_slots[:, None] if steps.snapshot_slots.ndim == 1 else steps.snapshot_slots
        used = torch.arange(slots.shape[1], device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
        slots = torch.where(used, slots[: len(lengths)].cpu(), -1)
        checks.slots("the per-token states' slots", slots, len(steps.snapshots), written=True)
        _check_reads(steps, steps.snapshots, slots)
    if steps.final is not None and steps.final_slots is not None:
        _check_reads(steps, steps.final, steps.final_slots[:, None])
    if steps.parents is not None:
        for n, (length, parents) in enumerate(zip(lengths, steps.parents.tolist(), strict=False)):
            if length > 1 and steps.snapshot_slots is not None and steps.snapshot_slots[n] < 0:
                raise ValueError(f"sequence {n} is a tree of drafts, so it needs a row for its per-token states")
            for t in range(1, length):
                if not 0 <= parents[t] < t:
                    raise ValueError(
                        f"token {t} of sequence {n} has parent {parents[t]}; it must be an earlier token, "
                        f"from 0 to {t - 1}"
                    )
    return steps


def _check_reads(steps: Steps, pool: Tensor, written: Tensor) -> None:
    """Sequences run in any order, so none may start from a slot that another writes. `written` is [N, slots]."""
    if steps.initial is None or steps.initial_slots is None or not steps.initial.is_set_to(pool):
        return
    reads = steps.initial_slots.tolist()
    writers = {slot: n for n, slots in enumerate(written.tolist()) for slot in slots if min(slot, reads[n]) >= 0}
    for n, slot in enumerate(reads):
        if writers.get(slot, n) != n:
            raise ValueError(
                f"sequence {n} starts from slot {slot}, which sequence {writers[slot]} writes; a call must not read a "
                "slot that it writes for another sequence"
            )


def _plain(steps: Steps) -> Steps:
    initial = steps.initial_slots
    if initial is not None and steps.accepted is not None:
        for n, count in enumerate(steps.accepted.tolist()):
            if not 1 <= count <= initial.shape[1]:
                raise ValueError(f"num_accepted_tokens[{n}] is {count}; it must be from 1 to {initial.shape[1]}")
        initial = initial.gather(1, steps.accepted[:, None].long() - 1)[:, 0]
    initial, final, snapshot = (
        x if x is None else torch.where(x < steps.first_slot, -1, x)
        for x in (initial, steps.final_slots, steps.snapshot_slots)
    )
    return dataclasses.replace(
        steps, initial_slots=initial, final_slots=final, snapshot_slots=snapshot, accepted=None, first_slot=0
    )
