"""On Hopper the 128 x 128 kinds reach the tuned kernels, and the others the portable ones."""

import pytest
import torch
from delta.cases import Kind

SIZES = {
    "bf16_128x128": (torch.bfloat16, 128, 128),
    "fp16_128x128": (torch.float16, 128, 128),
    "bf16_96x192": (torch.bfloat16, 96, 192),
    "fp16_64x64": (torch.float16, 64, 64),
    "fp32_24x40": (torch.float32, 24, 40),
}


@pytest.fixture(params=SIZES)
def any_kind(request, device):
    """Each dtype on each path."""
    return Kind(device, *SIZES[request.param])


@pytest.fixture(params=["bf16_128x128", "bf16_96x192"])
def kind(request, device):
    """One kind for each path."""
    return Kind(device, *SIZES[request.param])


@pytest.fixture(params=["fp16_128x128", "fp16_64x64"])
def fp16_kind(request, device):
    return Kind(device, *SIZES[request.param])


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("bf16_128x128", "bf16_96x192")])
def gpu_kind(request, monkeypatch):
    """For what only a GPU does, with the checks of values off."""
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    return Kind(torch.device("cuda", 0), *SIZES[request.param])


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("ISODELTA_CHECK", "1")
