"""Each library's public prefill call, bound to one workload. Changes of layout stay outside the timed call."""

import functools
import importlib.util
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import isodelta
from isodelta._tools.workloads import RULES, Prefill

OURS, SPLIT = "isodelta", "isodelta_split"

Bound = Callable[[], Tensor]  # computes the final states too, and returns the first sequence's rows first


def _isodelta(w: Prefill, split_time: bool = False) -> Bound:
    rule = getattr(isodelta, RULES[w.rule])
    return lambda: rule(
        w.q,
        w.k,
        w.v,
        w.g,
        w.beta,
        normalize_qk=w.normalize,
        cu_seqlens=w.cu_seqlens,
        initial_state=w.state,
        output_final_state=True,
        split_time=split_time,
    )[0]


def _fla_style(function: Callable[..., tuple[Tensor, Tensor]], w: Prefill) -> Bound:
    return lambda: function(
        w.q,
        w.k,
        w.v,
        w.g,
        w.beta,
        initial_state=w.state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=w.normalize,
        cu_seqlens=w.cu_seqlens,
    )[0]


def _fla(w: Prefill) -> Bound:
    os.environ["FLA_FLASH_QLA"] = "0"  # or FLA hands its calls to FlashQLA
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    return _fla_style(chunk_kda if w.rule == "kda" else chunk_gated_delta_rule, w)


def _flashqla(w: Prefill) -> Bound:
    from flash_qla import chunk_gated_delta_rule

    return _fla_style(chunk_gated_delta_rule, w)


def _flashinfer(w: Prefill, use_cp: bool | str) -> Bound:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    tokens = (w.q[0], w.k[0], w.v[0], w.g[0].exp(), w.beta[0])
    state, longest = w.state.mT.contiguous(), max(w.lengths)
    return lambda: chunk_gated_delta_rule(
        *tokens,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=w.cu_seqlens,
        use_qk_l2norm_in_kernel=w.normalize,
        use_cp=use_cp,
        max_seqlen=longest,
    )[0]


def _transformers(w: Prefill) -> Bound:
    if w.rule == "kda":
        from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention as wrapped
    else:
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as wrapped

    rule = inspect.unwrap(wrapped)  # the wrapper calls FLA where that is installed
    group = w.v.shape[2] // w.q.shape[2]
    tokens = (w.q.repeat_interleave(group, 2), w.k.repeat_interleave(group, 2), w.v, w.g, w.beta)
    # It takes no offsets: equal lengths make one dense batch, and others a call each.
    if len(set(w.lengths)) == 1:
        batches = [(*(x[0].unflatten(0, (len(w.lengths), -1)) for x in tokens), w.state)]
    else:
        batches = list(zip(*(x.split(w.lengths, 1) for x in tokens), w.state.split(1), strict=True))

    def call() -> Tensor:
        results = [
            rule(*x, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=w.normalize)
            for *x, state in batches
        ]
        return results[0][0]

    return call


@dataclass(frozen=True)
class Library:
    package: str
    devices: tuple[str, ...]  # where it is timed by default
    bind: Callable[[Prefill], Bound]
    rules: tuple[str, ...] = ("gdn",)


LIBRARIES = {
    OURS: Library("isodelta", ("cuda", "cpu"), _isodelta, tuple(RULES)),
    SPLIT: Library("isodelta", (), functools.partial(_isodelta, split_time=True), tuple(RULES)),
    "fla": Library("fla", ("cuda",), _fla, tuple(RULES)),
    "flashqla": Library("flash_qla", ("cuda",), _flashqla),
    "flashinfer": Library("flashinfer", ("cuda",), functools.partial(_flashinfer, use_cp="auto")),
    "flashinfer_unsplit": Library("flashinfer", ("cuda",), functools.partial(_flashinfer, use_cp=False)),
    "transformers": Library("transformers", ("cpu",), _transformers, tuple(RULES)),
}
TRAINING = (OURS, SPLIT, "fla", "flashqla")  # those whose backward is timed


def installed(name: str) -> bool:
    return importlib.util.find_spec(LIBRARIES[name].package) is not None


def defaults(device: torch.device, rule: str) -> list[str]:
    return [name for name, x in LIBRARIES.items() if device.type in x.devices and rule in x.rules and installed(name)]
