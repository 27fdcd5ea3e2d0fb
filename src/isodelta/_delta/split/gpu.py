"""The table of segments and the scan, on any GPU."""

import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher
from isodelta._delta.portable import plan, states, tiles
from isodelta._delta.portable.tiles import TILE, product

_LANES = plan.BLOCK
_COLUMNS = tl.constexpr(16)  # of the state, in one block of the scan


@triton.jit(do_not_specialize=range(15))
def _table(
    offsets: tl.tensor,
    firsts: tl.tensor,
    own_slots: tl.tensor,
    final_slots: tl.tensor,
    map_slots: tl.tensor,
    spans: tl.tensor,
    given: tl.tensor | None,
    stride: tl.int64,
    count: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    above: tl.int32,
    least: tl.int32,
    pieces: tl.int32,
    through: tl.int32,
) -> None:
    """See `Segments` and `Rule`. One block, a sequence in each lane."""
    good, tail = count, count * length
    if given is not None:
        good = plan.count_good(given, stride, count, length).to(tl.int32)
        tail = tl.where(good == count, tl.load(given + count * stride).to(tl.int32), -1)
    if good == 0:
        tl.store(offsets, 0)
    tl.store(firsts, 0)

    used, done = 0, 0
    for base in range(0, count, _LANES):
        n = base + tl.arange(0, _LANES)
        start, end = n * length, (n + 1) * length
        if given is not None:
            start = tl.load(given + n * stride, n < good, 0).to(tl.int32)
            end = tl.load(given + (n + 1) * stride, n < good, -1).to(tl.int32)
        size = tl.maximum(end - start, 1)
        step = tl.where(size > above, tl.maximum(least, tl.cdiv(size, TILE * pieces) * TILE), size)
        parts = tl.where(n < good, tl.cdiv(size, step) + through, (n < count).to(tl.int32))
        first = used + tl.cumsum(parts, 0) - parts
        mapped = tl.cdiv(tl.minimum((parts - 1) * step, tl.maximum(end - start, 0)), TILE) * (n < good)
        before = done + tl.cumsum(mapped, 0) - mapped
        tl.store(firsts + n + 1, first + parts, n < count)
        tl.store(offsets + n, start, (n == 0) & (n < good))
        for j in range(tl.max(parts, 0)):
            r, there, inner = first + j, j < parts, j < parts - 1
            left = start + j * step
            right = tl.minimum(left + step, end)
            tl.store(offsets + r + 1, right, there)
            tl.store(own_slots + r, r, there)
            tl.store(final_slots + r, tl.where(inner, -1, n), there)
            tl.store(map_slots + r, tl.where(inner, r - n, -1), there)
            tl.store(spans + 3 * (r - n), left, inner)
            tl.store(spans + 3 * (r - n) + 1, right - left, inner)
            tl.store(spans + 3 * (r - n) + 2, before + j * step // TILE, inner)
        used, done = used + tl.sum(parts, 0), done + tl.sum(mapped, 0)

    for base in range(used, rows, _LANES):
        r = base + tl.arange(0, _LANES)
        tl.store(offsets + r + 1, tail, r < rows)
        tl.store(own_slots + r, -1, r < rows)
        tl.store(final_slots + r, -1, r < rows)
        tl.store(map_slots + r, -1, r < rows)
        tl.store(spans + 3 * (r - count), 0, r < rows)
        tl.store(spans + 3 * (r - count) + 1, -1, r < rows)
        tl.store(spans + 3 * (r - count) + 2, done, r < rows)


@triton.jit
def _times(state: tl.tuple, matrix: tl.tensor, K: tl.constexpr, TRANSPOSED: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """(M S)^T, from S^T in parts. M lies beside V columns of N."""
    result: tl.tuple = ()
    for part in tl.static_range(len(state)):
        row, total = tiles.channels(part, K)[None, :], None
        for inner in tl.static_range(len(state)):
            column = tiles.channels(inner, K)[:, None]
            at = column * (V + K) + row if TRANSPOSED else row * (V + K) + column
            total = product(state[inner], tl.load(matrix + at, (row < K) & (column < K), 0.0), total)
        result += (total,)
    return result


@triton.jit(do_not_specialize=range(7, 12))
def _scan(
    table: tl.tensor,
    matrices: tl.tensor,
    constants: tl.tensor,
    firsts: tl.tensor,
    initial: tl.tensor | None,
    offsets: tl.tensor | None,
    final: tl.tensor | None,
    v_heads: tl.int32,
    initial_slot: tl.int64,
    initial_head: tl.int64,
    final_slot: tl.int64,
    final_head: tl.int64,
    initial_key: tl.tensor,
    initial_value: tl.tensor,
    final_key: tl.tensor,
    final_value: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    REVERSE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One chain, one head and a few of the table's WIDTH columns. See `scan.advance` and `scan.retreat`."""
    n, head, value = states.share(tl.program_id(0), v_heads, WIDTH, _COLUMNS)
    first, last = tl.load(firsts + n), tl.load(firsts + n + 1) - 1
    state = states.constant(0.0, K, _COLUMNS)
    if REVERSE:
        state = states.load(constants + (last * v_heads + head) * (K * V), (V, 1), last > first, value, state, K, V)
        row, begin = last - 1, first + 1
    else:
        if initial is not None:
            at = initial + n * initial_slot + head * initial_head
            state = states.load(at, (initial_key, initial_value), True, value, state, K, WIDTH)
        row, begin = first, first
    states.store(table + (row * v_heads + head) * (K * WIDTH), (WIDTH, 1), row >= first, value, state, K, WIDTH)
    if final is not None:
        at, faulty = final + n * final_slot + head * final_head, tl.load(offsets + last + 1) < 0
        states.store(at, (final_key, final_value), faulty, value, states.constant(float("nan"), K, _COLUMNS), K, V)

    for i in tl.range(0, last - begin, num_stages=STAGES):
        r = last - 1 - i if REVERSE else first + i
        own = ((r - n) * v_heads + head) * (K * (V + K))
        if REVERSE:
            constant = states.load(constants + (r * v_heads + head) * (K * V), (V, 1), True, value, state, K, V)
        else:
            constant = states.load(constants + own, (V + K, 1), True, value, state, K, V)
        mapped = _times(state, matrices + own, K, REVERSE, V)
        state = ()
        for part in tl.static_range(len(mapped)):
            state += (mapped[part] + constant[part],)
        r += -1 if REVERSE else 1
        states.store(table + (r * v_heads + head) * (K * WIDTH), (WIDTH, 1), True, value, state, K, WIDTH)


_launch_table, _launch_scan = Launcher(_table), Launcher(_scan)


def cut(table: tuple[Tensor, ...], given: Tensor | None, length: int, rule: tuple[int, ...], through: bool) -> None:
    stride, count, rows = 0 if given is None else given.stride(0), len(table[1]) - 1, len(table[2])
    _launch_table((1, 1, 1), *table, given, stride, count, length, rows, *rule, int(through))


def scan(
    matrices: Tensor,
    constants: Tensor,
    firsts: Tensor,
    table: Tensor,
    initial: Tensor | None,
    faults: tuple[Tensor, Tensor] | None,
    *,
    reverse: bool,
) -> None:
    _, v_heads, key_dim, width = table.shape
    offsets, final = faults or (None, None)
    a, b = ((0, 0, 0, 0) if x is None else x.stride() for x in (initial, final))
    _launch_scan(
        ((len(firsts) - 1) * v_heads * triton.cdiv(width, _COLUMNS.value), 1, 1),
        *(table, matrices, constants, firsts, initial, offsets, final, v_heads, *a[:2], *b[:2], *a[2:], *b[2:]),
        *(key_dim, constants.shape[3], width, reverse, 2 if key_dim <= 128 else 1),
        num_warps=4,
        num_stages=1,
    )
