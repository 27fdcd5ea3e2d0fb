"""SGLang's l2norm, convolution and LTX-2.5 rotation. A negative slot is padding, with zero rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isodelta._conv.call import Pool
from isodelta._core import plans
from isodelta._fused import rope_3d
from isodelta._norm.api import l2norm
from isodelta._rope.api import Rope3DTables
from isodelta.compat import _conv, _options


def l2norm_fwd(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    return l2norm(x, eps, output_dtype=output_dtype)


def fused_ltx25_decoder_rope(
    q: Tensor, k: Tensor, cos_t: Tensor, sin_t: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor,
    dim_t: int, dim_h: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    for name, channels, table in (("dim_t", dim_t, cos_t), ("dim_h", dim_h, cos_h)):
        if isinstance(table, Tensor) and table.ndim == 2 and channels != 2 * table.shape[1]:
            raise ValueError(f"{name} is {channels}; it must be twice the {table.shape[1]} columns of its tables")
    return rope_3d(q, k, Rope3DTables(cos_t, sin_t, cos_h, sin_h, cos_w, sin_w))


@plans.planned
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    seq_lens_cpu: Sequence[int] | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int | None = -1,
    validate_data: bool = False,
    block_table: Tensor | None = None,
    output_split_size: int = 0,
) -> Tensor:
    """Prefill. x and the result are [D, T]; with `output_split_size` the result is [D / size, T, size]."""
    if output_split_size and isinstance(x, Tensor) and x.ndim and (output_split_size < 0 or len(x) % output_split_size):
        raise ValueError(f"output_split_size is {output_split_size}; it must be 0 or a divisor of D = {len(x)}")
    pool = Pool(conv_states, cache_indices, _conv.null_slot(pad_slot_id=pad_slot_id), has_initial_state)
    y = _conv.packed(x, weight, bias, activation, query_start_loc, pool)
    return y.unflatten(0, (-1, output_split_size)).mT.contiguous() if output_split_size else y


@plans.planned
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_next_token: Tensor | None = None,
    retrieve_next_sibling: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    pad_slot_id: int | None = -1,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """Decode, or verify a chain or a tree of drafts. x and the result are [B, D] or [B, D, T]."""
    _options.refuse("isodelta keeps no circular buffers", cache_seqlens=cache_seqlens)
    pool = Pool(conv_state, conv_state_indices, _conv.null_slot(pad_slot_id=pad_slot_id), None, num_accept_tokens)
    if intermediate_conv_window is not None:
        pool.windows, pool.window_slots = intermediate_conv_window, intermediate_state_indices
    pool.children, pool.siblings, pool.parents = retrieve_next_token, retrieve_next_sibling, retrieve_parent_token
    return _conv.step(x, weight, bias, activation, None, pool)
