"""Under TRITON_INTERPRET=1 the decode tests run the GPU's kernel on CPU tensors, as `test_kernel.py` arranges."""

import os

import pytest
import torch
from compat.inputs import Model

from isodelta._core import checks
from isodelta._delta.pool import recurrent

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def _model(device):
    if device.type == "cuda":
        return Model(device, torch.bfloat16, 128, 128)
    return Model(device, torch.float16, 6, 10) if INTERPRETED else Model(device, torch.bfloat16, 24, 40)


@pytest.fixture
def model(device):
    return _model(device)


@pytest.fixture(params=[pytest.param("unchecked", marks=[] if INTERPRETED else pytest.mark.gpu)])
def gpu_model(monkeypatch):
    """For what only the kernels do, with the checks of values off."""
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    return _model(torch.device("cpu" if INTERPRETED else "cuda:0"))


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("ISODELTA_CHECK", "1")


@pytest.fixture(autouse=INTERPRETED)
def interpreted(monkeypatch):
    monkeypatch.setattr(recurrent, "uses_kernel", lambda _: True)
    monkeypatch.setattr(checks, "values_wanted", lambda _: os.environ.get("ISODELTA_CHECK") == "1")
