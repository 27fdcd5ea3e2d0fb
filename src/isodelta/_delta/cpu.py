"""The delta rule in chunked PyTorch.

Many of torch's CPU kernels round differently with an element's position, a tensor's strides or the thread count. So
every chunk is copied into fresh fp32 buffers of one fixed shape, batched products always have two or more entries, and
the only functions used are exp, log, log1p and those that IEEE 754 defines.

A small call's time is the number of its torch calls, views included. So what is alike, such as q and k, is stacked.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isodelta._core.plans import tape
from isodelta._core.rows import plain_fp32
from isodelta._delta import cpu_channels
from isodelta._delta.call import EPSILON, GATE_FLOOR, TILE, Call, GateForm
from isodelta._delta.grads import sigmoid, softplus

CHUNK = TILE // 2  # tokens; on a CPU the smaller triangles save more than the extra steps cost
_BLOCK_FLOATS = 2**20  # about what one thread works on at a time, so that it stays in cache; no effect on the bits
_NEGLIGIBLE = -80.0  # a smaller log decay counts as a reset: subnormal numbers are slow
_IDENTITY = torch.eye(CHUNK, dtype=torch.float32, device="cpu")


class Sequence(NamedTuple):
    number: int
    row: int  # of the batch
    start: int
    length: int


class Terms(NamedTuple):
    """What needs no state, as [chunks and sequences and key heads, value heads of one, CHUNK, ...]."""

    q: Tensor  # normalised and scaled
    k: Tensor
    both: Tensor  # q and k, stacked before the axis of tokens
    lengths: Tensor | None  # of those, before they were normalised
    beta: Tensor
    between: Tensor  # D_ij = exp(G_i - G_j), with G the cumulative log decay; for channels, each level's weights
    since_start: Tensor  # exp(G), in one column or one for each channel
    until_end: Tensor  # exp(G_last - G)
    scores: Tensor  # lower(q k^T * D)
    overlaps: Tensor  # k k^T * D
    inverse: Tensor  # (I + diag(beta) strict_lower(overlaps))^-1


class Chunks(NamedTuple):
    """What the chain needs, as [chunks, streams, ...]."""

    reads: Tensor  # exp(G) q and exp(G) k, stacked
    write_keys: Tensor  # (exp(G_last - G) k)^T
    solved: Tensor  # inverse diag(beta)
    scores: Tensor
    decay: Tensor  # exp(G_last)


class Window:
    """The same run of chunks in each of several sequences, longest first."""

    def __init__(self, sequences: list[Sequence], chunks: range) -> None:
        self.sequences, self.chunks = sequences, chunks
        first, stop = chunks.start * CHUNK, min(chunks.stop * CHUNK, sequences[0].length)
        self.tokens = stop - first
        self.dead: Tensor | None = None
        _, row, start, length = sequences[0]
        if all(s[1:] == (row + i, start, length) for i, s in enumerate(sequences)):
            self.index: tuple[Any, Any] = (slice(row, row + len(sequences)), slice(start + first, start + stop))
        else:
            _, rows, starts, lengths = torch.tensor(sequences, device="cpu").T[:, :, None]
            position = torch.arange(first, stop, device="cpu")
            self.index = (rows, starts + torch.minimum(position, lengths - 1))
            self.dead = position >= lengths
        self._leading = self.dead is None and row == start == first == 0

    def rows(self, x: Tensor) -> Tensor:
        """[sequences, tokens, ...] of a call's tensor."""
        return x if self._leading and x.shape[:2] == (len(self.sequences), self.tokens) else x[self.index]

    def cut(self, rows: Tensor, width: int, dtype: torch.dtype, borrowed: bool = False) -> Tensor:
        """[sequences, tokens, heads, any width] to [chunks, sequences, heads, CHUNK, width], zeros filling up.

        The result may share memory with `rows`, unless they are `borrowed` from the caller.
        """
        sequences, tokens, heads, used = rows.shape
        if self.dead is not None:
            rows[self.dead] = 0  # a gathered copy
        if tokens % CHUNK or used < width:
            padded = rows.new_zeros((sequences, len(self.chunks) * CHUNK, heads, width), dtype=dtype)
            padded.as_strided(rows.shape, padded.stride()).copy_(rows)
            rows, borrowed = padded, False
        sequence, token, head, column = rows.stride()
        shape = len(self.chunks), sequences, heads, CHUNK, width
        rows = rows.as_strided(shape, (CHUNK * token, sequence, head, token, column))
        if borrowed or rows.dtype != dtype:
            return rows.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return rows.contiguous()

    def load(self, x: Tensor) -> Tensor:
        """[chunks, streams, CHUNK, padded width]."""
        width = _padded(x.shape[3])
        return self.cut(self.rows(x), width, torch.float32, True).view(len(self.chunks), -1, CHUNK, width)

    def store(self, x: Tensor, chunks: Tensor) -> None:
        """The inverse of `load`. It ignores streams that x does not have."""
        sequences, (_, _, heads, used) = len(self.sequences), x.shape
        chunk, stream, token, column = chunks.stride()
        rows = chunks.as_strided(
            (sequences, len(self.chunks), CHUNK, heads, used), (heads * stream, chunk, token, stream, column)
        )
        if self.dead is None and self.tokens % CHUNK == 0:
            self.rows(x).view(rows.shape).copy_(rows)
            return
        rows = rows.to(x.dtype, memory_format=torch.contiguous_format, copy=True)
        rows = rows.as_strided(
            (sequences, self.tokens, heads, used), (rows.numel() // sequences, heads * used, used, 1)
        )
        if self.dead is None:
            self.rows(x).copy_(rows)
        else:
            sequence, place = (~self.dead).nonzero(as_tuple=True)
            x[self.index[0][sequence, 0], self.index[1][sequence, place]] = rows[sequence, place]


def forward(call: Call) -> None:
    with torch._C._InferenceMode(True), plain_fp32():
        sequences, form = requests(call, call.out), call.gates
        indexed = call.initial_slots is not None or call.final_slots is not None or call.checkpoints is not None
        if indexed or _floats(call) * sum(s.length // CHUNK + 1 for s in sequences) > _BLOCK_FLOATS:
            return _run(call, sequences)
        options = form.lower_bound, form.beta_scale, form.linear

        def run(*tensors: Any) -> None:
            q, k, v, g, beta, out, initial, final, A_log, dt_bias = tensors
            gates = GateForm(A_log, dt_bias, *options)
            _run(Call(q, k, v, g, beta, out, call.scale, call.normalize, gates, None, initial, final), sequences)

        tensors = call.q, call.k, call.v, call.g, call.beta, call.out, call.initial, call.final
        tape.run(run, (*tensors, form.A_log, form.dt_bias), (*sequences, call.scale, call.normalize, *options))


def _run(call: Call, sequences: list[Sequence]) -> None:
    for group in groups(call, sequences):
        lone = len(group) * call.v.shape[2] == 1
        state = load_states(call, group * (1 + lone), call.initial)
        for window in windows(call, group):
            running = len(window.sequences)
            _run_window(call, window, state if running == len(group) else state[:running])
        state = state[:1] if lone else state
        _keep_checkpoints(call, group, state)
        if call.final is not None:
            write_states(call.final, _slots(group, call.final_slots), state)


# The schedule. Nothing here affects the bits.


def requests(call: Call, *outputs: Tensor) -> list[Sequence]:
    """The sequences to compute, longest first. All other rows of `outputs` become zero."""
    batch, length = call.q.shape[:2]
    if call.cu_seqlens is None:
        sequences = [Sequence(n, n, 0, length) for n in range(batch)]
    else:
        offsets = call.cu_seqlens.tolist()
        sequences = [Sequence(n, 0, start, end - start) for n, (start, end) in enumerate(itertools.pairwise(offsets))]
        for x in outputs if offsets[0] or offsets[-1] < length else ():
            x[:, : offsets[0]] = 0
            x[:, offsets[-1] :] = 0
    if call.initial_slots is not None:
        slots = call.initial_slots.tolist()
        for x, s in itertools.product(outputs, sequences):
            if slots[s.number] < 0:
                x[s.row, s.start : s.start + s.length] = 0
        sequences = [s for s in sequences if slots[s.number] >= 0]
    return sorted(sequences, key=lambda s: -s.length)


def _floats(call: Call) -> int:
    """About what a chunk with all its heads takes."""
    key_dim, value_dim = _padded(call.k.shape[3]), _padded(call.v.shape[3])
    rows = 24 if call.per_channel else 4
    return call.v.shape[2] * (CHUNK * (rows * key_dim + 2 * value_dim + 4 * CHUNK) + key_dim * value_dim)


def _capacity(call: Call) -> int:
    """How many chunks to work on at once."""
    return max(1, _BLOCK_FLOATS * min(torch.get_num_threads(), 4) // _floats(call))


def groups(call: Call, sequences: list[Sequence]) -> list[list[Sequence]]:
    size = _capacity(call)
    return [sequences[i : i + size] for i in range(0, len(sequences), size)]


def windows(call: Call, group: list[Sequence], least: int = 1) -> Iterator[Window]:
    """Covers the group's chunks in order. The sequences still running are always the first few."""
    chunk, capacity = 0, _capacity(call)
    while group := [s for s in group if s.length > chunk * CHUNK]:
        stop = min(chunk + max(least, capacity // len(group)), math.ceil(group[-1].length / CHUNK))
        yield Window(group, range(chunk, stop))
        chunk = stop


def _padded(size: int) -> int:
    return -(-size // 16) * 16


# States.


def load_states(call: Call, group: list[Sequence], pool: Tensor | None) -> Tensor:
    """[sequences, HV, padded K, padded V]."""
    key_dim, (_, _, v_heads, value_dim) = call.k.shape[3], call.v.shape
    shape = len(group), v_heads, _padded(key_dim), _padded(value_dim)
    if pool is None:
        return call.v.new_zeros(shape, dtype=torch.float32)
    rows = _slots(group, call.initial_slots)
    source = pool[rows[0] if len(set(rows)) == 1 else rows]  # a view, where it can be
    if shape[2:] == (key_dim, value_dim):
        return call.v.new_empty(shape, dtype=torch.float32).copy_(source)
    state = call.v.new_zeros(shape, dtype=torch.float32)
    state[:, :, :key_dim, :value_dim] = source
    return state


def _slots(group: list[Sequence], table: Tensor | None) -> list[int]:
    numbers = [s.number for s in group]
    return numbers if table is None else table[numbers].tolist()


def write_states(pool: Tensor, rows: list[int], states: Tensor) -> None:
    """Skips the rows that are out of range."""
    size, _, key_dim, value_dim = pool.shape
    if states.shape[2:] != (key_dim, value_dim):
        states = states[:, :, :key_dim, :value_dim]
    if rows[0] >= 0 and rows[-1] < size and rows == list(range(rows[0], rows[0] + len(rows))):
        (pool if len(rows) == size else pool[rows[0] : rows[-1] + 1]).copy_(states)
        return
    for row, state in zip(rows, states, strict=True):
        if 0 <= row < size:
            pool[row] = state


def _keep_checkpoints(call: Call, sequences: list[Sequence], states: Tensor, position: int | None = None) -> None:
    """`states` are those after `position` tokens or, by default, after each sequence's last."""
    if call.checkpoints is None or call.checkpoint_rows is None:
        return
    rows = []
    for s in sequences:
        tile, rest = divmod(s.length if position is None else position, TILE)
        entry = (s.row * call.q.shape[1] + s.start) // TILE + s.number + tile
        rows.append(-1 if rest else int(call.checkpoint_rows[entry]))
    write_states(call.checkpoints, rows, states)


# The arithmetic.


def log_decay(g: Tensor, form: GateForm, per_channel: bool = False) -> Tensor:
    g = g.double()
    if form.A_log is not None:
        rate = (form.A_log[:, None] if per_channel else form.A_log).double().exp()
        x = g if form.dt_bias is None else g + form.dt_bias.double()
        if form.lower_bound is None:
            g = -rate * softplus(x)
        else:
            g = form.lower_bound * sigmoid(rate * x)
    elif form.linear:
        g = g.log()
    return g.clamp(min=GATE_FLOOR)


def strength(beta: Tensor, form: GateForm) -> Tensor:
    return beta.double() if form.beta_scale is None else form.beta_scale * sigmoid(beta.double())


@functools.lru_cache(16)
def _number(value: float) -> Tensor:
    """Torch takes as long to wrap a Python number as to apply it."""
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _decay(log: Tensor) -> Tensor:
    return torch.threshold_(log.float().clamp_(_NEGLIGIBLE - 1, 0).exp_(), math.exp(_NEGLIGIBLE), 0.0)


def _last_row(x: Tensor) -> Tensor:
    """`x[:, :, -1:].mT`, as one view."""
    (count, heads, rows, columns), (outer, head, row, column) = x.shape, x.stride()
    return x.as_strided((count, heads, columns, 1), (outer, head, column, 1), x.storage_offset() + (rows - 1) * row)


def product(a: Tensor, b: Tensor, into: Tensor | None = None, sign: int = 1) -> Tensor:
    """a b, or `into` += sign a b. A batch of one would reach another BLAS routine, so it is doubled."""
    if a.shape[0] > 1:
        return torch.bmm(a, b) if into is None else into.baddbmm_(a, b, alpha=sign)
    a, b = a.expand(2, -1, -1), b.expand(2, -1, -1)
    return torch.bmm(a, b)[:1] if into is None else into.copy_(torch.baddbmm(into, a, b, alpha=sign)[:1])


def measure(call: Call, window: Window) -> Terms:
    width = _padded(call.k.shape[3])
    both = torch.stack((window.rows(call.q), window.rows(call.k)), 3).flatten(2, 3)
    both, lengths = window.cut(both, width, torch.float32).view(-1, 1, 2, CHUNK, width), None
    if call.normalize:
        lengths = (both * both).sum(4, keepdim=True).add_(_number(EPSILON)).sqrt_()
        both /= lengths
    q, k = both.unbind(2)
    q *= _number(call.scale)

    decayed = _decayed_by_channel(call, window, q, k) if call.per_channel else _decayed(call, window, both, k)
    beta, between, since_start, until_end, scores, overlaps = decayed
    # LAPACK is column-major: in the transposed system nothing is copied.
    inverse = torch.linalg.solve_triangular((overlaps * beta).mT, _IDENTITY, upper=True, unitriangular=True).mT
    return Terms(q, k, both, lengths, beta, between, since_start, until_end, scores, overlaps, inverse)


def _decayed(call: Call, window: Window, both: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    """The fields of `Terms` from beta to overlaps."""
    count, _, _, width = k.shape
    g, beta, form = window.rows(call.g), window.rows(call.beta), call.gates
    g = g if form.A_log is None and not form.linear else log_decay(g, form)
    gates = torch.stack((g, beta if form.beta_scale is None else strength(beta, form)), 3)
    g, beta = window.cut(gates, 2, torch.float64).view(count, -1, CHUNK, 2).split_with_sizes((1, 1), 3)
    total = g.clamp(min=GATE_FLOOR).cumsum_(2)
    between = _decay(total - total.mT)
    transposed = k.as_strided((count, width, CHUNK), (2 * CHUNK * width, 1, width))
    scores, overlaps = product(both.view(count, -1, width), transposed).view(count, 1, 2, CHUNK, CHUNK).unbind(2)
    return beta.float(), between, _decay(total), _last_row(between), (scores * between).tril_(), overlaps * between


def _decayed_by_channel(call: Call, window: Window, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    """See `cpu_channels`."""
    count, _, _, width = k.shape
    g = window.cut(log_decay(window.rows(call.g), call.gates, True), width, torch.float32).flatten(0, 2)
    beta = window.cut(strength(window.rows(call.beta), call.gates).unsqueeze(3), 1, torch.float32, True)
    spans = cpu_channels.spans(CHUNK)
    weights = _decay(product(spans.flatten(0, 1).expand(len(g), -1, -1), g)).view(count, -1, len(spans), CHUNK, width)
    between = weights[:, :, :-2]
    queries, keys = ((x.unsqueeze(1) * between).flatten(0, 2) for x in (q, k))
    scores, overlaps = (
        cpu_channels.merge(product(x, keys.mT).view(*between.shape[:-1], CHUNK)) for x in (queries, keys)
    )
    scores.tril_().diagonal(0, 2, 3).copy_((q * k).sum(3))
    return beta.view(count, -1, CHUNK, 1), between, weights[:, :, -2], weights[:, :, -1], scores, overlaps


def chunks_of(terms: Terms, window: Window) -> Chunks:
    count, e = len(window.chunks), terms.since_start
    last = _last_row(e)
    parts = (
        terms.both * e.unsqueeze(2),
        (terms.k * terms.until_end).mT,
        terms.inverse * terms.beta.mT,
        terms.scores,
        last,
    )
    if terms.scores.shape[0] == count:  # one sequence and one key head
        return Chunks(*parts)
    return Chunks(*(x.view(count, -1, *x.shape[2:]) for x in parts))


def _run_window(call: Call, window: Window, states: Tensor) -> None:
    """The chain: advances `states` in place, and stores the output. A lone stream's state may come doubled."""
    reads, write_keys, solved, scores, decays = chunks_of(measure(call, window), window)
    values, state = window.load(call.v), states.flatten(0, 1)
    if single := state.shape[0] == 1:
        state = torch.cat((state, state))
    if lone := values.shape[1] == 1:  # doubled once here, and not by every product
        write_keys, solved, scores, values = (x.expand(-1, 2, -1, -1) for x in (write_keys, solved, scores, values))
    outputs = torch.empty_like(values, memory_format=torch.contiguous_format)
    steps = (x.unbind() for x in (values, outputs, write_keys, solved, scores))
    for i, (chunk, v, out, keys, solve, score) in enumerate(zip(window.chunks, *steps, strict=True)):
        if call.checkpoints is not None:
            _keep_checkpoints(call, window.sequences, state[None, :1] if lone else states, chunk * CHUNK)
        if chunk or call.initial is not None:  # otherwise the state is zero
            if lone:  # q reads one copy of it, and k the other
                v = v - torch.bmm(reads[i, 0], state, out=out)[1]
            else:
                queries, read_keys = reads[i].unbind(1)
                torch.bmm(queries, state, out=out)
                v -= torch.bmm(read_keys, state)
            state.mul_(decays[i])
        else:
            out.zero_()
        written = torch.bmm(solve, v)
        out.baddbmm_(score, written)
        state.baddbmm_(keys, written)
    if single:
        states.copy_(state[:1])
    window.store(call.out, outputs)
