"""The recurrence on a GPU. Memory bounds it: each program reads some rows of one V x K state once, and writes them."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from isodelta._core import launch, tiles
from isodelta._core.launch import Launcher
from isodelta._delta import call, gates
from isodelta._delta.pool.recurrent.steps import Steps

EPSILON = tl.constexpr(call.EPSILON)
WARP_FLOATS = 1024  # of the state
SCAN = tl.constexpr(32)  # tokens checked or filled at a time
# Elements of all states together: up to the first, latency sets the time, and from the second on, bandwidth.
FEW, MANY = tl.constexpr(2**21), tl.constexpr(2**23)
NAN = tl.constexpr(0x7FC00000)


@triton.jit
def _row_sums(x: tl.tensor, BITS: tl.constexpr, HELD_BITS: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """[R, 2^BITS] to [R, 1, ..., 1], adding neighbouring channels pairwise. Fewer LEVELS than BITS leave axes of two.

    `tl.sum` would take its order from the tensors' alignment. And a pairwise sum that drops axes loses the layout,
    which the compiler would then force on the state, with a whole row in every thread.
    """
    cube = tl.reshape(x, (x.shape[0],) + (2,) * BITS)
    for level in tl.static_range(LEVELS):
        cube = tl.sum(cube, BITS - (level + BITS - HELD_BITS) % BITS, keep_dims=True)
    return cube


@triton.jit
def _gathered_sums(x: tl.tensor, BITS: tl.constexpr, HELD_BITS: tl.constexpr) -> tl.tensor:
    """The same sums as [R, 1]. One thread collects all that the others hold of a row, which spares barriers."""
    parts = tl.reshape(_row_sums(x, BITS, HELD_BITS, HELD_BITS), (x.shape[0], 1 << BITS - HELD_BITS))
    return tiles.tree(tiles.columns(parts))[:, None]


@triton.jit
def _spread(sums: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Back to [R, 2^BITS]."""
    return tl.reshape(tl.broadcast_to(sums, (sums.shape[0],) + (2,) * BITS), (sums.shape[0], 1 << BITS))


@triton.jit
def _normalized(x: tl.tensor, BITS: tl.constexpr, HELD_BITS: tl.constexpr) -> tl.tensor:
    return x * _spread(tl.rsqrt(_row_sums(x * x, BITS, HELD_BITS, BITS) + EPSILON), BITS)


