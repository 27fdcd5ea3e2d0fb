"""The kernel that runs the chains, on states held as V x K. Each of a block's first two warpgroups takes 64 columns of
N or M, or for a halved job only one works. A warp of the third takes the jobs and feeds them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import chain, copies, mma, ptx, record
from isodelta._delta.hopper.fragments import BLOCK, MATRIX, cut, glue, indices, load_transposed, load_vector, narrow
from isodelta._delta.hopper.maps import jobs, records
from isodelta._delta.hopper.maps.jobs import BOTH, Job
from isodelta._delta.hopper.maps.reach import Spans
from isodelta._delta.hopper.maps.records import BLOCK_SIZE, load_tile
from isodelta._delta.hopper.schedule import Tile

_LIFT = gl.constexpr(16.0)  # M is held times this, to keep it from fp16's subnormal numbers
_DEPTH = gl.constexpr(5)  # tiles in shared memory
_KEYS, _VALUES, _UPDATE, _STAGE = (gl.constexpr(i * MATRIX.value) for i in (0, 2, 4, 5))
_SCALES, _TICKET = gl.constexpr(_UPDATE.value + 12 * BLOCK_SIZE.value), gl.constexpr(_STAGE.value - 4)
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
def _request(t: gl.tensor, job: Job, tile: Tile, prepared: gl.tensor, group: gl.tensor) -> None:
    at, loaded, halves = _stage(t), _barrier(_LOADED, t), gl.where(job.of_m != 0, 0, 1 + (job.half >> 1))
    ptx.expect(loaded, (2 + halves) * MATRIX + records.SIZE)
    load_tile(at + _KEYS, copies.tensor_map(0, "gated_delta_compose"), tile, tile.head // group, loaded)
    ptx.load_bytes(at + _UPDATE, prepared, 2 * BLOCK_SIZE, loaded)  # around the two zero blocks
    ptx.load_bytes(at + _UPDATE + 3 * BLOCK_SIZE, prepared + 2 * BLOCK_SIZE, 7 * BLOCK_SIZE, loaded)
    ptx.load_bytes(at + _UPDATE + 11 * BLOCK_SIZE, prepared + 9 * BLOCK_SIZE, records.SIZE - 9 * BLOCK_SIZE, loaded)
    for i in gl.static_range(2):
        if i < halves:
            place = copies.coordinates(tile, tile.head, (job.half & 1) + i)
            ptx.load_box(at + _VALUES + i * MATRIX, copies.tensor_map(1, "gated_delta_compose"), place, loaded, 0)


@gluon.jit
def _feed(job_list: gl.tensor, scratch: gl.tensor, v_heads: gl.tensor, group: gl.tensor, free: gl.tensor) -> None:
    """After the last job comes a stage with nothing but a negative ticket.

    A block that should find a `free` SM at once has its first ticket. One that comes late takes what is left.
    """
    t, ticket, count = 0, gl.program_id(0), ptx.uniform(gl.load(job_list + 1))
    if ticket >= free:
        ticket = ptx.draw_ticket(job_list)
    while ticket < count:
        job = jobs.read(job_list, ticket)
        end = (job.length + 63) >> 6
        for number in range(end - job.tiles, end):
            tile = Tile(0, job.head, job.start + 64 * number, gl.minimum(job.length - 64 * number, 64), False)
            prepared = scratch + ((job.first + number).to(gl.int64) * v_heads + job.head) * records.SIZE
            _hand_out(t, ticket)
            _request(t, job, tile, prepared, group)
            t += 1
        ticket = ptx.draw_ticket(job_list)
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


@gluon.constexpr_function
def _gathering(dtype: gl.dtype) -> str:
    """PTX with a branch for each warp, since each has the diagonal in another strip.

    The operands are the strips of M and of its rounded form, and the diagonal; all those again; the warp; and which of
    a lane's two columns, if any, is on the diagonal.
    """
    narrowing = "cvt.rn.f16x2.f32" if dtype == gl.float16 else "cvt.rn.bf16x2.f32"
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
    operands = cut(p) + cut(narrow(p, dtype)) + (diagonal, strip, (lane >> 2) - 2 * (lane & 3))
    found = gl.inline_asm_elementwise(
        _gathering(dtype), _GATHERING, operands, (gl.float32,) * 8 + (dtype.value,) * 8 + (gl.float32,), False, 8
    )
    return glue(found[:8]), found[16], glue(found[8:16])


@gluon.jit
def _load_ahead(t: gl.tensor, fresh: gl.tensor, job: Job, dtype: gl.constexpr, OF_M: gl.constexpr) -> gl.tuple:
    """As in `chain`. fp16 keys first get their powers of two, once."""
    at, thread = _stage(t), ptx.read("%tid.x")
    _wait(_LOADED, t)
    if dtype == gl.float16:
        if fresh & (thread < 64):
            copies.scale_key(at + _KEYS, at + _SCALES + records.POWERS - record.KEY_POWERS, thread)
        ptx.sync_warpgroup(gl.where(job.half == BOTH, 8, 4))
    decay = ptx.load_shared(ptx.opaque_add(at + _SCALES + records.DECAY, 4 * (thread & 15)))
    v = decay if OF_M else load_transposed(at + _VALUES + (thread >> 7) * MATRIX, dtype)
    return v, decay, load_vector(at + _SCALES + records.K_SCALE, 64)


@gluon.jit
def _run_chain(job: Job, begin: gl.tensor, dtype: gl.constexpr, OF_M: gl.constexpr) -> gl.tensor:
    end, strip = begin + job.tiles, 4 * (job.half & 1) + ptx.warp()
    state, diagonal = gl.zeros([64, 128], gl.float32, BLOCK), gl.full([64, 16], _LIFT, gl.float32, BLOCK)
    v, decay, k_scale = _load_ahead(begin, True, job, dtype, OF_M)
    for t in range(begin, end):
        k, update = mma.locate(_stage(t) + _KEYS), mma.locate(_stage(t) + _UPDATE)
        if OF_M:
            state, diagonal, s = _round(state, diagonal, strip, dtype)
            diagonal *= decay
        else:
            s = narrow(state, dtype)
        sk = mma.with_rows(s, k)
        ptx.pin()
        state = chain.decayed(state, decay)
        sk = mma.finish(sk, 0)
        r = narrow(sk * k_scale, dtype) if OF_M else chain.residual(sk, k_scale, v, dtype)
        u = mma.finish(mma.with_triangle(r, update, record.UPDATE, None), 0)
        state = mma.with_columns(narrow(u, dtype), k, state)
        ptx.pin()
        v, decay, k_scale = _load_ahead(gl.minimum(t + 1, end - 1), t + 1 < end, job, dtype, OF_M)
        state = mma.finish(state, 0)
        ptx.arrive(_barrier(_RELEASED, t))
    if OF_M:
        thread = ptx.thread_here()
        row, column = indices(128)
        excess = 16 * strip + (thread >> 2 & 7) - 2 * (thread & 3)  # of a thread's first row over its first column
        state = gl.where(excess == (column & ~6) - (row & 8), state + glue((diagonal,) * 8), state) * (1 / _LIFT)
    return state


@gluon.jit
def _store(map_at: gl.tensor, job: Job, state: gl.tensor) -> None:
    thread = ptx.thread_here()
    value, key = indices(128)
    map_at += 64 * (job.half & 1) + 16 * (thread >> 5) + (thread >> 2 & 7) + 512 * (thread & 3)
    ptx.store_global(map_at + ((value & 8) + 256 * (key & ~6)), state, False)


@gluon.jit
def _work(warp: gl.tensor, job_list: gl.tensor, maps: gl.tensor, v_heads: gl.tensor, dtype: gl.constexpr) -> None:
    begin = 0
    ticket = _ticket(begin)
    while ticket >= 0:
        job, begin = jobs.read(job_list, ticket), ptx.uniform(begin)
        own = maps + (job.number.to(gl.int64) * v_heads + job.head) * (128 * 256)
        if (job.half != BOTH) & (warp >= 4):
            for t in range(begin, begin + job.tiles):
                _wait(_LOADED, t)
                ptx.arrive(_barrier(_RELEASED, t))
        elif job.of_m != 0:
            _store(own + 128, job, _run_chain(job, begin, dtype, True))
        else:
            if 64 * job.tiles < job.length:
                _store(own + 128, job, gl.zeros([64, 128], gl.float32, BLOCK))
            _store(own, job, _run_chain(job, begin, dtype, False))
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
    free: gl.tensor,
    follows: gl.tensor,
) -> None:
    """There is a block for each SM. If it `follows` a forward, that has waited for the records, and may still run."""
    warp = ptx.warp()
    ptx.declare_shared()
    if warp < 8:
        ptx.init_barrier(_barrier(_LOADED, warp), 1)
        ptx.init_barrier(_barrier(_RELEASED, warp), 8)
    for name in gl.static_range(2):
        ptx.do("prefetch.tensormap [$1];", ",l", (copies.tensor_map(name, "gated_delta_compose"),))
    for t in range(_DEPTH):  # the blocks above the diagonal stay zero
        ptx.do("st.shared.v4.b32 [$1], {0, 0, 0, 0};", ",r", (_stage(t) + _UPDATE + 16 * ptx.read("%tid.x"),))
    ptx.fence_copy_engine()
    ptx.do("bar.sync 2, 512;")
    if follows == 0:
        ptx.do("griddepcontrol.wait;")
    ptx.do("griddepcontrol.launch_dependents;")
    if warp < 8:
        ptx.take_registers(216)
        _work(warp, job_list, maps, spans.v_heads, scratch.dtype.element_ty)
    else:
        ptx.yield_registers(40)
        if warp == 8:
            _feed(job_list, scratch.to(gl.int64), spans.v_heads, group, free)
            if gl.program_id(0) == 0:  # the next kernel waits for this one alone
                ptx.do("griddepcontrol.wait;")
