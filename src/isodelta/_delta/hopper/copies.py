"""The four single warps that move a block's data: K, Q and gates in; records between blocks; V in; O out."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.gates import log_decay, strength
from isodelta._delta.hopper import buffers, prepare, ptx, record
from isodelta._delta.hopper.buffers import (
    GATES,
    KEYED,
    KEYS,
    PREPARED,
    QUERIES,
    READY,
    RECEIVED,
    RELEASED,
    STORED,
    VALUES,
    WRITTEN,
)
from isodelta._delta.hopper.fragments import MATRIX
from isodelta._delta.hopper.schedule import Indices, Stretch, Tile, index, offset
from isodelta._delta.hopper.step import spans

OUT = gl.constexpr(3)  # the tensor maps are the kernel's first arguments, in the order KEYS, QUERIES, VALUES, OUT
_FORWARD, _ALWAYS = gl.constexpr("gated_delta_forward"), gl.constexpr(True)


class PerToken(NamedTuple):
    """A tensor [B, T, HV, ...]."""

    pointer: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any


class Gates(NamedTuple):
    g: PerToken
    beta: PerToken
    a_log: Indices | None
    dt_bias: Indices | None
    lower_bound: Any
    beta_scale: Any
    linear: Any
    channel_stride: Any = None  # for KDA, that of dt_bias; g's channels are dense


@gluon.jit
def chains(BLOCKS: gl.constexpr) -> gl.tensor:
    """Whether this block runs a chain."""
    return True if buffers.chaining(BLOCKS) == BLOCKS else gl.program_id(0) < buffers.chaining(BLOCKS)


@gluon.jit
def _prepares(t: gl.tensor, BLOCKS: gl.constexpr) -> gl.tensor:
    return True if BLOCKS == 1 else gl.program_id(0) == BLOCKS - 2 + (t & 1)


@gluon.constexpr_function
def _address_of_map(name: int, kernel: str) -> str:
    return f"cvta.param.u64 $0, {kernel}_param_{3 * name};"  # Triton adds a size and a stride to each


@gluon.jit
def tensor_map(name: gl.constexpr, kernel: gl.constexpr = _FORWARD) -> gl.tensor:
    """Gluon does not give out the address of an argument."""
    return gl.inline_asm_elementwise(_address_of_map(name, kernel), "=l", [], gl.int64, True, 1)


@gluon.jit
def coordinates(tile: Tile, head: gl.tensor, half: gl.tensor) -> gl.tuple:
    """Coordinates in a map from `forward.tile_map`, which make the copy engine stop after the tile's rows."""
    return gl.to_tensor(64 * half), 64 - tile.rows, tile.start + tile.rows, head, gl.to_tensor(tile.batch_row)


@gluon.jit
def pointer_to(x: PerToken, batch_row: gl.tensor, token: gl.tensor, head: gl.tensor) -> gl.tensor:
    return x.pointer + batch_row * x.batch_stride + token * x.token_stride + head * x.head_stride


@gluon.constexpr_function
def _is_opening(tile: gl.tuple_type) -> bool:
    """Whether it is a `schedule.Opening`, and no `Tile`."""
    return "image" in tile.fields


@gluon.jit
def load_wide(
    ring: gl.constexpr,
    t: gl.tensor,
    tile: Tile,
    head: gl.tensor,
    to: gl.constexpr,
    BLOCKS: gl.constexpr,
    KERNEL: gl.constexpr = _FORWARD,
) -> None:
    at, keyed = buffers.at(ring, t, BLOCKS), buffers.barrier(KEYED, t, BLOCKS)
    for half in gl.static_range(2):
        ptx.load_box(at + half * MATRIX, tensor_map(ring, KERNEL), coordinates(tile, head, half), keyed, to)


