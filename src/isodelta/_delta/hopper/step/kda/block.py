"""One block of 16 tokens, from its rows to its outputs and its notes.

The warps divide the operands by channels, the products by levels, and the chain by value channels. The norms and the
solve are for the block's owner: the warp that has it in the forward.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import chain, inverse, ptx, record
from isodelta._delta.hopper import prepare as gdn
from isodelta._delta.hopper.copies import Gates, PerToken
from isodelta._delta.hopper.fragments import (
    BLOCK,
    MATRIX,
    ROWS,
    cut,
    for_right,
    glue,
    indices,
    load_vector,
    narrow,
    own_block,
    store_block,
    times_transposed,
    transposed_at,
    vector_offset,
)
from isodelta._delta.hopper.kda import handover, prepare
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import stored
from isodelta._delta.hopper.step.kda import fold, gather, notes, operands, prefetch
from isodelta._delta.hopper.step.kda.places import (
    KEYS,
    OUT,
    PER_NEAR,
    QUERIES,
    READERS,
    READOUT,
    SCALES,
    SCORES,
    SOLVE,
    VALUES,
    VECTORS,
    Block,
    recall,
)
from isodelta._delta.hopper.step.prefetch import to_l2
from isodelta._delta.hopper.step.requests import Tokens
from isodelta._delta.hopper.step.stored import CHUNK, ROUNDED, Storage


@gluon.jit
def _own_pairs() -> gl.tensor:
    """The places of a thread's elements among the pairs within the block."""
    row, column = indices(16)
    lane = ptx.thread_here() & 31
    return ptx.opaque_add(operands.near_at(lane >> 2, 2 * (lane & 3)), 0) + 68 * (row & 8) + 4 * (column & 9)


@gluon.jit
def _measure(completes: gl.tensor, scale: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr) -> None:
    """The solve's row scales wait in two vectors that `prepare` does not use."""
    tile, vectors, token = shared(0) - 2048 * own_block(), shared(VECTORS), gl.arange(0, 64, ROWS)
    places = prepare.Places(tile + KEYS, tile + QUERIES, shared(SCALES) - record.K_SCALE, tile, vectors, tile)
    near, row_scales = prepare.measure(places, scale, dtype, NORMALIZE)
    row, column = indices(16)
    ptx.do("@$3 st.shared.f32 [$1], $2;", ",r,f,b", (_own_pairs(), near, row % 16 == column))
    if not NORMALIZE:
        ptx.store_shared(vectors + 4 * token[:, None], row_scales[1])
    if completes:
        ptx.store_shared(vectors + prepare.NOTES + 4 * token[:, None], row_scales[0])


@gluon.jit
def _load_partner(index: gl.tensor, own: gl.tensor, storage: Storage) -> gl.tuple:
    """The right operand of an earlier block."""
    source = gl.where(own == index ^ 1, notes.NEXT, notes.FAR + notes.PER_BLOCK * own) + 16 * (ptx.thread_here() & 31)
    source = notes.locate(recall(), storage) + source
    strips: gl.tuple = ()
    for j in gl.static_range(8):
        strips += (handover.load_fragment(source, 512 * j, None, gl.float16),)
    return strips


@gluon.jit
def _weigh_far(sums: gl.tuple, index: gl.tensor, partner: gl.tensor) -> None:
    """Store the blocks of P and of N."""
    token, vectors = gl.arange(0, 64, ROWS) & 15, shared(VECTORS) + 64 * index
    p_rows = ptx.load_shared(vectors + prepare.P_ROWS + 4 * token)[:, None]
    n_rows = ptx.load_shared(vectors + prepare.N_COLUMNS + vector_offset(token))[:, None]
    columns = load_vector(shared(VECTORS) + prepare.K_RESTS + 64 * partner, 16)
    p = narrow(sums[0] * columns * p_rows, gl.float16)
    ptx.sync_warp()
    store_block(shared(SCORES) + PER_NEAR * partner + 16 * ptx.lane(), p, False)
    inverse.store_block_at(shared(SOLVE), index, partner, narrow(sums[1] * n_rows * columns, gl.float16), False)


