"""The map of a block's shared memory, and the barriers that order the work on tile t.

BLOCKS is the size of the cluster, or KDA for that rule's cluster; `kernel` says who does what in each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import prepare, ptx, record
from isodelta._delta.hopper.fragments import MATRIX
from isodelta._delta.hopper.kda import prepare as kda_prepare

KDA = gl.constexpr(-4)  # four blocks too; its KEYS hold the writes as well, and its GATES the decay

# Rings of barriers.
KEYED = gl.constexpr(0)  # K and Q are in this block, and the gates too if it prepares the tile
PREPARED = gl.constexpr(1)  # the record is in the block that made it
RECEIVED = gl.constexpr(2)  # an fp16 record has come from another block
READY = gl.constexpr(3)  # all that the chain reads is in this block
WRITTEN = gl.constexpr(4)  # O has taken V's place
STORED = gl.constexpr(5)  # and has left it
RELEASED = gl.constexpr(6)  # all chains are through with the tile

# Rings of buffers, and single ones, in the order in which they lie.
KEYS, QUERIES, VALUES, RECORDS, GATES, _VECTORS, _BARRIERS, _END = map(gl.constexpr, range(8))
PITCH = gl.constexpr(256 + 16)  # bytes for a row of the outbox, which follows those in a cluster of four


@gluon.constexpr_function
def halves(blocks: int) -> int:
    """Of V, in a block that chains."""
    return 2 if blocks in (1, KDA.value) else 1


@gluon.constexpr_function
def cluster_size(blocks: int) -> int:
    return abs(blocks)


@gluon.constexpr_function
def chaining(blocks: int) -> int:
    """How many of the cluster's first blocks chain."""
    return 1 if blocks == KDA.value else blocks if blocks <= 2 else blocks - 2


@gluon.jit
def first_half(BLOCKS: gl.constexpr) -> gl.tensor:
    """Of V, in a block that chains."""
    return gl.program_id(0) & 1 if BLOCKS == 6 else gl.program_id(0)


@gluon.jit
def emits(t: gl.tensor, BLOCKS: gl.constexpr) -> gl.tensor:
    """Whether this block's chain writes the tile's output."""
    return t & 1 == gl.program_id(0) >> 1 if BLOCKS == 6 else True


@gluon.constexpr_function
def depth(ring: int, blocks: int) -> int:
    """K and Q stay from their load, through prepare, to the chain's end, unless prepare has blocks of its own."""
    if blocks == KDA.value:
        return (3, 3, 2, 3, 3, 3, 7)[ring]
    if blocks == 6:  # each block needs Q and the gates for every other tile only
        return (5, 3, 4, 5, 3, 2, 7)[ring]
    keys, others = {1: (4, 3), 2: (5, 3), 4: (3, 5)}[blocks]
    return (keys, keys, others, others, keys, 2, 7)[ring]


@gluon.constexpr_function
def _size(ring: int, blocks: int) -> int:
    matrix = MATRIX.value
    keys, vectors = (4, kda_prepare.VECTORS_SIZE) if blocks == KDA.value else (2, prepare.VECTORS_SIZE)
    return (keys * matrix, 2 * matrix, halves(blocks) * matrix, record.SIZE.value, 512, vectors.value, 128)[ring]


@gluon.constexpr_function
def _start(ring: int, blocks: int) -> int:
    return sum(depth(earlier, blocks) * _size(earlier, blocks) for earlier in range(ring))


def total_size(blocks: int) -> int:
    return _start(_END.value, blocks) + 64 * PITCH.value * (blocks == 4)


@gluon.jit
def _entry(ring: gl.constexpr, index: gl.tensor, BLOCKS: gl.constexpr) -> gl.tensor:
    return ptx.read("global_smem") + _start(ring, BLOCKS) + index * _size(ring, BLOCKS)


@gluon.jit
def at(ring: gl.constexpr, t: gl.tensor, BLOCKS: gl.constexpr) -> gl.tensor:
    return _entry(ring, ptx.remainder(t, depth(ring, BLOCKS)), BLOCKS)


@gluon.jit
def record_at(t: gl.tensor, block: gl.tensor, BLOCKS: gl.constexpr) -> gl.tensor:
    """In a pair, a block has two places for the records that it makes, which stay longer, and one for its peer's."""
    if BLOCKS == 2:
        return _entry(RECORDS, gl.where(t & 1 == block, t >> 1 & 1, 2), BLOCKS)
    else:
        return at(RECORDS, t, BLOCKS)


@gluon.constexpr_function
def record_distances(blocks: int) -> tuple[int, int]:
    """How many tiles ago a record's place was last used: in the block that makes it, and in one that receives it."""
    places = depth(RECORDS.value, blocks)
    return {1: (places, 0), 2: (4, 2)}.get(blocks, (2 * places, places))


@gluon.jit
def vectors_at(preparer: gl.tensor, BLOCKS: gl.constexpr) -> gl.tensor:
    return _entry(_VECTORS, preparer, BLOCKS)


@gluon.jit
def outbox() -> gl.tensor:
    return ptx.shared(_start(_END, 4))


@gluon.jit
def barrier(ring: gl.tensor, t: gl.tensor, BLOCKS: gl.constexpr) -> gl.tensor:
    """Sixteen to a ring: no warp gets that far ahead of another, so a parity is never ambiguous."""
    return _entry(_BARRIERS, ring, BLOCKS) + 8 * (t & 15)


@gluon.jit
def wait(ring: gl.constexpr, t: gl.tensor, BLOCKS: gl.constexpr) -> None:
    """Tiles -16 to -1 count as complete."""
    ptx.wait(barrier(ring, t, BLOCKS), t >> 4 & 1)


@gluon.jit
def release(t: gl.tensor, BLOCKS: gl.constexpr) -> None:
    """A chain's warp arrives on RELEASED in every block and on WRITTEN in its own, a lane for each."""
    lane, size = ptx.lane(), cluster_size(BLOCKS)
    ring, block = gl.where(lane < size, RELEASED, WRITTEN), gl.where(lane < size, lane, gl.program_id(0))
    ptx.arrive_remotely(ptx.in_block(barrier(ring, 0, BLOCKS), block) + 8 * (t & 15), lane <= size)


@gluon.jit
def initialize(warp: gl.tensor, BLOCKS: gl.constexpr) -> None:
    """Each of the block's 16 warps sets up one barrier of each ring."""
    ptx.declare_shared()
    ptx.fence_copy_engine()
    ptx.init_barrier(barrier(KEYED, warp, BLOCKS), 2)
    ptx.init_barrier(barrier(PREPARED, warp, BLOCKS), 4)
    ptx.init_barrier(barrier(RECEIVED, warp, BLOCKS), 1)
    ptx.init_barrier(barrier(READY, warp, BLOCKS), 2)
    ptx.init_barrier(barrier(WRITTEN, warp, BLOCKS), 4 * halves(BLOCKS))
    ptx.init_barrier(barrier(STORED, warp, BLOCKS), 1)
    ptx.init_barrier(barrier(RELEASED, warp, BLOCKS), 4 * halves(BLOCKS) * chaining(BLOCKS))
    ptx.do("fence.mbarrier_init.release.cluster;")
