"""The delta rule's checks: of forms before every call, and of values where they are wanted."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from isodelta._core import checks
from isodelta._core.checks import FLOATS
from isodelta._delta.call import TILE, Call, GateForm

MAX_KEY_DIM, MAX_VALUE_DIM = 256, 512


def tokens(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, per_channel: bool = False
) -> int:
    """Check the per-token inputs, and return the number of sequences."""
    checks.tensor("q", q, FLOATS)
    device, dtype = q.device, (q.dtype,)
    checks.tensor("k", k, dtype, device)
    checks.tensor("v", v, dtype, device)
    checks.tensor("g", g, FLOATS, device)
    checks.tensor("beta", beta, FLOATS, device)
    checks.rank("q", q, "B, T, H, K")
    checks.rank("v", v, "B, T, HV, V")
    batch, length, heads, key_dim = q.shape
    _, _, v_heads, value_dim = v.shape
    checks.shape("k", k, "B, T, H, K", (batch, length, heads, key_dim))
    checks.shape("v", v, "B, T, HV, V", (batch, length, v_heads, value_dim))
    if per_channel:
        checks.shape("g", g, "B, T, HV, K", (batch, length, v_heads, key_dim))
    else:
        checks.shape("g", g, "B, T, HV", (batch, length, v_heads))
    checks.shape("beta", beta, "B, T, HV", (batch, length, v_heads))
    if heads == 0 or v_heads == 0 or v_heads % heads:
        raise ValueError(f"v has {v_heads} heads; it must have a positive multiple of the {heads} heads of q and k")
    if not 0 < key_dim <= MAX_KEY_DIM:
        raise ValueError(f"q and k have head size {key_dim}; it must be from 1 to {MAX_KEY_DIM}")
    if not 0 < value_dim <= MAX_VALUE_DIM:
        raise ValueError(f"v has head size {value_dim}; it must be from 1 to {MAX_VALUE_DIM}")
    return checks.packing(cu_seqlens, batch, device)


def state(
    name: str, x: Tensor, k: Tensor, v: Tensor, rows: int | None, v_first: bool, dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    """A state for each of `rows` sequences or, with None, a pool of any size."""
    checks.tensor(name, x, dtypes, k.device)
    key_dim, (_, _, v_heads, value_dim) = k.shape[3], v.shape
    axes, sizes = ("N, HV, V, K", (value_dim, key_dim)) if v_first else ("N, HV, K, V", (key_dim, value_dim))
    checks.rank(name, x, axes)
    checks.shape(name, x, axes, (x.shape[0] if rows is None else rows, v_heads, *sizes))


def gates(form: GateForm, v: Tensor, channels: int | None = None) -> GateForm:
    """`channels` is K where each has a decay. Models then keep dt_bias as [HV * K], and the result has it [HV, K]."""
    v_heads = v.shape[2]
    if form.A_log is not None:
        checks.tensor("A_log", form.A_log, FLOATS, v.device)
        checks.shape("A_log", form.A_log, "HV", (v_heads,))
    if form.dt_bias is not None:
        checks.tensor("dt_bias", form.dt_bias, FLOATS, v.device)
        if channels is None:
            checks.shape("dt_bias", form.dt_bias, "HV", (v_heads,))
        elif form.dt_bias.ndim == 2:
            checks.shape("dt_bias", form.dt_bias, "HV, K", (v_heads, channels))
        else:
            checks.shape("dt_bias", form.dt_bias, "HV * K", (v_heads * channels,))
            bias = form.dt_bias.view(v_heads, channels)
            form = GateForm(form.A_log, bias, form.lower_bound, form.beta_scale, form.linear)
    if form.beta_scale is not None and not 0 <= checks.number("beta_scale", form.beta_scale) <= 2:
        raise ValueError(f"beta_scale is {form.beta_scale}; it must be from 0 to 2, or the rule diverges")
    if form.lower_bound is not None and checks.number("lower_bound", form.lower_bound) > 0:
        raise ValueError(f"lower_bound is {form.lower_bound}; it bounds a log decay, so it must be at most 0")
    return form


def values(call: Call) -> None:
    """Faults in the inputs' values, found before anything is written."""
    if call.cu_seqlens is not None:
        checks.offsets(call.cu_seqlens, call.q.shape[1])
    if call.initial is not None and call.initial_slots is not None:
        checks.slots("the initial state's slots", call.initial_slots, len(call.initial), written=False)
    if call.final is not None and call.final_slots is not None:
        slots = call.final_slots
        if call.initial_slots is not None:
            slots = torch.where(call.initial_slots < 0, -1, slots)
        checks.slots("the final state's slots", slots, len(call.final), written=True)
    if call.g.numel() == 0:
        return
    if call.gates.A_log is None and (call.gates.linear or not call.g.max().item() <= 0):  # picking rows is slow
        g = call.g[live_rows(call)]
        if call.gates.linear and (wrong := g[(g < 0) | (g > 1)]).numel():
            raise ValueError(
                f"g holds {wrong[0]:.4g}; here it is a linear decay, exp(log decay), so it must be in [0, 1]"
            )
        if not call.gates.linear and (wrong := g[g > 0]).numel():
            raise ValueError(f"g holds {wrong[0]:.4g}; it is a log decay, so it must be at most 0")
    if call.gates.beta_scale is None:
        least, most = (x.item() for x in call.beta.aminmax())
        limit = 2 if call.normalize else math.inf  # short keys allow more; see `divergence`
        if not 0 <= least <= most <= limit:
            beta = call.beta[live_rows(call)]
            if (wrong := beta[(beta < 0) | (beta > limit)]).numel():
                raise ValueError(
                    f"beta holds {wrong[0]:.4g}; it is a write strength, not a logit, so it must be from 0 to 2"
                )


