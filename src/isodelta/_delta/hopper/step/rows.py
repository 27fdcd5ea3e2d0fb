"""Moving rows: from the slot and the call into a tile, and from the call into the slot.

Sixteen threads take a row of K, Q or V, so a block takes eight at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import copies, prepare, ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import MATRIX
from isodelta._delta.hopper.schedule import index
from isodelta._delta.hopper.step import requests
from isodelta._delta.hopper.step.requests import LAST, OTHER, THIS, Job, Tokens
from isodelta._delta.hopper.step.stored import Storage

_KEEP_GATES = gl.constexpr("@$2 st.global.v2.f32 [$1], {$3, $4};")


@gluon.jit
def wrap(row: gl.tensor, storage: Storage) -> gl.tensor:
    """For a row below twice the ring's size."""
    return gl.minimum(row.to(gl.uint32), (row - storage.rows).to(gl.uint32)).to(gl.int32)


@gluon.jit
def in_tile(row: gl.tensor, piece: gl.tensor) -> gl.tensor:
    """Where a row's 16 bytes lie in a 64 x 128 matrix."""
    return (piece >> 3) * MATRIX + 128 * row + 16 * ((piece ^ row) & 7)


@gluon.jit
def in_ring(job: Job, storage: Storage, position: gl.tensor) -> gl.tensor:
    """Where this thread's 16 bytes of a row lie, for a position within the ring's size."""
    return (256 * wrap(job.ring_row + position, storage) + 16 * (ptx.thread_here() & 15)).to(gl.uint32).to(gl.int64)


@gluon.jit
def in_call(tokens: Tokens, job: Job, name: gl.constexpr, position: gl.tensor) -> gl.tensor:
    """The same for q, k or v."""
    return job[6 + name] + 2 * (position - job.start) * tokens[name].token_stride + 16 * (ptx.thread_here() & 15)


@gluon.jit
def gather(at: gl.tuple, tokens: Tokens, job: Job, storage: Storage, base: gl.tensor, only: gl.tuple | None) -> None:
    """Start to copy the tile at `base` to the places of Q, K and V, with zeros up to the next multiple of 32 rows.

    For an image the zeros go to the end, and `only` says whether it has Q and whether it has K.

    Q gets only the new rows. No other row's result depends on the rest.
    """
    thread = ptx.thread_here()
    own, target = base + (thread >> 4), in_tile(thread >> 4, thread & 15)
    text: gl.constexpr = """{ .reg .pred blank; setp.ge.s32 blank, $5, $6;
        @$8 cp.async.cg.shared.global [$1], [$2], 16, blank; @$7 cp.async.cg.shared.global [$3], [$4], 16, blank; }"""
    old, last = job.start - own, job.stop - own
    for part in gl.static_range(0, 64, 32):
        if only is not None or part == 0 or base + part < job.stop:
            for i in gl.static_range(part, part + 32, 8):
                source = in_ring(job, storage, own + i)
                places = at[1] + target + 128 * i, job.k + source, at[2] + target + 128 * i, job.v + source
                wanted = (i < old) | (i >= last)
                flags = wanted, wanted if only is None else wanted & only[1]
                ptx.do(text, ",r,l,r,l,r,r,b,b", places + (gl.to_tensor(i), old) + flags)
    for position in range(gl.maximum(job.start, base) + (thread >> 4), gl.minimum(job.stop, base + 64), 8):
        ptx.keep_rolled()
        target = in_tile(position - base, thread & 15)
        for i in gl.static_range(3):
            if True if only is None or i == 2 else only[i]:
                operands = at[i] + target, in_call(tokens, job, i, position)
                ptx.do("cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", operands)


@gluon.jit
def _route_row(at: gl.tuple, job: Job, storage: Storage, base: gl.tensor, position: gl.tensor) -> gl.tuple:
    """Whence, whither and whether this thread's piece of a new row of K moves to the ring, and the same for V."""
    source, target = in_tile(position - base, ptx.thread_here() & 15), in_ring(job, storage, position)
    wanted = (job.crowded == 0) & (position < gl.minimum(job.stop, base + 64))
    return at[1] + source, job.k + target, wanted & (job.writer == THIS), at[2] + source, job.v + target, wanted


@gluon.jit
def _keep_row(route: gl.tuple) -> None:
    text: gl.constexpr = """{ .reg .b32 x<8>; mov.b64 {x0, x1}, 0; mov.b64 {x2, x3}, 0; mov.b64 {x4, x5}, 0;
        mov.b64 {x6, x7}, 0; @$3 ld.shared.v4.b32 {x0, x1, x2, x3}, [$1]; @$6 ld.shared.v4.b32 {x4, x5, x6, x7}, [$4];
        @$3 st.global.v4.b32 [$2], {x0, x1, x2, x3}; @$6 st.global.v4.b32 [$5], {x4, x5, x6, x7}; }"""
    ptx.do(text, ",r,l,b,r,l,b", route)


@gluon.jit
def await_and_keep(at: gl.tuple, job: Job, storage: Storage, base: gl.tensor) -> None:
    """Wait for `gather`, and keep the first eight new rows, whose addresses cost nothing meanwhile."""
    route = _route_row(at, job, storage, base, gl.maximum(job.start, base) + (ptx.thread_here() >> 4))
    ptx.pin()
    ptx.do("cp.async.wait_all;")
    ptx.fence_copy_engine()
    _keep_row(route)


