"""The portable kernels: their windows, and what can be shown of them without a GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from delta.cases import Kind, assert_same_results

from isodelta._delta import ops
from isodelta._delta.call import Call, GateForm

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

SHARED_BYTES = {"sm_80": 166_912, "sm_86": 101_376, "sm_90": 232_448, "sm_100": 232_448, "gfx942": 65_536}
INTERPRETED_TESTS = {
    "test_accuracy.py": "random_input_from any_norm zero_rows normalisation_off weak_gates_survive fused_gates",
    "test_same_bits.py": "dense_or_packed no_state_or state_layout later_tokens_of_other cuts_at",
    "test_tensors.py": "any_strides empty_sequences no_tokens rows_outside",
    "test_slots.py": "pool_with_gaps reading_one negative_slot sliced_slots checkpoints output_buffer linear unchecked",
    "test_portable.py": "windows",
}


def full_call(kind, x, offsets, gates=None):
    """A call with states, slots and checkpoints."""
    count = len(offsets) - 1 if offsets else len(x.q)
    entries = x.g[..., 0].numel() // 64 + count
    pool, slots = kind.states(count, x.v.shape[2]), kind.indices(range(count))
    slots[-1] = -1
    checkpoints, rows = kind.states(entries, x.v.shape[2]), kind.indices(range(entries))
    states = (pool, pool, slots, slots, checkpoints, rows)
    return Call(*x, torch.empty_like(x.v), 0.1, True, gates or GateForm(), offsets and kind.indices(offsets), *states)


@pytest.mark.parametrize("offsets", [[70, 70, 400, 401, 529, 700], [0, 128, 128, 768, 768, 768], None], ids=str)
@pytest.mark.parametrize("tiles", [1, 3])
def test_windows_do_not_change_bits(gpu_kind, offsets, tiles, monkeypatch):
    from isodelta._delta.portable import forward

    def results():
        torch.manual_seed(0)
        x = gpu_kind.tokens(768, 1, 2) if offsets else gpu_kind.tokens(150, 1, 2, batch=4)
        call = full_call(gpu_kind, x, offsets)
        forward.forward(call)
        return call.out, call.final, call.checkpoints

    expected, size = results(), 64 * tiles
    monkeypatch.setattr(forward, "_cut_windows", lambda call, _: (-(-call.g[..., 0].numel() // size), size))
    assert_same_results(results(), expected)


def test_in_the_interpreter():
    here = Path(__file__).parent
    words = " or ".join(word for words in INTERPRETED_TESTS.values() for word in words.split())
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-k", words]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    files = [str(here / name) for name in INTERPRETED_TESTS]
    result = subprocess.run(command + files, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.parametrize("target", SHARED_BYTES)
@pytest.mark.parametrize(
    ("dtype", "key_dim", "value_dim"),
    [(torch.bfloat16, 256, 512), (torch.float16, 96, 192), (torch.float32, 256, 512), (torch.bfloat16, 7, 9)],
    ids=str,
)
def test_compiles_and_fits_in_shared_memory(target, dtype, key_dim, value_dim, monkeypatch):
    from offline import compiling_for

    from isodelta._delta.portable import config, forward

    monkeypatch.setattr(config, "gpu_of", lambda _: config.Gpu(target.startswith("gfx"), SHARED_BYTES[target]))
    kind = Kind(torch.device("cpu"), dtype, key_dim, value_dim)
    gates = GateForm(torch.ones(4), torch.ones(4), None, 1.0)
    with compiling_for(target) as kernels:
        forward.forward(full_call(kind, kind.tokens(100), [0, 30, 100], gates))
    assert [kernel.name for kernel in kernels] == ["plan", "prepare", "chain"]
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_BYTES[target]
