"""The delta rule's backward in chunked PyTorch, under the same rules as `cpu`.

With X the inverse, U = X diag(beta) R what a chunk writes, e = exp(G), f = exp(G_last - G) and dS the gradient of the
state that leaves the chunk:

    Z = X^T (diag(f) k dS + scores^T dO);    dv = diag(beta) Z
    dS <- e_last dS + q^T diag(e) dO - k^T diag(e) dv
    B = lower(dO U^T) * D;    H = -strict_lower(dv U^T) * D
    dq = diag(e) dO S^T + B k;    dk = diag(f) U dS^T - diag(e) dv S^T + B^T q + (H + H^T) k
"""

from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._core.rows import plain_fp32
from isodelta._delta import cpu, cpu_channels
from isodelta._delta.call import Call
from isodelta._delta.cpu import CHUNK, Window, product
from isodelta._delta.grads import Grads

_SPAN = 8  # chunks in a window, at least: one state is kept for each window, and the rest are recomputed


def backward(call: Call, grads: Grads) -> None:
    with torch.inference_mode(), plain_fp32():
        for group in cpu.groups(call, cpu.requests(call, *grads[:5])):
            state, starts = cpu.load_states(call, group, call.initial), []
            for window in cpu.windows(call, group, _SPAN):
                starts.append((window, state[: len(window.sequences)].clone()))
                if window.chunks.stop * CHUNK < group[0].length:
                    _replay(cpu.chunks_of(cpu.measure(call, window), window), window.load(call.v), state)
            d_state = cpu.load_states(call, group, call.final)
            while starts:
                _run_window(call, grads, *starts.pop(), d_state)
            if grads.initial is not None:
                cpu.write_states(grads.initial, [s.number for s in group], d_state)


def rewind(call: Call, d_initial: Tensor) -> None:
    """Only the initial state's gradient."""
    with torch.inference_mode(), plain_fp32():
        for group in cpu.groups(call, cpu.requests(call)):
            d_state = cpu.load_states(call, group, call.final)
            for window in reversed([*cpu.windows(call, group)]):
                terms = cpu.measure(call, window)
                _rewind(cpu.chunks_of(terms, window), terms, window.load(call.out), d_state)
            cpu.write_states(d_initial, [s.number for s in group], d_state)


def _replay(chunks: cpu.Chunks, values: Tensor, states: Tensor) -> list[Tensor]:
    """Advances `states`. Returns each chunk's first state, R and U. `values` become R."""
    state, before, written = states.flatten(0, 1)[: values.shape[1]], [], []
    for i, v in enumerate(values):
        before.append(state.clone())
        written.append(product(chunks.solved[i], product(chunks.reads[i, :, 1], state, v, -1)))
        product(chunks.write_keys[i], written[-1], state.mul_(chunks.decay[i]))
    return [torch.cat(before), values.flatten(0, 1), torch.cat(written)]


def _rewind(chunks: cpu.Chunks, terms: cpu.Terms, d_out: Tensor, d_states: Tensor) -> list[Tensor]:
    """Takes `d_states` back to the window's start. Returns the gradient of each chunk's last state, and Z."""
    d_state, after, solved = d_states.flatten(0, 1)[: d_out.shape[1]], [], []
    inverse, beta = terms.inverse.view_as(chunks.solved), terms.beta.view(len(d_out), -1, CHUNK, 1)
    for i, d_o in reversed(list(enumerate(d_out))):
        after.append(d_state.clone())
        d_written = product(chunks.scores[i].mT, d_o, product(chunks.write_keys[i].mT, d_state))
        solved.append(product(inverse[i].mT, d_written))
        product(chunks.reads[i, :, 0].mT, d_o, d_state.mul_(chunks.decay[i]))
        product(chunks.reads[i, :, 1].mT, solved[-1] * beta[i], d_state, -1)
    return [torch.cat(after[::-1]), torch.cat(solved[::-1])]


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


class _Partial(NamedTuple):
    """The gradients that pass through the states, and those of a chunk's two triangles."""

    queries: Tensor
    read_keys: Tensor
    write_keys: Tensor
    through: Tensor  # [K, 1]: the row sums of S * dS
    out_written: Tensor  # lower(dO U^T)
    z_written: Tensor  # strict_lower(Z U^T)


