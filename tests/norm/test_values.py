"""Accuracy and bits. These tests also run in Triton's interpreter."""

import itertools
from dataclasses import replace

import pytest
import torch
from compare import assert_same_bits
from norm.cases import NORMS
from rowtools import DTYPES, HALF, INTERPRETED, assert_accurate, assert_all_same, randn, views, with_gradients

import isodelta
from isodelta import reference
from isodelta._norm import api

WIDTHS = [2, 100, 128, 1001, 5120, 40_000]
# Every norm meets every width and every dtype, though not every pair of those: each would be a kernel to compile.
CASES = [
    (name, width, DTYPES[(i + j) % len(DTYPES)])
    for (i, name), (j, width) in itertools.product(enumerate(NORMS), enumerate(WIDTHS))
    if not INTERPRETED or (i + j) % 2 == 1
]


@pytest.mark.parametrize(("name", "width", "dtype"), CASES, ids=str)
def test_against_the_oracle(name, width, dtype, device):
    norm = NORMS[name]
    tensors, weights, cotangents = norm.inputs((19 if width < 1000 else 2, width), dtype, device)
    results = with_gradients(norm, tensors + weights, cotangents)
    exact = norm.oracle(tensors + weights, cotangents)
    assert_accurate(results, exact, 4 if width == 2 else 2 if norm.name == "add_rms_norm" else 1)


@pytest.mark.parametrize("width", [1, 65_536, 270_001 if INTERPRETED else 10_000_000])
def test_l2norm_of_any_width(width, device):
    x = torch.randn(2, width, device=device)
    y = isodelta.l2norm(x)
    assert_accurate([y], [reference.l2norm(x)])
    assert_same_bits(isodelta.l2norm(x[1]), y[1])


@pytest.mark.parametrize(("name", "width"), [(name, 128) for name in NORMS] + [("rms", 4096), ("add", 40_000)])
def test_a_row_does_not_depend_on_its_batch(name, width, device):
    norm = NORMS[name]
    counts = [1] if INTERPRETED else [1, 2, 5] if width > 4096 else [1, 255, 256, 300 if device.type == "cpu" else 4096]
    tensors, weights, cotangents = norm.inputs((counts[-1] + 1, width), HALF, device)
    tensors[0][0] = torch.nan
    whole = norm.per_row(tensors, weights, cotangents)
    for count in counts:
        part = norm.per_row([x[-count:] for x in tensors], weights, [dy[-count:] for dy in cotangents])
        assert all(result.isfinite().all() for result in part)
        assert_all_same(part, [result[-count:] for result in whole])


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [("silu", 128, HALF), ("residual_tree", 2048, torch.float32), ("no_residual", 256, torch.float32)],
    ids=str,
)
def test_strides_and_alignment_change_no_bit(name, width, dtype, device):
    norm = NORMS[name]
    tensors, weights, cotangents = norm.inputs((2, 3, 2, width), dtype, device)
    expected = with_gradients(norm, tensors + weights, cotangents)
    strided_weights = [weights[0].repeat_interleave(2)[::2]]
    for moved in zip(*map(views, tensors + cotangents), strict=True):
        assert_all_same(with_gradients(norm, [*moved[:-2], *strided_weights], moved[-2:]), expected)


def test_a_wide_sum_of_views(device):
    x, residual = randn(2, 2, 40_003, dtype=HALF, device=device)[..., 3:]
    assert_all_same(isodelta.add_rms_norm(x, residual, None), isodelta.add_rms_norm(x.clone(), residual.clone(), None))


@pytest.mark.parametrize("family", ["pairwise", "serving_residual_tree"])
@pytest.mark.parametrize("width", [128, 4096])
def test_adding_is_the_two_steps(family, width, device):
    x, residual = randn(2, 4 if INTERPRETED else 256, width, dtype=HALF, device=device)
    residual[::2] = 0
    weight = randn(width, dtype=HALF, device=device)
    expected = isodelta.rms_norm(x + residual, weight, family=family), x + residual
    assert_all_same(isodelta.add_rms_norm(x, residual, weight, family=family), expected)


@pytest.mark.parametrize("width", [100, 12_000, 70_000])
def test_the_pairwise_tree(width, kernel_device):
    """In fp32 a row's scale shows the order of its sum."""
    x = torch.randn(3 if INTERPRETED else 200, width, device=kernel_device).exp()
    sums = torch.nn.functional.pad(x * x, (0, -width % 4096)).unflatten(1, (-1, 4096))
    while sums.shape[2] > 1:
        sums = sums[..., 0::2] + sums[..., 1::2]
    totals = sum(sums[..., 0].T)
    scales = api.l2norm_with_scales(x, 0.0, None, True)[1]
    assert_same_bits(scales, totals.rsqrt() if x.is_cuda else torch.from_numpy(1 / totals.numpy() ** 0.5))


def test_the_weights_gradient_over_many_rows(device, monkeypatch):
    if INTERPRETED:
        from isodelta._norm import tiling

        monkeypatch.setattr(tiling, "backward", lambda *call, plan=tiling.backward: replace(plan(*call), lanes=3))
    norm = NORMS["silu"]
    tensors, weights, cotangents = norm.inputs((150 if INTERPRETED else 20_001, 128), HALF, device)
    inputs = [*tensors, weights[0].float()]
    results = with_gradients(norm, inputs, cotangents)
    assert_accurate(results, norm.oracle(inputs, cotangents))
    assert_all_same(with_gradients(norm, inputs, cotangents), results)


def test_mixed_dtypes_and_no_weight(device):
    x, gate = randn(2, 5, 128, dtype=HALF, device=device)
    assert_same_bits(isodelta.l2norm(x, output_dtype=torch.float32), isodelta.l2norm(x.float()))
    assert_same_bits(isodelta.gated_rms_norm(x, gate.float(), None), isodelta.gated_rms_norm(x, gate, x.new_ones(128)))


def test_extreme_values(device):
    x = torch.tensor([[0.0] * 4, [1e-30] * 4, [1e18, -1e18, 1, 0], [1, 2, 3, 4]], device=device)
    gate = torch.tensor([-1e4, -90, 90, 1e4], device=device).expand(4, 4)
    norm, inputs = NORMS["silu"], [x, gate, torch.ones(4, device=device)]
    for actual, expected in zip(with_gradients(norm, inputs, [x.cos()]), norm.oracle(inputs, [x.cos()]), strict=True):
        torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-5)


def test_eps_acts(device):
    x = torch.randn(3, 128, device=device)
    for name, arguments in (("l2norm", (x,)), ("rms_norm", (x, None))):
        assert_accurate([getattr(isodelta, name)(*arguments, 7)], [getattr(reference, name)(*arguments, 7)])


@pytest.mark.parametrize("shape", [(0, 16), (3, 0, 16), (3, 0)], ids=str)
@pytest.mark.parametrize("name", ["l2", "add", "silu"])
def test_nothing_to_normalise(name, shape, device):
    tensors, weights, cotangents = NORMS[name].inputs(shape, HALF, device)
    results = with_gradients(NORMS[name], tensors + weights, cotangents)
    assert results[0].shape == shape
    assert not results[-1].any()


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_of_adding_is_used(used, device):
    norm = NORMS["add"]
    tensors, weights, cotangents = norm.inputs((3, 128), HALF, device)
    results = with_gradients(lambda *inputs: norm(*inputs)[used], tensors + weights, cotangents[used:])
    cotangents[1 - used].zero_()
    for actual, expected in zip(results[1:], with_gradients(norm, tensors + weights, cotangents)[2:], strict=True):
        assert torch.equal(actual, expected)
