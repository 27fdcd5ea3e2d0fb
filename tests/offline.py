"""Compiling kernels for a GPU that is not there."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from isodelta._core.launch import Launcher

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class _AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return TARGETS[self.target]

    def get_current_device(self):
        return self.target  # Triton keeps one table of kernels per device

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(target):
    """Inside, a `Launcher` given CPU tensors compiles its kernel and runs nothing. Yields the compiled kernels."""
    kernels = []

    def compile_only(launcher, grid, *arguments, reserve=0, **options):
        kernels.append(launcher.kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDriver(target)),
        mock.patch.object(Launcher, "__call__", compile_only),
    ):
        yield kernels
