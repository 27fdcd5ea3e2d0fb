"""How the norms' kernels divide their work. None of it changes the forward's bits.

The weight's gradient depends on the backward's `rows` and `lanes`, and the staged backward's sums on its `team` and
`block`. So those follow from the width and the kind of norm alone.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from isodelta._core import launch, rows
from isodelta._core.rows import PAIRWISE_CHUNK

SERVING_CHUNK = 1024  # columns; part of those families' definition
HEADER = 512  # bytes of shared memory before a staged kernel's first buffer
PROCESSORS = 132  # of a large GPU. The order of the weight's gradient follows from it, so it is no GPU's own number
_AHEAD = 2**22  # bytes by which the forward's prefetch leads; twice as many fall out of the cache
_ROOM = 227 * 1024  # bytes of shared memory that the staged kernels count on

# SGLang leaves the order of its sums to the compiler, which added up a thread's values in a chain before this release.
_SERVING_CHAINS = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


@dataclass(frozen=True, eq=False)  # made once each, and hashed by identity at every launch
class Plan:
    """What a kernel is compiled for. A program takes tiles of `rows` by `block`, and a row spans `blocks` of them."""

    kind: str
    family: str
    zero_centered: bool
    width: int
    unit: int  # see `rows.locate`
    vector: int  # elements in 16 bytes
    rows: int
    block: int
    warps: int
    dense: bool  # the inputs are contiguous; left false where that gains nothing, so that views share the kernel
    early: bool  # load the weight first, which hides its latency but holds registers
    spread: bool  # load the weight once for each row
    ahead: int  # how many programs, or steps of a lane, the prefetch leads by; 0 for none
    registers: int  # 0 for no limit
    gathered: int = 32  # see `tiles.pairwise_sum`
    run: int = 1  # see `stages._serving_sums`
    chained: bool = _SERVING_CHAINS
    # The backward's own.
    lanes: int = 0
    stages: int = 1  # tiles in flight, through shared memory

    @property
    def blocks(self) -> int:
        return -(-self.width // self.block)

    @property
    def chunk(self) -> int:
        """A row's sum is the chain of its chunks' sums."""
        return min(self.block, PAIRWISE_CHUNK if self.family == "pairwise" else SERVING_CHUNK)

    @property
    def pitch(self) -> int:
        """Of the lanes' shares of the weight's gradient: whole vectors."""
        return -(-self.width // 4) * 4

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps} | ({"maxnreg": self.registers} if self.registers else {})


@dataclass(frozen=True, eq=False)
class Staged(Plan):
    """For the kernels in `staged`."""

    room: int = 0  # bytes in a buffer
    buffers: int = 0
    # The forward's own.
    step: int = 0  # columns at a time, `vector` for each thread
    headroom: int = 0  # bytes by which results lie below their inputs
    # The backward's own.
    lead: int = 0
    boxed: bool = False  # the results leave through shared memory too
    patience: int = 64  # how often to look for another program's part of a sum

    @property
    def chunk(self) -> int:
        return min(self.step, PAIRWISE_CHUNK if self.family == "pairwise" else SERVING_CHUNK)

    @property
    def team(self) -> int:
        return 32 * self.warps // self.rows

    @property
    def each(self) -> int:
        """Columns for a thread."""
        return -(-self.block // self.team)

    @property
    def scattered(self) -> bool:
        """A tile is not one stretch of memory, so threads load their own values."""
        return self.rows > 1 and not self.dense

    @property
    def shared(self) -> int:
        """Threads without a column read past the last buffer."""
        return HEADER + self.buffers * self.room + 128 * self.warps + 512

    @property
    def options(self) -> dict[str, int]:
        return super().options | {"reserve": self.shared}


def _room(values: int, size: int) -> int:
    """Bytes in the whole vectors that hold that many values, wherever they start."""
    return -(-values * size // 16) * 16 + 16


def _serving_run(family: str, width: int, dtype: torch.dtype, weight_dtype: torch.dtype) -> int:
    """How many neighbouring columns go to one thread of SGLang's kernel: as many as its widest load fetches."""
    if family == "serving_residual_tree":  # it reads fp32 squares, and knows only whether 16 divides their stride
        return 4 if width % 16 == 0 else 1
    return max(math.gcd(width, 16 // dtype.itemsize), 16 // weight_dtype.itemsize)


def _block(width: int, most: int) -> int:
    """A row that is too wide for the registers is shared among programs."""
    return rows.power_of_two(width) if width <= most else PAIRWISE_CHUNK


@functools.cache
def forward(
    kind: str, family: str, zero_centered: bool, width: int, unit: int, dense: bool, dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> Plan:  # fmt: skip
    """`dtypes` are those of x, the other input, the weight and y."""
    dtype, _, weight_dtype, _ = dtypes
    narrow = unit < 4
    block = _block(width, 16384 if narrow else 32768)
    tile, dense = max(block, 2048), dense and narrow
    if block < width:
        warps = 8
    elif narrow:  # more of those loads must be in flight in each thread
        tile = tile if block >= 1024 else 1024
        warps = min(max(tile // 2048, 1), 8)
    else:
        warps = min(max(tile // 1024, 4), 16)
    recent = launch.from_hopper_on(device)
    starved = block >= width and (narrow or block > 16384)  # too few bytes in flight, without a prefetch
    plan = Plan(
        kind, family, zero_centered, width, unit, 16 // dtype.itemsize, tile // block, block, warps, dense,
        early=block < width or (not narrow and block < 16384),
        spread=unit > 1,
        ahead=_AHEAD // (tile * dtype.itemsize) if recent and starved and (dense or tile == block) else 0,
        registers=0,
    )  # fmt: skip
    if _has_room(device) and (width > 1024 if narrow else block < width):
        staged = _staged_forward(plan, *(x.itemsize for x in dtypes))
        plan = staged if narrow or staged.blocks == 1 else plan
    served = (torch.float32, torch.float32) if zero_centered else (dtype, weight_dtype)  # engines upcast for that form
    return replace(plan, run=min(_serving_run(family, width, *served), plan.chunk))


def _staged_forward(plan: Plan, x_size: int, other_size: int, _: int, y_size: int) -> Staged:
    """A row is read once if two programs can each hold one, so that one computes while the other copies."""
    buffers, size, growth = 1 + (plan.kind not in ("l2", "rms")), max(x_size, other_size), max(y_size - x_size, 0)
    block = plan.width if buffers * plan.width * (size + growth) <= 108 * 1024 else 2 * PAIRWISE_CHUNK
    step, headroom = min(rows.power_of_two(block), PAIRWISE_CHUNK), _room(block, growth)
    warps = 2 if step < PAIRWISE_CHUNK else 4 if block < 8192 else 8
    changes: dict[str, Any] = {
        "vector": step // (32 * warps),
        "rows": 1,
        "block": block,
        "warps": warps,
        "dense": False,
    }
    changes["ahead"] = _AHEAD // (buffers * plan.width * size) if block == plan.width else 0
    return Staged(
        **vars(plan) | changes, room=headroom + _room(block, size), buffers=buffers, step=step, headroom=headroom
    )


@functools.cache
def backward(
    kind: str, zero_centered: bool, width: int, unit: int, dense: bool, dtype: torch.dtype, device: torch.device
) -> Plan:
    """There are about as many programs as a large GPU holds at once."""
    block, narrow = _block(width, 16384), unit < 4
    tile, blocks = max(block, 2048), -(-width // block)
    warps = min(tile // 512, 16)

    recent, streams = launch.from_hopper_on(device), 2 + (kind in ("add", "silu", "sigmoid"))
    spare = _shared_bytes(device) * warps // 16 - 4 * min(tile, 8192)  # the sums pass through shared memory too
    stages = min(3, 1 + max(spare, 0) // (tile * streams * dtype.itemsize))
    ahead = 1 if block == 16384 else 2 if narrow else 0
    ahead = ahead if recent and ((dense and narrow) or tile == block) else 0
    short = block <= 256 and kind in ("silu", "sigmoid")  # the shares are small, and many short lanes end together
    plan = Plan(
        kind, "pairwise", zero_centered, width, unit, 16 // dtype.itemsize, tile // block, block, warps,
        dense=dense and (narrow or short),
        early=block < 16384,
        spread=unit > 1 or block <= 128,
        ahead=ahead,
        registers=128 if recent and narrow else 0,
        gathered=64,
        lanes=max(PROCESSORS * (16 // warps) // blocks, 1) * (8 if short else 1),
        stages=1 if ahead or (short and dense) else stages,
    )  # fmt: skip
    # The two kernels sum in different orders, so only the width may choose.
    if _has_room(device) and (blocks > 1 or width % 4) and 32 < width <= PROCESSORS * 8192:
        return _staged_backward(plan, dense, streams, dtype.itemsize)
    return plan


def _staged_backward(plan: Plan, dense: bool, streams: int, size: int) -> Staged:
    """A thread takes 10 to 18 columns, and a processor holds 16 warps."""
    width = plan.width
    team = min(max(rows.power_of_two(-(-width // 18)), 4), 512)
    warps = team // 32 if team > 32 else 8 if team == 8 else 4  # see `backward._own_row`
    lanes, block = PROCESSORS * 16 // warps, width
    if width > 18 * team:  # as many programs as the processors allow share each row
        lanes //= -(-width // (18 * team))
        block = -(-width // (PROCESSORS // lanes * 32)) * 32
    tile_rows = 32 * warps // team

    room = _room(tile_rows * block, size)
    spare = (_ROOM * warps // 16 - 2048 - 128 * warps) // room  # buffers
    boxes = 2 * (1 + (plan.kind in ("silu", "sigmoid")))
    boxes = boxes if width % 16 and spare - boxes >= 3 * streams else 0
    stages = max(min((spare - boxes) // streams, 3 if block == width else 7), 2)
    changes: dict[str, Any] = {
        "rows": tile_rows,
        "block": block,
        "warps": warps,
        "dense": dense,
        "registers": 128,
        "lanes": lanes,
    }
    changes |= {"stages": stages, "ahead": int(block < width and stages < 7)}
    lead = 0 if block == width else (stages - 1) // 2
    return Staged(**vars(plan) | changes, room=room, buffers=stages * streams + boxes, lead=lead, boxed=boxes > 0)


def _shared_bytes(device: torch.device) -> int:
    """For one program."""
    if device.type != "cuda" or torch.version.hip is not None:
        return 2**16
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def _has_room(device: torch.device) -> bool:
    """For the staged kernels."""
    return launch.from_hopper_on(device) and _shared_bytes(device) >= _ROOM
