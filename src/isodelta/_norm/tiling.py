"""How the norms' kernels divide their work. None of it changes a row's bits.

The weight's gradient depends on the backward's `rows` and `lanes`, so those follow from the width alone.
"""

import functools
import math
from dataclasses import dataclass, replace

import torch
import triton

from isodelta._core import launch, rows
from isodelta._core.rows import PAIRWISE_CHUNK

SERVING_CHUNK = 1024  # columns; part of those families' definition
MOST_PEERS = 256  # programs that may exchange a row's sums: one for each thread, so that all see the same ones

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
    realign: bool  # see `memory.fetch`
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
    doubled: bool = False  # or the next tile, in registers
    exchanges: bool = False
    patience: int = 64  # how often to look for another program's sum

    @property
    def blocks(self) -> int:
        return -(-self.width // self.block)

    @property
    def chunk(self) -> int:
        """A row's sum is the chain of its chunks' sums."""
        return min(self.block, PAIRWISE_CHUNK if self.family == "pairwise" else SERVING_CHUNK)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps} | ({"maxnreg": self.registers} if self.registers else {})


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
    kind: str, family: str, zero_centered: bool, width: int, unit: int, dense: bool, dtype: torch.dtype,
    weight_dtype: torch.dtype, device: torch.device,
) -> Plan:  # fmt: skip
    narrow = unit < 4
    block = _block(width, 24576 if narrow else 32768)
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
        realign=narrow and block > 1024,
        early=block < width or not narrow,
        spread=unit > 1,
        ahead=2**22 // tile if recent and starved and (dense or tile == block) else 0,
        registers=128 if recent and narrow and block > 16384 else 0,
    )  # fmt: skip
    served = (torch.float32, torch.float32) if zero_centered else (dtype, weight_dtype)  # engines upcast for that form
    return replace(plan, run=min(_serving_run(family, width, *served), plan.chunk))


@functools.cache
def backward(
    kind: str, zero_centered: bool, width: int, unit: int, dense: bool, dtype: torch.dtype, device: torch.device
) -> Plan:
    """There are about as many programs as a large GPU holds at once."""
    block, narrow = _block(width, 16384), unit < 4
    tile, blocks = max(block, 2048), -(-width // block)
    warps = min(tile // 512, 16)
    lanes = max(132 * (16 // warps) // blocks, 1)

    recent, (shared_bytes, processors) = launch.from_hopper_on(device), _resources(device)
    streams = 2 + (kind in ("add", "silu", "sigmoid"))
    spare = shared_bytes * warps // 16 - 4 * min(tile, 8192)  # the sums exchange values through shared memory too
    stages = min(3, 1 + max(spare, 0) // (tile * streams * dtype.itemsize))
    exchanges = not narrow and 1 < blocks <= min(MOST_PEERS, 2 * processors)
    dense, realign = dense and (narrow or exchanges), narrow and block >= 1024
    doubled = realign and 4096 < width <= 6144 and streams * dtype.itemsize == 4  # a lone program with a short tile
    roomy = doubled or (realign and block == 16384)  # half the threads, with twice the registers
    ahead = 1 if block == 16384 else 3 if exchanges or doubled else 2 if narrow else 0
    ahead = ahead if recent and (dense or tile == block) else 0
    return Plan(
        kind, "pairwise", zero_centered, width, unit, 16 // dtype.itemsize, tile // block, block,
        8 if roomy else warps, dense, realign,
        early=block < 16384,
        spread=unit > 1 or block <= 128,
        ahead=ahead,
        registers=128 if recent and (narrow or exchanges) and not roomy else 0,
        gathered=64,
        lanes=lanes,
        stages=1 if ahead or realign or exchanges else stages,
        doubled=doubled,
        exchanges=exchanges,
    )  # fmt: skip


def _resources(device: torch.device) -> tuple[int, int]:
    """The bytes of shared memory for a program, and the processors that programs may count on to run together."""
    if device.type != "cuda" or torch.version.hip is not None:
        return 2**16, 0
    properties = torch.cuda.get_device_properties(device)
    processors = properties.multi_processor_count if launch.from_hopper_on(device) else 0
    return properties.shared_memory_per_block_optin, processors  # type: ignore[attr-defined]
