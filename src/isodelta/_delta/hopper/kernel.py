"""The forward kernel. A cluster of BLOCKS blocks works through one stream at a time, in one of four shapes:

    1    one block prepares each tile and runs the chains of both halves of V
    2    each block runs one chain, and prepares every other tile for both
    4    two blocks run one chain each, and two more prepare
    6    as 4, but each chain has a twin, which carries the same state and takes every other tile's output

All give the same bits. A larger cluster finishes a stream sooner, and a smaller one wastes less of the GPU.
KDA has one shape of its own, which `kda.blocks` describes.
In each block, the first three warpgroups chain or prepare, and the last one's warps move data.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import buffers, chain, copies, mma, outbox, prepare, ptx, stacked
from isodelta._delta.hopper.buffers import GATES, KDA, KEYED, KEYS, PREPARED, QUERIES, READY, RELEASED, VALUES
from isodelta._delta.hopper.copies import Gates, PerToken
from isodelta._delta.hopper.fragments import MATRIX, narrow
from isodelta._delta.hopper.kda import blocks as kda
from isodelta._delta.hopper.kda.prepare import WRITES
from isodelta._delta.hopper.schedule import (
    Batch,
    Piece,
    Stretch,
    count_used,
    each_tile,
    find_stretch,
    measure_line,
    next_piece,
)
from isodelta._delta.hopper.states import States, load_state, relay_of, store_cached, store_checkpoint, store_state
from isodelta._delta.hopper.step import spans


class Turn(NamedTuple):
    """The host cannot see a packed batch's lengths, so it launches each shape that might be the fastest. The one runs
    for which the longest stream's share of a head's tiles is above `low` and at most `high`."""

    low: Any
    high: Any
    follows: Any  # another shape of the same call was launched just before


@gluon.constexpr_function
def _registers(blocks: int) -> tuple[int, int, int]:
    """For each thread that chains, that prepares, and that does neither. A block's four warpgroups share 512."""
    return {1: (176, 136, 24), 2: (216, 136, 24), 4: (248, 200, 56), 6: (248, 200, 56), KDA.value: (232, 232, 24)}[
        blocks
    ]


@gluon.jit
def tile_inputs(t: gl.tensor, half: gl.tensor, BLOCKS: gl.constexpr) -> gl.tuple:
    v = buffers.at(VALUES, t, BLOCKS) + (half * MATRIX if buffers.halves(BLOCKS) == 2 else 0)
    keys, queries = buffers.at(KEYS, t, BLOCKS), buffers.at(QUERIES, t, BLOCKS)
    prepared = buffers.record_at(t, gl.program_id(0), BLOCKS)
    if BLOCKS == KDA:
        return chain.ChannelInputs(keys, queries, v, prepared, keys + WRITES, buffers.at(GATES, t, BLOCKS))
    else:
        return chain.Inputs(keys, queries, v, prepared)


@gluon.jit
def _load_ahead(t: gl.tensor, half: gl.tensor, dtype: gl.constexpr, BLOCKS: gl.constexpr) -> gl.tuple:
    tile = tile_inputs(t, half, BLOCKS)
    buffers.wait(READY, t, BLOCKS)
    return chain.load_ahead(tile, dtype)


@gluon.jit
def _run_steps(
    state: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    states: States,
    piece: Piece,
    half: gl.tensor,
    dtype: gl.constexpr,
    BLOCKS: gl.constexpr,
    EMITS: gl.constexpr,
) -> gl.tensor:
    """EMITS is a pattern that repeats, and says for each tile whether this chain writes its output."""
    # With checkpoints a pair lacks the registers for the fast step, and waits for memory anyway.
    LEAN: gl.constexpr = BLOCKS == 1 or (BLOCKS == 2 and states.checkpoints is not None)
    if first < end:
        if not LEAN and BLOCKS != 2:
            ahead = _load_ahead(first, half, dtype, BLOCKS)
        for turn in range(first, end, len(EMITS)):
            for i in gl.static_range(len(EMITS)):
                t = turn + i
                if outbox.serves(states, BLOCKS):
                    outbox.post(states, state)
                else:
                    store_checkpoint(states, piece, half, piece.start + 64 * (t - first), state)
                tile = tile_inputs(t, half, BLOCKS)
                if LEAN:
                    s = narrow(state, dtype)
                    buffers.wait(READY, t, BLOCKS)
                    state = chain.lean_step(state, s, tile)
                elif BLOCKS == 2:  # a pair is short of buffers, so its release must not wait for the next tile
                    state = chain.start_fast_step(state, _load_ahead(t, half, dtype, BLOCKS), tile, dtype)
                    state = mma.finish(state, 0)
                else:
                    state = (chain.start_fast_step if EMITS[i] else chain.start_silent_step)(state, ahead, tile, dtype)
                    ahead = _load_ahead(gl.minimum(t + 1, end - 1), half, dtype, BLOCKS)
                    state = mma.finish(state, 0)
                buffers.release(t, BLOCKS)
    return state


