"""Where each model keeps a delta-rule layer's projections and parameters. transformers itself is not imported."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from isodelta._core.checks import FLOATS
from isodelta.nn.linear import Linear
from isodelta.nn.mixing import Form, Tensors


class Layout(ABC):
    rule = "gdn"
    projections: tuple[str, ...]
    holders: tuple[str, ...]  # the children whose parameters are read without calling them; the norm is last

    @abstractmethod
    def project(self, layer: Any, x: Tensor) -> Tensors:
        """z, g, beta, and q, k and v, as `mix` takes them."""

    @abstractmethod
    def parameters(self, layer: Any) -> Tensors:
        """The taps, A_log, dt_bias and the norm's weight."""

    @abstractmethod
    def output(self, layer: Any) -> Module:
        """The last projection."""

    @abstractmethod
    def form(self, layer: Any) -> Form:
        """Of transformers' layer. Raises if it cannot be served."""

    def weights(self, layer: Any) -> dict[str, Tensor]:
        """As `isodelta.nn` names and shapes them."""
        return layer.state_dict()


class Qwen3_5(Layout):
    projections: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
    holders = ("conv1d", "norm")

    def project(self, layer: Any, x: Tensor) -> Tensors:
        return layer.in_proj_z(x), layer.in_proj_a(x), layer.in_proj_b(x), layer.in_proj_qkv(x)

    def parameters(self, layer: Any) -> Tensors:
        return layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.norm.weight

    def output(self, layer: Any) -> Module:
        return layer.out_proj

    def form(self, layer: Any) -> Form:
        return _checked(layer, Form("gdn", *_sizes(layer), layer.layer_norm_epsilon))


class Qwen3Next(Qwen3_5):
    """Its two projections are grouped by key head."""

    projections = ("in_proj_qkvz", "in_proj_ba", "out_proj")

    def project(self, layer: Any, x: Tensor) -> Tensors:
        return self._ungroup(layer, layer.in_proj_qkvz(x), layer.in_proj_ba(x))

    def weights(self, layer: Any) -> dict[str, Tensor]:
        weights = layer.state_dict()
        z, a, b, *qkv = self._ungroup(layer, weights.pop("in_proj_qkvz.weight").T, weights.pop("in_proj_ba.weight").T)
        parts = {"qkv": torch.cat(qkv, 1), "z": z.flatten(1), "a": a, "b": b}
        return weights | {f"in_proj_{name}.weight": x.T.contiguous() for name, x in parts.items()}

    @staticmethod
    def _ungroup(layer: Any, qkvz: Tensor, ba: Tensor) -> Tensors:
        heads, key_dim, group = layer.num_k_heads, layer.head_k_dim, layer.num_v_heads // layer.num_k_heads
        values = group * layer.head_v_dim
        q, k, v, z = qkvz.unflatten(-1, (heads, -1)).split((key_dim, key_dim, values, values), -1)
        b, a = ba.unflatten(-1, (heads, 2, group)).unbind(-2)
        return z.unflatten(-1, (group, -1)), *(x.flatten(-2) for x in (a, b, q, k, v))


class OlmoHybrid(Layout):
    projections = tuple(f"{name}_proj" for name in "qkvgabo")
    holders = ("conv1d", "o_norm")

    def project(self, layer: Any, x: Tensor) -> Tensors:
        return layer.g_proj(x), layer.a_proj(x), layer.b_proj(x), *_qkv(layer, x)

    def parameters(self, layer: Any) -> Tensors:
        return layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.o_norm.weight

    def output(self, layer: Any) -> Module:
        return layer.o_proj

    def form(self, layer: Any) -> Form:
        beta_scale = 2.0 if layer.allow_neg_eigval else 1.0
        return _checked(layer, Form("gdn", *_sizes(layer), layer.o_norm.variance_epsilon, beta_scale))

    def weights(self, layer: Any) -> dict[str, Tensor]:
        weights = layer.state_dict()
        weights["in_proj_qkv.weight"] = torch.cat([weights.pop(f"{name}_proj.weight") for name in "qkv"])
        renamed = {"g_proj": "in_proj_z", "a_proj": "in_proj_a", "b_proj": "in_proj_b", "o_proj": "out_proj"}
        for old, new in (*renamed.items(), ("o_norm", "norm")):
            weights[f"{new}.weight"] = weights.pop(f"{old}.weight")
        return weights


