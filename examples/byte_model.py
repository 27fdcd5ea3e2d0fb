"""A small byte-level language model in which every token's logits have the same bits in training and in sampling."""

from pydoc_data.topics import topics

import torch
from torch import Tensor

import isodelta
from isodelta.nn import GatedDeltaNet, Linear, RMSNorm


def python_reference() -> Tensor:
    """Python's language reference, which ships with Python for `help()`. (c) Python Software Foundation."""
    return encode("\n".join(text for _, text in sorted(topics.items())))


def encode(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.int64)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


class Block(torch.nn.Module):
    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        self.mixer_norm, self.mlp_norm = RMSNorm(width, family="pairwise"), RMSNorm(width, family="pairwise")
        self.mixer = GatedDeltaNet(width, width // head_dim, key_dim=head_dim, value_dim=head_dim)
        self.up, self.down = Linear(width, 3 * width, bias=False), Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, **batch: object) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), **batch)
        hidden = self.up(self.mlp_norm(x)).relu()  # on a CPU, torch's SiLU and GELU round by position
        return x + self.down(hidden * hidden)


class ByteModel(torch.nn.Module):
    def __init__(self, width: int, head_dim: int, layers: int) -> None:
        super().__init__()
        self.sizes = width, head_dim, layers
        self.embedding = torch.nn.Embedding(256, width)
        self.blocks = torch.nn.ModuleList(Block(width, head_dim) for _ in range(layers))
        self.norm, self.head = RMSNorm(width, family="pairwise"), Linear(width, 256, bias=False)

    def forward(self, tokens: Tensor, **batch: object) -> Tensor:
        """[B, T] bytes to [B, T, 256] log-probabilities of the next. `batch` holds `GatedDeltaNet`'s keywords."""
        with self._precision():
            x = self.embedding(tokens)
            for i, block in enumerate(self.blocks):
                x = block(x, **batch, **({"layer": i} if "cache" in batch else {}))
            return self.head(self.norm(x)).float().log_softmax(-1)

    def new_cache(self, slots: int, max_drafts: int) -> isodelta.StateCache:
        with self._precision():
            return self.blocks[0].mixer.new_cache(slots, layers=len(self.blocks), max_drafts=max_drafts)

    def _precision(self) -> torch.autocast:
        return (
            torch.autocast("cuda", torch.bfloat16) if self.head.weight.is_cuda else torch.autocast("cpu", enabled=False)
        )
