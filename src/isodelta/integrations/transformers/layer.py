"""The `forward`s that replace those of a linear-attention layer and of the decoder around it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from isodelta.integrations.transformers import batch, dense
from isodelta.integrations.transformers.classes import Extended
from isodelta.integrations.transformers.history import History, mix_rows
from isodelta.nn.layouts import Layout, check_holders
from isodelta.nn.mixing import Form


class Settings(NamedTuple):
    layout: Layout
    form: Form
    exact: bool


class Decoder(Extended):
    """Describes the batch once for all layers. They do not get its positions, which may alone mark packing."""

    def around(
        self: Any,
        forward: Callable[..., Any],
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        tokens = input_ids if input_ids is not None else rest[1] if len(rest) > 1 else keywords.get("inputs_embeds")
        if tokens is not None:
            mask = attention_mask.get("linear_attention") if isinstance(attention_mask, dict) else attention_mask
            # Compiled code cannot see that positions do not restart, and a caller's own cache is no place for packing.
            cached = any(x is not None for x in (*rest[:1], keywords.get("past_key_values"), keywords.get("cache")))
            positions = None if cached and torch.compiler.is_compiling() else position_ids
            packing = keywords.get("cu_seq_lens_q"), keywords.get("seq_idx")
            keywords["isodelta_batch"] = batch.describe(tokens, mask, positions, *packing)
            if "full_attention" not in self.config.layer_types:
                # Nothing reads a mask or positions, and transformers cannot make them from such a model's cache.
                attention_mask = {"linear_attention": None}
                position_ids = tokens.new_zeros(tokens.shape[:2], dtype=torch.int64)
        if rest:
            return forward(self, input_ids, attention_mask, position_ids, *rest, **keywords)
        return forward(self, input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, **keywords)


class DeltaLayer(Extended):
    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Any = None,  # the cache's name in transformers 5.17
        isodelta_batch: batch.Batch | None = None,
        cu_seq_lens_q: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **_: Any,  # every layer of a model gets all of its call's keywords
    ) -> Tensor:
        if isodelta_batch is None:
            isodelta_batch = batch.describe(hidden_states, attention_mask, None, cu_seq_lens_q, seq_idx)
        run = _run
        if "_hf_hook" in self._modules["conv1d"].__dict__:  # accelerate may have to fetch parameters
            run = force_accelerate_hooks(list(self.isodelta.layout.holders))(run)
        return run(self, hidden_states, cache_params if cache is None else cache, isodelta_batch)

    def extra_repr(self: Any) -> str:
        return f"kernels=isodelta, exact_linear={self.isodelta.exact}"


def _run(layer: Any, x: Tensor, cache: Any, tokens: batch.Batch) -> Tensor:
    layout, form, exact = layer.isodelta
    check_holders(layer, layout)  # an adapter may have been added since `enable`
    if exact:
        _check_exact(layer, layout)
    inputs = layout.project(layer, tokens.gather(x)), layout.parameters(layer)
    if cache is None:
        return tokens.scatter(layout.output(layer)(mix_rows(form, *inputs, tokens.cu_seqlens)))

    history = History.of(cache, layer.layer_idx, form, x.device)
    learning = torch.is_grad_enabled() and any(tensor.requires_grad for part in inputs for tensor in part)
    if tokens.cu_seqlens is not None or (learning and not history.has_previous_state[0]):
        # Models make a cache by default, in training too. It has no backward, and keeps only a row's last sequence.
        with torch.no_grad():
            history.extend(*inputs, tokens)
        mixed = mix_rows(form, *inputs, tokens.cu_seqlens)
    else:
        mixed = history.extend(*inputs, tokens)
    return tokens.scatter(layout.output(layer)(mixed))


def _check_exact(layer: Any, layout: Layout) -> None:
    """An adapter may have been added since `enable`."""
    for path in layout.projections:
        projection = layer
        for name in path.split("."):
            projection = projection._modules[name]
        if not isinstance(projection, dense.Linear):
            raise ValueError(
                f"{path} has become a {type(projection).__module__}.{type(projection).__name__}, which isodelta.linear "
                "cannot serve; merge the adapter, or call enable without exact_linear"
            )
