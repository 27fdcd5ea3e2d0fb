"""isodelta inside transformers' Qwen3.5 (dense and MoE), Qwen3-Next, OLMo-hybrid and Kimi-Linear."""

import re
from typing import Any

import torch
from torch.nn import Module

from isodelta._core import checks
from isodelta.integrations.transformers import classes, dense
from isodelta.nn import layouts

__all__ = ["disable", "enable"]


def enable(model: Module, *, exact_linear: bool = False, exact_dense: bool = False) -> list[str]:
    """Make the linear-attention layers of this one model run on isodelta, in training and in `generate`.

    Parameters, their names and all other layers stay as they are. If any of those layers cannot be served, raises
    and changes nothing. A second call replaces the first.

    Args:
        exact_linear: their projections run on `isodelta.linear`, so a whole layer's bits do not depend on the batch.
            Raises for adapters and quantised weights, which otherwise keep working.
        exact_dense: so do the model's other `Linear`s, and its RMSNorms and SiLUs stop depending on the batch too.
            That leaves softmax attention and mixtures of experts.

    Returns:
        The names of the layers.
    """
    from isodelta.integrations.transformers import layer  # needs transformers

    checks.flag("exact_linear", exact_linear)
    checks.flag("exact_dense", exact_dense)
    exact = exact_linear or exact_dense
    layers = _layers(model)
    settings = {module: layer.Settings(layout, layout.form(module), exact) for module, layout in layers.values()}

    mixins: dict[Module, type] = dict.fromkeys(settings, layer.DeltaLayer)
    for module in model.modules():
        if "embed_tokens" in module._modules and any(child in settings for child in module.modules()):
            mixins[module] = layer.Decoder
    if exact:
        for name, (module, layout) in layers.items():
            for path in layout.projections:
                layouts.check_plain(f"{name}.{path}".lstrip("."), projection := module.get_submodule(path))
                mixins[projection] = dense.Linear
    if exact_dense:
        mixins |= dense.mixins(model)
    for name, module in model.named_modules():
        if module in mixins or isinstance(module, classes.Extended):
            classes.check(name or "model", module)

    disable(model)
    for module, mixin in mixins.items():
        classes.extend(module, mixin)
    for module, setting in settings.items():
        vars(module)["isodelta"] = setting
    return list(layers)


def disable(model: Module) -> None:
    """Undo `enable`. A cache that was filled before cannot be continued after."""
    _check_model(model)
    extended: dict[str, Any] = {
        name: module for name, module in model.named_modules() if isinstance(module, classes.Extended)
    }
    for name, module in extended.items():
        classes.check(name or "model", module)
    for module in extended.values():
        classes.restore(module)
        vars(module).pop("isodelta", None)


def _check_model(model: Module) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")


def _layers(model: Module) -> dict[str, tuple[Module, layouts.Layout]]:
    _check_model(model)
    known = "Qwen3.5, Qwen3.5-MoE, Qwen3-Next, OLMo-hybrid or Kimi-Linear, as transformers itself defines them"
    layers = {}
    for name, module in model.named_modules():
        kind = type(module)
        if layout := layouts.of(module):
            layouts.check_holders(module, layout)
            if (dtype := module.get_parameter("conv1d.weight").dtype) == torch.float64:
                raise TypeError(f"{name} has dtype {dtype}; it must be bf16, fp16 or fp32")
            layers[name] = module, layout
        elif any(re.search("DeltaNet$|DeltaAttention$", base.__name__) for base in kind.__mro__):
            raise ValueError(f"{name} is a {kind.__module__}.{kind.__name__}; it must be a layer of {known}")
    if not layers:
        raise ValueError(f"model is a {type(model).__name__}; it must have the linear-attention layers of {known}")
    return layers
