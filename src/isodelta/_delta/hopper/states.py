"""A chain's half of a state, 64 value channels by 128 key channels, on its way in and out of global memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import buffers, ptx, record
from isodelta._delta.hopper.fragments import BLOCK, cut, indices, narrow, own_block
from isodelta._delta.hopper.schedule import FAULTY, LIVE, PADDING, Piece, Slots, Stretch, index
from isodelta._delta.hopper.step import spans, stored
from isodelta._delta.hopper.step.stored import Storage

# A flag is raised when it holds this, and its reader lowers it. So new memory needs no launch to clear it.
RAISED = gl.constexpr(0x5E1F_C1EA_2ED0_F1A6)
HANDOVER_FLOATS = gl.constexpr(128 * 128 + 32)  # for each cluster: a state, then a flag for each of the chains' warps
RELAY_FLOATS = gl.constexpr(buffers.record_distances(6)[0] * record.SIZE.value // 4)  # for each cluster of six


class Pool(NamedTuple):
    """States [slots, HV, K, V]. The inner strides are constants, so that a thread needs one address."""

    pointer: Any
    slot_stride: Any
    head_stride: Any
    key_stride: Any
    value_stride: Any


class States(NamedTuple):
    initial: Pool | None
    final: Pool | None
    checkpoints: Pool | None
    checkpoint_rows: Slots | None
    cache: Storage | None  # in place of those, with `Batch.spans`
    handover: Any
    last: Any  # any constant: Triton 3.6 sees those in the pools only if one follows here


@gluon.jit
def _own_elements(half: gl.tensor) -> gl.tuple:
    """The value and key channel of this thread's first element, and the constant steps from it to each of them."""
    thread = ptx.thread_here()
    value, key = indices(128)
    return 64 * half + 16 * (thread >> 5 & 3) + (thread >> 2 & 7), 2 * (thread & 3), value & 8, key & ~6


@gluon.jit
def _locate(pool: Pool, slot: gl.tensor, head: gl.tensor, half: gl.tensor) -> gl.tuple:
    """The pointers, and whether the first is aligned to eight bytes."""
    base = pool.pointer + slot.to(gl.int64) * pool.slot_stride + head.to(gl.int64) * pool.head_stride
    aligned = base.to(gl.int64) & 7 == 0
    value, key, value_steps, key_steps = _own_elements(half)
    base += value.to(gl.int64) * pool.value_stride + key.to(gl.int64) * pool.key_stride
    return base + (value_steps.to(gl.int64) * pool.value_stride + key_steps.to(gl.int64) * pool.key_stride), aligned


@gluon.jit
def _load(pool: Pool, slot: gl.tensor, head: gl.tensor, half: gl.tensor) -> gl.tensor:
    pointers, aligned = _locate(pool, slot, head, half)
    if pool.key_stride == 1 and pool.value_stride % 4 == 0 and aligned:
        state = ptx.load_global(pointers, True).to(gl.float32)
    else:
        state = ptx.load_global(pointers, False).to(gl.float32)
    return state


@gluon.jit
def _store_fours(pointers: gl.tensor, x: gl.tensor) -> None:
    """Neighbouring lanes trade pairs, so that each store fills whole sectors. Half a sector costs L2 a read too."""
    text: gl.constexpr = """{ .reg .pred odd; .reg .b32 a, b; setp.ne.b32 odd, $20, 0;
        selp.b32 a, $8, $10, odd; shfl.sync.bfly.b32 b, a, 1, 31, -1;
        selp.b32 a, b, $8, odd; selp.b32 b, $10, b, odd; st.global.v2.b32 [$12], {a, b};
        selp.b32 a, $9, $11, odd; shfl.sync.bfly.b32 b, a, 1, 31, -1;
        selp.b32 a, b, $9, odd; selp.b32 b, $11, b, odd; st.global.v2.b32 [$14], {a, b}; }"""
    odd = ptx.thread_here() & 1
    strips, addresses = cut(x), cut(pointers + 6 * odd)
    for j in gl.static_range(8):
        operands = narrow(strips[j], pointers.dtype.element_ty), addresses[j].to(gl.int64), odd
        gl.inline_asm_elementwise(text, "=r," * 8 + "r," * 4 + "l," * 8 + "r" + ",r" * 7, operands, gl.int32, False, 8)


@gluon.jit
def _store(pool: Pool, slot: gl.tensor, head: gl.tensor, half: gl.tensor, state: gl.tensor) -> None:
    pointers, aligned = _locate(pool, slot, head, half)
    if pool.key_stride == 1 and pool.value_stride % 4 == 0 and aligned:
        if pool.pointer.dtype.element_ty == gl.float32:
            ptx.store_global(pointers, state, True)
        else:
            _store_fours(pointers, state)
    else:
        ptx.store_global(pointers, state, False)


