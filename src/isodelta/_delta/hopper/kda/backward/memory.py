"""How one warpgroup moves its tile's matrices, and where they lie. Strides come in units of 8 elements."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import indices
from isodelta._delta.hopper.ptx import shared

CHUNKS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread


@gluon.jit
def turned_rows(x: gl.tensor, stride: gl.tensor, rows: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """Pointers and mask of the transpose of WIDTH rows of 64 channels."""
    channel, token = indices(WIDTH)
    near, stride = 2 * (ptx.thread_here() & 3), 8 * ptx.anew(stride)
    token &= ~6
    return x + (near * stride + channel) + token * stride, token < ptx.anew(rows) - near


@gluon.jit
def chunks(offset: gl.constexpr, x: gl.tensor, stride: gl.tensor, rows: gl.tensor) -> gl.tuple:
    """A matrix's addresses in shared and global memory, and its mask. Only each chunk's first element counts."""
    row = gl.arange(0, 64, gl.SliceLayout(1, CHUNKS))[:, None]
    column = gl.arange(0, 64, gl.SliceLayout(0, CHUNKS))[None, :]
    address = ptx.anew(shared(offset)) + (128 * row + 16 * (column // 8 ^ row % 8))
    return address, x + (8 * row * ptx.anew(stride) + column), row < ptx.anew(rows)


@gluon.jit
def fetch(offset: gl.constexpr, x: gl.tensor, stride: gl.tensor, rows: gl.tensor) -> None:
    """Starts copying a matrix to shared memory, with zeros past `rows`."""
    address, pointer, mask = chunks(offset, x, stride, rows)
    text: gl.constexpr = "cp.async.cg.shared.global [$8], [$16], 16, $24;"  # an L2 hint here is an illegal instruction
    constraints: gl.constexpr = "=r," * 8 + "r," * 8 + "l," * 8 + "r" + ",r" * 7
    gl.inline_asm_elementwise(text, constraints, [address, pointer, gl.where(mask, 16, 0)], gl.int32, False, 8)


@gluon.jit
def await_all_but(groups: gl.constexpr, FOR_WGMMA: gl.constexpr = True) -> None:
    ptx.do("cp.async.wait_group $1;", ",n", (groups,))
    if FOR_WGMMA:  # this also waits for the thread's other loads and stores
        ptx.fence_copy_engine()
    ptx.sync_warpgroup()


@gluon.jit
def load_chunks(address: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    text: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(text, "=r,=r,=r,=r" + ",r" * 8, [address], dtype.value, False, 8)


@gluon.jit
def reserve(SIZE: gl.constexpr) -> None:
    """Comes last in a kernel: Gluon reserves only the shared memory that it sees used, and this overwrites some."""
    ptx.sync_warpgroup()  # a slower warp may still be reading those bytes
    memory = gl.allocate_shared_memory(gl.int32, [SIZE // 256, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    memory.index(0).store(gl.zeros([64], gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
