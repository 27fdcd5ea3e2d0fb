"""On Hopper the 128 x 128 kinds reach the tuned kernels, and the others the portable ones.

Under TRITON_INTERPRET=1 these tests run the portable kernels on CPU tensors, as `test_portable.py` does.
"""

import os

import pytest
import torch
from delta.cases import Kind

from isodelta._core import checks
from isodelta._delta import ops

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
SIZES = {
    "bf16_128x128": (torch.bfloat16, 128, 128),
    "fp16_128x128": (torch.float16, 128, 128),
    "bf16_96x192": (torch.bfloat16, 96, 192),
    "fp16_64x64": (torch.float16, 64, 64),
    "fp32_24x40": (torch.float32, 24, 40),
}
ONE_PER_PATH = ["bf16_128x128", "bf16_96x192"]
if INTERPRETED:  # which gets bf16 wrong
    SIZES = {"fp16_80x72": (torch.float16, 80, 72), "fp32_24x40": SIZES["fp32_24x40"]}
    ONE_PER_PATH = ["fp32_24x40"]


@pytest.fixture(params=SIZES)
def any_kind(request, device):
    """Each dtype on each path."""
    return Kind(device, *SIZES[request.param])


@pytest.fixture(params=ONE_PER_PATH)
def kind(request, device):
    return Kind(device, *SIZES[request.param])


@pytest.fixture(params=[name for name in SIZES if name.startswith("fp16")])
def fp16_kind(request, device):
    return Kind(device, *SIZES[request.param])


@pytest.fixture(params=[pytest.param(name, marks=[] if INTERPRETED else pytest.mark.gpu) for name in ONE_PER_PATH])
def gpu_kind(request, monkeypatch):
    """For what only the GPU paths do, with the checks of values off."""
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    return Kind(torch.device("cpu" if INTERPRETED else "cuda:0"), *SIZES[request.param])


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("ISODELTA_CHECK", "1")


@pytest.fixture(autouse=INTERPRETED)
def interpreted(monkeypatch):
    from isodelta._delta.portable import config

    monkeypatch.setattr(ops, "choose_path", lambda *_: "portable")
    monkeypatch.setattr(config, "gpu_of", lambda _: config.Gpu(8, 2**17, 100))
    monkeypatch.setattr(checks, "values_wanted", lambda _: os.environ.get("ISODELTA_CHECK") == "1")
