"""The delta rule in chunked PyTorch.

Many of torch's CPU kernels round differently with an element's position, a tensor's strides or the thread count. So
every tile is copied into fresh fp32 buffers of one fixed shape, batched products always have two or more entries, and
the only functions used are exp, log, log1p and those that IEEE 754 defines.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isodelta._delta.call import EPSILON, GATE_FLOOR, TILE, Call, GateForm

_BLOCK_FLOATS = 2**20  # about what one thread works on at a time, so that it stays in cache; no effect on the bits
_NEGLIGIBLE = -80.0  # a smaller log decay counts as a reset: subnormal numbers are slow


class Sequence(NamedTuple):
    number: int
    row: int  # of the batch
    start: int
    length: int


class Tiles(NamedTuple):
    """What the chain needs, as [tiles, streams, ...]. G is the cumulative log decay, and D_ij = exp(G_i - G_j)."""

    read_keys: Tensor  # exp(G) k
    queries: Tensor  # scale exp(G) q
    write_keys: Tensor  # exp(G_last - G) k
    solved: Tensor  # (I + diag(beta) strict_lower(k k^T * D))^-1 diag(beta)
    scores: Tensor  # scale lower(q k^T * D)
    decay: Tensor  # exp(G_last)


class Window:
    """The same run of tiles in each of several sequences."""

    def __init__(self, sequences: list[Sequence], tiles: range) -> None:
        self.sequences, self.tiles = sequences, tiles
        _, rows, starts, lengths = torch.tensor(sequences).T[:, :, None]
        # Rows that no sequence reaches are not even gathered.
        self.height = min(TILE, sequences[0].length - tiles.start * TILE)
        position = torch.arange(tiles.start * TILE, tiles.stop * TILE).view(-1, 1, TILE)[..., : self.height]
        self.index = (rows, starts + torch.minimum(position, lengths - 1))
        self.dead = position >= lengths if sequences[-1].length < (tiles.stop - 1) * TILE + self.height else None

    def pad(self, rows: Tensor, into: Tensor) -> Tensor:
        """[tiles, sequences, height, heads, width] to [tiles, sequences, heads, TILE, padded], zeros filling up."""
        if self.dead is not None:
            rows[self.dead] = 0
        if self.height < TILE or rows.shape[4] < into.shape[4]:
            into.zero_()
        into[:, :, :, : self.height, : rows.shape[4]] = rows.transpose(2, 3)
        return into

    def load(self, x: Tensor) -> Tensor:
        shape = (len(self.tiles), len(self.sequences), x.shape[2], TILE, _padded(x.shape[3]))
        return self.pad(x[self.index], x.new_empty(shape, dtype=torch.float32))

    def store(self, x: Tensor, tiles: Tensor) -> None:
        rows = tiles[:, :, :, : self.height, : x.shape[3]].transpose(2, 3).to(x.dtype)
        if self.dead is None:
            x[self.index] = rows
        else:
            live = (~self.dead).nonzero(as_tuple=True)
            x[self.index[0][live[1], 0], self.index[1][live]] = rows[live]


def forward(call: Call) -> None:
    with torch.no_grad(), _plain_fp32():
        for group in groups(call, requests(call, call.out)):
            state = first_state(call, group)
            for window in windows(call, group):
                _run_window(call, window, state[: len(window.sequences)])
            _keep_last_state(call, group, state)


@contextlib.contextmanager
def _plain_fp32() -> Iterator[None]:
    """Autocast and `set_float32_matmul_precision` would each round the products' operands."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    precision = matmul.fp32_precision
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C._DisableAutocast())
        if precision in ("bf16", "tf32"):
            matmul.fp32_precision = "ieee"
            stack.callback(setattr, matmul, "fp32_precision", precision)
        yield


# The schedule. Nothing here affects the bits.


def requests(call: Call, *outputs: Tensor) -> list[Sequence]:
    """The sequences to compute, longest first. All other rows of `outputs` become zero."""
    batch, length = call.q.shape[:2]
    if call.cu_seqlens is None:
        sequences = [Sequence(n, n, 0, length) for n in range(batch)]
    else:
        offsets = call.cu_seqlens.tolist()
        sequences = [Sequence(n, 0, start, end - start) for n, (start, end) in enumerate(itertools.pairwise(offsets))]
        for x in outputs:
            x[:, : offsets[0]] = 0
            x[:, offsets[-1] :] = 0
    if call.initial_slots is not None:
        slots = call.initial_slots.tolist()
        for x, s in itertools.product(outputs, sequences):
            if slots[s.number] < 0:
                x[s.row, s.start : s.start + s.length] = 0
        sequences = [s for s in sequences if slots[s.number] >= 0]
    return sorted(sequences, key=lambda s: -s.length)


