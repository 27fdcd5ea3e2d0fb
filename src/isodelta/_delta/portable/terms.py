"""`terms` on a GPU."""

import torch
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


@triton.jit(do_not_specialize=range(4))
def clear_ends(sequences: tl.tensor, sums: tl.tensor, inverses: tl.tensor, v_heads: tl.int64) -> None:
    """The rows outside every sequence. `sequences` are the plan's last two records."""
    _, start, size, _, _, _ = plan.load_sequence(sequences, tl.program_id(1))
    for first in range(tl.program_id(0) * TILE, size * v_heads, tl.num_programs(0) * TILE):
        i = first + tl.arange(0, TILE)
        place, live = start * v_heads + i, i < size * v_heads
        tl.store(sums + place, 0.0, live)
        tl.store(inverses + place[:, None] * TILE + tl.arange(0, TILE)[None, :], 0.0, live[:, None])


@triton.jit(do_not_specialize=range(8))
def tile_gates(
    sums: tl.tensor, g: tl.tensor, tile_table: tl.tensor, sums_row: tl.int64, sums_token: tl.int64, sums_head: tl.int64,
    length: tl.int64, v_heads: tl.int32,
) -> None:  # fmt: skip
    row, start, tokens = plan.load_tile(tile_table, tl.program_id(0))
    token = tl.arange(0, TILE)[:, None]
    for first in range(0, v_heads, 32):
        head = first + tl.arange(0, 32)[None, :]
        live = (token < tokens) & (head < v_heads)
        at = sums + row * sums_row + (start + token) * sums_token + head * sums_head
        difference = tl.load(at, live).to(tl.float32) - tl.load(at - sums_token, live & (token > 0), 0.0).to(tl.float32)
        tl.store(g + (row * length + start + token) * v_heads + head, difference, live)


_tile_terms, _clear_ends, _tile_gates = map(Launcher, (tile_terms, clear_ends, tile_gates))


def _plan(g: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    return forward.make_plan(Call(g, g, g, g, g, g, 1.0, False, GateForm(), cu_seqlens))


def write(k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, sums: Tensor, inverses: Tensor) -> None:
    k, v_heads = forward.readable(k), g.shape[2]
    sequence_table, tile_table = _plan(g, cu_seqlens)
    _tile_terms(
        (len(tile_table) * v_heads, 1, 1),
        *(k, g, beta, sums, inverses, tile_table, *forward.row_strides(k), *g.stride(), *beta.stride()),
        *(k.shape[1], v_heads, v_heads // k.shape[2], k.shape[3]),
    )
    if cu_seqlens is not None:
        _clear_ends((128, 2, 1), sequence_table[-2:], sums, inverses, v_heads)


def gates_of(sums: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    g, (_, tile_table) = sums.new_empty(sums.shape, dtype=torch.float32), _plan(sums, cu_seqlens)
    _tile_gates((len(tile_table), 1, 1), sums, g, tile_table, *sums.stride(), *sums.shape[1:])
    return g
