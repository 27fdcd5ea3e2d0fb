"""Every test gets a seed from its name and poisoned allocations. Tests that take `device` run on each device here."""

import os
import zlib

import pytest
import torch

from isodelta._core import plans

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """LLVM drops inline assembly whose constraints it cannot meet, and only prints an error."""
    report = yield
    if report.when == "call" and report.passed and "error: constraint" in report.capstderr:
        report.outcome, report.longrepr = "failed", "LLVM dropped an instruction of a kernel"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded(request):
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))


@pytest.fixture(autouse=True)
def unplanned():
    """A plan would outlive whatever an earlier test had patched."""
    plans.forget()


@pytest.fixture(autouse=True)
def poisoned():
    """In deterministic mode torch fills `empty` tensors with NaN, so an element that no kernel writes shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime import interpreter

    def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        """Triton 3.6 turns a loop's bounds into integers in a way that NumPy 2.4 refuses."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_tensor
