"""The kernel of `split.scan`. A block takes 16 columns of one head's state, or its gradient, through a chain of maps.

Fetching and splitting M takes longer than using it, so two pairs of warpgroups take the steps in turns. They hand on
the state through shared memory, as three bf16 terms. M has two, which keep the identity and 8 bits of what it lacks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import fragments, mma, ptx
from isodelta._delta.hopper.fragments import MATRIX, cut, indices, narrow, store_block, widen

COLUMNS = gl.constexpr(16)
# A warp stages 16 rows of M or, going back, 16 columns. These pitches, in bytes, put a load's lanes in different banks.
_WIDE, _NARROW = gl.constexpr(512 + 32), gl.constexpr(64 + 16)
SHARED = gl.constexpr(4 * MATRIX.value + 16 * 128 * _NARROW.value)


@gluon.jit
def own_rows(base: gl.tensor, stride: gl.tensor, width: gl.constexpr) -> gl.tensor:
    """Into a matrix of 128 rows that two neighbouring warpgroups share."""
    thread = ptx.thread_here()
    row, column = indices(width)
    base += stride * (16 * (thread >> 5 & 7) + (thread >> 2 & 7)) + 2 * (thread & 3)
    return base + (stride * (row & 8) + (column & ~6))


@gluon.jit
def _staging() -> gl.tensor:
    return ptx.read("global_smem") + 4 * MATRIX + 128 * _NARROW * (ptx.read("%tid.x") >> 5)


@gluon.jit
def _request(matrix: gl.tensor, BACK: gl.constexpr) -> None:
    """Loaded straight into registers, M would come in pieces of 32 bytes, which takes a third longer."""
    own, lane = 16 * (ptx.read("%tid.x") >> 5 & 7), ptx.lane()
    if BACK:
        source, target = matrix + own + 256 * (lane >> 2) + 4 * (lane & 3), _NARROW * (lane >> 2) + 16 * (lane & 3)
    else:
        source, target = matrix + 256 * own + 4 * lane, 16 * lane
    target += _staging()
    ptx.sync_warp()
    for i in gl.static_range(16):
        places = target + i * (8 * _NARROW if BACK else _WIDE), source + i * (8 * 256 if BACK else 256)
        ptx.do("cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", places)


@gluon.jit
def _receive(BACK: gl.constexpr) -> gl.tensor:
    """M, or its transpose."""
    row, column = indices(128)
    ptx.do("cp.async.wait_all;")
    ptx.sync_warp()
    if BACK:
        at = ptx.opaque_add(_staging(), 4 * (ptx.lane() >> 2) + 2 * _NARROW * (ptx.lane() & 3))
        return ptx.load_shared(at + (4 * (row & 8) + _NARROW * (column & ~6)))
    else:
        at = ptx.opaque_add(_staging(), _WIDE * (ptx.lane() >> 2) + 8 * (ptx.lane() & 3))
        addresses = at + (_WIDE * (row & 8) + 4 * (column & ~7))
        text: gl.constexpr = "ld.shared.v2.f32 {$0, $1}, [$2];"
        return gl.inline_asm_elementwise(text, "=f,=f,r,r", [addresses], gl.float32, False, 2)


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
def gated_delta_scan(
    maps: gl.tensor, firsts: gl.tensor, states: gl.tensor, chains: gl.tensor, width: gl.tensor, BACK: gl.constexpr
) -> None:
    """The grid is (width / 16, HV, a few chains)."""
    ptx.declare_shared()
    ptx.do("bar.sync 2, 512;")
    ptx.do("griddepcontrol.wait;")
    ptx.do("griddepcontrol.launch_dependents;")
    pair, column, head, v_heads = ptx.warp() >> 3, COLUMNS * gl.program_id(0), gl.program_id(1), gl.num_programs(1)
    stride = -v_heads if BACK else v_heads
    for n in range(gl.program_id(2), chains, gl.num_programs(2)):
        first, last = ptx.uniform(gl.load(firsts + n)), ptx.uniform(gl.load(firsts + n + 1) - 1)
        if first < last:
            row = gl.cast(last if BACK else first, gl.int64)
            own = states + (row * v_heads + head) * (128 * width) + column
            at = maps + ((row - BACK - n) * v_heads + pair * stride + head) * (128 * 256)
            if first + pair < last:
                _request(at + 128, BACK)
            if pair == 1:
                _hand_on(ptx.load_global(own_rows(own, width, COLUMNS), True), 1 - pair)
            own += (pair + 1) * stride * (128 * width)
            for left in range(last - first - pair, 0, -2):
                source = own_rows(own, width, COLUMNS) if BACK else own_rows(at + column, 256, COLUMNS)
                constant = ptx.load_global(source, True)
                matrix, at = _receive(BACK), at + 2 * stride * (128 * 256)
                high = narrow(matrix, gl.bfloat16)
                low = narrow(matrix - widen(high), gl.bfloat16)
                ptx.pin()
                if left > 2:
                    _request(at + 128, BACK)
                state = _mapped(high, low, gl.where(column < 128, constant, 0.0), pair)
                if left > 1:
                    _hand_on(state, 1 - pair)
                ptx.store_global(own_rows(own, width, COLUMNS), state, True)
                own += 2 * stride * (128 * width)
            ptx.do("bar.sync 2, 512;")
