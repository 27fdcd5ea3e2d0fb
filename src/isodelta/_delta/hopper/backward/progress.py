"""How `gradients` starts on the SMs that the sweeps leave idle. Nothing here affects a bit of the result.

A sweep lowers the flags of all its tiles before it lets that kernel start, and raises them as it stores the tiles. So
nothing depends on what the memory held, even after a call that was interrupted between its launches.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import buffers, ptx
from isodelta._delta.hopper.schedule import Piece

PERIOD = gl.constexpr(8)  # tiles that a sweep reports at once, since that holds up its stores for 2 µs


class Progress(NamedTuple):
    flags: Any  # [HV, sweep, half of V, tiles]
    tickets: Any  # a counter, by which the blocks of `gradients` take their chunks
    tiles_stride: Any


@gluon.jit
def first_chunk(first: gl.tensor, sequence: gl.tensor) -> gl.tensor:
    """Of a sequence that begins at the token `first`. Rounding that down wastes less than a chunk for each."""
    return (first >> 7) + sequence


@gluon.jit
def mark(
    progress: Progress,
    piece: Piece,
    extent: gl.tuple,
    back: gl.tensor,
    tokens: gl.tuple,
    raised: gl.tensor,
    BLOCKS: gl.constexpr,
) -> None:
    """The flags of some of a piece's `tokens`, which count in the order of work. `extent` is that of its sequence."""
    first, last, half = extent[0], extent[1], ptx.lane() >> 4
    flags = progress.flags + (4 * piece.head + 2 * back + half) * progress.tiles_stride
    flags += 2 * first_chunk(first, piece.sequence)
    if (buffers.halves(BLOCKS) == 2) | (half == gl.program_id(0)):
        for done in range((tokens[0] - first >> 6) + (ptx.lane() & 15), tokens[1] - first + 63 >> 6, 16):
            ptx.keep_rolled()
            flag = flags + gl.where(back, (last - first - 1 >> 6) - done, done)
            ptx.do("st.relaxed.gpu.global.b32 [$1], $2;", ",l,r", (flag, gl.to_tensor(raised).to(gl.int32)))
    ptx.sync_warp()


@gluon.jit
def let_start(progress: Progress) -> None:
    """By one warp of each block of the sweeps, the one that has marked its flags."""
    if gl.program_id(0) + gl.program_id(1) + gl.program_id(2) == 0:
        ptx.do("st.relaxed.gpu.global.b32 [$1], 0;", ",l", (progress.tickets,))
    ptx.do("fence.acq_rel.gpu; bar.warp.sync -1; griddepcontrol.launch_dependents;")


@gluon.jit
def settle() -> None:
    """Until the tiles that this warp has sent, and the states that the chains stored before them, have arrived."""
    ptx.do("cp.async.bulk.wait_group 0; bar.warp.sync -1; fence.acq_rel.gpu;")


@gluon.jit
def await_chunk(progress: Progress, chunk: gl.tensor, head: gl.tensor, rows: gl.tensor) -> None:
    """By the warp that will load it."""
    lane = ptx.lane()
    flag = progress.flags + (4 * head + (lane & 3)) * progress.tiles_stride + 2 * chunk + ((lane > 3) & (rows > 64))
    text: gl.constexpr = """{ .reg .pred p; .reg .b32 seen;
        again: ld.acquire.gpu.global.b32 seen, [$1]; setp.eq.b32 p, seen, 0; vote.sync.any.pred p, p, -1;
        @p nanosleep.u32 200; @p bra again; fence.proxy.async.global; }"""
    ptx.do(text, ",l", (flag,))


@gluon.jit
def outwards(i: gl.tensor, chunks: gl.tensor) -> gl.tensor:
    """The i-th of a sequence's chunks to be ready. Each needs both sweeps, and those meet in the middle."""
    return (chunks >> 1) + gl.where(i & 1 == 0, i >> 1, ~(i >> 1))
