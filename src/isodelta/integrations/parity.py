"""Finding where a model's decode stops having the bits of its training forward."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from isodelta._core import checks

NOT_COVERED = (
    "isodelta has no softmax attention and no MoE routing, so it gives a zero gap only for models without them."
)

Site = tuple[str, int]  # a module's name, and which of its calls in one forward


@dataclass(frozen=True)
class Difference:
    module: str
    kind: str  # its class
    token: int  # the first position that differs
    largest: float  # absolute, over all positions


@dataclass(frozen=True)
class Parity:
    """`differences` are in the order in which the modules return, so the first is a cause and not an effect."""

    differences: tuple[Difference, ...]
    compared: int  # module outputs
    max_gap: float  # between the log-probabilities of any entry of the vocabulary
    mean_gap: float  # between those of the tokens that follow

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def exact(self) -> bool:
        return not self.differences and self.max_gap == 0

    def __str__(self) -> str:
        if self.exact:
            return f"Decode has the bits of training, in the log-probabilities and all {self.compared} module outputs."
        lines = [
            f"Gap in log-probabilities: at most {self.max_gap:.3g}, and {self.mean_gap:.3g} on average for the text."
        ]
        if first := self.first:
            lines.append(
                f"First module whose bits differ: {first.module} ({first.kind}), from token {first.token} and by up to "
                f"{first.largest:.3g}. In all {len(self.differences)} of {self.compared} outputs differ."
            )
        return "\n".join([*lines, NOT_COVERED])


def parity(model: Module, tokens: Tensor, *, step: Callable[[Tensor], Tensor] | None = None) -> Parity:
    """Run `tokens` through the training forward and through decode one by one, and compare every module's output.

    Both run in eval mode, so without dropout. The training forward records gradients, as a trainer's would.

    Args:
        model: a causal language model of transformers, or any module from [B, T] tokens to [B, T, vocabulary] logits.
        tokens: [B, T] integers on the model's device, with T at least 2.
        step: needed unless the model is transformers'. It takes the next tokens [B, 1] through `model`, starting from
            an empty cache of its own, and returns their logits.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    checks.tensor("tokens", tokens, checks.INDICES)
    if tokens.ndim != 2 or tokens.shape[0] < 1 or tokens.shape[1] < 2:
        raise ValueError(f"tokens has shape {list(tokens.shape)}; it must be [B, T], with B >= 1 and T >= 2")
    options = {}
    if step is None:
        if not hasattr(model, "generate"):
            raise TypeError(f"model is a {type(model).__name__}; unless it is transformers', step must be given")
        step, options = _transformers_step(model), {"use_cache": False}

    with _recording(model) as outputs:
        with torch.inference_mode(False), torch.enable_grad():  # autograd cannot save tokens made in inference mode
            logits = _first_tensor(model(tokens.clone(), **options)).detach()
        whole, steps, gaps, followed = outputs.take(), [], [], []
        for t in range(tokens.shape[1]):
            with torch.no_grad():
                decoded = step(tokens[:, t : t + 1])
            steps.append(outputs.take())
            gap = _gap(*(x.float().contiguous().log_softmax(-1) for x in (logits[:, t], decoded[:, 0])))
            gaps.append(gap.max())
            followed.append(gap.gather(1, tokens[:, t + 1 : t + 2].long()))

    differences, compared = [], 0
    for (name, call), output in whole.items():
        if pair := _by_token(output, [x.pop((name, call), None) for x in steps], len(tokens)):
            compared += 1
            expected, actual = (x.view(torch.int64) for x in pair)  # widening keeps unequal bits unequal
            differs = (expected != actual).any(1)
            # Experts see the tokens in an order of their own, which is no difference.
            if differs.any() and not torch.equal(expected.flatten().sort().values, actual.flatten().sort().values):
                token = int(differs.nonzero()[0])
                kind = type(model.get_submodule(name)).__name__
                differences.append(Difference(name, kind, token, float(_gap(*pair).max())))
    return Parity(tuple(differences), compared, float(torch.stack(gaps).max()), float(torch.cat(followed, 1).mean()))


def _transformers_step(model: Module) -> Callable[[Tensor], Tensor]:
    cache: dict[str, Any] = {}

    def step(tokens: Tensor) -> Tensor:
        output = model(tokens, use_cache=True, **cache)
        if not (names := [name for name in ("cache", "past_key_values", "cache_params") if name in output]):
            raise TypeError(f"model is a {type(model).__name__}; it returns no cache, so step must be given")
        cache[names[0]] = output[names[0]]
        return output.logits

    return step


class _Outputs:
    def __init__(self) -> None:
        self.tensors: dict[Site, Tensor] = {}
        self.calls: collections.Counter[str] = collections.Counter()

    def add(self, name: str, output: Any) -> None:
        if (tensor := _first_tensor(output)) is not None:
            self.tensors[name, self.calls[name]] = tensor.detach().clone()  # the caller may change it in place
            self.calls[name] += 1

    def take(self) -> dict[Site, Tensor]:
        tensors, self.tensors, self.calls = self.tensors, {}, collections.Counter()
        return tensors


@contextlib.contextmanager
def _recording(model: Module) -> Iterator[_Outputs]:
    outputs = _Outputs()
    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            undo.callback(setattr, module, "training", module.training)
            if name:
                undo.enter_context(module.register_forward_hook(lambda _, __, y, name=name: outputs.add(name, y)))
        model.eval()
        yield outputs


def _first_tensor(output: Any) -> Any:
    if isinstance(output, dict):
        output = tuple(output.values())
    if isinstance(output, (tuple, list)):
        return next((x for x in output if isinstance(x, Tensor)), None)
    return output if isinstance(output, Tensor) else None


def _by_token(whole: Tensor, parts: list[Any], rows: int) -> tuple[Tensor, Tensor] | None:
    """A module's outputs in training and in decode, each as float64 [T, n]. None unless it sees each token once.

    Tokens lie along the one axis that is T times as long in training, which may be a flattened batch.
    """
    part, length = parts[0], len(parts)
    if any(x is None or x.shape != part.shape for x in parts) or whole.ndim != part.ndim or whole.is_complex():
        return None
    axes = [axis for axis in range(whole.ndim) if whole.shape[axis] != part.shape[axis]]
    if len(axes) != 1 or whole.shape[axis := axes[0]] != length * part.shape[axis]:
        return None
    outer = rows if part.shape[axis] % rows == 0 else 1
    expected = whole.unflatten(axis, (outer, length, -1)).movedim(axis + 1, 0)
    return expected.reshape(length, -1).double(), torch.stack(parts).reshape(length, -1).double()


def _gap(first: Tensor, second: Tensor) -> Tensor:
    return torch.where(first == second, 0, first - second).abs()  # equal infinities have none
