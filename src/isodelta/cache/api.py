"""The public cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from isodelta._conv import api as conv_api
from isodelta._core import checks, library, plans, rows
from isodelta._core.checks import FLOATS
from isodelta._delta import api as delta_api
from isodelta._delta import validate as delta_validate
from isodelta._delta.api import Gates
from isodelta.cache import ops, validate

Snapshot = tuple[Tensor, Tensor]
F = TypeVar("F", bound=Callable[..., Any])


def narrowed(cache: "StateCache", layer: int) -> tuple["StateCache", int]:
    """The same layer as the only one of a cache. Layers then differ only in their address, and share their plans."""
    if torch.compiler.is_compiling():  # whose graph should change the whole storage, and no view of it
        return cache, layer
    whole, layers = cache._apart
    if whole is cache.storage and type(layer) is int and 0 <= layer < len(layers):
        return layers[layer], 0
    return cache, layer


def _planned_for_any_layer(method: F) -> F:
    planned = plans.planned(method)

    @functools.wraps(method)
    def call(self: "StateCache", *arguments: Any, layer: int = 0, **keywords: Any) -> Any:
        self, layer = narrowed(self, layer)
        return planned(self, *arguments, layer=layer, **keywords)

    return cast(F, call)


@dataclass(eq=False, init=False, repr=False)  # its fields are what a planned call depends on
class StateCache:
    """Slots, each holding one sequence's history in every layer. However a sequence is cut into calls, its outputs
    and states have the bits of one `gated_delta_rule` (or `kimi_delta_attention`, or `causal_conv1d`) call.

    Slots, counts and positions are int32 or int64 tensors [N] on the cache's device. A negative slot means no request.

    Args:
        heads, v_heads, key_dim, value_dim: H, HV, K and V of the rule.
        dtype: that of q, k, v and the convolution's input.
        rule: "gdn" or "kda".
        conv_width: W of the convolution over the 2 H K + HV V channels of q, k and v, if there is one.
        max_drafts: how many provisional tokens a slot can hold, up to 32.
        storage: uint8 memory of the caller's, in the shape that `storage_shape` gives. It is taken as it is, and zero
            bytes are an empty history. Its address and outer strides must be multiples of 16.
        format: the `format` of the cache that wrote `storage`, to have any other refused.
    """

    storage: Tensor  # [layers, slots, H, bytes]; each key head's block is self-contained
    format: str  # blocks may move, as bytes, between caches whose formats are equal

    def __init__(
        self,
        num_slots: int,
        heads: int,
        v_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        dtype: torch.dtype,
        device: torch.device | str | int,
        rule: str = "gdn",
        layers: int = 1,
        conv_width: int | None = None,
        max_drafts: int = 8,
        storage: Tensor | None = None,
        format: str | None = None,
    ) -> None:
        validate.sizes(num_slots, heads, v_heads, key_dim, value_dim, dtype, rule, layers, conv_width, max_drafts)
        device = validate.device(device)
        self.num_slots, self.heads, self.v_heads, self.layers = num_slots, heads, v_heads, layers
        self.key_dim, self.value_dim, self.dtype, self.rule = key_dim, value_dim, dtype, rule
        self.conv_width, self.max_drafts = conv_width, max_drafts
        self.format = ops.format_on(device, rule, dtype, v_heads // heads, key_dim, value_dim, conv_width, max_drafts)
        if format is not None:
            validate.format(format, self.format)
        shape = (layers, num_slots, heads, ops.geometry_of(self.format).size)
        validate.block(shape[3], heads, v_heads)
        if storage is None:
            with torch.inference_mode(False):
                storage = torch.zeros(shape, dtype=torch.uint8, device=device)
        validate.storage(storage, shape, device)
        self.storage = storage
        self._part_layers()

    def _part_layers(self) -> None:
        """For `narrowed`."""
        apart = [object.__new__(type(self)) for _ in range(self.layers if self.layers > 1 else 0)]
        for layer, own in enumerate(apart):
            own.__setstate__(self.__getstate__() | {"storage": self.storage[layer : layer + 1], "layers": 1})
        self._apart = self.storage, apart

    def __getstate__(self) -> dict[str, Any]:
        """Without the layers' views, to which pickle would give memory of their own."""
        return {name: value for name, value in vars(self).items() if name != "_apart"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._part_layers()

    @classmethod
    def storage_shape(cls, num_slots: int, *sizes: int, **options: Any) -> tuple[int, int, int, int]:
        """[layers, slots, H, bytes] for a cache of these arguments, without allocating it."""
        validate.count("num_slots", num_slots, 0)
        layers, _, heads, size = cls(0, *sizes, **options).storage.shape
        return layers, num_slots, heads, size

    @property
    def device(self) -> torch.device:
        return self.storage.device

    def __repr__(self) -> str:
        return f"StateCache({self.layers} layers, {self.num_slots} slots, {self.heads} key heads, {self.format})"

    @_planned_for_any_layer
    def extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        slots: Tensor,
        *,
        layer: int = 0,
        cu_seqlens: Tensor | None = None,
        drafts: Tensor | int = 0,
        snapshot: Snapshot | None = None,
        scale: float | None = None,
        normalize_qk: bool = True,
        gates: Gates | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Continue the history in `slots[n]` with sequence n, and return o. The rest is as in `gated_delta_rule`.

        Args:
            drafts: how many of each sequence's last tokens are provisional, until `commit`. They add to those
                pending. A token that is no draft commits all before it.
            snapshot: (positions, targets). Slot `targets[n]`, unless negative, also receives the history up to
                `positions[n]`: a multiple of 64 that this call's committed tokens reach, counted from the history's
                start.
            normalize_qk: must stay the same throughout a history.
            out: where to write o.
        """
        if torch._C._is_any_autocast_enabled():
            q, k, v = map(library.autocast, (q, k, v))
            checks.tensor("q under autocast", q, (self.dtype,), self.device)
        by_channel = self.rule == "kda"
        checks.tensor("q", q, (self.dtype,), self.device)
        sequences = delta_validate.tokens(q, k, v, g, beta, cu_seqlens, by_channel)
        checks.shape("q", q, "B, T, H, K", (*q.shape[:2], self.heads, self.key_dim))
        checks.shape("v", v, "B, T, HV, V", (*q.shape[:2], self.v_heads, self.value_dim))
        form = delta_validate.gates(delta_api.gate_form(gates), v, self.key_dim if by_channel else None)
        checks.flag("normalize_qk", normalize_qk)
        scale = self.key_dim**-0.5 if scale is None else checks.number("scale", scale)
        requests = self._requests(layer, slots, drafts, snapshot, sequences, v, cu_seqlens)
        if out is None:
            out = rows.fresh(v)
        else:
            validate.out(out, v)
        tokens = (q, k, v, g, beta, form.A_log, form.dt_bias)
        ops.extend(*requests, *tokens, cu_seqlens, form.lower_bound, form.beta_scale, scale, normalize_qk, out)
        return library.without_backward(out, *tokens)

    @_planned_for_any_layer
    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        slots: Tensor,
        *,
        layer: int = 0,
        cu_seqlens: Tensor | None = None,
        drafts: Tensor | int = 0,
        snapshot: Snapshot | None = None,
        activation: str | None = None,
    ) -> Tensor:
        """`causal_conv1d`, continued from the slots. x is [B, T, D], with all of q's channels, then k's, then v's.

        Give it the slots, offsets, drafts and snapshot that `extend` gets.
        """
        channels, width = self._conv_sizes()
        checks.tensor("x", x, (self.dtype,), self.device)
        checks.rank("x", x, "B, T, D")
        checks.shape("x", x, "B, T, 2 H K + HV V", (*x.shape[:2], channels))
        sequences = conv_api.check_inputs(x, weight, bias, cu_seqlens)
        checks.shape("weight", weight, "D, conv_width", (channels, width))
        requests = self._requests(layer, slots, drafts, snapshot, sequences, x, cu_seqlens)
        y = ops.conv(*requests, x, weight, bias, cu_seqlens, conv_api.is_silu(activation))
        return library.without_backward(y, x, weight, bias)

    @plans.planned
    def commit(self, slots: Tensor, counts: Tensor, *, snapshot: Snapshot | None = None) -> None:
        """In all layers, keep the first `counts[n]` pending drafts and forget the rest. See `extend` for `snapshot`."""
        sequences = validate.indices("slots", slots, self.device)
        validate.indices("counts", counts, self.device, sequences)
        ops.commit(self.storage, self.format, slots, counts, *validate.snapshot(snapshot, self.device, sequences))

    @plans.planned
    def reset(self, slots: Tensor) -> None:
        """Leave an empty history in all layers, as in a new cache."""
        validate.indices("slots", slots, self.device)
        ops.reset(self.storage, self.format, slots)

    @plans.planned
    def copy(self, source: Tensor, target: Tensor) -> None:
        """Fork histories in all layers, drafts included. Sources may repeat, and all are read before any write."""
        validate.indices("target", target, self.device, validate.indices("source", source, self.device))
        ops.copy(self.storage, self.format, source, target)

    @_planned_for_any_layer
    def state(self, slots: Tensor, *, layer: int = 0) -> Tensor:
        """[N, HV, K, V] in fp32, after the committed tokens."""
        return ops.state(*self._place(layer, slots))

    @_planned_for_any_layer
    def conv_state(self, slots: Tensor, *, layer: int = 0) -> Tensor:
        """[N, D, W - 1]: the last committed inputs of the convolution, as `causal_conv1d` returns them."""
        self._conv_sizes()
        return ops.conv_state(*self._place(layer, slots))

    @_planned_for_any_layer
    def lengths(self, slots: Tensor, *, layer: int = 0) -> Tensor:
        """[N] in int32: the committed tokens since the last `reset` or `load`."""
        return ops.lengths(*self._place(layer, slots))

    @_planned_for_any_layer
    def load(self, slots: Tensor, state: Tensor, *, layer: int = 0, conv_state: Tensor | None = None) -> None:
        """Start a layer's history anew from these states. The convolution's is zero by default.

        Positions count from here. What follows has the bits of an uncut call only if `state` was taken at a multiple
        of 64.
        """
        place = self._place(layer, slots)
        checks.tensor("state", state, FLOATS, self.device)
        checks.shape("state", state, "N, HV, K, V", (slots.shape[0], self.v_heads, self.key_dim, self.value_dim))
        if conv_state is not None:
            channels, width = self._conv_sizes()
            checks.tensor("conv_state", conv_state, FLOATS, self.device)
            checks.shape("conv_state", conv_state, "N, D, W - 1", (slots.shape[0], channels, width - 1))
        ops.load(*place, state, conv_state)

    def _conv_sizes(self) -> tuple[int, int]:
        if self.conv_width is None:
            raise ValueError("this cache holds no convolution; it must be made with conv_width")
        return 2 * self.heads * self.key_dim + self.v_heads * self.value_dim, self.conv_width

    def _place(self, layer: int, slots: Tensor, sequences: int | None = None) -> tuple[Tensor, str, int, Tensor]:
        validate.count("layer", layer, 0, self.layers - 1)
        validate.indices("slots", slots, self.device, sequences)
        return self.storage, self.format, layer, slots

    def _requests(
        self,
        layer: int,
        slots: Tensor,
        drafts: Tensor | int,
        snapshot: Snapshot | None,
        sequences: int,
        x: Tensor,
        cu_seqlens: Tensor | None,
    ) -> tuple[Any, ...]:
        """The first arguments of `ops.extend` and `ops.conv`."""
        place = self._place(layer, slots, sequences)
        each, common = validate.drafts(drafts, self.max_drafts, sequences, x, cu_seqlens)
        return *place, each, common, *validate.snapshot(snapshot, self.device, sequences)
