"""The table of segments, the scan and a change of basis, on any GPU."""

import triton
import triton.language as tl
from torch import Tensor

from isodelta._core.launch import Launcher, from_hopper_on
from isodelta._delta.call import Call
from isodelta._delta.portable import plan, states, tiles
from isodelta._delta.portable.tiles import TILE, product

_LANES = plan.BLOCK
_BLOCK = tl.constexpr(64)  # rows and columns of a state that are copied at a time
_COLUMNS = tl.constexpr(16)  # of the state, in one block of the scan


@triton.jit
def measure(batch: tl.tuple, rule: tl.tuple, n: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's start and end, the length of its first segment and of the others, their number, and the tiles in
    those that have maps."""
    given, stride, length, good = batch
    above, least, pieces, ample, lead = rule
    start, end = n * length, tl.where(n < good, (n + 1) * length, -1)
    if given is not None:
        start = tl.load(given + n * stride, n < good, 0).to(tl.int32)
        end = tl.load(given + (n + 1) * stride, n < good, -1).to(tl.int32)
    size = tl.maximum(end - start, 0)
    pieces = tl.where(size >= ample, pieces, (pieces + 1) // 2)
    step = tl.maximum(least, tl.cdiv(16 * tl.cdiv(size, TILE), 16 * pieces + lead) * TILE)
    opening = tl.cdiv(step // TILE * tl.where(lead > 0, lead, 16), 16) * TILE
    opening = tl.where(size > above, tl.minimum(opening, size), size)
    parts = 1 + tl.cdiv(size - opening, step)
    return start, end, opening, step, parts, tl.where(parts > 1, opening + (parts - 2) * step, 0) // TILE


@triton.jit
def before(batch: tl.tuple, rule: tl.tuple, n: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of the sequences before n: their segments, the tiles in those with maps, and the tokens in the first ones."""
    lanes, segments, tiles, leading = tl.arange(0, _LANES), 0, 0, 0
    for base in range(0, n, _LANES):
        _, _, opening, _, parts, mapped = measure(batch, rule, base + lanes)
        segments += tl.sum(tl.where(base + lanes < n, parts, 0), 0)
        tiles += tl.sum(tl.where(base + lanes < n, mapped, 0), 0)
        leading += tl.sum(tl.where(base + lanes < n, opening, 0), 0)
    return segments, tiles, leading


@triton.jit
def _write(
    table: tl.tuple, r: tl.tensor, number: tl.tensor, wanted: tl.tensor, mapped: tl.tensor, values: tl.tuple
) -> None:
    """Segment r's end and slots, and the spans before and after map `number`."""
    for field in tl.static_range(4):
        tl.store(table[field] + r + (field == 0), values[field], wanted)
    for field in tl.static_range(3):
        tl.store(table[4] + 3 * number + field, values[4 + field], mapped)
        tl.store(table[5] + 3 * number + field, values[7 + field], mapped)


@triton.jit(do_not_specialize=range(8, 24))
def _cut(
    offsets: tl.tensor,
    chains: tl.tensor,
    own_slots: tl.tensor,
    final_slots: tl.tensor,
    map_slots: tl.tensor,
    spans: tl.tensor,
    owing: tl.tensor,
    entries: tl.tensor,
    given: tl.tensor | None,
    stride: tl.int64,
    count: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    above: tl.int32,
    least: tl.int32,
    pieces: tl.int32,
    ample: tl.int32,
    lead: tl.int32,
    v_heads: tl.int32,
    initial_slot: tl.int64,
    initial_head: tl.int64,
    final_slot: tl.int64,
    final_head: tl.int64,
    final: tl.tensor | None,
    final_key: tl.tensor,
    final_value: tl.tensor,
    initial: tl.tensor | None,
    initial_key: tl.tensor,
    initial_value: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """See `segments.cut`. Each block copies a part of a sequence's state, and the first also writes its segments."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    n, head, value = states.share(tl.program_id(0), v_heads, V, _BLOCK)
    n, good, tail = n.to(tl.int32), count, count * length
    state = states.constant(0.0, K, _BLOCK)
    if initial is not None:
        at = initial + n * initial_slot + head * initial_head
        state = states.load(at, (initial_key, initial_value), True, value, state, K, V)
    if given is not None:
        good = plan.count_good(given, stride, count, length).to(tl.int32)
        tail = tl.where(good == count, tl.load(given + count * stride).to(tl.int32), -1)
    batch, rule = (given, stride, length, good), (above, least, pieces, ample, lead)
    lanes = tl.arange(0, _LANES)
    first, done, _ = before(batch, rule, n)
    states.store(entries + (first * v_heads + head) * (K * V), (V, 1), True, value, state, K, V)
    if final is not None:
        at, nan = final + n * final_slot + head * final_head, states.constant(float("nan"), K, _BLOCK)
        states.store(at, (final_key, final_value), n >= good, value, nan, K, V)

    if tl.program_id(0) % (v_heads * tl.cdiv(V, _BLOCK)) == 0:
        table = (offsets, own_slots, final_slots, map_slots, spans, owing)
        start, end, opening, step, parts, mapped = measure(batch, rule, n)
        tl.store(offsets, start, n == 0)
        tl.store(chains + 3 * n, first)
        tl.store(chains + 3 * n + 1, parts - 1)
        tl.store(chains + 3 * n + 2, first - n)
        for base in range(0, parts, _LANES):
            j = base + lanes
            r, inner, left = first + j, j < parts - 1, start + tl.where(j > 0, opening + (j - 1) * step, 0)
            right = tl.minimum(start + opening + j * step, end)
            slots = (r, tl.where(inner, -1, n), tl.where(inner, r - n, -1))
            span = (left, right - left, done + (left - start) // TILE, right, tl.minimum(step, end - right), r + 1)
            _write(table, r, r - n, j < parts, inner, (right,) + slots + span)
        for base in range(first + parts, tl.where(n == count - 1, rows, 0), _LANES):
            r = base + lanes
            _write(table, r, r - count, r < rows, r < rows, (tail, -1, -1, -1, 0, -1, done + mapped, 0, -1, 0))


@triton.jit(do_not_specialize=range(4, 10))
def _gather(
    target: tl.tensor,
    source: tl.tensor | None,
    rows: tl.tensor,
    wanted: tl.tensor | None,
    row_stride: tl.int64,
    v_heads: tl.int32,
    target_slot: tl.int64,
    target_head: tl.int64,
    source_slot: tl.int64,
    source_head: tl.int64,
    target_key: tl.tensor,
    target_value: tl.tensor,
    source_key: tl.tensor,
    source_value: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """See `segments.gather`."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    i, head, value = states.share(tl.program_id(0), v_heads, V, _BLOCK)
    state, row = states.constant(0.0, K, _BLOCK), tl.load(rows + i * row_stride)
    moves = True if wanted is None else tl.load(wanted + i) >= 0
    if source is not None:
        at = source + row * source_slot + head * source_head
        state = states.load(at, (source_key, source_value), (row >= 0) & moves, value, state, K, V)
    states.store(target + i * target_slot + head * target_head, (target_key, target_value), moves, value, state, K, V)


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


@triton.jit(do_not_specialize=["v_heads"])
def _scan(
    table: tl.tensor,
    maps: tl.tensor,
    chains: tl.tensor,
    v_heads: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    BACK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One chain, one head and a few of the table's WIDTH columns. See `scan.run`."""
    n, head, value = states.share(tl.program_id(0), v_heads, WIDTH, _COLUMNS)
    first, steps, first_map = tl.load(chains + 3 * n), tl.load(chains + 3 * n + 1), tl.load(chains + 3 * n + 2)
    last = first + steps
    if first == last:
        return
    table, stride = table + head * (K * WIDTH), v_heads.to(tl.int64) * (K * WIDTH)
    state = states.constant(0.0, K, _COLUMNS)
    state = states.load(table + (last if BACK else first) * stride, (WIDTH, 1), True, value, state, K, WIDTH)
    for i in tl.range(0, last - first, num_stages=STAGES):
        r = last - 1 - i if BACK else first + i
        own = maps + ((r - first + first_map).to(tl.int64) * v_heads + head) * (K * (V + K))
        target = table + (r + 1 - BACK) * stride
        constant = states.load(target if BACK else own, (V if BACK else V + K, 1), True, value, state, K, V)
        mapped = _times(state, own + V, K, BACK, V)
        state = ()
        for part in tl.static_range(len(mapped)):
            state += (mapped[part] + constant[part],)
        states.store(target, (WIDTH, 1), True, value, state, K, WIDTH)


@triton.jit
def _mix(maps: tl.tensor, scale: tl.float32, K: tl.constexpr, V: tl.constexpr, ORDER: tl.constexpr) -> None:
    """A few rows and columns of one M, times Hadamard matrices along a diagonal."""
    row, i = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[:, None], tl.arange(0, _BLOCK)
    column, parity = tl.program_id(2) * _BLOCK + i[None, :], i[:, None] & i[None, :] & (ORDER - 1)
    for shift in tl.static_range(2, -1, -1):
        parity ^= parity >> (1 << shift)
    signs = tl.where(i[:, None] // ORDER == i[None, :] // ORDER, 1.0 - 2 * (parity & 1), 0.0)
    at, inside = maps + (tl.program_id(0).to(tl.int64) * K + row) * (V + K) + V + column, (row < K) & (column < K)
    tl.store(at, tl.dot(tl.load(at, inside, 0.0), signs, input_precision="ieee") * scale, inside)


_launch_cut, _launch_scan, _launch_mix = Launcher(_cut), Launcher(_scan), Launcher(_mix)
_launch_gather = Launcher(_gather)


def cut(table: tuple[Tensor, ...], call: Call, rule: tuple[int, ...]) -> None:
    given, (rows, v_heads, key_dim, width) = call.cu_seqlens, table[-1].shape
    a, b = ((0, 0, 0, 0) if x is None else x.stride() for x in (call.initial, call.final))
    overlap = from_hopper_on(call.q.device)
    _launch_cut(
        (call.sequences * v_heads * triton.cdiv(width, _BLOCK.value), 1, 1),
        *(*table, given, 0 if given is None else given.stride(0), call.sequences, call.q.shape[1], rows),
        *(*rule, v_heads, *a[:2], *b[:2], call.final, *b[2:], call.initial, *a[2:], key_dim, width, overlap),
        **({"launch_pdl": True} if overlap else {}),
    )


def gather(target: Tensor, source: Tensor | None, rows: Tensor, wanted: Tensor | None) -> None:
    count, v_heads, key_dim, width = target.shape
    a, b = target.stride(), (0, 0, 0, 0) if source is None else source.stride()
    overlap = from_hopper_on(target.device)
    _launch_gather(
        (count * v_heads * triton.cdiv(width, _BLOCK.value), 1, 1),
        *(
            target,
            source,
            rows,
            wanted,
            rows.stride(0),
            v_heads,
            *a[:2],
            *b[:2],
            *a[2:],
            *b[2:],
            key_dim,
            width,
            overlap,
        ),
        **({"launch_pdl": True} if overlap else {}),
    )


def mix(maps: Tensor, undo: bool) -> None:
    """Changes the basis of each M's columns, in place, to one whose entries are 1 and -1.

    Tensor cores cut each term off at the precision of the sum. On the identity's diagonal all terms have one sign, so
    weak writes would erase too little: by 1% over a million tokens.
    """
    key_dim, width = maps.shape[-2:]
    order = min(key_dim & -key_dim, _BLOCK.value)
    grid = maps.shape[:-2].numel(), triton.cdiv(key_dim, _COLUMNS.value), triton.cdiv(key_dim, _BLOCK.value)
    _launch_mix(grid, maps, 1 / order if undo else 1.0, key_dim, width - key_dim, order)


def scan(maps: Tensor, chains: Tensor, table: Tensor, back: bool) -> None:
    _, v_heads, key_dim, width = table.shape
    _launch_scan(
        (len(chains) * v_heads * triton.cdiv(width, _COLUMNS.value), 1, 1),
        *(table, maps, chains, v_heads, key_dim, maps.shape[3] - key_dim, width, back, 2 if key_dim <= 128 else 1),
        num_stages=1,
    )
