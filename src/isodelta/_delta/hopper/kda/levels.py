"""KDA's decayed products: for j < i, the sum over channels of x_i k_j a_{j+1} ... a_i, with a = exp(g).

The decay does not factor out of that sum, and dividing by it would overflow. So a tile is halved six times. At the
level that parts j from i, the decay splits at the cut between them into a factor for each token, at most 1: the decay
since the start of i's span, and that until the end of j's. Spans double from level to level, which multiplies these
by the neighbouring span's whole decay. No entry depends on a token later than its own two.

One product serves a level. In `pairs`, q k^T lies below the diagonal and the transpose of k k^T above it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import ptx
from isodelta._delta.hopper.fragments import blend, indices, load_strip, narrow, own_block, times_transposed
from isodelta._delta.hopper.kda import channels

IN_WARP = gl.constexpr(4)  # levels whose spans lie within one warp's 16 tokens
EXCHANGE_SIZE = gl.constexpr(4 * 512)  # bytes


class Spans(NamedTuple):
    """Decays, with a row for each token. A thread holds all 16 rows of a block."""

    since: gl.tensor
    until: gl.tensor
    whole: gl.tensor


@gluon.jit
def of_tokens(decay: gl.tensor) -> Spans:
    return Spans(decay, gl.full_like(decay, 1.0), decay)


@gluon.jit
def is_late(x: gl.tensor, level: gl.constexpr) -> gl.tensor:
    """For each row of x."""
    return (gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout)) >> level & 1 == 1)[:, None]


@gluon.jit
def weight_at(spans: Spans, level: gl.constexpr) -> gl.tensor:
    return narrow(gl.where(is_late(spans.since, level), spans.since, spans.until), gl.float16)


@gluon.jit
def block_total(logs: gl.tensor) -> gl.tensor:
    """In each of the block's rows."""
    for level in gl.static_range(IN_WARP):
        logs += channels.sibling(logs, level)
    return logs


@gluon.jit
def times(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.float16, True, 2)


@gluon.jit
def _store_operands(
    q: gl.tensor, k: gl.tensor, spans: Spans, level: gl.constexpr, left: gl.tensor, right: gl.tensor
) -> None:
    ptx.pin()
    late, weight = is_late(k, level), weight_at(spans, level)
    ptx.sync_warp()
    channels.store(left, times(gl.where(late, q, k) if level < IN_WARP else blend(late, q, k), weight))
    channels.store(right, times(k, weight))
    ptx.pin()  # ptxas would start on the next level, and run out of registers


@gluon.jit
def doubled(spans: Spans, level: gl.constexpr, neighbour: gl.tensor | None = None) -> Spans:
    """`neighbour` is the whole decay of the span beside each. Within a block the thread has it."""
    ptx.pin()
    if neighbour is None:
        neighbour = channels.sibling(spans.whole, level)
    late = is_late(spans.since, level)
    before, after = gl.where(late, neighbour, 1.0), gl.where(late, 1.0, neighbour)
    return Spans(spans.since * before, spans.until * after, spans.whole * neighbour)


@gluon.jit
def _add_products(left: gl.tensor, right: gl.tensor, sums: gl.tuple, nearest: gl.constexpr) -> gl.tuple:
    """sums[i] takes this warp's rows of `left` times those of `right` in block own ^ (nearest + i)."""
    for j in gl.static_range(4):
        rows = load_strip(left, own_block(), j, gl.float16)
        added: gl.tuple = ()
        for i in gl.static_range(len(sums)):
            others = load_strip(right, own_block() ^ nearest + i, j, gl.float16, True)
            added += (times_transposed(rows, others, sums[i]),)
        sums = added
    return sums


@gluon.jit
def totals_at(exchange: gl.tensor, distance: gl.constexpr) -> gl.tensor:
    return exchange + 512 * (own_block() ^ distance) + 16 * ptx.lane() + 4 * (channels.channels() & 1)


@gluon.jit
def add_levels(
    pairs: gl.tuple,
    q: gl.tensor,
    k: gl.tensor,
    logs: gl.tensor,
    scratch: gl.tuple,
    exchange: gl.tensor,
    blocks: gl.tensor | None,
    keep: gl.constexpr,
    half: gl.tensor,
    arguments: gl.tuple,
) -> gl.tuple:
    """Add 64 channels to `pairs`, whose strip d is the block own ^ d of this warp's rows.

    q and k are in fp16, and `logs` in base 2. Also returns the tile's spans, and its decay from the sum of
    the logs, in which weak gates keep their digits. `scratch` is three matrices. On return the first two are free, and
    the last is after the warpgroup's next barrier. See `prepare.score_tile` for the rest.
    """
    left, right, spare = scratch
    spans, near = of_tokens(gl.exp2(logs)), pairs[0]
    ptx.store_shared(totals_at(exchange, 0)[None, :], block_total(logs))
    row, column = indices(16)
    for level in gl.static_range(IN_WARP):
        _store_operands(q, k, spans, level, left, right)
        ptx.sync_warp()
        near = gl.where((row % 16 ^ column) >> level == 1, _add_products(left, right, (near,), 0)[0], near)
        spans = doubled(spans, level)

    _store_operands(q, k, spans, 4, left, right)
    ptx.sync_warpgroup(blocks)
    if keep is not None:
        keep(4, right, half, *arguments)
    next_log = ptx.load_shared(totals_at(exchange, 1))
    far_log = ptx.load_shared(totals_at(exchange, 2)) + ptx.load_shared(totals_at(exchange, 3))
    whole = gl.exp2(ptx.load_shared(totals_at(exchange, 0)) + next_log + far_log)
    middle = _add_products(left, right, pairs[1:2], 1)
    spans = doubled(spans, 4, gl.exp2(next_log)[None, :])

    _store_operands(q, k, spans, 5, left, spare)
    ptx.sync_warpgroup(blocks)
    if keep is not None:
        keep(5, spare, half, *arguments)
    far = _add_products(left, spare, pairs[2:], 2)
    return (near,) + middle + far, doubled(spans, 5, gl.exp2(far_log)[None, :]), whole
