"""The delta rule's backward in chunked PyTorch, under the same rules as `cpu`.

With X the inverse, U = X diag(beta) R what a chunk writes, e = exp(G), f = exp(G_last - G) and dS the gradient of the
state that leaves the chunk:

    Z = X^T (diag(f) k dS + scores^T dO);    dv = diag(beta) Z
    dS <- e_last dS + q^T diag(e) dO - k^T diag(e) dv
    B = lower(dO U^T) * D;    H = -strict_lower(dv U^T) * D
    dq = diag(e) dO S^T + B k;    dk = diag(f) U dS^T - diag(e) dv S^T + B^T q + (H + H^T) k
"""

import torch
from torch import Tensor

from isodelta._delta import cpu
from isodelta._delta.call import Call
from isodelta._delta.cpu import CHUNK, Window, product
from isodelta._delta.grads import Grads

_SPAN = 8  # chunks in a window, at least: one state is kept for each window, and the rest are recomputed


def backward(call: Call, grads: Grads) -> None:
    with torch.inference_mode(), cpu.plain_fp32():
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


def _replay(chunks: cpu.Chunks, values: Tensor, states: Tensor) -> list[Tensor]:
    """Advances `states`. Returns each chunk's first state, R and U. `values` become R."""
    state, before, written = states[: values.shape[1]].flatten(0, 1), [], []
    for i, v in enumerate(values.flatten(1, 2)):
        before.append(state.clone())
        written.append(product(chunks.solved[i], product(chunks.read_keys[i], state, v, -1)))
        product(chunks.write_keys[i].mT, written[-1], state.mul_(chunks.decay[i]))
    return [torch.cat(before), values.flatten(0, 2), torch.cat(written)]


def _rewind(chunks: cpu.Chunks, terms: cpu.Terms, d_out: Tensor, d_states: Tensor) -> list[Tensor]:
    """Takes `d_states` back to the window's start. Returns the gradient of each chunk's last state, and Z."""
    d_state, after, solved = d_states[: d_out.shape[1]].flatten(0, 1), [], []
    inverse, beta = terms.inverse.view_as(chunks.solved), terms.beta.view(len(d_out), -1, CHUNK, 1)
    for i, d_o in reversed(list(enumerate(d_out.flatten(1, 2)))):
        after.append(d_state.clone())
        d_written = product(chunks.scores[i].mT, d_o, product(chunks.write_keys[i], d_state))
        solved.append(product(inverse[i].mT, d_written))
        product(chunks.queries[i].mT, d_o, d_state.mul_(chunks.decay[i]))
        product(chunks.read_keys[i].mT, solved[-1] * beta[i], d_state, -1)
    return [torch.cat(after[::-1]), torch.cat(solved[::-1])]


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _run_window(call: Call, grads: Grads, window: Window, states: Tensor, d_states: Tensor) -> None:
    terms, d_out = cpu.measure(call, window), window.load(call.out)
    chunks = cpu.chunks_of(terms, window)
    state, residual, written = _replay(chunks, window.load(call.v), states)
    d_state, z = _rewind(chunks, terms, d_out, d_states)

    # From here on the first axis runs over chunks, sequences and value heads.
    group = terms.beta.shape[1]
    q, k = (x.expand(-1, group, -1, -1).flatten(0, 1) for x in (terms.q, terms.k))
    beta, between, since_start, scores, overlaps = (x.flatten(0, 1) for x in terms[4:9])
    d_out, d_v = d_out.flatten(0, 2), z * beta
    out_written, z_written = product(d_out, written.mT).tril_(), product(z, written.mT).tril_(-1)
    by_scores, by_overlaps = out_written * between, z_written * between * -beta
    d_q = product(d_out, state.mT).mul_(since_start)
    d_read = product(d_v, state.mT).mul_(-since_start)
    d_write = product(written, d_state.mT).mul_(between[:, -1, :, None])
    overlap_terms = z_written * overlaps
    d_beta = _dots(z, residual) - overlap_terms.sum(2, keepdim=True)

    # Gate t scales whatever passes from before t to t or later. Summing just those terms, rather than taking a
    # difference of running sums, keeps the small gradients of strong gates.
    passing = (out_written * scores - overlap_terms * beta).tril_(-1).cumsum(2).roll(1, 2)
    passing[:, :, 0] = 0
    from_state, to_state = _dots(q, d_q) + _dots(k, d_read), _dots(k, d_write)
    across = (passing + from_state).tril_() + to_state.expand_as(passing).triu(1)
    through = _dots(state, d_state).mT.sum(2, keepdim=True) * since_start[:, -1:]
    d_g = across.mT.contiguous().sum(2, keepdim=True) + through

    product(by_scores, k, d_q)
    d_k = product(by_overlaps + by_overlaps.mT, k, product(by_scores.mT, q, d_read + d_write))
    d_q, d_k = (sum(x.unflatten(0, (-1, group)).unbind(1)[1:], x[::group]) for x in (d_q, d_k))
    d_q *= call.scale
    if terms.q_length is not None and terms.k_length is not None:
        unit_q, unit_k = window.load(call.q).flatten(0, 2) / terms.q_length, terms.k[:, 0]
        d_q = (d_q - unit_q * _dots(unit_q, d_q)) / terms.q_length
        d_k = (d_k - unit_k * _dots(unit_k, d_k)) / terms.k_length
    targets = (grads.q, grads.k, grads.v, grads.g[..., None], grads.beta[..., None])
    for target, gradient in zip(targets, (d_q, d_k, d_v, d_g, d_beta), strict=True):
        window.store(target, gradient)
