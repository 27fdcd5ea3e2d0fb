"""A process finds what another has compiled, whichever kernels each needed first."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from sanitize import kernels

from isodelta._core import keys

CODE = """
import sys
from isodelta._core import keys
from sanitize import kernels

found = sorted(kernels().items(), reverse=sys.argv[1] == "backwards")
for name, kernel in found:
    keys.settle(kernel)
    print(name, kernel.cache_key)
"""


def test_keys_do_not_depend_on_the_order():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    first, second = (
        sorted(subprocess.check_output([sys.executable, "-c", CODE, order], env=environment, text=True).splitlines())
        for order in ("forwards", "backwards")
    )
    assert len(first) > 40
    assert first == second


def test_no_two_constants_of_a_kernel_share_a_name():
    """Triton 3.6 would hash them in the order of their modules' addresses."""
    for kernel in kernels().values():
        keys.settle(kernel)
        hash(kernel)
        values = {}
        for (name, _), (value, _) in kernel.used_global_vals.items():
            if type(value).__name__ == "constexpr":
                assert values.setdefault(name, repr(value)) == repr(value), f"{name} in {kernel.__name__}"