class KimiLinear(Layout):
    rule = "kda"
    projections = tuple(
        f"{name}_proj" for name in ("q", "k", "v", "g_a", "g_b", "forget_gate.f_a", "forget_gate.f_b", "b", "o")
    )
    holders = ("conv1d", "forget_gate", "o_norm")

    def project(self, layer: Any, x: Tensor) -> Tensors:
        forget = layer.forget_gate
        z, g = layer.g_b_proj(layer.g_a_proj(x)), forget.f_b_proj(forget.f_a_proj(x))
        return z, g, layer.b_proj(x), *_qkv(layer, x)

    def parameters(self, layer: Any) -> Tensors:
        return layer.conv1d.weight, layer.forget_gate.A_log, layer.forget_gate.dt_bias, layer.o_norm.weight

    def output(self, layer: Any) -> Module:
        return layer.o_proj

    def form(self, layer: Any) -> Form:
        sizes = layer.num_heads, layer.num_heads, layer.head_dim, layer.head_dim
        return _checked(layer, Form("kda", *sizes, layer.conv_kernel_size, layer.layer_norm_epsilon))


LAYOUTS: dict[str, Layout] = {
    "Qwen3_5GatedDeltaNet": Qwen3_5(),
    "Qwen3_5MoeGatedDeltaNet": Qwen3_5(),
    "Qwen3NextGatedDeltaNet": Qwen3Next(),
    "OlmoHybridGatedDeltaNet": OlmoHybrid(),
    "KimiLinearDeltaAttention": KimiLinear(),
}


def of(module: Module) -> Layout | None:
    """None for any other class. A subclass, or a checkpoint's own code of the same name, may compute anything."""
    kind = type(module)
    return LAYOUTS.get(kind.__name__) if kind.__module__.startswith("transformers.models.") else None


def check_plain(name: str, projection: Any) -> None:
    """Raise unless `isodelta.linear` can stand in for it, which it cannot for an adapter or quantised weights."""
    kind = type(projection)
    if kind.forward not in (torch.nn.Linear.forward, Linear.forward):
        raise ValueError(
            f"{name} is a {kind.__module__}.{kind.__name__}; to run on isodelta.linear it must be a plain "
            "torch.nn.Linear, with any adapter merged"
        )
    if type(weight := projection.weight) is not torch.nn.Parameter or weight.dtype not in FLOATS:
        raise ValueError(
            f"{name}.weight is a {type(weight).__name__} of {weight.dtype}; to run on isodelta.linear it must be a "
            "plain Parameter in bf16, fp16 or fp32"
        )


def check_holders(layer: Any, layout: Layout) -> None:
    """An adapter acts when its module is called, and these never are."""
    for name in layout.holders:
        if "base_layer" in (holder := layer._modules[name])._modules:
            raise ValueError(
                f"{name} of a linear-attention layer is a {type(holder).__module__}.{type(holder).__name__}; isodelta "
                "reads its weight without calling it, so the adapter must be merged, or leave it out"
            )


def _qkv(layer: Any, x: Tensor) -> Tensors:
    return layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)


def _sizes(layer: Any) -> tuple[int, int, int, int, int]:
    return layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, layer.conv_kernel_size


def _checked(layer: Any, form: Form) -> Form:
    if layer.activation not in ("silu", "swish"):
        raise ValueError(f"hidden_act is {layer.activation!r}; it must be 'silu' or 'swish'")
    form.check()
    return form
