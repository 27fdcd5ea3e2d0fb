"""The serial part: one sequence, one value head and one block of its value channels, tile after tile.

The state S is held as V x K, so that it and every other result is the left operand of the next product:

    R = V^T + (S K^T) diag(key_scale)
    O^T = (S Q^T) diag(query_scale) + R readout^T
    S <- decay S + (R update^T) K
"""

import triton
import triton.language as tl

from isodelta._delta.portable import plan, tiles
from isodelta._delta.portable.tiles import TILE, product


@triton.jit
def _state_part(
    x: tl.tensor, strides: tl.tuple, value: tl.tensor, key: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    value, key = value[:, None].to(tl.int64), key[None, :].to(tl.int64)
    return x + key * strides[0] + value * strides[1], (key < K) & (value < V)


@triton.jit
def load_state(
    x: tl.tensor,
    strides: tl.tuple,
    wanted: tl.tensor,
    value: tl.tensor,
    state: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """A state is a tuple of parts, cut along K. Unless `wanted`, this returns `state`."""
    if wanted:
        loaded = ()
        for part in tl.static_range(len(state)):
            pointers, mask = _state_part(x, strides, value, tiles.channels(part, K, BLOCK_K), K, V)
            loaded += (tl.load(pointers, mask, 0.0).to(tl.float32),)
        state = loaded
    return state


@triton.jit
def store_state(
    x: tl.tensor,
    strides: tl.tuple,
    wanted: tl.tensor,
    value: tl.tensor,
    state: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    if wanted:
        for part in tl.static_range(len(state)):
            pointers, mask = _state_part(x, strides, value, tiles.channels(part, K, BLOCK_K), K, V)
            tl.store(pointers, state[part].to(x.dtype.element_ty), mask)


@triton.jit
def _constant_state(x: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tuple:
    state = ()
    for part in tl.static_range((K + BLOCK_K - 1) // BLOCK_K):
        state += (tl.full([BLOCK_V, tiles.channels(part, K, BLOCK_K).shape[0]], x, tl.float32),)
    return state


@triton.jit
def _load_transposed(matrices: tl.tensor, tokens: tl.tensor, SECOND: tl.constexpr) -> tl.tensor:
    pointers, mask = tiles.triangle(matrices, tokens, SECOND)
    return tl.trans(tl.load(pointers, mask, 0.0))


@triton.jit
def step(
    state: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    q_stride: int,
    k_stride: int,
    values: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """The next state and O^T."""
    dtype: tl.constexpr = values.dtype
    decay = tl.load(scales + (tokens - 1) * tiles.SCALES + tiles.DECAY)
    keys, sk, sq = (), None, None
    for part in tl.static_range(len(state)):
        keys += (tiles.load_rows(k, k_stride, tokens, tiles.channels(part, K, BLOCK_K), K),)
        queries = tiles.load_rows(q, q_stride, tokens, tiles.channels(part, K, BLOCK_K), K)
        sk = product(state[part], tl.trans(keys[part]), sk, PRECISION)
        sq = product(state[part], tl.trans(queries), sq, PRECISION)
    key_scale, query_scale = tiles.load_pair(scales + tiles.READ_SCALES, tokens)
    residual = tl.fma(sk, key_scale[None, :], values.to(tl.float32)).to(dtype)

    sq *= query_scale[None, :]
    output = product(residual, _load_transposed(matrices, tokens, 1), sq, PRECISION)
    written = product(residual, _load_transposed(matrices, tokens, 0), None, PRECISION).to(dtype)
    if dtype == tl.float16:
        output_scale, power = tiles.load_pair(scales + tiles.RANGE_SCALES, tokens)
        output *= output_scale[None, :]

    advanced = ()
    for part in tl.static_range(len(state)):
        writers = keys[part]
        if dtype == tl.float16:
            writers *= power.to(dtype)[:, None]
        advanced += (product(written, writers, state[part] * decay, PRECISION),)
    return advanced, output.to(dtype)


@triton.jit(do_not_specialize=range(11, 32))
def chain(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    sequences: tl.tensor,
    carry: tl.tensor,
    initial: tl.tensor | None,
    final: tl.tensor | None,
    checkpoints: tl.tensor | None,
    checkpoint_rows: tl.tensor | None,
    checkpoint_rows_stride: tl.int64,
    checkpoint_count: tl.int64,
    q_row: tl.int64,
    q_token: tl.int32,
    q_head: tl.int64,
    k_row: tl.int64,
    k_token: tl.int32,
    k_head: tl.int64,
    v_row: tl.int64,
    v_token: tl.int32,
    v_head: tl.int64,
    out_row: tl.int64,
    out_token: tl.int32,
    out_head: tl.int64,
    length: tl.int64,
    v_heads: tl.int32,
    group: tl.int32,
    window: tl.int32,
    window_size: tl.int64,
    last_window: tl.int32,
    initial_slot: tl.int64,
    initial_head: tl.int64,
    initial_key: int,
    initial_value: int,
    final_slot: tl.int64,
    final_head: tl.int64,
    final_key: int,
    final_value: int,
    checkpoint_slot: tl.int64,
    checkpoint_head: tl.int64,
    checkpoint_key: int,
    checkpoint_value: int,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Takes the tiles that begin in the window. The one sequence that goes on past it leaves its state in `carry`."""
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    stream = tl.program_id(0) // BLOCKS
    n, head = (stream // v_heads).to(tl.int64), (stream % v_heads).to(tl.int64)
    value = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    row, start, size, source, target, task = plan.load_sequence(sequences, n)
    first = row * length + start
    tile_count = tl.cdiv(size, TILE)
    opens = tl.minimum(first // window_size, last_window)
    closes = tl.minimum((first + tl.maximum(tile_count - 1, 0) * TILE) // window_size, last_window)
    if (window < opens) | (window > closes):
        return
    place = first - window * window_size
    begin = tl.cdiv(tl.maximum(-place, 0), TILE).to(tl.int32)
    end = tl.minimum(tl.cdiv(window_size - place, TILE), tile_count).to(tl.int32)

    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, K)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    v = tiles.first_row(v, (v_row, v_token, v_head), row, start, head, V)
    out = tiles.first_row(out, (out_row, out_token, out_head), row, start, head, V)
    place += head * (window_size + TILE)
    computed = task == plan.COMPUTE

    # Without a request or with a fault, a constant takes the place of the results.
    filler = tl.where(task == plan.FILL_NAN, float("nan"), 0.0)
    for tile in range(begin, tl.where(computed, begin, end)):
        done = tl.cast(tile, tl.int64) * TILE
        pointers, mask = tiles.columns(out + tiles.aligned(done * out_token, V), out_token, size - done, value, V)
        tl.store(pointers, filler.to(out.dtype.element_ty), mask)
    end = tl.where(computed, end, begin)

    state = _constant_state(filler, K, BLOCK_K, BLOCK_V)
    if initial is not None:
        at = initial + source * initial_slot + head * initial_head
        state = load_state(at, (initial_key, initial_value), computed & (window == opens), value, state, K, V, BLOCK_K)
    at = carry + (window % 2 * v_heads + head) * (K * V)
    state = load_state(at, (1, K), computed & (window > opens), value, state, K, V, BLOCK_K)
    if checkpoints is not None:
        checkpoints += head * checkpoint_head
        checkpoint_rows += (first // TILE + n) * checkpoint_rows_stride

    for tile in tl.range(begin, end, num_stages=STAGES):
        done = tl.cast(tile, tl.int64) * TILE
        tokens = tl.minimum(size - done, TILE).to(tl.int32)
        if checkpoints is not None:
            slot = tl.load(checkpoint_rows + tile * checkpoint_rows_stride).to(tl.int64)
            wanted = (slot >= 0) & (slot < checkpoint_count)
            store_state(
                checkpoints + slot * checkpoint_slot,
                (checkpoint_key, checkpoint_value),
                wanted,
                value,
                state,
                K,
                V,
                BLOCK_K,
            )
        pointers, mask = tiles.columns(v + tiles.aligned(done * v_token, V), v_token, tokens, value, V)
        state, output = step(
            state,
            q + tiles.aligned(done * q_token, K),
            k + tiles.aligned(done * k_token, K),
            q_token,
            k_token,
            tl.load(pointers, mask, 0.0),
            matrices + (place + done) * tiles.TRIANGLE,
            scales + (place + done) * tiles.SCALES,
            tokens,
            K,
            BLOCK_K,
            PRECISION,
        )
        pointers, mask = tiles.columns(out + tiles.aligned(done * out_token, V), out_token, tokens, value, V)
        tl.store(pointers, output, mask)

    at = carry + ((window + 1) % 2 * v_heads + head) * (K * V)
    store_state(at, (1, K), computed & (window < closes), value, state, K, V, BLOCK_K)
    if checkpoints is not None:
        whole = computed & (window == closes) & (size % TILE == 0)
        slot = tl.load(checkpoint_rows + tile_count * checkpoint_rows_stride, whole, -1).to(tl.int64)
        wanted = (slot >= 0) & (slot < checkpoint_count)
        store_state(
            checkpoints + slot * checkpoint_slot,
            (checkpoint_key, checkpoint_value),
            wanted,
            value,
            state,
            K,
            V,
            BLOCK_K,
        )
    if final is not None:
        at = final + target * final_slot + head * final_head
        store_state(at, (final_key, final_value), (target >= 0) & (window == closes), value, state, K, V, BLOCK_K)
