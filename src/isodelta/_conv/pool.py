"""The convolution on an engine's plain pool of states. It has no gradient."""

from typing import cast

import torch
from torch import Tensor

from isodelta._conv import api, cpu, ops
from isodelta._conv.call import Call, Pool
from isodelta._core import checks, inplace, library, plans, rows
from isodelta._core.checks import FLOATS, INDICES

_TREE = ("retrieve_next_token", "retrieve_next_sibling", "retrieve_parent_token")


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, cu_seqlens: Tensor | None, pool: Pool,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """y for x [B, T, D], updating `pool`. `out` is like x, and may be x."""
    _check_forms(x, weight, api.check_inputs(x, weight, bias, cu_seqlens), pool)
    silu = api.is_silu(activation)
    fields = pool.states, pool.slots, pool.has_state, pool.accepted, pool.windows, pool.window_slots
    tree = pool.children, pool.siblings, pool.parents
    written = {"the pool of states": pool.states, "intermediate_conv_window": pool.windows, _TREE[2]: pool.parents}
    for name, target in (written | {"the output": out}).items():
        if target is not None:
            checks.writable(name, target)
    with torch.no_grad():
        if library.needs_dispatch(x, weight, bias, cu_seqlens, out, *fields, *tree):
            y = _operator(x, weight, bias, silu, cu_seqlens, fields[0], fields[1], pool.null_slot, *fields[2:], *tree)
        else:
            y = _run(Call(x, weight, bias, silu, cu_seqlens), pool, out)
        return y if out is None or y is out else out.copy_(y)


def _check_forms(x: Tensor, weight: Tensor, sequences: int, pool: Pool) -> None:
    device, (channels, width) = x.device, weight.shape
    checks.tensor("the pool of states", pool.states, FLOATS, device)
    shape = pool.states.shape
    if len(shape) != 3 or shape[1] != channels or shape[2] < width - 1 or (pool.slots is None and shape[0] < sequences):
        raise ValueError(
            f"the pool of states has shape {list(shape)}; it must be [slots, D, columns], with a slot for each "
            f"sequence, D = {channels} and at least {width - 1} columns"
        )
    for name, indices, dtypes in (
        ("the states' indices", pool.slots, INDICES),
        ("has_initial_state", pool.has_state, (torch.bool, *INDICES)),
        ("the accepted counts", pool.accepted, INDICES),
        ("intermediate_state_indices", pool.window_slots, INDICES),
    ):
        if indices is not None:
            checks.tensor(name, indices, dtypes, device)
            checks.shape(name, indices, "N", (sequences,))
    if pool.children is not None or pool.siblings is not None or pool.parents is not None:
        for name, links in zip(_TREE, (pool.children, pool.siblings, pool.parents), strict=True):
            checks.tensor(name, links, INDICES, device)
            checks.shape(name, cast(Tensor, links), "N, T", (sequences, x.shape[1]))
    if pool.windows is not None:
        checks.tensor("intermediate_conv_window", pool.windows, FLOATS, device)
        checks.tensor("intermediate_state_indices", pool.window_slots, INDICES)
        shape = pool.windows.shape
        if shape[2:] != (channels, width - 1) or shape[1] < x.shape[1]:
            raise ValueError(
                f"intermediate_conv_window has shape {list(shape)}; it must be [rows, at least {x.shape[1]}, "
                f"{channels}, {width - 1}]"
            )


def _check_values(call: Call, pool: Pool) -> None:
    tokens, lag, columns = call.x.shape[1], call.weight.shape[1] - 1, pool.states.shape[2]
    lengths = torch.full((call.sequences,), tokens, device=call.x.device)
    if call.cu_seqlens is not None:
        checks.offsets(call.cu_seqlens, tokens)
        lengths = call.cu_seqlens.diff()
    live = lengths > 0
    if pool.slots is not None:
        live &= (pool.slots >= 0) & (pool.slots != pool.null_slot)
        checks.slots("the states' indices", pool.slots.where(live, -1), len(pool.states), written=True)
    if pool.windows is not None and pool.window_slots is not None:
        checks.slots("intermediate_state_indices", pool.window_slots.where(live, -1), len(pool.windows), written=True)
    if pool.accepted is not None:
        most = columns - lag + 1
        for name, counts in (("accepted", pool.accepted), ("new", lengths)):
            for n, count in enumerate(counts.where(live, 1).tolist()):
                if not 1 <= count <= most:
                    raise ValueError(
                        f"sequence {n} has {count} {name} tokens; with {columns} columns of state it must have from 1 "
                        f"to {most}"
                    )


def _run(call: Call, pool: Pool, out: Tensor | None = None) -> Tensor:
    """The kernel can decode straight into `out`. With more tokens, one tile would overwrite the next one's history."""
    x, path = call.x, ops.path(call.x.is_cuda)
    if checks.values_wanted(x):
        _check_values(call, pool)
    decodes = path is not cpu and x.shape[1] == 1 and pool.windows is None
    y = out if out is not None and decodes and out.stride(2) == 1 else rows.fresh(x)
    plans.will_write(y, pool.states, pool.windows, pool.parents)
    path.forward_on_pool(call, pool, y)
    return y


_operator = inplace.define(
    "causal_conv1d_on_pool(Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? cu_seqlens, Tensor(a!) states,"
    " Tensor? slots, int null_slot, Tensor? has_state, Tensor? accepted, Tensor(b!)? windows, Tensor? window_slots,"
    " Tensor? children, Tensor? siblings, Tensor(c!)? parents) -> Tensor",
    lambda *arguments: _run(Call(*arguments[:5]), Pool(*arguments[5:])),
    lambda x, *rest: rows.fresh(x),
)
