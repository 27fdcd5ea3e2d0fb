"""The kernel that composes a segment's tiles. A block takes one value head, and each of its two warpgroups 64 rows of
P and N. They never meet, so one's arithmetic runs under the other's products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import copies, mma, ptx, record
from isodelta._delta.hopper.fragments import BLOCK, MATRIX, indices, load_vector, narrow
from isodelta._delta.hopper.maps import records
from isodelta._delta.hopper.maps.records import LIFT, Spans, load_tile, span
from isodelta._delta.hopper.maps.scan import own_rows
from isodelta._delta.hopper.schedule import Tile

_DEPTH = gl.constexpr(5)  # tiles in shared memory
_KEYS, _VALUES, _RECORD, _STAGE = (gl.constexpr(i * MATRIX.value) for i in (0, 2, 4, 5))
_LOADED, _RELEASED, SHARED = (gl.constexpr(_DEPTH.value * _STAGE.value + 64 * i) for i in range(3))  # rings of 8


@gluon.jit
def _stage(t: gl.tensor) -> gl.tensor:
    return ptx.read("global_smem") + ptx.remainder(t, _DEPTH) * _STAGE


@gluon.jit
def _barrier(ring: gl.constexpr, t: gl.tensor) -> gl.tensor:
    return ptx.read("global_smem") + ring + 8 * (t & 7)


@gluon.jit
def _request(t: gl.tensor, segment: gl.tuple) -> None:
    """The segment's t-th tile from its end."""
    start, length, first, v_heads, head, key_head = segment
    number = ((length - 1) >> 6) - t
    if number >= 0:
        tile = Tile(0, head, start + 64 * number, gl.minimum(length - 64 * number, 64), False)
        at, loaded = _stage(t), _barrier(_LOADED, t)
        ptx.wait(_barrier(_RELEASED, t - _DEPTH), (t - _DEPTH) >> 3 & 1)
        ptx.expect(loaded, 4 * MATRIX + records.SIZE)
        load_tile(at + _KEYS, copies.tensor_map(0, "gated_delta_compose"), tile, key_head, loaded)
        ptx.load_bytes(at + _RECORD, first + number.to(gl.int64) * v_heads * records.SIZE, records.SIZE, loaded)
        load_tile(at + _VALUES, copies.tensor_map(1, "gated_delta_compose"), tile, tile.head, loaded)


@gluon.jit
def _operand(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """P has no decay to damp its errors. If they ever outgrow fp16, an inf must not outlast `later`."""
    if dtype == gl.float16:
        return gl.inline_asm_elementwise("cvt.rn.satfinite.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, True, 2)
    else:
        return narrow(x, dtype)


@gluon.jit
def gated_delta_compose(
    k_map: gl.base_value,
    v_map: gl.base_value,
    scratch: gl.tensor,
    maps: gl.tensor,
    spans: Spans,
    v_heads: gl.tensor,
    group: gl.tensor,
    apart: gl.tensor,
) -> None:
    """The grid is (HV, maps in two axes). With SMs to spare, `apart` is 1 and each half has a block to itself."""
    dtype: gl.constexpr = scratch.dtype.element_ty
    warp, warps = ptx.warp(), 8 >> apart
    head, half = gl.program_id(0) >> apart, gl.program_id(0) & apart
    ptx.declare_shared()
    ptx.init_barrier(_barrier(_LOADED, warp), 1)
    ptx.init_barrier(_barrier(_RELEASED, warp), warps)
    ptx.fence_copy_engine()
    ptx.do("bar.sync 2, 256;")
    ptx.do("griddepcontrol.wait;")
    ptx.do("griddepcontrol.launch_dependents;")
    number = gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)
    start, length, first = span(spans, gl.minimum(number, spans.maps - 1))
    start, length, first = ptx.uniform(start), ptx.uniform(length), ptx.uniform(first)
    if (length >= 0) & (number < spans.maps) & (warp < warps):
        prepared = scratch.to(gl.int64) + (first.to(gl.int64) * v_heads + head) * records.SIZE
        segment = start, length, prepared, v_heads, head, head // group
        if warp < _DEPTH - 2:
            _request(warp, segment)

        row, column = indices(128)
        row += 64 * (half + (warp >> 2))
        p, n = gl.where(row == column, LIFT, 0.0), gl.zeros([64, 128], gl.float32, BLOCK)
        later, unit = 1.0, 1e-30 if dtype == gl.float16 else 1.0
        for t in range((length + 63) >> 6):
            at = _stage(t)
            rounded = _operand(p, dtype)
            ptx.wait(_barrier(_LOADED, t), t >> 3 & 1)
            if dtype == gl.float16:
                if warp < 2:
                    copies.scale_key(
                        at + _KEYS, at + _RECORD + records.POWERS - record.KEY_POWERS, 32 * warp + ptx.lane()
                    )
                ptx.do("bar.sync 1, $1;", ",r", (32 * warps,))
            k = mma.locate(at + _KEYS)
            y = mma.with_rows(rounded, k)
            ptx.pin()
            read = load_vector(at + _RECORD + records.READ, 64)
            z = mma.with_lower(_operand(mma.finish(y, 0) * read, gl.float16), mma.locate(at + _RECORD))
            ptx.pin()
            erase = load_vector(at + _RECORD + records.ERASE, 64)
            write = load_vector(at + _RECORD + records.WRITE, 64) * later
            later *= ptx.load_shared(at + _RECORD + records.DECAY)
            z = mma.finish(z, 0)
            if dtype == gl.float16:  # N is held in units of the largest weight so far
                larger = gl.maximum(gl.max(gl.max(write, 1), 0), unit)
                n, write, unit = n * gl.div_rn(unit, larger), write * gl.div_rn(1.0, larger), larger
            p = mma.with_columns(_operand(z * erase, dtype), k, p)
            ptx.pin()
            n = mma.with_columns(_operand(z * write, dtype), mma.locate(at + _VALUES), n)
            ptx.pin()
            if warp == (t & warps - 1):
                _request(t + _DEPTH - 2, segment)
            p, n = mma.finish(p, 0), mma.finish(n, 0)
            ptx.arrive(_barrier(_RELEASED, t))

        pointers = own_rows(maps + (number.to(gl.int64) * v_heads + head) * (128 * 256) + half * (64 * 256), 256, 128)
        ptx.store_global(pointers, n * (unit * (1 / (LIFT * LIFT))), True)
        ptx.store_global(pointers + 128, p * (later * (1 / LIFT)), True)