@triton.jit
def _repeat(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x[None], (ROWS // x.shape[0], x.shape[0], x.shape[1])), (ROWS, x.shape[1]))


@triton.jit
def _faults(cu_seqlens: tl.tensor, n: tl.tensor, count: int, tokens: int) -> tl.tensor:
    """n where that sequence's offsets are negative, fall or pass `tokens`, and elsewhere `count`."""
    start, stop = tl.load(cu_seqlens + n, n < count, 0), tl.load(cu_seqlens + n + 1, n < count, 0)
    return tl.where((start < 0) | (stop < start) | (stop > tokens), n, count)


@triton.jit
def _first_fault(cu_seqlens: tl.tensor, found: tl.tensor, count: int, tokens: int) -> tl.tensor:
    """The least of `_faults` for `count` sequences, given those `found` among the first SCAN.

    Every program runs this, so it counts in 32 bits: in 64 it would take a third more registers.
    """
    for first in range(SCAN, count, 4 * SCAN):
        for i in tl.static_range(4):
            found = tl.minimum(found, _faults(cu_seqlens, first + i * SCAN + tl.arange(0, SCAN), count, tokens))
    return tl.min(found)


@triton.jit
def _fill_margins(out: tl.tensor, mask: tl.tensor, stride: int, cu_seqlens: tl.tensor, good: int, ends: tl.tensor,
                  tokens: int) -> None:  # fmt: skip
    """The rows before and after the `good` first sequences: zero if the batch `ends` there, and otherwise NaN."""
    first, last = tl.load(cu_seqlens), tl.load(cu_seqlens + good)
    sound = (first >= 0) & (first <= tokens)
    _fill(out, mask, stride, 0, tl.where(sound, first, 0), 0.0)
    _fill(out, mask, stride, tl.where(sound, last, 0), tokens, tl.where(ends, 0.0, _nan()))


@triton.jit
def _nan() -> tl.tensor:
    return tl.full((), NAN, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _fill(rows: tl.tensor, mask: tl.tensor, stride: int, start: int, stop: int, value: tl.tensor) -> None:
    """Set the output at `rows` [R, 1] for the tokens from `start` to `stop`."""
    for first in range(start, stop, SCAN):
        t = (first + tl.arange(0, SCAN)).to(tl.int64)[None, :]
        tl.store(rows + t * stride, value, mask & (t < stop))


@triton.jit
def _slot(table: tl.tensor | None, place: tl.tensor, n: tl.tensor, FIRST_SLOT: tl.constexpr) -> tl.tensor:
    """Negative for none. Without a table, sequence n has row n."""
    slot = n
    if table is not None:
        slot = tl.load(table + place).to(tl.int64)
        slot = tl.where(slot < FIRST_SLOT, -1, slot)
    return slot


@triton.jit
def _tile(states: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor, STRIDES: tl.constexpr) -> tl.tensor:
    return states + head * STRIDES[0] + rows.to(tl.int64) * STRIDES[2] + columns.to(tl.int64) * STRIDES[1]


@triton.jit
def _prefetch(
    states: tl.tensor, head: tl.tensor, block: tl.tensor, V: tl.constexpr, K: tl.constexpr, BV: tl.constexpr,
    BK: tl.constexpr, STRIDES: tl.constexpr,
) -> None:  # fmt: skip
    """One element of each cache line of a program's share of the state. With K first that is some whole rows of V."""
    LINE: tl.constexpr = 1024 // states.dtype.element_ty.primitive_bitwidth
    if STRIDES[2] == 1:
        PARTS: tl.constexpr = triton.next_power_of_2(V) // BV
        SHARE: tl.constexpr = max(BK // PARTS, 1)
        rows, columns = LINE * tl.arange(0, max(PARTS * BV // LINE, 1)), block * SHARE + tl.arange(0, SHARE)
    else:
        ACROSS: tl.constexpr = min(LINE, BK) if STRIDES[1] == 1 else 1
        rows, columns = block * BV + tl.arange(0, BV), ACROSS * tl.arange(0, BK // ACROSS)
    rows, columns = rows[:, None], columns[None, :]
    tiles.prefetch_lines(_tile(states, head, rows, columns, STRIDES), (rows < V) & (columns < K))


@triton.jit
def _token(inputs: tl.tuple, t: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(inputs)):
        pointers, stride, mask = inputs[i]
        values += (tl.load(pointers + t * stride, mask & wanted, 0.0),)
    return values


@triton.jit
def _keep(pointers: tl.tensor, state: tl.tensor, mask: tl.tensor, STRIDES: tl.constexpr) -> None:
    """Streams past the cache, as a whole model runs before the next read. Pieces of rows wait there for the rest."""
    tl.store(pointers, state, mask, cache_modifier="" if STRIDES[2] == 1 else ".cs")


# fmt: off
@triton.jit(
    do_not_specialize=[
        "beta", "beta_b", "beta_t", "beta_h", "g", "g_b", "g_t", "g_h", "A_log", "dt_bias", "tokens", "sequences",
        "cu_seqlens", "initial_count", "initial_slots", "initial_slots_n", "initial_slots_t",
        "accepted", "accepted_n", "accepted_max", "final_count", "final_slots", "final_slots_n", "snapshot_count",
        "snapshot_slots", "snapshot_slots_n", "snapshot_slots_t", "parents", "parents_n", "parents_t", "capacity",
    ]
)
def _recur(
    q: tl.tensor, q_b: tl.int64, q_t: tl.int64, q_h: tl.int64,
    k: tl.tensor, k_b: tl.int64, k_t: tl.int64, k_h: tl.int64,
    v: tl.tensor, v_b: tl.int64, v_t: tl.int64, v_h: tl.int64,
    g: tl.tensor, g_b: tl.int64, g_t: tl.int64, g_h: tl.int64,
    beta: tl.tensor, beta_b: tl.int64, beta_t: tl.int64, beta_h: tl.int64,
    out: tl.tensor, out_b: tl.int64, out_t: tl.int64, out_h: tl.int64,
    A_log: tl.tensor | None, dt_bias: tl.tensor | None, lower_bound: float | None, beta_scale: float | None,
    scale: float, tokens: tl.int64, sequences: int, capacity: tl.int64, cu_seqlens: tl.tensor | None,
    initial: tl.tensor | None, initial_count: tl.int64, initial_n: tl.int64, INITIAL: tl.constexpr,
    final: tl.tensor | None, final_count: tl.int64, final_n: tl.int64, FINAL: tl.constexpr,
    snapshots: tl.tensor | None, snapshot_count: tl.int64, snapshots_n: tl.int64, SNAPSHOTS: tl.constexpr,
    snapshots_t: tl.int64,
    initial_slots: tl.tensor | None, initial_slots_n: tl.int64, initial_slots_t: tl.int64,
    snapshot_slots: tl.tensor | None, snapshot_slots_n: tl.int64, snapshot_slots_t: tl.int64,
    parents: tl.tensor | None, parents_n: tl.int64, parents_t: tl.int64,
    final_slots: tl.tensor | None, final_slots_n: tl.int64,
    accepted: tl.tensor | None, accepted_n: tl.int64, accepted_max: int,
    HV: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BITS: tl.constexpr, BV: tl.constexpr,
    COPIES: tl.constexpr, NORMALIZE: tl.constexpr, PER_CHANNEL: tl.constexpr, ROUND_BETA: tl.constexpr,
    FIRST_SLOT: tl.constexpr, SLOT_PER_TOKEN: tl.constexpr, OVERLAP: tl.constexpr, ONE_TOKEN: tl.constexpr,
    HELD_BITS: tl.constexpr,
) -> None:
    # fmt: on
    """A suffix names the axis of a stride. The last sequence of a packed call also fills the rows that are left."""
    BK: tl.constexpr = 1 << BITS
    BLOCKS: tl.constexpr = (V + BV - 1) // BV
    # Without a load to fix the state's layout, gathering would put all of it in every thread.
    GATHERS: tl.constexpr = initial is not None and HELD_BITS > 0 and BITS - HELD_BITS <= 4
    program = tl.program_id(0)
    n, head = (program // (BLOCKS * HV)).to(tl.int64), (program // BLOCKS % HV).to(tl.int64)
    rows, columns = program % BLOCKS * BV + tl.arange(0, BV)[:, None], tl.arange(0, BK)[None, :]
    if HELD_BITS > 0:  # a thread holds columns that lie far apart; let those be neighbouring channels
        columns = (columns << HELD_BITS | columns >> (BITS - HELD_BITS)) & (BK - 1)
    in_v, in_k = (rows < V) | (V % BV == 0), (columns < K) | (K == BK)
    row = n if cu_seqlens is None else 0
    channels = tl.broadcast_to(columns, (COPIES, BK))  # copies give q and k the state's layout, and so spare shuffles
    q += row * q_b + head // GROUP * q_h + channels
    k += row * k_b + head // GROUP * k_h + channels
    v += row * v_b + head * v_h + rows
    g += row * g_b + head * g_h
    beta += row * beta_b + head * beta_h
    out += row * out_b + head * out_h + rows
    if OVERLAP:  # the launch overlaps the end of the kernel before it, whose results may not be read until here
        if initial is not None and accepted is None and tl.num_programs(0) <= FEW // (BV * BK):
            guess = n  # the slot may yet change, but a wrong prefetch does no harm
            if initial_slots is not None:
                guess = tl.load(initial_slots + n * initial_slots_n, volatile=True).to(tl.int64)
            if (guess >= 0) & (guess < initial_count):
                _prefetch(initial + guess * initial_n, head, program % BLOCKS, V, K, BV, BK, INITIAL)
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    # The sequence's tokens.
    start, length = tl.zeros((), tl.int64), tokens
    if ONE_TOKEN and cu_seqlens is None:
        length = 1
    if cu_seqlens is not None:
        faults = _faults(cu_seqlens, tl.arange(0, SCAN), n.to(tl.int32) + 1, tokens)
        start, stop = tl.load(cu_seqlens + n).to(tl.int64), tl.load(cu_seqlens + n + 1)
        length = tl.where((start >= 0) & (start <= stop) & (stop <= tokens), stop - start, 0)

    # Its state. The load goes out first, so that the checks below take no time of their own.
    fault, place = length > capacity, n * initial_slots_n
    if accepted is not None:
        count = tl.load(accepted + n * accepted_n).to(tl.int64)
        miscounted = (count < 1) | (count > accepted_max)
        place += tl.where(miscounted, 0, count - 1) * initial_slots_t
    source = _slot(initial_slots, place, n, FIRST_SLOT)
    wanted = source >= 0
    if accepted is not None:
        fault, wanted = fault | miscounted, wanted | miscounted
    if final is not None:
        target = _slot(final_slots, n * final_slots_n, n, FIRST_SLOT)
        fault |= target >= final_count
    if initial is not None:
        fault |= source >= initial_count
        entry = _tile(initial + source * initial_n, head, rows, columns, INITIAL)
        inside = (source >= 0) & (source < initial_count)
        if INITIAL[2] == 1:  # a program takes a piece of each row, and DRAM is faster when asked for whole ones
            if inside & (tl.num_programs(0) >= MANY // (BV * BK)):
                _prefetch(initial + source * initial_n, head, program % BLOCKS, V, K, BV, BK, INITIAL)
            loaded = tl.load(entry, in_v & in_k & inside, 0.0)
        else:
            loaded = tl.load(entry, in_v & in_k & inside, 0.0, eviction_policy="evict_first")
    else:
        loaded = tl.zeros((BV, BK), tl.float32)

    a_log, bias, in_g = None, None, True
    if A_log is not None:
        a_log = tl.load(A_log + head)
    if PER_CHANNEL:
        g, in_g = g + channels, in_k
        if dt_bias is not None:
            bias = tl.load(dt_bias + head * K + channels, in_k, 0.0)
    elif dt_bias is not None:
        bias = tl.load(dt_bias + head)
    inputs = (q, q_t, in_k), (k, k_t, in_k), (v, v_t, in_v), (g, g_t, in_g), (beta, beta_t, True)
    first = _token(inputs, start, length > 0)

    # Every fault is known before the first write.
    if snapshots is not None:
        snapshots = _tile(snapshots, head, rows, columns, SNAPSHOTS)
        if not SLOT_PER_TOKEN:
            kept = _slot(snapshot_slots, n * snapshot_slots_n, n, FIRST_SLOT)
            fault |= kept >= snapshot_count
        if parents is not None or (SLOT_PER_TOKEN and snapshot_slots is not None):
            for base in range(0, tl.minimum(length, capacity), SCAN):
                step = base + tl.arange(0, SCAN)
                used = step < tl.minimum(length, capacity)
                if parents is not None:
                    earlier = tl.load(parents + n * parents_n + step * parents_t, used, 0)
                    wrong = (step > 0) & ((earlier < 0) | (earlier >= step) | (kept < 0))
                else:
                    named = tl.load(snapshot_slots + n * snapshot_slots_n + step * snapshot_slots_t, used, 0)
                    wrong = named >= snapshot_count
                fault |= tl.max((used & wrong).to(tl.int32)) > 0
    if cu_seqlens is not None:
        good = _first_fault(cu_seqlens, faults, n.to(tl.int32) + 1, tokens)
        intact = good > n
        if n == sequences - 1 and not (intact & (tl.load(cu_seqlens) == 0) & (stop == tokens)):
            _fill_margins(out, in_v, out_t, cu_seqlens, good, intact, tokens)
        fault, length = fault | ~intact, tl.where(intact, length, 0)
    if fault | ~wanted:
        _fill(out, in_v, out_t, start, start + length, tl.where(wanted, _nan(), 0.0))
        if final is not None and final_slots is None and cu_seqlens is not None:
            tl.store(_tile(final + n * final_n, head, rows, columns, FINAL), _nan(), in_v & in_k & ~intact)
        return

    # Unrolled for one token, the loop needs far fewer registers. Packed, that is only the mean, so it comes twice.
    VERSIONS: tl.constexpr = 2 if ONE_TOKEN and cu_seqlens is not None else 1
    for copy in tl.static_range(VERSIONS):
        if VERSIONS == 1 or (length == 1) == (copy == 0):
            state, coming = loaded.to(tl.float32), first
            for t in range(1 if ONE_TOKEN and copy == 0 else length):
                query, key, value = coming[0].to(tl.float32), coming[1].to(tl.float32), coming[2].to(tl.float32)
                decay = tl.exp(gates.log_decay(coming[3], a_log, bias, lower_bound, False))
                strength = gates.strength(coming[4], beta_scale)
                if ROUND_BETA:
                    strength = strength.to(coming[4].dtype).to(tl.float32)
                if not ONE_TOKEN:
                    coming = _token(inputs, start + t + 1, t + 1 < length)
                if parents is not None:  # noqa: SIM102 (the outer test is made when compiling)
                    if t > 0:
                        parent = tl.load(parents + n * parents_n + t * parents_t).to(tl.int64)
                        tl.debug_barrier()  # other threads may have stored it
                        pointers = snapshots + kept * snapshots_n + parent * snapshots_t
                        state = tl.load(pointers, in_v & in_k, 0.0).to(tl.float32)

                if NORMALIZE:
                    query, key = _normalized(query, BITS, HELD_BITS), _normalized(key, BITS, HELD_BITS)
                query, key = _repeat(query, BV), _repeat(key, BV)
                state *= _repeat(decay, BV) if PER_CHANNEL else decay
                if GATHERS:
                    held = _gathered_sums(state * key, BITS, HELD_BITS)
                else:
                    held = _spread(_row_sums(state * key, BITS, HELD_BITS, BITS), BITS)
                state = tl.fma(strength * (value - held), key, state)
                if GATHERS:
                    read = _gathered_sums(state * query, BITS, HELD_BITS)
                elif ONE_TOKEN or HELD_BITS > 0:
                    read = tl.reshape(_row_sums(state * query, BITS, HELD_BITS, BITS), (BV, 1))
                else:  # the same sum, in a form that makes a faster loop
                    read = tiles.add_neighbours(state * query)
                tl.store(out + (start + t) * out_t, scale * read, in_v)

                if snapshots is not None:
                    if SLOT_PER_TOKEN:
                        place = n * snapshot_slots_n + t * snapshot_slots_t
                        slot = _slot(snapshot_slots, place, row * tokens + start + t, FIRST_SLOT)
                        _keep(snapshots + slot * snapshots_n, state, in_v & in_k & (slot >= 0), SNAPSHOTS)
                    else:
                        slot = kept * snapshots_n + t * snapshots_t
                        _keep(snapshots + slot, state, in_v & in_k & (kept >= 0), SNAPSHOTS)
                if copy == 1:  # rare, so not worth the registers for loading ahead
                    coming = _token(inputs, start + t + 1, t + 1 < length)
            if final is not None:
                pointers = _tile(final + target * final_n, head, rows, columns, FINAL)
                _keep(pointers, state, in_v & in_k & (target >= 0), FINAL)


_launch = Launcher(_recur)


@functools.cache
def _tiling(key_dim: int, value_dim: int, k_first: bool, itemsize: int) -> tuple[int, int, int, int, int]:
    """BITS, BV, COPIES, HELD_BITS and the number of warps. None of them affects rounding."""
    bits = (key_dim - 1).bit_length()
    warps, floats = (4, 8 * WARP_FLOATS) if k_first else (1, WARP_FLOATS)  # DRAM needs long runs of the contiguous axis
    rows = min(floats >> bits, triton.next_power_of_2(value_dim))
    if not k_first:
        return bits, rows, min(rows, 4 // itemsize), 0, warps
    along_k = max(32 * warps // max(rows * itemsize // 16, 1), 1)  # threads
    return bits, rows, 1, max(bits - (along_k - 1).bit_length(), 0) % max(bits, 1), warps


def forward(steps: Steps) -> None:
    if steps.sequences == 0:
        steps.out.zero_()
        return
    (_, tokens, heads, key_dim), (_, _, v_heads, value_dim) = steps.k.shape, steps.v.shape
    out = steps.out if steps.out.stride(3) == 1 else torch.empty_like(steps.out, memory_format=torch.contiguous_format)
    form, snapshots, sequences = steps.gates, steps.snapshots, steps.sequences
    pool = steps.final if steps.initial is None else steps.initial
    layout = (False, 4) if pool is None else (pool.stride(3) == 1, pool.element_size())
    bits, rows, copies, held_bits, warps = _tiling(key_dim, value_dim, *layout)
    overlap = launch.from_hopper_on(out.device)
    one_token = tokens == 1 if steps.cu_seqlens is None else tokens <= sequences  # packed, that is only the mean
    options: dict[str, int] = {"num_warps": warps}
    if overlap:
        options["launch_pdl"] = True
        if one_token and layout == (False, 2) and bits == 7:  # a few registers less let an SM hold more programs
            options["maxnreg"] = 64 if steps.cu_seqlens is None else 80
        elif one_token and layout[0] and bits == 7 and steps.cu_seqlens is None:
            options["maxnreg"] = 128
    by_step = snapshots is not None and snapshots.ndim == 5
    programs = sequences * v_heads * -(-value_dim // rows)
    _launch(
        (programs, 1, 1),
        *_rows(steps.q),
        *_rows(steps.k),
        *_rows(steps.v),
        *_rows(steps.g),
        *_rows(steps.beta),
        *_rows(out),
        None if form.A_log is None else form.A_log.contiguous(),
        None if form.dt_bias is None else form.dt_bias.contiguous(),
        None if form.lower_bound is None else float(form.lower_bound),
        form.beta_scale,
        *(steps.scale, tokens, sequences, steps.capacity),
        None if steps.cu_seqlens is None else steps.cu_seqlens.contiguous(),
        *_states(steps.initial),
        *_states(steps.final),
        *_states(snapshots),
        snapshots.stride(1) if snapshots is not None and by_step else 0,
        *_table(steps.initial_slots),
        *_table(steps.snapshot_slots),
        *_table(steps.parents),
        *_table(steps.final_slots)[:2],
        *_table(steps.accepted)[:2],
        0 if steps.accepted is None or steps.initial_slots is None else steps.initial_slots.shape[1],
        *(v_heads, v_heads // heads, key_dim, value_dim, bits, rows, copies),
        *(steps.normalize, steps.g.ndim == 4, steps.round_beta, steps.first_slot, not by_step, overlap),
        one_token,
        held_bits,
        **options,
    )
    if out is not steps.out:
        steps.out.copy_(out)


def _rows(x: Tensor) -> tuple[Tensor | int, ...]:
    """A tensor and its batch, token and head strides. The kernel needs adjacent channels."""
    strides = x.stride()
    if len(strides) == 4 and strides[3] != 1 and x.shape[3] > 1:
        return _rows(x.clone(memory_format=torch.contiguous_format))  # `contiguous` would leave an empty x as it is
    return x, *strides[:3]


def _table(x: Tensor | None) -> tuple[object, ...]:
    """Indices, and their strides by sequence and by token."""
    return (None, 0, 0) if x is None else (x, *x.stride(), 0)[:3]


def _states(x: Tensor | None) -> tuple[object, ...]:
    """A pool, its size, its slots' stride, and the strides within a slot."""
    if x is None:
        return None, 0, 0, None
    strides = x.stride()
    return x, x.shape[0], strides[0], strides[-3:]
