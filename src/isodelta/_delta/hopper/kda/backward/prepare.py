"""What `portable.kda.prepare` makes for the backward, from the forward's levels. One warpgroup takes a tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.gates import log_decay, strength
from isodelta._delta.hopper import inverse, mma, ptx, record
from isodelta._delta.hopper.fragments import (
    BLOCK,
    MATRIX,
    ROWS,
    cut,
    glue,
    indices,
    load_strip,
    load_vector,
    narrow,
    own_block,
    store_block,
    store_transposed,
    store_vector,
    strip_at,
    vector_places,
    widen,
)
from isodelta._delta.hopper.kda import channels, levels, prepare
from isodelta._delta.hopper.kda.backward import logs
from isodelta._delta.hopper.kda.backward.memory import await_all_but, fetch, reserve
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.portable import plan, tiles
from isodelta._delta.rounding import LOG2E

# Shared memory, as byte offsets. Once the levels are done, A and then X take the keys' place.
_KEYS, _QUERIES, _WRITES, _RECORD, _VECTORS = (gl.constexpr(2 * MATRIX.value * i) for i in range(5))
_READER_SCALES, _QUERY_SCALES, _WRITE_SCALES, _STRENGTHS, SIZE = (
    gl.constexpr(_VECTORS.value + prepare.VECTORS_SIZE.value + 256 * i) for i in range(5)
)


@gluon.jit
def _store_scales(scales: gl.tensor, extras: gl.tensor, beta: gl.tensor, live: gl.tensor) -> gl.tensor:
    """From what `prepare.measure` left. Returns the length of the key that the rule sees."""
    place = 4 * gl.arange(0, 64, ROWS)
    k_scale = ptx.load_shared(vector_places(shared(_RECORD + record.K_SCALE)))
    q_scale = ptx.load_shared(vector_places(shared(_RECORD + record.Q_SCALE)))
    k_rest = ptx.load_shared(vector_places(shared(_VECTORS + prepare.K_RESTS)))
    k_length = -k_scale / k_rest
    ptx.store_shared(shared(_READER_SCALES) + place, k_scale)
    ptx.store_shared(shared(_QUERY_SCALES) + place, q_scale)
    ptx.store_shared(shared(_WRITE_SCALES) + place, k_rest)
    store_vector(shared(_STRENGTHS), beta * k_length)
    ptx.sync_warp()
    q_factor = q_scale * ptx.load_shared(shared(_VECTORS + prepare.Q_POWERS) + place)
    tiles.store_pair(extras, q_factor, k_rest * ptx.load_shared(shared(_VECTORS + prepare.K_POWERS) + place), live)
    tiles.store_pair(scales + tiles.OTHER_SCALES, beta * k_length, k_length, live)
    return k_length


@gluon.jit
def _scaled(x: gl.tensor, decay: gl.tensor, scales: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    ptx.pin()
    return narrow(widen(x) * decay * channels.load_vector(shared(scales)), dtype)


@gluon.jit
def _load_square(at: gl.tensor) -> gl.tensor:
    strips: gl.tuple = ()
    for j in gl.static_range(4):
        strips += (load_strip(at, own_block(), j, gl.float16),)
    return glue(strips)


@gluon.jit
def _times_inverse(p: gl.tensor) -> gl.tuple:
    """X and lower(P) X."""
    later: gl.tuple = ()
    inverses: gl.tuple = ()
    products: gl.tuple = ()
    for j in gl.static_range(3, -1, -1):
        x, px, later = inverse.solve_strip(shared(_RECORD), own_block(), cut(p)[j], later)
        inverses, products = (x,) + inverses, (px,) + products
    return glue(inverses), glue(products)


@gluon.jit
def _store_triangle(matrices: gl.tensor, tokens: gl.tensor, SECOND: gl.constexpr, x: gl.tensor) -> None:
    i, j = indices(64)
    pointers, mask = tiles.triangle(matrices, tokens, i, j, SECOND)
    ptx.store_pairs(pointers, narrow(x, matrices.dtype.element_ty if SECOND else gl.float16), mask)


@gluon.jit
def _store_writers(writers: gl.tensor, stride: gl.tensor, tokens: gl.tensor, x: gl.tensor) -> None:
    """X^T times the decayed keys. The result passes through the queries' place, to leave in whole rows."""
    dtype: gl.constexpr = writers.dtype.element_ty
    store_transposed(shared(_KEYS + MATRIX), narrow(x, gl.float16))
    ptx.fence_copy_engine()
    ptx.sync_warpgroup()
    zero = gl.zeros([64, 128], gl.float32, BLOCK)
    solved = mma.with_columns(_load_square(shared(_KEYS + MATRIX)), mma.locate(shared(_WRITES)), zero)
    strips = cut(narrow(mma.finish(solved, 0), dtype))
    for j in gl.static_range(8):
        store_block(strip_at(shared(_QUERIES), own_block(), j, ptx.lane()), strips[j], False)
    ptx.sync_warp()
    for half in gl.static_range(2):
        channels.store_global(
            writers + 64 * half, stride, tokens, channels.load_narrow(shared(_QUERIES + half * MATRIX), dtype)
        )


