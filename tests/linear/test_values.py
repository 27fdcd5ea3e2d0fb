"""The product against float64, and its bits."""

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits
from rowtools import DTYPES, HALF, assert_accurate, assert_all_same, randn, views, with_gradients

import isodelta


def inputs(device, dtype, rows=37, depth=72, width=40):
    """x, weight, bias and the output's gradient."""
    return [
        randn(*shape, dtype=dtype, device=device) for shape in ((rows, depth), (width, depth), (width,), (rows, width))
    ]


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(dtype, (37, 72, 40)) for dtype in DTYPES] + [(HALF, sizes) for sizes in ((1, 1, 1), (70, 301, 30), (3, 9, 1030))],
    ids=str,
)
def test_near_float64(device, dtype, sizes):
    *tensors, dy = inputs(device, dtype, *sizes)
    exact = with_gradients(F.linear, [x.double() for x in tensors], [dy])
    assert_accurate(with_gradients(isodelta.linear, tensors, [dy]), exact)


def test_the_bias_is_added_before_the_one_rounding(device):
    x, weight = torch.ones(1, 2, dtype=HALF, device=device), torch.tensor([[4096.0, 1.0]], dtype=HALF, device=device)
    assert isodelta.linear(x, weight, torch.tensor([-4096.5], device=device)).item() == 0.5


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_no_row_or_its_gradient_depends_on_the_others(device, dtype):
    rows, depth, width = (4200, 1000, 2048) if device.type == "cuda" else (100, 136, 48)
    x, weight, bias, dy = inputs(device, dtype, rows, depth, width)
    y, dx, _, _ = with_gradients(isodelta.linear, [x, weight, bias], [dy])
    for count in (1, 2, 16, 17, 33, 65, 129, 257, 513, 1025, 2049):
        part = slice(first := int(torch.randint(rows, ())) % max(rows - count, 1), first + count)
        results = with_gradients(isodelta.linear, [x[part], weight, bias], [dy[part]])
        assert_all_same(results[:2], [y[part], dx[part]])


def test_a_nan_stays_in_its_row(device):
    x, weight, bias, _ = inputs(device, HALF)
    expected = isodelta.linear(x, weight, bias)
    x[1::2] = torch.nan
    y = isodelta.linear(x, weight, bias)
    assert y[1::2].isnan().all()
    assert_same_bits(y[::2], expected[::2])


@pytest.mark.parametrize("which", range(3), ids=["x", "weight", "bias"])
def test_no_bit_depends_on_strides(device, which):
    tensors = inputs(device, HALF, 24)[:3]
    expected = isodelta.linear(*tensors)
    for view in views(tensors[which]):
        assert_same_bits(isodelta.linear(*tensors[:which], view, *tensors[which + 1 :]), expected)


def test_the_bias_gradient_does_not_depend_on_strides(device):
    x, weight, bias, dy = inputs(device, torch.float32, 150, 8, 24)
    y = isodelta.linear(x, weight, bias.requires_grad_())
    expected, *others = (torch.autograd.grad(y, bias, seed, retain_graph=True)[0] for seed in (dy, *views(dy)))
    for other in others:
        assert_same_bits(other, expected)


def test_leading_axes_and_expanded_rows(device):
    x, weight, _, _ = inputs(device, HALF, 24)
    y = isodelta.linear(x, weight)
    assert_same_bits(isodelta.linear(x[5], weight), y[5])
    assert_same_bits(isodelta.linear(x[5].expand(3, -1), weight), y[5].expand(3, -1))
    assert_same_bits(isodelta.linear(x.view(4, 6, -1)[:, 1:4], weight), y.view(4, 6, -1)[:, 1:4])


@pytest.mark.parametrize("sizes", [(0, 8, 8), (3, 0, 8), (3, 8, 0)], ids=str)
def test_empty(device, sizes):
    *tensors, dy = inputs(device, torch.float32, *sizes)
    torch.testing.assert_close(with_gradients(isodelta.linear, tensors, [dy]), with_gradients(F.linear, tensors, [dy]))
