"""Odd and wide rows, which recent GPUs pass through shared memory."""

import itertools
import math
from dataclasses import replace
from random import Random

import pytest
import torch
from compare import assert_same_bits
from norm.cases import NORMS
from rowtools import (
    SHARED_BYTES,
    assert_accurate,
    assert_all_same,
    needs_triton,
    planning_for,
    randn,
    views,
    with_gradients,
)

import isodelta
from isodelta._core import plans

pytestmark = needs_triton

# Several rows in a warp, one row in a program, and programs that share a row. The last two are read twice.
CASES = [
    ("add", 65, torch.bfloat16),
    ("silu", 130, torch.float32),
    ("l2", 513, torch.float16),
    ("sigmoid", 1031, torch.bfloat16),
    ("no_residual", 2050, torch.float16),
    ("rms", 9215, torch.float32),
    ("residual_tree", 9219, torch.bfloat16),
    ("silu", 16_400, torch.float32),
    ("add", 70_001, torch.float16),
]


def retile(monkeypatch, **changes):
    from isodelta._norm import tiling

    monkeypatch.setattr(tiling, "backward", lambda *call, plan=tiling.backward: replace(plan(*call), **changes))
    plans.forget()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width", "dtype"), CASES, ids=str)
def test_any_row_at_any_alignment(name, width, dtype):
    """There are enough rows to go round the ring several times."""
    norm, count = NORMS[name], 2**24 // width + 3
    tensors, weights, cotangents = norm.inputs((count, width), dtype, "cuda")
    results = with_gradients(norm, tensors + weights, cotangents)
    assert_accurate(results, norm.oracle(tensors + weights, cotangents), 2)
    assert_all_same(with_gradients(norm, tensors + weights, cotangents), results)

    for row in range(1, 9):
        alone = norm.per_row([x[-row].clone() for x in tensors], weights, [dy[-row].clone() for dy in cotangents])
        assert_all_same(alone, [result[-row] for result in results[: len(alone)]])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width", "dtype"), [CASES[0], CASES[3]], ids=str)
def test_views_among_nans(name, width, dtype):
    norm = NORMS[name]
    tensors, weights, cotangents = norm.inputs((3, 37, width), dtype, "cuda")
    expected = with_gradients(norm, tensors + weights, cotangents)
    for moved in zip(*map(views, tensors + cotangents), strict=True):
        assert_all_same(with_gradients(norm, [*moved[:-2], *weights], moved[-2:]), expected)

    repeated = [x[:1, :1].expand_as(x) for x in cotangents]
    expected = with_gradients(norm, tensors + weights, [x.contiguous() for x in repeated])
    assert_all_same(with_gradients(norm, tensors + weights, repeated), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["pairwise", "serving_residual_tree"])
def test_a_view_has_the_bits_of_the_kernel_for_aligned_rows(family):
    x = torch.randn(50, 5121, device="cuda")[:, 1:]
    assert_same_bits(isodelta.rms_norm(x, None, family=family), isodelta.rms_norm(x.clone(), None, family=family))


@pytest.mark.gpu
def test_results_of_another_width_than_their_inputs():
    x = randn(9, 9001, dtype=torch.bfloat16, device="cuda")
    wide = isodelta.l2norm(x.float())
    assert_same_bits(isodelta.l2norm(x, output_dtype=torch.float32), wide)
    assert_same_bits(isodelta.l2norm(x.float(), output_dtype=torch.bfloat16), wide.bfloat16())


@pytest.mark.gpu
def test_a_program_does_the_sums_of_one_that_is_late(monkeypatch):
    """Twice as many programs as can run together, so that some wait for a peer that has not started."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    name, width, dtype = CASES[-1]
    tensors, weights, cotangents = NORMS[name].inputs((300, width), dtype, "cuda")
    tensors[0][0] = torch.nan
    expected = NORMS[name].per_row(tensors, weights, cotangents)
    assert expected[2][1:].isfinite().all()
    retile(monkeypatch, lanes=30, patience=0)
    assert_all_same(NORMS[name].per_row(tensors, weights, cotangents), expected)


def test_every_plan_fits():
    from isodelta._norm import tiling

    random, cpu = Random(0), torch.device("cpu")
    edges = [18 * 2**i for i in range(2, 17)] + [132 * 8192, 55_296, 27_648, 13_824]
    widths = [edge + i for edge in edges for i in (-1, 0, 1)] + [int(2 ** random.uniform(5, 21)) for _ in range(300)]
    with planning_for("sm_90"):
        for width, kind, dtype in itertools.product(widths, ("l2", "add", "silu"), (torch.float16, torch.float32)):
            forward = tiling.forward(kind, "pairwise", False, width, 1, True, (dtype,) * 3 + (torch.float32,), cpu)
            if isinstance(forward, tiling.Staged):
                assert forward.shared + 2**16 < SHARED_BYTES["sm_90"]  # the serving families' sums need some
            plan = tiling.backward(kind, False, width, math.gcd(width, 8), True, dtype, cpu)
            view = tiling.backward(kind, False, width, 1, False, torch.bfloat16, cpu)
            assert type(view) is type(plan)
            assert (view.rows, view.block, view.warps, view.lanes) == (plan.rows, plan.block, plan.warps, plan.lanes)
            if isinstance(plan, tiling.Staged):
                assert plan.shared + 1024 <= SHARED_BYTES["sm_90"]
                assert plan.each <= 18
                assert plan.stages >= plan.lead + 2
                assert plan.blocks == 1 or 0 < plan.blocks * plan.lanes <= tiling.PROCESSORS
