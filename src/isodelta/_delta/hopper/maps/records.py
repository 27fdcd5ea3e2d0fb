"""The kernel that solves each tile's triangle. A block is one warpgroup, and several share an SM.

In the notation of `prepare`, X is D times the X of a tile without decay. So `update` is that one, with exp(G_C - G) on
its columns instead of its rows, and only the strengths tell one value head's triangle from another's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import copies, inverse, mma, prepare, ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import (
    MATRIX,
    ROWS,
    cut,
    indices,
    load_vector,
    narrow,
    own_block,
    store_vector,
    vector_places,
)
from isodelta._delta.hopper.maps import jobs
from isodelta._delta.hopper.maps.reach import Spans, apply_gates, follow, load_gates, reach, span
from isodelta._delta.hopper.schedule import Tile
from isodelta._delta.rounding import dithered

# A record, in bytes, begins with the `update` of `record`, less its two zero blocks of 16 x 16. From SCALES on follow
# `k_scale`, the decay, and for fp16 keys their powers of two.
BLOCK_SIZE, SCALES, SIZE = map(gl.constexpr, (512, 5120, 5504))
K_SCALE, DECAY, POWERS = map(gl.constexpr, (0, 256, 320))

RESIDENT = gl.constexpr(4)
_KEYS, _TRIANGLES, _GATES = map(gl.constexpr, (0, 32768, 49152))
_COLUMNS, _NORMS, _BARRIER, SHARED = (gl.constexpr(_GATES.value + i) for i in (2048, 3072, 3328, 3344))


@gluon.jit
def load_tile(at: gl.tensor, tensor_map: gl.tensor, tile: Tile, head: gl.tensor, barrier: gl.tensor) -> None:
    for half in gl.static_range(2):
        ptx.load_box(at + half * MATRIX, tensor_map, copies.coordinates(tile, head, half), barrier, 0)


@gluon.jit
def _measure(spans: Spans) -> gl.tuple:
    """The maps that are not spare, and the tiles of the longest."""
    maps, longest = 0, 0
    for base in range(0, spans.maps, 32):
        number = gl.minimum(base + ptx.lane(), spans.maps - 1)
        length = span(spans, number)[1]
        maps, longest = gl.where(length > 0, number + 1, maps), gl.maximum(longest, length)
    return ptx.across_lanes("max", maps), (ptx.across_lanes("max", longest) + 63) >> 6


@gluon.jit
def _look_up(spans: Spans, item: gl.tensor, maps: gl.tensor, bundle: gl.tensor) -> gl.tuple:
    """An item's first record, head and token, its rows, and a bit for each head in which it counts.

    Items go by their distance from their segment's end. So neighbours cost alike and spread evenly over the blocks.
    """
    streams = maps * spans.v_heads
    distance, stream = (item * bundle // streams).to(gl.int32), (item * bundle % streams).to(gl.int32)
    number, head, wanted = stream // spans.v_heads, stream % spans.v_heads, 0
    for i in gl.static_range(4):
        counts = (i < bundle) & (distance < reach(spans, number, head + gl.minimum(i, bundle - 1)))
        wanted |= counts.to(gl.int32) << i
    start, length, first = span(spans, number)
    tile = ((length - 1) >> 6) - distance
    return (first + tile) * spans.v_heads + head, head, start + 64 * tile, gl.minimum(length - 64 * tile, 64), wanted


@gluon.jit
def _request(looked_up: gl.tuple, lane: gl.tensor, turn: gl.tensor, gates: Gates, group: gl.tensor) -> gl.tuple:
    """Starts to load the keys of a lane's item, and in each warp the gates of one head. Lane 32 has none."""
    fields: gl.tuple = ()
    for i in gl.static_range(5):
        fields += (ptx.across_lanes("max", gl.where(ptx.lane() == lane, looked_up[i], 0)),)
    record, head, start, rows, wanted = fields
    warp, barrier = ptx.warp(), ptx.shared(_BARRIER) + 8 * (turn & 1)
    if (warp == 3) & (wanted != 0):
        ptx.expect(barrier, 2 * MATRIX)
        keys, tile = copies.tensor_map(0, "gated_delta_records"), Tile(0, head, start, rows, False)
        load_tile(ptx.shared(_KEYS) + 2 * MATRIX * (turn & 1), keys, tile, head // group, barrier)
    own = Tile(0, head + warp, start, rows * (wanted >> warp & 1), False)
    return record, own.head, wanted, load_gates(gates, own)


@gluon.jit
def _store_floats(at: gl.tensor, x: gl.tensor) -> None:
    ptx.do("st.global.f32 [$1], $2;", ",l,f", (at, x))


@gluon.jit
def _store_scales(
    at: gl.tensor, gates: gl.tensor, log_k: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> gl.tuple:
    """Returns each row's strength, and the scales of the rows and columns of `update`."""
    row = gl.arange(0, 64, ROWS)
    total, beta, last = prepare.load_gates(gates, row)
    log_read, length = (log_k, 1.0) if NORMALIZE else (gl.zeros_like(log_k), gl.exp2(-log_k))
    power = gl.zeros_like(log_k)
    if dtype == gl.float16:
        power = prepare.key_power(log_read, beta)
        ptx.do("st.global.b8 [$1], $2;", ",l,r", (at + POWERS + row, power.to(gl.int32)))
    _store_floats(vector_places(at + K_SCALE), -gl.exp2(total + log_read - power))
    _store_floats(at + DECAY + 4 * (ptx.lane() & 15), gl.exp2(last))
    columns = beta * length * gl.exp2(last - total)
    return beta * length * length, dithered(gl.exp2(log_k - power), columns, row, dtype), columns


@gluon.jit
def _store_update(
    record: gl.tensor, triangle: gl.tensor, n: gl.tensor, rows: gl.tensor, columns_at: gl.tensor, dtype: gl.constexpr
) -> None:
    """A warp's register is one of the 8 x 8 blocks that `wgmma` reads."""
    own, unused, later = own_block(), cut(n), ()
    row, column = indices(16)
    pointers = (record + 4 * ptx.lane()).to(gl.pointer_type(dtype)) + (16 * (row & 8) + 8 * (column & 8) + (column & 1))
    for j in gl.static_range(3, -1, -1):
        x, _, later = inverse.solve_strip(triangle, own, unused[j], later)
        block = 9 if j == 3 else gl.where(own < 2, own + j, own + 1 + 2 * j)
        x = narrow(x * load_vector(columns_at + 64 * j, 16) * rows[:, None], dtype)
        if own >= j:
            ptx.store_global(pointers + BLOCK_SIZE // 2 * block, x, True)


@gluon.jit
def _solve(record: gl.tensor, wanted: gl.tensor, turn: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr) -> None:
    """One item, whose gates are in shared memory."""
    shared, triangle = ptx.read("global_smem"), ptx.shared(_TRIANGLES)
    ptx.wait(shared + _BARRIER + 8 * (turn & 1), turn >> 1 & 1)
    kk = mma.finish(mma.gram(mma.locate(shared + _KEYS + 2 * MATRIX * (turn & 1)), dtype), 0)
    log_k = prepare.log_inverse_norm(prepare.own_diagonal(kk), NORMALIZE)
    store_vector(shared + _NORMS, gl.exp2(log_k))
    ptx.sync_warpgroup()
    kk *= load_vector(shared + _NORMS, 64)
    for i in range(4):
        ptx.keep_rolled()
        if wanted >> i & 1 != 0:
            at, gates, columns_at = record + i * SIZE, shared + _GATES + 512 * i, shared + _COLUMNS + 256 * i
            strength, rows, columns = _store_scales(at + SCALES, gates, log_k, dtype, NORMALIZE)
            store_vector(columns_at, columns)
            n = narrow(kk * (0.0 - strength * gl.exp2(log_k))[:, None], gl.float16)
            inverse.store(triangle, n)
            ptx.sync_warpgroup()
            _store_update(at, triangle, n, rows, columns_at, dtype)
            triangle ^= MATRIX


@gluon.jit
def gated_delta_records(
    k_map: gl.base_value,
    records: gl.tensor,
    job_list: gl.tensor,
    gates: Gates,
    spans: Spans,
    group: gl.tensor,
    bundle: gl.tensor,
    free: gl.tensor,
    NORMALIZE: gl.constexpr,
) -> None:
    """A block takes a tile and a `bundle` of up to four value heads at a time. They share k k^T.

    The last block lists the jobs instead, for `free` SMs. So the others' count is odd, and none stays with one bundle
    and its reach.
    """
    warp, lane, workers = ptx.warp(), ptx.lane(), gl.num_programs(0) - 1
    ptx.declare_shared()
    if warp < 2:
        ptx.init_barrier(ptx.shared(_BARRIER) + 8 * warp, 1)
        ptx.do("prefetch.tensormap [$1];", ",l", (copies.tensor_map(0, "gated_delta_records"),))
    ptx.fence_copy_engine()
    ptx.sync_warpgroup()
    follow()
    maps, longest = _measure(spans)
    items = longest.to(gl.int64) * maps * (spans.v_heads // bundle)
    if gl.program_id(0) == workers:
        items *= 0
        if warp == 0:
            jobs.write(job_list, Spans(spans.pointer, spans.reaches, maps, spans.v_heads), free)

    turn = 0
    for base in range(gl.program_id(0), items, 32 * workers):
        looked_up = _look_up(spans, base + lane * workers, maps, bundle)
        pending = gl.where(looked_up[4] != 0, lane, 32)
        current = ptx.across_lanes("min", pending)
        record, head, wanted, loaded = _request(looked_up, current, turn, gates, group)
        while current < 32:
            if wanted >> warp & 1 != 0:
                prepare.store_gates(ptx.shared(_GATES) + 512 * warp, *apply_gates(gates, loaded, head))
            at, heads = records.to(gl.int64) + record.to(gl.int64) * SIZE, wanted
            current = ptx.across_lanes("min", gl.where(pending > current, pending, 32))
            record, head, wanted, loaded = _request(looked_up, current, turn + 1, gates, group)
            _solve(at, heads, turn, records.dtype.element_ty, NORMALIZE)
            turn += 1
