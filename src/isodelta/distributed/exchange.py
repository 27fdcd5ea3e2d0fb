"""All that ranks say to each other."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isodelta.distributed.context import Context

Group = dist.ProcessGroup | None


# Agreeing on a call.


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def gather(group: Group, like: object, message: dict[str, Any]) -> list[dict[str, Any]]:
    """Each rank's message. On a stream of its own, so that the host does not wait for the kernels that are queued."""
    messages: list[Any] = [None] * dist.get_world_size(group)
    with torch.cuda.stream(_side_stream(like.get_device()) if isinstance(like, Tensor) and like.is_cuda else None):
        dist.all_gather_object(messages, message, group)
    return messages


def compare(messages: list[dict[str, Any]], names: Sequence[str]) -> None:
    for rank, message in enumerate(messages):
        if "error" in message:
            raise ValueError(f"on rank {rank}, {message['error']}")
    for rank, message in enumerate(messages):
        for name in names:
            if (value := message.get(name)) != (first := messages[0].get(name)):
                raise ValueError(f"{name} is {value} on rank {rank} and {first} on rank 0; the ranks must agree")


@contextlib.contextmanager
def agreement(context: Context, function: str, like: object) -> Iterator[dict[str, Any]]:
    """Inside, a call checks its arguments and describes them. If any rank fails or differs, then all raise."""
    if not isinstance(context, Context):
        raise TypeError(f"context is a {type(context).__name__}; it must be an isodelta.distributed.Context")
    facts = {"the function": function, "by": context.by, "the hash of the offsets and the layout": context.digest}
    on_gpu = isinstance(like, Tensor) and like.is_cuda
    if not context.check or (on_gpu and torch.cuda.is_current_stream_capturing()):
        yield facts
        return
    try:
        yield facts
    except (TypeError, ValueError) as error:
        gather(context.group, like, {"error": str(error)})
        raise
    compare(gather(context.group, like, facts), list(facts))


def describe(context: Context, tokens: dict[str, Tensor], others: dict[str, Tensor | None]) -> dict[str, str]:
    """All but the number of tokens, which is checked against the context."""
    facts = {}
    for name, x in (tokens | others).items():
        if x is None:
            facts[name] = "None"
            continue
        shape: list[Any] = list(x.shape)
        if name in tokens:
            if shape[:2] != [1, size := context.sizes[context.rank]]:
                raise ValueError(f"{name} has shape {shape}; it must begin [1, {size}], for this rank's tokens")
            shape[1] = "T"
        wanted = " with a gradient" * (x.requires_grad and torch.is_grad_enabled())
        facts[name] = f"{x.dtype} [{', '.join(map(str, shape))}] on {x.device.type}{wanted}"
    return facts


# Moving tensors.


def swap(group: Group, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """So many of x's rows go to each rank, and so many come from each."""
    result = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), list(received), list(sent), group)
    return result


def to_heads(context: Context, x: Tensor, rows: Sequence[int], heads: Sequence[int]) -> Tensor:
    """From [this rank's rows, all heads, ...] to [all rows, this rank's heads, ...], given each rank's counts."""
    buffer, blocks = x.new_empty(x.numel()) if len(x) > 1 else x.flatten(), _blocks(len(x), heads, x.shape[2:])
    if len(x) > 1 and x.numel():
        torch.split_with_sizes_copy(x, heads, 1, out=_parts(buffer, blocks))
    own = (heads[context.rank], *x.shape[2:])
    result = swap(context.group, buffer, [*map(math.prod, blocks)], [count * math.prod(own) for count in rows])
    return result.view(sum(rows), *own)


def to_rows(context: Context, x: Tensor, rows: Sequence[int], heads: Sequence[int]) -> Tensor:
    """The inverse of `to_heads`."""
    blocks = _blocks(rows[context.rank], heads, x.shape[2:])
    sent = [count * math.prod(x.shape[1:]) for count in rows]
    buffer = swap(context.group, x.flatten(), sent, [*map(math.prod, blocks)])
    if rows[context.rank] > 1:
        return torch.cat(_parts(buffer, blocks), 1)
    return buffer.view(rows[context.rank], sum(heads), *x.shape[2:])


def _parts(buffer: Tensor, blocks: list[tuple[int, ...]]) -> list[Tensor]:
    return [part.view(shape) for part, shape in zip(buffer.split([*map(math.prod, blocks)]), blocks, strict=True)]


def _blocks(rows: int, heads: Sequence[int], rest: Sequence[int]) -> list[tuple[int, ...]]:
    return [(rows, count, *rest) for count in heads]


class Trade(torch.autograd.Function):
    """Between [1, this rank's tokens, all heads, ...] and [1, the batch, this rank's heads, ...]. It only moves
    values, so its backward is the other direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, context: Context, heads: list[int], for_heads: bool) -> Tensor:
        ctx.back = (context, heads, not for_heads)
        order = context.order(x)
        if for_heads:
            x = to_heads(context, x[0], context.sizes, heads)
            x = x if order is None else x[order[0]]
        else:
            x = to_rows(context, x[0] if order is None else x[0, order[1]], context.sizes, heads)
        return x.unsqueeze(0).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Trade.apply(gradient, *ctx.back), None, None, None


def among_heads(x: Tensor, own: range, count: int) -> Tensor:
    """This rank's heads of some states, with zeros for the others."""
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 2) + (own.start, count - own.stop))
