"""What the compiler makes of KDA's backward on Hopper. `delta/test_kda.py` checks its values."""

import re
import subprocess

import pytest

triton = pytest.importorskip("triton")

from hopper.test_compiled import call_with  # noqa: E402
from offline import compiling_for  # noqa: E402

from isodelta._delta.grads import Grads  # noqa: E402
from isodelta._delta.hopper.kda import backward  # noqa: E402
from isodelta._delta.portable import backward as portable  # noqa: E402
from isodelta._delta.portable import config  # noqa: E402


def test_two_blocks_fit_and_products_overlap(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(triton.knobs.nvidia, "dump_ptxas_log", True)
    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)
    monkeypatch.setattr(config, "gpu_of", lambda _: config.Gpu(9, 232_448, 132))
    monkeypatch.setattr(portable, "_sweeps", lambda *_, **__: None)
    call = call_with(fused=True, per_channel=True)
    with compiling_for("sm_90") as kernels:
        backward.backward(call, Grads(call.q, call.k, call.v, call.g.float(), call.beta.float(), None))

    log = capsys.readouterr().out
    assert not re.findall(r".*(?:C75\d\d|warning).*", log), "ptxas serialised, or added a wait or a fence"
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= 256
    # Any more shared memory would be Gluon's own, and would overlap the kernel's.
    sizes = {"prepare_back": backward.prepare.SIZE.value, "gradients": backward.gradients.SIZE.value}
    assert {kernel.name: kernel.metadata.shared for kernel in kernels[1:]} == sizes
    assert max(sizes.values()) <= 113 * 1024
    for kernel in kernels[1:]:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "kernel.cubin"]
        sass = subprocess.check_output(command, text=True)
        assert not re.findall(r"desc\[UR\d*[13579]\]", sass), "ptxas has emitted an illegal instruction"
        # The store that reserves shared memory overwrites some, so every warp must have finished reading.
        ptx = kernel.asm["ptx"]
        assert max(ptx.rfind("ld.shared"), ptx.rfind("ldmatrix")) < ptx.rfind("bar.sync")
