"""The serving families against SGLang's own kernels.

These come from an installed sglang, or from the `batch_invariant_ops.py` that SGLANG_BATCH_INVARIANT_OPS names.
"""

import ast
import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from compare import assert_same_bits
from rowtools import randn

import isodelta

pytestmark = pytest.mark.gpu

SHAPES = [(4096, 128), (7, 1), (333, 100), (257, 1001), (129, 2050), (300, 2560), (300, 4096), (33, 40_000)]


@pytest.fixture(scope="module")
def sglang():
    """Only the norms' definitions are run: the file's imports would need the whole engine."""
    import triton

    path = os.environ.get("SGLANG_BATCH_INVARIANT_OPS")
    if path is None:
        if not (spec := importlib.util.find_spec("sglang")):
            pytest.skip("needs sglang, or SGLANG_BATCH_INVARIANT_OPS")
        path = Path(spec.submodule_search_locations[0], "srt/batch_invariant_ops/batch_invariant_ops.py")
    wanted = {"_MEAN_MAX_PROGRAMS", "mean_kernel", "mean_dim", "_rms_norm_kernel", "rms_norm"}
    tree = ast.parse(Path(path).read_text())
    tree.body = [
        node
        for node in tree.body
        if getattr(node.targets[0] if isinstance(node, ast.Assign) else node, "id", getattr(node, "name", None))
        in wanted
    ]
    names = {"__name__": "sglang_norms", "torch": torch, "triton": triton, "tl": triton.language}
    exec(compile(tree, str(path), "exec"), names)
    return SimpleNamespace(**names)


def residual_tree(sglang, x, weight):
    """The engine's eager form, in which its batch-invariant kernel takes the mean."""
    wide = x.float()
    return (wide * torch.rsqrt(sglang.mean_dim(wide * wide, -1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def inputs(shape, dtype=torch.bfloat16):
    return randn(*shape, dtype=dtype, device="cuda"), randn(shape[1], dtype=dtype, device="cuda")


def scales(x, family, zero_centered=False):
    """Each row's factor in fp32. It shows a wrong order in most rows, where a 16-bit result hides it in nearly all."""
    return torch.ops.isodelta.norm(x, None, torch.zeros_like(x[0]), "rms", family, zero_centered, 1e-6, None)[2]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sites_without_a_residual(sglang, shape):
    x, weight = inputs((2**23 // shape[1], shape[1]))  # enough values for a wrong order to show
    assert_same_bits(isodelta.rms_norm(x, weight, family="serving_no_residual"), sglang.rms_norm(x, weight))


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float16, 128), (torch.float32, 128), (torch.float32, 3072)], ids=str
)
def test_other_dtypes(sglang, dtype, width):
    x, weight = inputs((4096, width), dtype)
    assert_same_bits(isodelta.rms_norm(x, weight, family="serving_no_residual"), sglang.rms_norm(x, weight))
    assert_same_bits(isodelta.rms_norm(x, weight, family="serving_residual_tree"), residual_tree(sglang, x, weight))


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "width"),
    [(torch.bfloat16, torch.float32, 100), (torch.float32, torch.bfloat16, 256)],
    ids=str,
)
def test_a_weight_of_another_dtype(sglang, dtype, weight_dtype, width):
    x, weight = inputs((65_536, width), dtype)
    weight = weight.to(weight_dtype)
    assert_same_bits(isodelta.rms_norm(x, weight, family="serving_no_residual"), sglang.rms_norm(x, weight))


@pytest.mark.parametrize("shape", [(4096, 256), (300, 2560), (257, 1002)], ids=str)
def test_zero_centred_sites(sglang, shape):
    x, weight = inputs(shape)
    x[:, 0] = 1  # so that the first column of an fp32 result with unit weights is the row's factor
    expected = sglang.rms_norm(x.float(), 1 + weight.float()).to(x.dtype)
    assert_same_bits(isodelta.rms_norm(x, weight, family="serving_no_residual", zero_centered=True), expected)
    factors = sglang.rms_norm(x.float(), torch.ones_like(weight).float())[:, 0].contiguous()
    assert_same_bits(scales(x, "serving_no_residual", True), factors)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sites_on_the_residual_stream(sglang, shape):
    (x, weight), (residual, _) = inputs(shape), inputs(shape)
    y, summed = isodelta.add_rms_norm(x, residual, weight, family="serving_residual_tree")
    assert_same_bits(summed, x + residual)
    assert_same_bits(y, residual_tree(sglang, summed, weight))
    assert_same_bits(scales(x, "serving_residual_tree"), torch.rsqrt(sglang.mean_dim(x.float().square(), -1) + 1e-6))


def test_the_families_differ(sglang):
    """About two values in each batch of this shape do."""
    differing = 0
    for _ in range(16):
        x, weight = inputs((4096, 128))
        first, second = (
            isodelta.rms_norm(x, weight, family=f) for f in ("serving_no_residual", "serving_residual_tree")
        )
        assert_same_bits(first, sglang.rms_norm(x, weight))
        assert_same_bits(second, residual_tree(sglang, x, weight))
        differing += (first != second).sum().item()
    assert 0 < differing < 1000
