"""The kernel of `split.scan.advance`. A block takes 16 columns of one head's state through a chain of maps.

Fetching and splitting M takes longer than using it, so two pairs of warpgroups take the steps in turns. They hand on
the state through shared memory, as three bf16 terms. M has two, which keep the identity and 8 bits of what it lacks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import fragments, mma, ptx
from isodelta._delta.hopper.fragments import MATRIX, cut, indices, narrow, store_block, widen

COLUMNS = gl.constexpr(16)
_PITCH = gl.constexpr(512 + 32)  # bytes between rows of M, which puts four rows in different banks
SHARED = gl.constexpr(4 * MATRIX.value + 256 * _PITCH.value)


@gluon.jit
def own_rows(base: gl.tensor, stride: gl.tensor, width: gl.constexpr) -> gl.tensor:
    """Into a matrix of 128 rows that two neighbouring warpgroups share."""
    thread = ptx.thread_here()
    row, column = indices(width)
    base += stride * (16 * (thread >> 5 & 7) + (thread >> 2 & 7)) + 2 * (thread & 3)
    return base + (stride * (row & 8) + (column & ~6))


@gluon.jit
def _staging() -> gl.tensor:
    return ptx.read("global_smem") + 4 * MATRIX + 16 * _PITCH * (ptx.read("%tid.x") >> 5)


@gluon.jit
def _request(matrix: gl.tensor) -> None:
    """A warp's 16 rows. Loaded straight into its registers they would come in pieces of 32 bytes, at half the speed."""
    source = matrix + 256 * 16 * (ptx.read("%tid.x") >> 5 & 7) + 4 * ptx.lane()
    target = _staging() + 16 * ptx.lane()
    ptx.sync_warp()
    for row in gl.static_range(16):
        ptx.do("cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", (target + row * _PITCH, source + 256 * row))


@gluon.jit
def _receive() -> gl.tensor:
    row, column = indices(128)
    at = ptx.opaque_add(_staging(), _PITCH * (ptx.lane() >> 2) + 8 * (ptx.lane() & 3))
    ptx.do("cp.async.wait_all;")
    ptx.sync_warp()
    addresses = at + (_PITCH * (row & 8) + 4 * (column & ~7))
    return gl.inline_asm_elementwise("ld.shared.v2.f32 {$0, $1}, [$2];", "=f,=f,r,r", [addresses], gl.float32, False, 2)


@gluon.jit
def _hand_on(state: gl.tensor, to: gl.tensor) -> None:
    at = ptx.read("global_smem") + (2 * to + (ptx.read("%tid.x") >> 7 & 1)) * MATRIX
    for j in gl.static_range(3):
        term = narrow(state, gl.bfloat16)
        store_block(fragments._transposed_strip(at, j), term, True)
        state -= widen(term)
    ptx.fence_copy_engine()
    ptx.do("bar.arrive $1, 512;", ",r", (to,))


@gluon.jit
def gated_delta_scan(
    maps: gl.tensor, firsts: gl.tensor, states: gl.tensor, chains: gl.tensor, width: gl.tensor
) -> None:
    """The grid is (width / 16, HV, a few chains)."""
    ptx.declare_shared()
    ptx.do("griddepcontrol.wait;")
    ptx.do("griddepcontrol.launch_dependents;")
    pair, column, v_heads = ptx.warp() >> 3, COLUMNS * gl.program_id(0), gl.num_programs(1)
    for n in range(gl.program_id(2), chains, gl.num_programs(2)):
        first, last = ptx.uniform(gl.load(firsts + n)), ptx.uniform(gl.load(firsts + n + 1) - 1)
        if first < last:
            own = states + gl.program_id(1) * 128 * width + column
            at = maps + ((first + pair - n).to(gl.int64) * v_heads + gl.program_id(1)) * (128 * 256)
            if first + pair < last:
                _request(at + 128)
            if pair == 1:
                start = own_rows(own + first.to(gl.int64) * v_heads * 128 * width, width, COLUMNS)
                _hand_on(ptx.load_global(start, True), 1 - pair)
            for r in range(first + pair, last, 2):
                constant = ptx.load_global(own_rows(at + column, 256, COLUMNS), True)
                matrix, at = _receive(), at + 2 * v_heads * (128 * 256)
                high = narrow(matrix, gl.bfloat16)
                low = narrow(matrix - widen(high), gl.bfloat16)
                ptx.pin()
                if r + 2 < last:
                    _request(at + 128)
                ptx.do("bar.sync $1, 512;", ",r", (pair,))
                terms = mma.locate(ptx.read("global_smem") + 2 * pair * MATRIX)
                by_low, small = mma.with_strip(low, terms), mma.with_strip(high, terms + 256)  # the third term
                large, middle = cut(mma.finish(mma.with_strip(high, terms, 2), 0))
                rest = middle + (mma.finish(small, 0) + mma.finish(by_low, 0))
                state = large + (rest + gl.where(column < 128, constant, 0.0))
                if r + 1 < last:
                    _hand_on(state, 1 - pair)
                ptx.store_global(
                    own_rows(own + gl.cast(r + 1, gl.int64) * v_heads * 128 * width, width, COLUMNS), state, True
                )
            ptx.do("bar.sync 2, 512;")