@gluon.jit(do_not_specialize=[*range(12, 32), *range(33, 38)])
def prepare_back(
    queries: gl.tensor,
    readers: gl.tensor,
    writers: gl.tensor,
    decays: gl.tensor,
    q: gl.tensor,
    k: gl.tensor,
    matrices: gl.tensor,
    scales: gl.tensor,
    extras: gl.tensor,
    handed: gl.tensor,
    tile_table: gl.tensor,
    g: gl.tensor,
    beta: gl.tensor,
    a_log: gl.tensor | None,
    dt_bias: gl.tensor | None,
    q_row: gl.int64,
    q_token: gl.int32,
    q_head: gl.int64,
    k_row: gl.int64,
    k_token: gl.int32,
    k_head: gl.int64,
    g_row: gl.int64,
    g_token: gl.int32,
    g_head: gl.int64,
    beta_row: gl.int64,
    beta_token: gl.int64,
    beta_head: gl.int64,
    a_log_head: gl.int64,
    dt_bias_head: gl.int64,
    lower_bound: float | None,
    beta_scale: float | None,
    scale: float,
    NORMALIZE: gl.constexpr,
    length: gl.int64,
    v_heads: gl.int32,
    group: gl.int32,
    _window_start: gl.int64,
    window_size: gl.int64,
) -> None:
    """The arguments are the portable kernel's and the place for `logs`, and the window is the whole batch."""
    dtype: gl.constexpr = q.dtype.element_ty
    head = gl.program_id(0) % v_heads
    row, start, tokens = plan.load_tile(tile_table, gl.program_id(0) // v_heads)
    if tokens == 0:
        return
    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, 128)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, 128)
    g = tiles.first_row(g, (g_row, g_token, g_head), row, start, head, 128)
    for i in gl.static_range(2):
        fetch(_KEYS + i * MATRIX, k + 64 * i, k_token, tokens)
        fetch(_QUERIES + i * MATRIX, q + 64 * i, q_token, tokens)
    ptx.do("cp.async.commit_group;")
    g_stride, stride = 8 * g_token.to(gl.int64), 128 * v_heads.to(gl.int64)
    fetched = channels.load_global(g, g_stride, tokens)
    token = gl.arange(0, 64, ROWS)
    beta = gl.load(beta + row * beta_row + (start + token) * beta_token + head * beta_head, token < tokens)
    if a_log is not None:
        a_log = gl.load(a_log + head * a_log_head)
    ptx.pin()  # all loads start before the first is awaited
    beta = gl.where(token < tokens, strength(beta, beta_scale), 0.0)
    ptx.store_shared(shared(_VECTORS + prepare.STRENGTHS) + 4 * token, beta)
    first, place = ((row * length + start) * v_heads + head) * 128, head * (window_size + 64) + row * length + start
    await_all_but(0)

    places = prepare.Places(
        shared(_KEYS), shared(_QUERIES), shared(_RECORD), shared(_RECORD), shared(_VECTORS), shared(_WRITES)
    )
    near, rows = prepare.measure(places, scale, dtype, NORMALIZE)
    own = (place + token) * tiles.SCALES
    k_length = _store_scales(scales + own, extras + own, beta, token < tokens)
    zero = gl.zeros([64, 16], gl.float32, BLOCK)
    pairs = near, zero, zero, zero
    for half in range(2):
        channel = 64 * half + channels.channels()
        bias = None if dt_bias is None else gl.load(dt_bias + head * dt_bias_head + channel)[None, :]
        gates = log_decay(widen(fetched), a_log, bias, lower_bound, False) * LOG2E
        if a_log is not None:  # otherwise the rows past the end are zeros already
            gates = gl.where(channels.among_first(tokens), gates, 0.0)
        ptx.pin()
        fetched = channels.load_global(g + 64, g_stride, gl.where(half == 0, tokens, 0))
        q_at, writes_at = places.queries + half * MATRIX, places.writes + half * MATRIX
        logs.store(handed, half, gates, writes_at)
        q_part, k_part = prepare.load_scaled(q_at, places.keys + half * MATRIX, places.vectors, dtype)
        scratch, exchange = (q_at, writes_at, places.record), places.record + MATRIX + half * levels.EXCHANGE_SIZE
        pairs, spans, decay = levels.add_levels(pairs, q_part, k_part, gates, scratch, exchange, None, None, half, ())
        logs.store_wholes(handed, half, ptx.load_shared(levels.totals_at(exchange, 0)))
        at = first + 64 * half
        channels.store_global(queries + at, stride, tokens, _scaled(q_part, spans.since, _QUERY_SCALES, dtype))
        channels.store_global(readers + at, stride, tokens, _scaled(k_part, spans.since, _READER_SCALES, dtype))
        channels.store(writes_at, _scaled(k_part, spans.until, _WRITE_SCALES, gl.float16))
        gl.store(decays + gl.program_id(0).to(gl.int64) * 128 + channel, decay)

    # A holds no strength, so that X' = diag(beta)^-1 X diag(beta) = I - A X diag(beta) needs no division.
    i, j = indices(64)
    scores = prepare.in_order(pairs)
    n, p = prepare.weigh(scores, places.vectors)
    k_rest = ptx.load_shared(shared(_WRITE_SCALES) + 4 * token)[:, None]
    overlaps = gl.where(i < j, scores * k_rest * load_vector(places.vectors + prepare.K_RESTS, 64), 0.0)
    ptx.sync_warpgroup()
    store_transposed(places.keys, narrow(overlaps, gl.float16))
    inverse.store(places.record, n, True)
    ptx.sync_warpgroup()
    matrices += place * tiles.TRIANGLE
    similar = _times_inverse(_load_square(places.keys))[1] * -k_length[:, None] * load_vector(shared(_STRENGTHS), 64)
    _store_triangle(matrices, tokens, 0, gl.where(i == j, 1.0, similar))
    ptx.pin()
    x, readout = _times_inverse(p)
    _store_triangle(matrices, tokens, 1, readout * (rows[1] * scale))
    _store_writers(writers + first, stride, tokens, x)
    reserve(SIZE)
