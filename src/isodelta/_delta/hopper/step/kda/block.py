"""New tokens that leave their block of 16 incomplete. One warp computes that block for one value head.

It runs the levels within the block as a tile's warp does, and takes the earlier blocks' share from the notes. The four
warps never meet. Each has its rows of Q and K in shared memory, and 8 KiB in which to solve.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import chain, inverse, ptx, record
from isodelta._delta.hopper import prepare as gdn
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import (
    BLOCK,
    MATRIX,
    ROWS,
    glue,
    load_block,
    load_strip,
    load_vector,
    narrow,
    own_block,
    store_block,
    times_transposed,
    vector_offset,
)
from isodelta._delta.hopper.kda import channels, levels, prepare
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import prefetch, requests, rows, stored
from isodelta._delta.hopper.step.kda import gates as ring
from isodelta._delta.hopper.step.kda import notes, tile
from isodelta._delta.hopper.step.requests import Job, Tokens
from isodelta._delta.hopper.step.stages import GATES, KEYS, QUERIES, RECORD, VALUES, VECTORS, recall
from isodelta._delta.hopper.step.stored import CHUNK, Storage
from isodelta._delta.rounding import LOG2E

HEADS = gl.constexpr(4)  # that one block of threads takes
_Q, _K, _V, _OUT = map(gl.constexpr, range(4))  # as in `Tokens`
_IN_FLIGHT = gl.constexpr(3)  # parts of the state


@gluon.jit
def suffices() -> gl.tensor:
    """Whether the job stays within one block, and the notes reach up to that. All of a sequence's heads agree."""
    job, noted = recall(), ptx.load_shared(shared(GATES)).to(gl.int32, bitcast=True)
    within = (job.stop == job.end) & (job.end > 0) & (job.end < 64) & (job.end >> 4 == job.start >> 4)
    return within & ((job.start < 16) | (noted == job.start >> 4))


@gluon.jit
def _head() -> gl.tensor:
    return gl.program_id(0) + (ptx.thread_here() >> 5)


@gluon.jit
def _space() -> gl.tensor:
    return shared(tile.WRITES) + MATRIX * own_block()


@gluon.jit
def _rows_at() -> gl.tensor:
    """For the log decays, and then for V and O."""
    return shared(VALUES) + MATRIX * own_block()


@gluon.jit
def _job_at() -> gl.tensor:
    """Each warp's own, after those rows."""
    return shared(VALUES) + 4 * MATRIX + 256 * own_block()