def _within(q: Tensor, k: Tensor, terms: cpu.Terms, d: _Partial) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dg.

    Gate t scales whatever passes from before t to t or later. Summing just those terms, rather than taking a
    difference of running sums, keeps the small gradients of strong gates.
    """
    beta, between, since_start, _, scores, overlaps = (x.flatten(0, 1) for x in terms[4:10])
    passing = (d.out_written * scores - d.z_written * overlaps * beta).tril_(-1).cumsum(2).roll(1, 2)
    passing[:, :, 0] = 0
    from_state, to_state = _dots(q, d.queries) + _dots(k, d.read_keys), _dots(k, d.write_keys)
    across = (passing + from_state).tril_() + to_state.expand_as(passing).triu(1)
    d_g = across.mT.contiguous().sum(2, keepdim=True) + d.through.mT.sum(2, keepdim=True) * since_start[:, -1:]

    by_scores, by_overlaps = d.out_written * between, d.z_written * between * -beta
    d_k = product(by_overlaps + by_overlaps.mT, k, product(by_scores.mT, q, d.read_keys + d.write_keys))
    return product(by_scores, k, d.queries), d_k, d_g


def _within_by_channel(q: Tensor, k: Tensor, terms: cpu.Terms, d: _Partial) -> tuple[Tensor, Tensor, Tensor]:
    """The same, level by level. Each weight hands its gradient to the gates in its span."""
    beta, between, since_start = (x.flatten(0, 1) for x in terms[4:7])
    queries, keys = ((x.unsqueeze(1) * between).flatten(0, 1) for x in (q, k))
    by_scores, by_overlaps = (cpu_channels.split(x).flatten(0, 1) for x in (d.out_written, d.z_written * -beta))
    d_queries = product(by_scores, keys)
    d_keys = product(by_overlaps + by_overlaps.mT, keys, product(by_scores.mT, queries))

    ends = (q * d.queries + k * d.read_keys, k * d.write_keys)
    d_logs = torch.cat(((queries * d_queries + keys * d_keys).view(len(q), -1, q.shape[2]), *ends), 1)
    spans = cpu_channels.spans(CHUNK).flatten(0, 1).T.expand(len(q), -1, -1)
    d_g = product(spans, d_logs) + d.through.mT * since_start[:, -1:]

    own = d.out_written.diagonal(0, 1, 2).unsqueeze(2)
    d_q = sum((d_queries.view(between.shape) * between).unbind(1), d.queries + own * k)
    d_k = sum((d_keys.view(between.shape) * between).unbind(1), d.read_keys + d.write_keys + own * q)
    return d_q, d_k, d_g


def _run_window(call: Call, grads: Grads, window: Window, states: Tensor, d_states: Tensor) -> None:
    terms, d_out = cpu.measure(call, window), window.load(call.out)
    chunks = cpu.chunks_of(terms, window)
    state, residual, written = _replay(chunks, window.load(call.v), states)
    d_state, z = _rewind(chunks, terms, d_out, d_states)

    # From here on the first axis runs over chunks, sequences and value heads.
    group = terms.beta.shape[1]
    q, k = (x.expand(-1, group, -1, -1).flatten(0, 1) for x in (terms.q, terms.k))
    beta, _, since_start, until_end, _, overlaps = (x.flatten(0, 1) for x in terms[4:10])
    d_out, d_v = d_out.flatten(0, 1), z * beta
    partial = _Partial(
        product(d_out, state.mT).mul_(since_start),
        product(d_v, state.mT).mul_(-since_start),
        product(written, d_state.mT).mul_(until_end),
        _dots(state, d_state),
        product(d_out, written.mT).tril_(),
        product(z, written.mT).tril_(-1),
    )
    d_beta = _dots(z, residual) - _dots(partial.z_written, overlaps)
    d_q, d_k, d_g = (_within_by_channel if call.per_channel else _within)(q, k, terms, partial)

    d_q, d_k = (sum(x.unflatten(0, (-1, group)).unbind(1)[1:], x[::group]) for x in (d_q, d_k))
    d_q *= call.scale
    if terms.lengths is not None:
        q_length, k_length = terms.lengths[:, 0].unbind(1)
        unit_q, unit_k = window.load(call.q).flatten(0, 1) / q_length, terms.k[:, 0]
        d_q = (d_q - unit_q * _dots(unit_q, d_q)) / q_length
        d_k = (d_k - unit_k * _dots(unit_k, d_k)) / k_length
    targets = (grads.q, grads.k, grads.v, grads.g if call.per_channel else grads.g[..., None], grads.beta[..., None])
    for target, gradient in zip(targets, (d_q, d_k, d_v, d_g, d_beta), strict=True):
        window.store(target, gradient.view(len(window.chunks), -1, *gradient.shape[1:]))
