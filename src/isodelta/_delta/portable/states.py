"""A block's share of a state: some value channels, held as V x K in a tuple of parts that are cut along K."""

import triton
import triton.language as tl

from isodelta._delta.portable import tiles


@triton.jit
def share(block: tl.tensor, v_heads: int, V: tl.constexpr, BLOCK_V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The sequence, value head and value channels of a block. Neighbours read the same keys."""
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    stream = block // BLOCKS
    return (
        (stream // v_heads).to(tl.int64),
        (stream % v_heads).to(tl.int64),
        block % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V),
    )


@triton.jit
def _part(
    x: tl.tensor, strides: tl.tuple, value: tl.tensor, key: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    value, key = value[:, None].to(tl.int64), key[None, :].to(tl.int64)
    return x + key * strides[0] + value * strides[1], (key < K) & (value < V)


@triton.jit
def load(
    x: tl.tensor,
    strides: tl.tuple,
    wanted: tl.tensor,
    value: tl.tensor,
    state: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Unless `wanted`, this returns `state`."""
    if wanted:
        loaded: tl.tuple = ()
        for part in tl.static_range(len(state)):
            pointers, mask = _part(x, strides, value, tiles.channels(part, K), K, V)
            loaded += (tl.load(pointers, mask, 0.0).to(tl.float32),)
        state = loaded
    return state


@triton.jit
def store(
    x: tl.tensor,
    strides: tl.tuple,
    wanted: tl.tensor,
    value: tl.tensor,
    state: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    if wanted:
        for part in tl.static_range(len(state)):
            pointers, mask = _part(x, strides, value, tiles.channels(part, K), K, V)
            tl.store(pointers, state[part].to(x.dtype.element_ty), mask)


@triton.jit
def constant(x: tl.tensor, K: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tuple:
    state: tl.tuple = ()
    for part in tl.static_range((K + tiles.PART - 1) // tiles.PART):
        state += (tl.full([BLOCK_V, tiles.channels(part, K).shape[0]], x, tl.float32),)
    return state


@triton.jit
def read(state: tl.tuple, rows: tl.tensor, stride: int, tokens: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """S rows^T."""
    total, state = None, rounded(state, rows.dtype.element_ty)
    for part in tl.static_range(len(state)):
        keys = tiles.load_rows(rows, stride, tokens, tiles.channels(part, K), K)
        total = tiles.product(state[part], tl.trans(keys), total)
    return total


@triton.jit
def write(
    state: tl.tuple, values: tl.tensor, rows: tl.tensor, stride: int, tokens: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """S + values rows."""
    result: tl.tuple = ()
    for part in tl.static_range(len(state)):
        keys = tiles.load_rows(rows, stride, tokens, tiles.channels(part, K), K)
        result += (tiles.product(values, keys, state[part]),)
    return result


@triton.jit
def decayed(state: tl.tuple, decays: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """S diag(decays)."""
    result: tl.tuple = ()
    for part in tl.static_range(len(state)):
        key = tiles.channels(part, K)
        result += (state[part] * tl.load(decays + key, key < K, 0.0)[None, :],)
    return result


@triton.jit
def rounded(state: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    """A narrow state reaches its products through shared memory. If all parts go first, one barrier serves them."""
    result: tl.tuple = ()
    for part in tl.static_range(len(state)):
        result += (state[part].to(dtype) if state[part].shape[0] < 64 else state[part],)
    return result
