"""What can be shown of the kernel without a GPU, and what only a GPU can show."""

from pathlib import Path

import pytest
import torch
from rope.test_values import inputs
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

import isodelta

pytestmark = needs_triton


def test_in_the_interpreter():
    run_in_interpreter(Path(__file__).with_name("test_values.py"), but=["no_bit[cpu-64"])


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_compiles(target):
    def calls():
        q, k, _, _, tables = inputs("cpu", torch.bfloat16)
        norms = {"q_norm_weight": torch.ones(64), "k_norm_weight": torch.ones(64)}
        with_gradients(lambda q, k: isodelta.rope_3d(q, k, tables, q_scale=0.125, **norms), [q, k], [q, k])
        q, k, dq, dk, tables = inputs("cpu", torch.float32, 24)
        with_gradients(lambda q, k: isodelta.rope_3d(q, k, tables, q_scale=0.2), [q, k], [dq, dk])

    assert compiled_names(target, calls) == {"rotate", "rotate_backward", "add_shares"}


@pytest.mark.gpu
def test_graph_replay_and_no_new_compiles():
    q, k, _, _, tables = inputs("cuda", torch.bfloat16)
    assert_all_same(replayed(lambda: isodelta.rope_3d(q, k, tables), q.normal_), isodelta.rope_3d(q, k, tables))
    with no_compiling():
        for grid in ((1, 1, 1, 1, 1), (3, 16, 17, 32, 4)):
            q, k, _, _, tables = inputs("cuda", torch.bfloat16, grid=grid)
            isodelta.rope_3d(q, k, tables)
