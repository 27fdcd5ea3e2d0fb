"""Errors, PyTorch's features, the modules and the adapters."""

import pytest
import torch
from compare import assert_same_bits
from norm.cases import NORMS
from rowtools import assert_accurate, assert_all_same, assert_at_home_in_pytorch, randn

import isodelta
from isodelta.compat import fla, sglang, xorl

X, W = torch.ones(3, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "x is a list", lambda: isodelta.l2norm([1.0])),
        (TypeError, "x has dtype torch.float64", lambda: isodelta.l2norm(X.double())),
        (ValueError, r"x has shape \[\]", lambda: isodelta.l2norm(X[0, 0])),
        (TypeError, "output_dtype is torch.int32", lambda: isodelta.l2norm(X, output_dtype=torch.int32)),
        (ValueError, "eps is -1", lambda: isodelta.l2norm(X, -1)),
        (ValueError, "eps is nan", lambda: isodelta.rms_norm(X, W, torch.nan)),
        (ValueError, r"weight has shape \[7\]", lambda: isodelta.rms_norm(X, W[1:])),
        (ValueError, "weight is on meta", lambda: isodelta.rms_norm(X, W.to("meta"))),
        (ValueError, "weight is None", lambda: isodelta.rms_norm(X, None, zero_centered=True)),
        (TypeError, "zero_centered is a int", lambda: isodelta.rms_norm(X, W, zero_centered=1)),
        (ValueError, "family is 'fast'", lambda: isodelta.rms_norm(X, W, family="fast")),
        (ValueError, "family is ''", lambda: isodelta.nn.RMSNorm(8, family="")),
        (ValueError, "has a residual", lambda: isodelta.add_rms_norm(X, X, W, family="serving_no_residual")),
        (ValueError, "has a residual", lambda: isodelta.nn.RMSNorm(8, family="serving_no_residual")(X, X)),
        (ValueError, r"residual has shape \[8\]", lambda: isodelta.add_rms_norm(X, W, W)),
        (TypeError, "residual has dtype torch.float16", lambda: isodelta.add_rms_norm(X, X.half(), W)),
        (TypeError, "gate is a NoneType", lambda: isodelta.gated_rms_norm(X, None, W)),
        (ValueError, "activation is 'gelu'", lambda: isodelta.gated_rms_norm(X, X, W, activation="gelu")),
        (ValueError, "activation is None", lambda: isodelta.nn.GatedRMSNorm(8, activation=None)),
        (ValueError, r"rstd has shape \[8\]", lambda: fla.l2norm_bwd(X, W, X)),
        (ValueError, "family is 'pairwise'", lambda: xorl.bi_rms_norm(X, W, family="pairwise")),
        (ValueError, "family is None", lambda: xorl.bi_fused_add_rms_norm(X, X, W, family=None)),
        (ValueError, "has a residual", lambda: xorl.bi_fused_add_rms_norm(X, X, W, family=xorl.RMS_NORM_FAMILIES[0])),
        (
            ValueError,
            "with zero_centered",
            lambda: xorl.bi_rms_norm(X, W, family=xorl.RMS_NORM_FAMILIES[1], zero_centered=True),
        ),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", ["l2", "add", "silu"])
def test_at_home_in_pytorch(name, device):
    tensors, weights, cotangents = NORMS[name].inputs((3, 5, 128), torch.bfloat16, device)
    assert_at_home_in_pytorch(NORMS[name], tensors + weights, cotangents)


@pytest.mark.parametrize("kind", ["rms", "add", "silu"])
def test_opcheck(kind):
    x, other, weight = (torch.randn(shape, requires_grad=True) for shape in ((3, 8), (3, 8), 8))
    other = None if kind == "rms" else other
    torch.library.opcheck(torch.ops.isodelta.norm, (x, other, weight, kind, None, False, 1e-6, None))


def test_second_derivatives_raise():
    x = torch.randn(3, 8, requires_grad=True)
    (dx,) = torch.autograd.grad(isodelta.l2norm(x), x, X, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        dx.sum().backward()


def test_modules(device):
    x, other = randn(2, 3, 128, dtype=torch.bfloat16, device=device)
    options = {"device": device, "dtype": torch.bfloat16}
    plain, centred = (isodelta.nn.RMSNorm(128, 0.1, zero_centered=flag, **options) for flag in (False, True))
    assert_same_bits(plain(x), isodelta.rms_norm(x, None, 0.1))
    assert_all_same(centred(x, other), isodelta.add_rms_norm(x, other, None, 0.1))
    gated = isodelta.nn.GatedRMSNorm(128, 0.1, activation="sigmoid", **options)
    assert_same_bits(gated(x, other), isodelta.gated_rms_norm(x, other, None, 0.1, activation="sigmoid"))
    assert_same_bits(isodelta.nn.L2Norm(0.1, torch.float32)(x), isodelta.l2norm(x.float(), 0.1))
    assert list(plain.state_dict()) == list(gated.state_dict()) == ["weight"]


def test_l2norm_adapters(device):
    x, dy = torch.randn(2, 3, 5, 128, device=device)
    y, rstd = fla.l2norm_fwd(x, 0.5)
    assert_all_same(
        [fla.l2norm(x, 0.5), sglang.l2norm_fwd(x, 0.5), sglang.l2norm_fwd(x, 0.5, torch.half)], [y, y, y.half()]
    )
    exact = x.double().requires_grad_()
    isodelta.reference.l2norm(exact, 0.5).backward(dy.double())
    assert_accurate([rstd, fla.l2norm_bwd(y, rstd, dy)], [(exact.square().sum(-1) + 0.5).rsqrt(), exact.grad])
