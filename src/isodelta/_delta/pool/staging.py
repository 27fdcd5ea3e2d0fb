"""Prefills that the kernels cannot serve in place: the rows concerned pass through temporary tensors."""

import dataclasses

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._delta import ops, validate
from isodelta._delta.call import Call

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def run(call: Call, out_rows: Tensor | None, restart: bool) -> None:
    """`ops.run`, and three things more.

    States may be fp8. With `out_rows`, token t of a packed batch goes to that row of `out`. With `restart`, a negative
    initial slot means a zero state and not "no request".
    """
    narrow = [x is not None and x.dtype in FP8 for x in (call.initial, call.final, call.checkpoints)]
    if out_rows is None and not restart and not any(narrow):
        ops.run(call)
        return
    if out_rows is not None:
        out_rows = torch.where(validate.live_rows(dataclasses.replace(call, initial_slots=None))[0], out_rows, -1)
    if checks.values_wanted(call.q):  # while the slots still have the caller's numbers
        live = call.initial_slots.clamp(min=0) if restart and call.initial_slots is not None else call.initial_slots
        validate.values(dataclasses.replace(call, initial_slots=live))
        if out_rows is not None:
            checks.slots("the output's rows", out_rows, call.out.shape[1], written=True)

    staged = dataclasses.replace(call)
    if call.initial is not None and (narrow[0] or restart):
        staged.initial, staged.initial_slots = _gather(call.initial, call.initial_slots)
        if restart and staged.initial_slots is not None:
            fresh = staged.initial_slots < 0
            staged.initial.masked_fill_(fresh.view(-1, 1, 1, 1), 0)
            staged.initial_slots = torch.where(fresh, _numbers(fresh), staged.initial_slots)
    # Targets are gathered too, so that a row which the kernels skip goes back as it was.
    if call.final is not None and narrow[1]:
        staged.final, staged.final_slots = _gather(call.final, call.final_slots)
    if call.checkpoints is not None and narrow[2]:
        staged.checkpoints, staged.checkpoint_rows = _gather(call.checkpoints, call.checkpoint_rows)
    if out_rows is not None:
        staged.out = call.v.new_empty(call.v.shape)

    ops.run(staged)

    if out_rows is not None:
        _scatter(call.out[0], out_rows, staged.out[0])
    for pool, slots, rows in (
        (call.final, call.final_slots, staged.final),
        (call.checkpoints, call.checkpoint_rows, staged.checkpoints),
    ):
        if pool is not None and rows is not None and rows is not pool:
            largest = torch.finfo(pool.dtype).max  # the conversion would not saturate
            _scatter(pool.view(torch.uint8), slots, rows.clamp_(-largest, largest).to(pool.dtype).view(torch.uint8))


def _numbers(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)


def _gather(pool: Tensor, slots: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A copy of the slots' rows, and slots for it that are negative or past its end just where `slots` are."""
    if slots is None:
        return pool.float(), None
    if len(pool):
        rows = pool[slots.clamp(0, len(pool) - 1)].float()
    else:
        rows = pool.new_empty((len(slots), *pool.shape[1:]), dtype=torch.float32)
    return rows, torch.where(slots < 0, -1, torch.where(slots < len(pool), _numbers(slots), len(slots)))


def _scatter(target: Tensor, slots: Tensor | None, rows: Tensor) -> None:
    """target[slots] = rows, skipping slots that are out of range.

    Dropping them would need a sync. So each repeats the first write in range or, if there is none, rewrites a row.
    """
    if slots is None:
        target.copy_(rows)
    elif len(target) and len(slots):
        wanted = (slots >= 0) & (slots < len(target))
        source = torch.where(wanted, _numbers(slots), wanted.int().argmax())
        slots = slots[source].clamp(0, len(target) - 1)
        target[slots] = torch.where(wanted.any(), rows[source], target[slots[:1]])
