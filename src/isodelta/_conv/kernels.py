"""The convolution's Triton kernels. x and dy come as `rows.locate` gives them.

A row that belongs to no request runs through the same arithmetic with nothing loaded, which yields its filler.
"""

import triton
import triton.language as tl

from isodelta._conv import stages
from isodelta._core import tiles
from isodelta._core.launch import Launcher

_AHEAD = tl.constexpr(2**20)  # values. Programs of narrow rows are too small to keep memory busy, so they prefetch

_jit = triton.jit(
    do_not_specialize=(
        *("x_step", "x_gap", "y_step", "y_gap", "dy_step", "dy_gap", "pitch"),
        *("cu_stride", "sequences", "tokens", "state_slot", "state_step"),
        *("slots_stride", "has_state_stride", "accepted_stride", "pool_slots", "pool_columns", "null_slot"),
        *("windows_slot", "windows_token", "windows_step", "window_slots_stride", "window_rows"),
    ),
    do_not_specialize_on_alignment=(
        "cu_seqlens",
        "slots",
        "has_state",
        "accepted",
        "window_slots",
        "children",
        "siblings",
        "parents",
    ),
)


@Launcher
@_jit
def forward(
    x: tl.tensor, x_step: tl.int64, x_gap: tl.int64, weight: tl.tensor, bias: tl.tensor | None, y: tl.tensor,
    cu_seqlens: tl.tensor | None, cu_stride: tl.int64, sequences: tl.int64, tokens: tl.int64,
    initial: tl.tensor | None, state_slot: tl.int64, state_channel: tl.int64, state_step: tl.int64,
    final: tl.tensor | None, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    tile, channel, inside = stages.channels(PLAN)
    sequence, batch, start, length, first, fault = stages.find(tile, cu_seqlens, cu_stride, sequences, tokens, PLAN)
    exists = (sequence >= 0) & (sequence < sequences)
    wanted = inside & exists & ~fault & ((first == 0) | (first < length))
    x += (start * x_step + batch * x_gap) * PLAN.unit
    step = x_step * PLAN.unit
    if PLAN.skewed and PLAN.channels < 128 and tl.target_info.cuda_capability_geq(9):
        later = first + _AHEAD // (PLAN.tile * PLAN.channels) * PLAN.tile
        count = tl.where((step == PLAN.channels) & (later + PLAN.tile <= length), PLAN.tile * PLAN.channels, 0)
        tiles.prefetch_stretch(x + later * PLAN.channels, count)
    x += channel
    if initial is not None:
        initial += sequence * state_slot + channel.to(tl.int64) * state_channel

    history = stages.load_history(x, step, first, wanted, initial, state_step, exists, PLAN)
    taps, base = stages.load_filter(weight, bias, channel, wanted, PLAN)
    if final is not None:
        KEPT: tl.constexpr = PLAN.width - 1
        final += (sequence * PLAN.channels + channel) * KEPT
        if fault:
            for i in tl.static_range(KEPT):
                tl.store(final + i, float("nan"), inside & exists)
        elif first == 0:
            stages.keep_history(final, 1, KEPT, history, length, wanted)

    last = tl.minimum(first + PLAN.tile, length)
    y += start * PLAN.channels + channel
    base += stages.filler(fault)
    stages.walk(x, step, y, first, last, history, taps, base, wanted, inside, PLAN)
    if final is not None:
        stages.keep_inputs(final, 1, KEPT, x, step, tl.where(first == 0, length, 0), wanted)


@triton.jit
def _parent(token: tl.tensor, children: tl.tensor, siblings: tl.tensor) -> tl.tensor:
    """The token before this one on its path. The root's is -1, the newest row of the history, whose own is -2."""
    parent, eldest, other = tl.minimum(token - 1, 0), token, token - 1
    while other > 0:
        eldest = tl.where(tl.load(siblings + other) == eldest, other, eldest)
        found = tl.load(children + other) == eldest
        parent, other = tl.where(found, other, parent), tl.where(found, 0, other - 1)
    return parent


@triton.jit
def _ancestry(
    x: tl.tensor, step: tl.tensor, token: tl.tensor, history: tl.tuple, children: tl.tensor, siblings: tl.tensor,
    wanted: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """A token's window in a tree of drafts, and its parent."""
    token = tl.cast(token, tl.int64)
    window: tl.tuple = (tl.load(x + token * step, wanted, other=0.0),)
    parent = _parent(token, children, siblings)
    token = parent
    for depth in tl.static_range(len(history)):
        if depth > 0:
            token = _parent(token, children, siblings)
        row = tl.load(x + token * step, wanted & (token >= 0), other=0.0)
        for i in tl.static_range(len(history)):
            row = tl.where(token == i - len(history), history[i], row)
        window = (row,) + window
    return window, parent


@Launcher
@_jit
def forward_on_pool(
    y: tl.tensor, y_step: tl.int64, y_gap: tl.int64, x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    weight: tl.tensor, bias: tl.tensor | None,
    cu_seqlens: tl.tensor | None, cu_stride: tl.int64, sequences: tl.int64, tokens: tl.int64,
    pool: tl.tensor, state_slot: tl.int64, state_channel: tl.int64, state_step: tl.int64,
    pool_slots: tl.int64, pool_columns: tl.int64,
    slots: tl.tensor | None, slots_stride: tl.int64, null_slot: tl.int64,
    has_state: tl.tensor | None, has_state_stride: tl.int64, accepted: tl.tensor | None, accepted_stride: tl.int64,
    windows: tl.tensor | None, windows_slot: tl.int64, windows_token: tl.int64, windows_channel: tl.int64,
    windows_step: tl.int64, window_rows: tl.int64, window_slots: tl.tensor | None, window_slots_stride: tl.int64,
    children: tl.tensor | None, siblings: tl.tensor | None, parents: tl.tensor | None, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """See `call.Pool`. A sequence's first tile is the only one to read its slot, so that one also writes it.

    y is contiguous, unless the sequences have one token each. Then it may be x.
    """
    tile, channel, inside = stages.channels(PLAN)
    sequence, batch, start, length, first, fault = stages.find(tile, cu_seqlens, cu_stride, sequences, tokens, PLAN)
    live = (sequence >= 0) & (sequence < sequences) & ~fault & (first < length)

    slot, resumes, skipped, kept = sequence, live, 0, PLAN.width - 1
    if slots is not None:
        slot = tl.load(slots + sequence * slots_stride, live, other=-1).to(tl.int64)
        live &= (slot >= 0) & (slot != null_slot)
    fault |= live & (slot >= pool_slots)
    if has_state is not None:
        resumes = tl.load(has_state + sequence * has_state_stride, live, other=0) != 0
    if accepted is not None:
        skipped = tl.load(accepted + sequence * accepted_stride, live, other=1).to(tl.int64) - 1
        kept = PLAN.width - 2 + length
        fault |= live & ((skipped < 0) | (skipped > pool_columns - (PLAN.width - 1)) | (kept > pool_columns))
    if windows is not None:
        row = tl.load(window_slots + sequence * window_slots_stride, live, other=-1).to(tl.int64)
        fault |= row >= window_rows
    wanted = inside & live & ~fault

    x += (start * x_step + batch * x_gap) * PLAN.unit + channel
    step = x_step * PLAN.unit
    pool += slot * state_slot + channel.to(tl.int64) * state_channel
    taps, base = stages.load_filter(weight, bias, channel, wanted, PLAN)
    history = stages.load_history(x, step, first, wanted, pool + skipped * state_step, state_step, resumes, PLAN)
    if first == 0:
        tl.debug_barrier()  # the thread that overwrites a value need not be the one that read it
        stages.keep_history(pool, state_step, kept, history, length, wanted)
        stages.keep_inputs(pool, state_step, kept, x, step, length, wanted)
        tl.debug_barrier()

    last = tl.minimum(first + PLAN.tile, length)
    y += (start * y_step + batch * y_gap) * PLAN.unit + channel
    base += stages.filler(fault)
    if children is None:
        stages.walk(x, step, y, first, last, history, taps, base, wanted, inside, PLAN)
    else:  # any token may reach back to the state, so the first tile takes them all
        last = tl.where(first == 0, length, 0)
        children, siblings = children + sequence * tokens, siblings + sequence * tokens
    if children is not None or windows is not None:
        for token in range(first, last):
            if children is None:
                window = history + (tl.load(x + token * step, wanted),)
                history = window[1:]
            else:
                window, parent = _ancestry(x, step, token, history, children, siblings, wanted)
                tl.store(y + token * PLAN.channels, stages.output(window, taps, base, PLAN), inside)
                tl.store(parents + sequence * tokens + token, tl.maximum(parent, 0), live & ~fault)
            if windows is not None:
                target = windows + row * windows_slot + token * windows_token + channel.to(tl.int64) * windows_channel
                for i in tl.static_range(PLAN.width - 1):
                    tl.store(target + i * windows_step, window[i + 1], wanted & (row >= 0))


@triton.jit
def _load_until(
    x: tl.tensor, step: tl.tensor, token: tl.tensor, end: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    rows: tl.tuple = ()
    left = tl.minimum(end - token, COUNT).to(tl.int32)
    x += token * step
    for j in tl.static_range(COUNT):
        rows += (tl.load(x, wanted & (j < left), other=0.0),)
        x += step
    return rows


@triton.jit
def _prefetch(
    x: tl.tensor, step: tl.tensor, origin: tl.tensor, done: tl.tensor, length: tl.tensor, PLAN: tl.constexpr
) -> None:
    """This program's channels of a later group of rows, in the tile that starts at `origin`."""
    EACH: tl.constexpr = 32 * PLAN.warps // PLAN.group  # threads for a row
    PART: tl.constexpr = PLAN.tile // PLAN.fold
    thread = tl.arange(0, 32 * PLAN.warps)
    channel = stages.first_channel(PLAN) + thread % EACH * (PLAN.span - 1) // (EACH - 1)
    channel, done = tl.minimum(channel, PLAN.fold * PLAN.channels - 1), done + thread // EACH
    token = origin + (channel // PLAN.channels * PART + done)
    tiles.prefetch_lines(x + token * step + channel % PLAN.channels, (token < length) & (done < PART + PLAN.width - 1))


@triton.jit
def _accumulate(shares: tl.tuple, gradient: tl.tensor, window: tl.tuple) -> tl.tuple:
    """One token's part of the gradients of the taps and, last, of the bias."""
    updated: tl.tuple = ()
    for i in tl.static_range(len(window)):
        updated += (tl.fma(gradient, window[i].to(tl.float32), shares[i]),)
    return updated + (shares[len(window)] + gradient,)


@triton.jit
def _merge_parts(shares: tl.tuple, inside: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The program's first C columns come to hold their channels' sums over all of its parts."""
    column = tl.arange(0, PLAN.block)
    merged: tl.tuple = ()
    for i in tl.static_range(len(shares)):
        share = tl.where(inside, shares[i], 0.0)
        for doublings in tl.static_range(8):
            if PLAN.channels << doublings < PLAN.span:
                later = column + (PLAN.channels << doublings)
                share += tl.where(later < PLAN.block, tl.gather(share, later % PLAN.block, 0), 0.0)
        merged += (share,)
    return merged


@triton.jit
def _store_filter(
    target: tl.tensor, shares: tl.tuple, bias: tl.tensor | None, channel: tl.tensor, inside: tl.tensor,
    PLAN: tl.constexpr,
) -> None:  # fmt: skip
    tap = tl.arange(0, PLAN.padded_width)[None, :]
    taps = tiles.stacked((shares + shares)[: PLAN.padded_width])
    tl.store((target + channel * PLAN.width)[:, None] + tap, taps, inside[:, None] & (tap < PLAN.width))
    if bias is not None:
        tl.store(target + PLAN.channels * PLAN.width + channel, shares[PLAN.width], inside)


@Launcher
@_jit
def backward(
    dy: tl.tensor, dy_step: tl.int64, dy_gap: tl.int64, x: tl.tensor, x_step: tl.int64, x_gap: tl.int64,
    weight: tl.tensor, bias: tl.tensor | None,
    cu_seqlens: tl.tensor | None, cu_stride: tl.int64, sequences: tl.int64, tokens: tl.int64,
    initial: tl.tensor | None, state_slot: tl.int64, state_channel: tl.int64, state_step: tl.int64,
    dfinal: tl.tensor | None, dx: tl.tensor, dinitial: tl.tensor | None, dfilter: tl.tensor, parts: tl.tensor,
    pitch: tl.int64, PLAN: tl.constexpr, DENSE: tl.constexpr,
) -> None:  # fmt: skip
    """Token t's gradient before the activation completes dx of token t - (W - 1), so the walk overruns its tile by
    that much. Positions before the sequence are the initial state's. Each part of a tile, or each program
    that merges parts, leaves its share of `dfilter` in `parts`, 16 `pitch` values from the next. A lone share goes
    straight to `dfilter`.
    """
    LAG: tl.constexpr = PLAN.width - 1
    GROUP: tl.constexpr = PLAN.group
    PART: tl.constexpr = PLAN.tile // PLAN.fold
    if DENSE:  # in a folded tile, each value's address would take instructions of its own
        x_step, dy_step = PLAN.channels // PLAN.unit, PLAN.channels // PLAN.unit
    tile, channel, inside = stages.channels(PLAN)
    sequence, batch, start, length, first, fault = stages.find(tile, cu_seqlens, cu_stride, sequences, tokens, PLAN)
    live = (sequence >= 0) & (sequence < sequences) & ~fault
    origin, part, closes = first, 0, first + PLAN.tile + LAG > length
    earliest = first + stages.first_channel(PLAN) // PLAN.channels * PART
    steps = tl.where((earliest == 0) | (earliest < length), tl.minimum(length - earliest, PART) + LAG, 0).to(tl.int32)
    if PLAN.fold > 1:
        part, channel = channel // PLAN.channels, channel % PLAN.channels
        first += part * PART
    wanted = inside & live & ((first == 0) | (first < length))
    x_rows = x + (start * x_step + batch * x_gap) * PLAN.unit
    dy_rows = dy + (start * dy_step + batch * dy_gap) * PLAN.unit
    x, dy = x_rows + channel, dy_rows + channel
    dx += start * PLAN.channels + channel
    state_row = (sequence * PLAN.channels + channel) * LAG
    if initial is not None:
        initial += sequence * state_slot + channel.to(tl.int64) * state_channel

    history = stages.load_history(x, x_step * PLAN.unit, first, wanted, initial, state_step, live, PLAN)
    taps, base = stages.load_filter(weight, bias, channel, wanted, PLAN)
    zero = tl.zeros(channel.shape, tl.float32)
    filler = zero + stages.filler(fault)
    gradients: tl.tuple = ()
    shares: tl.tuple = (filler,)
    reversed_taps: tl.tuple = (taps[0],)
    for i in tl.static_range(LAG):
        gradients, shares, reversed_taps = gradients + (zero,), shares + (filler,), (taps[i + 1],) + reversed_taps
    shares += (filler,)

    last = tl.minimum(first + PART, length)
    end = tl.minimum(last + LAG, length)
    for leading in range(origin, origin + steps, GROUP):
        token, done = leading + part * PART, (leading - origin).to(tl.int32)
        rows = history + _load_until(x, x_step * PLAN.unit, token, end, wanted, GROUP)
        incoming = _load_until(dy, dy_step * PLAN.unit, token, end, wanted, GROUP)
        if PLAN.skewed and tl.target_info.cuda_capability_geq(9):
            _prefetch(x_rows, x_step * PLAN.unit, origin, done + GROUP, tl.where(live, length, 0), PLAN)
            _prefetch(dy_rows, dy_step * PLAN.unit, origin, done + GROUP, tl.where(live, length, 0), PLAN)
        left = (last - token).to(tl.int32)  # each row's tests in 64 bits would add a fifth to the loop
        target = dx + (token - LAG) * PLAN.channels
        for j in tl.static_range(GROUP):
            window, gradient = rows[j : j + PLAN.width], incoming[j].to(tl.float32)
            if PLAN.silu:
                before = stages.convolve(window, taps, base)
                opening = tiles.sigmoid(before)
                gradient *= tl.fma(before * opening, 1.0 - opening, opening)
            shares = _accumulate(shares, tl.where(j < left, gradient, 0.0), window)

            result = stages.convolve(gradients + (gradient,), reversed_taps, filler)
            gradients = (gradients + (gradient,))[1:]
            if dfinal is not None:  # noqa: SIM102 (one test is made when compiling, the other when running)
                if closes:
                    column = token + j - length
                    kept = wanted & (column >= 0) & (column < LAG)
                    result = tl.where(kept, result + tl.load(dfinal + state_row + column, kept).to(tl.float32), result)
            stages.keep_in_step(PLAN)
            tl.store(target + j * PLAN.channels, result, inside & ((done > 0) | (j >= LAG)) & (j - LAG < left))
            if dinitial is not None and j < LAG:
                tl.store(dinitial + state_row + j, result, wanted & (token == 0))
        history = rows[GROUP:]

    if PLAN.fold == 1 and tl.num_programs(0) == PLAN.blocks:
        _store_filter(dfilter, shares, bias, channel, inside, PLAN)
    elif PLAN.merged:
        row = parts + tl.program_id(0).to(tl.int64) * pitch * 16
        first_part = tl.arange(0, PLAN.block) < PLAN.channels
        _store_filter(row, _merge_parts(shares, inside, PLAN), bias, channel, first_part, PLAN)
    else:
        _store_filter(parts + (tile * PLAN.fold + part) * pitch * 16, shares, bias, channel, inside, PLAN)
