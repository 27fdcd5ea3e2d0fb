"""The portable kernels: their windows, and what can be shown of them without a GPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from delta.cases import Kind, assert_as_alone, assert_same_results, offsets_of, run

from isodelta._delta.call import Call, GateForm
from isodelta._delta.grads import Grads

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

GPUS = {  # generation and shared memory
    "sm_80": (8, 166_912),
    "sm_86": (8, 101_376),
    "sm_90": (9, 232_448),
    "sm_100": (10, 232_448),
    "gfx942": (None, 65_536),
}
# The interpreter takes a second for a few tiles, so these are the tests that show most for their size.
INTERPRETED_TESTS = [
    "test_accuracy.py::test_any_norm[fp16_80x72-cpu-mixed]",
    "test_accuracy.py::test_weak_gates_survive_resets[fp32_24x40-cpu--inf]",
    "test_backward.py::test_normalisation_off[fp32_24x40-cpu]",
    "test_backward.py::test_any_head_size[cpu-torch.float32-3-1]",
    "test_backward.py::test_fp16_with_fused_gates_and_padding[fp16_80x72-cpu]",
    "test_backward.py::test_lazy_upstream_gradients[fp32_24x40-cpu]",
    "test_backward.py::test_unchecked_bad_offsets[fp32_24x40]",
    "test_kda.py::test_a_tile_and_a_bit[float32_40x24-cpu]",
    "test_portable.py::test_windows_do_not_change_bits[fp32_24x40-3-[70, 70, 400, 401, 529, 700]]",
    "test_slots.py::test_negative_slot_means_no_request[fp32_24x40-cpu-False]",
    "test_slots.py::test_unchecked_slot_past_the_pool[fp32_24x40-6-1]",
    "test_slots.py::test_unchecked_bad_offsets_end_the_batch[fp32_24x40-[0, 70, 60, 200, 328]-1]",
]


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
    monkeypatch.setattr(forward, "_cut_windows", lambda call, *_: (-(-call.g[..., 0].numel() // size), size))
    assert_same_results(results(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tiles", [None, 1, 40])
def test_preparing_beside_the_chain_does_not_change_bits(tiles, monkeypatch):
    from isodelta._delta.portable import forward

    def results(overlap):
        torch.manual_seed(0)
        monkeypatch.setattr(forward, "_can_overlap", lambda *_: overlap)
        x = kind.tokens(8192, 8, 16)
        call = full_call(kind, x, [70, 8100])
        call.initial_slots.zero_()
        call.out.fill_(torch.nan)
        forward.forward(call)
        return call.out, call.final, call.checkpoints

    kind = Kind(torch.device("cuda", 0), torch.bfloat16, 64, 64)
    expected = results(False)
    if tiles:
        monkeypatch.setattr(forward, "_cut_windows", lambda *_: (-(-128 // tiles), 64 * tiles))
    for _ in range(3):
        assert_same_results(results(True), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(256, 512), (160, 264)], ids=str)
def test_wide_blocks_do_not_change_bits(size):
    kind, offsets = Kind(torch.device("cuda", 0), torch.bfloat16, *size), offsets_of([200, 1, 64, 70] * 4)
    x, state = kind.tokens(offsets[-1]), kind.states(16)
    assert_as_alone(x, offsets, state, run(x, offsets, state))


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", *INTERPRETED_TESTS]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr


@pytest.mark.parametrize(
    ("target", "dtype", "key_dim", "value_dim", "passes"),
    [
        ("sm_80", torch.bfloat16, 128, 128, "both"),
        ("sm_80", torch.float16, 256, 512, "forward"),
        ("sm_86", torch.bfloat16, 256, 512, "both"),
        ("sm_86", torch.float32, 256, 512, "forward"),
        ("sm_90", torch.bfloat16, 96, 24, "both"),
        ("sm_90", torch.bfloat16, 256, 512, "forward"),
        ("sm_90", torch.float16, 7, 64, "both"),
        ("sm_100", torch.bfloat16, 128, 128, "both"),
        ("gfx942", torch.bfloat16, 256, 512, "both"),
        ("gfx942", torch.float32, 256, 512, "forward"),
        ("sm_86", torch.bfloat16, 256, 32, "forward, KDA"),
        ("sm_90", torch.bfloat16, 32, 48, "both, KDA"),
        ("sm_90", torch.float16, 96, 64, "both, KDA"),
        ("sm_100", torch.float16, 32, 64, "forward, KDA"),
        ("gfx942", torch.bfloat16, 32, 16, "both, KDA"),
    ],
    ids=str,
)
def test_compiles_and_fits_in_shared_memory(target, dtype, key_dim, value_dim, passes, monkeypatch):
    from offline import compiling_for, sass_of, stray_descriptors

    from isodelta._delta.portable import backward, config, forward, scaled

    gpu = config.Gpu(*GPUS[target], processors=1)
    monkeypatch.setattr(config, "gpu_of", lambda _: gpu)
    kind, with_backward = Kind(torch.device("cpu"), dtype, key_dim, value_dim, "KDA" in passes), "both" in passes
    x = kind.tokens(100)
    gates = GateForm(torch.ones(4), torch.ones_like(x.g[0, 0]), None, 1.0)
    call = full_call(kind, x, [0, 30, 100], gates)
    with compiling_for(target) as kernels:
        forward.forward(call)
        if with_backward:
            states = (call.cu_seqlens, call.initial, call.final)
            arguments = Call(*x, x.v, 0.1, True, gates, *states), Grads(*x, call.final)
            scaled.backward(*arguments, backward.backward) if dtype == torch.float16 else backward.backward(*arguments)
    names = {"plan", "prepare", "chain"} | ({"sweeps", "gradients", "finish", "fill"} if with_backward else set())
    if with_backward and dtype == torch.float16:
        names |= {"find_peaks", "choose_factors", "tame", "restore", "restore_state"}
    if with_backward and kind.per_channel:
        names.add("undecayed")
    assert {kernel.name for kernel in kernels} == names
    for kernel in kernels:
        assert kernel.metadata.shared <= gpu.shared_bytes, kernel.name
        if "warp_group_dot" in kernel.asm["ttgir"]:
            assert not stray_descriptors(sass_of(kernel)), kernel.name
            widths = set(re.findall(r"swizzlingByteWidth = (\d+)", kernel.asm["ttgir"]))
            expected = {"prepare": {"64", "128"}, "gradients": {"64"}} if kind.per_channel else {}
            assert widths == expected.get(kernel.name, {"128"}), kernel.name