@gluon.jit
def keep_gathered(at: gl.tuple, job: Job, storage: Storage, base: gl.tensor) -> None:
    """If the ring has room for them, add the tile's new rows after the first eight."""
    first = gl.maximum(job.start, base) + 8 + (ptx.thread_here() >> 4)
    for position in range(first, gl.minimum(job.stop, base + 64), 8):
        ptx.keep_rolled()
        _keep_row(_route_row(at, job, storage, base, position))


@gluon.jit
def _load_new_gates(gates: Gates, job: Job, position: gl.tensor) -> gl.tuple:
    new, token = (position >= job.start) & (position < job.end), position - job.start
    g = gl.load(job.new_g.to(gates.g.pointer.dtype) + token * gates.g.token_stride, new)
    return new, g, gl.load(job.new_beta.to(gates.beta.pointer.dtype) + token * gates.beta.token_stride, new)


@gluon.jit
def gather_with_gates(
    at: gl.tuple,
    gates_at: gl.tensor,
    tokens: Tokens,
    gates: Gates,
    job: Job,
    storage: Storage,
    base: gl.tensor,
    only: gl.tuple | None,
) -> None:
    """One warp's `gather`, which also brings the tile's gates, and adds the new ones to the ring if it has room."""
    text: gl.constexpr = "mov.b32 $0, 0; mov.b32 $1, 0; @$3 ld.global.cg.v2.f32 {$0, $1}, [$2];"
    places: gl.tuple = ()
    old: gl.tuple = ()
    loaded: gl.tuple = ()
    for i in gl.static_range(2):
        position = base + 2 * (ptx.thread_here() & 31) + i
        places += (job.gates + 8 * wrap(job.ring_row + position, storage),)
        operands = places[i], position < job.start
        old += (gl.inline_asm_elementwise(text, "=&f,=&f,l,b", operands, (gl.float32,) * 2, False, 1),)
        loaded += (_load_new_gates(gates, job, position),)
    a_log = None if gates.a_log is None else index(gates.a_log, gl.program_id(0))
    dt_bias = None if gates.dt_bias is None else index(gates.dt_bias, gl.program_id(0))
    ptx.pin()  # the gates have further to go, so they start first
    gather(at, tokens, job, storage, base, only)
    ptx.pin()
    both: gl.tuple = ()
    for i in gl.static_range(2):
        new = loaded[i][0]
        g, beta = copies.apply_gates(gates, loaded[i], a_log, dt_bias)
        both += ((gl.where(new, g, old[i][0]), gl.where(new, beta, old[i][1])),)
    prepare.store_gates(gates_at, both[0], both[1])
    await_and_keep(at, job, storage, base)  # its fence would wait for the stores below too
    for i in gl.static_range(2):
        operands = (places[i], loaded[i][0] & (job.crowded == 0)) + both[i]
        ptx.do(_KEEP_GATES, ",l,b,f,f", operands)


@gluon.jit
def _finishes_last(job: Job, storage: Storage) -> gl.tensor:
    """Whether all the other value heads of this key head have been here, and so have read its old rows."""
    text: gl.constexpr = """{ .reg .pred p; .reg .b32 seen; setp.eq.s32 p, $3, 0; mov.b32 seen, -1;
        @p atom.relaxed.gpu.global.inc.u32 seen, [$1], $2;
        setp.eq.s32 p, seen, $2; bar.red.popc.u32 $0, 0, p; }"""
    operands = job.k + (storage.spare_at - storage.k_at), storage.group - 1, ptx.thread_here()
    return gl.inline_asm_elementwise(text, "=r,l,r,r", operands, gl.int32, False, 1) != 0


@gluon.jit
def keep_rest(tokens: Tokens, gates: Gates, job: Job, storage: Storage) -> None:
    """If the ring had no room, put the new tokens of the open tile there, now that this block has read it.

    They pass through the first 48 KiB of shared memory. Gates with channels are left to the caller.
    """
    first, thread = gl.maximum(job.start, job.folded), ptx.thread_here()
    if (job.crowded != 0) & (first < job.end):
        ptx.sync_warpgroup()
        at = ptx.shared(0) + 16 * thread
        for position in range(first + (thread >> 4), job.end, 8):  # there are at most 95
            ptx.keep_rolled()
            for i in gl.static_range(2):
                operands = at + 2048 * i, in_call(tokens, job, 1 + i, position), (job.writer != OTHER) | (i == 1)
                ptx.do("@$3 cp.async.cg.shared.global [$1], [$2], 16;", ",r,l,b", operands)
            at += 4096
        if gates.channel_stride is None:
            loaded = _load_new_gates(gates, job, first + thread)
            a_log = None if gates.a_log is None else index(gates.a_log, gl.program_id(0))
            dt_bias = None if gates.dt_bias is None else index(gates.dt_bias, gl.program_id(0))
        ptx.sync_warp()
        keys = job.writer == THIS
        if job.writer == LAST:
            keys = _finishes_last(job, storage)

        ptx.do("cp.async.wait_all;")
        at, row = ptx.shared(0) + 16 * thread, requests.ring_row(job.ring_row + first + (thread >> 4), storage)
        for _ in range(first + (thread >> 4), job.end, 8):
            ptx.keep_rolled()
            target = in_ring(job, storage, row - job.ring_row)
            _keep_row((at, job.k + target, keys, at + 2048, job.v + target, gl.to_tensor(True)))
            at, row = at + 4096, wrap(row + 8, storage)
        if gates.channel_stride is None:
            place = job.gates + 8 * requests.ring_row(job.ring_row + first + thread, storage)
            ptx.do(_KEEP_GATES, ",l,b,f,f", (place, loaded[0]) + copies.apply_gates(gates, loaded, a_log, dt_bias))
