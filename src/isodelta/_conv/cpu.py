"""The convolution in PyTorch. Each product and sum is its own operation, so that every position rounds alike."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from isodelta._conv.call import Call, Pool
from isodelta._core.rows import pairwise_sum, sigmoid


def _pieces(call: Call, each: bool = False) -> Iterator[tuple[slice, tuple[slice, slice]]]:
    """The sequences and their place in [B, T]: a dense batch at once, unless `each`."""
    if call.cu_seqlens is not None:
        for n, bounds in enumerate(itertools.pairwise(call.cu_seqlens.tolist())):
            yield slice(n, n + 1), (slice(None), slice(*bounds))
    else:
        for batch in [slice(n, n + 1) for n in range(call.sequences)] if each else [slice(None)]:
            yield batch, (batch, slice(None))


def _extend(call: Call, x: Tensor, states: Tensor | None, sequences: slice) -> Tensor:
    """[N, W - 1 + T, D] in fp32: the history, then x."""
    lag = call.weight.shape[1] - 1
    extended = x.new_empty((x.shape[0], lag + x.shape[1], x.shape[2]), dtype=torch.float32)
    extended[:, :lag] = 0 if states is None else states[sequences, :, :lag].mT.to(x.dtype)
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


def _output(call: Call, extended: Tensor) -> Tensor:
    result = _convolve(extended, _taps(call), call.bias)
    return result * sigmoid(result) if call.silu else result


def forward(call: Call, initial: Tensor | None, y: Tensor, final: Tensor | None) -> None:
    if call.cu_seqlens is not None:
        y.zero_()
    for sequences, place in _pieces(call):
        extended = _extend(call, call.x[place], initial, sequences)
        y[place] = _output(call, extended)
        if final is not None:
            final[sequences] = extended[:, -final.shape[2] :].mT


def forward_on_pool(call: Call, pool: Pool, y: Tensor) -> None:
    y.zero_()
    lag = call.weight.shape[1] - 1
    for n, (_, place) in enumerate(_pieces(call, each=True)):
        x, slot = call.x[place], n if pool.slots is None else int(pool.slots[n])
        length = x.shape[1]
        if slot < 0 or (pool.slots is not None and slot == pool.null_slot) or not length:
            continue
        skipped, kept = (0, lag) if pool.accepted is None else (int(pool.accepted[n]) - 1, lag - 1 + length)
        resumes = pool.has_state is None or bool(pool.has_state[n])
        extended = _extend(call, x, pool.states[..., skipped:] if resumes else None, slice(slot, slot + 1))
        pool.states[slot, :, :kept] = extended[0, -kept:].T
        if pool.children is None or pool.siblings is None or pool.parents is None:
            y[place] = _output(call, extended)
            windows = extended[0].unfold(0, lag, 1)[1:]
        else:
            paths = _paths(pool.children[n].tolist(), pool.siblings[n].tolist(), lag)
            y[n] = _output(call, extended[0, paths])[:, 0]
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
    return torch.tensor(paths)


def backward(
    call: Call, initial: Tensor | None, dy: Tensor, dfinal: Tensor | None, dx: Tensor, dinitial: Tensor | None
) -> Tensor:
    """Returns [W + 1, D] in fp32: the gradients of the taps and, last, of the bias."""
    taps = _taps(call)
    lag, channels = len(taps) - 1, taps.shape[1]
    dfilter = taps.new_zeros(lag + 2, channels)
    dx.zero_()
    for sequences, place in _pieces(call):
        extended, gradient = _extend(call, call.x[place], initial, sequences), dy[place].contiguous().float()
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
