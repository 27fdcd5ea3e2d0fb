"""`terms` on a GPU."""

import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta import gates, rounding
from isodelta._delta.call import Call, GateForm
from isodelta._delta.portable import forward, plan, prepare, tiles
from isodelta._delta.portable.tiles import TILE


@triton.jit(do_not_specialize=range(6, 18))
def tile_terms(
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    sums: tl.tensor,
    inverses: tl.tensor,
    tile_table: tl.tensor,
    k_row: tl.int64,
    k_token: tl.int32,
    k_head: tl.int64,
    g_row: tl.int64,
    g_token: tl.int64,
    g_head: tl.int64,
    beta_row: tl.int64,
    beta_token: tl.int64,
    beta_head: tl.int64,
    length: tl.int64,
    v_heads: tl.int32,
    group: tl.int32,
    K: tl.constexpr,
) -> None:
    head = tl.program_id(0) % v_heads
    row, start, tokens = plan.load_tile(tile_table, tl.program_id(0) // v_heads)
    if tokens == 0:
        return
    token = tl.arange(0, TILE)
    live, place = token < tokens, (row * length + start + token) * v_heads + head
    g = tl.load(g + row * g_row + (start + token) * g_token + head * g_head, live, 0.0)
    beta = tl.load(beta + row * beta_row + (start + token) * beta_token + head * beta_head, live, 0.0)
    total, _, _ = prepare.accumulate(gates.log_decay(g, None, None, None, False))
    tl.store(sums + place, tl.where(g == g, total * (1 / rounding.LOG2E), g), live)

    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    _, kk, _, _ = prepare.grams(k, k, k_token, k_token, tokens, K)
    negated = tl.where(token[:, None] > token[None, :], kk * -beta.to(tl.float32)[:, None], 0.0)
    inverse = prepare.invert(negated, tl.float32 if k.dtype.element_ty == tl.float32 else tl.float16)
    tl.store(inverses + place[:, None] * TILE + token[None, :], inverse.to(k.dtype.element_ty), live[:, None])


_tile_terms = Launcher(tile_terms)


def write(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, sums: Tensor, inverses: Tensor) -> None:
    k, v_heads = forward.readable(k), g.shape[2]
    _, tile_table = forward.make_plan(Call(k, k, k, g, beta, k, 1.0, False, GateForm(), cu_seqlens))
    _tile_terms(
        (len(tile_table) * v_heads, 1, 1),
        *(k, g, beta, sums, inverses, tile_table, *forward.row_strides(k), *g.stride(), *beta.stride()),
        *(k.shape[1], v_heads, v_heads // k.shape[2], k.shape[3]),
    )
