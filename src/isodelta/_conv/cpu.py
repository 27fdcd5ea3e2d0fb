"""The convolution in PyTorch. Each product and sum is its own operation, so that every position rounds alike."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from isodelta._conv.call import Call, Pool
from isodelta._core.rows import fitting, pairwise_sum, sigmoid


def _pieces(call: Call, step: int) -> Iterator[tuple[slice, tuple[slice, slice]]]:
    """The sequences and their place in [B, T]. Those of a dense batch come `step` at a time."""
    if call.cu_seqlens is not None:
        for n, bounds in enumerate(itertools.pairwise(call.cu_seqlens.tolist())):
            yield slice(n, n + 1), (slice(None), slice(*bounds))
    else:
        for n in range(0, call.sequences, step):
            yield slice(n, n + step), (slice(n, n + step), slice(None))


def _extend(call: Call, x: Tensor, states: Tensor | None) -> Tensor:
    """[N, W - 1 + T, D] in fp32: the history, then x."""
    lag = call.weight.shape[1] - 1
    extended = x.new_empty((x.shape[0], lag + x.shape[1], x.shape[2]), dtype=torch.float32)
    extended[:, :lag] = 0 if states is None else states[..., :lag].mT.to(x.dtype)
    extended[:, lag:] = x
    return extended


def _convolve(extended: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    length = extended.shape[1] - len(taps) + 1
    total = torch.zeros_like(extended[:, :length]) if bias is None else bias.float().repeat(len(extended), length, 1)
    for i, tap in enumerate(taps):
        total += extended[:, i : i + length] * tap
    return total


def _taps(call: Call) -> Tensor:
    return call.weight.T.contiguous().float()


def _output(call: Call, extended: Tensor, taps: Tensor) -> Tensor:
    result = _convolve(extended, taps, call.bias)
    return result.mul_(sigmoid(result)) if call.silu else result


def forward(call: Call, initial: Tensor | None, y: Tensor, final: Tensor | None) -> None:
    if call.cu_seqlens is not None:
        y.zero_()
    (_, tokens, channels), taps = call.x.shape, _taps(call)
    step = fitting(channels)
    for sequences, place in _pieces(call, fitting(tokens * channels)):
        history = None if initial is None else initial[sequences]
        for x, out in zip(call.x[place].split(step, 1), y[place].split(step, 1), strict=True):
            extended = _extend(call, x, history)
            out.copy_(_output(call, extended, taps))
            history = extended[:, x.shape[1] :].mT
        if final is not None and history is not None:
            final[sequences] = history


def forward_on_pool(call: Call, pool: Pool, y: Tensor) -> None:
    y.zero_()
    lag, taps = call.weight.shape[1] - 1, _taps(call)
    for n, (_, place) in enumerate(_pieces(call, 1)):
        x, slot = call.x[place], n if pool.slots is None else int(pool.slots[n])
        length = x.shape[1]
        if slot < 0 or (pool.slots is not None and slot == pool.null_slot) or not length:
            continue
        skipped, kept = (0, lag) if pool.accepted is None else (int(pool.accepted[n]) - 1, lag - 1 + length)
        resumes = pool.has_state is None or bool(pool.has_state[n])
        extended = _extend(call, x, pool.states[slot : slot + 1, :, skipped:] if resumes else None)
        pool.states[slot, :, :kept] = extended[0, -kept:].T
        if pool.children is None or pool.siblings is None or pool.parents is None:
            y[place] = _output(call, extended, taps)
            windows = extended[0].unfold(0, lag, 1)[1:]
        else:
            paths = _paths(pool.children[n].tolist(), pool.siblings[n].tolist(), lag)
            y[n] = _output(call, extended[0, paths], taps)[:, 0]
            windows = extended[0, paths[:, 1:]].mT
            pool.parents[n] = (paths[:, -2] - lag).clamp(min=0)
        if pool.windows is not None and pool.window_slots is not None and (row := int(pool.window_slots[n])) >= 0:
            for token, window in enumerate(windows):  # one at a time, since engines pass views whose windows overlap
                pool.windows[row, token] = window


def _paths(children: list[int], siblings: list[int], lag: int) -> Tensor:
    """[T, W]: the window of each token of a tree, as rows of the extended sequence."""
    paths, parents = [list(range(lag + 1))], {children[0]: 0}
    for token in range(1, len(children)):
        parent = parents.get(token, 0)
        paths.append([*paths[parent][1:], lag + token])
        parents |= {children[token]: token, siblings[token]: parent}
    return torch.tensor(paths, device="cpu")


def backward(
    call: Call, initial: Tensor | None, dy: Tensor, dfinal: Tensor | None,
    dx: Tensor, dinitial: Tensor | None, dfilter: Tensor,
) -> None:  # fmt: skip
    """The filter's gradients are sums over all tokens, so here a block is some of the channels."""
    (batch, tokens, channels), pieces = call.x.shape, []
    step = max(fitting(batch * tokens if call.cu_seqlens is None else tokens // max(call.sequences, 1)), 64)
    for first in range(0, max(channels, 1), step):
        own = slice(first, first + step)
        bias = None if call.bias is None else call.bias[own]
        states = [None if y is None else y[:, own] for y in (initial, dfinal, dinitial)]
        part = dataclasses.replace(call, x=call.x[..., own], weight=call.weight[own], bias=bias)
        pieces.append(_backward_channels(part, dy[..., own], dx[..., own], *states))
    sums = torch.cat(pieces, 1)
    dfilter.copy_(torch.cat([sums[:-1].T.flatten(), sums[-1]])[: len(dfilter)])


def _backward_channels(
    call: Call, dy: Tensor, dx: Tensor, initial: Tensor | None, dfinal: Tensor | None, dinitial: Tensor | None
) -> Tensor:
    """Returns [W + 1, D]: the gradients of the taps and, last, of the bias."""
    taps = _taps(call)
    lag, channels = len(taps) - 1, taps.shape[1]
    dfilter = taps.new_zeros(lag + 2, channels)
    dx.zero_()
    for sequences, place in _pieces(call, max(call.sequences, 1)):
        extended = _extend(call, call.x[place], None if initial is None else initial[sequences])
        gradient = dy[place].contiguous().float()
        if call.silu:
            before = _convolve(extended, taps, call.bias)
            gradient = gradient * sigmoid(before) * (1 + before * sigmoid(-before))
        for i, total in enumerate(dfilter):
            terms = gradient * extended[:, i : i + gradient.shape[1]] if i <= lag else gradient
            total += pairwise_sum(terms.flatten(0, 1).T)[:, 0]
        dextended = _convolve(torch.nn.functional.pad(gradient, (0, 0, lag, lag)), taps.flip(0), None)
        if dfinal is not None:
            dextended[:, -lag:] += dfinal[sequences].mT
        dx[place] = dextended[:, lag:]
        if dinitial is not None:
            dinitial[sequences] = dextended[:, :lag].mT
    return dfilter
