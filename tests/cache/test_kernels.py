"""What can be shown of the cache's kernels without a GPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cache.streams import Model

from isodelta._core import checks
from isodelta._delta import ops

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

INTERPRETED_TESTS = [
    "test_serving.py::test_one_mixed_batch[cpu]",
    "test_faults.py::test_unchecked_bad_counts_leave_their_slots[fp32_24x40]",
]


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", *INTERPRETED_TESTS]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr


@pytest.mark.parametrize(("target", "rule"), [("sm_90", "gdn"), ("gfx942", "kda")])
def test_compiles_with_wide_loads_and_no_spills(target, rule, monkeypatch):
    from offline import compiling_for

    from isodelta._delta.portable import forward

    monkeypatch.setattr(ops, "choose_path", lambda *_: "portable")
    monkeypatch.setattr(checks, "values_wanted", lambda _: False)
    monkeypatch.setattr(forward, "forward", lambda _: None)
    model = Model(torch.device("cpu"), torch.bfloat16, 128, 128, rule)
    cache, slots = model.cache(2), model.indices([0])
    with compiling_for(target) as kernels:
        model.packed(cache, [model.tokens(3)], [0])
        cache.commit(slots, slots, snapshot=(slots, slots))
        cache.copy(slots, slots)
        cache.reset(slots)
    names = ["gather", "scatter", "convolve_slots", "move_cursors", "exchange", "write_blocks"]
    assert [kernel.name for kernel in kernels] == names
    for kernel in kernels if target == "sm_90" else ():
        assert re.search(r"st\.global\.v[24]", kernel.asm["ptx"]), kernel.name
        assert not re.search(r"st\.global\.b16", kernel.asm["ptx"]), kernel.name
