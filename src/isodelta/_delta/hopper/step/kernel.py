"""The step kernel. A block is one warpgroup, and takes one sequence for one value head.

It rebuilds the open tile from the slot's rows and the new tokens, and runs the forward's stages on it. No row's result
depends on a later row, so the outputs have the forward's bits. Only a full tile needs the fp32 state. Three blocks
share an SM, and hide each other's waits.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import copies, inverse, prepare, ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import MATRIX
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.schedule import Batch, index
from isodelta._delta.hopper.step import requests, rows, spans, stages, stored
from isodelta._delta.hopper.step.kda import places, scout
from isodelta._delta.hopper.step.kda import prefetch as kda
from isodelta._delta.hopper.step.prefetch import Lookahead, await_turn, prefetch_rows, prefetch_state, to_l2
from isodelta._delta.hopper.step.requests import Job, Requests, Tokens
from isodelta._delta.hopper.step.spans import Spans
from isodelta._delta.hopper.step.stages import (
    BLOCKS,
    GATES,
    JOB,
    KEYS,
    QUERIES,
    RECORD,
    VALUES,
    VECTORS,
    recall,
)
from isodelta._delta.hopper.step.stored import Storage

WARPS, RESIDENT = 4, 3


@gluon.jit
def _follow() -> None:
    """Wait for the previous kernel's results."""
    ptx.do("griddepcontrol.wait;")


@gluon.jit
def _lead(sequence: gl.tensor, batch: Batch, ahead: Lookahead) -> None:
    """Let the next kernel start, unless it is a forward whose first shape will run and leave only a few SMs idle.

    Blocks that start around these would leave them scattered. The other shapes could not form their clusters there, and
    would have to start and return after the first, at 4 us each.
    """
    leads = gl.to_tensor(True)
    if batch.offsets is not None and ahead.even > 0:
        leads = (
            8 * gl.abs(index(batch.offsets, sequence + 1) - index(batch.offsets, sequence) - ahead.even) > ahead.even
        )
    if leads:
        ptx.do("griddepcontrol.launch_dependents;")


@gluon.jit
def own_place() -> gl.tensor:
    """The grid is the value heads by the sequences, on two axes."""
    return gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)


@gluon.jit
def _rank() -> gl.tensor:
    """In the order in which blocks start."""
    return own_place() * gl.num_programs(0) + gl.program_id(0)


@gluon.jit
def find_job(
    place: gl.tensor,
    watched: gl.tensor | None,
    tokens: Tokens,
    gates: Gates,
    batch: Batch,
    asked: Requests,
    storage: Storage,
    ahead: Lookahead,
    long: Spans,
) -> gl.tensor:
    """Whether the block has a sequence. If so, its job is posted, and its turn has come. For `watched` see `scout`."""
    GDN: gl.constexpr = gates.channel_stride is None
    AT: gl.constexpr = JOB if GDN else places.OWN_JOB
    ptx.declare_shared()
    stored.declare_stack()
    warp = ptx.warp()
    employed = place < batch.sequences
    if employed:
        if GDN:
            wanted = gl.where(warp == 1, place, place + ahead.distance)
            if (warp & 1 == 1) & ((warp == 1) == (wanted < ahead.first)) & (wanted < batch.sequences):
                prefetch_rows(asked, storage, ahead, wanted, batch.sequences)
        elif warp == 1:
            later = requests.peek_slot(asked, place + ahead.distance, batch.sequences)
            if place < ahead.first:
                kda.prefetch_rows(requests.peek_slot(asked, place, batch.sequences), storage)
            kda.prefetch_cursor(later, storage)
        sequence = place
        if (place >= ahead.sorted) & (warp != 1) & (warp != 3 if GDN else True):
            _follow()
            sequence = requests.folds_first(place, ahead.sorted, ahead.tokens, batch, asked, storage)
        if warp != 0:
            if batch.offsets is None and warp == 2:
                requests.post_tokens(shared(AT), sequence, tokens, gates, batch, storage)
            _follow()
            if warp == 2:
                _lead(sequence, batch, ahead)
                if batch.offsets is not None:
                    requests.post_tokens(shared(AT), sequence, tokens, gates, batch, storage)
            if not GDN and warp == 3:
                scout.post_arrival(sequence, watched, batch, asked, storage)
            if batch.offsets is not None and (warp == 1) & (place == 0):
                requests.close_batch(tokens.out, batch, long)
            ptx.sync_warpgroup()
        else:
            slot = requests.peek_slot(asked, sequence, batch.sequences)
            home = stored.home(storage, slot, gl.program_id(0))
            if (_rank() >= ahead.together - ahead.prompt) & (_rank() < ahead.together):
                prefetch_state(storage, slot, home)
            guess = requests.rehearse(
                shared(AT), slot, home, ahead.tokens, _rank() < ahead.rehearsing, asked, storage, long
            )
            _follow()
            requests.admit(
                shared(AT), sequence, guess, tokens.out, batch, asked, storage, long, None if GDN else scout.taken
            )
        if (_rank() > ahead.prompt) & (_rank() < ahead.together):
            if requests.recall(shared(AT)).stop > 0:
                await_turn(_rank() - ahead.prompt, ahead)
        if not GDN:
            employed = not scout.taken()
    return employed


