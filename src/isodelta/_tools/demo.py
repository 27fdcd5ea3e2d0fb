"""`isodelta demo`: one packed batch, its error against the oracle, the same-bits promises and the speed."""

from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console
from rich.text import Text
from torch import Tensor

import isodelta
from isodelta._tools import timing, workloads

LENGTHS = [37, 300, 1, 129]
HEADS, V_HEADS = 16, 32
ERROR_BOUND = 0.0045
PATHS = {"hopper": "tuned Hopper kernels", "portable": "portable Triton kernels", "cpu": "chunked PyTorch"}


def run(device: torch.device, console: Console) -> bool:
    """Whether every check passed."""
    w = workloads.prefill(LENGTHS, HEADS, V_HEADS, normalize=True, device=device)
    path = isodelta.gated_delta_rule_path(w.k, w.v)
    console.print(f"isodelta {isodelta.__version__} on {isodelta.fingerprint(device)}", style="bold")
    console.print(f"Path: {path} ({PATHS[path]})")
    console.print(f"Input: {LENGTHS} tokens, {HEADS} key and {V_HEADS} value heads of 128, bfloat16")

    with console.status("Running; on a GPU the first calls compile"):
        sections = {
            "Relative L2 error against the float64 recurrence": list(_accuracy(w)),
            "The 300-token sequence has the same bits": list(_same_bits(w)),
        }
    for title, results in sections.items():
        console.print(f"\n{title}", style="bold")
        for name, passed in results:
            console.print(Text("  ok    ", "green") if passed else Text("  FAILED", "red"), name)

    console.print("\nSpeed", style="bold")
    for name in ("1x8192", "8x1024") if device.type == "cuda" else ("1x2048",):
        lengths = workloads.LENGTHS[name]
        us = _time(workloads.prefill(lengths, HEADS, V_HEADS, normalize=True, device=device))
        console.print(f"  {name} tokens: {us:,.0f} us, or {sum(lengths) / us * 1e6:,.0f} tokens a second")
    console.print("\n`isodelta bench` times it beside other libraries.")
    return all(passed for results in sections.values() for _, passed in results)


def _packed(w: workloads.Prefill, rule: Any = isodelta.gated_delta_rule) -> tuple[Tensor, Tensor]:
    return rule(w.q, w.k, w.v, w.g, w.beta, cu_seqlens=w.cu_seqlens, initial_state=w.state, output_final_state=True)


def _time(w: workloads.Prefill) -> float:
    return timing.device_us(lambda: _packed(w), w.q.device)


def _accuracy(w: workloads.Prefill) -> Iterator[tuple[str, bool]]:
    pairs = zip(_packed(w), _packed(w, isodelta.reference.gated_delta_rule), strict=True)
    for name, (actual, expected) in zip(("output", "final state"), pairs, strict=True):
        error = workloads.relative_error(actual, expected)
        yield f"{name}: {error:.2g} (at most {ERROR_BOUND})", error <= ERROR_BOUND


def _same_bits(w: workloads.Prefill) -> Iterator[tuple[str, bool]]:
    rows = slice(LENGTHS[0], LENGTHS[0] + LENGTHS[1])
    expected = _packed(w)[0][:, rows]
    tokens, state = [x[:, rows] for x in (w.q, w.k, w.v, w.g, w.beta)], w.state[1:2]

    def alone(inputs: list[Tensor], initial: Tensor | None = state) -> tuple[Tensor, Tensor | None]:
        return isodelta.gated_delta_rule(*inputs, initial_state=initial, output_final_state=True)

    yield "in a second run", _equal(_packed(w)[0][:, rows], expected)
    yield "alone as in the packed batch", _equal(alone(tokens)[0], expected)

    half = [x[:, :, : x.shape[2] // 2] for x in tokens]
    out, _ = alone(half, state[:, : V_HEADS // 2])
    yield "with half the heads, as under tensor parallelism", _equal(out, expected[:, :, : V_HEADS // 2])

    head_first = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tokens]
    yield "from tensors with other strides", _equal(alone(head_first)[0], expected)

    out, _ = alone([x[:, :201] for x in tokens])
    yield "without its later tokens", _equal(out, expected[:, :201])

    _, middle = alone([x[:, :128] for x in tokens])
    out, _ = alone([x[:, 128:] for x in tokens], middle)
    yield "cut at token 128, with the state passed on", _equal(out, expected[:, 128:])


def _equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.int16), b.view(torch.int16))
