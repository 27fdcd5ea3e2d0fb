"""What a slot keeps of the open tile's complete blocks, for each value head. All is in the order of registers.

The first part is an image of the shared memory that `inverse` solves in. Its unused blocks hold vectors.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import BLOCK, cut
from isodelta._delta.hopper.step import layout, requests, stored
from isodelta._delta.hopper.step.requests import Job
from isodelta._delta.hopper.step.stored import Storage

# Offsets in bytes. The readout's column scales lie where `prepare.solve` looks for them.
COLUMNS, K_RESTS, COUNT = gl.constexpr(512), gl.constexpr(768), gl.constexpr(3584)  # the last: how many blocks
NEXT, FAR, RESIDUALS = (gl.constexpr(1024 * i) for i in (6, 10, 18))  # the right operands of levels 4 and 5, and R
PER_BLOCK = gl.constexpr(4096)  # of each of those three
SIZE = gl.constexpr(layout.NOTES)


@gluon.jit
def locate(job: Job, storage: Storage) -> gl.tensor:
    return job.state + (storage.state_bytes - SIZE)


@gluon.jit
def total_at(block: gl.tensor) -> gl.tensor:
    """The sum of a block's log decays, for each channel."""
    return gl.where(block < 2, 1024 + 512 * block, 3072)


@gluon.jit
def image_size(blocks: gl.tensor) -> gl.tensor:
    return gl.where(blocks == 0, 0, gl.where(blocks == 1, 1536, gl.where(blocks == 2, 3072, 5632)))


@gluon.jit
def store_fragment(address: gl.tensor, x: gl.tensor) -> None:
    """A warp's 16 x 16 block, each lane naming the place of its 16 bytes."""
    text: gl.constexpr = "st.global.v4.b32 [$8], {$4, $5, $6, $7};"
    gl.inline_asm_elementwise(text, "=r,=r,=r,=r" + ",r" * 4 + ",l" * 8, [x, address], x.dtype, False, 8)


@gluon.constexpr_function
def _loading_text(offset: int, conditional: bool) -> str:
    """Each line is read once, so it should be the first to leave L2."""
    unless = "setp.ne.b32 p, $12, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; @p" * conditional
    return f"""{{ .reg .pred p; .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;
        {unless} ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {{$0, $1, $2, $3}}, [$4 + {offset}], once; }}"""


@gluon.jit
def load_fragment(address: gl.tensor, offset: gl.constexpr, wanted: gl.tensor | None, dtype: gl.constexpr) -> gl.tensor:
    """Zero if not wanted."""
    operands = address, gl.zeros([64, 16], gl.int32, BLOCK) + (0 if wanted is None else wanted.to(gl.int32))
    constraints: gl.constexpr = "=&r," * 4 + "l," * 8 + "r," * 7 + "r"
    text: gl.constexpr = _loading_text(offset, wanted is not None)
    return gl.inline_asm_elementwise(text, constraints, operands, dtype.value, False, 8)


@gluon.jit
def copy_out(source: gl.tensor, target: gl.tensor) -> None:
    """Sixteen bytes of shared memory."""
    text: gl.constexpr = (
        "{ .reg .b32 x<4>; ld.shared.v4.b32 {x0, x1, x2, x3}, [$1]; st.global.v4.b32 [$2], {x0, x1, x2, x3}; }"
    )
    ptx.do(text, ",r,l", (source, target))


@gluon.jit
def due(job: Job, base: gl.tensor) -> gl.tensor:
    """How many blocks of this tile to leave notes on. Only the slot's next open tile needs any."""
    return gl.where((job.stop == job.end) & (base == job.folded) & (job.end < base + 64), job.end - base >> 4, 0)


@gluon.jit
def keep_residuals(r: gl.tuple, first: gl.constexpr, job: Job, storage: Storage, base: gl.tensor) -> None:
    """Both halves of R for the two blocks from `first` on."""
    for j in gl.static_range(first, min(first + 2, 3)):
        if j < due(job, base):
            target = locate(job, storage) + (RESIDUALS + PER_BLOCK * j + 16 * ptx.thread_here())
            for half in gl.static_range(2):
                store_fragment(target + 2048 * half, cut(r[half])[j - first])


@gluon.jit
def _count_at(home: stored.Home, storage: Storage) -> gl.tensor:
    return home.state + (storage.state_bytes - SIZE + COUNT)


@gluon.jit
def prefetch_count(slot: gl.tensor, storage: Storage) -> None:
    """Ask L2 for that and the cursor, which decide the route: most blocks only decide and leave."""
    home = stored.home(storage, slot, gl.program_id(0))
    operands = home.cursor, _count_at(home, storage), requests.exists(storage, slot)
    ptx.do("@$3 prefetch.global.L2 [$1]; @$3 prefetch.global.L2 [$2];", ",l,l,b", operands)


@gluon.jit
def post_count(at: gl.tensor, slot: gl.tensor, storage: Storage) -> None:
    text: gl.constexpr = "{ .reg .b32 x; mov.b32 x, 0; @$3 ld.global.cg.b32 x, [$2]; st.shared.b32 [$1], x; }"
    address = _count_at(stored.home(storage, slot, gl.program_id(0)), storage)
    ptx.do(text, ",r,l,b", (at, address, requests.exists(storage, slot)))
