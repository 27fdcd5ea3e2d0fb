"""Times `linear` beside cuBLAS, and whole layers beside transformers' own, on a GPU."""

import argparse
import copy
import functools
import importlib.util
import statistics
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


class _Projected(torch.nn.Module):
    """Stands in for a projection: its result is ready, and takes a gradient."""

    def __init__(self, x: Tensor, width: int) -> None:
        super().__init__()
        self.result = torch.nn.Parameter(x.new_empty(*x.shape[:2], width).normal_())

    def forward(self, x: Tensor) -> Tensor:
        return self.result


def without_projections(layer: torch.nn.Module, x: Tensor) -> torch.nn.Module:
    layer = copy.deepcopy(layer)
    for name, child in list(layer.named_children()):
        if isinstance(child, torch.nn.Linear):
            last = name in ("out_proj", "o_proj")
            setattr(layer, name, torch.nn.Identity() if last else _Projected(x, child.out_features))
    return layer


def passes(layer: torch.nn.Module, x: Tensor) -> tuple[Callable[[], Tensor], Callable[[], object]]:
    """Inference, and the forward and backward of training."""

    def forward() -> Tensor:
        y = layer(x)
        return y[0] if isinstance(y, tuple) else y

    inference = torch.no_grad()(forward)
    leaves, dy = [x, *layer.parameters()], torch.randn_like(inference())
    return inference, lambda: torch.autograd.grad(forward(), leaves, dy, allow_unused=True)


def contenders(x: Tensor) -> dict[str, tuple[torch.nn.Module, Any]]:
    """Each layer, with the configuration of its cache if it is to decode."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    config = Qwen3_5TextConfig(hidden_size=2048, linear_num_key_heads=16, linear_num_value_heads=32)
    has_fla = importlib.util.find_spec("fla") is not None
    with x.device:
        stock = Qwen3_5GatedDeltaNet(config, 0).to(x.dtype)
    enable(default := copy.deepcopy(stock))
    enable(exact := copy.deepcopy(stock), exact_linear=True)
    ours = isodelta.nn.GatedDeltaNet.from_transformers(stock)
    found: dict[str, tuple[torch.nn.Module, Any]] = {
        f"transformers {'with' if has_fla else 'without'} FLA": (stock, config),
        "`enable`": (default, config),
        "`exact_linear=True`": (exact, config),
        "`nn.GatedDeltaNet`": (ours, config),
        "`nn.GatedDeltaNet` without projections": (without_projections(ours, x), None),
    }
    if has_fla:
        with x.device:
            theirs = (
                importlib.import_module("fla.layers.gated_deltanet").GatedDeltaNet(2048, 1, 128, 16, 32).to(x.dtype)
            )
        found["FLA's `GatedDeltaNet`"] = theirs, None
        found["FLA's `GatedDeltaNet` without projections"] = without_projections(theirs, x), None
    return found


def _row(layer: Any, config: Any, x: Tensor) -> list[str]:
    inference, training = passes(layer, x)
    cells = [f"{timing.wall_us(inference, 10):.0f}"]
    try:
        cells.append(f"{timing.wall_us(training, 10):.0f}")
    except RuntimeError as error:  # FLA refuses its backward on some releases of Triton
        cells.append(str(error).partition(". ")[0])
    with torch.no_grad():
        for batch in BATCHES:
            cells.append(f"{timing.wall_us(_decode_step(layer, config, x[0, :batch, None]), 64):.0f}" if config else "")
    return cells


def layers() -> None:
    x = torch.randn(1, 8192, 2048, requires_grad=True, **BF16)
    print("Microseconds of eager calls of a Qwen3.5 layer, on 8192 tokens and in decode\n")
    print(f"| | Forward | Training |{''.join(f' Decode, batch {n} |' for n in BATCHES)}\n{'|---' * 6}|")
    for name, (layer, config) in contenders(x).items():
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
