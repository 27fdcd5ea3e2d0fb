"""KDA's step kernel. The grid and the jobs are those of GDN's."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.schedule import Batch
from isodelta._delta.hopper.step import requests, rows
from isodelta._delta.hopper.step.kda import block, notes, places, scout
from isodelta._delta.hopper.step.kda import gates as ring
from isodelta._delta.hopper.step.kda.places import Block, recall
from isodelta._delta.hopper.step.kernel import find_job, own_place
from isodelta._delta.hopper.step.prefetch import Lookahead
from isodelta._delta.hopper.step.requests import Requests, Tokens
from isodelta._delta.hopper.step.spans import Spans
from isodelta._delta.hopper.step.stored import Storage

RESIDENT, SHARED = 3, places.SHARED


@gluon.jit
def _keep_long(tokens: Tokens, gates: Gates, storage: Storage) -> None:
    """What has not gone to the rings yet. A long sequence's last tile is left without notes."""
    job = recall()
    rows.keep_rest(tokens, gates, job, storage)
    if job.stop < job.end:
        first = gl.maximum(job.stop, job.folded)
        position = first + ptx.thread_here()  # there are fewer than 128
        fetched = ring.fetch_strength(gates, job, position, job.end)
        for start in range(first, job.end, 16):
            ring.add_decays(
                gates, job, storage, (start, job.end), requests.ring_row(job.ring_row + start, storage), 16, None
            )
        ring.add_strength(gates, job, requests.ring_row(job.ring_row + position, storage), fetched, 0.0)
        notes.keep_count(notes.locate(job, storage), gl.to_tensor(0))


@gluon.jit
def kimi_delta_step(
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
    place, watched = own_place() - (ahead.scouted < batch.sequences), gl.to_tensor(False)
    if place < 0:
        place = scout.choose(batch, asked, storage, ahead)
    else:
        watched = place >= ahead.scouted
    if find_job(place, watched, tokens, gates, batch, asked, storage, ahead, long):
        job = recall()
        noted = ptx.load_shared(shared(places.COUNT)).to(gl.int32, bitcast=True)
        first = ptx.uniform(16 * notes.first_missing(noted, job.start))
        row = ptx.uniform(rows.wrap(job.ring_row + first, storage))
        while tl.condition(first < ptx.uniform(recall().stop), disable_licm=True):
            block.run(Block(first, row, first >> 4 & 3), tokens, gates, storage, scale, NORMALIZE)
            first, row = first + 16, rows.wrap(row + 16, storage)
        _keep_long(tokens, gates, storage)
