"""The kernel that composes a segment's tiles. Each of a block's first two warpgroups takes 64 rows of P and N, or for a
halved job only one works. A warp of the third takes the jobs and feeds them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import copies, mma, ptx, record
from isodelta._delta.hopper.fragments import BLOCK, MATRIX, cut, glue, indices, load_vector, narrow
from isodelta._delta.hopper.maps import jobs, records
from isodelta._delta.hopper.maps.jobs import BOTH, Job
from isodelta._delta.hopper.maps.reach import Spans, follow
from isodelta._delta.hopper.maps.records import BLOCK_SIZE, LIFT, load_tile
from isodelta._delta.hopper.maps.scan import own_rows
from isodelta._delta.hopper.schedule import Tile

_DEPTH = gl.constexpr(5)  # tiles in shared memory
_KEYS, _VALUES, _INVERSE, _STAGE = (gl.constexpr(i * MATRIX.value) for i in (0, 2, 4, 5))
_SCALES, _TICKET = gl.constexpr(_INVERSE.value + 12 * BLOCK_SIZE.value), gl.constexpr(_STAGE.value - 4)
_LOADED, _RELEASED, SHARED = (gl.constexpr(_DEPTH.value * _STAGE.value + 64 * i) for i in range(3))  # rings of 8
_GATHERING = gl.constexpr(",".join(["=f"] * 64 + ["=r"] * 32 + ["=f"] * 8 + [*map(str, range(104))] + ["r"] * 16))


@gluon.jit
def _stage(t: gl.tensor) -> gl.tensor:
    return ptx.read("global_smem") + ptx.remainder(t, _DEPTH) * _STAGE


@gluon.jit
def _barrier(ring: gl.constexpr, t: gl.tensor) -> gl.tensor:
    return ptx.read("global_smem") + ring + 8 * (t & 7)


@gluon.jit
def _wait(ring: gl.constexpr, t: gl.tensor) -> None:
    ptx.wait(_barrier(ring, t), t >> 3 & 1)


@gluon.jit
def _request(t: gl.tensor, tile: Tile, prepared: gl.tensor, group: gl.tensor) -> None:
    at, loaded = _stage(t), _barrier(_LOADED, t)
    ptx.expect(loaded, 4 * MATRIX + records.SIZE)
    load_tile(at + _KEYS, copies.tensor_map(0, "gated_delta_compose"), tile, tile.head // group, loaded)
    ptx.load_bytes(at + _INVERSE, prepared, BLOCK_SIZE, loaded)  # around the two zero blocks that the product reads
    ptx.load_bytes(at + _INVERSE + 2 * BLOCK_SIZE, prepared + BLOCK_SIZE, 5 * BLOCK_SIZE, loaded)
    ptx.load_bytes(at + _INVERSE + 8 * BLOCK_SIZE, prepared + 6 * BLOCK_SIZE, records.SIZE - 6 * BLOCK_SIZE, loaded)
    load_tile(at + _VALUES, copies.tensor_map(1, "gated_delta_compose"), tile, tile.head, loaded)


@gluon.jit
def _feed(job_list: gl.tensor, scratch: gl.tensor, v_heads: gl.tensor, group: gl.tensor) -> None:
    """Each segment from its end. After the last job comes a stage with nothing but a negative ticket."""
    t, ticket, count = 0, gl.program_id(0), ptx.uniform(gl.load(job_list + 1))
    while ticket < count:
        job = jobs.read(job_list, ticket)
        for i in range(job.tiles):
            number = ((job.length - 1) >> 6) - i
            tile = Tile(0, job.head, job.start + 64 * number, gl.minimum(job.length - 64 * number, 64), False)
            _hand_out(t, ticket)
            _request(t, tile, scratch + ((job.first + number).to(gl.int64) * v_heads + job.head) * records.SIZE, group)
            t += 1
        ticket = jobs.next_ticket(job_list)
    _hand_out(t, -1)
    ptx.arrive(_barrier(_LOADED, t))


@gluon.jit
def _hand_out(t: gl.tensor, ticket: gl.tensor) -> None:
    _wait(_RELEASED, t - _DEPTH)
    ptx.store_shared(_stage(t) + _TICKET, gl.to_tensor(ticket).to(gl.float32, bitcast=True))
    ptx.sync_warp()


@gluon.jit
def _ticket(t: gl.tensor) -> gl.tensor:
    _wait(_LOADED, t)
    return ptx.uniform(ptx.load_shared(_stage(t) + _TICKET).to(gl.int32, bitcast=True))


@gluon.jit
def _operand(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """P has no decay to damp its errors. If they ever outgrow fp16, an inf must not outlast `later`."""
    if dtype == gl.float16:
        return gl.inline_asm_elementwise("cvt.rn.satfinite.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, True, 2)
    else:
        return narrow(x, dtype)


@gluon.constexpr_function
def _gathering(dtype: gl.dtype) -> str:
    """PTX with a branch for each warp, since each has the diagonal in another strip.

    The operands are the strips of P and of its rounded form, and the diagonal; all those again; the warp; and which of
    a lane's two columns, if any, is on the diagonal.
    """
    narrowing = "cvt.rn.satfinite.f16x2.f32" if dtype == gl.float16 else "cvt.rn.bf16x2.f32"
    lines = ["{ .reg .pred even, odd; .reg .f32 a, b; setp.eq.s32 even, $216, 0; setp.eq.s32 odd, $216, 1;"]
    lines += ["cases: .branchtargets " + ", ".join(f"strip{j}" for j in range(8)) + "; brx.idx.uni $208, cases;"]
    for j in range(8):
        lines += [f"strip{j}:"]
        for corner in range(2):
            a, b, pair, d = 8 * j + 6 * corner, 8 * j + 6 * corner + 1, 64 + 4 * j + 3 * corner, 96 + 6 * corner
            lines += [
                f"@even add.rn.f32 ${d}, ${d}, ${a}; @odd add.rn.f32 ${d}, ${d}, ${b};",
                f"selp.f32 a, ${d}, ${a}, even; selp.f32 b, ${d}, ${b}, odd; {narrowing} ${pair}, b, a;",
                f"@even mov.f32 ${a}, 0f00000000; @odd mov.f32 ${b}, 0f00000000;",
            ]
        lines += ["bra.uni done;"]
    return "\n".join([*lines, "done: mov.f32 $97, $96; mov.f32 $103, $102; }"])


@gluon.jit
def _round(p: gl.tensor, diagonal: gl.tensor, strip: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """Moves what p has on its diagonal to `diagonal`, and rounds their sum.

    The tensor cores cut each term off at the sum's precision. On the diagonal all terms have one sign, so weak writes
    would erase too little: by 1% over a million tokens.
    """
    lane = ptx.lane()
    operands = cut(p) + cut(_operand(p, dtype)) + (diagonal, strip, (lane >> 2) - 2 * (lane & 3))
    types: gl.constexpr = (gl.float32,) * 8 + (dtype.value,) * 8 + (gl.float32,)
    found = gl.inline_asm_elementwise(_gathering(dtype), _GATHERING, operands, types, False, 8)
    return glue(found[:8]), found[16], glue(found[8:16])


@gluon.jit
def _scale_keys(at: gl.tensor, fresh: gl.tensor, job: Job, dtype: gl.constexpr) -> None:
    """fp16 keys get their powers of two, once."""
    if dtype == gl.float16:
        thread = ptx.read("%tid.x")
        if fresh & (thread < 64):
            copies.scale_key(at + _KEYS, at + _SCALES + records.POWERS - record.KEY_POWERS, thread)
        ptx.sync_warpgroup(gl.where(job.half == BOTH, 8, 4))


@gluon.jit
def _solve(rounded: gl.tensor, at: gl.tensor) -> gl.tuple:
    """Z and its scales for P, from P in 16 bits."""
    y = mma.with_rows(rounded, mma.locate(at + _KEYS))
    ptx.pin()
    read = load_vector(at + _SCALES + records.READ, 64)
    z = mma.with_lower(_operand(mma.finish(y, 0) * read, gl.float16), mma.locate(at + _INVERSE))
    ptx.pin()
    erase = load_vector(at + _SCALES + records.ERASE, 64)
    return mma.finish(z, 0), erase


@gluon.jit
def _compose(job: Job, begin: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """N, P and `later`."""
    end, strip = begin + job.tiles, 4 * (job.half & 1) + ptx.warp()
    p, n = gl.zeros([64, 128], gl.float32, BLOCK), gl.zeros([64, 128], gl.float32, BLOCK)
    p, diagonal, rounded = _round(p, gl.full([64, 16], LIFT, gl.float32, BLOCK), strip, dtype)
    later, unit = 1.0, 1e-30 if dtype == gl.float16 else 1.0
    _scale_keys(_stage(begin), True, job, dtype)
    z, erase = _solve(rounded, _stage(begin))
    for t in range(begin, end):
        following = gl.minimum(t + 1, end - 1)
        at, ahead = _stage(t), _stage(following)
        write = load_vector(at + _SCALES + records.WRITE, 64) * later
        later *= ptx.load_shared(at + _SCALES + records.DECAY)
        if dtype == gl.float16:  # N is held in units of the largest weight so far
            larger = gl.maximum(gl.max(gl.max(write, 1), 0), unit)
            n, write, unit = n * gl.div_rn(unit, larger), write * gl.div_rn(1.0, larger), larger
        p = mma.with_columns(_operand(z * erase, dtype), mma.locate(at + _KEYS), p)
        ptx.pin()
        n = mma.with_columns(_operand(z * write, dtype), mma.locate(at + _VALUES), n)
        ptx.pin()
        _wait(_LOADED, following)
        _scale_keys(ahead, following > t, job, dtype)
        p, diagonal, rounded = _round(mma.finish(p, 1), diagonal, strip, dtype)
        ptx.pin()
        n = mma.finish(n, 0)
        z, erase = _solve(rounded, ahead)
        ptx.arrive(_barrier(_RELEASED, t))
    thread = ptx.thread_here()
    row, column = indices(128)
    excess = 16 * strip + (thread >> 2 & 7) - 2 * (thread & 3)  # of a thread's first row over its first column
    p = gl.where(excess == (column & ~6) - (row & 8), glue((diagonal,) * 8), p)
    return n * (unit * (1 / (LIFT * LIFT))), p, later


@gluon.jit
def _work(warp: gl.tensor, job_list: gl.tensor, maps: gl.tensor, v_heads: gl.tensor, dtype: gl.constexpr) -> None:
    begin = 0
    ticket = _ticket(begin)
    while ticket >= 0:
        job = jobs.read(job_list, ticket)
        if (job.half == BOTH) | (warp < 4):
            n, p, later = _compose(job, begin, dtype)
            job = jobs.read(job_list, ticket)  # again, as the loop has no registers to spare
            row = (job.number.to(gl.int64) * v_heads + job.head) * 128 + 64 * (job.half & 1)
            pointers = own_rows(maps + 256 * row, 256, 128)
            ptx.store_global(pointers, n, True)
            ptx.store_global(pointers + 128, p * gl.where(64 * job.tiles < job.length, 0.0, later * (1 / LIFT)), True)
        else:
            for t in range(begin, begin + job.tiles):
                _wait(_LOADED, t)
                ptx.arrive(_barrier(_RELEASED, t))
        begin += job.tiles
        ticket = _ticket(begin)


@gluon.jit
def gated_delta_compose(
    k_map: gl.base_value,
    v_map: gl.base_value,
    scratch: gl.tensor,
    job_list: gl.tensor,
    maps: gl.tensor,
    spans: Spans,
    group: gl.tensor,
) -> None:
    """There is a block for each SM."""
    warp = ptx.warp()
    ptx.declare_shared()
    if warp < 8:
        ptx.init_barrier(_barrier(_LOADED, warp), 1)
        ptx.init_barrier(_barrier(_RELEASED, warp), 8)
    for name in gl.static_range(2):
        ptx.do("prefetch.tensormap [$1];", ",l", (copies.tensor_map(name, "gated_delta_compose"),))
    for t in range(_DEPTH):  # X's blocks above the diagonal stay zero
        ptx.do("st.shared.v4.b32 [$1], {0, 0, 0, 0};", ",r", (_stage(t) + _INVERSE + 16 * ptx.read("%tid.x"),))
    ptx.fence_copy_engine()
    ptx.do("bar.sync 2, 512;")
    follow()
    if warp < 8:
        ptx.take_registers(232)
        _work(warp, job_list, maps, spans.v_heads, scratch.dtype.element_ty)
    else:
        ptx.yield_registers(24)
        if warp == 8:
            _feed(job_list, scratch.to(gl.int64), spans.v_heads, group)
