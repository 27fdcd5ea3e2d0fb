"""Which rank holds which tokens. All of this is known on the host, and is the same on every rank."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from isodelta._core import checks

T = TypeVar("T")
Layout = Literal["contiguous", "zigzag", "zigzag_per_sequence"] | Sequence[int]


class Piece(NamedTuple):
    """A run of one sequence's tokens on one rank."""

    sequence: int
    position: int  # in its sequence
    length: int
    rank: int
    number: int  # among its rank's pieces
    row: int  # of its first token, on its rank


class Context:
    """How one packed batch is sharded. Make one for each batch, on every rank, and give it to all layers.

    Args:
        cu_seqlens: the offsets of the whole batch, as a list or a tensor. Reading them from a GPU costs a sync.
        group: the default process group if None.
        by: "time", where ranks work on their own tokens and exchange only state-sized maps; or "heads", where they
            trade tokens for heads, and the bits are those of one device.
        layout: "contiguous" gives rank r the r-th of W equal parts of the batch; a list gives the parts' sizes.
            "zigzag" gives it parts r and 2W - 1 - r of 2W. "zigzag_per_sequence" cuts each sequence like that, and a
            rank holds all its early parts and then all its late ones.
        tokens: the length of the whole batch, if padding follows the last sequence.
        check: before each call, compare its shapes and options between the ranks. Without it, ranks that disagree
            may hang.

    Attributes:
        sizes: how many tokens each rank holds.
    """

    def __init__(
        self,
        cu_seqlens: Tensor | Sequence[int],
        group: dist.ProcessGroup | None = None,
        *,
        by: Literal["time", "heads"] = "time",
        layout: Layout = "contiguous",
        tokens: int | None = None,
        check: bool = True,
    ) -> None:
        if by not in ("time", "heads"):
            raise ValueError(f"by is {by!r}; it must be 'time' or 'heads'")
        checks.flag("check", check)
        self.group, self.by, self.check = group, by, check
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this process; only its members can make a Context")

        self.offsets = _integers("cu_seqlens", cu_seqlens)
        if not self.offsets:
            raise ValueError("cu_seqlens is empty; it must be [N + 1], for N sequences")
        self.sequences = len(self.offsets) - 1
        if not isinstance(layout, str):
            layout = _integers("layout", layout)
        if tokens is None:
            tokens = self.offsets[-1] if isinstance(layout, str) else sum(layout)
        (self.tokens,) = _integers("tokens", [tokens])
        checks.offsets(torch.tensor(self.offsets, device="cpu"), self.tokens)

        self.spans = _spans(layout, self.offsets, self.tokens, self.ranks)
        self.sizes = [sum(map(len, spans)) for spans in self.spans]
        self.digest = hash((*self.offsets, *(x for spans in self.spans for s in spans for x in (s.start, s.stop))))
        self._built: dict[Hashable, Any] = {}

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens, from a tensor that holds the whole batch."""
        if x.shape[dim] != self.tokens:
            raise ValueError(f"x has {x.shape[dim]} tokens along axis {dim}; it must have all {self.tokens}")
        parts = [x.narrow(dim, span.start, len(span)) for span in self.spans[self.rank]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    @functools.cached_property
    def pieces(self) -> list[list[Piece]]:
        """Of each rank, in the order of its rows. Empty sequences come last on rank 0."""
        result: list[list[Piece]] = [[] for _ in self.spans]
        for rank, spans in enumerate(self.spans):
            own, row = result[rank], 0
            for span in spans:
                first = max(bisect.bisect_right(self.offsets, span.start) - 1, 0)
                for n in range(first, min(bisect.bisect_left(self.offsets, span.stop), self.sequences)):
                    start, stop = max(self.offsets[n], span.start), min(self.offsets[n + 1], span.stop)
                    if start < stop:
                        position, first_row = start - self.offsets[n], row + start - span.start
                        own.append(Piece(n, position, stop - start, rank, len(own), first_row))
                row += len(span)
        own, end = result[0], bounds(result[0])[-1]
        empty = [n for n in range(self.sequences) if self.offsets[n] == self.offsets[n + 1]]
        own += [Piece(n, 0, 0, 0, len(own) + i, end) for i, n in enumerate(empty)]
        return result

    @functools.cached_property
    def chains(self) -> list[list[Piece]]:
        """The pieces of each sequence that has several, in the order of time."""
        ordered = sorted(itertools.chain.from_iterable(self.pieces))
        chains = (list(chain) for _, chain in itertools.groupby(ordered, operator.attrgetter("sequence")))
        return [chain for chain in chains if len(chain) > 1]

    def own_offsets(self, like: Tensor) -> Tensor:
        return self.indices(bounds(self.pieces[self.rank]), like, torch.int32)

    @torch._disable_dynamo
    def offsets_if_padded(self, like: Tensor) -> Tensor | None:
        return None if (self.offsets[0], self.offsets[-1]) == (0, self.tokens) else self.own_offsets(like)

    def whole_states(self, states: Tensor) -> Tensor:
        """From a state for each of this rank's pieces, one for each sequence: zero unless it ends here."""
        last = [p for p in self.pieces[self.rank] if p.position + p.length == self._length(p.sequence)]
        rows, sequences = (self.indices(x, states) for x in ([p.number for p in last], [p.sequence for p in last]))
        return states.new_zeros(self.sequences, *states.shape[1:]).index_copy_(0, sequences, states[rows])

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """All layers share what follows from the sharding. They may train after an evaluation has built it."""
        if key not in self._built:
            with torch.inference_mode(False):
                self._built[key] = build()
        return self._built[key]

    def indices(self, values: Iterable[int], like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
        """On `like`'s device."""
        key = (tuple(values), like.device, dtype)
        return self.once(key, lambda: _upload(torch.tensor(key[0], dtype=dtype, device="cpu"), like))

    def order(self, like: Tensor) -> Tensor | None:
        """Unless the ranks' tokens end to end are the batch: the place of each token among them, and the inverse."""

        def build() -> Tensor:
            tokens = torch.cat([torch.arange(s.start, s.stop, device="cpu") for row in self.spans for s in row])
            return _upload(torch.stack((tokens.argsort(), tokens)), like)

        return None if all(len(spans) == 1 for spans in self.spans) else self.once(like.device, build)

    def _length(self, sequence: int) -> int:
        return self.offsets[sequence + 1] - self.offsets[sequence]


def bounds(pieces: Sequence[Piece]) -> list[int]:
    """The offsets of neighbouring pieces."""
    return [pieces[0].row if pieces else 0, *(p.row + p.length for p in pieces)]


def evenly(count: int, parts: int, start: int = 0) -> list[range]:
    return [range(start + count * i // parts, start + count * (i + 1) // parts) for i in range(parts)]


def _upload(host: Tensor, like: Tensor) -> Tensor:
    """Without a sync."""
    return host.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else host


def _integers(name: str, values: Tensor | Sequence[int]) -> list[int]:
    if isinstance(values, Tensor):
        checks.tensor(name, values, checks.INDICES)
        checks.rank(name, values, "N")
        return values.tolist()
    try:
        return [*map(operator.index, values)]
    except TypeError:
        raise TypeError(f"{name} is {values!r}; it must hold integers") from None


def _spans(layout: Layout, offsets: list[int], tokens: int, ranks: int) -> list[list[range]]:
    """The runs of the batch that each rank holds."""
    if not isinstance(layout, str):
        if len(layout) != ranks or min(layout) < 0 or sum(layout) != tokens:
            raise ValueError(f"layout is {layout}; it must be {ranks} sizes, one for each rank, that sum to {tokens}")
        return [[range(*pair)] for pair in itertools.pairwise([0, *itertools.accumulate(layout)])]
    if layout == "contiguous":
        return [[part] for part in evenly(tokens, ranks)]
    if layout not in ("zigzag", "zigzag_per_sequence"):
        raise ValueError(f"layout is {layout!r}; it must be 'contiguous', 'zigzag', 'zigzag_per_sequence' or sizes")
    if layout != "zigzag" and (offsets[0], offsets[-1]) != (0, tokens):
        raise ValueError(f"cu_seqlens covers {offsets[0]} to {offsets[-1]}; with this layout it must be 0 to {tokens}")
    wholes = itertools.pairwise([0, tokens] if layout == "zigzag" or not tokens else offsets)
    parts = [evenly(end - start, 2 * ranks, start) for start, end in wholes]
    return [[whole[i] for i in (rank, -1 - rank) for whole in parts] for rank in range(ranks)]
