"""The backward's two serial parts, which do not depend on each other and so run side by side.

As in `chain`, states are held as V x K and q and k stay raw. With c the strength, and X and P from `prepare`:

    replay    U^T = (V^T + (S K^T) diag(key_scale)) diag(c) X^T
              S <- decay S + U^T diag(write_scale) K
    rewind    Z^T = (dS K^T) diag(write_scale) X + dO^T (P X)
              dS <- decay dS + dO^T diag(query_scale) Q + Z^T diag(c key_scale) K

With a decay for each key channel, and what `kda.prepare` made, Y takes the place of U = diag(c) Y:

    replay    R = V^T + S readers^T;    Y^T = R X'^T;    S <- S diag(decay) + R diag(c) writers
    rewind    Z^T = dS writers^T + dO^T (P X);    dS <- dS diag(decay) + dO^T queries + Z^T diag(c) readers

They leave U, Z, and for each tile the state before it and the gradient of the state after it.
"""

import triton
import triton.language as tl

from isodelta._delta.portable import plan, states, tiles
from isodelta._delta.portable.prepare import power_of_two
from isodelta._delta.portable.tiles import TILE, product


@triton.jit
def _read(state: tl.tuple, k: tl.tensor, stride: int, tokens: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """S K^T, and the keys."""
    keys: tl.tuple = ()
    total, state = None, states.rounded(state, k.dtype.element_ty)
    for part in tl.static_range(len(state)):
        keys += (tiles.load_rows(k, stride, tokens, tiles.channels(part, K), K),)
        total = product(state[part], tl.trans(keys[part]), total)
    return total, keys


@triton.jit
def _load_inverse(matrices: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    operand: tl.constexpr = tl.float32 if matrices.dtype.element_ty == tl.float32 else tl.float16
    return tiles.load_triangle(matrices.to(tl.pointer_type(operand)), tokens, 0)


@triton.jit
def _solve(rows: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """rows inverse. Repeated keys make this cancel, so it takes fp16's digits, with each row scaled into its range."""
    if inverse.dtype == tl.float32:
        result = product(rows, inverse, None)
    else:
        size = power_of_two(tl.maximum(tl.max(tl.abs(rows), 1), 2.0**-100))[:, None] * 2.0**-14
        rows *= 1 / size
        rounded = rows.to(inverse.dtype)
        # What fp16 drops still passes the diagonal of ones. That is all of a tiny key's write, which dk divides by |k|.
        result = product(rounded, inverse, rows - rounded.to(tl.float32)) * size
    return result


@triton.jit
def _step(
    state: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    strides: tl.tuple,
    given: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    REWIND: tl.constexpr,
    K: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """The next state, and U^T or Z^T."""
    decay = tiles.load_decay(scales, tokens)
    inverse = _load_inverse(matrices, tokens)
    read, keys = _read(state, k, strides[1], tokens, K)
    if REWIND:
        result = _solve(read * tiles.load_scale(scales + tiles.OTHER_SCALES + 1, tokens), inverse)
        result = product(tl.trans(given), tiles.load_triangle(matrices, tokens, 1), result)
        written = result * tiles.load_scale(scales + tiles.DECAY + 1, tokens)
    else:
        residual = tiles.add_transposed(read * tiles.load_scale(scales + tiles.READ_SCALES, tokens), given)
        result = _solve(residual * tiles.load_scale(scales + tiles.OTHER_SCALES, tokens), tl.trans(inverse))
        written = result * tiles.load_scale(scales + tiles.OTHER_SCALES + 1, tokens)
    advanced: tl.tuple = ()
    for part in tl.static_range(len(state)):
        advanced += (product(written, keys[part], state[part] * decay),)
    if REWIND:
        d_out = tiles.add_transposed(tl.zeros_like(read), given)
        d_out *= tiles.load_scale(scales + tiles.READ_SCALES + 1, tokens)
        advanced = states.write(advanced, d_out, q, strides[0], tokens, K)
    return advanced, result


@triton.jit
def _step_by_channel(
    state: tl.tuple,
    queries: tl.tensor,
    readers: tl.tensor,
    writers: tl.tensor,
    stride: int,
    decays: tl.tensor,
    given: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    REWIND: tl.constexpr,
    K: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    strength = tiles.load_pair(scales + tiles.OTHER_SCALES, tokens)[0][None, :]
    if REWIND:
        result = states.read(state, writers, stride, tokens, K)
        result = product(tl.trans(given), tiles.load_triangle(matrices, tokens, 1), result)
        state = states.write(states.decayed(state, decays, K), tl.trans(given), queries, stride, tokens, K)
        state = states.write(state, result * strength, readers, stride, tokens, K)
    else:
        residual = tiles.add_transposed(states.read(state, readers, stride, tokens, K), given)
        result = _solve(residual, tl.trans(_load_inverse(matrices, tokens)))
        state = states.write(states.decayed(state, decays, K), residual * strength, writers, stride, tokens, K)
    return state, result


@triton.jit
def _sweep(
    state: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    writers: tl.tensor | None,
    decays: tl.tensor | None,
    rows: tl.tensor,
    results: tl.tensor,
    strides: tl.tuple,
    kept: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    size: tl.tensor,
    v_heads: int,
    value: tl.tensor,
    REWIND: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """`rows` are V or dO, and `results` U or Z. `strides` are between the tokens of q, k and those two."""
    count = tl.cdiv(size, TILE).to(tl.int32)
    for step in tl.range(0, count, num_stages=STAGES):
        tile = tl.cast(count - 1 - step if REWIND else step, tl.int64)
        done = tile * TILE
        tokens = tl.minimum(size - done, TILE).to(tl.int32)
        states.store(kept + tile * v_heads * (K * V), (1, K), True, value, state, K, V)

        q_now, k_now = q + tiles.aligned(done * strides[0], K), k + tiles.aligned(done * strides[1], K)
        given = tiles.load_rows(rows + tiles.aligned(done * strides[2], V), strides[2], tokens, value, V)
        solved, scaled = matrices + done * tiles.TRIANGLE, scales + done * tiles.SCALES
        if writers is None:
            state, result = _step(state, q_now, k_now, strides, given, solved, scaled, tokens, REWIND, K)
        else:
            written, decay = writers + tiles.aligned(done * strides[1], K), decays + tile * v_heads * K
            state, result = _step_by_channel(
                state, q_now, k_now, written, strides[1], decay, given, solved, scaled, tokens, REWIND, K
            )
        tiles.store_transposed(results + tiles.aligned(done * strides[3], V), strides[3], tokens, value, result, V)
    return state


@triton.jit(do_not_specialize=range(16, 32))
def sweeps(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    u: tl.tensor,
    z: tl.tensor,
    kept: tl.tensor,
    d_kept: tl.tensor,
    scales: tl.tensor,
    matrices: tl.tensor,
    sequences: tl.tensor,
    writers: tl.tensor | None,
    decays: tl.tensor | None,
    initial: tl.tensor | None,
    d_final: tl.tensor | None,
    d_initial: tl.tensor | None,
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
    scratch_rows: tl.int64,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The tensors that come without strides are contiguous. With `writers`, q and k are the other two sets of rows."""
    n, head, value = states.share(tl.program_id(0), v_heads, V, BLOCK_V)
    row, start, size, _, _, task = plan.load_sequence(sequences, n)
    first, own = row * length + start, (n * v_heads + head) * (K * V)
    q = tiles.first_row(q, (q_row, q_token, q_head), row, start, head // group, K)
    k = tiles.first_row(k, (k_row, k_token, k_head), row, start, head // group, K)
    place = head * scratch_rows + first
    matrices, scales = matrices + place * tiles.TRIANGLE, scales + place * tiles.SCALES
    rows, entry = (first * v_heads + head) * V, ((first // TILE + n) * v_heads + head) * (K * V)
    dense = tiles.dense(v_heads, V)
    if writers is not None:
        writers, decays = writers + (first * v_heads + head) * K, decays + entry // V

    state = states.constant(tl.where(task == plan.COMPUTE, 0.0, float("nan")), K, BLOCK_V)
    if tl.program_id(1) == 0:
        if d_final is not None:
            state = states.load(d_final + own, (V, 1), task == plan.COMPUTE, value, state, K, V)
        d_out = tiles.first_row(d_out, (out_row, out_token, out_head), row, start, head, V)
        strides = (q_token, k_token, out_token, dense)
        state = _sweep(
            state,
            q,
            k,
            writers,
            decays,
            d_out,
            z + rows,
            strides,
            d_kept + entry,
            matrices,
            scales,
            size,
            v_heads,
            value,
            True,
            K,
            V,
            STAGES,
        )
        if d_initial is not None:
            states.store(d_initial + own, (V, 1), True, value, state, K, V)
    else:
        if initial is not None:
            state = states.load(initial + own, (V, 1), True, value, state, K, V)
        v = tiles.first_row(v, (v_row, v_token, v_head), row, start, head, V)
        strides = (q_token, k_token, v_token, dense)
        _sweep(
            state,
            q,
            k,
            writers,
            decays,
            v,
            u + rows,
            strides,
            kept + entry,
            matrices,
            scales,
            size,
            v_heads,
            value,
            False,
            K,
            V,
            STAGES,
        )