@gluon.jit
def _gather(
    job: Job, base: gl.tensor, folds: gl.tensor, tokens: Tokens, gates: Gates, storage: Storage, only: gl.tuple | None
) -> None:
    tile = shared(QUERIES), shared(KEYS), shared(VALUES)
    if ptx.warp() == 3:
        rows.gather_with_gates(tile, shared(GATES), tokens, gates, job, storage, base, only)
    else:
        rows.gather(tile, tokens, job, storage, base, only)
        rows.await_and_keep(tile, job, storage, base)
        # Any sooner, and the state would delay the rows, which are needed first.
        if only is None and (base == 0) & (ptx.warp() == 1):
            to_l2(job.state, gl.where(folds, storage.state_bytes, stored.ROUNDED * stored.CHUNK))
    if ptx.uniform(job.stop - job.start) > 8:  # each thread keeps what it has gathered itself
        rows.keep_gathered(tile, job, storage, base)
    ptx.sync_warpgroup()


@gluon.jit
def _send(target: gl.tensor, source: gl.tensor, size: gl.tensor) -> None:
    operands = target, source, gl.to_tensor(size)
    ptx.do_once("cp.async.bulk.global.shared::cta.bulk_group [$1], [$2], $3;", ",l,r,r", operands)


@gluon.jit
def _leave_image(job: Job, tokens: Tokens, gates: Gates, storage: Storage) -> None:
    """Of the first tile. Its new rows go to the ring later, if at all."""
    whole = Job(*job[:14], gl.minimum(job.end, 64), *job[15:19], gl.to_tensor(1))
    member = gl.program_id(0) - stored.key_head(storage, gl.program_id(0)) * storage.group
    with_q, with_k = member == storage.group - 1, member == 0
    _gather(whole, gl.to_tensor(0), gl.to_tensor(False), tokens, gates, storage, (with_q, with_k))
    if ptx.warp() == 0:
        _send(job.image + spans.VALUES, shared(VALUES), 2 * MATRIX)
        _send(job.image + spans.GATES, shared(GATES), spans.IMAGE - spans.GATES)
        if with_k:
            _send(job.image + spans.KEYS, shared(KEYS), 2 * MATRIX)
        if with_q:
            for half in gl.static_range(2):
                new = QUERIES + half * MATRIX + 128 * job.start
                _send(job.image + new, shared(0) + new, MATRIX - 128 * job.start)
        ptx.await_stores()


@gluon.jit
def _replay(
    base: gl.tensor, tokens: Tokens, gates: Gates, storage: Storage, scale: gl.tensor, NORMALIZE: gl.constexpr
) -> None:
    """The tile that begins at `base`."""
    dtype: gl.constexpr = tokens.out.pointer.dtype.element_ty
    job = recall()
    strips, folds = stages.extent(job, base)
    _gather(job, base, folds, tokens, gates, storage, None)
    scores, row_scales, scales = prepare.score(
        shared(KEYS), shared(QUERIES), shared(GATES), shared(VECTORS), scale, dtype, NORMALIZE
    )
    prepare.store_scales(shared(RECORD), scales, dtype)
    job = recall()
    low = stored.load_half(job.state, base > job.folded, 0, dtype)
    n, p = prepare.weigh(scores, shared(VECTORS))
    n, p = stages.settled(n), stages.settled(p)
    if ptx.warp() < strips[1]:
        inverse.store(shared(BLOCKS), n)
    s = low, stored.load_half(job.state, base > job.folded, 1, dtype)
    ptx.sync_warpgroup()
    stages.solve(p, row_scales, strips, folds, dtype)
    ptx.sync_warpgroup()
    if dtype == gl.float16:
        if ptx.warp() < 2:
            copies.scale_key(shared(KEYS), shared(RECORD), ptx.thread_here())
        ptx.sync_warpgroup()
    stages.run_chain(s, strips, folds, tokens.out, base)


@gluon.jit
def gated_delta_step(
    tokens: Tokens,
    gates: Gates,
    batch: Batch,
    asked: Requests,
    storage: Storage,
    ahead: Lookahead,
    long: Spans,
    scale: gl.tensor,
    NORMALIZE: gl.constexpr,
) -> None:
    if find_job(own_place(), None, tokens, gates, batch, asked, storage, ahead, long):
        # The loop mostly runs once, and whatever is hoisted out of it spills.
        for base in tl.range(0, ptx.uniform(recall().stop), 64, disable_licm=True):
            _replay(base, tokens, gates, storage, scale, NORMALIZE)
        if recall().image != 0:
            _leave_image(recall(), tokens, gates, storage)
        rows.keep_rest(tokens, gates, recall(), storage)
