"""Moving a block's rows and gates to shared memory, and its new ones to the rings. Sixteen threads take a row."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.kda import prepare
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import rows
from isodelta._delta.hopper.step.kda import gates as ring
from isodelta._delta.hopper.step.kda.places import AGAIN, KEYS, LOGS, QUERIES, VALUES, VECTORS, Block
from isodelta._delta.hopper.step.requests import THIS, Job, Tokens
from isodelta._delta.hopper.step.stored import Storage


@gluon.jit
def _new_span(block: Block, job: Job) -> gl.tuple:
    return gl.maximum(job.start, block.first), gl.minimum(job.stop, block.first + 16)


@gluon.jit
def start(block: Block, tokens: Tokens, job: Job, storage: Storage) -> None:
    """Start the copies, with zeros after the last token. Q gets only the new rows, and the log decays only the old."""
    thread = ptx.thread_here()
    piece, place = 16 * (thread & 15), shared(0) + rows.in_tile(thread >> 4, thread & 15)
    text: gl.constexpr = """{ .reg .pred blank; setp.eq.b32 blank, $3, 0;
        @$4 cp.async.cg.shared.global [$1], [$2], 16, blank; }"""
    for i in gl.static_range(0, 16, 8):
        token = (thread >> 4) + i
        row, old = rows.wrap(block.row + token, storage), block.first + token < job.start
        flags = old.to(gl.int32), old | (block.first + token >= job.stop)
        offset = (256 * row + piece).to(gl.uint32).to(gl.int64)
        ptx.do(text, ",r,l,r,b", (place + KEYS + 128 * i, job.k + offset) + flags)
        ptx.do(text, ",r,l,r,b", (place + VALUES + 128 * i, job.v + offset) + flags)
        source = job.gates + (ring.ROW * row + piece).to(gl.uint32).to(gl.int64)
        for half in gl.static_range(0, 512, 256):
            ptx.do(text, ",r,l,r,b", (shared(LOGS) + 512 * token + piece + half, source + half) + flags)
    first, stop = _new_span(block, job)
    for position in range(first + (thread >> 4), stop, 8):
        ptx.keep_rolled()
        for name in gl.static_range(3):
            target = shared((QUERIES, KEYS, VALUES)[name]) + rows.in_tile(position & 15, thread & 15)
            ptx.do(
                "cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", (target, rows.in_call(tokens, job, name, position))
            )


@gluon.jit
def first_row(block: Block, storage: Storage) -> gl.tensor:
    """Of the rings, for the block's tile."""
    return rows.wrap(block.row - 16 * block.index + storage.rows, storage)


@gluon.jit
def again(block: Block, tokens: Tokens, job: Job, storage: Storage) -> None:
    """The log decays and keys of the tile's earlier blocks. New keys may not be in their ring yet."""
    thread = ptx.thread_here()
    piece = 16 * (thread & 15)
    for token in range(thread >> 4, 16 * block.index, 8):
        ptx.keep_rolled()
        row, position = rows.wrap(first_row(block, storage) + token, storage), (block.first & -64) + token
        logs = job.gates + (ring.ROW * row + piece)
        key = gl.where(position < job.start, job.k + (256 * row + piece), rows.in_call(tokens, job, 1, position))
        for i in gl.static_range(3):
            moved = shared(256 * i) + AGAIN * token + piece, (logs, logs + 256, key)[i]
            ptx.do("cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", moved)


@gluon.jit
def _add_decays(block: Block, gates: Gates, job: Job, storage: Storage) -> None:
    first, stop = _new_span(block, job)
    first, stop = ptx.uniform(first), ptx.uniform(stop)
    if stop - first == 1:
        ring.add_decays(gates, job, storage, (first, stop), block.row + (first & 15), 1, shared(LOGS))
    else:
        for position in range(first, stop, 8):
            ptx.keep_rolled()
            ring.add_decays(gates, job, storage, (position, stop), block.row + (position & 15), 8, shared(LOGS))


@gluon.jit
def add_gates(block: Block, owner: gl.tensor, gates: Gates, job: Job, storage: Storage) -> None:
    """The new ones go to the ring. The `owner` also brings the block's strengths."""
    token = ptx.thread_here() & 15
    row = rows.wrap(block.row + token, storage)
    old = ring.load_strength(job, row, owner & (block.first + token < job.start))
    fetched = ring.fetch_strength(gates, job, block.first + token, gl.where(owner, job.stop, 0))
    _add_decays(block, gates, job, storage)
    if owner:
        place = shared(VECTORS) + prepare.STRENGTHS + 64 * block.index + 4 * token
        ptx.store_shared(place, ring.add_strength(gates, job, row, fetched, old))


@gluon.jit
def keep(block: Block, job: Job, storage: Storage, thread: gl.tensor) -> None:
    """If the rings have room, one warp adds the new rows."""
    first, stop = _new_span(block, job)
    for position in range(first + (thread >> 4), gl.where(job.crowded == 0, stop, 0), 2):
        ptx.keep_rolled()
        place, offset = shared(0) + rows.in_tile(position & 15, thread & 15), rows.in_ring(job, storage, position)
        ptx.copy_out(place + VALUES, job.v + offset)
        if job.writer == THIS:
            ptx.copy_out(place + KEYS, job.k + offset)
