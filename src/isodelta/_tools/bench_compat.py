"""Times the adapters on a GPU: decode and verify on a plain pool, and prefill beside `gated_delta_rule`.

Run it as `python -m isodelta._tools.bench_compat`. Successive steps walk through a pool that is much larger than L2.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import isodelta
from isodelta._tools import timing
from isodelta._tools.decoding import MOST_CALLS, SLOTS
from isodelta.compat import flashinfer, sglang

HEADS, V_HEADS, SIZE, DRAFTS = 16, 32, 128, 4
BATCHES, TOKENS = (1, 8, 32, 128, 256), 8192
FORMS = ("decode", "decode, cu_seqlens", "verify", "decode, K first", "KDA decode")


def _tokens(batch: int, length: int, heads: int = HEADS) -> tuple[Tensor, ...]:
    """q, k, v and the gates' logits."""
    sizes = (heads, SIZE), (heads, SIZE), (V_HEADS, SIZE), (V_HEADS,), (V_HEADS,)
    return tuple(torch.randn(batch, length, *size, dtype=torch.bfloat16) for size in sizes)


def step(form: str, pool: Tensor, batch: int) -> Callable[[], Any]:
    q, k, v, a, b = _tokens(batch, DRAFTS if form == "verify" else 1, V_HEADS if form == "KDA decode" else HEADS)
    A_log, dt_bias = torch.randn(2, V_HEADS)
    numbers = torch.arange(SLOTS + 1, dtype=torch.int32)
    slots = itertools.cycle([x.clone() for x in numbers[:SLOTS].split(batch)])
    states = itertools.cycle(pool.split(batch))
    if form == "decode, K first":
        return lambda: flashinfer.gated_delta_rule_decode(q, k, v, next(states), A_log, a, dt_bias, b)
    if form == "verify":
        kept = pool.new_empty(batch, DRAFTS, *pool.shape[1:])
        return lambda: flashinfer.gated_delta_rule_mtp(
            q, k, v, pool, next(slots), A_log, a, dt_bias, b, None, None, kept
        )
    offsets, is_kda = None, form == "KDA decode"
    if form == "decode, cu_seqlens":
        offsets, (q, k, v, a, b) = numbers[: batch + 1], (x.transpose(0, 1) for x in (q, k, v, a, b))
    if is_kda:
        a, dt_bias = torch.randn_like(v), torch.randn(V_HEADS * SIZE)
    update = sglang.fused_sigmoid_gating_delta_rule_update
    return lambda: update(A_log, a, dt_bias, 1.0, 20.0, q, k, v, b, pool, next(slots), None, True, offsets, is_kda)


def steps() -> Iterator[tuple[str, list[Callable[[], Any]]]]:
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        pool = torch.zeros(SLOTS, V_HEADS, SIZE, SIZE, dtype=dtype)
        for form in FORMS:
            yield f"{form} | {name}", [step(form, pool, batch) for batch in BATCHES]


def prefills() -> Iterator[tuple[str, Callable[[], Any]]]:
    q, k, v, a, b = _tokens(1, TOKENS)
    g, beta = torch.nn.functional.logsigmoid(a.float()) / 16, b.float().sigmoid()
    state, offsets = torch.zeros(1, V_HEADS, SIZE, SIZE), torch.tensor([0, TOKENS], dtype=torch.int32)
    common: dict[str, Any] = {"initial_state": state, "cu_seqlens": offsets}
    fresh, normalized = common | {"output_final_state": True}, {"use_qk_l2norm_in_kernel": True}
    bind: Any = functools.partial
    yield "gated_delta_rule", bind(isodelta.gated_delta_rule, q, k, v, g, beta, **fresh, state_v_first=True)
    rows = q[0], k[0], v[0], g[0].exp(), beta[0]
    yield "FlashInfer's", bind(flashinfer.chunk_gated_delta_rule, *rows, **fresh, **normalized)
    common["initial_state_indices"] = offsets[:1]
    yield "SGLang's", bind(sglang.chunk_gated_delta_rule, q, k, v, g, beta, **common, **normalized)


def report(decodes: Sequence[tuple[str, list[Callable[[], Any]]]], chunked: Sequence[tuple[str, Any]]) -> None:
    print(f"| Call | Pool | {' | '.join(map(str, BATCHES))} | Host |\n" + "|---" * (len(BATCHES) + 3) + "|")
    for name, calls in decodes:
        counts = (min(SLOTS // batch, MOST_CALLS) for batch in BATCHES)
        times = [*map(timing.graph_us, calls, counts), timing.host_us(calls[0], calls=100)]
        print(f"| {name} | {' | '.join(f'{us:.1f}' for us in times)} |", flush=True)
    print(f"\n| Prefill of {TOKENS} tokens | GPU | Host |\n|---|---|---|")
    for name, call in chunked:
        print(f"| {name} | {timing.graph_us(call):.0f} | {timing.host_us(call):.0f} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m isodelta._tools.bench_compat", description=__doc__.partition("\n")[0])
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    with torch.device("cuda"):
        cases = list(steps()), list(prefills())
    print(f"{isodelta.fingerprint('cuda')}; microseconds at {HEADS} and {V_HEADS} heads of {SIZE}\n")
    report(*cases)


if __name__ == "__main__":
    main()
