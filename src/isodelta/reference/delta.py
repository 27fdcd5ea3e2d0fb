"""The delta rules, one token at a time."""

import itertools
from typing import Any

import torch
from torch import Tensor


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = True,
    gates: Any = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    split_time: bool | int = False,
) -> tuple[Tensor, Tensor | None]:
    """`isodelta.gated_delta_rule`, with the same arguments, computed and returned in float64."""
    options = {"scale": scale, "normalize_qk": normalize_qk, "gates": gates, "cu_seqlens": cu_seqlens}
    states: dict[str, Any] = {
        "initial_state": initial_state,
        "output_final_state": output_final_state,
        "state_v_first": state_v_first,
    }
    return kimi_delta_attention(q, k, v, g[..., None], beta, **options, **states)


def kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = True,
    gates: Any = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    split_time: bool | int = False,
) -> tuple[Tensor, Tensor | None]:
    """`isodelta.kimi_delta_attention`, with the same arguments, computed and returned in float64."""
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    if gates is not None:
        g, beta = _apply_gates(g, beta, gates)
    if normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))

    if initial_state is None:
        sequences = len(v) if cu_seqlens is None else len(cu_seqlens) - 1
        state = v.new_zeros(sequences, v.shape[2], k.shape[3], v.shape[3])
    else:
        state = (initial_state.mT if state_v_first else initial_state).to(torch.float64, copy=True)

    if cu_seqlens is None:
        o, state = _recurrence(q, k, v, g, beta, state)
    else:
        o, finals = torch.zeros_like(v), [state[:0]]
        for n, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            q_n, k_n, v_n, g_n, beta_n = (x[:, start:end] for x in (q, k, v, g, beta))
            o[:, start:end], final = _recurrence(q_n, k_n, v_n, g_n, beta_n, state[n : n + 1])
            finals.append(final)
        state = torch.cat(finals)
    if not output_final_state:
        return o, None
    return o, (state.mT if state_v_first else state).contiguous()


def _apply_gates(g: Tensor, beta: Tensor, gates: Any) -> tuple[Tensor, Tensor]:
    rate = gates.A_log.double().exp()[:, None]
    x = g if gates.dt_bias is None else g + gates.dt_bias.double().reshape(g.shape[2:])
    if gates.lower_bound is None:
        g = -rate * torch.logaddexp(x, torch.zeros_like(x))
    else:
        g = gates.lower_bound * torch.sigmoid(rate * x)
    return g, gates.beta_scale * beta.sigmoid()


def _recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    rows = [v[:, :0]]
    for q_t, k_t, v_t, decay, beta_t in zip(*(x.unbind(1) for x in (q, k, v, g.exp(), beta)), strict=True):
        state = decay[..., None] * state
        update = beta_t[..., None, None] * (v_t[..., None, :] - k_t[..., None, :] @ state)
        state = state + k_t[..., :, None] * update
        rows.append((q_t[..., None, :] @ state).transpose(1, 2))
    return torch.cat(rows, 1), state
