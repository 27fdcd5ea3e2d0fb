"""A `StateCache` in the place of one layer of a transformers cache."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from isodelta.cache import StateCache
from isodelta.integrations.transformers import batch
from isodelta.integrations.transformers.batch import Batch
from isodelta.nn.mixing import Form, Tensors, mix


def mix_rows(form: Form, projections: Tensors, parameters: Tensors, offsets: Tensor | None, *cached: Any) -> Tensor:
    """`mix`, with offsets that count through all rows of the batch."""
    if offsets is None:
        return mix(form, projections, parameters, None, *cached)
    end_to_end = tuple(x.flatten(0, 1)[None] for x in projections)
    return mix(form, end_to_end, parameters, offsets, *cached)[0].unflatten(0, projections[0].shape[:2])


def _new_cache(form: Form, qkv: Tensor) -> StateCache:
    """A compiled first call makes it too, and cannot trace the constructor."""
    if not torch.compiler.is_compiling():
        return form.new_cache(len(qkv), dtype=qkv.dtype, device=qkv.device, max_drafts=0)
    fields, size = _cache_fields(qkv.dtype, qkv.device, *form[:6])  # its floats may be symbolic
    storage = qkv.new_zeros((1, len(qkv), form.heads, size), dtype=torch.uint8)
    cache = object.__new__(StateCache)
    for name, value in (*fields, ("num_slots", len(qkv)), ("storage", storage)):
        setattr(cache, name, value)  # torch 2.11 cannot trace `__setstate__`
    cache._part_layers()
    return cache


@torch.compiler.assume_constant_result
def _cache_fields(dtype: torch.dtype, device: torch.device, *sizes: Any) -> tuple[tuple[tuple[str, Any], ...], int]:
    """Those that are no tensor, and the bytes of a head's block."""
    fields = Form._make((*sizes, 0.0, 1.0, None)).new_cache(0, dtype=dtype, device=device, max_drafts=0).__getstate__()
    size = fields.pop("storage").shape[3]
    return tuple(fields.items()), size


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise ValueError("the cache was filled while isodelta was enabled; without it the model needs a new one")


class _NoStates(dict):
    __missing__ = _refuse


class History(LinearAttentionLayer):
    """Row i of the batch has slot i.

    Assisted generation may take back any number of tokens, from several calls. So while it records, the slots are
    copied once and the calls' inputs kept, and `crop` runs those that stand again.
    """

    def __init__(self, form: Form, record_past: bool, length: Tensor | int) -> None:
        super().__init__()
        self.form, self.record_past, self.length = form, record_past, length
        self.conv_states = self.recurrent_states = _NoStates()
        self.cache: Any = None
        self.slots: Any = None
        self.mark: Any = None
        self.recorded: list[tuple[Tensors, Tensors, Batch]] = []

    @staticmethod
    def of(cache: Any, index: int, form: Form, device: torch.device) -> "History":
        layers = getattr(cache, "layers", ())
        layer: Any = layers[index] if index < len(layers) else None
        if type(layer) is History:
            return layer
        if type(layer) is not LinearAttentionLayer:
            raise TypeError(
                f"layer {index} of the cache is a {type(layer).__name__}; it must be a LinearAttentionLayer, as in "
                "DynamicCache(config=model.config)"
            )
        if layer.has_previous_state[0]:
            raise ValueError("the cache was filled before isodelta was enabled; it must be new, or filled since")
        # A count on the host would make a compiled step's graph differ each time.
        length = 0 if isinstance(cache, DynamicCache) else torch.zeros((), dtype=torch.int64, device=device)
        cache.layers[index] = history = History(form, layer.record_past, length)
        return history

    def extend(self, projections: Tensors, parameters: Tensors, tokens: Batch) -> Tensor:
        qkv = projections[-1]
        if self.cache is None:
            self._hold(_new_cache(self.form, qkv))
        if qkv.shape[0] != self.cache.num_slots:
            raise ValueError(f"the batch has {len(qkv)} rows; it must have the cache's {self.cache.num_slots}")
        if tokens.cu_seqlens is not None and (self.has_previous_state[0] or self.record_past):
            raise ValueError("a row holds several sequences; then the cache must be new, and record no past")
        if self.record_past:
            if not self.recorded:
                self.mark = self.cache.storage.clone()
            self.recorded.append((projections, parameters, tokens))
        mixed = self._run(projections, parameters, tokens)
        self.has_previous_state[0] = True
        self.length += qkv.shape[1]
        return mixed

    def _run(self, projections: Tensors, parameters: Tensors, tokens: Batch) -> Tensor:
        slots = self.slots if tokens.cache_slots is None else tokens.cache_slots
        return mix_rows(self.form, projections, parameters, tokens.cache_offsets, self.cache, slots)

    def _hold(self, cache: StateCache) -> None:
        self.cache, self.slots = cache, torch.arange(cache.num_slots, device=cache.storage.device)
        if isinstance(self.length, Tensor) and not torch.compiler.is_compiling():
            for x in (cache.storage, self.slots, self.length):
                torch._dynamo.mark_static_address(x)

    # What transformers asks of a cache's layer.

    is_croppable = True

    def get_seq_length(self) -> Tensor | int:
        return self.length

    def reset(self) -> None:
        if self.cache is not None:
            self.cache.reset(self.slots)
        self.has_previous_state[0], self.recorded = False, []
        self.length *= 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(self.slots.repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        sources, self.recorded = self.slots[torch.as_tensor(indices, device=self.slots.device)], []
        if len(sources) == len(self.slots):
            self.cache.copy(sources, self.slots)
        else:
            options = {"dtype": self.cache.dtype, "device": sources.device, "storage": self.cache.storage[:, sources]}
            self._hold(self.form.new_cache(len(sources), max_drafts=0, **options))

    def crop(self, tokens_to_remove: int) -> None:
        recorded, count = sum(projections[0].shape[1] for projections, *_ in self.recorded), -int(tokens_to_remove)
        if not 0 <= count <= recorded:
            raise ValueError(
                f"tokens_to_remove is {-count}; it must be from {-recorded} to 0, as only tokens since "
                "activate_past_recording and the last crop can be taken back"
            )
        if count:
            self.cache.storage.copy_(self.mark)
            self._replay(recorded - count)
            self.length -= count
        self.mark, self.recorded = None, []

    @torch.no_grad()
    def _replay(self, count: int) -> None:
        for projections, parameters, tokens in self.recorded:
            if count <= 0:
                break
            length = projections[0].shape[1]
            if tokens.live is None:
                self._run(tuple(x[:, :count] for x in projections), parameters, tokens)
            else:
                standing = tokens.live & (torch.arange(length, device=self.slots.device) < count)
                self._run(projections, parameters, batch.arrange(standing, None))
            count -= length

    update_conv_state = update_recurrent_state = _refuse
