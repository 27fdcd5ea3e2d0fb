"""What can be shown of the kernels without a GPU, and what only a GPU can show."""

from pathlib import Path

import pytest
import torch
from norm.cases import NORMS
from rowtools import (
    SHARED_BYTES,
    assert_all_same,
    compiled_names,
    needs_triton,
    no_compiling,
    replayed,
    run_in_interpreter,
    with_gradients,
)

pytestmark = needs_triton


def test_in_the_interpreter():
    run_in_interpreter(Path(__file__).with_name("test_values.py"), but=["2048", "add-40000"])


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_compiles(target):
    def calls():
        for name, width, dtype in [
            ("silu", 128, torch.bfloat16),
            ("no_residual", 1031, torch.float16),
            ("residual_tree", 16_384, torch.float32),
            ("add", 70_000, torch.bfloat16),
        ]:
            tensors, weights, cotangents = NORMS[name].inputs((2, width), dtype, "cpu")
            with_gradients(NORMS[name], tensors + weights, cotangents)

    names = {"forward", "backward", "sum_squares", "add_chunks", "add_shares"}
    wide = {"staged_forward", "staged_backward"} if target in ("sm_90", "sm_100") else {"sum_products"}
    assert compiled_names(target, calls) == names | wide


@pytest.mark.gpu
def test_graph_replay_and_no_new_compiles():
    norm = NORMS["silu"]
    tensors, weights, cotangents = norm.inputs((65_537, 128), torch.bfloat16, "cuda")

    def call(count=300):
        return with_gradients(norm, [x[:count] for x in tensors] + weights, [cotangents[0][:count]])

    assert_all_same(replayed(call, tensors[0].normal_), call())
    with no_compiling():
        for count in (1, 16, 17, 1025, 65_537):
            call(count)


@pytest.mark.gpu
def test_past_2_to_the_31_elements():
    norm, shape = NORMS["rms"], (2**24 + 3, 128)
    x, weight = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(), torch.randn(128, device="cuda")
    assert_all_same([y[-5:] for y in norm.per_row([x], [weight], [x])], norm.per_row([x[-5:]], [weight], [x[-5:]]))
