"""vLLM's convolution. Negative slots and `null_block_id` are padding, with zero rows."""

import torch
from torch import Tensor

from isodelta._conv.call import Pool
from isodelta._core import checks, plans
from isodelta.compat import _conv


@plans.planned
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int | None = -1,
    null_block_id: int | None = 0,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """Prefill. x and the result are [D, T]."""
    null_slot = _conv.null_slot(pad_slot_id=pad_slot_id, null_block_id=null_block_id)
    pool = Pool(conv_states, cache_indices, null_slot, has_initial_state)
    return _conv.packed(x, weight, bias, activation, query_start_loc, pool)


@plans.planned
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    validate_data: bool = False,
    out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """Decode, or verify drafts. x is [B, D] or [B, D, T], or with offsets [T, D]. Without `out` it is overwritten."""
    checks.tensor("x", x, checks.FLOATS)
    name, out = ("x", x) if out is None else ("out", out)
    checks.tensor(name, out, (x.dtype,), x.device)
    checks.shape(name, out, "the shape of x", x.shape)
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"{name} has strides {list(out.stride())}; it is written, so its elements must not overlap")
    pool = Pool(conv_state, conv_state_indices, _conv.null_slot(null_block_id=null_block_id), None, num_accepted_tokens)
    with torch.no_grad():
        _conv.step(x, weight, bias, activation, query_start_loc, pool, out)
    return out
