"""The step kernel. A block is one warpgroup, and takes one sequence for one value head.

It rebuilds the open tile from the slot's rows and the new tokens, and runs the forward's stages on it. No row's result
depends on a later row, so the outputs have the forward's bits. Only a full tile needs the fp32 state. Three blocks share
an SM and hide each other's waits, and each asks L2 for the slot of a block that starts a little later.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import chain, copies, inverse, mma, prepare, ptx, record
from isodelta._delta.hopper.copies import Gates, PerToken
from isodelta._delta.hopper.fragments import MATRIX, blend, halves, load_transposed, load_vector, narrow, store_block
from isodelta._delta.hopper.fragments import _transposed_strip as transposed_strip
from isodelta._delta.hopper.schedule import Batch
from isodelta._delta.hopper.step import requests, rows, stored
from isodelta._delta.hopper.step.prefetch import Lookahead, prefetch
from isodelta._delta.hopper.step.requests import Job, Requests, Tokens
from isodelta._delta.hopper.step.spans import Spans
from isodelta._delta.hopper.step.stored import Place, Storage

WARPS, RESIDENT = 4, 3

# Shared memory, in bytes.
_KEYS, _QUERIES, _VALUES, _BLOCKS, _RECORD = (gl.constexpr(i * MATRIX.value) for i in (0, 2, 4, 6, 7))
_GATES = gl.constexpr(_RECORD.value + record.SIZE.value)
_VECTORS = gl.constexpr(_GATES.value + 512)
_JOB = gl.constexpr(_VECTORS.value + prepare.VECTORS_SIZE.value)
SHARED = _JOB.value + requests.JOB_SIZE


@gluon.jit
def _at(offset: gl.constexpr) -> gl.tensor:
    return ptx.read("global_smem") + offset


@gluon.jit
def _score(scale: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr) -> gl.tuple:
    """The first part of prepare. Returns what `_solve` takes."""
    vectors = _at(_VECTORS)
    scores, row_scales, scales = prepare.score(_at(_KEYS), _at(_QUERIES), _at(_GATES), vectors, scale, dtype, NORMALIZE)
    prepare.store_scales(_at(_RECORD), scales, dtype)
    n, p = prepare.weigh(scores, vectors)
    p = _settled(p)
    inverse.store(_at(_BLOCKS), n)
    ptx.sync_warpgroup()
    if dtype == gl.float16 and ptx.warp() < 2:
        copies.scale_key(_at(_KEYS), _at(_RECORD), ptx.thread_here())
    return p, row_scales


@gluon.jit
def _settled(x: gl.tensor) -> gl.tensor:
    """Computed here. The compilers would put it off until its use, and hold on to its fp32 inputs."""
    x = gl.inline_asm_elementwise("// $0", "=r,0", [x], x.dtype, False, 2)
    ptx.pin()
    return x


@gluon.jit
def _solve(scored: gl.tuple, UPDATE: gl.constexpr, dtype: gl.constexpr) -> None:
    """This warp's rows of `readout`, and of `update` if that is wanted."""
    update, readout = prepare.solve(_at(_BLOCKS), ptx.warp(), scored[0], scored[1], _at(_VECTORS), dtype)
    if UPDATE:
        record.store_matrix(_at(_RECORD), record.UPDATE, update)
    record.store_matrix(_at(_RECORD), record.READOUT, readout)


@gluon.jit
def _residual(s: gl.tensor, half: gl.constexpr) -> gl.tensor:
    sk = mma.with_rows(s, mma.locate(_at(_KEYS)))
    ptx.pin()
    v, k_scale = load_transposed(_at(_VALUES) + half * MATRIX, s.dtype), load_vector(_at(_RECORD) + record.K_SCALE, 64)
    return _settled(chain._residual(mma.finish(sk, 0), k_scale, v, s.dtype))


@gluon.jit
def _read_out(r: gl.tuple, readout: gl.tensor, o: gl.tuple, part: gl.constexpr) -> gl.tuple:
    """Add the share of 32 rows of R to both halves of O."""
    panels = mma.locate(readout + 2 * part * record.PANEL)
    low = mma.with_triangle_strip(halves(r[0])[part], panels, o[0])
    high = mma.with_triangle_strip(halves(r[1])[part], panels, o[1])
    return mma.finish(low, 0), mma.finish(high, 0)


@gluon.jit
def _output(s: gl.tuple, r: gl.tuple, strip: gl.tensor) -> gl.tuple:
    """Both halves of O^T for 16 tokens."""
    queries = mma.locate(_at(_QUERIES) + 2048 * strip)
    low, high = mma.with_strip(s[0], queries), mma.with_strip(s[1], queries)
    ptx.pin()
    q_scale = load_vector(_at(_RECORD) + record.Q_SCALE + 64 * strip, 16)
    readout = _at(_RECORD) + record.panel(record.READOUT, 0, 0) + record.PANEL * (strip & 2)
    readout += 2 * record.EIGHT_ROWS * (strip & 1)
    o = _read_out(r, readout, (mma.finish(low, 0) * q_scale, mma.finish(high, 0) * q_scale), 0)
    if strip >= 2:
        o = _read_out(r, readout, o, 1)
    return o


