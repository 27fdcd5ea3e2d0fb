"""The serial part: one sequence, one value head and one block of its value channels, tile after tile.

The state S is held as V x K, so that it and every other result is the left operand of the next product:

    R = V^T + (S K^T) diag(key_scale)
    O^T = (S Q^T) diag(query_scale) + R readout^T
    S <- decay S + (R update^T) K

With a decay for each key channel, `kda.prepare` has folded the scales and `update` into three sets of rows.
"""

import triton
import triton.language as tl

from isodelta._core.tiles import follow
from isodelta._delta.portable import plan, states, tiles
from isodelta._delta.portable.tiles import TILE, product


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
) -> tuple[tl.tuple, tl.tensor]:
    """The next state and O^T."""
    dtype: tl.constexpr = values.dtype
    decay = tiles.load_decay(scales, tokens)
    keys: tl.tuple = ()
    sk, sq = None, None
    rounded = states.rounded(state, dtype)
    for part in tl.static_range(len(state)):
        keys += (tiles.load_rows(k, k_stride, tokens, tiles.channels(part, K), K),)
        queries = tiles.load_rows(q, q_stride, tokens, tiles.channels(part, K), K)
        sk = product(rounded[part], tl.trans(keys[part]), sk)
        sq = product(rounded[part], tl.trans(queries), sq)
    residual = tiles.add_transposed(sk * tiles.load_scale(scales + tiles.READ_SCALES, tokens), values).to(dtype)

    sq *= tiles.load_scale(scales + tiles.READ_SCALES + 1, tokens)
    output = product(residual, tl.trans(tiles.load_triangle(matrices, tokens, 1)), sq)
    written = product(residual, tl.trans(tiles.load_triangle(matrices, tokens, 0)), None)
    if dtype != tl.float32:  # undoes the factors with which `prepare` rounded `update`
        written *= tiles.load_scale(scales + tiles.DECAY + 1, tokens)
    written = written.to(dtype)
    if dtype == tl.float16:
        output_scale, power = tiles.load_pair(scales + tiles.OTHER_SCALES, tokens)
        output *= output_scale[None, :]

    advanced: tl.tuple = ()
    for part in tl.static_range(len(state)):
        writers = keys[part]
        if dtype == tl.float16:
            writers *= power.to(dtype)[:, None]
        advanced += (product(written, writers, state[part] * decay),)
    return advanced, output


