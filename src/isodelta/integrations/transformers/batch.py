"""Which tokens of a [B, T] batch count, and where its sequences start."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isodelta._core import checks


class Batch(NamedTuple):
    """Masked tokens move to the end of their row, where no other token sees them. The offsets count in that order,
    with the rows end to end. A plain batch has none of these tensors.
    """

    live: Tensor | None = None  # [B, T]
    sources: Tensor | None = None  # [B, T]: the token that goes to each place
    places: Tensor | None = None  # its inverse
    cu_seqlens: Tensor | None = None  # if any row holds several sequences
    # The cache sees three sequences in a row: the earlier ones, the last, which alone has a slot, and masked tokens.
    cache_offsets: Tensor | None = None
    cache_slots: Tensor | None = None

    def gather(self, x: Tensor) -> Tensor:
        """Masked rows become zero, since a NaN there would reach the projections' gradients."""
        if self.live is None or self.sources is None:
            return x
        return _take(torch.where(self.live[..., None], x, 0), self.sources)

    def scatter(self, y: Tensor) -> Tensor:
        if self.live is None or self.places is None:
            return y
        return torch.where(self.live[..., None], _take(y, self.places), 0)


PLAIN = Batch()


def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, index.flatten()).view(x.shape)


def describe(
    tokens: Tensor,
    mask: Tensor | None,
    positions: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Batch:
    """`tokens` is [B, T, ...], and the rest are transformers' arguments.

    Like transformers, this reads their values on the host, except in a decode step or when compiled.
    """
    rows, length = tokens.shape[:2]
    device, eager = tokens.device, not torch.compiler.is_compiling()
    live = None
    if isinstance(mask, Tensor) and mask.ndim == 2 and length:
        live = mask[:, -length:].to(device, torch.bool)
        checks.shape("attention_mask", live, "B, T", (rows, length))
    if length <= 1:
        return PLAIN if live is None else Batch(cache_slots=torch.arange(rows, device=device).where(live[:, 0], -1))
    if live is not None and eager and live.all():
        live = None

    starts = None
    if cu_seq_lens_q is not None:
        checks.packing(cu_seq_lens_q := cu_seq_lens_q.to(device), rows, device)
        starts = torch.isin(torch.arange(length, device=device), cu_seq_lens_q)[None]
    elif seq_idx is not None:
        starts = seq_idx.to(device).diff(prepend=seq_idx[:, :1].to(device)) != 0
    elif positions is not None and (positions.ndim == 2 or len(positions) == 4):
        # Of four kinds of position, the first is the text's. Three are an image's, which do repeat.
        starts = _restarts((positions if positions.ndim == 2 else positions[0]).to(device).expand(rows, -1), live)
    if starts is not None and eager and not starts[:, 1:].any():
        starts = None
    return PLAIN if live is None and starts is None else arrange(live, starts)


def _restarts(positions: Tensor, live: Tensor | None) -> Tensor:
    """Where a position is not above that of the live token before it."""
    live = torch.ones_like(positions, dtype=torch.bool) if live is None else live
    latest = torch.where(live, torch.arange(live.shape[1], device=live.device), -1).cummax(1).values
    before = F.pad(latest[:, :-1], (1, 0), value=-1)
    return live & (before >= 0) & (positions <= positions.gather(1, before.clamp(min=0)))


def arrange(live: Tensor | None, starts: Tensor | None) -> Batch:
    """Both are [B, T], and one may be None."""
    given = starts if live is None else live
    assert given is not None
    rows, length = given.shape
    row = torch.arange(rows, device=given.device)
    first = row * length
    flat = first[:, None] + torch.arange(length, device=given.device)
    sources = places = cu_seqlens = None
    ahead, end, last = flat, first + length, first  # `ahead`: the place of the first live token from here on
    if live is not None:
        ahead, end = first[:, None] + live.cumsum(1) - live.long(), first + live.sum(1)
        places = torch.where(live, ahead, end[:, None] + flat - ahead)
        sources = torch.empty_like(flat).flatten().scatter(0, places.flatten(), flat.flatten()).view(rows, length)
    if starts is not None:
        starts = starts | (flat == first[:, None])
        cu_seqlens = F.pad(ahead[starts], (0, 1), value=rows * length)
        last = torch.where(starts & (ahead < end[:, None]), ahead, first[:, None]).amax(1)
    offsets = F.pad(torch.stack((first, last, end), 1).flatten(), (0, 1), value=rows * length)
    return Batch(live, sources, places, cu_seqlens, offsets, F.pad(row[:, None], (1, 1), value=-1).flatten())
