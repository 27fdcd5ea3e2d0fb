"""The ring of gates. New ones go there first, so each passes through its formula once and a tile has one source."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.gates import log_decay, strength
from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.kda import channels
from isodelta._delta.hopper.schedule import index
from isodelta._delta.hopper.step import requests, rows
from isodelta._delta.hopper.step.requests import Job
from isodelta._delta.hopper.step.stored import Storage

ROW, _STRENGTH = gl.constexpr(4 * 136), gl.constexpr(4 * 128)  # bytes


@gluon.jit
def add(
    gates: Gates,
    job: Job,
    storage: Storage,
    head: gl.tensor,
    span: gl.tuple,
    COUNT: gl.constexpr,
    copies: gl.tuple | None,
) -> None:
    """One warp takes the new positions in `range(*span)`, with COUNT of them in flight at once.

    `copies` are places in shared memory for a block's log decays, as [half, token, 64], and for its strengths.
    """
    first, stop, step = span
    lane = ptx.thread_here() & 31
    for start in range(first, stop, COUNT * step):
        a_log = None if gates.a_log is None else index(gates.a_log, head)
        loaded: gl.tuple = ()
        for n in gl.static_range(COUNT):
            token = gl.minimum(start + n * step, stop - 1) - job.start
            g = job.new_g.to(gates.g.pointer.dtype) + token * gates.g.token_stride + lane
            beta = gl.load(job.new_beta.to(gates.beta.pointer.dtype) + token * gates.beta.token_stride)
            loaded += ((gl.load(g), gl.load(g + 32), gl.load(g + 64), gl.load(g + 96), beta),)
        biases: gl.tuple = ()
        if gates.dt_bias is not None:
            for i in gl.static_range(4):
                own = gates.dt_bias.pointer + head.to(gl.int64) * gates.dt_bias.stride
                biases += (gl.load(own + (lane + 32 * i) * gates.channel_stride),)
        for n in gl.static_range(COUNT):
            position = gl.minimum(start + n * step, stop - 1)
            row = job.gates + ROW * requests.ring_row(job.ring_row + position, storage)
            for i in gl.static_range(4):
                bias = None if gates.dt_bias is None else biases[i]
                decay = log_decay(loaded[n][i], a_log, bias, gates.lower_bound, gates.linear)
                ptx.do("st.global.f32 [$1], $2;", ",l,f", (row + (4 * lane + 128 * i), decay))
                if copies is not None:
                    ptx.store_shared(
                        copies[0] + 256 * (position & 15) + 4 * lane + (4096 * (i // 2) + 128 * (i % 2)), decay
                    )
            written = strength(loaded[n][4], gates.beta_scale)
            ptx.do("st.global.f32 [$1], $2;", ",l,f", (row + _STRENGTH, written))
            if copies is not None:
                ptx.store_shared(copies[1] + 4 * (position & 15), written)


@gluon.jit
def load_strength(job: Job, storage: Storage, first_row: gl.tensor, token: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Of one of `count` tokens that lie from this row of the ring on, and zero after them."""
    operands = job.gates + (ROW * rows.wrap(first_row + token, storage) + _STRENGTH), token < count
    return gl.inline_asm_elementwise(
        "mov.b32 $0, 0; @$2 ld.global.cg.f32 $0, [$1];", "=&f,l,b", operands, gl.float32, False, 1
    )


@gluon.jit
def load_half(half: gl.tensor, job: Job, storage: Storage, first_row: gl.tensor, count: gl.tensor) -> gl.tensor:
    """The same for 64 log decays of a warp's 16 tokens, in the layout of `channels`."""
    token, _ = gl.broadcast((channels.tokens() & 15)[:, None], channels.channels()[None, :])
    own = job.gates + (256 * half + 8 * (ptx.thread_here() & 31))
    address = own + (ROW * rows.wrap(first_row + token, storage)).to(gl.uint32).to(gl.int64)
    text: gl.constexpr = """{ .reg .pred p; setp.lt.s32 p, $4, $6; mov.b32 $0, 0; mov.b32 $1, 0;
        @p ld.global.cg.v2.f32 {$0, $1}, [$2]; }"""
    return gl.inline_asm_elementwise(text, "=&f,=&f,l,l,r,r,r,r", [address, token, count], gl.float32, False, 2)


@gluon.jit
def load_gathered(at: gl.tensor, half: gl.tensor) -> gl.tensor:
    token, _ = gl.broadcast((channels.tokens() & 15)[:, None], channels.channels()[None, :])
    address = ptx.opaque_add(at + 4096 * half, 8 * (ptx.thread_here() & 31)) + 256 * token
    return gl.inline_asm_elementwise("ld.shared.v2.f32 {$0, $1}, [$2];", "=f,=f,r,r", [address], gl.float32, False, 2)
