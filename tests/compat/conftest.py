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

    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def splat(builder, kind, scalar, original=InterpreterBuilder.create_splat):
        """The interpreter gives a scalar comparison its operands' type, and newer releases refuse that as a mask."""
        return original(builder, kind, TensorHandle(scalar.data, int1) if scalar.data.dtype == bool else scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_splat", splat)
