"""Example calls for all that a module or a cache can be asked to do."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from isodelta import nn
from isodelta._core.checks import FLOATS
from isodelta._warmup.examples import Example
from isodelta.cache import StateCache
from isodelta.integrations.transformers import dense
from isodelta.nn.mixing import mix

Dtypes = Sequence[torch.dtype]
LAYERS = nn.GatedDeltaNet, nn.KimiDeltaAttention
_LINEARS = nn.Linear, dense.Linear
_NORMS = nn.RMSNorm, nn.GatedRMSNorm, dense.Norm, dense.ZeroCenteredNorm


def distinct(model: Module) -> list[Module]:
    """One of each kind among the modules that run on isodelta."""
    found: dict[Any, Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, _LINEARS + _NORMS) or is_layer(module):
            if any(x.is_meta or hasattr(x, "placements") for x in module.parameters()):
                raise ValueError(f"{name or 'model'} is sharded or on the meta device; warm up before that, or a copy")
            forms = tuple((x.shape, x.dtype, x.device, x.requires_grad) for x in module.parameters())
            found.setdefault((type(module), repr(module), vars(module).get("isodelta"), forms), module)
    return [*found.values()]


def is_layer(module: Module) -> bool:
    return isinstance(module, LAYERS) or "isodelta" in vars(module)  # the latter is one of transformers', enabled


def of_rows(module: Any, model: Module) -> Iterator[Example]:
    """A norm may meet activations of any of the model's dtypes. Hooks are left out."""
    weight, forward = module.weight, partial(type(module).forward, module)
    if isinstance(module, _LINEARS):
        for rows in (1, 3):
            yield partial(forward, weight.new_zeros(rows, weight.shape[1]))
        return
    dtypes = {x.dtype for x in model.parameters() if x.dtype in FLOATS}
    if torch.is_autocast_enabled(weight.device.type):
        dtypes.add(torch.get_autocast_dtype(weight.device.type))
    for dtype in dtypes:
        x = weight.new_zeros(3, len(weight), dtype=dtype)
        if not isinstance(module, nn.GatedRMSNorm):
            yield partial(forward, x)
        adds = isinstance(module, nn.RMSNorm) and module.family != "serving_no_residual"
        if adds or isinstance(module, nn.GatedRMSNorm):
            yield partial(forward, x, torch.zeros_like(x, requires_grad=True))


def of_layer(layer: Any, caches: Sequence[StateCache], index_dtypes: Dtypes) -> Iterator[Example]:
    """What lies between the projections. They are called once, to learn the form of their results."""
    ours = isinstance(layer, LAYERS)
    layout, form = (layer.layout, layer.form) if ours else layer.isodelta[:2]
    parameters = layout.parameters(layer)
    device = parameters[0].device
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):  # adapters may drop out
        projections = layout.project(layer, parameters[0].new_zeros(2, 3, layer.hidden_size))
    call = partial(mix, form, projections, parameters)
    offsets = [None, *(torch.zeros(1, dtype=dtype, device=device) for dtype in index_dtypes if ours)]
    if not ours:
        offsets.append(slots := torch.zeros(1, dtype=torch.int64, device=device))
        cache = form.new_cache(1, dtype=projections[-1].dtype, device=device, max_drafts=0)
        yield from (partial(call, cu_seqlens, cache, slots) for cu_seqlens in offsets)
        yield from (partial(cache.copy, slots - 1, slots - 1), partial(cache.reset, slots - 1))
    yield from (partial(call, cu_seqlens) for cu_seqlens in offsets)
    for cache, dtype, cu_seqlens in itertools.product(caches, index_dtypes, offsets):
        if serves(cache, layer):
            index = torch.zeros(1, dtype=dtype, device=device)
            for drafts, snapshot in itertools.product((0, index), (None, (index, index))):
                yield partial(call, cu_seqlens, cache, index, drafts=drafts, snapshot=snapshot)


def serves(cache: StateCache, layer: Any) -> bool:
    return isinstance(layer, LAYERS) and layer.form.fits(cache) and cache.device == layer.conv1d.weight.device


def of_cache(cache: StateCache, index_dtypes: Dtypes) -> Iterator[Example]:
    """Its bookkeeping, for no slot."""
    state = torch.zeros(1, cache.v_heads, cache.key_dim, cache.value_dim, device=cache.device)
    for dtype in index_dtypes:
        none: Tensor = torch.full((1,), -1, dtype=dtype, device=cache.device)
        yield from (partial(cache.commit, none, none + 1, snapshot=snapshot) for snapshot in (None, (none, none)))
        yield from (partial(cache.copy, none, none), partial(cache.reset, none))
        yield from (partial(cache.load, none, state), partial(cache.state, none), partial(cache.lengths, none))
        if cache.conv_width is not None:
            channels = 2 * cache.heads * cache.key_dim + cache.v_heads * cache.value_dim
            inputs = state.new_zeros(1, channels, cache.conv_width - 1)
            yield from (partial(cache.load, none, state, conv_state=inputs), partial(cache.conv_state, none))
