"""`cp_context`: FLA's and FlashQLA's descriptions of a sharded batch, or an `isodelta.distributed.Context`."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isodelta._core import checks
from isodelta._delta import api
from isodelta._delta.call import GateForm
from isodelta.compat import _options
from isodelta.distributed import Context, delta, exchange


def apply(
    cp_context: Any,
    tokens: tuple[Any, Any, Any, Any, Any],
    options: tuple[GateForm, float | None, bool],
    states: tuple[Tensor | None, bool, bool],
    per_channel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The groups are the arguments of `api.apply`. The context supplies the offsets, and states have a row for each
    sequence or part of one that this rank holds."""
    context = _context(cp_context)
    if context is None:
        split_time = getattr(cp_context, "is_intra", False)
        return api.apply(*tokens, *options, cp_context.cu_seqlens, *states, per_channel, split_time)
    initial = states[0]
    if getattr(cp_context, "is_zigzag", False) and initial is not None:  # there FlashQLA takes one for each sequence
        checks.tensor("initial_state", initial, checks.FLOATS)
        initial = torch.cat((initial, initial))
    return delta.apply(*tokens, *options, context, initial, *states[1:], per_channel, True, by_piece=True)


@torch.enable_grad()
def gradients(
    cp_context: Any,
    tokens: tuple[Tensor, ...],
    initial: Tensor | None,
    scale: float,
    v_first: bool,
    d_out: Tensor,
    d_final: Tensor | None,
) -> list[Tensor | None]:
    """Of the tokens and the initial state, without normalisation. The forward runs again."""
    leaves = [x.detach().requires_grad_() for x in (*tokens, initial) if x is not None]
    q, k, v, g, beta, state = [*leaves, None][:6]
    results = apply(cp_context, (q, k, v, g, beta), (GateForm(), scale, False), (state, d_final is not None, v_first))
    pairs: list[Any] = [(x, d_x) for x, d_x in zip(results, (d_out, d_final), strict=True) if d_x is not None]
    return [*torch.autograd.grad([x for x, _ in pairs], leaves, [d_x for _, d_x in pairs]), None]


def offsets(cp_context: Any, like: Tensor) -> Tensor:
    """Of this rank's sequences and parts of sequences."""
    context = _context(cp_context)
    return cp_context.cu_seqlens if context is None else context.own_offsets(like)


def _context(cp_context: Any) -> Context | None:
    """None if it is for one rank."""
    if isinstance(cp_context, Context):
        if cp_context.by != "time":
            raise ValueError("cp_context is by heads; here it must be by time, or call isodelta.distributed itself")
        return cp_context
    if not all(hasattr(cp_context, name) for name in ("group", "cu_seqlens", "is_first_rank")):
        raise TypeError(
            f"cp_context is a {type(cp_context).__name__}; it must come from FLA's or FlashQLA's build_cp_context, "
            "or be an isodelta.distributed.Context"
        )
    if cp_context.group is None:
        return None
    counts = {name: getattr(cp_context, name, None) for name in ("pre_num_ranks_dev", "post_num_ranks_dev")}
    _options.refuse("cp_context is read on the host, so a graph cannot replay with another sharding", **counts)
    if not hasattr(cp_context, "_isodelta"):
        cp_context._isodelta = _translate(cp_context)
    return cp_context._isodelta


def _translate(peer: Any) -> Context:
    """A peer's context knows only its own rank's offsets, so the ranks pool them, once."""
    local = (peer.cu_seqlens if peer.cu_seqlens_cpu is None else peer.cu_seqlens_cpu).tolist()
    ranks = dist.get_world_size(peer.group)
    if getattr(peer, "is_zigzag", False):  # the early parts come first, each 1 / 2W of its sequence
        return Context([2 * ranks * x for x in local[: peer.num_docs + 1]], peer.group, layout="zigzag_per_sequence")

    layout = getattr(peer, "layout", "contiguous")
    begins = peer.is_first_by_part if layout == "zigzag" else (peer.is_first_rank,)
    size = local[-1] // len(begins)
    starts = [
        [x - i * size for x in local if i * size + (not first) <= x < (i + 1) * size] for i, first in enumerate(begins)
    ]
    facts = {"the layout of a new cp_context": layout, "the tokens in a part": size}
    messages = exchange.gather(peer.group, peer.cu_seqlens, facts | {"starts": starts})
    exchange.compare(messages, list(facts))
    parts = [
        *(x["starts"][0] for x in messages),
        *itertools.chain.from_iterable(x["starts"][1:] for x in messages[::-1]),
    ]
    whole = [i * size + x for i, part in enumerate(parts) for x in part]
    return Context([*whole, len(parts) * size], peer.group, layout="zigzag" if layout == "zigzag" else "contiguous")
