"""The forward's launches."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from isodelta._core.launch import Launcher, overlap
from isodelta._delta.call import TILE, Call
from isodelta._delta.portable import chain, config, plan, prepare, tiles
from isodelta._delta.portable.kda import prepare as kda_prepare

SCRATCH_FLOOR = 32 * 2**20  # scratch may take this many bytes, or as many as the output

_plan, _prepare, _chain = Launcher(plan.plan), Launcher(prepare.prepare), Launcher(chain.chain)
_prepare_by_channel = Launcher(kda_prepare.prepare)


class Decayed(NamedTuple):
    """What `kda.prepare` makes besides: rows as [B, T, HV, K], and each tile's decays as [entries, HV, K]."""

    queries: Tensor
    readers: Tensor
    writers: Tensor
    decays: Tensor


def forward(call: Call) -> None:
    allocated(call)()


def allocated(call: Call, short: bool = False) -> Callable[[], None]:
    """The call's launches, which need no more memory.

    `short` sequences have too few tiles for a pipeline, whose buffers would keep other blocks off the SM.
    """
    batch, length, heads, key_dim = call.q.shape
    _, _, v_heads, value_dim = call.v.shape
    if batch == 0:
        return lambda: None
    q, k, v = map(readable, (call.q, call.k, call.v))
    out = call.out if addressable(call.out) else call.out.new_empty(call.out.shape)
    sequence_table, tile_table = _tables(call)

    decays = make_decays(call, tile_table) if call.per_channel else None
    gpu, inputs = config.gpu_of(q.device), gate_inputs(call)
    blocks = config.chain(gpu, q.dtype, key_dim, value_dim, call.per_channel, call.sequences * v_heads)
    used = sum(x.nbytes for x in (sequence_table, tile_table, decays) if x is not None)
    turns = 1 + _can_overlap(call, gpu, blocks)
    windows, size = _cut_windows(call, used, turns)
    scratch = [make_scratch(call, size) for _ in range(turns)]
    carry = q.new_empty(2 * v_heads * key_dim * value_dim, dtype=torch.float32) if windows > 1 else scratch[0][1]

    rows, decayed = (q, k, v, out), None
    if decays is not None:
        queries, readers, writers = (q.new_empty(1, size + TILE, v_heads, key_dim) for _ in range(3))
        rows, decayed = (queries, readers, v, out), Decayed(queries, readers, writers, decays)
    by_channel = (None, None) if decayed is None else decayed[2:]

    strides = [stride for x in rows for stride in row_strides(x)]
    pools = (call.initial, call.final, call.checkpoints)
    pool_strides = [stride for x in pools for stride in _pool_strides(x, v_heads // heads)]

    def launch() -> None:
        _fill_tables(call, sequence_table, tile_table)
        for window in range(windows):
            matrices, scales = scratch[window % turns]
            results, beside = (matrices, scales, None), turns > 1 and window > 0
            run_prepare(call, q, k, *inputs, results, decayed, tile_table, window * size, size, beside=beside)
            _chain(
                ((call.sequences + 2) * v_heads * math.ceil(value_dim / blocks.width), 1, 1),
                *(*rows, matrices, scales, sequence_table, carry, *by_channel, *pools),
                *(call.checkpoint_rows, first_stride(call.checkpoint_rows), _rows(call.checkpoints), *strides),
                *(length, v_heads, v_heads // heads, window, size, windows - 1, *pool_strides),
                *(key_dim, value_dim, blocks.width, 1 if short else blocks.stages),
                num_warps=blocks.warps,
                num_stages=1,
                **config.registers(gpu, q.dtype, key_dim),
                **overlap(q.device),
                claim=gpu.shared_bytes if overlap(q.device) else 0,  # a block of `prepare` beside it would slow it
            )
        if out is not call.out:
            call.out.copy_(out)

    return launch


def make_scratch(call: Call, size: int) -> tuple[Tensor, Tensor]:
    """For the tiles that begin in a window of `size` tokens. The last may jut out."""
    rows = (call.v.shape[2], size + TILE)
    return call.q.new_empty(*rows, tiles.TRIANGLE.value), call.q.new_empty(
        *rows, tiles.SCALES.value, dtype=torch.float32
    )


def make_decays(call: Call, tile_table: Tensor) -> Tensor:
    return call.q.new_empty(len(tile_table), *call.g.shape[2:], dtype=torch.float32)


def gate_inputs(call: Call) -> tuple[Tensor, Tensor | None]:
    """g and dt_bias, which kernels read in rows if each channel has its own."""
    bias = call.gates.dt_bias
    if not call.per_channel:
        return call.g, bias
    return readable(call.g), None if bias is None else bias.contiguous()


def run_prepare(
    call: Call,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    dt_bias: Tensor | None,
    results: tuple[Tensor | None, ...],
    decayed: Decayed | None,
    tile_table: Tensor,
    start: int,
    size: int,
    tuned: Launcher | None = None,
    beside: bool = False,
) -> None:
    form, (_, length, heads, key_dim), v_heads = call.gates, q.shape, call.v.shape[2]
    grid = (min(size // TILE + call.sequences, len(tile_table) - start // TILE) * v_heads + beside, 1, 1)
    arguments = (
        *(q, k, *results, tile_table, g, call.beta, form.A_log, dt_bias, *row_strides(q), *row_strides(k)),
        *(g.stride() if decayed is None else row_strides(g)),
        *(*call.beta.stride(), first_stride(form.A_log), first_stride(dt_bias)),
        *(as_float(form.lower_bound), as_float(form.beta_scale), float(call.scale), int(call.normalize)),
        *(length, v_heads, v_heads // heads, start, size),
    )
    gpu = config.gpu_of(q.device)
    if decayed is None:
        options = config.prepare(gpu, q.dtype) | overlap(q.device)
        _prepare(grid, *arguments, int(beside), form.linear, key_dim, **options)
    elif tuned is None:
        _prepare_by_channel(grid, *decayed, *arguments, key_dim, config.level_stages(gpu, q.dtype), num_stages=1)
    else:
        tuned(grid, *decayed, *arguments)


def make_plan(call: Call) -> tuple[Tensor, Tensor]:
    _fill_tables(call, *(tables := _tables(call)))
    return tables


def _tables(call: Call) -> tuple[Tensor, Tensor]:
    tile_count = math.prod(call.q.shape[:2]) // TILE + call.sequences
    sequence_table = call.q.new_empty((call.sequences + 2, plan.SEQUENCE_FIELDS.value), dtype=torch.int64)
    return sequence_table, sequence_table.new_empty((tile_count, plan.TILE_FIELDS.value))


def _fill_tables(call: Call, sequence_table: Tensor, tile_table: Tensor) -> None:
    length, count, tile_count = call.q.shape[1], call.sequences, len(tile_table)
    indices = (call.cu_seqlens, call.initial_slots, call.final_slots)
    _plan(
        ((tile_count + 1) // plan.BLOCK.value + 1, 1, 1),
        *(sequence_table, tile_table, *indices, call.spans, *map(first_stride, indices)),
        *(_rows(call.initial), _rows(call.final), count, length, tile_count),
        **overlap(call.q.device),
    )


def _can_overlap(call: Call, gpu: config.Gpu, blocks: config.Blocks) -> bool:
    """Whether a lone sequence's chain leaves room to prepare the next window meanwhile, and that is worth a cut."""
    _, length, v_heads, value_dim = call.v.shape
    busy, work = v_heads * math.ceil(value_dim / blocks.width) / gpu.processors, length // TILE * v_heads
    pays = busy <= 0.75 and work >= (512 if busy <= 0.25 else 3072)
    return pays and call.sequences == 1 and not call.per_channel and bool(overlap(call.q.device))


def _cut_windows(call: Call, used: int, turns: int) -> tuple[int, int]:
    """The number and size of the stretches of the flattened batch that take turns in the scratch memory, of which
    `turns` are held at once.
    """
    batch, length, v_heads, value_dim = call.v.shape
    tile_count = max(1, math.ceil(batch * length / TILE))
    elements = tiles.TRIANGLE.value + (3 * call.k.shape[3] if call.per_channel else 0)
    tile_bytes = TILE * v_heads * (elements * call.v.itemsize + tiles.SCALES.value * 4)
    room = max(call.out.nbytes, SCRATCH_FLOOR) - used - turns * tile_bytes
    if turns == 1 and tile_count * tile_bytes <= room:
        return 1, tile_count * TILE
    room -= 2 * v_heads * call.k.shape[3] * value_dim * 4
    windows = max(turns, math.ceil(tile_count / max(1, room // (turns * tile_bytes))))
    each = math.ceil(tile_count / windows)
    return math.ceil(tile_count / each), each * TILE


def addressable(x: Tensor) -> bool:
    """Whether kernels can reach these rows in place, with wide loads and 32-bit offsets inside a tile."""
    row, token, head, channel = x.stride()
    unit = math.gcd(x.shape[3], 8)
    return channel == 1 and math.gcd(row, token, head) % unit == 0 and x.data_ptr() % 16 == 0 and token < 2**24


def readable(x: Tensor) -> Tensor:
    return x if addressable(x) else x.clone(memory_format=torch.contiguous_format)


def row_strides(x: Tensor) -> tuple[int, int, int]:
    """See `tiles.aligned`."""
    row, token, head, _ = x.stride()
    unit = math.gcd(x.shape[3], 8)
    return row // unit, token // unit, head // unit


def first_stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)


def _pool_strides(pool: Tensor | None, group: int) -> tuple[int, ...]:
    """Of slots, key heads, their value heads, keys and values."""
    if pool is None:
        return 0, 0, 0, 0, 0
    slot, *rest = pool.stride()
    return (slot, *rest) if pool.ndim == 5 else (slot, group * rest[0], *rest)


def _rows(pool: Tensor | None) -> int:
    """No slot is past the end of a pool that is absent."""
    return 2**62 if pool is None else pool.shape[0]


def as_float(x: float | None) -> float | None:
    return None if x is None else float(x)
