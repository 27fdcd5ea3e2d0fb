"""The shapes and input distributions on which every library is timed."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

HEADS = [(2, 8), (4, 16), (16, 16), (16, 32), (16, 48), (16, 64)]  # Qwen3.5's sizes, whole and split over GPUs
KDA_HEADS = [(32, 32), (96, 96)]
RULES = {"gdn": "gated_delta_rule", "kda": "kimi_delta_attention"}
LENGTHS = {
    "1x2048": [2048],
    "1x8192": [8192],
    "1x32768": [32768],
    "4x8192": [8192] * 4,
    "8x1024": [1024] * 8,
    "ragged": [6151, 37, 2980, 411, 1, 3333, 1290, 64, 905, 1212],
}
# What no kernel was tuned on. The last two batches are a thousand short sequences, and one long among many short.
UNTUNED_HEADS = [(3, 3), (2, 6), (12, 24), (30, 30)]
UNTUNED_LENGTHS = ["1", "17", "63", "65", "500", "3000", "262144", "500x9+500x50", "100x20+30000+100x20"]


@dataclass
class Prefill:
    q: Tensor  # [1, T, H, K]
    k: Tensor
    v: Tensor  # [1, T, HV, V]
    g: Tensor  # [1, T, HV] or, for KDA, [1, T, HV, K]: the log decay
    beta: Tensor
    state: Tensor  # [N, HV, K, V]
    cu_seqlens: Tensor
    lengths: list[int]
    normalize: bool  # q and k are raw, and the library must normalise them

    @property
    def rule(self) -> str:
        return "kda" if self.g.ndim == 4 else "gdn"

    def stride(self) -> None:
        """Make q, k and v slices of one projection, as a model passes them."""
        parts = torch.cat([x.flatten(2) for x in (self.q, self.k, self.v)], 2)
        sizes = [x.shape[2:] for x in (self.q, self.k, self.v)]
        slices = parts.split([size.numel() for size in sizes], 2)
        self.q, self.k, self.v = (x.unflatten(2, size) for x, size in zip(slices, sizes, strict=True))


def prefill(
    lengths: list[int],
    heads: int,
    v_heads: int,
    *,
    normalize: bool = False,
    key_dim: int = 128,
    value_dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cuda",
    seed: int = 0,
    per_channel: bool = False,
) -> Prefill:
    """The distribution of FlashQLA's benchmark: three heads in four decay slowly, and the fourth never."""
    torch.manual_seed(seed)
    total = sum(lengths)
    with torch.device(device):
        q, k = torch.randn(2, 1, total, heads, key_dim)
        if not normalize:
            q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        g = F.logsigmoid(torch.randn(1, total, v_heads, *[key_dim] * per_channel)) / 16
        g[:, :, torch.randperm(v_heads)[math.ceil(0.75 * v_heads) :]] = 0
        return Prefill(
            q=q.to(dtype),
            k=k.to(dtype),
            v=torch.randn(1, total, v_heads, value_dim, dtype=dtype),
            g=g,
            beta=torch.randn(1, total, v_heads).sigmoid(),
            state=torch.randn(len(lengths), v_heads, key_dim, value_dim),
            cu_seqlens=torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
            lengths=lengths,
            normalize=normalize,
        )


def lengths_name(lengths: Sequence[int]) -> str:
    """The form in which the command line takes and shows a batch's lengths."""
    if len(set(lengths)) == 1:
        return f"{len(lengths)}x{lengths[0]}"
    runs = ((len([*run]), length) for length, run in itertools.groupby(lengths))
    terms = (f"{count}x{length}" if count > 1 else str(length) for count, length in runs)
    return "ragged" if list(lengths) == LENGTHS["ragged"] else "+".join(terms)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.double() - expected).norm() / expected.norm()).item()
