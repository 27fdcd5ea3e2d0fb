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
from isodelta._delta.hopper.fragments import MATRIX, beside, blend, halves, load_transposed, load_vector, narrow, store_block
from isodelta._delta.hopper.fragments import _transposed_strip as transposed_strip
from isodelta._delta.hopper.schedule import Batch
from isodelta._delta.hopper.step import requests, rows, stored
from isodelta._delta.hopper.step.prefetch import Lookahead, prefetch_rest, prefetch_rows, prefetch_state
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
def _settled(x: gl.tensor) -> gl.tensor:
    """Computed here. The compilers would put it off until its use, and hold on to its fp32 inputs."""
    x = gl.inline_asm_elementwise("// $0", "=r,0", [x], x.dtype, False, 2)
    ptx.pin()
    return x


@gluon.jit
def _solve(p: gl.tensor, row_scales: gl.tuple, strips: gl.tuple, folds: gl.tensor, dtype: gl.constexpr) -> None:
    """The new strips of `readout`'s rows, and `update` if the tile is folded."""
    warp, vectors, blocks, at = ptx.warp(), _at(_VECTORS), _at(_BLOCKS), _at(_RECORD)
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
    if dtype == gl.float16 and warp < 2:
        copies.scale_key(_at(_KEYS), at, ptx.thread_here())


@gluon.jit
def _residuals(s: gl.tuple, part: gl.constexpr) -> gl.tuple:
    """Both halves of R for 32 tokens."""
    keys, r = mma.locate(_at(_KEYS) + 4096 * part), ()
    sk = mma.with_strip(s[0], keys, 2), mma.with_strip(s[1], keys, 2)
    ptx.pin()
    k_scale = load_vector(_at(_RECORD) + record.K_SCALE + 128 * part, 32)
    for half in gl.static_range(2):
        v = halves(load_transposed(_at(_VALUES) + half * MATRIX, s[0].dtype))[part]
        r += (_settled(chain._residual(mma.finish(sk[half], 1 - half), k_scale, v, v.dtype)),)
    return r


