"""Bits repeat while memory is saturated. Loads then take longest, and some races show at no other time."""

import itertools

import pytest
import torch
from delta.cases import Kind, assert_same_results, either_rule, offsets_of, run
from delta.test_backward import gradients, upstream

import isodelta

pytestmark = pytest.mark.gpu

GPU, BF16 = torch.device("cuda", 0), torch.bfloat16
LENGTHS = [9000, 4100, 77, 3207]
KINDS = {
    "gdn": Kind(GPU, BF16, 128, 128),
    "gdn_fp16": Kind(GPU, torch.float16, 128, 128),
    "gdn_portable": Kind(GPU, BF16, 96, 192),
    "kda": Kind(GPU, BF16, 128, 128, True),
}


def assert_repeats(function):
    first = function()
    for _ in range(6):
        assert_same_results(function(), first)


@pytest.mark.parametrize(
    ("name", "v_heads", "options"),
    [
        *((name, 32, {"normalize_qk": normalize}) for name in KINDS for normalize in (True, False)),
        ("gdn", 64, {"normalize_qk": False}),
        ("gdn", 32, {"split_time": 2048}),
    ],
    ids=str,
)
def test_the_rules(name, v_heads, options):
    kind = KINDS[name]
    x, state = kind.tokens(sum(LENGTHS), 16, v_heads).with_unit_rows(), kind.states(len(LENGTHS), v_heads)
    arguments, seeds = (x, kind.indices(offsets_of(LENGTHS)), state), upstream(x, state)
    assert_repeats(lambda: (*run(*arguments, **options), *gradients(*arguments, seeds, **options)))


@pytest.mark.parametrize("name", ["gdn", "kda"])
def test_a_cache_has_the_forwards_bits(name):
    """Prefills that continue inside a tile, and then decodes at every position of one."""
    kind, count, length = KINDS[name], 64, 400
    x = kind.tokens(length, 16, 32, count)
    cache = isodelta.StateCache(count, 16, 32, 128, 128, dtype=BF16, device=GPU, rule=name)
    slots, cuts = kind.indices(range(count)), [0, 37, *range(330, length + 1)]
    parts = [cache.extend(*x.cut(start, end), slots) for start, end in itertools.pairwise(cuts)]
    assert_same_results([torch.cat(parts, 1)], either_rule(*x)[:1])


@pytest.mark.parametrize("width", [128, 3001, 40001])
def test_the_norms(width):
    x, other, seed = torch.randn(3, 2**26 // width, width, dtype=BF16, device=GPU)
    leaves = [y.requires_grad_() for y in (x.clone(), other.clone(), seed[0].clone())]

    def results():
        outputs = isodelta.gated_rms_norm(*leaves), isodelta.add_rms_norm(*leaves)[0]
        return [z for y in outputs for z in (y.detach(), *torch.autograd.grad(y, leaves, seed))]

    assert_repeats(results)
