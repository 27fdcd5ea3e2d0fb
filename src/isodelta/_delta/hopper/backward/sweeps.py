"""The kernel of both sweeps. It has the forward's shapes of cluster, buffers and schedule; see `kernel`.

The first teams share the sweep forward, and the others the sweep back. They may go in two legs, each a launch with its
own shape: until the sweeps meet, `gradients` cannot use any SM that they spare.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import buffers, copies, kernel, mma, ptx
from isodelta._delta.hopper.backward import products, progress, stages
from isodelta._delta.hopper.backward.progress import PERIOD, Progress
from isodelta._delta.hopper.buffers import READY, STORED, WRITTEN
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import narrow
from isodelta._delta.hopper.kernel import Turn
from isodelta._delta.hopper.schedule import (
    EARLY,
    LATE,
    Batch,
    Stretch,
    Tile,
    extent,
    find_stretch,
    measure_line,
    next_piece,
)
from isodelta._delta.hopper.states import States, load_state, parked, store_state

_KERNEL = gl.constexpr("gated_delta_sweeps")
_V, _D_OUT, _D_V, _D_Q, _D_K, _U = map(gl.constexpr, range(2, 8))  # the tensor maps after KEYS and QUERIES


class Kept(NamedTuple):
    """The states [chunks, HV, V, K] that enter each chunk, and the gradients of those that leave it."""

    states: Any
    d_states: Any
    halfway: Any  # [N, 2, HV]: both sweeps' fp32 states between the legs
    v_heads: Any


@gluon.jit
def kept_offset(kept: Kept, first: gl.tensor, sequence: gl.tensor, chunk: gl.tensor, head: gl.tensor) -> gl.tensor:
    return ((progress.first_chunk(first, sequence) + chunk).to(gl.int64) * kept.v_heads + head) * (128 * 128)


@gluon.jit
def written_at(head: gl.tensor, group: gl.tensor, d_q: gl.tensor, d_k: gl.tensor, others: gl.tensor) -> gl.tuple:
    """Which of these maps holds a value head's U, and as which head. A key head's first two borrow its dq and dk."""
    key_head = head // group
    member = head - key_head * group
    tensor_map = gl.where(member == 0, d_q, gl.where(member == 1, d_k, others))
    return tensor_map, gl.where(member < 2, key_head, head - 2 * key_head - 2)


@gluon.constexpr_function
def _registers(blocks: int) -> tuple[int, int, int]:
    """For each thread that chains, that prepares, and that does neither."""
    return {1: (176, 136, 24), 2: (200, 144, 24), 4: (248, 200, 56)}[blocks]


@gluon.jit
def _map(name: gl.constexpr) -> gl.tensor:
    return copies.tensor_map(name, _KERNEL)


@gluon.jit
def _next_piece(stretch: Stretch, back: gl.tensor, cursor: gl.tuple) -> gl.tuple:
    """As `next_piece`, with the sequence's first and last token and the number of the tile where the piece begins."""
    piece, cursor = next_piece(stretch, cursor)
    first, last = extent(stretch.batch, stretch.sound, piece.sequence)
    done = (piece.start - first) >> 6
    return piece, cursor, first, last, gl.where(back, ((last - first - 1) >> 6) - done, done)


@gluon.jit
def _each_tile(
    stretch: Stretch,
    back: gl.tensor,
    visit: gl.constexpr,
    arguments: gl.tuple,
    report: Progress | None = None,
    BLOCKS: gl.constexpr = None,
) -> None:
    """As `schedule.each_tile`. The warp that stores the tiles also has to `report` them."""
    t, cursor = 0, stretch.cursor
    while cursor[2] > stretch.low:
        piece, cursor, first, last, number = _next_piece(stretch, back, cursor)
        batch_row = piece.sequence if stretch.batch.offsets is None else 0
        start = first + 64 * number
        for token in range(piece.start, piece.end, 64):
            rows = gl.minimum(last - start, 64)
            visit(t, Tile(batch_row, piece.head, start - batch_row * stretch.batch.tokens, rows, False), *arguments)
            if report is not None and (stretch.batch.leg != EARLY) & (piece.end - token - 1 >> 6 & PERIOD - 1 == 0):
                progress.settle()
                latest = gl.maximum(token - 64 * (PERIOD - 1), piece.start), token + 1
                progress.mark(report, piece, (first, last), back, latest, True, BLOCKS)
            t, start = t + 1, start + gl.where(back, -64, 64)


