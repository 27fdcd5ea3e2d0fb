"""What can be shown of the kernels without a GPU, and what only a GPU can show."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conv.cases import Case
from rowtools import (
    SHARED_BYTES,
    assert_all_same,
    compiled_names,
    needs_triton,
    no_compiling,
    replayed,
    run_in_interpreter,
)

from isodelta._conv.call import Pool
from isodelta._conv.pool import convolve

pytestmark = needs_triton


def test_in_the_interpreter():
    run_in_interpreter(*(Path(__file__).with_name(name) for name in ("test_values.py", "test_pool.py")))


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_compiles(target):
    def calls():
        Case.make("cpu", torch.bfloat16, 9, 128, offsets=[0, 9]).run()
        case, index = Case.make("cpu", torch.float32, 1, 33, 7), torch.ones(1, dtype=torch.int64)
        pool = Pool(case.state, index, 0, index > 0, index, case.state[None], index, *[index[None]] * 3)
        convolve(case.x, case.weight, None, None, None, pool)

    assert compiled_names(target, calls) == {"forward", "forward_on_pool", "backward", "add_shares"}


@pytest.mark.gpu
def test_graph_replay_and_no_new_compiles():
    case = Case.make("cuda", torch.bfloat16, 256, offsets=[0, 100, 256, 256])
    assert_all_same(replayed(case.run, lambda: case.cu_seqlens.copy_(torch.tensor([0, 1, 65, 200]))), case.run())
    with no_compiling():
        for tokens, sequences in ((1, 1), (16, 16), (17, 33), (4099, 2), (65_537, 1)):
            Case.make("cuda", torch.bfloat16, tokens, offsets=[0] * sequences + [tokens]).run()


@pytest.mark.gpu
def test_a_view_that_spans_2_to_the_31_elements():
    case = Case.make("cuda", torch.bfloat16, 58_400, 256)
    view = torch.empty(1, 58_400, 36_864, dtype=torch.bfloat16, device="cuda")[..., -256:].copy_(case.x)
    assert_all_same(replace(case, x=view).run(), case.run())
