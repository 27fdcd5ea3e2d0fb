"""The layout of what prepare hands to the chains for one tile: `update`, `readout` and the scales.

Both matrices are lower triangular. Each is cut into panels of 32 x 16, unswizzled, and the two panels above the
diagonal are left out.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import own_block, store_block

UPDATE, READOUT = map(gl.constexpr, range(2))

# All in bytes.
EIGHT_ROWS = gl.constexpr(256)
PANEL = gl.constexpr(4 * EIGHT_ROWS)
K_SCALE, Q_SCALE, DECAY, KEY_POWERS, SIZE = (gl.constexpr(12 * PANEL.value + i) for i in (0, 256, 512, 576, 640))


@gluon.constexpr_function
def panel(matrix: int, half: int, strip: int) -> int:
    """Where the panel with these 32 rows and 16 columns begins."""
    return PANEL.value * (6 * matrix + 2 * half + strip)


@gluon.jit
def store_matrix(at: gl.tensor, matrix: gl.constexpr, strips: gl.tuple) -> None:
    lane, upper = ptx.lane(), own_block() < 2
    at += 16 * (lane & 7) + EIGHT_ROWS * (2 * (own_block() & 1) + (lane >> 3 & 1)) + 8 * (lane & 16)
    for j in gl.static_range(3, -1, -1):
        # The upper half's strips 2 and 3 have no place. They land on strips 0 and 1, which are stored after them.
        start = gl.where(upper, 0, panel(0, 1, j // 2 * 2))
        store_block(at + start + panel(matrix, 0, j % 2), strips[j], False)