@gluon.jit
def parked(base: gl.tensor, half: gl.tensor) -> gl.tensor:
    """The pointers into a state that only chains read, in an order that suits the registers."""
    value, key, value_steps, key_steps = _own_elements(half)
    return base + (8 * value + key) + (8 * value_steps + 128 * (key_steps & ~7) + (key_steps & 1))


@gluon.jit
def _handover(states: States, team: gl.tensor, half: gl.tensor) -> gl.tuple:
    """The state that this team leaves for the next, and this warp's flag."""
    base = states.handover + (team * gl.num_programs(1) + gl.program_id(1)) * HANDOVER_FLOATS
    twin = gl.program_id(0) >> 1  # twins write the same values
    return parked(base, half), base + 128 * 128 + 2 * (8 * twin + 4 * half + own_block())


@gluon.jit
def relay_of(states: States) -> gl.tensor:
    """The address of the ring through which a cluster of six passes its records. It follows all the handovers."""
    clusters = gl.num_programs(2) * gl.num_programs(1)
    cluster = gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)
    return (states.handover + clusters * HANDOVER_FLOATS + cluster * RELAY_FLOATS).to(gl.int64)


@gluon.jit
def load_state(states: States, stretch: Stretch, piece: Piece, half: gl.tensor) -> gl.tensor:
    state = gl.zeros([64, 128], gl.float32, BLOCK) + gl.where(piece.status == FAULTY, float("nan"), 0.0)
    if piece.resumes:
        pointers, flag = _handover(states, gl.program_id(2) - 1, half)
        text: gl.constexpr = """{ .reg .pred p; .reg .b64 seen;
            again: ld.acquire.gpu.global.b64 seen, [$1]; setp.ne.b64 p, seen, $2; @p bra again;
            bar.warp.sync -1; st.relaxed.gpu.global.b64 [$1], 0; }"""
        ptx.do(text, ",l,l", (flag, RAISED))
        state = ptx.load_global(pointers, True)
    elif states.cache is not None:
        slot = gl.load(spans.field(stretch.batch.spans, piece.sequence + 1, spans.SLOT))
        if slot >= 0:
            home = stored.home(states.cache, slot, piece.head)
            state = stored.load(home.state, half, states.cache.pointer.dtype.element_ty)
    elif states.initial is not None:
        if piece.status == LIVE:
            slots = stretch.batch.initial_slots
            slot = piece.sequence if slots is None else index(slots.indices, piece.sequence)
            state = _load(states.initial, slot, piece.head, half)
    return state


@gluon.jit
def store_state(states: States, stretch: Stretch, piece: Piece, half: gl.tensor, state: gl.tensor) -> None:
    if piece.pauses:
        pointers, flag = _handover(states, gl.program_id(2), half)
        ptx.store_global(pointers, state, True)
        ptx.sync_warp()
        if ptx.lane() == 0:
            ptx.do("st.release.gpu.global.b64 [$1], $2;", ",l,l", (flag, RAISED))
    elif states.final is not None:
        if stretch.batch.final_slots is None:
            slot, wanted = piece.sequence, piece.status != PADDING
        else:
            slot = index(stretch.batch.final_slots.indices, piece.sequence)
            wanted = (piece.status == LIVE) & (slot >= 0)
        if wanted:
            _store(states.final, slot, piece.head, half, state)


@gluon.jit
def store_cached(cache: Storage, slot: gl.tensor, piece: Piece, half: gl.tensor, state: gl.tensor) -> None:
    stored.store(stored.home(cache, slot, piece.head).state, half, state, cache.pointer.dtype.element_ty)


@gluon.jit
def store_checkpoint(states: States, piece: Piece, half: gl.tensor, token: gl.tensor, state: gl.tensor) -> None:
    """`state` is the one before `token`, which begins a tile."""
    if states.checkpoint_rows is not None:
        if piece.status == LIVE:
            row = index(states.checkpoint_rows.indices, (token >> 6) + piece.sequence)
            if (row >= 0) & (row < states.checkpoint_rows.limit):
                _store(states.checkpoints, row, piece.head, half, state)


@gluon.jit
def convert(
    pool: Pool, place: gl.tuple, at: gl.tensor, exists: gl.tensor, filler: gl.tensor, INWARD: gl.constexpr,
    dtype: gl.constexpr,
) -> None:  # fmt: skip
    """Between the pool's (row, head, half) and a slot's state. Outward, one that does not exist gives `filler`."""
    if not INWARD:
        state = gl.zeros([64, 128], gl.float32, BLOCK) + filler
        if exists:
            state = stored.load(at, place[2], dtype)
        _store(pool, *place, state)
    elif exists:
        stored.store(at, place[2], _load(pool, *place), dtype)
