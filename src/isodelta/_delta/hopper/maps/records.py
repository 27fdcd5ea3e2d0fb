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

RESIDENT = gl.constexpr(5)
_KEYS, _TRIANGLES, _GATES, _NORMS, _BARRIER, SHARED = map(gl.constexpr, (0, 16384, 32768, 34816, 35072, 35080))


@gluon.jit
def load_tile(at: gl.tensor, tensor_map: gl.tensor, tile: Tile, head: gl.tensor, barrier: gl.tensor) -> None:
    for half in gl.static_range(2):
        ptx.load_box(at + half * MATRIX, tensor_map, copies.coordinates(tile, head, half), barrier, 0)


@gluon.jit
def _workers() -> gl.tensor:
    """The last block lists the jobs instead. Their count is odd, so none stays with one bundle and its heads' reach."""
    return gl.num_programs(0) - 1


@gluon.jit
def _find(spans: Spans, item: gl.tensor, items: gl.tensor, bundle: gl.tensor) -> gl.tuple:
    """This block's next item from here on in which a head counts, its first token, its rows and a bit for each such
    head. An item is a record's number and a bundle, and each lane looks at one."""
    found, start, rows, wanted = items, 0, 0, 0
    while (found == items) & (item < items):
        own = gl.minimum(item + ptx.lane() * _workers(), items)
        record, head = own * bundle // spans.v_heads, own * bundle % spans.v_heads
        number, count = 0, spans.maps
        while count > 1:
            number += gl.where(span(spans, number + (count >> 1))[2] <= record, count >> 1, 0)
            count -= count >> 1
        start, rows, first = span(spans, number)
        start, rows, wanted = start + 64 * (record - first), rows - 64 * (record - first), 0
        for i in range(bundle):
            wanted |= (rows <= 64 * reach(spans, number, head + i)).to(gl.int32) << i
        found = ptx.across_lanes("min", gl.where(wanted != 0, own, items))
        start, rows, wanted = (_of(own == found, start), _of(own == found, rows), _of(own == found, wanted))
        item += 32 * _workers()
    return found, start, gl.minimum(rows, 64), wanted


@gluon.jit
def _of(chosen: gl.tensor, x: gl.tensor) -> gl.tensor:
    return ptx.across_lanes("max", gl.where(chosen, x, 0))


@gluon.jit
def _request(tile: Tile, gates: Gates, group: gl.tensor) -> None:
    """Starts to load the keys, and brings the gates near."""
    shared, row = ptx.read("global_smem"), gl.minimum(ptx.read("%tid.x") & 63, tile.rows - 1)
    if ptx.warp() == 3:
        ptx.expect(shared + _BARRIER, 2 * MATRIX)
        keys = copies.tensor_map(0, "gated_delta_records")
        load_tile(shared + _KEYS, keys, tile, tile.head // group, shared + _BARRIER)
    ptx.prefetch(copies.pointer_to(gates.g, 0, tile.start + row, tile.head), 1)
    ptx.prefetch(copies.pointer_to(gates.beta, 0, tile.start + row, tile.head), 1)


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
    """A block takes a tile and a `bundle` of up to four value heads at a time. They share k k^T."""
    dtype: gl.constexpr = records.dtype.element_ty
    shared, warp = ptx.read("global_smem"), ptx.warp()
    ptx.declare_shared()
    if warp == 3:
        ptx.init_barrier(shared + _BARRIER, 1)
        ptx.do("prefetch.tensormap [$1];", ",l", (copies.tensor_map(0, "gated_delta_records"),))
    ptx.fence_copy_engine()
    ptx.sync_warpgroup()
    follow()
    if (gl.program_id(0) == _workers()) & (warp == 0):
        jobs.write(job_list, spans, gl.num_programs(0) // RESIDENT)
    _, length, first = span(spans, spans.maps - 1)
    items = ptx.uniform((first + ((length + 63) >> 6)) * (spans.v_heads // bundle))

    parity, turn = 0, 0
    item = gl.where(gl.program_id(0) < _workers(), gl.program_id(0), items)
    item, start, rows, wanted = _find(spans, item, items, bundle)
    if item < items:
        _request(Tile(0, item * bundle % spans.v_heads, start, rows, False), gates, group)
    while item < items:
        if wanted >> warp & 1 != 0:
            own = Tile(0, item * bundle % spans.v_heads + warp, start, rows, False)
            prepare.store_gates(shared + _GATES + 512 * warp, *apply_gates(gates, load_gates(gates, own), own.head))
        record, heads = records.to(gl.int64) + item.to(gl.int64) * bundle * SIZE, wanted
        item, start, rows, wanted = _find(spans, item + _workers(), items, bundle)
        ptx.wait(shared + _BARRIER, parity)
        kk = mma.finish(mma.gram(mma.locate(shared + _KEYS), dtype), 0)
        log_k = prepare.log_inverse_norm(prepare.own_diagonal(kk), NORMALIZE)
        store_vector(shared + _NORMS, gl.exp2(log_k))
        ptx.sync_warpgroup()

        if item < items:
            _request(Tile(0, item * bundle % spans.v_heads, start, rows, False), gates, group)
        kk *= load_vector(shared + _NORMS, 64)
        for i in range(bundle):
            if heads >> i & 1 != 0:
                strength = _store_scales(record + SCALES, shared + _GATES + 512 * i, log_k, dtype, NORMALIZE)
                n = narrow(kk * (0.0 - strength * gl.exp2(log_k))[:, None], gl.float16)
                inverse.store(shared + _TRIANGLES + turn, n)
                ptx.sync_warpgroup()
                _store_inverse(record, shared + _TRIANGLES + turn, n)
                turn ^= 8192
            record += SIZE
        parity ^= 1
