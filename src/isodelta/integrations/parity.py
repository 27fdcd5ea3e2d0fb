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

    rows, length = tokens.shape
    with _recording(model) as outputs:
        with torch.enable_grad():
            logits = _first_tensor(model(tokens, **options)).detach()
        whole = outputs.take()
        errors: dict[Site, list[Tensor]] = {site: [] for site in whole}
        gaps, followed = [], []
        for t in range(length):
            with torch.no_grad():
                decoded = step(tokens[:, t : t + 1])
            for site, part in outputs.take().items():
                if site in whole and (expected := _at(whole[site], part, rows, length, t)) is not None:
                    errors[site].append(_error(expected, part))
            gap = _gap(*(x.float().contiguous().log_softmax(-1) for x in (logits[:, t], decoded[:, 0])))
            gaps.append(gap.max())
            followed.append(gap.gather(1, tokens[:, t + 1 : t + 2].long()))

    # A module that does not see each token once, such as an expert, cannot be compared.
    compared = {site: torch.stack(steps).cpu() for site, steps in errors.items() if len(steps) == length}
    differences = tuple(
        Difference(
            name, type(model.get_submodule(name)).__name__, int((by_token != -1).byte().argmax()), float(largest)
        )
        for (name, _), by_token in compared.items()
        if (largest := by_token.max()) != -1
    )
    return Parity(differences, len(compared), float(torch.stack(gaps).max()), float(torch.cat(followed, 1).mean()))


def _transformers_step(model: Module) -> Callable[[Tensor], Tensor]:
    cache: dict[str, Any] = {}

    def step(tokens: Tensor) -> Tensor:
        output = model(tokens, use_cache=True, **cache)
        cache.update({name: output[name] for name in ("past_key_values", "cache_params", "cache") if name in output})
        if not cache:
            raise TypeError(f"model is a {type(model).__name__}; it returns no cache, so step must be given")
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


def _at(whole: Tensor, part: Tensor, rows: int, length: int, t: int) -> Tensor | None:
    """Token t of a module's output. Tokens lie along the one axis that is `length` times that of a step's output."""
    axes = [axis for axis, sizes in enumerate(zip(whole.shape, part.shape, strict=False)) if sizes[0] != sizes[1]]
    if whole.ndim != part.ndim or len(axes) != 1 or not part.numel() or whole.numel() != length * part.numel():
        return None
    if part.shape[axis := axes[0]] == 1:
        return whole.narrow(axis, t, 1)
    if part.shape[axis] % rows:
        return None
    return whole.unflatten(axis, (rows, length, -1)).select(axis + 1, t).flatten(axis, axis + 1)  # a flattened batch


def _error(expected: Tensor, actual: Tensor) -> Tensor:
    """The largest difference, or -1 if all bits are equal."""
    bytes_of = [x.to(expected.dtype).flatten().contiguous().view(torch.uint8) for x in (expected, actual)]
    return torch.where((bytes_of[0] == bytes_of[1]).all(), -1, _gap(expected.double(), actual.double()).max())


def _gap(first: Tensor, second: Tensor) -> Tensor:
    return torch.where(first == second, 0, first - second).abs()  # equal infinities have none
