"""Times the norms, the convolution and the rotation on a GPU, beside a device copy and PyTorch.

Run it as `python -m isodelta._tools.bench_rows [WORD ...]`, which times the cases whose names hold any of the words.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import isodelta
from isodelta._tools import timing

ELEMENTS = 2**26  # of a large tensor: 128 MiB in bf16, well past any cache
HEAD_DIM = 64


@dataclass
class Case:
    """Two functions of `streams` tensors of `shape`, then of `constants` of their own shapes."""

    name: str
    ours: Callable[..., Any]
    pytorch: Callable[..., Any]
    shape: tuple[int, ...]
    constants: Sequence[tuple[int, ...]] = ()
    streams: int = 1
    passes: tuple[int, int] = (2, 3)  # tensors of `shape` that the forward and the backward must read or write


def _norms(rows: int, width: int) -> Iterator[Case]:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, (width,), weight, 1e-6)

    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return rms_norm(summed := x + residual, weight), summed

    def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight) * functional.silu(gate)

    shape, weight = (rows, width), [(width,)]
    yield Case("rms_norm", isodelta.rms_norm, rms_norm, shape, weight)
    if width in (128, 4096):
        first = functools.partial(isodelta.rms_norm, family="serving_no_residual")
        yield Case("rms_norm, serving_no_residual", first, rms_norm, shape, weight)
        yield Case("l2norm", isodelta.l2norm, lambda x: functional.normalize(x, dim=-1), shape)
        yield Case("gated_rms_norm", isodelta.gated_rms_norm, gated_rms_norm, shape, weight, 2, (3, 5))
    if width == 4096:
        second = functools.partial(isodelta.add_rms_norm, family="serving_residual_tree")
        yield Case("add_rms_norm", isodelta.add_rms_norm, add_rms_norm, shape, weight, 2, (4, 4))
        yield Case("add_rms_norm, serving_residual_tree", second, add_rms_norm, shape, weight, 2, (4, 4))


def _convolution(batch: int, tokens: int, channels: int, sequences: int = 0) -> Case:
    """PyTorch cannot pack, so it always gets the dense batch."""
    offsets = torch.linspace(0, tokens, sequences + 1, device="cuda").int() if sequences else None

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        return isodelta.causal_conv1d(x, weight, activation="silu", cu_seqlens=offsets)[0]

    def pytorch(x: Tensor, weight: Tensor) -> Tensor:
        return functional.silu(functional.conv1d(x.mT, weight[:, None], padding=3, groups=channels)[..., :tokens]).mT

    name = f"causal_conv1d, {sequences} packed" if sequences else "causal_conv1d"
    return Case(name, ours, pytorch, (batch, tokens, channels), [(channels, 4)])


def _rotations(frames: int, height: int, width: int, heads: int) -> Iterator[Case]:
    tables = isodelta.rope_3d_tables(frames, height, width, HEAD_DIM, device="cuda")

    def turn(x: Tensor) -> Tensor:
        """Axis by axis in fp32, as eager models do it, but with the tables made beforehand."""
        parts = []
        for axis, part in enumerate(x.split([2 * table.shape[1] for table in tables[::2]], -1)):
            cos, sin = (table.view(len(table), *[1] * (3 - axis), -1) for table in tables[2 * axis : 2 * axis + 2])
            even, odd = part[..., 0::2].float(), part[..., 1::2].float()
            parts.append(torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype))
        return torch.cat(parts, -1)

    def fused(q: Tensor, k: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return isodelta.rope_3d(q, k, tables, q_norm_weight=weight, k_norm_weight=weight, q_scale=HEAD_DIM**-0.5)

    def steps(q: Tensor, k: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        q, k = (functional.rms_norm(x, (HEAD_DIM,), weight, 1e-6) for x in (q, k))
        return turn(q * HEAD_DIM**-0.5), turn(k)

    shape, ours = (1, frames, height, width, heads, HEAD_DIM), functools.partial(isodelta.rope_3d, tables=tables)
    yield Case("rope_3d", ours, lambda q, k: (turn(q), turn(k)), shape, (), 2, (4, 4))
    yield Case("rope_3d, norm and scale", fused, steps, shape, [(HEAD_DIM,)], 2, (4, 6))


def cases() -> Iterator[Case]:
    for width in (64, 128, 2560, 4096, 5120, 16_384, 65, 100, 1001, 4097, 20_000, 65_537, 1_000_000):
        yield from _norms(ELEMENTS // width, width)
    for channels in (8192, 6144, 64, 4097):
        yield _convolution(1, ELEMENTS // channels, channels)
    yield _convolution(1, 8192, 8192, sequences=8)
    yield from _rotations(16, 68, 96, 8)
    yield from _norms(8, 4096)
    yield _convolution(8, 1, 8192)
    yield from _rotations(1, 1, 8, 1)


def calls(case: Case, function: Callable[..., Any]) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The forward without gradients, and the forward with its backward."""
    shapes = [case.shape] * case.streams + list(case.constants)
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    gradients = [torch.randn_like(inputs[0]) for _ in range(2)]

    def train() -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return torch.autograd.grad(outputs, leaves, gradients[: len(outputs)])

    return lambda: function(*inputs), train


def measure(case: Case, copy_us: float) -> str:
    """A row of the table. The backward's time is what it adds to the forward's."""
    size = torch.Size(case.shape).numel()
    small = size < 2**20
    ours, theirs = calls(case, case.ours), calls(case, case.pytorch)
    (forward, both), (their_forward, their_both) = (
        [timing.graph_us(call, calls=20 if small else 2, replays=5) for call in pair] for pair in (ours, theirs)
    )
    cells = [case.name, " x ".join(map(str, case.shape))]
    for us, their_us, passes in zip(
        (forward, both - forward), (their_forward, their_both - their_forward), case.passes, strict=True
    ):
        share = "" if small else f" ({copy_us * size / ELEMENTS * passes / 2 / us:.0%})"
        cells += f"{us:.1f}{share}", f"{their_us:.1f}"
    cells += (f"{timing.host_us(pair[0], calls=200):.1f}" if small else "" for pair in (ours, theirs))
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m isodelta._tools.bench_rows", description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the cases whose names hold one, such as conv")
    words = parser.parse_args(argv).words or [""]
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    chosen = [case for case in cases() if any(word in case.name for word in words)]
    if not chosen:
        parser.error(f"no case's name holds {' or '.join(words)}")
    source, target = torch.randn(2, ELEMENTS, dtype=torch.bfloat16, device="cuda")
    copy_us = timing.graph_us(lambda: target.copy_(source))
    print(f"{isodelta.fingerprint('cuda')}; a copy moves {2 * source.nbytes / copy_us / 1e6:.2f} TB/s")
    print("Microseconds in bf16, and the share of the copy's bandwidth\n")
    print("| Operator | Shape | Forward | PyTorch | Backward | PyTorch | Host | PyTorch |\n" + "|---" * 8 + "|")
    for case in chosen:
        print(measure(case, copy_us), flush=True)


if __name__ == "__main__":
    main()
