"""Whole delta-rule layers. Their parameters have the names and shapes of transformers' Qwen3.5 and Kimi-Linear."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from isodelta._core import checks
from isodelta.cache import StateCache, validate
from isodelta.distributed import Context
from isodelta.nn import layouts
from isodelta.nn.linear import Linear
from isodelta.nn.mixing import Form, mix
from isodelta.nn.norms import Device, GatedRMSNorm

Layer = TypeVar("Layer", bound="_DeltaLayer")


class _DeltaLayer(Module):
    layout: layouts.Layout

    def __init__(self, hidden_size: int, form: Form, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        validate.count("hidden_size", hidden_size, 1)
        form.check()
        self.hidden_size, self.form = hidden_size, form
        channels = sum(form.channels)
        self.conv1d = torch.nn.Conv1d(
            channels, channels, form.conv_width, groups=channels, bias=False, device=device, dtype=dtype
        )

    def forward(
        self,
        x: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        cache: StateCache | None = None,
        slots: Tensor | None = None,
        layer: int | None = None,
        drafts: int | Tensor = 0,
        snapshot: tuple[Tensor, Tensor] | None = None,
        context: Context | None = None,
    ) -> Tensor:
        """[B, T, hidden_size] to the same. A token's result has the same bits however its sequence is cut or batched.

        Args:
            cu_seqlens: [N + 1] offsets of N sequences that lie end to end in a batch of one.
            cache: from `new_cache`. Each sequence continues the history in its slot, and there is no backward.
            slots, layer, drafts, snapshot: as for `StateCache.extend`. `layer` may be left out if the cache has one.
            context: x holds this rank's tokens of a sharded batch. See `isodelta.distributed`.
        """
        checks.tensor("x", x, checks.FLOATS, self.conv1d.weight.device)
        checks.rank("x", x, "B, T, hidden_size")
        checks.shape("x", x, "B, T, hidden_size", (*x.shape[:2], self.hidden_size))
        options: dict[str, Any] = {}
        if cache is not None:
            self.form.check_cache(cache)
            if layer is None and cache.layers > 1:
                raise ValueError(f"layer is None; the cache has {cache.layers} layers, so it must say which")
            options = {"layer": 0 if layer is None else layer, "drafts": drafts, "snapshot": snapshot}
        elif not (slots is None and layer is None and snapshot is None and isinstance(drafts, int) and drafts == 0):
            raise ValueError("slots, layer, drafts and snapshot would have no effect; they need a cache")
        if context is not None:
            if cache is not None or cu_seqlens is not None:
                raise ValueError("context holds the batch's offsets; it cannot go with cu_seqlens or a cache")
            options = {"context": context}
        if cache is None and torch.is_grad_enabled():
            x = _without_padding(x, cu_seqlens, context)
        layout = self.layout
        mixed = mix(self.form, layout.project(self, x), layout.parameters(self), cu_seqlens, cache, slots, **options)
        return layout.output(self)(mixed)

    def new_cache(
        self, num_slots: int, *, layers: int = 1, max_drafts: int = 8, dtype: torch.dtype | None = None
    ) -> StateCache:
        """For `layers` layers like this one. `dtype` is the activations': by default autocast's, or the weights'."""
        taps = self.conv1d.weight
        if dtype is None:
            casting = torch.is_autocast_enabled(taps.device.type)
            dtype = torch.get_autocast_dtype(taps.device.type) if casting else taps.dtype
        return self.form.new_cache(num_slots, dtype=dtype, device=taps.device, layers=layers, max_drafts=max_drafts)

    @classmethod
    def from_transformers(cls: type[Layer], module: Module) -> Layer:
        """A copy of a linear-attention layer of Qwen3.5, Qwen3-Next, OLMo-hybrid or Kimi-Linear, options included."""
        source = layouts.of(module)
        if source is None or source.rule != cls.layout.rule:
            names = " or ".join(name for name, x in layouts.LAYOUTS.items() if x.rule == cls.layout.rule)
            raise TypeError(f"module is a {type(module).__name__}; it must be a {names}")
        for name in source.projections:
            layouts.check_plain(name, module.get_submodule(name))
        with torch.device("meta"):
            copy = cls._of_form(module.hidden_size, source.form(module))  # type: ignore[attr-defined]
        copy.load_state_dict({name: x.detach().clone() for name, x in source.weights(module).items()}, assign=True)
        return copy.train(module.training)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.form._asdict().items() if name != "rule")


