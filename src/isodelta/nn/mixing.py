"""What every delta-rule layer does between its projections: the convolution, the rule and the gated norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from isodelta import distributed
from isodelta._conv.api import causal_conv1d
from isodelta._core import checks, plans
from isodelta._delta import validate as delta_validate
from isodelta._delta.api import Gates, gated_delta_rule, kimi_delta_attention
from isodelta._delta.call import GateForm
from isodelta._norm.api import check_eps, gated_rms_norm
from isodelta.cache import StateCache, validate
from isodelta.cache.api import narrowed

Tensors = tuple[Tensor, ...]


class Form(NamedTuple):
    """A layer's sizes and options."""

    rule: str  # "gdn" or "kda"
    heads: int
    v_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    eps: float
    beta_scale: float = 1.0
    lower_bound: float | None = None

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        return self.heads * self.key_dim, self.heads * self.key_dim, self.v_heads * self.value_dim

    def check(self) -> None:
        validate.sizes(0, *self[1:5], torch.float32, self.rule, 1, self.conv_width, 0)
        checks.number("beta_scale", self.beta_scale)  # a cache and the rule would take None for these two
        validate.count("conv_width", self.conv_width, 0)
        check_eps(self.eps)
        options = GateForm(lower_bound=self.lower_bound, beta_scale=self.beta_scale)
        delta_validate.gates(options, torch.empty(0, 0, 0, 0, device="meta"))

    def check_cache(self, cache: StateCache) -> None:
        """Before the convolution changes a cache that the rule would then refuse."""
        if not isinstance(cache, StateCache):
            raise TypeError(f"cache is a {type(cache).__name__}; it must be an isodelta.StateCache")
        if not self.fits(cache):
            names = ", ".join(self._fields[:6])
            raise ValueError(f"cache has ({names}) = {_sizes(cache)}; it must have the layer's {self[:6]}")

    def fits(self, cache: StateCache) -> bool:
        return _sizes(cache) == self[:6]

    def new_cache(self, num_slots: int, **options: Any) -> StateCache:
        sizes = self.heads, self.v_heads, self.key_dim, self.value_dim
        return StateCache(num_slots, *sizes, rule=self.rule, conv_width=self.conv_width, **options)


def _sizes(cache: StateCache) -> tuple[Any, ...]:
    return cache.rule, cache.heads, cache.v_heads, cache.key_dim, cache.value_dim, cache.conv_width


def mix(
    form: Form,
    projections: Tensors,
    parameters: Tensors,
    cu_seqlens: Tensor | None,
    cache: StateCache | None = None,
    slots: Tensor | None = None,
    context: distributed.Context | None = None,
    **options: Any,
) -> Tensor:
    """From a layer's projections to the input of its last one, [B, T, HV * V]. `options` are for the cache.

    Args:
        projections: z, which gates the output; the logits g and beta; and q, k and v, side by side or apart. All are
            [B, T, channels], and z may also be [B, T, ..., V].
        parameters: the taps, A_log, dt_bias and the norm's weight, shaped as models hold them.
    """
    if len(projections) > 4 and (cache is not None or context is not None):  # their convolutions take one tensor
        projections = (*projections[:3], torch.cat(projections[3:], -1))
    if cache is not None and "layer" in options:
        cache, options["layer"] = narrowed(cache, options["layer"])
    return _mix(form, cu_seqlens, cache, slots, context, *parameters, *projections, **options)


@plans.planned
def _mix(
    form: Form, cu_seqlens: Tensor | None, cache: StateCache | None, slots: Any, context: distributed.Context | None,
    taps: Tensor, A_log: Tensor, dt_bias: Tensor, norm_weight: Tensor, z: Tensor, g: Tensor, beta: Tensor,
    *qkv: Tensor, **options: Any,
) -> Tensor:  # fmt: skip
    taps = taps.squeeze(1)
    if context is not None:
        parts = [distributed.causal_conv1d(qkv[0], taps, activation="silu", context=context)[0]]
    elif cache is None:
        pairs = zip(qkv, taps.split(form.channels) if len(qkv) > 1 else [taps], strict=True)
        parts = [causal_conv1d(x, weight, activation="silu", cu_seqlens=cu_seqlens)[0] for x, weight in pairs]
    else:
        kind = type(cache)  # torch.compile cannot follow the bound methods of a cache that its graph has made
        parts = [kind.conv(cache, qkv[0], taps, None, slots, cu_seqlens=cu_seqlens, activation="silu", **options)]

    q, k, v = parts if len(parts) > 1 else parts[0].split(form.channels, -1)
    q, k = q.unflatten(-1, (form.heads, form.key_dim)), k.unflatten(-1, (form.heads, form.key_dim))
    v = v.unflatten(-1, (form.v_heads, form.value_dim))
    if kda := form.rule == "kda":
        g = g.unflatten(-1, (form.v_heads, form.key_dim))
    gates = Gates(A_log.flatten(), dt_bias, beta_scale=form.beta_scale, lower_bound=form.lower_bound)
    if context is not None:
        sharded = distributed.kimi_delta_attention if kda else distributed.gated_delta_rule
        o, _ = sharded(q, k, v, g, beta, gates=gates, context=context)
    elif cache is None:
        rule = kimi_delta_attention if kda else gated_delta_rule
        o, _ = rule(q, k, v, g, beta, gates=gates, cu_seqlens=cu_seqlens)
    else:
        o = kind.extend(cache, q, k, v, g, beta, slots, gates=gates, cu_seqlens=cu_seqlens, **options)

    z = z.view(o.shape) if z.ndim == 3 else z
    return gated_rms_norm(o.view(z.shape), z, norm_weight, form.eps, activation="sigmoid" if kda else "silu").flatten(2)
