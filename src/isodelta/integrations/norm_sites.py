"""Declaring the family of each RMSNorm in a model, and comparing what two models declare."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from isodelta._norm import families
from isodelta._norm.families import Family
from isodelta.integrations.transformers import dense
from isodelta.nn import GatedRMSNorm, RMSNorm

# transformers' classes, by name so that it need not be imported.
_PLAIN = ("Qwen3RMSNorm", "Qwen3MoeRMSNorm")
_ZERO_CENTERED = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm")
_GATED = tuple(f"{name}Gated" for name in _ZERO_CENTERED)


def declare_families(model: Module, family: Family | None = None) -> dict[str, str]:
    """Replace each RMSNorm of transformers' Qwen3, Qwen3-MoE, Qwen3-Next or Qwen3.5 with isodelta's, in place.

    By default each site gets the family that a serving engine runs there: "serving_no_residual" for the norms of q and
    k and the first layer's input, and "serving_residual_tree" for the others. With `family`, all get that one. Gated
    norms have one family only. The parameters stay the same objects, under the same names; hooks on the old modules go.

    Returns the model's audit. If any norm is of an unknown class or at an unknown site, raises and changes nothing.
    """
    families.check(family, False)
    sites = _sites(model)
    if not sites or "" in sites:
        raise ValueError(f"model is a {type(model).__name__}; it must be a model that contains RMSNorm modules")
    replacements = {name: _replacement(name, module, family) for name, module in sites.items()}
    for name, module in replacements.items():
        model.set_submodule(name, module)
    return audit_families(model)


def audit_families(model: Module) -> dict[str, str]:
    """The family at each RMSNorm site, by module name. Another library's norm is listed by its class, as undeclared."""
    audit = {name: _describe(module) for name, module in _sites(model).items()}
    for name, module in model.named_modules(remove_duplicate=False):
        if settings := vars(module).get("isodelta"):  # an enabled layer runs its norm itself
            site = f"{name}.{settings.layout.holders[-1]}".lstrip(".")
            audit[site] = f"pairwise, gated by {'sigmoid' if settings.form.rule == 'kda' else 'silu'}"
    return audit


def compare_families(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, tuple[str | None, str | None]]:
    """The sites at which two audits differ, with each one's entry, or None where it lacks the site."""
    return {
        name: (first.get(name), second.get(name)) for name in {**first, **second} if first.get(name) != second.get(name)
    }


def _sites(model: Module) -> dict[str, Module]:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if any("rmsnorm" in base.__name__.lower() for base in type(module).__mro__)
    }


def _describe(module: Module) -> str:
    if isinstance(module, GatedRMSNorm):
        return f"pairwise, gated by {module.activation}"
    if isinstance(module, RMSNorm):
        return (module.family or "undeclared") + (", zero-centred" if module.zero_centered else "")
    if isinstance(module, (dense.Norm, dense.ZeroCenteredNorm)):
        return "pairwise" + ", zero-centred" * isinstance(module, dense.ZeroCenteredNorm)
    return f"undeclared ({type(module).__name__})"


def _replacement(name: str, old: Any, family: Family | None) -> Module:
    kind = type(old).__name__
    new: Module
    if isinstance(old, GatedRMSNorm):
        return old
    if hasattr(old, "_hf_hook") and any(x.is_meta for x in old.parameters()):
        raise ValueError(f"{name} is offloaded by accelerate, whose hook would be lost; declare families first")
    if kind in _GATED:
        new = GatedRMSNorm(0, old.variance_epsilon, activation=old.activation)
    elif kind in _PLAIN:
        new = RMSNorm(0, old.variance_epsilon, family=family or _serving_family(name))
    elif kind in _ZERO_CENTERED or isinstance(old, RMSNorm):
        zero_centered = getattr(old, "zero_centered", True)
        new = RMSNorm(0, old.eps, family=family or _serving_family(name), zero_centered=zero_centered)
    else:
        raise ValueError(f"{name} is a {kind}; it must be isodelta's RMSNorm or one of transformers' Qwen3 models'")
    new.weight = old.weight
    return new.train(old.training)


def _serving_family(name: str) -> Family:
    """An engine has no residual in hand for q, k or the embeddings, and so runs its other kernel there."""
    path = [x for x in name.split(".") if not x.startswith("_")]  # without torch's wrappers, such as `_orig_mod`
    if path[-1] in ("q_norm", "k_norm") or path[-2:] == ["0", "input_layernorm"]:
        return "serving_no_residual"
    if path[-1] in ("input_layernorm", "post_attention_layernorm", "norm"):
        return "serving_residual_tree"
    raise ValueError(f"{name} is no site whose serving family is known; pass family= to give all sites one")
