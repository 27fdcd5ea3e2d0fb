"""Small random calls, and the oracle's answers to them. K differs from V where it can, so that a mix-up shows."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from compare import assert_same_bits, relative_error

import isodelta

BOUNDS = {torch.bfloat16: 0.0045, torch.float16: 0.0006, torch.float32: 5e-6}


class Tokens(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor

    def map(self, function):
        return Tokens(*map(function, self))


@dataclass
class Model:
    device: torch.device
    dtype: torch.dtype
    key_dim: int
    value_dim: int
    heads: int = 1
    v_heads: int = 2

    def __post_init__(self):
        self.A_log, self.dt_bias = self.randn(self.v_heads) - 2, self.randn(self.v_heads)
        self.gates = isodelta.Gates(self.A_log, self.dt_bias)

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)

    def logits(self, length, batch=1):
        keys, values = (batch, length, self.heads, self.key_dim), (batch, length, self.v_heads, self.value_dim)
        return Tokens(*(self.randn(*shape, dtype=self.dtype) for shape in (keys, keys, values, values[:3], values[:3])))

    def tokens(self, length, batch=1):
        x = self.logits(length, batch)
        return x._replace(g=F.logsigmoid(x.g.float()) / 16, beta=x.beta.float().sigmoid())

    def states(self, *rows, dtype=torch.float32):
        """V first."""
        return self.randn(*rows, self.v_heads, self.value_dim, self.key_dim, dtype=dtype)

    def indices(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def offsets(self, lengths):
        return self.indices([0, *itertools.accumulate(lengths)])


def ours(x, state=None, cu_seqlens=None, rule=isodelta.gated_delta_rule, **options):
    return rule(*x, initial_state=state, cu_seqlens=cu_seqlens, output_final_state=True, state_v_first=True, **options)


def oracle(*arguments, **options):
    return ours(*arguments, rule=isodelta.reference.gated_delta_rule, **options)


def assert_near(actual, expected, dtype=None):
    assert relative_error(actual, expected) < BOUNDS[dtype or actual.dtype]


def assert_all_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


def assert_others_unchanged(pool, before, changed):
    others = [slot for slot in range(len(pool)) if slot not in changed]
    assert_same_bits(pool[others], before[others])
