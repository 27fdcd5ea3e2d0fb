"""The map of the shared memory of `gradients`, and its barriers.

A chunk of 128 tokens by 128 channels is two halves of 64 channels, each of two tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.backward.products import HALF
from isodelta._delta.hopper.fragments import MATRIX

# In bytes. The rule reads its state twice: with Q, whose gradient is dO, and with K, whose gradient is -dV.
CHUNK = gl.constexpr(2 * HALF)
QUERIES, KEYS, D_OUT, D_V, WRITTEN, STATE, D_STATE, GATES = (gl.constexpr(CHUNK.value * i) for i in range(8))
NORMS = gl.constexpr(GATES + 1024)  # log2(1 / |q|) for each token, then the same for k
COLUMNS = gl.constexpr(NORMS + 1024)
TOTALS = gl.constexpr(COLUMNS + 512)  # the warps that finish the gates exchange these
_BARRIERS = gl.constexpr(TOTALS + 128)
_TICKETS = gl.constexpr(_BARRIERS + 128)  # two take turns, each after a barrier of its own
SIZE = gl.constexpr(_TICKETS + 32)

# Once they have been read, dO's and dV's tiles make way for three blocks of 64 x 64 and for sums. Each warp overwrites
# only the rows that it has read itself.
CORNER, SUMS = HALF, gl.constexpr(HALF + MATRIX)
# Within a warp's 2 KiB of SUMS, each with a place for every token.
COLUMN_SUMS, ROW_SUMS, OWN, FROM_STATE = (gl.constexpr(512 * i) for i in range(4))

# Barriers. Each completes once for a key head's chunk or once for a value head's. The first five, which say that a
# buffer has been filled, have the numbers of the buffers.
HAS_Q, HAS_K, HAS_D_OUT, HAS_D_V, HAS_U, HAS_STATES = map(gl.constexpr, range(6))
D_Q_STORED, D_K_STORED = gl.constexpr(6), gl.constexpr(7)
HAS_GATES = gl.constexpr(8)
BLOCKS_MADE = gl.constexpr(9)  # U and the gates are free
K_FREE = gl.constexpr(10)
D_Q_MADE = gl.constexpr(11)  # in Q's place
D_K_MADE = gl.constexpr(12)  # in dV's, which the next chunk needs later than K's
SUMS_MADE = gl.constexpr(13)
STATES_FREE, BLOCKS_FREE = gl.constexpr(14), gl.constexpr(15)


@gluon.jit
def at(place: gl.tensor) -> gl.tensor:
    return ptx.read("global_smem") + place


@gluon.jit
def barrier(name: gl.constexpr) -> gl.tensor:
    return at(_BARRIERS + 8 * name)


@gluon.jit
def wait(name: gl.constexpr, turn: gl.tensor) -> None:
    """Turn -1 counts as complete."""
    ptx.wait(barrier(name), turn & 1)


@gluon.jit
def arrive(name: gl.constexpr) -> None:
    ptx.arrive(barrier(name))


@gluon.jit
def release(name: gl.constexpr) -> None:
    """For a warp that has not yet used all that it loaded from the buffer. The copy engine can overtake such a load."""
    ptx.fence_copy_engine()
    arrive(name)


@gluon.jit
def post_ticket(turn: gl.tensor, ticket: gl.tensor) -> None:
    """Once the last turn's loads have started, by when all warps have read the ticket before that."""
    place = at(_TICKETS) + 16 * (turn & 1)
    ptx.do_once("st.shared.b32 [$1 + 8], $2;", ",r,r", (place, ticket))
    ptx.arrive(place)


@gluon.jit
def read_ticket(turn: gl.tensor) -> gl.tensor:
    place = at(_TICKETS) + 16 * (turn & 1)
    ptx.wait(place, turn >> 1 & 1)
    return ptx.uniform(gl.inline_asm_elementwise("ld.shared.b32 $0, [$1 + 8];", "=r,r", [place], gl.int32, False, 1))


@gluon.jit
def initialize(warp: gl.tensor) -> None:
    ptx.declare_shared()
    arrivals = gl.where(warp < HAS_GATES, 1, gl.where(warp == HAS_GATES, 2, gl.where(warp < STATES_FREE, 8, 12)))
    ptx.init_barrier(at(_BARRIERS + 8 * warp), arrivals)
    if warp < 2:
        ptx.init_barrier(at(_TICKETS + 16 * warp), 1)
    ptx.fence_copy_engine()
    ptx.do("bar.sync 5, 512;")