@gluon.jit
def _reset_flags(stretch: Stretch, back: gl.tensor, report: Progress, BLOCKS: gl.constexpr) -> None:
    """An early leg raises them at once, since it ends before they are read."""
    cursor = stretch.cursor
    while cursor[2] > stretch.low:
        piece, cursor, first, last, _ = _next_piece(stretch, back, cursor)
        progress.mark(report, piece, (first, last), back, (piece.start, piece.end), stretch.batch.leg == EARLY, BLOCKS)


@gluon.jit
def _halfway(kept: Kept, sequence: gl.tensor, head: gl.tensor, half: gl.tensor, BACK: gl.constexpr) -> gl.tensor:
    return parked(kept.halfway + ((2 * sequence + BACK) * kept.v_heads + head) * (128 * 128), half)


@gluon.jit
def _load_ahead(
    t: gl.tensor, half: gl.tensor, dtype: gl.constexpr, BACK: gl.constexpr, BLOCKS: gl.constexpr
) -> gl.tuple:
    tile = kernel.tile_inputs(t, half, BLOCKS)
    buffers.wait(READY, t, BLOCKS)
    return stages.load_ahead(tile, dtype, BACK)


@gluon.jit
def _run_chain(
    stretch: Stretch,
    both: gl.tensor,
    states: States,
    kept: Kept,
    half: gl.tensor,
    BACK: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> None:
    dtype: gl.constexpr = kept.states.dtype.element_ty
    end, cursor = 0, stretch.cursor
    while cursor[2] > stretch.low:
        piece, cursor, first, last, number = _next_piece(stretch, BACK, cursor)
        begin, end = ptx.uniform(end), ptx.uniform(end + ((piece.end - piece.start + 63) >> 6))
        number, final = ptx.uniform(number), ptx.uniform((last - first - 1) >> 6)
        first, sequence, head = ptx.uniform(first), ptx.uniform(piece.sequence), ptx.uniform(piece.head)
        if (stretch.batch.leg == LATE) & (not piece.resumes):
            state = ptx.load_global(_halfway(kept, sequence, head, half, BACK), True)
        else:
            state = load_state(states, stretch, piece, half)
        if begin < end:
            if BLOCKS > 1:
                ahead = _load_ahead(begin, half, dtype, BACK, BLOCKS)
            for t in range(begin, end):
                place = kept_offset(kept, first, sequence, number >> 1, head) + 64 * 128 * half
                if BACK:
                    keep = kept.d_states + place, ((number & 1 == 1) | (number == final)) & both
                else:
                    keep = kept.states + place, number & 1 == 0
                s, tile = narrow(state, dtype), kernel.tile_inputs(t, half, BLOCKS)
                if BLOCKS == 1:
                    if keep[1]:
                        products.store_state(*keep, s)
                    buffers.wait(READY, t, BLOCKS)
                    state = (stages.start_lean_back if BACK else stages.start_lean_forward)(state, s, tile)
                else:
                    state = (stages.start_fast_back if BACK else stages.start_fast_forward)(state, s, tile, ahead, keep)
                    ahead = _load_ahead(gl.minimum(t + 1, end - 1), half, dtype, BACK, BLOCKS)
                state = mma.finish(state, 0)
                buffers.release(t, BLOCKS)
                number += -1 if BACK else 1
        if (stretch.batch.leg == EARLY) & (not piece.pauses):
            ptx.store_global(_halfway(kept, sequence, head, half, BACK), state, True)
        else:
            store_state(states, stretch, piece, half, state)


@gluon.jit
def _store_result(t: gl.tensor, tile: Tile, back: gl.tensor, group: gl.tensor, BLOCKS: gl.constexpr) -> None:
    target, head = written_at(tile.head, group, _map(_D_Q), _map(_D_K), _map(_U))
    place = Tile(tile.batch_row, gl.where(back, tile.head, head), *tile[2:])
    copies.store_output(t, place, BLOCKS, gl.where(back, _map(_D_V), target))


@gluon.jit
def _skip_store(t: gl.tensor, BLOCKS: gl.constexpr) -> None:
    buffers.wait(WRITTEN, t, BLOCKS)
    ptx.fence_copy_engine()
    ptx.arrive(buffers.barrier(STORED, t, BLOCKS))


@gluon.jit
def _run_copies(
    warp: gl.tensor,
    stretch: Stretch,
    back: gl.tensor,
    both: gl.tensor,
    gates: Gates,
    report: Progress,
    group: gl.tensor,
    BLOCKS: gl.constexpr,
) -> None:
    if warp == 12:
        _each_tile(stretch, back, copies.feed_keys, (group, gates, BLOCKS, _KERNEL, back))
    elif warp == 13:
        copies.share_records(stretch.tiles, gl.bfloat16, BLOCKS)
    elif (warp == 14) & copies.chains(BLOCKS):
        _each_tile(stretch, back, copies.feed_values, (BLOCKS, gl.where(back, _map(_D_OUT), _map(_V))))
    elif warp == 15:
        if both & copies.chains(BLOCKS):
            _reset_flags(stretch, back, report, BLOCKS)
        progress.let_start(report)
        if both & copies.chains(BLOCKS):
            _each_tile(stretch, back, _store_result, (back, group, BLOCKS), report, BLOCKS)
        elif copies.chains(BLOCKS):
            for t in range(stretch.tiles):
                _skip_store(t, BLOCKS)


@gluon.jit
def gated_delta_sweeps(
    k_map: gl.base_value,
    q_map: gl.base_value,
    v_map: gl.base_value,
    d_out_map: gl.base_value,
    d_v_map: gl.base_value,
    d_q_map: gl.base_value,
    d_k_map: gl.base_value,
    u_map: gl.base_value,
    gates: Gates,
    batch: Batch,
    states: States,
    d_states: States,
    kept: Kept,
    report: Progress,
    turn: Turn,
    forward_teams: gl.tensor,
    group: gl.tensor,
    scale: gl.tensor,
    NORMALIZE: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> None:
    """`d_states` start from the final state's gradient and end in the initial state's.

    Without `forward_teams` nothing but that is written.
    """
    dtype: gl.constexpr = kept.states.dtype.element_ty
    warp = kernel.enter(turn, _KERNEL, 8, BLOCKS, False)
    sound, longest, length = measure_line(batch)
    runs = (longest > turn.low * length) & (longest <= turn.high * length)

    if ptx.uniform(runs.to(gl.int32)) != 0:
        back, both = gl.program_id(2) >= forward_teams, forward_teams > 0
        team = gl.program_id(2) - gl.where(back, forward_teams, 0)
        among = team, gl.where(back, gl.num_programs(2) - forward_teams, forward_teams)
        stretch = Stretch(batch, *find_stretch(batch, sound, longest, length, among))
        if (warp < 4 * buffers.halves(BLOCKS)) & copies.chains(BLOCKS):
            ptx.take_registers(_registers(BLOCKS)[0])
            half = warp >> 2 if BLOCKS == 1 else gl.program_id(0)
            if back:
                _run_chain(stretch, both, d_states, kept, half, True, BLOCKS)
            else:
                _run_chain(stretch, both, states, kept, half, False, BLOCKS)
        elif kernel.prepares(warp, BLOCKS):
            ptx.take_registers(_registers(BLOCKS)[1])
            tiles = ptx.uniform(stretch.tiles)
            if back:
                kernel.run_preparer(
                    warp, stages.score_back, stages.record_back, tiles, (scale, dtype, NORMALIZE), BLOCKS
                )
            else:
                kernel.run_preparer(
                    warp, stages.score_forward, stages.record_forward, tiles, (scale, dtype, NORMALIZE), BLOCKS
                )
        else:
            ptx.yield_registers(_registers(BLOCKS)[2])
            _run_copies(warp, stretch, back, both, gates, report, group, BLOCKS)
    elif warp == 15:
        progress.let_start(report)
    kernel.leave(warp, BLOCKS)
