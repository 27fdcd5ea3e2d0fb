"""A tile's log decays as `prepare` hands them to `gradients`, which then needs neither their formula nor a transpose.

For each 16 channels and block of tokens there is the operand of `decays`, in the order of registers. The blocks' whole
decays follow, as fp32 [128 channels, 4].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import BLOCK, MATRIX, ROWS, load_block, narrow, own_block, transposed_at
from isodelta._delta.hopper.kda import channels
from isodelta._delta.hopper.kda.handover import load_fragment, store_fragment
from isodelta._delta.portable.kda.levels import GAIN

_WHOLES, BYTES = gl.constexpr(2 * MATRIX.value), gl.constexpr(2 * MATRIX.value + 2048)  # bytes


@gluon.jit
def _own(logs: gl.tensor) -> gl.tensor:
    return logs.to(gl.int64) + gl.program_id(0).to(gl.int64) * BYTES


@gluon.jit
def store(logs: gl.tensor, half: gl.tensor, x: gl.tensor, scratch: gl.tensor) -> None:
    """x is in base 2, in the layout of `channels`."""
    channels.store(scratch, narrow(x * GAIN, gl.float16))
    ptx.sync_warp()
    thread = ptx.thread_here()
    for strip in gl.static_range(4):
        block = load_block(transposed_at(scratch, own_block(), strip), gl.zeros([64, 16], gl.float16, BLOCK), True)
        store_fragment(_own(logs) + (MATRIX * half + 16 * thread) + 2048 * strip, block)


@gluon.jit
def store_wholes(logs: gl.tensor, half: gl.tensor, totals: gl.tensor) -> None:
    thread = ptx.thread_here()
    target = _own(logs) + (_WHOLES + 1024 * half + 32 * (thread & 31) + 4 * (thread >> 5))
    ptx.do("st.global.f32 [$1], $2;", ",l,f", (target + 16 * (channels.channels() & 1), gl.exp2(totals)))


@gluon.jit
def prefetch(logs: gl.tensor) -> None:
    if ptx.warp() == 0:
        ptx.do_once("cp.async.bulk.prefetch.L2.global [$1], $2;", ",l,n", (_own(logs), gl.to_tensor(BYTES)))


@gluon.jit
def load(logs: gl.tensor, first: gl.tensor) -> gl.tuple:
    """For the 64 channels from `first` on, each block's operand, and its whole decay."""
    thread = ptx.thread_here()
    source = _own(logs) + (128 * first + 2048 * (thread >> 5) + 16 * (thread & 31))
    operands: gl.tuple = ()
    for b in gl.static_range(4):
        operands += (load_fragment(source, 512 * b, None, gl.float16),)
    source = _own(logs) + (_WHOLES + 16 * (first + gl.arange(0, 64, ROWS)))
    text: gl.constexpr = "ld.global.v4.f32 {$0, $1, $2, $3}, [$4];"
    return operands, gl.inline_asm_elementwise(text, "=f,=f,=f,=f,l", [source], (gl.float32,) * 4, False, 1)