@gluon.jit
def _solve(index: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr) -> None:
    """Store the block's rows of `readout`."""
    token, vectors, image = gl.arange(0, 64, ROWS), shared(VECTORS), shared(SOLVE)
    near, lanes = ptx.load_shared(_own_pairs()), 16 * (ptx.thread_here() & 31)
    p_rows = ptx.load_shared(vectors + prepare.P_ROWS + 4 * token)[:, None]
    rests = ptx.load_shared(vectors + prepare.K_RESTS + vector_offset(token))[:, None]
    n = narrow(near * load_vector(vectors + prepare.N_COLUMNS + 64 * index, 16) * rests, gl.float16)
    last = narrow(near * load_vector(vectors + prepare.K_RESTS + 64 * index, 16) * p_rows, gl.float16)
    row_scales = 1.0, 1.0 if NORMALIZE else ptx.load_shared(vectors + 4 * token)[:, None]
    inverse.store_block_at(image, index, index, n, True)
    inverse.invert_diagonal(image, index)
    ptx.sync_warp()
    for count in gl.static_range(4):
        if index == count:
            p: gl.tuple = ()
            for j in gl.static_range(4):
                p += (operands.load(shared(SCORES + PER_NEAR * j) + lanes, gl.float16, False) if j < count else last,)
            readout = gdn.solve(image, gl.to_tensor(count), glue(p), row_scales, vectors, dtype, count + 1)[1]
            for j in gl.static_range(count + 1):
                store_block(shared(READOUT + 512 * (j if j < count else 3)) + lanes, readout[j], False)


@gluon.jit
def _read_state(s: gl.tuple, v: gl.tuple, index: gl.tensor) -> gl.tuple:
    """For each half of V, the block's R and the state's share of O^T."""
    zero, lanes = gl.zeros([64, 16], gl.float32, BLOCK), operands.right_lanes(shared(READERS))
    sq, sk, scales = (zero, zero), (zero, zero), shared(SCALES) + 64 * index
    for j in gl.static_range(8):
        q = for_right(operands.load(lanes + 256 * j, v[0].dtype))
        k = for_right(operands.load(lanes + 256 * j + 2 * operands.PIECE, v[0].dtype))
        low, high = cut(s[0])[j], cut(s[1])[j]
        sq = times_transposed(low, q, sq[0]), times_transposed(high, q, sq[1])
        sk = times_transposed(low, k, sk[0]), times_transposed(high, k, sk[1])
    k_scale, q_scale = load_vector(scales, 16), load_vector(scales + (record.Q_SCALE - record.K_SCALE), 16)
    r = chain.residual(sk[0], k_scale, v[0], v[0].dtype), chain.residual(sk[1], k_scale, v[1], v[0].dtype)
    return r, (sq[0] * q_scale, sq[1] * q_scale)


@gluon.jit
def _load_residuals(half: gl.constexpr, index: gl.tensor, storage: Storage, dtype: gl.constexpr) -> gl.tuple:
    """Of the first three blocks, and zero from this one on."""
    source = notes.locate(recall(), storage) + (notes.RESIDUALS + 16 * ptx.thread_here())
    r: gl.tuple = ()
    for j in gl.static_range(3):
        r += (handover.load_fragment(source, notes.PER_BLOCK * j + 2048 * half, j < index, dtype),)
    return r


@gluon.jit
def _store_output(out: PerToken, block: Block, o: gl.tuple, r: gl.tuple) -> None:
    """Add the tile's own share. Each warp then transposes its 2 x 16 value channels in rows of 80 bytes."""
    thread = ptx.thread_here()
    lanes = shared(READOUT) + 16 * (thread & 7 | thread >> 1 & 8 | thread << 1 & 16)
    for j in gl.static_range(4):
        if True if j == 3 else j < block.index:
            readout = for_right(operands.load(lanes + 512 * j, r[0][0].dtype, False))
            o = times_transposed(r[0][j], readout, o[0]), times_transposed(r[1][j], readout, o[1])
    own = shared(OUT) + PER_NEAR * (thread >> 5)
    for half in gl.static_range(2):
        place = own + 80 * (thread & 7 | thread >> 1 & 8) + 2 * (thread & 8) + 32 * half
        store_block(place, narrow(o[half], r[0][0].dtype), True)
    ptx.sync_warp()
    job, token = recall(), thread >> 1 & 15
    if (block.first + token >= job.start) & (block.first + token < job.stop):
        target = job.out + 2 * (block.first + token - job.start) * out.token_stride + (thread & 96) + 16 * (thread & 1)
        for half in gl.static_range(2):
            ptx.copy_out(own + 80 * token + 16 * (thread & 1) + 32 * half, target + 128 * half)


@gluon.jit
def _prefetch_rest(block: Block, completes: gl.tensor, folds: gl.tensor, storage: Storage) -> None:
    """The other notes, the state, and what going over earlier blocks will read. The rows go first, and have arrived."""
    job = recall()
    to_l2(notes.locate(job, storage) + notes.NEXT, notes.PER_BLOCK * (block.index & 1))
    to_l2(notes.locate(job, storage) + notes.FAR, notes.PER_BLOCK * (block.index & 2))
    to_l2(job.state, gl.to_tensor(ROUNDED * CHUNK))
    to_l2(notes.locate(job, storage) + notes.RESIDUALS, notes.PER_BLOCK * block.index)
    if folds | (completes & (block.index == 1)):
        prefetch.rings(job, storage, gather.first_row(block, storage), 16 * block.index, 2)
        to_l2(job.state + ROUNDED * CHUNK, gl.where(folds, storage.state_bytes - notes.SIZE - ROUNDED * CHUNK, 0))