@gluon.jit
def _load_keys(
    t: gl.tensor, tile: gl.tuple, group: gl.tensor, BLOCKS: gl.constexpr, KERNEL: gl.constexpr, with_q: gl.tensor
) -> None:
    head = tile.head // group
    with_q &= buffers.emits(t, BLOCKS) | (not chains(BLOCKS))
    if chains(BLOCKS):
        buffers.wait(RELEASED, t - buffers.depth(KEYS, BLOCKS), BLOCKS)
    else:  # it sees every other tile, so it comes round its ring, of odd depth, half as often
        buffers.wait(PREPARED, t - 2 * buffers.depth(QUERIES, BLOCKS), BLOCKS)
    keyed = buffers.barrier(KEYED, t, BLOCKS)
    gates_size: gl.constexpr = spans.IMAGE - spans.GATES if _is_opening(tile.type) else 0
    ptx.expect(keyed, gl.where(with_q, 4 * MATRIX, 2 * MATRIX) + gates_size)
    if _is_opening(tile.type):
        first = tile.image - (tile.head - head * group) * spans.IMAGE
        last = first + (group - 1) * spans.IMAGE
        ptx.load_bytes(buffers.at(KEYS, t, BLOCKS), first + spans.KEYS, 2 * MATRIX, keyed)
        if with_q:
            ptx.load_bytes(buffers.at(QUERIES, t, BLOCKS), last + spans.QUERIES, 2 * MATRIX, keyed)
        ptx.load_bytes(buffers.at(GATES, t, BLOCKS), tile.image + spans.GATES, gates_size, keyed)
    elif (BLOCKS == 1) | (not chains(BLOCKS)):
        if with_q:
            load_wide(QUERIES, t, tile, head, 0, BLOCKS, KERNEL)
        load_wide(KEYS, t, tile, head, 0, BLOCKS, KERNEL)
    elif gl.program_id(0) == 0:  # one chaining block loads K for all, and another Q for its pair
        load_wide(KEYS, t, tile, head, (1 << buffers.chaining(BLOCKS)) - 1, BLOCKS, KERNEL)
    elif with_q & (gl.program_id(0) == 1):
        load_wide(QUERIES, t, tile, head, 0b11, BLOCKS, KERNEL)
    elif BLOCKS == 6 and with_q & (gl.program_id(0) == 3):
        load_wide(QUERIES, t, tile, head, 0b1100, BLOCKS, KERNEL)


@gluon.jit
def load_gates(gates: Gates, tile: Tile, row: gl.tensor) -> gl.tuple:
    live = row < tile.rows
    g = gl.load(pointer_to(gates.g, tile.batch_row, tile.start + row, tile.head), live)
    return live, g, gl.load(pointer_to(gates.beta, tile.batch_row, tile.start + row, tile.head), live)


@gluon.jit
def apply_gates(gates: Gates, loaded: gl.tuple, a_log: gl.tensor | None, dt_bias: gl.tensor | None) -> gl.tuple:
    """A row past the sequence's end neither decays nor writes."""
    live, g, beta = loaded
    g = log_decay(g, a_log, dt_bias, gates.lower_bound, gates.linear)
    return gl.where(live, g, 0.0), gl.where(live, strength(beta, gates.beta_scale), 0.0)


@gluon.jit
def feed_keys(
    t: gl.tensor,
    tile: gl.tuple,
    group: gl.tensor,
    gates: Gates,
    BLOCKS: gl.constexpr,
    KERNEL: gl.constexpr = _FORWARD,
    with_q: gl.tensor = _ALWAYS,
) -> None:
    if not _is_opening(tile.type) and _prepares(t, BLOCKS):
        even, odd = load_gates(gates, tile, 2 * ptx.lane()), load_gates(gates, tile, 2 * ptx.lane() + 1)
        a_log = None if gates.a_log is None else index(gates.a_log, tile.head)
        dt_bias = None if gates.dt_bias is None else index(gates.dt_bias, tile.head)
        _load_keys(t, tile, group, BLOCKS, KERNEL, with_q)  # its wait hides the loads above
        even, odd = apply_gates(gates, even, a_log, dt_bias), apply_gates(gates, odd, a_log, dt_bias)
        prepare.store_gates(buffers.at(GATES, t, BLOCKS), even, odd)
        ptx.arrive(buffers.barrier(KEYED, t, BLOCKS))
    elif chains(BLOCKS) or (_is_opening(tile.type) and _prepares(t, BLOCKS)):
        _load_keys(t, tile, group, BLOCKS, KERNEL, with_q)
        ptx.arrive(buffers.barrier(KEYED, t, BLOCKS))


@gluon.jit
def scale_key(keys: gl.tensor, prepared: gl.tensor, row: gl.tensor) -> None:
    """By the power of two that the record names. Each thread takes a row."""
    address = prepared + record.KEY_POWERS + row
    power = gl.inline_asm_elementwise("ld.shared.s8 $0, [$1];", "=r,r", [address], gl.int32, False, 1)
    if power != 0:
        factor = (127 + power << 23).to(gl.float32, bitcast=True).to(gl.float16)
        for half in gl.static_range(2):
            ptx.scale_row(keys + half * MATRIX + 128 * row, factor)
        ptx.fence_copy_engine()


@gluon.jit
def _hand_to_chain(t: gl.tensor, at: gl.tensor, dtype: gl.constexpr, BLOCKS: gl.constexpr) -> None:
    """The record is at `at` in this block. fp16 keys first get their powers of two, of which most tiles have none."""
    if dtype == gl.float16:
        for i in gl.static_range(2):
            scale_key(buffers.at(KEYS, t, BLOCKS), at, 32 * i + ptx.lane())
    ptx.arrive(buffers.barrier(READY, t, BLOCKS))


