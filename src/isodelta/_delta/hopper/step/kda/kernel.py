"""KDA's step kernel. The grid and the jobs are those of GDN's, and so is the chain of a whole tile."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import MATRIX
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.schedule import Batch
from isodelta._delta.hopper.step import rows, stages, stored
from isodelta._delta.hopper.step.kda import block, notes, tile
from isodelta._delta.hopper.step.kernel import find_job
from isodelta._delta.hopper.step.prefetch import Lookahead, to_l2
from isodelta._delta.hopper.step.requests import Requests, Tokens
from isodelta._delta.hopper.step.spans import Spans
from isodelta._delta.hopper.step.stages import GATES, recall
from isodelta._delta.hopper.step.stored import CHUNK, ROUNDED, Storage

RESIDENT, SHARED = 2, tile.WRITES.value + 4 * MATRIX.value  # with three, the levels would spill


@gluon.jit
def _replay(
    base: gl.tensor, tokens: Tokens, gates: Gates, storage: Storage, scale: gl.tensor, NORMALIZE: gl.constexpr
) -> None:
    """The tile that begins at `base`."""
    dtype: gl.constexpr = tokens.out.pointer.dtype.element_ty
    strips, folds = stages.extent(recall(), base)
    if (base == 0) & (ptx.warp() == 3):
        to_l2(recall().state, gl.where(folds, storage.state_bytes - notes.SIZE, CHUNK * ROUNDED))
    p, row_scales = tile.score(base, strips[1], tokens, gates, storage, scale, NORMALIZE)
    job = recall()
    s = stored.load_rounded(job.state, base > job.folded, dtype)
    stages.solve(p, row_scales, strips, folds, dtype)
    ptx.sync_warpgroup()
    stages.run_chain(s, strips, folds, tokens.out, base, shared(tile.WRITES), shared(GATES), storage)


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
    if find_job(tokens, gates, batch, asked, storage, ahead, long):
        if ptx.uniform(block.suffices().to(gl.int32)) != 0:
            if (gl.program_id(0) % block.HEADS == 0) & (gl.program_id(0) + ptx.warp() < batch.bundles):
                block.run(tokens, gates, storage, scale, NORMALIZE)
        else:
            base = 0
            while tl.condition(base < ptx.uniform(recall().stop), disable_licm=True):
                _replay(base, tokens, gates, storage, scale, NORMALIZE)
                base += 64
            rows.keep_rest(tokens, gates, recall(), storage)
            tile.finish(gates, storage)