@gluon.jit
def _note(block: Block, r: gl.tuple, storage: Storage) -> None:
    """The rest of a complete block's notes. Those of a tile that only drafts reach leave none that count."""
    job, thread = recall(), ptx.thread_here()
    noted = notes.locate(job, storage)
    for half in gl.static_range(2):
        handover.store_fragment(
            noted + (notes.RESIDUALS + notes.PER_BLOCK * block.index + 2048 * half + 16 * thread), r[half][3]
        )
    if ptx.warp() == 3:
        notes.keep_solved(noted, block.index, r[0][0].dtype)
        notes.keep_count(noted, gl.where(block.first < job.folded + 64, block.index + 1, 0))


@gluon.jit
def run(
    block: Block,
    tokens: Tokens,
    gates: Gates,
    storage: Storage,
    scale: gl.tensor,
    NORMALIZE: gl.constexpr,
) -> None:
    dtype: gl.constexpr = tokens.out.pointer.dtype.element_ty
    job, index, end = recall(), block.index, block.first + 16
    turn = ptx.warp() - index & 3  # 0 for the owner
    completes = end <= ptx.uniform(job.stop)
    folds = (index == 3) & (end <= ptx.uniform(gl.maximum(job.stop - 1, job.folded)))
    gather.start(block, tokens, job, storage)
    notes.gather(notes.locate(job, storage), index, dtype)
    gather.add_gates(block, turn == 0, gates, job, storage)
    ptx.do("cp.async.wait_all;")
    ptx.sync_warpgroup()

    if turn == 0:
        _measure(completes, scale, dtype, NORMALIZE)
    elif turn == 1:
        _prefetch_rest(block, completes, folds, storage)
    elif turn == 2:
        gather.keep(block, recall(), storage, ptx.thread_here() & 31)
    raw_q, raw_k, logs = operands.load_gathered(dtype)
    v: gl.tuple = ()
    for half in gl.static_range(2):
        v += (operands.load(transposed_at(shared(VALUES + half * MATRIX), 0, own_block()), dtype),)
    ptx.sync_warpgroup()

    q = prepare.near_unit(raw_q, operands.load_powers(prepare.Q_POWERS, index))
    k = prepare.near_unit(raw_k, operands.load_powers(prepare.K_POWERS, index))
    if completes:
        operands.keep_total(index, logs)
    since, until = operands.make(q, k, logs, index)
    if completes & (index < 3):  # by way of a far level that this block does not have
        target = notes.locate(recall(), storage) + gl.where(index == 1, notes.FAR + notes.PER_BLOCK, notes.NEXT)
        operands.note(target, k, until, operands.far_at(4 + (index & 1)))
    if folds:
        fold.store_writes(k, until, index, dtype)
    operands.store(shared(READERS), prepare.decayed(q, since, dtype))
    operands.store(shared(READERS) + 2 * operands.PIECE, prepare.decayed(k, since, dtype))
    ptx.sync_warpgroup()

    warp = ptx.warp()
    if warp < index:
        partner = _load_partner(index, warp, storage)
        ptx.pin()
        operands.multiply_near(warp)
        _weigh_far(operands.multiply_far(gl.where(warp == index ^ 1, 4, 5), partner), index, warp)
    else:
        operands.multiply_near(warp)
    if turn != 0:
        ptx.do("bar.arrive 1, 128;")
    job = recall()
    s = stored.load_rounded(job.state, block.first >= job.folded + 64, dtype)
    earlier = _load_residuals(0, index, storage, dtype), _load_residuals(1, index, storage, dtype)
    if turn == 0:
        ptx.do("bar.sync 1, 128;")
        _solve(index, dtype, NORMALIZE)
    own, o = _read_state(s, v, index)
    r = earlier[0] + (own[0],), earlier[1] + (own[1],)
    ptx.sync_warpgroup()
    _store_output(tokens.out, block, o, r)
    if completes:
        if folds | (index == 1):
            ptx.sync_warpgroup()
            gather.again(block, tokens, recall(), storage)
        if index < 3:
            _note(block, r, storage)
            if index == 1:
                fold.note_first(storage, dtype)
        elif folds:
            fold.fold(r, block.first - 48)
            if end <= recall().folded:
                notes.keep_count(notes.locate(recall(), storage), gl.to_tensor(0))
        ptx.sync_warpgroup()