@triton.jit
def step_by_channel(
    state: tl.tuple,
    queries: tl.tensor,
    readers: tl.tensor,
    writers: tl.tensor,
    stride: int,
    decays: tl.tensor,
    values: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    residual = tiles.add_transposed(states.read(state, readers, stride, tokens, K), values).to(values.dtype)
    output = states.read(state, queries, stride, tokens, K)
    output = product(residual, tl.trans(tiles.load_triangle(matrices, tokens, 1)), output)
    if values.dtype == tl.float16:
        output *= tiles.load_pair(scales + tiles.OTHER_SCALES, tokens)[0][None, :]
    return states.write(states.decayed(state, decays, K), residual, writers, stride, tokens, K), output


@triton.jit
def _checkpoint(
    pool: tl.tensor,
    layout: tl.tuple,
    entry: tl.tensor,
    due: tl.tensor,
    value: tl.tensor,
    state: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """`layout` is the pool's number of rows, then the strides of its rows, keys and values."""
    row = tl.load(entry, due, -1).to(tl.int64)
    states.store(pool + row * layout[1], (layout[2], layout[3]), (row >= 0) & (row < layout[0]), value, state, K, V)


@triton.jit
def _run_stretch(
    state: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    rows: tl.tuple,
    stream: tl.tuple,
    saved: tl.tuple | None,
    writers: tl.tensor | None,
    decays: tl.tensor | None,
    K: tl.constexpr,
    V: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """From one checkpoint to the next, which keeps them out of the pipelined loop. Returns the state and its tile."""
    q, k, v, out, q_token, k_token, v_token, out_token = rows
    matrices, scales, place, size, value, v_heads = stream
    stop = end
    if saved is not None:
        checkpoints, layout, entries, entry_stride, computed = saved
        _checkpoint(checkpoints, layout, entries + begin * entry_stride, computed, value, state, K, V)
        later = begin + 1 + tl.arange(0, 128)
        due = tl.load(entries + later * entry_stride, later < end, 0) >= 0
        stop = tl.min(tl.where(due, later, begin + 128))
    for tile in tl.range(begin, stop, num_stages=STAGES):
        done = tl.cast(tile, tl.int64) * TILE
        tokens = tl.minimum(size - done, TILE).to(tl.int32)
        q_now, k_now = q + tiles.aligned(done * q_token, K), k + tiles.aligned(done * k_token, K)
        values = tiles.load_rows(v + tiles.aligned(done * v_token, V), v_token, tokens, value, V)
        solved, scaled = matrices + (place + done) * tiles.TRIANGLE, scales + (place + done) * tiles.SCALES
        if writers is None:
            state, output = step(state, q_now, k_now, q_token, k_token, values, solved, scaled, tokens, K)
        else:
            written, decay = writers + tiles.aligned(done * k_token, K), decays + done // TILE * v_heads * K
            state, output = step_by_channel(
                state, q_now, k_now, written, k_token, decay, values, solved, scaled, tokens, K
            )
        tiles.store_transposed(out + tiles.aligned(done * out_token, V), out_token, tokens, value, output, V)
    return state, stop


@triton.jit(do_not_specialize=range(13, 34))
def chain(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    sequences: tl.tensor,
    carry: tl.tensor,
    writers: tl.tensor | None,
    decays: tl.tensor | None,
    initial: tl.tensor | None,
    final: tl.tensor | None,
    checkpoints: tl.tensor | None,
    entries: tl.tensor | None,
    entry_stride: tl.int64,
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
    initial_member: tl.int64,
    initial_key: tl.tensor,
    initial_value: tl.tensor,
    final_slot: tl.int64,
    final_head: tl.int64,
    final_member: tl.int64,
    final_key: tl.tensor,
    final_value: tl.tensor,
    checkpoint_slot: tl.int64,
    checkpoint_head: tl.int64,
    checkpoint_member: tl.int64,
    checkpoint_key: tl.tensor,
    checkpoint_value: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Takes the tiles that begin in the window. The one sequence that goes on past it leaves its state in `carry`.

    With `writers`, q and k are the other two sets of rows. All three are contiguous, from the window's start.
    The strides inside states are left to Triton's specialisation, which finds the one that is 1.
    """
    follow()
    n, head, value = states.share(tl.program_id(0), v_heads, V, BLOCK_V)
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

    if writers is None:
        q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, K)
        k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    else:
        own = (place * v_heads + head) * K
        q, k, writers = q + own, k + own, writers + own
        decays += ((first // TILE + n) * v_heads + head) * K
    v = tiles.first_row(v, (v_row, v_token, v_head), row, start, head, V)
    out = tiles.first_row(out, (out_row, out_token, out_head), row, start, head, V)
    place += head * (window_size + TILE)
    computed = task == plan.COMPUTE

    # Without a request or with a fault, a constant takes the place of the results.
    filler = plan.filler(task)
    for tile in range(begin, tl.where(computed, begin, end)):
        done = tl.cast(tile, tl.int64) * TILE
        tiles.store_transposed(out + tiles.aligned(done * out_token, V), out_token, size - done, value, filler, V)
    end = tl.where(computed, end, begin)

    state = states.constant(filler, K, BLOCK_V)
    if initial is not None:
        at = initial + source * initial_slot + head // group * initial_head + head % group * initial_member
        state = states.load(at, (initial_key, initial_value), computed & (window == opens), value, state, K, V)
    at = carry + (window % 2 * v_heads + head) * (K * V)
    state = states.load(at, (1, K), computed & (window > opens), value, state, K, V)
    if checkpoints is not None:
        checkpoints += head // group * checkpoint_head + head % group * checkpoint_member
        layout = (checkpoint_count, checkpoint_slot, checkpoint_key, checkpoint_value)
        entries += (first // TILE + n) * entry_stride

    rows, stream = (q, k, v, out, q_token, k_token, v_token, out_token), (matrices, scales, place, size, value, v_heads)
    saved = None if checkpoints is None else (checkpoints, layout, entries, entry_stride, computed)
    # Within an outer loop the tiles can take a sixth longer. So the first stretch has its own copy.
    if checkpoints is not None and STAGES > 1 and begin < end:
        state, begin = _run_stretch(state, begin, end, rows, stream, saved, writers, decays, K, V, STAGES)
    while begin < end:
        state, begin = _run_stretch(state, begin, end, rows, stream, saved, writers, decays, K, V, STAGES)

    at = carry + ((window + 1) % 2 * v_heads + head) * (K * V)
    states.store(at, (1, K), computed & (window < closes), value, state, K, V)
    if checkpoints is not None:
        whole = computed & (window == closes) & (size % TILE == 0)
        _checkpoint(checkpoints, layout, entries + tile_count * entry_stride, whole, value, state, K, V)
    if final is not None:
        at = final + target * final_slot + head // group * final_head + head % group * final_member
        states.store(at, (final_key, final_value), (target >= 0) & (window == closes), value, state, K, V)