@gluon.jit
def _post_own_job(tokens: Tokens, gates: Gates, storage: Storage) -> None:
    """The block's job, moved to this warp's head."""
    job, heads = recall(), ptx.warp()
    key_heads = stored.key_head(storage, gl.program_id(0) + heads) - stored.key_head(storage, gl.program_id(0))
    blocks, members = key_heads * storage.head_stride, heads - key_heads * storage.group
    addresses: gl.tuple = (job.k + blocks, job.v + blocks + 256 * members * storage.rows)
    addresses += (
        job.gates + blocks + ring.ROW * members * storage.rows,
        job.state + blocks + members * storage.state_bytes,
    )
    addresses += job[4:6]
    for i in gl.static_range(6):
        x = (tokens.q, tokens.k, tokens.v, tokens.out, gates.g, gates.beta)[i]
        further = (key_heads if i < 2 else heads) * (x.pointer.dtype.element_ty.primitive_bitwidth // 8)
        addresses += (job[6 + i] + further * x.head_stride,)
    requests.post(_job_at(), 0, addresses)
    requests.post(_job_at(), len(addresses), job[len(addresses) :])
    ptx.sync_warp()


@gluon.jit
def _place(name: gl.constexpr, position: gl.tensor) -> gl.tensor:
    """Where this thread's 16 bytes of a row of q, k, v or the output lie. Sixteen threads take a row."""
    lane = ptx.thread_here() & 31
    within = 128 * (position & 15) + 16 * ((lane ^ position) & 7)
    if name < _V:
        return shared(QUERIES if name == _Q else KEYS) + 2048 * own_block() + MATRIX * (lane >> 3 & 1) + within
    else:
        return _rows_at() + 4096 * (name - _V) + 2048 * (lane >> 3 & 1) + within


@gluon.jit
def _gather(name: gl.constexpr, tokens: Tokens, job: Job, storage: Storage) -> None:
    """Start to copy the block's rows of k or v, with zeros after the last. With k come its gates, and q's new rows.

    The loops stay rolled: a warp runs this code once, and waits for instructions more than for anything else.
    """
    lane = ptx.thread_here() & 31
    text: gl.constexpr = "cp.async.cg.shared.global [$1], [$2], 16;"
    for position in range(job.start + (lane >> 4), job.end, 2):
        ptx.keep_rolled()
        for i in gl.static_range(_Q if name == _K else _V, name + 1):
            ptx.do(text, ",r,l", (_place(i, position), rows.in_call(tokens, job, i, position)))
    logs = _rows_at() + 16 * (lane & 15)
    for position in range((job.start & -16) + (lane >> 4), job.start, 2):
        ptx.keep_rolled()
        ptx.do(text, ",r,l", (_place(name, position), job[name - 1] + rows.in_ring(job, storage, position)))
        if name == _K:
            source = job.gates + (ring.ROW * rows.wrap(job.ring_row + position, storage) + 16 * (lane & 15))
            for half in gl.static_range(2):
                ptx.do(text, ",r,l", (logs + 256 * (position & 15) + 4096 * half, source + 256 * half))
    for row in range((job.end & 15) + (lane >> 4), 16, 2):
        ptx.keep_rolled()
        places = (_place(name, row), logs + 256 * row, logs + 256 * row + 4096)
        for i in gl.static_range(3 if name == _K else 1):
            ptx.do("st.shared.v4.b32 [$1], {0, 0, 0, 0};", ",r", (places[i],))


@gluon.jit
def _send_new(names: gl.constexpr, tokens: Tokens, job: Job, storage: Storage) -> None:
    """The new rows of k or v go to their rings, and those of the output to the call."""
    for position in range(job.start + (ptx.lane() >> 4), job.end, 2):
        ptx.keep_rolled()
        for name in gl.static_range(names[0], names[-1] + 1):
            if name == _OUT:
                notes.copy_out(_place(name, position), rows.in_call(tokens, job, name, position))
            else:
                notes.copy_out(_place(name, position), job[name - 1] + rows.in_ring(job, storage, position))


@gluon.jit
def _add_far(
    sums: gl.tuple,
    rows: gl.tuple,
    since: gl.tensor,
    scratch: gl.tuple,
    partners: gl.tensor,
    first: gl.tensor,
    half: gl.tensor,
) -> gl.tuple:
    """A level whose cut lies before this block: `sums` are q k^T and k k^T for each partner.

    Also returns the decay since the partners' start, the first of which is block `first`.
    """
    partners += 2048 * half + 16 * (ptx.thread_here() & 31)
    theirs: gl.tuple = ()
    for i in gl.static_range(2 * len(sums)):
        theirs += (notes.load_fragment(partners, notes.PER_BLOCK * (i // 4) + 512 * (i % 4), None, gl.float16),)
    weight = narrow(since, gl.float16)
    ptx.sync_warp()
    for side in gl.static_range(2):
        channels.store(scratch[side], levels.times(rows[side], weight))
    ptx.sync_warp()
    for j in gl.static_range(4):
        own = load_strip(scratch[0], own_block(), j, gl.float16), load_strip(scratch[1], own_block(), j, gl.float16)
        added: gl.tuple = ()
        for i in gl.static_range(len(sums)):
            added += (times_transposed(own[i % 2], theirs[i // 2 * 4 + j], sums[i]),)
        sums = added
    totals = _space() + 16 * ptx.lane() + 8 * half + 4 * (channels.channels() & 1)
    log = ptx.load_shared(totals + notes.total_at(first))
    if len(sums) == 4:
        log += ptx.load_shared(totals + notes.total_at(first + 1))
    return sums, since * gl.exp2(log)[None, :]


@gluon.jit
def _pairs(near: gl.tensor, block: gl.tensor, storage: Storage, dtype: gl.constexpr) -> gl.tuple:
    """The levels. Leaves the keys and queries that read the state in the raw ones' places."""
    zero = gl.zeros([64, 16], gl.float32, BLOCK)
    middle, far = (zero, zero), (zero, zero, zero, zero)
    count = ptx.uniform(requests.recall(_job_at()).end & 15)
    for half in range(2):
        logs = ring.load_gathered(_rows_at(), half) * LOG2E
        ptx.pin()
        keys, queries = shared(KEYS) + half * MATRIX, shared(QUERIES) + half * MATRIX
        q, k = prepare.load_scaled(queries, keys, shared(VECTORS), dtype)
        scratch = queries, _space() + 2048 * (3 - own_block())
        near, spans = levels.add_near_levels(near, q, k, gl.exp2(logs), scratch[0], scratch[1], count)
        since = spans.since
        if block & 1 != 0:
            partner = notes.locate(requests.recall(_job_at()), storage) + notes.NEXT
            middle, since = _add_far(middle, (q, k), since, scratch, partner, block - 1, half)
        if block & 2 != 0:
            partners = notes.locate(requests.recall(_job_at()), storage) + notes.FAR
            far, since = _add_far(far, (q, k), since, scratch, partners, gl.to_tensor(0), half)
        prepare.store_readers(queries, keys, q, k, since, dtype)
    return near, middle, far


@gluon.jit
def _solve(pairs: gl.tuple, block: gl.tensor, row_scales: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """The strips of the block's rows of `readout`: three for earlier blocks, zero where there is none, then its own."""
    near, middle, far = pairs
    token, space, vectors = gl.arange(0, 64, ROWS), _space(), shared(VECTORS)
    own = vectors + 64 * own_block()
    p_rows = ptx.load_shared(vectors + prepare.P_ROWS + 4 * token)[:, None]
    n_rows = ptx.load_shared(vectors + prepare.N_COLUMNS + vector_offset(token))[:, None]
    rests = ptx.load_shared(vectors + prepare.K_RESTS + vector_offset(token))[:, None]
    ptx.sync_warp()
    column = 4 * (ptx.lane() & 15)
    ptx.store_shared(space + notes.COLUMNS + 64 * block + column, ptx.load_shared(own + gdn.READOUT_COLUMNS + column))
    diagonal = narrow(near * load_vector(own + prepare.N_COLUMNS, 16) * rests, gl.float16)
    inverse.store_block_at(space, block, block, diagonal, True)
    inverse.invert_diagonal(space, block)
    last = narrow(near * load_vector(own + prepare.K_RESTS, 16) * p_rows, gl.float16)

    zero = gl.zeros([64, 16], dtype, BLOCK)
    strips = zero, zero, zero, zero
    for count in gl.static_range(4):
        if block == count:
            p: gl.tuple = ()
            for j in gl.static_range(count):
                qk, kk = middle if j == count ^ 1 else far[2 * j : 2 * j + 2]
                columns = load_vector(space + notes.K_RESTS + 64 * j, 16)
                inverse.store_block_at(space, count, j, narrow(kk * n_rows * columns, gl.float16), False)
                p += (narrow(qk * columns * p_rows, gl.float16),)
            for _ in gl.static_range(count, 4):
                p += (last,)
            ptx.sync_warp()
            strips = gdn.solve(space, gl.to_tensor(count), glue(p), row_scales, space, dtype, count + 1)[1]
            for _ in gl.static_range(count, 3):
                strips = strips[:-1] + (zero,) + strips[-1:]
    return strips


@gluon.jit
def _load_part(part: gl.constexpr, sources: gl.tuple, block: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """For 16 value channels: the strips of the rounded state, then the earlier blocks' R."""
    strips: gl.tuple = ()
    for j in gl.static_range(8):
        strips += (notes.load_fragment(sources[0], CHUNK * (8 * (part // 4) + j) + 512 * (part % 4), None, dtype),)
    for j in gl.static_range(3):
        strips += (
            notes.load_fragment(sources[1], notes.RESIDUALS + notes.PER_BLOCK * j + 512 * part, j < block, dtype),
        )
    ptx.pin()
    return strips


@gluon.jit
def _read_state(parts: gl.tuple, readout: gl.tuple, sources: gl.tuple, block: gl.tensor, dtype: gl.constexpr) -> None:
    """The chain, with as many parts in flight as are given."""
    keys: gl.tuple = ()
    queries: gl.tuple = ()
    for j in gl.static_range(8):
        keys += (load_strip(shared(KEYS), own_block(), j, dtype, True),)
        queries += (load_strip(shared(QUERIES), own_block(), j, dtype, True),)
    scales, lane = shared(RECORD) + 64 * own_block(), ptx.thread_here() & 31
    zero = gl.zeros([64, 16], gl.float32, BLOCK)
    k_scale, q_scale = load_vector(scales + record.K_SCALE, 16), load_vector(scales + record.Q_SCALE, 16)
    ptx.do("cp.async.wait_all;")
    ptx.sync_warp()
    for part in gl.static_range(8):
        s, sk, o = parts[part], zero, zero
        for j in gl.static_range(8):
            sk, o = times_transposed(s[j], keys[j], sk), times_transposed(s[j], queries[j], o)
        piece = 2 * (part % 4) + (lane >> 3 & 1) ^ lane & 7
        place = _rows_at() + 2048 * (part // 4) + 128 * (lane & 7) + 64 * (lane & 16) + 16 * piece
        r, o = s[8:] + (chain.residual(sk, k_scale, load_block(place, s[0], True), dtype),), o * q_scale
        for j in gl.static_range(4):
            o = times_transposed(r[j], readout[j], o)
        store_block(place + 4096, narrow(o, dtype), True)
        ptx.pin()
        if len(parts) < 8:
            parts += (_load_part(len(parts), sources, block, dtype),)


@gluon.jit
def run(tokens: Tokens, gates: Gates, storage: Storage, scale: gl.tensor, NORMALIZE: gl.constexpr) -> None:
    dtype: gl.constexpr = tokens.out.pointer.dtype.element_ty
    _post_own_job(tokens, gates, storage)
    job, lane = requests.recall(_job_at()), ptx.thread_here() & 31
    block, noted = ptx.uniform(job.start >> 4), notes.locate(job, storage)
    first_gates = job.new_g.to(gates.g.pointer.dtype) + 4 * lane, job.new_beta
    ptx.do("prefetch.global.L1 [$1]; prefetch.global.L1 [$2];", ",l,l", first_gates)
    _gather(_K, tokens, job, storage)
    for place in range(16 * lane, notes.image_size(block), 512):
        ptx.keep_rolled()
        ptx.do("cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", (_space() + place, noted + place))
    strengths, first = shared(VECTORS) + prepare.STRENGTHS + 64 * own_block(), 16 * block
    old = ring.load_strength(job, storage, rows.wrap(job.ring_row + first, storage), lane & 15, job.start - first)
    prefetch.to_l2(noted + notes.NEXT, notes.PER_BLOCK * (block & 1))
    prefetch.to_l2(noted + notes.FAR, notes.PER_BLOCK * (block & 2))
    if job.end - job.start == 1:
        ring.add(gates, job, storage, _head(), (job.start, job.end, 1), 1, (_rows_at(), strengths))
    else:
        ring.add(gates, job, storage, _head(), (job.start, job.end, 1), 4, (_rows_at(), strengths))
    if (first + (lane & 15) < job.start) | (first + (lane & 15) >= job.end):
        ptx.store_shared(strengths + 4 * (lane & 15), old)
    ptx.do("cp.async.wait_all;")
    ptx.sync_warp()
    prefetch.to_l2(job.state, gl.to_tensor(8 * CHUNK))
    _send_new((_K,), tokens, job, storage)

    near, row_scales = prepare.measure(tile.places(), scale, dtype, NORMALIZE)
    pairs = _pairs(near, block, storage, dtype)
    ptx.sync_warp()
    job = requests.recall(_job_at())
    prefetch.to_l2(job.state + 8 * CHUNK, gl.to_tensor(8 * CHUNK))
    prefetch.to_l2(notes.locate(job, storage) + notes.RESIDUALS, notes.PER_BLOCK * block)
    _gather(_V, tokens, job, storage)
    sources = job.state + 16 * lane, notes.locate(job, storage) + 16 * lane
    parts: gl.tuple = ()
    for part in gl.static_range(_IN_FLIGHT):
        parts += (_load_part(part, sources, block, dtype),)
    _read_state(parts, _solve(pairs, block, row_scales, dtype), sources, block, dtype)
    ptx.sync_warp()
    _send_new((_V, _OUT), tokens, requests.recall(_job_at()), storage)
