"""Inputs that have broken other kernels in production, and that no single operator's tests hold at their real size."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from compare import assert_same_bits
from delta.cases import Kind, assert_as_alone, assert_same_results, offsets_of, run

import isodelta


@pytest.mark.gpu
@pytest.mark.parametrize("crowd", [False, True], ids=["seven_prompts", "a_thousand_sequences"])
def test_48_heads_finish_with_the_same_bits_under_load(crowd):
    """`isodelta stress --heads 16/48` is the long form."""
    kind = Kind(torch.device("cuda", 0), torch.bfloat16, 128, 128)
    lengths = torch.randint(0, 40, (1000,)).tolist() if crowd else [*torch.randint(1150, 1250, (6,)).tolist(), 500]
    offsets, heads = offsets_of(lengths), 6 if crowd else 48  # a thousand states of 48 heads would take 3 GB a copy
    x, states = kind.tokens(offsets[-1], heads // 3, heads), kind.states(len(lengths), heads)
    expected, packed = run(x, offsets, states), kind.indices(offsets)
    assert_as_alone(x, offsets, states, expected, [0, 3, len(lengths) - 1])
    noise, other = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    for i in range(200):
        with torch.cuda.stream(other):
            noise[: 128 * (i % 32)] @ noise
        assert_same_results(run(x, packed, states), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_a_packed_convolution_reads_nothing_past_its_tensors():
    """The caching allocator's slack would hide that. `tests/sanitize.py` does the same for every kernel."""
    code = """
import torch, isodelta
x, weight = (torch.randn(shape).bfloat16().cuda().requires_grad_() for shape in ((1, 4099, 72), (72, 4)))
y, _ = isodelta.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 1, 1, 4097, 4099], dtype=torch.int32).cuda())
assert all(d.isfinite().all() for d in torch.autograd.grad(y, (x, weight), y))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--error-exitcode", "1", "--launch-timeout", "600"]
    done = subprocess.run([*command, sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("width", [128, 4096])
def test_a_zero_residual_changes_no_bit_in_any_batch(width, device):
    count = 4096 if device.type == "cuda" else 300
    x, weight = torch.randn(count, width, device=device).bfloat16(), torch.randn(width, device=device).bfloat16()
    expected = isodelta.rms_norm(x, weight)
    for rows in (1, 255, 256, count):
        assert_same_bits(isodelta.add_rms_norm(x[:rows], torch.zeros_like(x[:rows]), weight)[0], expected[:rows])
