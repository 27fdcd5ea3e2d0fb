"""Times `linear` beside cuBLAS, and whole layers beside transformers' own, on a GPU."""

import argparse
import copy
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import isodelta
from isodelta._tools import timing
from isodelta.integrations.transformers import enable

BF16: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}
WEIGHTS = [(8192, 2048), (4096, 2048), (32, 2048), (2048, 4096)]  # of a Qwen3.5 layer
BATCHES = (1, 8, 64)


def wall_us(call: Callable[[], object], calls: int) -> float:
    """Of eager calls back to back, so the host's time or the GPU's, whichever is longer. The median of three runs."""
    times = []
    for _ in range(4):  # the first compiles
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times[1:])


def _each(linear: Callable[..., Tensor], x: Tensor, weights: Tensor) -> None:
    for weight in weights:
        linear(x, weight)


def linear() -> None:
    print("cuBLAS's time over isodelta's, in a CUDA graph, at 1, 2, 4, ... 16384 rows\n")
    print("| N x K | Geometric mean | Least | Most |\n|---|---|---|---|")
    for width, depth in WEIGHTS:
        x, weights = torch.randn(2**14, depth, **BF16), torch.randn(8, width, depth, **BF16)  # more than L2 holds
        ratios = []
        for rows in (2**i for i in range(15)):
            theirs, ours = (
                timing.graph_us(functools.partial(_each, f, x[:rows], weights[: 8 if rows <= 1024 else 2]), 1, 3)
                for f in (torch.nn.functional.linear, isodelta.linear)
            )
            ratios.append(theirs / ours)
        print(
            f"| {width} x {depth} | {statistics.geometric_mean(ratios):.2f} | {min(ratios):.2f} | {max(ratios):.2f} |"
        )


def _decode_step(layer: Any, config: Any, x: Tensor) -> Callable[[], object]:
    if isinstance(layer, isodelta.nn.GatedDeltaNet):
        return functools.partial(layer, x, cache=layer.new_cache(len(x)), slots=torch.arange(len(x), device=x.device))
    from transformers import DynamicCache

    return functools.partial(layer, x, DynamicCache(config=config))


def _row(layer: Any, config: Any, x: Tensor) -> list[str]:
    with torch.no_grad():
        times = [wall_us(lambda: layer(x), 5)]
        times += [wall_us(_decode_step(layer, config, x[0, :batch, None]), 64) for batch in BATCHES]
    try:
        training = f"{wall_us(lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach()), 5):.0f}"
    except RuntimeError as error:  # FLA refuses its backward on some releases of Triton
        training = str(error).partition(". ")[0]
    return [f"{times[0]:.0f}", training, *(f"{us:.0f}" for us in times[1:])]


def layers() -> None:
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    config = Qwen3_5TextConfig(hidden_size=2048, linear_num_key_heads=16, linear_num_value_heads=32)
    stock = Qwen3_5GatedDeltaNet(config, 0).to(**BF16)
    enable(default := copy.deepcopy(stock))
    enable(exact := copy.deepcopy(stock), exact_linear=True)
    contenders = {
        "`enable`": default,
        "`exact_linear=True`": exact,
        "`nn.GatedDeltaNet`": isodelta.nn.GatedDeltaNet.from_transformers(stock),
        f"transformers {'with' if importlib.util.find_spec('fla') else 'without'} FLA": stock,
    }
    x = torch.randn(1, 8192, 2048, requires_grad=True, **BF16)
    print("Microseconds of eager calls of a Qwen3.5 layer, on 8192 tokens and in decode\n")
    print(f"| | Forward | Training |{''.join(f' Decode, batch {n} |' for n in BATCHES)}\n{'|---' * 6}|")
    for name, layer in contenders.items():
        print(f"| {name} | {' | '.join(_row(layer, config, x))} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m isodelta._tools.bench_layers", description=__doc__)
    parser.add_argument("what", choices=("linear", "layers"))
    what = parser.parse_args(argv).what
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(isodelta.fingerprint("cuda"))
    (linear if what == "linear" else layers)()


if __name__ == "__main__":
    main()
