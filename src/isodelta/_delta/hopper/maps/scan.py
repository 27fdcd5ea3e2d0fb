"""The kernel of `split.scan`. A block takes 16 columns of one head's state, or its gradient, through a chain of maps.

Fetching and splitting M takes longer than using it, so two pairs of warpgroups take the steps in turns. They hand on
the state through shared memory, as three bf16 terms. M has two, which keep the identity and 8 bits of what it lacks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import copies, fragments, mma, ptx
from isodelta._delta.hopper.fragments import BLOCK, MATRIX, cut, glue, indices, narrow, store_block, widen
from isodelta._delta.hopper.maps.reach import follow
from isodelta._delta.hopper.states import Pool

SPAN, _DENSE = gl.constexpr(16), gl.constexpr(1)
_LOAD_FLOATS = gl.constexpr("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];")
# After two places for the state, each pair has one for M: four boxes of 128 rows and 32 floats.
_BOX = gl.constexpr(2 * MATRIX.value)
_STAGING, _BARRIERS = gl.constexpr(4 * MATRIX.value), gl.constexpr(4 * MATRIX.value + 8 * _BOX.value)
SHARED = gl.constexpr(_BARRIERS.value + 16)


@gluon.jit
def _own_rows(base: gl.tensor, stride: gl.tensor, MIXED: gl.constexpr, step: gl.tensor = _DENSE) -> gl.tensor:
    """Into a matrix of 128 rows that two neighbouring warpgroups share."""
    thread = ptx.thread_here()
    row, column = indices(SPAN)
    base += stride * (16 * (thread >> 5 & 7) + _mix(thread >> 2 & 7, MIXED)) + step * 2 * (thread & 3)
    return base + (stride * (row & 8) + step * (column & ~6))


@gluon.jit
def _mix(i: gl.tensor, MIXED: gl.constexpr) -> gl.tensor:
    """`ldmatrix` hands out each eight of M's floats in this order. Going forward, the state's rows follow it."""
    return i >> 1 | (i & 1) << 2 if MIXED else i


@gluon.jit
def _request(matrix: gl.tensor, pair: gl.tensor) -> None:
    """Once the whole pair has read the last one."""
    ptx.do("bar.sync $1, 256;", ",r", (3 + pair,))
    if ptx.warp() & 7 == 0:
        barrier, zero = ptx.shared(_BARRIERS) + 8 * pair, gl.to_tensor(0)
        ptx.expect(barrier, 4 * _BOX)
        for i in gl.static_range(4):
            at, place = ptx.shared(_STAGING) + (4 * pair + i) * _BOX, (gl.to_tensor(64 * i), zero, matrix, zero, zero)
            ptx.load_box(at, copies.tensor_map(0, "gated_delta_scan"), place, barrier, 0)


@gluon.jit
def _receive(pair: gl.tensor, parity: gl.tensor, BACK: gl.constexpr) -> gl.tensor:
    """M, or its transpose."""
    ptx.wait(ptx.shared(_BARRIERS) + 8 * pair, parity)
    at, own, lane = ptx.shared(_STAGING) + 4 * _BOX * pair, ptx.thread_here() >> 5 & 7, ptx.lane()
    if BACK:
        row, column = indices(128)
        at += (own >> 1) * _BOX + 256 * (lane & 3) + 4 * (lane >> 2 & 3)
        at += 16 * (4 * (own & 1) + (lane >> 4) ^ 2 * (lane & 3))
        return ptx.load_shared((at ^ 4 * (row & 8) + 16 * (column & 1)) + 128 * (column & ~6))
    else:
        row = _mix(lane & 7, True)
        strips: gl.tuple = ()
        at += 128 * (16 * own + (lane >> 1 & 8) + row) + 16 * (lane >> 3 & 1 ^ row)
        like = gl.zeros([64, 8], gl.int32, BLOCK)
        for j in gl.static_range(16):
            address = (at ^ 32 * (j % 4)) + j // 4 * _BOX + like
            strips += (gl.inline_asm_elementwise(_LOAD_FLOATS, "=f,=f,=f,=f,r,r,r,r", [address], gl.float32, False, 4),)
        return glue(strips)


@gluon.jit
def _hand_on(state: gl.tensor, to: gl.tensor) -> None:
    at = ptx.read("global_smem") + (2 * to + (ptx.read("%tid.x") >> 7 & 1)) * MATRIX
    for j in gl.static_range(3):
        term = narrow(state, gl.bfloat16)
        store_block(fragments.transposed_at(at, j, fragments.own_block()), term, True)
        state -= widen(term)
    ptx.fence_copy_engine()
    ptx.do("bar.arrive $1, 512;", ",r", (to,))


@gluon.jit
def _mapped(high: gl.tensor, low: gl.tensor, constant: gl.tensor, pair: gl.tensor) -> gl.tensor:
    """Waits for the state. The small products are summed first."""
    ptx.do("bar.sync $1, 512;", ",r", (pair,))
    terms = mma.locate(ptx.read("global_smem") + 2 * pair * MATRIX)
    by_low, by_third = mma.with_strip(low, terms), mma.with_strip(high, terms + 256)
    by_first, by_second = cut(mma.finish(mma.with_strip(high, terms, 2), 0))
    return by_first + (by_second + (mma.finish(by_third, 0) + mma.finish(by_low, 0)) + constant)


@gluon.jit
def _load_constant(
    own: gl.tensor, matrix: gl.tensor, maps: gl.tensor, width: gl.tensor, wanted: gl.tensor, BACK: gl.constexpr
) -> gl.tensor:
    constant, column = gl.zeros([64, 16], gl.float32, BLOCK), SPAN * gl.program_id(0)
    if wanted & (column < 128):
        at = own if BACK else maps + matrix.to(gl.int64) * (128 * 256) + column
        constant = ptx.load_global(_own_rows(at, width if BACK else 256, not BACK), True)
    return constant


@gluon.jit
def gated_delta_scan(
    m_map: gl.base_value,
    maps: gl.tensor,
    chains: gl.tensor,
    states: gl.tensor,
    starts: Pool | None,
    count: gl.tensor,
    width: gl.tensor,
    BACK: gl.constexpr,
) -> None:
    """The grid is (width / 16, HV, a few chains)."""
    pair, column, head, v_heads = ptx.warp() >> 3, SPAN * gl.program_id(0), gl.program_id(1), gl.num_programs(1)
    ptx.declare_shared()
    if ptx.warp() & 7 == 0:
        ptx.init_barrier(ptx.shared(_BARRIERS) + 8 * pair, 1)
        ptx.do("prefetch.tensormap [$1];", ",l", (copies.tensor_map(0, "gated_delta_scan"),))
    ptx.fence_copy_engine()
    ptx.do("bar.sync 2, 512;")
    follow()
    stride, parity = -v_heads if BACK else v_heads, 0
    for n in range(gl.program_id(2), count, gl.num_programs(2)):
        first, steps, first_map = gl.load(chains + 3 * n), gl.load(chains + 3 * n + 1), gl.load(chains + 3 * n + 2)
        first, steps, first_map = ptx.uniform(first), ptx.uniform(steps), ptx.uniform(first_map)
        if steps >= (1 if starts is None else 0):
            start = states + ((first + BACK * steps).to(gl.int64) * v_heads + head) * (128 * width) + column
            own = start + (pair + 1) * stride * (128 * width)
            matrix = (first_map + BACK * (steps - 1)) * v_heads + pair * stride + head
            if pair < steps:
                _request(matrix, pair)
            if pair == 1:
                if starts is None:
                    state = ptx.load_global(_own_rows(start, width, not BACK), True)
                else:
                    source = starts.pointer + n * starts.slot_stride + head * starts.head_stride
                    source += column * starts.value_stride
                    state = ptx.load_global(_own_rows(source, starts.key_stride, True, starts.value_stride), False)
                    ptx.store_global(_own_rows(start, width, True), state, True)
                if steps > 0:
                    _hand_on(state, 1 - pair)
            constant = _load_constant(own, matrix, maps, width, pair < steps, BACK)
            for left in range(steps - pair, 0, -2):
                whole, matrix, parity = _receive(pair, parity, BACK), matrix + 2 * stride, parity ^ 1
                high = narrow(whole, gl.bfloat16)
                low = narrow(whole - widen(high), gl.bfloat16)
                ptx.pin()
                if left > 2:
                    _request(matrix, pair)
                state = _mapped(high, low, constant, pair)
                if left > 1:
                    _hand_on(state, 1 - pair)
                ptx.store_global(_own_rows(own, width, not BACK), state, True)
                own += 2 * stride * (128 * width)
                constant = _load_constant(own, matrix, maps, width, left > 2, BACK)
            ptx.do("bar.sync 2, 512;")
