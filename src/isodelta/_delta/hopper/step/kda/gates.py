"""The ring of gates. A row holds a token's 128 log decays and its strength, so each passes through its formula once."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.gates import log_decay, strength
from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.schedule import Indices, index
from isodelta._delta.hopper.step import rows
from isodelta._delta.hopper.step.requests import Job
from isodelta._delta.hopper.step.stored import Storage

ROW, _STRENGTH = gl.constexpr(4 * 136), gl.constexpr(4 * 128)  # bytes


@gluon.jit
def add_decays(
    gates: Gates,
    job: Job,
    storage: Storage,
    span: gl.tuple,
    row: gl.tensor,
    COUNT: gl.constexpr,
    copies: gl.tensor | None,
) -> None:
    """For the first COUNT new positions in `range(*span)`, from that row of the ring on. A thread takes a channel.

    `copies` is a place in shared memory for a block's 16 rows.
    """
    first, stop = span
    head, channel = gl.program_id(0), ptx.thread_here()
    a_log, bias = None if gates.a_log is None else index(gates.a_log, head), None
    if gates.dt_bias is not None:
        bias = index(Indices(gates.dt_bias.pointer + channel * gates.channel_stride, gates.dt_bias.stride), head)
    source = job.new_g.to(gates.g.pointer.dtype) + (first - job.start) * gates.g.token_stride + channel
    loaded: gl.tuple = (gl.load(source),)
    for n in gl.static_range(1, COUNT):
        loaded += (gl.load(source + n * gates.g.token_stride, first + n < stop),)
    for n in gl.static_range(COUNT):
        if True if n == 0 else first + n < stop:
            decay = log_decay(loaded[n], a_log, bias, gates.lower_bound, gates.linear)
            target = job.gates + (ROW * rows.wrap(row + n, storage) + 4 * channel)
            ptx.do("st.global.f32 [$1], $2;", ",l,f", (target, decay))
            if copies is not None:
                ptx.store_shared(copies + 512 * (first + n & 15) + 4 * channel, decay)


@gluon.jit
def fetch_strength(gates: Gates, job: Job, position: gl.tensor, stop: gl.tensor) -> gl.tuple:
    """Whether a position is new, and if so its beta."""
    new, source = (position >= job.start) & (position < stop), job.new_beta.to(gates.beta.pointer.dtype)
    return new, gl.load(source + (position - job.start) * gates.beta.token_stride, new)


@gluon.jit
def add_strength(gates: Gates, job: Job, row: gl.tensor, fetched: gl.tuple, old: gl.tensor) -> gl.tensor:
    """To that row of the ring, if it is new. Returns the position's strength."""
    written = strength(fetched[1], gates.beta_scale)
    ptx.do("@$3 st.global.f32 [$1], $2;", ",l,f,b", (job.gates + (ROW * row + _STRENGTH), written, fetched[0]))
    return gl.where(fetched[0], written, old)


@gluon.jit
def load_strength(job: Job, row: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """Zero if not wanted."""
    text: gl.constexpr = "mov.b32 $0, 0; @$2 ld.global.cg.f32 $0, [$1];"
    return gl.inline_asm_elementwise(
        text, "=&f,l,b", [job.gates + (ROW * row + _STRENGTH), wanted], gl.float32, False, 1
    )