def checkpoints(call: Call, table: list[int], count: int, requests: Tensor | None) -> None:
    """The paths drop a state whose row is past `count`. Negative `requests` are padding. See `Call` for the table."""
    batch, length = call.q.shape[:2]
    if call.cu_seqlens is not None:
        checks.offsets(call.cu_seqlens, length)
    offsets = [n * length for n in range(batch + 1)] if call.cu_seqlens is None else call.cu_seqlens.tolist()
    slots = [0] * call.sequences if requests is None else requests.tolist()
    seen = set()
    for n, (start, stop) in enumerate(itertools.pairwise(offsets)):
        for tile in range((stop - start) // TILE + 1 if slots[n] >= 0 else 0):
            if (row := table[start // TILE + n + tile]) >= count or (row >= 0 and row in seen):
                needed = f"be below the number of rows, {count}" if row >= count else "not be another checkpoint's"
                raise ValueError(
                    f"sequence {n}'s checkpoint at token {tile * TILE} goes to row {row}; it must {needed}"
                )
            seen.add(row)


def divergence(call: Call) -> None:
    """After a call: if unnormalised keys made the result overflow, say so."""
    if call.normalize:
        return
    fresh = [call.out] if call.final is None or call.final_slots is not None else [call.out, call.final]
    if all(x.isfinite().all() for x in fresh):
        return
    live = live_rows(call)
    beta = call.beta[live].float()
    if call.gates.beta_scale is not None:
        beta = call.gates.beta_scale * beta.sigmoid()
    squares = call.k[live].float().square().sum(-1)
    gain = (beta * squares.repeat_interleave(beta.shape[1] // squares.shape[1], 1)).nan_to_num(0, 0)
    if gain.numel() and (worst := gain.max()) > 2.05:  # leaves room for unit keys that were rounded to bf16
        raise ValueError(
            f"the result is not finite because the keys k are not normalised: beta * |k|^2 reaches {worst:.4g}, and "
            "the rule diverges above 2. Turn normalisation on, or normalise k first"
        )


def live_rows(call: Call) -> Tensor:
    """[B, T]: the rows that belong to a request. The others may hold anything."""
    batch, length = call.g.shape[:2]
    device = call.g.device
    wanted = torch.ones(call.sequences, dtype=torch.bool, device=device)
    if call.initial_slots is not None:
        wanted = call.initial_slots >= 0
    if call.cu_seqlens is None:
        return wanted[:, None].expand(batch, length)
    owner = torch.bucketize(torch.arange(length, device=device), call.cu_seqlens.contiguous(), right=True)
    return torch.nn.functional.pad(wanted, (1, 1))[owner][None]