def _capacity(call: Call) -> int:
    """How many tiles, each with all its heads, to work on at once."""
    key_dim, value_dim = _padded(call.k.shape[3]), _padded(call.v.shape[3])
    floats = call.v.shape[2] * (TILE * (4 * key_dim + 2 * value_dim + 4 * TILE) + key_dim * value_dim)
    return max(1, _BLOCK_FLOATS * min(torch.get_num_threads(), 8) // floats)


def groups(call: Call, sequences: list[Sequence]) -> list[list[Sequence]]:
    size = _capacity(call)
    return [sequences[i : i + size] for i in range(0, len(sequences), size)]


def windows(call: Call, group: list[Sequence]) -> Iterator[Window]:
    """Covers the group's tiles in order. The sequences still running are always the first few."""
    tile, capacity = 0, _capacity(call)
    while group := [s for s in group if s.length > tile * TILE]:
        stop = min(tile + max(1, capacity // len(group)), math.ceil(group[-1].length / TILE))
        yield Window(group, range(tile, stop))
        tile = stop


def _padded(size: int) -> int:
    return -(-size // 16) * 16


# States.


def first_state(call: Call, group: list[Sequence]) -> Tensor:
    """[sequences, HV, padded K, padded V]."""
    key_dim, (_, _, v_heads, value_dim) = call.k.shape[3], call.v.shape
    state = call.v.new_zeros((len(group), v_heads, _padded(key_dim), _padded(value_dim)), dtype=torch.float32)
    if call.initial is not None:
        numbers = [s.number for s in group]
        slots = numbers if call.initial_slots is None else call.initial_slots[numbers].tolist()
        state[:, :, :key_dim, :value_dim] = call.initial[slots]
    return state


def _write_states(pool: Tensor, rows: list[int], states: Tensor) -> None:
    states = states[:, :, : pool.shape[2], : pool.shape[3]]
    for i, row in enumerate(rows):
        if 0 <= row < pool.shape[0]:
            pool[row] = states[i]


def _keep_checkpoints(call: Call, sequences: list[Sequence], tiles: list[int | None], state: Tensor) -> None:
    if call.checkpoints is not None and call.checkpoint_rows is not None:
        firsts = [(s.row * call.q.shape[1] + s.start) // TILE + s.number for s in sequences]
        rows = [-1 if t is None else int(call.checkpoint_rows[i + t]) for i, t in zip(firsts, tiles, strict=True)]
        _write_states(call.checkpoints, rows, state)


def _keep_last_state(call: Call, group: list[Sequence], state: Tensor) -> None:
    _keep_checkpoints(call, group, [None if s.length % TILE else s.length // TILE for s in group], state)
    if call.final is not None:
        numbers = [s.number for s in group]
        _write_states(call.final, numbers if call.final_slots is None else call.final_slots[numbers].tolist(), state)


# The arithmetic.


def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def _gates(g: Tensor, beta: Tensor, form: GateForm) -> Tensor:
    """The log decay and the strength, stacked on a last axis, in float64."""
    g, beta = g.double(), beta.double()
    if form.A_log is not None:
        rate = form.A_log.double().exp()
        x = g if form.dt_bias is None else g + form.dt_bias.double()
        if form.lower_bound is None:
            g = -rate * (x.clamp(min=0) + (-x.abs()).exp().log1p())
        else:
            g = form.lower_bound * _sigmoid(rate * x)
    elif form.linear:
        g = g.log()
    if form.beta_scale is not None:
        beta = form.beta_scale * _sigmoid(beta)
    return torch.stack((g.clamp(min=GATE_FLOOR), beta), -1)


def _decay(log: Tensor) -> Tensor:
    return F.threshold_(log.float().clamp_(_NEGLIGIBLE - 1, 0).exp_(), math.exp(_NEGLIGIBLE), 0.0)


def _product(a: Tensor, b: Tensor, into: Tensor | None = None, sign: int = 1) -> Tensor:
    """a b, or `into` += sign a b. A batch of one would reach another BLAS routine, so it is doubled."""
    if a.shape[0] > 1:
        return torch.bmm(a, b) if into is None else into.baddbmm_(a, b, alpha=sign)
    a, b = a.expand(2, -1, -1), b.expand(2, -1, -1)
    return torch.bmm(a, b)[:1] if into is None else into.copy_(torch.baddbmm(into, a, b, alpha=sign)[:1])


def _prepare(call: Call, window: Window) -> Tiles:
    """Everything that needs no state. Axes are [tiles and sequences and key heads, value heads of one, TILE, ...]."""
    q, k = window.load(call.q).flatten(0, 2), window.load(call.k).flatten(0, 2)
    gates = _gates(call.g[window.index], call.beta[window.index], call.gates)
    gates = window.pad(gates, gates.new_empty(*gates.shape[:2], gates.shape[3], TILE, 2)).view(k.shape[0], -1, TILE, 2)
    total, beta = gates[..., :1].cumsum(2), gates[..., 1:].float()
    if call.normalize:
        q /= (q * q).sum(2, keepdim=True).add_(EPSILON).sqrt_()
        k /= (k * k).sum(2, keepdim=True).add_(EPSILON).sqrt_()
    q *= call.scale

    between, since_start = _decay(total - total.mT), _decay(total)
    scores = (_product(q, k.mT)[:, None] * between).tril_()
    lower = (_product(k, k.mT)[:, None] * between).mul_(beta)
    # LAPACK is column-major: in the transposed system nothing is copied.
    identity = torch.eye(TILE, dtype=k.dtype)
    inverse = torch.linalg.solve_triangular(lower.mT, identity, upper=True, unitriangular=True).mT

    q, k = q[:, None], k[:, None]
    to_end = between[:, :, -1, :, None]
    parts = (k * since_start, q * since_start, k * to_end, inverse.mul_(beta.mT), scores, since_start[:, :, -1:])
    return Tiles(*(x.view(len(window.tiles), -1, *x.shape[2:]) for x in parts))


def _run_window(call: Call, window: Window, states: Tensor) -> None:
    """The chain: advances `states` in place, and stores the output."""
    values, state, outputs = window.load(call.v), states.flatten(0, 1), []
    steps = zip(window.tiles, values.flatten(1, 2), *_prepare(call, window), strict=True)
    for tile, v, read_keys, queries, write_keys, solved, scores, decay in steps:
        _keep_checkpoints(call, window.sequences, [tile] * len(window.sequences), states)
        written = _product(solved, _product(read_keys, state, v, -1))
        outputs.append(_product(scores, written, _product(queries, state)))
        _product(write_keys.mT, written, state.mul_(decay))
    window.store(call.out, torch.stack(outputs).view(values.shape))
