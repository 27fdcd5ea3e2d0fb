"""A backward in fp16, whose range is too small for raw rows and for the gradients between its kernels.

So those kernels get a tame copy of the call: q and k at unit length, and the upstream gradients times a power of two.
That factor follows from the largest values of one sequence and key head, so the batch has no effect on it. Afterwards
the results are taken back through both steps.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta import gates
from isodelta._delta.call import Call
from isodelta._delta.grads import Grads
from isodelta._delta.portable import forward, plan, tiles
from isodelta._delta.portable.prepare import EPSILON, power_of_two
from isodelta._delta.portable.tiles import TILE

ROWS = tl.constexpr(16)  # of a tile, for each block
STRIPS = tl.constexpr(TILE // ROWS)
_BLOCK = tl.constexpr(4096)


@triton.jit
def _strip(tile_table: tl.tensor, length: int, heads: int) -> tuple[tl.tensor, ...]:
    """A block's sequence, key head, row of the batch and tokens in it, and which of those exist."""
    strip, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    row, start, tokens = plan.load_tile(tile_table, strip // STRIPS)
    token = strip % STRIPS * ROWS + tl.arange(0, ROWS)[:, None]
    return strip // STRIPS - (row * length + start) // TILE, head, row, start + token, token < tokens


@triton.jit
def _rows(x: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and mask, from pointers to the rows' starts."""
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return x + channel, live & (channel < WIDTH)


@triton.jit
def _load(x: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    pointers, mask = _rows(x, live, WIDTH)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _store(x: tl.tensor, live: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    pointers, mask = _rows(x, live, WIDTH)
    tl.store(pointers, values.to(x.dtype.element_ty), mask)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) + EPSILON)[:, None]


@triton.jit(do_not_specialize=range(4, 13))
def find_peaks(
    v: tl.tensor,
    d_out: tl.tensor,
    peaks: tl.tensor,
    tile_table: tl.tensor,
    v_row: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    out_row: tl.int64,
    out_token: tl.int64,
    out_head: tl.int64,
    length: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    V: tl.constexpr,
) -> None:
    _, head, row, token, live = _strip(tile_table, length, heads)
    inputs = (v, (v_row, v_token, v_head)), (d_out, (out_row, out_token, out_head))
    for n in tl.static_range(2):
        peak = tl.zeros([ROWS, triton.next_power_of_2(V)], tl.float32)
        for member in range(head * group, (head + 1) * group):
            x = _load(tiles.first_row(inputs[n][0], inputs[n][1], row, token, member, V), live, V)
            peak = tl.maximum(peak, tl.abs(x))
        tl.store(peaks + 2 * tl.program_id(0).to(tl.int64) + n, tl.max(peak))


@triton.jit
def _peak(x: tl.tensor, stride: int, count: int) -> tl.tensor:
    peak = tl.zeros([_BLOCK], tl.float32)
    for first in range(0, count, _BLOCK):
        at = first + tl.arange(0, _BLOCK).to(tl.int64)
        peak = tl.maximum(peak, tl.abs(tl.load(x + at * stride, at < count, 0.0)))
    return tl.max(peak)


@triton.jit
def _multiply(source: tl.tensor, target: tl.tensor, factor: tl.tensor, count: int) -> None:
    for first in range(0, count, _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        tl.store(target + at, tl.load(source + at, at < count) * factor, at < count)


@triton.jit(do_not_specialize=range(6, 10))
def choose_factors(
    factors: tl.tensor,
    peaks: tl.tensor,
    sequences: tl.tensor,
    initial: tl.tensor | None,
    d_final: tl.tensor | None,
    tame_final: tl.tensor | None,
    gain: float,
    length: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    STATE: tl.constexpr,
) -> None:
    """Some gradients go with the upstream ones, and some with those times the values. Both end up in mid-range."""
    own = tl.program_id(0).to(tl.int64)
    n, head, size = own // heads, own % heads, group * STATE
    row, start, tokens, _, _, _ = plan.load_sequence(sequences, n)
    peaks += 2 * (((row * length + start) // TILE + n) * STRIPS * heads + head)
    values = _peak(peaks, 2 * heads, tl.cdiv(tokens, ROWS))
    upstream = _peak(peaks + 1, 2 * heads, tl.cdiv(tokens, ROWS)) * gain
    if initial is not None:
        values = tl.maximum(values, _peak(initial + own * size, 1, size))
    if d_final is not None:
        upstream = tl.maximum(upstream, 4 * _peak(d_final + own * size, 1, size))
    factor = power_of_two(16 * tl.rsqrt(tl.maximum(values, 0.25)) / tl.maximum(upstream, 2.0**-80))
    tl.store(factors + own, factor)
    if d_final is not None:
        _multiply(d_final + own * size, tame_final + own * size, factor, size)


@triton.jit(do_not_specialize=range(8, 21))
def tame(
    q: tl.tensor,
    k: tl.tensor,
    d_out: tl.tensor,
    unit_q: tl.tensor | None,
    unit_k: tl.tensor | None,
    tame_out: tl.tensor,
    factors: tl.tensor,
    tile_table: tl.tensor,
    q_row: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_row: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    out_row: tl.int64,
    out_token: tl.int64,
    out_head: tl.int64,
    gain: float,
    length: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    n, head, row, token, live = _strip(tile_table, length, heads)
    place = (row * length + token) * heads + head
    if unit_q is not None:
        x = _load(tiles.first_row(q, (q_row, q_token, q_head), row, token, head, K), live, K)
        y = _load(tiles.first_row(k, (k_row, k_token, k_head), row, token, head, K), live, K)
        _store(unit_q + place * K, live, x * _unit(x), K)
        _store(unit_k + place * K, live, y * _unit(y), K)
    factor = gain * tl.load(factors + n * heads + head + 0 * token, live)
    for member in range(group):
        at = tiles.first_row(d_out, (out_row, out_token, out_head), row, token, head * group + member, V)
        _store(tame_out + (place * group + member) * V, live, _load(at, live, V) * factor, V)


@triton.jit(do_not_specialize=range(10, 23))
def restore(
    q: tl.tensor,
    k: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    factors: tl.tensor,
    tile_table: tl.tensor,
    beta: tl.tensor | None,
    q_row: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_row: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    beta_row: tl.int64,
    beta_token: tl.int64,
    beta_head: tl.int64,
    beta_scale: float | None,
    length: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    CHANNELS: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """In place. With `beta`, dv still lacks that factor."""
    n, head, row, token, live = _strip(tile_table, length, heads)
    place = (row * length + token) * heads + head
    inverse = 1 / tl.load(factors + n * heads + head + 0 * token, live, 1.0)
    pairs = (q, (q_row, q_token, q_head), d_q), (k, (k_row, k_token, k_head), d_k)
    for side in tl.static_range(2):
        d_x = _load(pairs[side][2] + place * K, live, K)
        if NORMALIZE:
            x = _load(tiles.first_row(pairs[side][0], pairs[side][1], row, token, head, K), live, K)
            unit = _unit(x)
            x *= unit
            d_x = (d_x - x * tl.sum(x * d_x, 1)[:, None]) * unit
        _store(pairs[side][2] + place * K, live, d_x * inverse, K)
    for member in range(group):
        own, factor = place * group + member, inverse
        if beta is not None:
            at = row * beta_row + token * beta_token + (head * group + member) * beta_head
            factor *= gates.strength(tl.load(beta + at, live), beta_scale)
        rows = _load(d_v + own * V, live, V), _load(d_g + own * CHANNELS, live, CHANNELS), tl.load(d_beta + own, live)
        _store(d_v + own * V, live, rows[0] * factor, V)
        _store(d_g + own * CHANNELS, live, rows[1] * inverse, CHANNELS)
        tl.store(d_beta + own, rows[2] * inverse, live)


@triton.jit(do_not_specialize=[2])
def restore_state(d_initial: tl.tensor, factors: tl.tensor, group: tl.int32, STATE: tl.constexpr) -> None:
    d_initial += tl.program_id(0).to(tl.int64) * STATE
    _multiply(d_initial, d_initial, 1 / tl.load(factors + tl.program_id(0) // group), STATE)


_find_peaks, _choose_factors, _tame = Launcher(find_peaks), Launcher(choose_factors), Launcher(tame)
_restore, _restore_state = Launcher(restore), Launcher(restore_state)


class _Tamed(NamedTuple):
    call: Call
    factors: Tensor  # [N, H]
    tile_table: Tensor


def backward(call: Call, grads: Grads, inner: Callable[[Call, Grads], None], lacks_beta: bool = False) -> None:
    """`inner` is a path's backward. With `lacks_beta` it leaves dv / beta."""
    q, k = map(forward.readable, (call.q, call.k))
    tamed, (_, length, heads, key_dim) = _tamed(call, q, k), q.shape
    inner(tamed.call, grads)
    _restore(
        (len(tamed.tile_table) * STRIPS.value * heads, 1, 1),
        *(q, k, *grads[:5], *tamed[1:], call.beta if lacks_beta else None),
        *(*forward.row_strides(q), *forward.row_strides(k), *call.beta.stride()),
        *(forward.as_float(call.gates.beta_scale), length, heads, call.v.shape[2] // heads),
        *(key_dim, call.v.shape[3], key_dim if call.per_channel else 1, call.normalize),
    )
    if grads.initial is not None:
        _restore_states(grads.initial, tamed.factors)


def rewind(call: Call, d_initial: Tensor, *rest: Tensor, inner: Callable[..., None]) -> None:
    tamed = _tamed(dataclasses.replace(call, initial=None), *map(forward.readable, (call.q, call.k)))
    inner(tamed.call, d_initial, *rest)
    _restore_states(d_initial, tamed.factors)


def _restore_states(d_initial: Tensor, factors: Tensor) -> None:
    count, v_heads, key_dim, value_dim = d_initial.shape
    _restore_state((count * v_heads, 1, 1), d_initial, factors, v_heads // factors.shape[1], key_dim * value_dim)


def _tamed(call: Call, q: Tensor, k: Tensor) -> _Tamed:
    (_, length, heads, key_dim), (_, _, v_heads, value_dim) = q.shape, call.v.shape
    v, d_out = map(forward.readable, (call.v, call.out))
    sequence_table, tile_table = forward.make_plan(call)
    grid, sizes = (len(tile_table) * STRIPS.value * heads, 1, 1), (length, heads, v_heads // heads)
    peaks, factors = (q.new_empty(shape, dtype=torch.float32) for shape in ((grid[0], 2), (call.sequences, heads)))
    _find_peaks(
        grid, v, d_out, peaks, tile_table, *forward.row_strides(v), *forward.row_strides(d_out), *sizes, value_dim
    )

    mantissa, exponent = math.frexp(call.scale)  # the kernels get a scale near 0.1, and the rest goes into dO
    gain = 2.0 ** (exponent + 3)
    initial, d_final = (None if x is None else x.float().contiguous() for x in (call.initial, call.final))
    final = None if d_final is None else torch.empty_like(d_final)
    ends = initial, d_final, final
    _choose_factors((factors.numel(), 1, 1), factors, peaks, sequence_table, *ends, gain, *sizes, key_dim * value_dim)

    units, out = [x.new_empty(x.shape) if call.normalize else None for x in (q, k)], d_out.new_empty(d_out.shape)
    strides = (stride for x in (q, k, d_out) for stride in forward.row_strides(x))
    _tame(grid, q, k, d_out, *units, out, factors, tile_table, *strides, gain, *sizes, key_dim, value_dim)
    q, k = (x if unit is None else unit for x, unit in zip((q, k), units, strict=True))
    changes = {"q": q, "k": k, "v": v, "out": out, "final": final, "scale": mantissa / 8, "normalize": False}
    return _Tamed(dataclasses.replace(call, **changes), factors, tile_table)  # type: ignore[arg-type]
