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
from compare import relative_error

import isodelta
from isodelta._core import checks
from isodelta._delta import ops

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

INTERPRETED_TESTS = [
    "test_kernels.py::test_a_small_batch_against_the_oracle[cpu]",
    "test_serving.py::test_copy_reads_every_source_before_it_writes[cpu-7]",
]


def test_a_small_batch_against_the_oracle(device):
    """Small enough for the interpreter: a prefill with drafts, a commit with a snapshot, and a head with its body."""
    cache = isodelta.StateCache(2, 1, 1, 8, 8, dtype=torch.float32, device=device, conv_width=3)
    x, weight = torch.randn(1, 136, 26, device=device), torch.randn(24, 3, device=device)
    tokens = (*x[:, :, None, :24].split(8, 3), -x[..., 24:25].abs() / 16, x[..., 25:].sigmoid())
    exact, final = isodelta.reference.gated_delta_rule(*tokens, output_final_state=True)
    convolved, _ = isodelta.reference.causal_conv1d(x[..., :24], weight)
    one = torch.ones(1, dtype=torch.int32, device=device)
    for start, stop, slot, drafts in ((0, 67, 1, 5), (65, 136, 1, 0), (64, 65, 0, 0)):
        o = cache.extend(*(y[:, start:stop] for y in tokens), one * slot, drafts=drafts)
        y = cache.conv(x[:, start:stop, :24], weight, None, one * slot, drafts=drafts)
        assert relative_error(o, exact[:, start:stop]) < 3e-6 and relative_error(y, convolved[:, start:stop]) < 3e-7
        if drafts:
            cache.commit(one, one * 3, snapshot=(one * 64, one * 0))

    slots = torch.tensor([1, -1], dtype=torch.int32, device=device)
    assert cache.lengths(slots).tolist() == [136, 0]
    state, inputs = cache.state(slots), cache.conv_state(slots)
    assert relative_error(state[:1], final) < 3e-6 and torch.equal(inputs[0], x[0, -2:, :24].T)
    assert not state[1].any() and not inputs[1].any()
    cache.load(slots, state, conv_state=inputs)
    assert torch.equal(cache.state(slots), state) and torch.equal(cache.conv_state(slots), inputs)


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", *INTERPRETED_TESTS]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr


@pytest.mark.parametrize(("target", "rule"), [("sm_90", "gdn"), ("gfx942", "kda")])
def test_compiles_with_wide_accesses(target, rule, monkeypatch):
    from offline import compiling_for

    from isodelta._delta.portable import forward

    monkeypatch.setattr(ops, "choose_path", lambda *_: "portable")
    monkeypatch.setattr(checks, "values_wanted", lambda _: False)
    monkeypatch.setattr(forward, "allocated", lambda *_, **__: lambda: None)
    model = Model(torch.device("cpu"), torch.bfloat16, 128, 128, rule)
    cache, slots = model.cache(2), model.indices([0])
    with compiling_for(target) as kernels:
        model.packed(cache, [model.tokens(3)], [0])
        cache.commit(slots, slots, snapshot=(slots, slots))
        cache.copy(slots, slots)
        cache.reset(slots)
        cache.load(slots, cache.state(slots))
    names = ["gather", "scatter", "convolve_slots", "move_cursors", "exchange", "clear_blocks"]
    names += ["read_rows", "move_states", "begin_blocks", "move_states"]
    assert [kernel.name for kernel in kernels] == names
    for kernel in kernels if target == "sm_90" else ():
        assert re.search(r"st\.global\.v[24]", kernel.asm["ptx"]), kernel.name
        assert kernel.asm["ptx"].count("ld.global.b16") <= 8, kernel.name  # only the gates come one at a time


@pytest.mark.parametrize("live", [True, False])
def test_a_copy_of_more_pairs_than_one_program_holds(live, device):
    from isodelta.cache.gpu import moves

    storage = torch.randint(256, (2, 5, 1, 16), dtype=torch.uint8, device=device)
    expected = storage[:, [0, 3, 1, 1, 4]] if live else storage.clone()
    pairs = torch.full((2, 300_000), -1, dtype=torch.int32, device=device)
    pairs[:, :4] = torch.tensor([[5, 4, 4, -1], [0, 5, -1, 4]])
    if live:
        pairs[:, -3:] = torch.tensor([[1, 3, 1], [3, 1, 2]])
    moves.copy(storage, *pairs)
    assert torch.equal(storage, expected)
