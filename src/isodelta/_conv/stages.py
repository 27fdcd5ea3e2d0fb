"""The convolution's device functions. Every kernel gets its bits from `output`, wherever its history came from.

A program holds a block of channels and walks along the tokens. A "row" is one token's values for those channels, and
windows and taps are tuples of rows, oldest first. `PLAN` is a `gpu.Plan`.
"""

import triton
import triton.language as tl

from isodelta._core import tiles


@triton.jit
def first_channel(PLAN: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % PLAN.blocks * PLAN.span


@triton.jit
def channels(PLAN: tl.constexpr) -> tl.tuple:
    """This program's tile of tokens, its channels, and which of those exist."""
    column = tl.arange(0, PLAN.block)
    channel = first_channel(PLAN) + column
    inside = (channel < PLAN.fold * PLAN.channels) & (column < PLAN.span)
    return (tl.program_id(0) // PLAN.blocks).to(tl.int64), channel, inside


@triton.jit
def _offset(cu_seqlens: tl.tensor, stride: tl.tensor, index: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    return tl.load(cu_seqlens + index * stride, (index >= 0) & (index <= sequences), other=0).to(tl.int64)


@triton.jit
def find(
    tile: tl.tensor, cu_seqlens: tl.tensor | None, stride: tl.tensor, sequences: tl.tensor, tokens: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's sequence, batch row, that sequence's first row in the flattened batch and its length, the tile's first
    token within it, and whether the offsets are at fault.

    Packed, the rows before and after all sequences count as sequences -1 and N, and sequence n has the tiles from
    `offset // tile + n + 1` on. The first bad offset ends the batch: the rows left are one faulty stretch, whose tiles
    stand for the sequences left, one each.
    """
    if cu_seqlens is None:
        each = tl.maximum((tokens + PLAN.tile - 1) // PLAN.tile, 1)
        sequence = tile // each
        found = sequence, sequence, sequence * tokens, tokens, (tile - sequence * each) * PLAN.tile, tile < 0
    else:
        SCAN: tl.constexpr = 128
        stops = tl.full((SCAN,), 0, tl.int64) + sequences + 1
        for scanned in range(0, tl.minimum(sequences, tile) + 1, SCAN):
            index = scanned + tl.arange(0, SCAN).to(tl.int64)
            offset = _offset(cu_seqlens, stride, index, sequences)
            bad = (offset < _offset(cu_seqlens, stride, index - 1, sequences)) | (offset > tokens)
            stops = tl.where(bad | (offset // PLAN.tile + index >= tile), tl.minimum(stops, index), stops)
        stop = tl.min(stops)
        start, end = _offset(cu_seqlens, stride, stop - 1, sequences), _offset(cu_seqlens, stride, stop, sequences)
        fault = (stop <= sequences) & ((end < start) | (end > tokens))
        end = tl.where(fault | (stop > sequences), tokens, end)
        part = tile - (start // PLAN.tile + stop)
        found = stop - 1 + tl.where(fault, part, 0), tile * 0, start, end - start, part * PLAN.tile, fault
    return found


@triton.jit
def filler(fault: tl.tensor) -> tl.tensor:
    """What rows that belong to no sound request become."""
    return tl.where(fault, float("nan"), 0.0)


@triton.jit
def load_filter(
    weight: tl.tensor, bias: tl.tensor | None, channel: tl.tensor, wanted: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """The taps and the bias in fp32, zero where not `wanted`."""
    tap = tl.arange(0, PLAN.padded_width)[None, :]
    taps = tl.load(weight + channel[:, None] * PLAN.width + tap, wanted[:, None] & (tap < PLAN.width), other=0.0)
    if bias is None:
        base = tl.zeros(channel.shape, tl.float32)
    else:
        base = tl.load(bias + channel, wanted, other=0.0).to(tl.float32)
    return tiles.columns(taps.to(tl.float32))[: PLAN.width], base


@triton.jit
def load_rows(
    first: tl.tensor, step: tl.tensor, wanted: tl.tensor, dtype: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    rows: tl.tuple = ()
    for i in tl.static_range(COUNT):
        rows += (tl.load(first + i * step, wanted, other=0.0).to(dtype),)
    return rows


@triton.jit
def load_history(
    x: tl.tensor, step: tl.tensor, first: tl.tensor, wanted: tl.tensor,
    state: tl.tensor | None, state_step: tl.tensor, has_state: tl.tensor, PLAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The W - 1 rows before token `first`, in x's dtype. A tile is longer, so only the first reads the state."""
    dtype: tl.constexpr = x.dtype.element_ty
    history = load_rows(x + (first - (PLAN.width - 1)) * step, step, wanted & (first > 0), dtype, PLAN.width - 1)
    if state is not None:
        if PLAN.fold > 1:  # each channel has its own `first`
            stored = load_rows(state, state_step, wanted & has_state & (first == 0), dtype, PLAN.width - 1)
            both: tl.tuple = ()
            for i in tl.static_range(PLAN.width - 1):
                both += (tl.where(first == 0, stored[i], history[i]),)
            history = both
        elif first == 0:
            history = load_rows(state, state_step, wanted & has_state, dtype, PLAN.width - 1)
    return history


@triton.jit
def convolve(window: tl.tuple, taps: tl.tuple, base: tl.tensor) -> tl.tensor:
    """From the bias, oldest tap first, in fp32."""
    for i in tl.static_range(len(taps)):
        base = tl.fma(window[i].to(tl.float32), taps[i], base)
    return base


@triton.jit
def output(window: tl.tuple, taps: tl.tuple, base: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    result = convolve(window, taps, base)
    if PLAN.silu:
        result *= tiles.sigmoid(result)
    return result


@triton.jit
def keep_in_step(PLAN: tl.constexpr) -> None:
    """Before a row's store. Warps may share sectors, which cost much more if their parts do not reach L2 together."""
    if PLAN.skewed and PLAN.warps > 1:
        tl.debug_barrier()


@triton.jit
def _advance(
    x: tl.tensor, step: tl.tensor, y: tl.tensor, token: tl.tensor, history: tl.tuple, taps: tl.tuple, base: tl.tensor,
    wanted: tl.tensor, inside: tl.tensor, PLAN: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """COUNT tokens, whose loads are in flight together. Returns the history after them."""
    rows = history + load_rows(x + token * step, step, wanted, x.dtype.element_ty, COUNT)
    for j in tl.static_range(COUNT):
        keep_in_step(PLAN)
        tl.store(y + (token + j) * PLAN.channels, output(rows[j : j + PLAN.width], taps, base, PLAN), inside)
    return rows[COUNT:]


@triton.jit
def walk(
    x: tl.tensor, step: tl.tensor, y: tl.tensor, first: tl.tensor, last: tl.tensor, history: tl.tuple, taps: tl.tuple,
    base: tl.tensor, wanted: tl.tensor, inside: tl.tensor, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Write y for the tokens from `first` to before `last`: whole groups, then ever smaller ones. x and y point at
    token 0.
    """
    while first + PLAN.group <= last:
        history = _advance(x, step, y, first, history, taps, base, wanted, inside, PLAN, PLAN.group)
        first += PLAN.group
    for halvings in tl.static_range(1, 5):
        if PLAN.group >> halvings > 0 and first + (PLAN.group >> halvings) <= last:
            history = _advance(x, step, y, first, history, taps, base, wanted, inside, PLAN, PLAN.group >> halvings)
            first += PLAN.group >> halvings


@triton.jit
def keep_history(
    state: tl.tensor, state_step: tl.tensor, kept: tl.tensor, history: tl.tuple, length: tl.tensor, inside: tl.tensor
) -> None:
    """The new state is the last `kept` rows of the history and the sequence together. Write the history's part."""
    for i in tl.static_range(len(history)):
        column = kept - length - len(history) + i
        tl.store(state + column * state_step, history[i], inside & (column >= 0))


@triton.jit
def keep_inputs(
    state: tl.tensor, state_step: tl.tensor, kept: tl.tensor, x: tl.tensor, step: tl.tensor, length: tl.tensor,
    inside: tl.tensor,
) -> None:  # fmt: skip
    """Write the sequence's part of the new state."""
    for token in range(tl.maximum(length - kept, 0), length):
        tl.store(state + (kept - length + token) * state_step, tl.load(x + token * step, inside), inside)
