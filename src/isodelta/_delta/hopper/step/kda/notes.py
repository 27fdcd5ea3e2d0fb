"""What a slot keeps of the open tile's complete blocks, for each value head. Matrices are in the order of registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.kda import prepare
from isodelta._delta.hopper.ptx import shared
from isodelta._delta.hopper.step import layout, stored
from isodelta._delta.hopper.step.kda import places
from isodelta._delta.hopper.step.requests import Job
from isodelta._delta.hopper.step.stored import Storage

# Offsets in bytes. First come `prepare`'s vectors, from its second on. Then follow an image of the memory in which
# `inverse` solves, the right operands of levels 4 and 5, and R.
SOLVED, NEXT, FAR, RESIDUALS = (gl.constexpr(512 * i) for i in (3, 14, 22, 38))
PER_BLOCK = gl.constexpr(4096)  # of each of the last three
_COUNT, MARKS = (gl.constexpr(SOLVED.value + 1536 + i) for i in (0, 4))  # of the blocks, and `scout`'s
SIZE = gl.constexpr(layout.NOTES)


@gluon.jit
def locate(home: Job | stored.Home, storage: Storage) -> gl.tensor:
    return home.state + (storage.state_bytes - SIZE)


@gluon.jit
def first_missing(count: gl.tensor, start: gl.tensor) -> gl.tensor:
    """The block to begin with. Rejected drafts leave the count too high, and the third block overwrites the first's."""
    block = gl.maximum(start >> 4, 0)  # a cursor that was refused may be anything
    return gl.where((count < 0) | (count > gl.minimum(block + 1, 3)), 0, gl.minimum(count, block))


@gluon.jit
def total_at(block: gl.tensor) -> gl.tensor:
    """The sum of a block's log decays for each channel, which lies in a block of the image above its diagonal."""
    return gl.where(block < 2, 512, 2048) + 512 * block


@gluon.jit
def image_size(blocks: gl.tensor) -> gl.tensor:
    return gl.where(blocks == 0, 0, gl.where(blocks == 1, 1024, gl.where(blocks == 2, 3072, 5632)))


@gluon.constexpr_function
def _vector_bytes(dtype: gl.dtype) -> int:
    return (prepare.STRENGTHS if dtype == gl.float16 else prepare.WRITE_POWERS).value - 256


@gluon.jit
def gather(noted: gl.tensor, blocks: gl.tensor, dtype: gl.constexpr) -> None:
    """Start to copy the vectors and the image."""
    text: gl.constexpr = "@$3 cp.async.cg.shared.global [$1], [$2], 16;"
    place = 16 * ptx.thread_here()
    wanted = (place < _vector_bytes(dtype)) & (place & 255 < 64 * blocks)
    ptx.do(text, ",r,l,b", (shared(places.VECTORS) + 256 + place, noted + place, wanted))
    for i in gl.static_range(0, 3 * 2048, 2048):
        moved = shared(places.SOLVE) + place + i, noted + place + (SOLVED + i)
        ptx.do(text, ",r,l,b", moved + (place + i < image_size(blocks),))


@gluon.jit
def keep_solved(noted: gl.tensor, block: gl.tensor, dtype: gl.constexpr) -> None:
    """One warp notes a block's part of the vectors, its total and its rows of N."""
    lane = ptx.thread_here() & 31
    place = 256 * (lane >> 2) + 64 * block + 16 * (lane & 3)
    if place < _vector_bytes(dtype):
        ptx.copy_out(shared(places.VECTORS) + 256 + place, noted + place)
    for j in range(-1, block + 1):
        ptx.keep_rolled()
        place = gl.where(j < 0, total_at(block), 2048 * block + 512 * j) + 16 * lane
        ptx.copy_out(shared(places.SOLVE) + place, noted + (SOLVED + place))


@gluon.jit
def keep_count(noted: gl.tensor, count: gl.tensor) -> None:
    ptx.do("st.global.b32 [$1], $2;", ",l,r", (noted + _COUNT, count))


@gluon.jit
def load_count(noted: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    text: gl.constexpr = "mov.b32 $0, 0; @$2 ld.global.cg.b32 $0, [$1];"
    return gl.inline_asm_elementwise(text, "=&r,l,b", [noted + _COUNT, wanted], gl.int32, False, 1)
