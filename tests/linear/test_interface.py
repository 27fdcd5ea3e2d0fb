"""Errors, and the product among PyTorch's features."""

import pytest
import torch
from compare import assert_same_bits
from linear.test_values import inputs
from rowtools import assert_at_home_in_pytorch

import isodelta

X, WEIGHT = torch.zeros(3, 8), torch.zeros(4, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X.double(), WEIGHT), TypeError, "x has dtype torch.float64"),
        ((X, WEIGHT.half()), TypeError, "weight has dtype torch.float16; it must be torch.float32"),
        ((X, None), TypeError, "weight is a NoneType"),
        ((X[0, 0], WEIGHT), ValueError, r"x has shape \[\]"),
        ((X, WEIGHT[0]), ValueError, r"weight has shape \[8\]; it must be \[N, K\]"),
        ((X, WEIGHT.T), ValueError, r"weight has shape \[8, 4\]; it must be \[N, K\] = \[8, 8\]"),
        ((X, WEIGHT, X[0]), ValueError, r"bias has shape \[8\]; it must be \[N\] = \[4\]"),
        ((X, WEIGHT.to("meta")), ValueError, "weight is on meta"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        isodelta.linear(*arguments)


def test_at_home_in_pytorch(device):
    *tensors, dy = inputs(device, torch.bfloat16)
    assert_at_home_in_pytorch(isodelta.linear, tensors, [dy])
    torch.library.opcheck(torch.ops.isodelta.linear, [x.requires_grad_() for x in tensors])


def test_inductor_keeps_the_bits_of_the_bias_gradient():
    x, weight, bias, dy = (torch.randn(shape) for shape in ((350, 8), (20, 8), (20,), (350, 20)))
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        linears = torch.compile(isodelta.linear, fullgraph=True), isodelta.linear
        assert_same_bits(*(torch.autograd.grad(f(x, weight, bias.requires_grad_()), bias, dy)[0] for f in linears))


def test_autocast_rounds_the_operands_and_not_the_bias(device):
    x, weight, bias, _ = inputs(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        y = isodelta.linear(x, weight, bias)
    assert_same_bits(y, isodelta.linear(x.bfloat16(), weight.bfloat16(), bias))


def test_second_derivatives():
    def curvature(linear):
        x, weight = (tensor.requires_grad_() for tensor in (tensors[0].clone(), tensors[1].clone()))
        (dx,) = torch.autograd.grad(linear(x, weight).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), weight)

    tensors = inputs("cpu", torch.float32, 3, 4, 5)
    torch.testing.assert_close(curvature(isodelta.linear), curvature(torch.nn.functional.linear), rtol=1e-4, atol=1e-3)


def test_no_bit_depends_on_threads_or_on_the_precision_setting():
    x, weight, _, _ = inputs("cpu", torch.float32, 5, 4096, 64)
    threads, expected = torch.get_num_threads(), isodelta.linear(x, weight)
    try:
        torch.set_float32_matmul_precision("medium")
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            assert_same_bits(isodelta.linear(x, weight), expected)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_num_threads(threads)
