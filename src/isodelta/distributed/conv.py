"""The causal convolution over a sharded batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from isodelta._conv import api
from isodelta._core import checks
from isodelta.distributed import exchange
from isodelta.distributed.context import Context, Piece, evenly
from isodelta.distributed.exchange import Trade


@torch._disable_dynamo
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    context: Context,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`isodelta.causal_conv1d` on this rank's tokens, x [1, T, D]. The output has one device's bits in both forms.

    By time, a rank fetches the W - 1 inputs before each of its pieces. By heads, it takes some of the channels.
    """
    with exchange.agreement(context, "causal_conv1d", x) as facts:
        api.check_inputs(x, weight, bias, None)
        checks.flag("output_final_state", output_final_state)
        if initial_state is not None:
            checks.tensor("initial_state", initial_state, checks.FLOATS, x.device)
            shape = (context.sequences, x.shape[2], weight.shape[1] - 1)
            checks.shape("initial_state", initial_state, "N, D, W - 1", shape)
        facts |= exchange.describe(context, {"x": x}, {"weight": weight, "bias": bias, "initial_state": initial_state})
        facts |= {"the activation's use": api.is_silu(activation), "output_final_state": output_final_state}
    options: dict[str, Any] = {"activation": activation, "output_final_state": output_final_state}

    if context.by == "heads":
        shares = evenly(x.shape[2], context.ranks)
        own, counts = shares[context.rank], [*map(len, shares)]
        channels = slice(own.start, own.stop)
        y, final = api.causal_conv1d(
            Trade.apply(x, context, counts, True),
            weight[channels],
            None if bias is None else bias[channels],
            cu_seqlens=context.indices(context.offsets, x, torch.int32),
            initial_state=None if initial_state is None else initial_state[:, channels],
            **options,
        )
        y = Trade.apply(y, context, counts, False)
        return y, None if final is None else exchange.among_heads(final, own, x.shape[2])

    pieces, depth = context.pieces[context.rank], weight.shape[1] - 1
    route = context.once(depth, lambda: _route(context, depth))
    x, fetched = _Fetch.apply(x, context, route)
    before = x.new_zeros(1, x.shape[2]) if initial_state is None else initial_state.mT.flatten(0, 1)
    rows = (row if initial_state is not None else min(row, len(fetched)) for row in route.histories)
    history = (
        torch.cat((fetched.float(), before.float()))[context.indices(rows, x)].view(len(pieces), depth, x.shape[2]).mT
    )
    offsets = context.own_offsets(x)
    y, final = api.causal_conv1d(x, weight, bias, cu_seqlens=offsets, initial_state=history, **options)
    return y, None if final is None else context.whole_states(final)


class _Route(NamedTuple):
    rows: list[int]  # of x, to be sent
    sent: list[int]  # to each rank
    received: list[int]
    histories: list[int]  # for each piece, W - 1 of the received rows, which the initial states' rows follow


def _route(context: Context, depth: int) -> _Route:
    """A history can reach back through several short pieces, and into the initial state."""
    outgoing: list[list[int]] = [[] for _ in context.pieces]
    incoming: list[list[tuple[Piece, int]]] = [[] for _ in context.pieces]
    for chain in context.chains:
        for i, piece in enumerate(chain):
            for source in chain[max(i - depth, 0) : i]:
                for position in range(max(source.position, piece.position - depth), source.position + source.length):
                    if source.rank == context.rank:
                        outgoing[piece.rank].append(source.row + position - source.position)
                    if piece.rank == context.rank:
                        incoming[source.rank].append((piece, position))
    arrivals = {key: row for row, key in enumerate(key for keys in incoming for key in keys)}
    histories = [
        arrivals[piece, position] if position >= 0 else len(arrivals) + (piece.sequence + 1) * depth + position
        for piece in context.pieces[context.rank]
        for position in range(piece.position - depth, piece.position)
    ]
    return _Route([row for rows in outgoing for row in rows], [*map(len, outgoing)], [*map(len, incoming)], histories)


class _Fetch(torch.autograd.Function):
    """x itself passes through, so that every rank's backward comes here, and adds to just a few rows of dx."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, context: Context, route: _Route) -> tuple[Tensor, Tensor]:
        ctx.group, ctx.route, ctx.rows = context.group, route, context.indices(route.rows, x)
        return x, exchange.swap(context.group, x[0, ctx.rows], route.sent, route.received)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_x: Tensor, d_fetched: Tensor) -> tuple[Tensor | None, ...]:
        d_rows = exchange.swap(ctx.group, d_fetched, ctx.route.received, ctx.route.sent)
        d_x[0].index_put_((ctx.rows,), d_rows, accumulate=True)  # which sorts, where `index_add_` uses atomics
        return d_x, None, None