@gluon.jit
def _output(s: gl.tuple, r: gl.tuple, strip: gl.tensor) -> gl.tuple:
    """Both halves of O^T for 16 tokens. R reaches to the end of their 32."""
    queries = mma.locate(_at(_QUERIES) + 2048 * strip)
    low, high = mma.with_strip(s[0], queries), mma.with_strip(s[1], queries)
    ptx.pin()
    q_scale = load_vector(_at(_RECORD) + record.Q_SCALE + 64 * strip, 16)
    readout = _at(_RECORD) + record.panel(record.READOUT, r[0].shape[1] // 64, 0)
    readout = mma.locate(readout + 2 * record.EIGHT_ROWS * (strip & 1))
    low, high = mma.finish(low, 0) * q_scale, mma.finish(high, 0) * q_scale
    low, high = mma.with_triangle_strip(r[0], readout, low), mma.with_triangle_strip(r[1], readout, high)
    return mma.finish(low, 0), mma.finish(high, 0)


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
        target = job.out + 2 * (base + row - job.start) * out.token_stride + 16 * piece
        ptx.do(text, ",r,l,n", (_at(_VALUES) + rows.in_tile(row, piece), target, MATRIX))


@gluon.jit
def _state_at(job: Job, position: gl.tensor) -> Place:
    """The slot's state follows only as far as the tokens are committed."""
    return _either(position <= job.folded, stored.in_slot(job.state), stored.on_stack())


@gluon.jit
def _either(condition: gl.tensor, a: Place, b: Place) -> Place:
    return Place(gl.where(condition, a.address, b.address), gl.where(condition, a.stride, b.stride))


@gluon.jit
def _fold(r: gl.tuple, base: gl.tensor) -> None:
    """Take the fp32 state to the tile's end."""
    dtype: gl.constexpr = r[0].dtype
    for half in range(2):
        u = mma.with_triangle(blend(half == 0, r[0], r[1]), mma.locate(_at(_RECORD)), record.UPDATE, None)
        u = narrow(mma.finish(u, 0), dtype)
        state = stored.load(_state_at(requests.recall(_at(_JOB)), base), half, dtype)
        state *= ptx.load_shared(_at(_RECORD) + record.DECAY)
        state = mma.finish(mma.with_columns(u, mma.locate(_at(_KEYS)), state), 0)
        job = requests.recall(_at(_JOB))
        for i in range(1 + (base + 64 == job.snapshot)):
            place = _either(i == 0, _state_at(job, base + 64), stored.in_slot(job.snapshot_state))
            stored.store(place, half, state, dtype)


@gluon.jit
def _replay(
    base: gl.tensor, tokens: Tokens, gates: Gates, storage: Storage, scale: gl.tensor, NORMALIZE: gl.constexpr
) -> None:
    """The tile that begins at `base`."""
    dtype: gl.constexpr = tokens.out.pointer.dtype.element_ty
    job, tile = requests.recall(_at(_JOB)), (_at(_QUERIES), _at(_KEYS), _at(_VALUES))
    if ptx.warp() == 3:
        rows.gather_with_gates(tile, _at(_GATES), tokens, gates, job, storage, base)
    else:
        rows.gather(tile, tokens, job, storage, base)
    rows.keep_gathered(tile, job, storage, base)
    strips = ptx.uniform(gl.maximum(job.start - base, 0) >> 4), ptx.uniform(gl.minimum(job.stop - base + 15 >> 4, 4))
    folds = ptx.uniform((base + 64 <= gl.maximum(job.stop - 1, job.folded)).to(gl.int32)) != 0
    if folds & (base == 0) & (ptx.warp() == 1):
        prefetch_rest(job.state, storage)
    ptx.sync_warpgroup()

    scores, row_scales, scales = prepare.score(tile[1], tile[0], _at(_GATES), _at(_VECTORS), scale, dtype, NORMALIZE)
    prepare.store_scales(_at(_RECORD), scales, dtype)
    n, p = prepare.weigh(scores, _at(_VECTORS))
    n, p = _settled(n), _settled(p)
    source = _state_at(requests.recall(_at(_JOB)), base)
    s = stored.load_rounded(source, 0, dtype), stored.load_rounded(source, 1, dtype)
    if ptx.warp() < strips[1]:
        inverse.store(_at(_BLOCKS), n)
    ptx.sync_warpgroup()
    _solve(p, row_scales, strips, folds, dtype)
    ptx.sync_warpgroup()

    r = _residuals(s, 0)
    for strip in range(strips[0], gl.minimum(strips[1], 2)):
        _store_output(tokens.out, base, strip, _output(s, r, strip))
    if strips[1] > 2:
        later = _residuals(s, 1)
        whole = beside(r[0], later[0]), beside(r[1], later[1])
        for strip in range(gl.maximum(strips[0], 2), strips[1]):
            _store_output(tokens.out, base, strip, _output(s, whole, strip))
        if folds:
            _fold(whole, base)
            ptx.sync_warpgroup()


@gluon.jit
def _follow() -> None:
    """Wait for the previous kernel's results, and let the next one start."""
    ptx.do("griddepcontrol.wait; griddepcontrol.launch_dependents;")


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
    stored.declare_stack()
    warp, sequence = ptx.warp(), gl.program_id(2) * gl.num_programs(1) + gl.program_id(1) - (batch.offsets is not None)
    if batch.offsets is not None and sequence < 0:
        _follow()
        if warp == 0:
            requests.close_batch(tokens.out, batch, long)
    elif sequence < batch.sequences:
        if warp == 0:
            guess = requests.peek_slot(asked, sequence, batch.sequences)
            home = stored.home(storage, guess, gl.program_id(0))
            if sequence < ahead.early:
                prefetch_state(storage, guess, home)
            _follow()
            requests.admit(_at(_JOB), sequence, (guess, home), tokens.out, batch, asked, storage, long)
            if sequence >= ahead.early:
                prefetch_state(storage, guess, home)
        else:
            if (warp == 1) & (sequence < ahead.first):
                prefetch_rows(asked, storage, ahead, sequence, batch.sequences)
            later = sequence + ahead.distance
            if (warp == 3) & (later >= ahead.first) & (later < batch.sequences) & (ahead.distance > 0):
                prefetch_rows(asked, storage, ahead, later, batch.sequences)
            _follow()
            if warp == 2:
                requests.post_tokens(_at(_JOB), sequence, tokens, gates, batch, storage)
            ptx.sync_warpgroup()
        base = 0
        while tl.condition(base < ptx.uniform(requests.recall(_at(_JOB)).stop), disable_licm=True):
            _replay(base, tokens, gates, storage, scale, NORMALIZE)
            base += 64
        rows.keep_rest(tokens, gates, requests.recall(_at(_JOB)), storage)