def _without_padding(x: Tensor, cu_seqlens: Tensor | None, context: Context | None) -> Tensor:
    """Rows outside every sequence become zero. A projection's gradient sums over all rows, and 0 * NaN is NaN."""
    if isinstance(context, Context):
        cu_seqlens = context.offsets_if_padded(x)
    if cu_seqlens is None:
        return x
    checks.packing(cu_seqlens, len(x), x.device)
    row = torch.arange(x.shape[1], device=x.device)[:, None]
    return torch.where((row >= cu_seqlens[0]) & (row < cu_seqlens[-1]), x, 0)


class GatedDeltaNet(_DeltaLayer):
    """Projections, a short convolution, the gated delta rule, a gated RMSNorm and the output projection.

    `v_heads` is `heads` by default. A `beta_scale` of 2 allows negative eigenvalues, as in OLMo-hybrid.
    """

    layout = layouts.Qwen3_5()

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        v_heads: int | None = None,
        key_dim: int = 128,
        value_dim: int = 128,
        *,
        conv_width: int = 4,
        beta_scale: float = 1.0,
        eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        v_heads = heads if v_heads is None else v_heads
        form = Form("gdn", heads, v_heads, key_dim, value_dim, conv_width, eps, beta_scale)
        super().__init__(hidden_size, form, device, dtype)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj_qkv = Linear(hidden_size, sum(form.channels), bias=False, **factory)
        self.in_proj_z = Linear(hidden_size, v_heads * value_dim, bias=False, **factory)
        self.in_proj_a = Linear(hidden_size, v_heads, bias=False, **factory)
        self.in_proj_b = Linear(hidden_size, v_heads, bias=False, **factory)
        self.A_log, self.dt_bias = _gate_parameter(device, v_heads), _gate_parameter(device, v_heads)
        self.norm = GatedRMSNorm(value_dim, eps, **factory)
        self.out_proj = Linear(v_heads * value_dim, hidden_size, bias=False, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_gates(self.A_log, self.dt_bias)

    @classmethod
    def _of_form(cls, hidden_size: int, form: Form) -> "GatedDeltaNet":
        sizes = form.heads, form.v_heads, form.key_dim, form.value_dim
        return cls(hidden_size, *sizes, conv_width=form.conv_width, beta_scale=form.beta_scale, eps=form.eps)


class KimiDeltaAttention(_DeltaLayer):
    """The same with a decay for each key channel. That gate and the output's come from projections of low rank.

    With `lower_bound` the log decay stays above it: see `isodelta.Gates`.
    """

    layout = layouts.KimiLinear()

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        head_dim: int = 128,
        *,
        conv_width: int = 4,
        beta_scale: float = 1.0,
        lower_bound: float | None = None,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        form = Form("kda", heads, heads, head_dim, head_dim, conv_width, eps, beta_scale, lower_bound)
        super().__init__(hidden_size, form, device, dtype)
        width = heads * head_dim
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden_size, width, bias=False, **factory) for _ in range(3))
        self.forget_gate = _ForgetGate(hidden_size, form, device, dtype)
        self.b_proj = Linear(hidden_size, heads, bias=False, **factory)
        self.g_a_proj = Linear(hidden_size, head_dim, bias=False, **factory)
        self.g_b_proj = Linear(head_dim, width, bias=False, **factory)
        self.o_norm = GatedRMSNorm(head_dim, eps, activation="sigmoid", **factory)
        self.o_proj = Linear(width, hidden_size, bias=False, **factory)

    @classmethod
    def _of_form(cls, hidden_size: int, form: Form) -> "KimiDeltaAttention":
        return cls(hidden_size, form.heads, form.key_dim, conv_width=form.conv_width, eps=form.eps)


class _ForgetGate(Module):
    """Only holds what makes the decay."""

    def __init__(self, hidden_size: int, form: Form, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        heads, head_dim, self.bounded = form.heads, form.key_dim, form.lower_bound is not None
        self.f_a_proj = Linear(hidden_size, head_dim, bias=False, device=device, dtype=dtype)
        self.f_b_proj = Linear(head_dim, heads * head_dim, bias=False, device=device, dtype=dtype)
        self.A_log, self.dt_bias = _gate_parameter(device, 1, 1, heads, 1), _gate_parameter(device, heads * head_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_gates(self.A_log, self.dt_bias)
        if self.bounded:  # there the rate multiplies the bias, and a large one would saturate the sigmoid
            torch.nn.init.zeros_(self.A_log)


def _gate_parameter(device: Device, *shape: int) -> Parameter:
    """In fp32 whatever the layer's dtype: in bf16 an optimiser's steps would round away."""
    return Parameter(torch.empty(shape, device=device, dtype=torch.float32))


@torch.no_grad()
def _reset_gates(A_log: Tensor, dt_bias: Tensor) -> None:
    """Rates from 1 to 16 and steps from 0.001 to 0.1, so that memories start from one to a thousand tokens long."""
    A_log.uniform_(1, 16).log_()
    dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()  # the inverse of softplus
