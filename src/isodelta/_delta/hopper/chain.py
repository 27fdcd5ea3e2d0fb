"""The serial part: one warpgroup carries 64 value channels of the state S, held as V x K, from tile to tile.

    R = V^T + (S K^T) diag(k_scale)
    O^T = (S Q^T) diag(q_scale) + R readout^T
    S' = decay S + (R update^T) K

In this transposed form S, R and R update^T stay in registers as the left operands of `wgmma`. The steps below
round alike and differ only in their order. O^T takes V's place in shared memory.

For KDA, which takes the fast step, `decay` scales each column of S, and the last K is another matrix: the writes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import mma, ptx, record
from isodelta._delta.hopper.fragments import load_transposed, load_vector, narrow, store_transposed, widen
from isodelta._delta.hopper.record import READOUT, UPDATE


class Inputs(NamedTuple):
    """Where a tile is in shared memory."""

    keys: gl.tensor
    queries: gl.tensor
    v: gl.tensor
    prepared: gl.tensor


class ChannelInputs(NamedTuple):
    """The same for KDA."""

    keys: gl.tensor
    queries: gl.tensor
    v: gl.tensor
    prepared: gl.tensor
    writes: gl.tensor
    decay: gl.tensor


@gluon.constexpr_function
def _per_channel(tile: gl.tuple_type) -> bool:
    return "decay" in tile.fields


@gluon.jit
def load_decay(tile: gl.tuple) -> gl.tensor:
    """From a copy for each lane. ptxas would move a single value to a uniform register, and stall for it at once."""
    if not _per_channel(tile.type):
        return ptx.load_shared(ptx.opaque_add(tile.prepared + record.DECAY, 16 * (ptx.lane() & 3)))
    else:
        return load_vector(tile.decay, 128)


@gluon.jit
def residual(sk: gl.tensor, k_scale: gl.tensor, v: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return narrow(gl.fma(sk, k_scale, widen(v)), dtype)


@gluon.jit
def decayed(state: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """Under one running product. The wait waits for nothing, but without it ptxas would add a full one."""
    return mma.finish(state, 1) * decay


@gluon.jit
def lean_step(state: gl.tensor, s: gl.tensor, tile: Inputs) -> gl.tensor:
    """One product at a time, in 176 registers. `s` is the state in 16 bits."""
    k, q, prepared = mma.locate(tile.keys), mma.locate(tile.queries), mma.locate(tile.prepared)
    decay = load_decay(tile)
    sk = mma.with_rows(s, k)
    ptx.pin()
    v, k_scale = load_transposed(tile.v, s.dtype), load_vector(tile.prepared + record.K_SCALE, 64)
    state = decayed(state, decay)
    r = residual(mma.finish(sk, 0), k_scale, v, s.dtype)
    u = mma.finish(mma.with_triangle(r, prepared, UPDATE, None), 0)
    state = mma.finish(mma.with_columns(narrow(u, s.dtype), k, state), 0)
    sq = mma.with_rows(s, q)
    ptx.pin()
    q_scale = load_vector(tile.prepared + record.Q_SCALE, 64)
    o = mma.with_triangle(r, prepared, READOUT, mma.finish(sq, 0) * q_scale)
    store_transposed(tile.v, narrow(mma.finish(o, 0), s.dtype))
    return state


@gluon.jit
def load_ahead(tile: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """What `start_fast_step` needs in registers. The previous step's last product hides these loads."""
    return load_transposed(tile.v, dtype), load_decay(tile), load_vector(tile.prepared + record.K_SCALE, 64)


@gluon.jit
def start_fast_step(state: gl.tensor, ahead: gl.tuple, tile: gl.tuple, dtype: gl.constexpr) -> gl.tensor:
    """With the arithmetic placed under the products, in 216 registers.

    The last product, which makes the new state, is left running.
    """
    k, q, prepared = mma.locate(tile.keys), mma.locate(tile.queries), mma.locate(tile.prepared)
    writes = mma.locate(tile.writes) if _per_channel(tile.type) else k
    v, decay, k_scale = ahead
    s = narrow(state, dtype)
    sk = mma.with_rows(s, k)
    ptx.pin()
    state = decayed(state, decay)
    ptx.pin()
    sq = mma.with_rows(s, q)
    ptx.pin()
    r = residual(mma.finish(sk, 1), k_scale, v, dtype)
    q_scale = load_vector(tile.prepared + record.Q_SCALE, 64)
    u = mma.with_triangle(r, prepared, UPDATE, None)
    ptx.pin()
    o = mma.with_triangle(r, prepared, READOUT, mma.finish(sq, 1) * q_scale)
    ptx.pin()
    state = mma.with_columns(narrow(mma.finish(u, 1), dtype), writes, state)
    ptx.pin()
    store_transposed(tile.v, narrow(mma.finish(o, 1), dtype))
    return state


@gluon.jit
def start_silent_step(state: gl.tensor, ahead: gl.tuple, tile: Inputs, dtype: gl.constexpr) -> gl.tensor:
    """The same without the output, in three quarters of the time."""
    k, prepared = mma.locate(tile.keys), mma.locate(tile.prepared)
    v, decay, k_scale = ahead
    sk = mma.with_rows(narrow(state, dtype), k)
    ptx.pin()
    v, state = ptx.settled(widen(v)), decayed(state, decay)
    ptx.pin()
    u = mma.with_triangle(residual(mma.finish(sk, 0), k_scale, v, dtype), prepared, UPDATE, None)
    state = mma.with_columns(narrow(mma.finish(u, 0), dtype), k, state)
    ptx.pin()
    return state
