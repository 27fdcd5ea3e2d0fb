"""The kernel that solves each tile's triangle. A block is one warpgroup, and several share an SM."""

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

# A record, in bytes, begins with X in fp16: its 16 x 16 blocks on and under the diagonal, row after row. From SCALES on
# follow those that make P k^T and Z the next products' operands; the decay; and for fp16 keys the powers of two that
# bring them near unit length.
BLOCK_SIZE, SCALES, SIZE = map(gl.constexpr, (512, 5120, 6016))
READ, ERASE, WRITE, DECAY, POWERS = map(gl.constexpr, (0, 256, 512, 768, 832))
LIFT = gl.constexpr(8.0)  # P, and P k^T once more, are held times this, to keep them from fp16's subnormal numbers

RESIDENT = gl.constexpr(4)
_KEYS, _TRIANGLES, _GATES, _NORMS, _BARRIER, SHARED = map(gl.constexpr, (0, 32768, 49152, 51200, 51456, 51472))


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
def _look_up(spans: Spans, item: gl.tensor, maps: gl.tensor, longest: gl.tensor, bundle: gl.tensor) -> gl.tuple:
    """An item's first record, head and token, its rows, and a bit for each head in which it counts.

    Items go by their distance from their segment's end. So neighbours cost alike and spread evenly over the blocks,
    and those that `compose` needs first are the last to enter L2.
    """
    streams = maps * spans.v_heads
    distance, stream = longest - 1 - (item * bundle // streams).to(gl.int32), (item * bundle % streams).to(gl.int32)
    number, head, wanted = stream // spans.v_heads, stream % spans.v_heads, 0
    for i in gl.static_range(4):
        counts = (i < bundle) & (distance >= 0) & (distance < reach(spans, number, head + gl.minimum(i, bundle - 1)))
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
    record: gl.tensor, gates: gl.tensor, log_k: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr
) -> gl.tensor:
    """Returns each row's strength. Raw keys count as unit keys with strength beta |k|^2 and values v / |k|."""
    row = gl.arange(0, 64, ROWS)
    total, beta = ptx.load_shared(gates + 8 * row), ptx.load_shared(gates + 8 * row + 4)
    last = ptx.load_shared(gates + 8 * 63)
    length = 1.0 if NORMALIZE else gl.exp2(-log_k)
    strength = beta * length * length
    if dtype == gl.float16:
        power = gl.where(gl.abs(log_k) > 7.0, gl.floor(gl.minimum(log_k, 10.0)), 0.0)
        ptx.do("st.global.b8 [$1], $2;", ",l,r", (record + POWERS + row, power.to(gl.int32)))
        log_k -= power
    places = vector_places(record)
    _store_floats(places + READ, gl.exp2(log_k) * LIFT)
    _store_floats(places + ERASE, gl.exp2(log_k) * strength * (-1 / LIFT))
    _store_floats(places + WRITE, beta * length * gl.exp2(last - total))
    _store_floats(record + DECAY, gl.exp2(last))
    return strength


@gluon.jit
def _store_inverse(record: gl.tensor, triangle: gl.tensor, n: gl.tensor) -> None:
    """A warp's register is one of the 8 x 8 blocks that `wgmma` reads."""
    own, unused, later = own_block(), cut(n), ()
    row, column = indices(16)
    at = record + BLOCK_SIZE // 2 * own * (own + 1) + 4 * ptx.lane()
    pointers = at.to(gl.pointer_type(gl.float16)) + (8 * (row & 8) + 16 * (column & 8) + (column & 1))
    for j in gl.static_range(3, -1, -1):
        x, _, later = inverse.solve_strip(triangle, own, unused[j], later)
        if own >= j:
            ptx.store_global(pointers + 256 * j, x, True)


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
            strength = _store_scales(record + i * SIZE + SCALES, shared + _GATES + 512 * i, log_k, dtype, NORMALIZE)
            n = narrow(kk * (0.0 - strength * gl.exp2(log_k))[:, None], gl.float16)
            inverse.store(triangle, n)
            ptx.sync_warpgroup()
            _store_inverse(record + i * SIZE, triangle, n)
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
    NORMALIZE: gl.constexpr,
) -> None:
    """A block takes a tile and a `bundle` of up to four value heads at a time. They share k k^T.

    The last block lists the jobs instead. So the others' count is odd, and none stays with one bundle and its reach.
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
            jobs.write(job_list, spans, gl.num_programs(0) // RESIDENT)

    turn = 0
    for base in range(gl.program_id(0), items, 32 * workers):
        looked_up = _look_up(spans, base + lane * workers, maps, longest, bundle)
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