@gluon.jit
def _run_tiles(
    state: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    states: States,
    piece: Piece,
    half: gl.tensor,
    dtype: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> gl.tensor:
    if BLOCKS != 6:
        state = _run_steps(state, first, end, states, piece, half, dtype, BLOCKS, (True,))
    elif first < end:
        start = gl.where(buffers.emits(first, BLOCKS), first, first + 1)
        stop = end - (end - start & 1)
        state = _run_steps(state, first, start, states, piece, half, dtype, BLOCKS, (False,))
        state = _run_steps(state, start, stop, states, piece, half, dtype, BLOCKS, (True, False))
        state = _run_steps(state, stop, end, states, piece, half, dtype, BLOCKS, (True,))
        buffers.wait(RELEASED, end - 1, BLOCKS)  # its twin has read the state that this chain may now overwrite
    return state


@gluon.jit
def _run_chain(stretch: Stretch, states: States, half: gl.tensor, dtype: gl.constexpr, BLOCKS: gl.constexpr) -> None:
    end, cursor = 0, stretch.cursor
    while cursor[2] > stretch.low:
        piece, cursor = next_piece(stretch, cursor)
        first, end = ptx.uniform(end), ptx.uniform(end + ((piece.end - piece.start + 63) >> 6))
        state = load_state(states, stretch, piece, half)
        if states.cache is None:
            state = _run_tiles(state, first, end, states, piece, half, dtype, BLOCKS)
        else:  # the stores would take registers from the loop over tiles
            t = first
            for column in range(spans.SNAPSHOT, spans.WIDTH, 2):
                leg = spans.field(stretch.batch.spans, piece.sequence + 1, column)
                token, slot = gl.load(leg), gl.load(leg + 1)
                stop = ptx.uniform(gl.maximum(first + ((gl.minimum(token, piece.end) - piece.start + 63) >> 6), t))
                state, t = _run_tiles(state, t, stop, states, piece, half, dtype, BLOCKS), stop
                if ptx.uniform(((token > piece.start) & (token <= piece.end) & (slot >= 0)).to(gl.int32)) != 0:
                    store_cached(states.cache, slot, piece, half, state)
        if ((piece.end - piece.start) & 63 == 0) & (not piece.pauses):
            store_checkpoint(states, piece, half, piece.end, state)
        store_state(states, stretch, piece, half, state)


@gluon.jit
def prepares(warp: gl.tensor, BLOCKS: gl.constexpr) -> gl.tensor:
    if BLOCKS == KDA:
        return (warp < 8) & (gl.program_id(0) > 0)
    else:
        return (warp >= 4) & (warp < 12) & (gl.program_id(0) >= BLOCKS - 2)


@gluon.jit
def run_preparer(
    warp: gl.tensor,
    score: gl.constexpr,
    finish: gl.constexpr,
    tiles: gl.tensor,
    options: gl.tuple,
    BLOCKS: gl.constexpr,
) -> None:
    """`score` reads a tile's inputs, and `finish` writes its record. In a cluster four warpgroups take turns."""
    preparer = 0 if BLOCKS == 1 else (warp >> 2) - 1
    vectors = buffers.vectors_at(preparer, BLOCKS)
    for t in range(2 * preparer + (gl.program_id(0) & 1), tiles, 1 if BLOCKS == 1 else 4):
        k, q, gates = buffers.at(KEYS, t, BLOCKS), buffers.at(QUERIES, t, BLOCKS), buffers.at(GATES, t, BLOCKS)
        at = buffers.record_at(t, gl.program_id(0), BLOCKS)
        buffers.wait(KEYED, t, BLOCKS)
        scored = score(k, q, gates, vectors, *options)
        buffers.wait(RELEASED, t - buffers.record_distances(BLOCKS)[0], BLOCKS)
        finish(at, warp, scored, vectors, *options[1:])
        ptx.arrive(buffers.barrier(PREPARED, t, BLOCKS))


@gluon.jit
def _make_record(
    at: gl.tensor, warp: gl.tensor, scored: gl.tuple, vectors: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> None:
    scores, rows, scales = scored
    n, p = prepare.weigh(scores, vectors)
    stacked.store_n(at, n)
    prepare.store_scales(at, scales, dtype, stacked.tokens())
    stacked.finish(at, p, rows, vectors, dtype)


@gluon.jit
def _run_copies(
    warp: gl.tensor,
    stretch: Stretch,
    states: States,
    out: PerToken,
    gates: Gates,
    group: gl.tensor,
    BLOCKS: gl.constexpr,
) -> None:
    if warp == 12:
        if BLOCKS == KDA:
            each_tile(stretch, kda.feed_keys, (group, gates))
        else:
            each_tile(stretch, copies.feed_keys, (group, gates, BLOCKS))
    elif warp == 13:
        if BLOCKS == KDA:
            kda.share_tiles(stretch.tiles)
        else:
            copies.share_records(stretch.tiles, out.pointer.dtype.element_ty, BLOCKS, relay_of(states))
    elif (warp == 14) & copies.chains(BLOCKS):
        each_tile(stretch, copies.feed_values, (BLOCKS,))
        batch = stretch.batch
        if batch.offsets is not None and batch.spans is None and batch.parts is None and gl.program_id(0) == 0:
            copies.fill_margins(stretch, out)
    elif (warp == 15) & copies.chains(BLOCKS):
        each_tile(stretch, copies.store_output, (BLOCKS,))


@gluon.jit
def enter(turn: Turn, KERNEL: gl.constexpr, MAPS: gl.constexpr, BLOCKS: gl.constexpr, LEADS: gl.constexpr) -> gl.tensor:
    """Returns the warp's number once it may read the inputs. Unless it LEADS, the next kernel may not start yet."""
    warp = ptx.warp()
    buffers.initialize(warp, BLOCKS)
    if warp == 1:
        for name in gl.static_range(MAPS):
            ptx.do("prefetch.tensormap [$1];", ",l", (copies.tensor_map(name, KERNEL),))
    ptx.do("barrier.cluster.arrive.relaxed.aligned;")

    # The next kernel may start once this one's inputs are there. So a shape that follows has nothing to wait for,
    # except that it must not end before the one that it follows.
    if turn.follows == 0:
        ptx.do("griddepcontrol.wait;")
    if LEADS:
        ptx.do("griddepcontrol.launch_dependents;")
    ptx.do("barrier.cluster.wait.aligned;")  # also empties the L1 cache, so it comes before the first load
    return warp


@gluon.jit
def leave(warp: gl.tensor, BLOCKS: gl.constexpr) -> None:
    # No block may leave while another can still touch its shared memory. Waiting polls, so only its last warp does.
    ptx.do("barrier.cluster.arrive.relaxed;")
    if warp == gl.where(copies.chains(BLOCKS), 15, 13):
        ptx.do("barrier.cluster.wait;")
        if gl.program_id(1) + gl.program_id(2) == 0:
            ptx.do("griddepcontrol.wait;")


@gluon.jit
def gated_delta_forward(
    k_map: gl.base_value,
    q_map: gl.base_value,
    v_map: gl.base_value,
    out_map: gl.base_value,
    out: PerToken,
    gates: Gates,
    batch: Batch,
    states: States,
    turn: Turn,
    group: gl.tensor,
    scale: gl.tensor,
    NORMALIZE: gl.constexpr,
    CLUSTER: gl.constexpr,
) -> None:
    """Each block has 16 warps. `group` is HV / H."""
    BLOCKS: gl.constexpr = CLUSTER if gates.channel_stride is None else KDA
    dtype: gl.constexpr = out.pointer.dtype.element_ty
    warp = enter(turn, "gated_delta_forward", 4, BLOCKS, True)
    if batch.spans is not None and batch.offsets is not None:  # only the device knows how many there are
        batch = Batch(spans.count(batch.spans), *batch[1:])
    elif batch.initial_slots is not None and batch.offsets is not None:
        batch = Batch(count_used(batch, batch.initial_slots), *batch[1:])
    sound, longest, length = measure_line(batch)
    runs = (longest > turn.low * length) & (longest <= turn.high * length)

    if ptx.uniform(runs.to(gl.int32)) != 0:
        stretch = Stretch(batch, *find_stretch(batch, sound, longest, length))
        if (warp < 4 * buffers.halves(BLOCKS)) & copies.chains(BLOCKS):
            ptx.take_registers(_registers(BLOCKS)[0])
            half = warp >> 2 if buffers.halves(BLOCKS) == 2 else buffers.first_half(BLOCKS)
            _run_chain(stretch, states, half, dtype, BLOCKS)
        elif prepares(warp, BLOCKS):
            ptx.take_registers(_registers(BLOCKS)[1])
            if BLOCKS == KDA:
                kda.run_preparer(warp, ptx.uniform(stretch.tiles), gates, scale, dtype, NORMALIZE)
            else:
                tiles = ptx.uniform(stretch.tiles)
                run_preparer(warp, stacked.score, _make_record, tiles, (scale, dtype, NORMALIZE), BLOCKS)
        else:
            ptx.yield_registers(_registers(BLOCKS)[2])
            _run_copies(warp, stretch, states, out, gates, group, BLOCKS)
            if outbox.serves(states, BLOCKS) and (warp < 8) & copies.chains(BLOCKS):
                outbox.carry(stretch, states)
    leave(warp, BLOCKS)
