"""The CPU's row operators work in blocks, whose size follows the thread count and so must affect no bit."""

import pytest
import torch
from compare import assert_same_bits

import isodelta
from isodelta._core import rows


def convolve(x, weight, bias, state, offsets=None):
    options = {"activation": "silu", "initial_state": state, "output_final_state": True}
    return isodelta.causal_conv1d(x, weight, bias, cu_seqlens=offsets and torch.tensor(offsets), **options)


ROWS, GRID = (3, 37, 200), (2, 3, 5, 3, 2, 32)
CALLS = {
    "l2norm": (isodelta.l2norm, [ROWS]),
    "add_rms_norm": (isodelta.add_rms_norm, [ROWS, ROWS, (200,)]),
    "gated_rms_norm": (isodelta.gated_rms_norm, [ROWS, ROWS, (200,)]),
    "dense conv": (convolve, [ROWS, (200, 4), (200,), (3, 200, 3)]),
    "packed conv": (lambda *x: convolve(*x, [1, 3, 3, 35]), [(1, 37, 200), (200, 4), (200,), (3, 200, 3)]),
    "rope_3d": (lambda q, k: isodelta.rope_3d(q, k, isodelta.rope_3d_tables(3, 5, 3, 32)), [GRID, GRID]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", CALLS)
def test_the_size_of_a_block_affects_no_bit(name, dtype, monkeypatch):
    function, shapes = CALLS[name]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]

    def run(block):
        monkeypatch.setattr(rows, "BLOCK", block // torch.get_num_threads())
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        return *results, *torch.autograd.grad(results, inputs, [y.detach() for y in results])

    whole = run(2**40)
    for block in (1, 1000, 5000, 30000):
        for actual, expected in zip(run(block), whole, strict=True):
            assert_same_bits(actual, expected)
