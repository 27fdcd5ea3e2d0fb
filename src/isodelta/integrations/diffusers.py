"""isodelta's rotation inside diffusers' LTX-2.5 video decoder."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import Module

from isodelta._core import checks
from isodelta._fused import rope_3d
from isodelta._rope.api import rope_3d_tables


def enable(decoder: Module, *, fuse_norm: bool = False) -> None:
    """Make each attention layer in `decoder` scale and rotate q and k in one kernel. No bit of its output changes.

    With `fuse_norm` that kernel also does their RMSNorm. It sums in another order than torch, so rare values move by an
    ulp, and it does not call the norm modules or their hooks.
    """
    checks.flag("fuse_norm", fuse_norm)
    for layer in _layers(decoder):
        layer.project_qkv = functools.partial(_project_qkv, layer, fuse_norm)


def disable(decoder: Module) -> None:
    """Undo `enable`."""
    for layer in _layers(decoder):
        vars(layer).pop("project_qkv", None)


def _layers(decoder: Module) -> list[Any]:
    from diffusers.models.autoencoders.ltx2_diffusion_decoder import LTX2VideoVaeNeighborhoodAttention

    if not isinstance(decoder, Module):
        raise TypeError(f"decoder is a {type(decoder).__name__}; it must be a torch.nn.Module")
    layers = [module for module in decoder.modules() if isinstance(module, LTX2VideoVaeNeighborhoodAttention)]
    if not layers:
        raise ValueError(
            f"decoder is a {type(decoder).__name__}; it must contain the LTX-2.5 decoder's attention layers"
        )
    return layers


def _project_qkv(
    layer: Any, fuse_norm: bool, hidden_states: Tensor, positions_t: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (
        project(hidden_states).unflatten(-1, (layer.heads, layer.head_dim))
        for project in (layer.to_q, layer.to_k, layer.to_v)
    )
    _, frames, height, width, _, head_dim = q.shape
    times = frames if positions_t is None else positions_t
    tables = rope_3d_tables(times, height, width, head_dim, base=layer.rope.base, device=q.device)
    if fuse_norm:
        norm = {"q_norm_weight": layer.norm_q.weight, "k_norm_weight": layer.norm_k.weight, "eps": layer.norm_q.eps}
        return *rope_3d(q, k, tables, q_scale=layer.scale, **norm), v
    return *rope_3d(layer.norm_q(q), layer.norm_k(k), tables, q_scale=layer.scale), v
