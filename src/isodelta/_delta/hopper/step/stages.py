"""A block's shared memory, and the forward's stages cut down to the rows that a step needs.

A strip is 16 rows of the tile. `strips` are the first that has new rows, and the one after the last.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import chain, fragments, mma, prepare, ptx, record
from isodelta._delta.hopper.copies import PerToken
from isodelta._delta.hopper.fragments import (
    MATRIX,
    beside,
    blend,
    halves,
    load_transposed,
    load_vector,
    narrow,
    store_block,
)
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import requests, rows, spans, stored
from isodelta._delta.hopper.step.requests import Job

# In bytes. BLOCKS is `inverse`'s.
KEYS, QUERIES, VALUES = spans.KEYS, spans.QUERIES, spans.VALUES
BLOCKS, RECORD = (gl.constexpr(i * MATRIX.value) for i in (6, 7))
GATES = gl.constexpr(RECORD.value + record.SIZE.value)
JOB = gl.constexpr(GATES.value + 512)
VECTORS = gl.constexpr(JOB.value + requests.JOB_SIZE)
SHARED = VECTORS.value + prepare.VECTORS_SIZE.value


@gluon.jit
def recall() -> Job:
    return requests.recall(shared(JOB))


@gluon.jit
def settled(x: gl.tensor) -> gl.tensor:
    """Computed here. The compilers would put it off until its use, and hold on to its fp32 inputs."""
    x = gl.inline_asm_elementwise("// $0", "=r,0", [x], x.dtype, False, 2)
    ptx.pin()
    return x


@gluon.jit
def extent(job: Job, base: gl.tensor) -> gl.tuple:
    """The strips of the tile that begins at `base`, and whether it is folded."""
    strips = ptx.uniform(gl.maximum(job.start - base, 0) >> 4), ptx.uniform(gl.minimum(job.stop - base + 15 >> 4, 4))
    folds = ptx.uniform((base + 64 <= gl.maximum(job.stop - 1, job.folded)).to(gl.int32)) != 0
    return strips, folds


@gluon.jit
def solve(p: gl.tensor, row_scales: gl.tuple, strips: gl.tuple, folds: gl.tensor, dtype: gl.constexpr) -> None:
    """The new strips of `readout`'s rows, and `update` if the tile is folded."""
    warp, vectors, blocks, at = ptx.warp(), shared(VECTORS), shared(BLOCKS), shared(RECORD)
    if (warp >= strips[0]) & (warp < strips[1]):
        for own in gl.static_range(4):
            if warp == own:
                readout = prepare.solve(blocks, gl.to_tensor(own), p, row_scales, vectors, dtype, own + 1)[1]
                for _ in gl.static_range(3 - own):
                    readout += (gl.zeros_like(readout[0]),)
                record.store_matrix(at, record.READOUT, readout)
        ptx.fence_copy_engine()
    if folds:
        record.store_matrix(at, record.UPDATE, prepare.solve(blocks, warp, p, row_scales, vectors, dtype)[0])
        ptx.fence_copy_engine()


@gluon.jit
def residuals(s: gl.tuple, part: gl.constexpr) -> gl.tuple:
    """Both halves of R for 32 tokens."""
    keys = mma.locate(shared(KEYS) + 4096 * part)
    r: gl.tuple = ()
    sk = mma.with_strip(s[0], keys, 2), mma.with_strip(s[1], keys, 2)
    ptx.pin()
    k_scale = load_vector(shared(RECORD) + record.K_SCALE + 128 * part, 32)
    for half in gl.static_range(2):
        v = halves(load_transposed(shared(VALUES) + half * MATRIX, s[0].dtype))[part]
        r += (settled(chain.residual(mma.finish(sk[half], 1 - half), k_scale, v, v.dtype)),)
    return r


@gluon.jit
def _route_output(out: PerToken, job: Job, base: gl.tensor, strip: gl.tensor) -> gl.tuple:
    """Whence, whither and whether this thread's piece of the strip moves."""
    thread = ptx.thread_here()
    row, piece = 16 * strip + (thread >> 1 & 15), (thread >> 4 & 6) + (thread & 1)
    target = job.out + 2 * (base + row - job.start) * out.token_stride + 16 * piece
    return shared(VALUES) + rows.in_tile(row, piece), target, (base + row >= job.start) & (base + row < job.stop)


