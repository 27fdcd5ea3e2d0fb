"""The prepare of a whole open tile, in which the warps without tokens rest, and the notes that it leaves."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import inverse, ptx
from isodelta._delta.hopper import prepare as gdn
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import MATRIX, load_strip, own_block
from isodelta._delta.hopper.kda import levels, prepare
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import requests, rows
from isodelta._delta.hopper.step.kda import gates as ring
from isodelta._delta.hopper.step.kda import notes
from isodelta._delta.hopper.step.prefetch import to_l2
from isodelta._delta.hopper.step.requests import Tokens
from isodelta._delta.hopper.step.stages import BLOCKS, GATES, KEYS, QUERIES, RECORD, VALUES, VECTORS, recall
from isodelta._delta.hopper.step.stored import Storage

WRITES = gl.constexpr(-(-(VECTORS.value + prepare.VECTORS_SIZE.value) // 1024) * 1024)  # in shared memory


@gluon.jit
def _fetch_gates(half: gl.tensor, storage: Storage, base: gl.tensor) -> gl.tensor:
    job, first = recall(), base + 16 * own_block()
    count = gl.where(half < 2, job.stop - first, 0)
    return ring.load_half(half, job, storage, requests.ring_row(job.ring_row + first, storage), count)


@gluon.jit
def _as_fetched(logs: gl.tensor, half: gl.tensor, storage: Storage, base: gl.tensor) -> gl.tensor:
    return logs


@gluon.jit
def places() -> prepare.Places:
    return prepare.Places(shared(KEYS), shared(QUERIES), shared(RECORD), shared(GATES), shared(VECTORS), shared(WRITES))


@gluon.jit
def _note_operand(level: gl.constexpr, right: gl.tensor, half: gl.tensor, storage: Storage, base: gl.tensor) -> None:
    """This warp's rows, if the next block will be their partner at this level."""
    job, own = recall(), ptx.warp()
    following = notes.due(job, base)
    if (own < following) & ((own ^ following) >> (level - 4) == 1):
        target = notes.locate(job, storage) + (notes.NEXT if level == 4 else notes.FAR + notes.PER_BLOCK * own)
        for j in gl.static_range(4):
            offset = 2048 * half + 512 * j + 16 * (ptx.thread_here() & 31)
            notes.store_fragment(target + offset, load_strip(right, own_block(), j, gl.float16))


@gluon.jit
def _note_image(storage: Storage, base: gl.tensor) -> None:
    """This warp's rows of N, and its share of the vectors."""
    job, own, lane = recall(), ptx.warp(), ptx.thread_here() & 31
    if own < notes.due(job, base):
        target = notes.locate(job, storage)
        for place in range(2048 * own + 16 * lane, 2560 * own + 512, 512):
            notes.copy_out(shared(BLOCKS) + place, target + place)
        if lane < 4:
            place = 64 * own + 16 * lane
            notes.copy_out(shared(VECTORS) + gdn.READOUT_COLUMNS + place, target + (notes.COLUMNS + place))
            notes.copy_out(shared(VECTORS) + prepare.K_RESTS + place, target + (notes.K_RESTS + place))


@gluon.jit
def _note_totals(storage: Storage, base: gl.tensor) -> None:
    job, own, lane = recall(), ptx.warp(), ptx.thread_here() & 31
    if own < notes.due(job, base):
        text: gl.constexpr = """{ .reg .b32 x<4>; ld.shared.v2.b32 {x0, x1}, [$1]; ld.shared.v2.b32 {x2, x3}, [$1 + $3];
            st.global.v4.b32 [$2], {x0, x1, x2, x3}; }"""
        source = shared(RECORD) + MATRIX + 512 * own + 16 * lane
        target = notes.locate(job, storage) + (notes.total_at(own) + 16 * lane)
        ptx.do(text, ",r,l,n", (source, target, levels.EXCHANGE_SIZE))


@gluon.jit
def score(
    base: gl.tensor,
    blocks: gl.tensor,
    tokens: Tokens,
    gates: Gates,
    storage: Storage,
    scale: gl.tensor,
    NORMALIZE: gl.constexpr,
) -> gl.tuple:
    """All up to the solve, for a tile with so many blocks. Returns what `prepare.solve` takes."""
    dtype: gl.constexpr = tokens.out.pointer.dtype.element_ty
    job, warp, vectors = recall(), ptx.warp(), shared(VECTORS)
    tile = shared(QUERIES), shared(KEYS), shared(VALUES)
    if warp == 2:
        first_row, count = requests.ring_row(job.ring_row + base, storage), gl.maximum(job.start - base, 0)
        before_end = gl.minimum(count, storage.rows - first_row)
        to_l2(job.gates + ring.ROW * first_row, ring.ROW * before_end)
        to_l2(job.gates, ring.ROW * (count - before_end))
    rows.gather(tile, tokens, job, storage, base)
    span = gl.maximum(job.start, base) + warp, gl.minimum(job.stop, base + 64), 4
    ring.add(gates, job, storage, gl.program_id(0), span, 1, None)
    rows.await_rows()
    ptx.sync_warpgroup()
    token, first_row = 16 * warp + (ptx.thread_here() & 15), requests.ring_row(job.ring_row + base, storage)
    beta = ring.load_strength(job, storage, first_row, token, job.stop - base)
    rows.keep_gathered(tile, job, storage, base, gl.to_tensor(0))
    ptx.store_shared(vectors + prepare.STRENGTHS + 4 * token, beta)
    ptx.sync_warpgroup()

    n, p, row_scales = prepare.score_tile(
        places(), blocks, _fetch_gates, _as_fetched, _note_operand, (storage, base), scale, dtype, NORMALIZE
    )
    if warp < blocks:
        inverse.store(shared(BLOCKS), n, True)
    _note_totals(storage, base)
    ptx.fence_copy_engine()
    ptx.sync_warpgroup()
    _note_image(storage, base)
    return p, row_scales


@gluon.jit
def finish(gates: Gates, storage: Storage) -> None:
    """Add the gates of a long sequence's open tile to the ring, and say how far the notes reach."""
    job = recall()
    span = gl.maximum(job.stop, job.folded) + ptx.warp(), job.end, 4
    ring.add(gates, job, storage, gl.program_id(0), span, 4, None)
    if job.end > 0:
        count = notes.locate(job, storage) + notes.COUNT
        ptx.do("st.global.b32 [$1], $2;", ",l,r", (count, notes.due(job, job.folded)))