@gluon.jit
def share_records(tiles: gl.tensor, dtype: gl.constexpr, BLOCKS: gl.constexpr, relay: gl.tensor | None = None) -> None:
    block = gl.program_id(0)
    for t in range(tiles):
        at = buffers.record_at(t, block, BLOCKS)
        arrival = buffers.barrier(RECEIVED if dtype == gl.float16 else READY, t, BLOCKS)
        if _prepares(t, BLOCKS):
            buffers.wait(PREPARED, t, BLOCKS)
            ptx.fence_copy_engine()
            if BLOCKS <= 2:
                _hand_to_chain(t, at, dtype, BLOCKS)
            if BLOCKS == 6:  # only a load can be multicast, and four copies between blocks would take too long
                place = relay + ptx.remainder(t, buffers.record_distances(BLOCKS)[0]) * record.SIZE
                ptx.store_bytes(place, at, record.SIZE)
                buffers.wait(RELEASED, t - buffers.record_distances(BLOCKS)[1], BLOCKS)
                ptx.load_bytes(at, place, record.SIZE, arrival, 0b1111)
            elif BLOCKS >= 2:
                buffers.wait(RELEASED, t - buffers.record_distances(BLOCKS)[1], BLOCKS)
                for i in gl.static_range(BLOCKS // 2):
                    target = 1 - block if BLOCKS == 2 else i
                    ptx.send(at, buffers.record_at(t, target, BLOCKS), record.SIZE, target, arrival)
        elif chains(BLOCKS):
            buffers.wait(KEYED, t, BLOCKS)
            ptx.expect(arrival, record.SIZE)
            if dtype == gl.float16:
                buffers.wait(RECEIVED, t, BLOCKS)
                _hand_to_chain(t, at, dtype, BLOCKS)


@gluon.jit
def feed_values(t: gl.tensor, tile: gl.tuple, BLOCKS: gl.constexpr, source: gl.tensor | None = None) -> None:
    at, ready = buffers.at(VALUES, t, BLOCKS), buffers.barrier(READY, t, BLOCKS)
    buffers.wait(STORED, t - buffers.depth(VALUES, BLOCKS), BLOCKS)
    ptx.expect(ready, buffers.halves(BLOCKS) * MATRIX)
    for i in gl.static_range(buffers.halves(BLOCKS)):
        if _is_opening(tile.type):
            ptx.load_bytes(
                at + i * MATRIX, tile.image + spans.VALUES + MATRIX * (buffers.first_half(BLOCKS) + i), MATRIX, ready
            )
        else:
            place = coordinates(tile, tile.head, buffers.first_half(BLOCKS) + i)
            ptx.load_box(at + i * MATRIX, tensor_map(VALUES) if source is None else source, place, ready, 0)


@gluon.jit
def store_output(t: gl.tensor, tile: gl.tuple, BLOCKS: gl.constexpr, target: gl.tensor | None = None) -> None:
    at = buffers.at(VALUES, t, BLOCKS)
    buffers.wait(WRITTEN, t, BLOCKS)
    if tile.blank:
        for i in gl.static_range(0, buffers.halves(BLOCKS) * MATRIX, 512):
            ptx.do("st.shared.v4.b32 [$1], {0, 0, 0, 0};", ",r", (ptx.opaque_add(at, 16 * ptx.lane()) + i,))
    ptx.fence_copy_engine()
    ptx.sync_warp()
    if _is_opening(tile.type):  # the swizzle follows the address, so a box may begin at any row
        at += 128 * tile.old
    for i in gl.static_range(buffers.halves(BLOCKS)):
        place = coordinates(tile, tile.head, buffers.first_half(BLOCKS) + i)
        if buffers.emits(t, BLOCKS):
            ptx.store_box(at + i * MATRIX, tensor_map(OUT) if target is None else target, place)
    ptx.await_stores()
    ptx.arrive(buffers.barrier(STORED, t, BLOCKS))


@gluon.jit
def fill_margins(stretch: Stretch, out: PerToken) -> None:
    """Rows outside the sequences: zeros, or NaN after a bad offset. One warp of each cluster takes a share."""
    batch = stretch.batch
    first, last = offset(batch, stretch.sound, 0), offset(batch, stretch.sound, batch.sequences)
    cluster, clusters = (
        gl.program_id(2) * gl.num_programs(1) + gl.program_id(1),
        gl.num_programs(2) * gl.num_programs(1),
    )
    for i in range(cluster, batch.tokens - (last - first), clusters):
        token = gl.where(i < first, i, i - first + last)
        bits = gl.where((i >= first) & (stretch.sound < batch.sequences), 0x7FFF7FFF, 0)
        for head in range(batch.bundles * gl.num_programs(1)):
            ptx.do("st.global.v2.b32 [$1], {$2, $2};", ",l,r", (pointer_to(out, 0, token, head) + 4 * ptx.lane(), bits))
