"""KDA's cluster of four. Its prepare is the larger part of the work, so block 0 chains and the other three prepare.

Tile t is tile u = t // 3 of block 1 + t % 3, whose first two warpgroups take its tiles in turns.
There KEYED, PREPARED and RECEIVED count u, and RECEIVED says that the chains' block has the tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.gates import strength
from isodelta._delta.hopper import buffers, copies, ptx, record
from isodelta._delta.hopper.buffers import (
    GATES,
    KDA,
    KEYED,
    KEYS,
    PREPARED,
    QUERIES,
    READY,
    RECEIVED,
    RECORDS,
    RELEASED,
)
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import MATRIX
from isodelta._delta.hopper.kda import channels, prepare
from isodelta._delta.hopper.schedule import Tile

_BLOCKS = gl.constexpr(3)  # that prepare
_DEPTH = gl.constexpr(buffers.depth(KEYS.value, KDA.value))

# What a warpgroup needs to know of its tile lies among its vectors, at these byte offsets.
_FIRST_GATE, _ROWS, _HEAD = (gl.constexpr(prepare.NOTES.value + 8 * i) for i in range(3))


@gluon.jit
def feed_keys(t: gl.tensor, tile: Tile, group: gl.tensor, gates: Gates) -> None:
    """K, Q and beta. The gates are too large for shared memory, so they only come as far as L2."""
    if ptx.remainder(t, _BLOCKS) == gl.program_id(0) - 1:
        u = t // _BLOCKS
        first = copies.pointer_to(gates.g, tile.batch_row, tile.start, tile.head)
        for row in range(ptx.lane(), tile.rows, 32):
            ptx.prefetch(first + row * gates.g.token_stride, 16 * first.dtype.element_ty.primitive_bitwidth)
        buffers.wait(RECEIVED, u - _DEPTH, KDA)
        ptx.expect(buffers.barrier(KEYED, u, KDA), 4 * MATRIX)
        copies.load_wide(KEYS, u, tile, tile.head // group, 0, KDA)
        copies.load_wide(QUERIES, u, tile, tile.head // group, 0, KDA)
        vectors = buffers.vectors_at(ptx.remainder(u, _DEPTH), KDA)
        for i in gl.static_range(2):
            row = 32 * i + ptx.lane()
            beta = gl.load(copies.pointer_to(gates.beta, tile.batch_row, tile.start + row, tile.head), row < tile.rows)
            beta = gl.where(row < tile.rows, strength(beta, gates.beta_scale), 0.0)
            ptx.store_shared(vectors + prepare.STRENGTHS + 4 * row, beta)
        notes = vectors + _FIRST_GATE, first.to(gl.int64), tile.rows, tile.head
        ptx.do("st.shared.b64 [$1], $2; st.shared.b32 [$1 + 8], $3; st.shared.b32 [$1 + 16], $4;", ",r,l,r,r", notes)
        ptx.arrive(buffers.barrier(KEYED, u, KDA))


@gluon.jit
def _note(at: gl.tensor) -> gl.tensor:
    return ptx.load_shared(at).to(gl.int32, bitcast=True)


@gluon.jit
def _fetch_gates(half: gl.tensor, gates: Gates, vectors: gl.tensor) -> gl.tensor:
    first = gl.inline_asm_elementwise("ld.shared.b64 $0, [$1];", "=l,r", [vectors + _FIRST_GATE], gl.int64, False, 1)
    rows = gl.where(half < 2, _note(vectors + _ROWS), 0)
    return channels.load_global(first.to(gates.g.pointer.dtype) + 64 * half, gates.g.token_stride, rows)


@gluon.jit
def _apply_gates(g: gl.tensor, half: gl.tensor, gates: Gates, vectors: gl.tensor) -> gl.tensor:
    if gates.a_log is None and not gates.linear:
        return prepare.log_decays(g, half, gates, None)  # rows past the end are zeros already
    else:
        logs = prepare.log_decays(g, half, gates, _note(vectors + _HEAD))
        return gl.where(channels.among_first(_note(vectors + _ROWS)), logs, 0.0)


@gluon.jit
def run_preparer(
    warp: gl.tensor, tiles: gl.tensor, gates: Gates, scale: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> None:
    for u in range(warp >> 2, (tiles + _BLOCKS - gl.program_id(0)) // _BLOCKS, 2):
        k, q, at = buffers.at(KEYS, u, KDA), buffers.at(QUERIES, u, KDA), buffers.at(RECORDS, u, KDA)
        decay, vectors = buffers.at(GATES, u, KDA), buffers.vectors_at(ptx.remainder(u, _DEPTH), KDA)
        buffers.wait(KEYED, u, KDA)
        places = prepare.Places(k, q, at, decay, vectors, k + prepare.WRITES)
        prepare.prepare_tile(places, _fetch_gates, _apply_gates, (gates, vectors), scale, dtype, NORMALIZE)
        ptx.arrive(buffers.barrier(PREPARED, u, KDA))


@gluon.jit
def _send(ring: gl.constexpr, u: gl.tensor, t: gl.tensor, size: gl.constexpr) -> None:
    ptx.send(buffers.at(ring, u, KDA), buffers.at(ring, t, KDA), size, 0, buffers.barrier(READY, t, KDA))


@gluon.jit
def share_tiles(tiles: gl.tensor) -> None:
    if gl.program_id(0) == 0:
        for t in range(tiles):
            ptx.expect(buffers.barrier(READY, t, KDA), 6 * MATRIX + record.SIZE + 512)
            buffers.wait(READY, t, KDA)
            received = ptx.in_block(buffers.barrier(RECEIVED, t // _BLOCKS, KDA), 1 + ptx.remainder(t, _BLOCKS))
            ptx.arrive_remotely(received, ptx.lane() == 0)
    else:
        for t in range(gl.program_id(0) - 1, tiles, _BLOCKS):
            u = t // _BLOCKS
            buffers.wait(PREPARED, u, KDA)
            ptx.fence_copy_engine()
            buffers.wait(RELEASED, t - _DEPTH, KDA)
            _send(KEYS, u, t, 4 * MATRIX)
            _send(QUERIES, u, t, 2 * MATRIX)
            _send(RECORDS, u, t, record.SIZE)
            _send(GATES, u, t, 512)