@gluon.jit
def _store_output(route: gl.tuple, strip: gl.tensor, o: gl.tuple, dtype: gl.constexpr) -> None:
    """By way of V's place, where each warp overwrites only what it has read itself."""
    for half in gl.static_range(2):
        address = fragments.transposed_at(shared(VALUES) + half * MATRIX, strip, fragments.own_block())
        store_block(address, narrow(o[half], dtype), True)
    ptx.sync_warp()
    text: gl.constexpr = """{ .reg .b32 x<8>;
        ld.shared.v4.b32 {x0, x1, x2, x3}, [$1]; ld.shared.v4.b32 {x4, x5, x6, x7}, [$1 + $4];
        @$3 st.global.v4.b32 [$2], {x0, x1, x2, x3}; @$3 st.global.v4.b32 [$2 + 128], {x4, x5, x6, x7}; }"""
    ptx.do(text, ",r,l,b,n", (route[0], route[1], route[2], MATRIX))


@gluon.jit
def output(s: gl.tuple, r: gl.tuple, strip: gl.tensor, folds: gl.tensor, out: PerToken, base: gl.tensor) -> None:
    """Both halves of O^T for 16 tokens. R reaches to the end of their 32. Most blocks end here."""
    queries = mma.locate(shared(QUERIES) + 2048 * strip)
    low, high = mma.with_strip(s[0], queries), mma.with_strip(s[1], queries)
    ptx.pin()
    q_scale, job = load_vector(shared(RECORD) + record.Q_SCALE + 64 * strip, 16), recall()
    route = _route_output(out, job, base, strip)
    done = (base + 16 * strip + 16 >= job.stop) & (job.crowded == 0) & (not folds)
    ptx.pin()
    readout = shared(RECORD) + record.panel(record.READOUT, r[0].shape[1] // 64, 0)
    readout = mma.locate(readout + 2 * record.EIGHT_ROWS * (strip & 1))
    low, high = mma.finish(low, 0) * q_scale, mma.finish(high, 0) * q_scale
    low, high = mma.with_triangle_strip(r[0], readout, low), mma.with_triangle_strip(r[1], readout, high)
    _store_output(route, strip, (mma.finish(low, 0), mma.finish(high, 0)), r[0].dtype)
    if ptx.uniform(done.to(gl.int32)) != 0:  # each jump over the code below would wait for an instruction's fetch
        ptx.do("exit;")


@gluon.jit
def fold(r: gl.tuple, base: gl.tensor) -> None:
    """Take the fp32 state to the tile's end."""
    dtype: gl.constexpr = r[0].dtype
    for half in range(2):
        u = mma.with_triangle(blend(half == 0, r[0], r[1]), mma.locate(shared(RECORD)), record.UPDATE, None)
        u = narrow(mma.finish(u, 0), dtype)
        state = stored.load(recall().state, half, dtype)
        state *= ptx.load_shared(shared(RECORD) + record.DECAY)
        state = mma.finish(mma.with_columns(u, mma.locate(shared(KEYS)), state), 0)
        stored.keep_folded(recall(), base, half, state, dtype)


@gluon.jit
def run_chain(s: gl.tuple, strips: gl.tuple, folds: gl.tensor, out: PerToken, base: gl.tensor) -> None:
    """From the rounded state to the outputs, and the fold."""
    r = residuals(s, 0)
    for strip in range(strips[0], gl.minimum(strips[1], 2)):
        output(s, r, strip, folds, out, base)
    if strips[1] > 2:
        later = residuals(s, 1)
        whole = beside(r[0], later[0]), beside(r[1], later[1])
        for strip in range(gl.maximum(strips[0], 2), strips[1]):
            output(s, whole, strip, folds, out, base)
        if folds:
            fold(whole, base)
            ptx.sync_warpgroup()
