"""On Hopper the kinds with heads of 128 reach the tuned kernels, and the others the portable ones.

Under TRITON_INTERPRET=1 these tests run the portable kernels on CPU tensors, as `test_kernels.py` does.
"""

import pytest
import torch
from cache.streams import Model
from delta.conftest import INTERPRETED, checking, interpreted  # noqa: F401
from rowtools import interpreted as interpreted_within_bounds  # noqa: F401

SIZES = {
    "bf16_128x128": (torch.bfloat16, 128, 128),
    "fp16_128x128": (torch.float16, 128, 128),
    "bf16_96x192": (torch.bfloat16, 96, 192),
    "fp32_24x40": (torch.float32, 24, 40),
    "kda_bf16_128": (torch.bfloat16, 128, 128, "kda"),
    "kda_fp16_128": (torch.float16, 128, 128, "kda"),
    "kda_bf16_64": (torch.bfloat16, 64, 64, "kda"),
}
ONE_PER_PATH = ["bf16_128x128", "kda_bf16_128", "bf16_96x192"]
if INTERPRETED:  # which gets bf16 wrong
    SIZES = {
        "fp16_80x72": (torch.float16, 80, 72),
        "fp32_24x40": SIZES["fp32_24x40"],
        "kda_fp32_24": (torch.float32, 24, 24, "kda"),
    }
    ONE_PER_PATH = ["fp32_24x40"]
_ON_GPU = [pytest.param(name, marks=[] if INTERPRETED else pytest.mark.gpu) for name in ONE_PER_PATH]


@pytest.fixture(params=SIZES)
def any_model(request, device):
    """Each dtype and rule on each path."""
    return Model(device, *SIZES[request.param])


@pytest.fixture(params=[pytest.param(("cpu", "fp32_24x40"), id="cpu")] + [
    pytest.param(("cuda:0", name), id=f"cuda-{name}", marks=pytest.mark.gpu) for name in ONE_PER_PATH
])  # fmt: skip
def model(request):
    """One on each path."""
    device, name = request.param
    return Model(torch.device(device), *SIZES[name])


@pytest.fixture(params=_ON_GPU)
def gpu_model(request, monkeypatch):
    """For what only the GPU paths do, with the checks of values off."""
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    return Model(torch.device("cpu" if INTERPRETED else "cuda:0"), *SIZES[request.param])