@gluon.jit
def _store_output(out: PerToken, base: gl.tensor, strip: gl.tensor, o: gl.tuple) -> None:
    """By way of V's place, where each warp overwrites only what it has read itself."""
    for half in gl.static_range(2):
        address = transposed_strip(_at(_VALUES) + half * MATRIX, strip)
        store_block(address, narrow(o[half], out.pointer.dtype.element_ty), True)
    ptx.sync_warp()
    job, thread = requests.recall(_at(_JOB)), ptx.thread_here()
    row, piece = 16 * strip + (thread >> 1 & 15), (thread >> 4 & 6) + (thread & 1)
    if (base + row >= job.start) & (base + row < job.stop):
        text: gl.constexpr = """{ .reg .b32 x<8>;
            ld.shared.v4.b32 {x0, x1, x2, x3}, [$1]; ld.shared.v4.b32 {x4, x5, x6, x7}, [$1 + $3];
            st.global.v4.b32 [$2], {x0, x1, x2, x3}; st.global.v4.b32 [$2 + 128], {x4, x5, x6, x7}; }"""
        target = job.out + 2 * (base + row) * out.token_stride + 16 * piece
        ptx.do(text, ",r,l,n", (_at(_VALUES) + rows.in_tile(row, piece), target, MATRIX))


@gluon.jit
def _state_at(job: Job, position: gl.tensor, stack: Place) -> Place:
    """The slot's state follows only as far as the tokens are committed."""
    return _either(position <= job.folded, stored.in_slot(job.state), stack)


@gluon.jit
def _either(condition: gl.tensor, a: Place, b: Place) -> Place:
    return Place(gl.where(condition, a.address, b.address), gl.where(condition, a.stride, b.stride))


@gluon.jit
def _fold(r: gl.tuple, base: gl.tensor, stack: Place) -> None:
    """Take the fp32 state to the tile's end."""
    dtype: gl.constexpr = r[0].dtype
    for half in range(2):
        u = mma.with_triangle(blend(half == 0, r[0], r[1]), mma.locate(_at(_RECORD)), record.UPDATE, None)
        u = narrow(mma.finish(u, 0), dtype)
        state = stored.load(_state_at(requests.recall(_at(_JOB)), base, stack), half, dtype)
        state *= ptx.load_shared(_at(_RECORD) + record.DECAY)
        state = mma.finish(mma.with_columns(u, mma.locate(_at(_KEYS)), state), 0)
        job = requests.recall(_at(_JOB))
        for i in range(1 + (base + 64 == job.snapshot)):
            place = _either(i == 0, _state_at(job, base + 64, stack), stored.in_slot(job.snapshot_state))
            stored.store(place, half, state, dtype)


@gluon.jit
def _replay(
    base: gl.tensor, tokens: Tokens, gates: Gates, storage: Storage, scale: gl.tensor, NORMALIZE: gl.constexpr
) -> None:
    """The tile that begins at `base`."""
    dtype: gl.constexpr = tokens.out.pointer.dtype.element_ty
    job, stack = requests.recall(_at(_JOB)), stored.on_stack()
    rows.gather((_at(_KEYS), _at(_QUERIES), _at(_VALUES)), tokens, job, storage, base)
    if ptx.warp() == 3:
        rows.gather_gates(_at(_GATES), gates, job, storage, base)
    strips = ptx.uniform(gl.maximum(job.start - base, 0) >> 4), ptx.uniform(gl.minimum(job.stop - base + 15 >> 4, 4))
    folds = ptx.uniform((base + 64 <= gl.maximum(job.stop - 1, job.folded)).to(gl.int32)) != 0
    ptx.do("cp.async.wait_all;")
    ptx.fence_copy_engine()
    ptx.sync_warpgroup()

    scored = _score(scale, dtype, NORMALIZE)
    if folds:
        _solve(scored, True, dtype)
    source = _state_at(requests.recall(_at(_JOB)), base, stack)
    s = stored.load_rounded(source, dtype)
    if (not folds) & (ptx.warp() >= strips[0]) & (ptx.warp() < strips[1]):
        _solve(scored, False, dtype)
    ptx.fence_copy_engine()
    ptx.sync_warpgroup()
    r = _residual(s[0], 0), _residual(s[1], 1)
    for strip in range(strips[0], strips[1]):
        _store_output(tokens.out, base, strip, _output(s, r, strip))
    if folds:
        _fold(r, base, stack)
        ptx.sync_warpgroup()


@gluon.jit
def gated_delta_step(
    tokens: Tokens,
    gates: Gates,
    batch: Batch,
    asked: Requests,
    storage: Storage,
    ahead: Lookahead,
    long: Spans,
    scale: gl.tensor,
    NORMALIZE: gl.constexpr,
) -> None:
    """The grid is the value heads, by the sequences on two axes. A packed batch has one more, first, for its margins."""
    ptx.declare_shared()
    warp, sequence = ptx.warp(), gl.program_id(2) * gl.num_programs(1) + gl.program_id(1) - (batch.offsets is not None)
    if (warp == 1) & (sequence >= 0) & (sequence < ahead.first):
        prefetch(asked, storage, ahead, sequence, batch.sequences)
    ptx.do("griddepcontrol.wait; griddepcontrol.launch_dependents;")

    if batch.offsets is not None and sequence < 0:
        if warp == 0:
            requests.close_batch(tokens.out, batch, long)
    elif sequence < batch.sequences:
        later = sequence + ahead.distance
        if warp == 0:
            requests.admit(_at(_JOB), sequence, tokens, batch, asked, storage, long)
        elif (warp == 1) & (later >= ahead.first) & (later < batch.sequences) & (ahead.distance > 0):
            prefetch(asked, storage, ahead, later, batch.sequences)
        ptx.sync_warpgroup()
        for base in tl.range(0, ptx.uniform(requests.recall(_at(_JOB)).stop), 64, disable_licm=True):
            _replay(base, tokens, gates, storage, scale, NORMALIZE)
        rows.keep(tokens, gates, requests.recall(_at(_JOB)), storage)
