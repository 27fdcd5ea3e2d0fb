"""The kernel that solves each tile's triangle. A block is one warpgroup, and several share an SM."""

from typing import Any, NamedTuple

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
from isodelta._delta.hopper.schedule import Tile, index

# A record, in bytes: X in fp16 as `mma.with_lower` reads it; the scales that make P k^T and Z the next products'
# operands; the decay; and for fp16 keys the powers of two that bring them near unit length.
READ, ERASE, WRITE, DECAY, POWERS, SIZE = (gl.constexpr(6144 + i) for i in (0, 256, 512, 768, 832, 896))
LIFT = gl.constexpr(8.0)  # P, and P k^T once more, are held times this, to keep them from fp16's subnormal numbers

RESIDENT = 5
_KEYS, _TRIANGLES, _GATES, _NORMS, _BARRIER, SHARED = map(gl.constexpr, (0, 16384, 32768, 34816, 35072, 35080))


class Spans(NamedTuple):
    """See `Segments.spans`."""

    pointer: Any
    maps: Any


@gluon.jit
def span(spans: Spans, number: gl.tensor) -> gl.tuple:
    """The first token, the length and the first record."""
    at = spans.pointer + 3 * number
    return gl.load(at), gl.load(at + 1), gl.load(at + 2)


@gluon.jit
def load_tile(at: gl.tensor, tensor_map: gl.tensor, tile: Tile, head: gl.tensor, barrier: gl.tensor) -> None:
    for half in gl.static_range(2):
        ptx.load_box(at + half * MATRIX, tensor_map, copies.coordinates(tile, head, half), barrier, 0)


@gluon.jit
def _request(spans: Spans, number: gl.tensor, head: gl.tensor, group: gl.tensor) -> Tile:
    """Finds the tile of a record, and starts to load its keys."""
    owner, base = 0, 0
    while base < spans.maps:
        i = gl.minimum(base + ptx.lane(), spans.maps - 1)
        owner = gl.maximum(owner, gl.where(span(spans, i)[2] <= number, i, 0))
        base += 32
    start, length, first = span(spans, ptx.across_lanes("max", owner))
    done, shared = 64 * (number - first), ptx.read("global_smem")
    tile = Tile(0, head, start + done, gl.minimum(length - done, 64), False)
    if ptx.warp() == 3:
        ptx.expect(shared + _BARRIER, 2 * MATRIX)
        load_tile(shared + _KEYS, copies.tensor_map(0, "gated_delta_records"), tile, head // group, shared + _BARRIER)
    return tile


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
    at = record + 1024 * gl.maximum(own, 2 * own - 2) + 4 * ptx.lane()
    pointers = at.to(gl.pointer_type(gl.float16)) + (8 * (row & 8) + 16 * (column & 8) + (column & 1))
    for j in gl.static_range(3, -1, -1):
        x, _, later = inverse.solve_strip(triangle, own, unused[j], later)
        if own >= (j & 2):
            ptx.store_global(pointers + 256 * j, x, True)


@gluon.jit
def gated_delta_records(
    k_map: gl.base_value,
    records: gl.tensor,
    gates: Gates,
    spans: Spans,
    v_heads: gl.tensor,
    group: gl.tensor,
    bundle: gl.tensor,
    NORMALIZE: gl.constexpr,
) -> None:
    """A block takes a tile and a `bundle` of up to four value heads at a time. They share k k^T."""
    dtype: gl.constexpr = records.dtype.element_ty
    shared, warp, bundles = ptx.read("global_smem"), ptx.warp(), v_heads // bundle
    ptx.declare_shared()
    if warp == 3:
        ptx.init_barrier(shared + _BARRIER, 1)
    ptx.fence_copy_engine()
    ptx.sync_warpgroup()
    ptx.do("griddepcontrol.wait;")
    ptx.do("griddepcontrol.launch_dependents;")
    _, length, first = span(spans, spans.maps - 1)
    items = ptx.uniform((first + ((length + 63) >> 6)) * bundles)

    item, parity, turn = gl.program_id(0), 0, 0
    if item < items:
        tile = _request(spans, item // bundles, item % bundles * bundle, group)
        head, start, rows = tile.head, tile.start, tile.rows
        while item < items:
            if warp < bundle:
                own = Tile(0, head + warp, start, rows, False)
                even = copies.load_gates(gates, own, 2 * ptx.lane())
                odd = copies.load_gates(gates, own, 2 * ptx.lane() + 1)
                a_log = None if gates.a_log is None else index(gates.a_log, own.head)
                dt_bias = None if gates.dt_bias is None else index(gates.dt_bias, own.head)
                even = copies.apply_gates(gates, even, a_log, dt_bias)
                odd = copies.apply_gates(gates, odd, a_log, dt_bias)
                prepare.store_gates(shared + _GATES + 512 * warp, even, odd)
            ptx.wait(shared + _BARRIER, parity)
            kk = mma.finish(mma.gram(mma.locate(shared + _KEYS), dtype), 0)
            log_k = prepare.log_inverse_norm(prepare.own_diagonal(kk), NORMALIZE)
            store_vector(shared + _NORMS, gl.exp2(log_k))
            ptx.sync_warpgroup()

            record = records.to(gl.int64) + ((item // bundles).to(gl.int64) * v_heads + head) * SIZE
            item, parity = item + gl.num_programs(0), parity ^ 1
            if item < items:
                following = _request(spans, item // bundles, item % bundles * bundle, group)
                head, start, rows = following.head, following.start, following.rows
            kk *= load_vector(shared + _NORMS, 64)
            for i in range(bundle):
                strength = _store_scales(record, shared + _GATES + 512 * i, log_k, dtype, NORMALIZE)
                n, triangle = (
                    narrow(kk * (0.0 - strength * gl.exp2(log_k))[:, None], gl.float16),
                    shared + _TRIANGLES + turn,
                )
                inverse.store(triangle, n)
                ptx.sync_warpgroup()
                _store_inverse(record, triangle, n)
                record, turn = record + SIZE, turn ^ 8192
