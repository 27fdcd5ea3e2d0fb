"""isodelta's rotation inside diffusers' LTX-2.5 video decoder."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from isodelta._core import checks, library
from isodelta._fused import rope_3d
from isodelta._rope.api import Rope3DTables, axis_tables, rope_3d_tables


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
    tables = _tables(q, layer.rope.base, positions_t)
    if fuse_norm:
        norm = {"q_norm_weight": layer.norm_q.weight, "k_norm_weight": layer.norm_k.weight, "eps": layer.norm_q.eps}
        return *rope_3d(q, k, tables, q_scale=layer.scale, **norm), v
    return *rope_3d(layer.norm_q(q), layer.norm_k(k), tables, q_scale=layer.scale), v


def _tables(q: Tensor, base: float, times: Tensor | None) -> Rope3DTables:
    """Building them takes longer than a small rotation, so eager calls share them. A graph must own its tensors."""
    _, frames, height, width, _, head_dim = q.shape
    if library.needs_dispatch(q, autograd=False) or not q.is_cuda or torch.cuda.is_current_stream_capturing():
        return rope_3d_tables(frames if times is None else times, height, width, head_dim, base=base, device=q.device)
    tables = _shared_tables(frames, height, width, head_dim, base, torch.cuda.current_stream(q.device))
    if times is None:
        return tables
    return Rope3DTables(*axis_tables(times.to(q.device, torch.float32), 2 * tables.cos_t.shape[1], base), *tables[2:])


@functools.lru_cache(64)
def _shared_tables(frames: int, height: int, width: int, head_dim: int, base: float, stream: Any) -> Rope3DTables:
    with torch.inference_mode(False):  # a later call may save them for a backward
        return rope_3d_tables(frames, height, width, head_dim, base=base, device=stream.device)
