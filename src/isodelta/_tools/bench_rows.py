"""Times the norms, the convolution and the rotation on a GPU, beside a device copy, PyTorch and FLA if installed.

Run it as `python -m isodelta._tools.bench_rows [WORD ...]`, which times the cases whose names hold any of the words.
"""

import argparse
import functools
import importlib.util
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
    fla: Callable[..., Any] | None = None


def _fla(path: str, width: int = 0, **options: Any) -> Callable[..., Any] | None:
    """A function of `fla.modules`. Its norms refuse rows over 64 KB."""
    if width > 2**15 or not importlib.util.find_spec("fla"):
        return None
    module, _, name = f"fla.modules.{path}".rpartition(".")
    return functools.partial(getattr(importlib.import_module(module), name), **options)


def _norms(rows: int, width: int) -> Iterator[Case]:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, (width,), weight, 1e-6)

    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return rms_norm(summed := x + residual, weight), summed

    def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight) * functional.silu(gate)

    def fla_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        return theirs and theirs(x, weight, residual=residual, prenorm=True)

    shape, weight = (rows, width), [(width,)]
    theirs = _fla("norm.layernorm.rms_norm", width, bias=None, eps=1e-6)
    yield Case("rms_norm", isodelta.rms_norm, rms_norm, shape, weight, fla=theirs)
    if width in (128, 4096):
        first = functools.partial(isodelta.rms_norm, family="serving_no_residual")
        yield Case("rms_norm, serving_no_residual", first, rms_norm, shape, weight, fla=theirs)
        normalize = functools.partial(functional.normalize, dim=-1)
        yield Case("l2norm", isodelta.l2norm, normalize, shape, fla=_fla("norm.l2norm.l2norm"))
        gated = _fla("norm.fused_norm_gate.rms_norm_gated", bias=None)
        yield Case("gated_rms_norm", isodelta.gated_rms_norm, gated_rms_norm, shape, weight, 2, (3, 5), gated)
    if width == 4096:
        second = functools.partial(isodelta.add_rms_norm, family="serving_residual_tree")
        rest = add_rms_norm, shape, weight, 2, (4, 4), theirs and fla_add_rms_norm
        yield Case("add_rms_norm", isodelta.add_rms_norm, *rest)
        yield Case("add_rms_norm, serving_residual_tree", second, *rest)


def _convolution(batch: int, tokens: int, channels: int, sequences: int = 0) -> Case:
    """PyTorch cannot pack, so it always gets the dense batch."""
    offsets = torch.linspace(0, tokens, sequences + 1, device="cuda").int() if sequences else None

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        return isodelta.causal_conv1d(x, weight, activation="silu", cu_seqlens=offsets)[0]

    def pytorch(x: Tensor, weight: Tensor) -> Tensor:
        return functional.silu(functional.conv1d(x.mT, weight[:, None], padding=3, groups=channels)[..., :tokens]).mT

    name = f"causal_conv1d, {sequences} packed" if sequences else "causal_conv1d"
    theirs = _fla("causal_conv1d.causal_conv1d", activation="silu", cu_seqlens=offsets)
    fla = theirs and (lambda x, weight: theirs(x, weight)[0])
    return Case(name, ours, pytorch, (batch, tokens, channels), [(channels, 4)], fla=fla)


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
    for width in (64, 128, 2560, 4096, 5120, 16_384, 65, 100, 1001, 4097, 12_001, 20_000, 24_001, 65_537, 1_000_000):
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
    pairs = [function and calls(case, function) for function in (case.ours, case.pytorch, case.fla)]
    forwards: list[float] = []
    backwards: list[float] = []
    hosts: list[float] = []
    for pair in pairs:
        forward, both = [timing.graph_us(call, 20 if small else 2, 5) for call in pair] if pair else (0, 0)
        forwards.append(forward)
        backwards.append(both - forward)
        hosts.append(timing.host_us(pair[0], calls=200) if pair and small else 0)
    cells = [case.name, " x ".join(map(str, case.shape))]
    for times, passes in zip((forwards, backwards, hosts), (*case.passes, 0), strict=True):
        cells += (f"{us:.1f}" if us else "" for us in times)
        if passes and not small:
            cells[-3] += f" ({copy_us * size / ELEMENTS * passes / 2 / times[0]:.0%})"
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
    columns = "".join(f" {name} | PyTorch | FLA |" for name in ("Forward", "Backward", "Host"))
    print(f"| Operator | Shape |{columns}\n" + "|---" * 11 + "|")
    for case in chosen:
        print(measure(case, copy_us), flush=True)


if __name__ == "__main__":
    main()
