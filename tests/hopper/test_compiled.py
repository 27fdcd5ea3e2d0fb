"""What the compiler makes of the Hopper kernels. No GPU is needed."""

import collections
import re
import subprocess

import pytest
import torch

triton = pytest.importorskip("triton")

from isodelta._delta.call import Call, GateForm  # noqa: E402
from isodelta._delta.hopper import buffers, driver, forward, releases  # noqa: E402

SPILLS_MORE = triton.__version__.startswith("3.9")  # it assembles with a newer ptxas


def call_with(dtype=torch.bfloat16, normalize=True, fused=False, per_channel=False, **tensors):
    x, gate = torch.empty(1, 64, 2, 128, dtype=dtype), torch.empty(1, 64, 2, dtype=dtype if fused else torch.float32)
    g = x.to(gate.dtype) if per_channel else gate
    gates = GateForm(torch.empty(2), g[0, 0].float(), None, 1.0) if fused else GateForm()
    return Call(x, x, x, g, gate, x, 1.0, normalize, gates, **tensors)


STATE, INDICES = torch.empty(1, 2, 128, 128), torch.zeros(2, dtype=torch.int32)
POOL, SLOTS = STATE.bfloat16().mT, torch.zeros(1, dtype=torch.int64)
CALLS = {
    "packed": call_with(cu_seqlens=INDICES, initial=STATE, final=STATE),
    "dense_fp16": call_with(torch.float16, fused=True),
    "pool": call_with(
        normalize=False, cu_seqlens=INDICES.long(), initial=POOL, final=POOL, initial_slots=SLOTS, final_slots=SLOTS
    ),
    "checkpoints": call_with(cu_seqlens=INDICES, initial=STATE, final=STATE, checkpoints=POOL, checkpoint_rows=INDICES),
    "kda": call_with(per_channel=True, cu_seqlens=INDICES, initial=STATE, final=STATE),
    "kda_dense_fp16": call_with(torch.float16, fused=True, per_channel=True),
}


def arguments_of(call):
    return forward.arguments(*forward.describe(call, forward.tensors_of(call)))


CASES = [(name, blocks) for name, call in CALLS.items() for blocks in forward.kinds_for(arguments_of(call))]


def tile_loops(sass):
    """The opcodes in each innermost loop that holds a `wgmma` or a part of the solve."""
    code = [(int(at, 16), op, rest) for at, op, rest in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+ )?(\w+)(.*?);", sass)]
    jumps = [(int(target[0], 16), at) for at, op, rest in code if op == "BRA" and (target := re.search(r"0x\w+", rest))]
    products = [at for at, op, _ in code if op in ("HGMMA", "MOVM")]
    around = ([jump for jump in jumps if jump[0] <= at <= jump[1]] for at in products)
    innermost = {min(loops, key=lambda loop: loop[1] - loop[0]) for loops in around}
    return [collections.Counter(op for at, op, _ in code if start <= at <= end) for start, end in innermost]


@pytest.mark.parametrize(("name", "blocks"), CASES)
def test_products_overlap_and_no_loop_spills(name, blocks, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(triton.knobs.nvidia, "dump_ptxas_log", True)
    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)
    call = CALLS[name]
    arguments = arguments_of(call)
    kernel = driver.Variant.of(forward.gated_delta_forward, arguments).compile(abs(blocks))

    log = capsys.readouterr().out
    assert "registers" in log
    assert not re.findall(r".*(?:C75\d\d|warning).*", log), "ptxas serialised, or added a wait or a fence"
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "kernel.cubin"], text=True)
    loops = tile_loops(sass)
    if blocks == 6:  # the single steps before and after the loop over pairs of tiles
        loops = [loop for loop in loops if loop["HGMMA"] in (16, 50)]
    assert sorted(loop["HGMMA"] for loop in loops) == [0 if call.per_channel else 16, 50 if blocks == 6 else 32]
    # Tuned on 3.6, where only KDA's long prepare may spill at all.
    assert all(loop["LDL"] + loop["STL"] <= loop.total() // (50 if SPILLS_MORE else 1000) for loop in loops)
    assert all(loop["R2UR"] < 8 for loop in loops), "ptxas no longer sees that each warp's lanes agree"

    # The warps have different roles, so a barrier of Gluon's own would hang, and its shared memory would be ours.
    ptx = kernel.asm["ptx"]
    assert not re.findall(r"\bbar(?:rier)?\.sync\s+0", ptx[ptx.index("griddepcontrol") :])
    assert kernel.metadata.shared == 4
    if blocks == 6:  # K to four blocks, and Q to each pair
        assert set(re.findall(r"tensor.*multicast.*, (\d+);", ptx)) == {"15", "3", "12"}
    assert buffers.total_size(blocks) <= 227 * 1024
    # The launch passes one cell for each leaf, three for a tensor map, and two more.
    leaves = [x for x in driver._leaves(arguments) if x is not None and type(x) is not driver.Constant]
    parameters = re.findall(r"^\s*\.param (.*) gated_delta_forward_param_\d+(\[128\])?", ptx, re.MULTILINE)
    assert len(parameters) == len(leaves) + 2 * 4 + 2
    assert [i for i, (_, array) in enumerate(parameters) if array] == [0, 3, 6, 9]


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "tokens", "heads"])
def test_a_lone_entry_with_a_stride_that_no_tensor_map_holds(axis):
    x, gate = torch.randn(1, 1, 1, 128).bfloat16(), torch.zeros(1, 1, 1)
    lone = x.as_strided(x.shape, [2**39 if i == axis else stride for i, stride in enumerate(x.stride())])
    call = forward.aligned(Call(lone, lone, lone, gate, gate, lone, 1.0, True, GateForm()))
    assert all(max(tile_map.strides) < 2**40 for tile_map in arguments_of(call)[:4])
    assert torch.equal(call.k, x)


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "4.0.0+git1234"])
def test_an_unchecked_release_says_so_once(version, monkeypatch, recwarn):
    monkeypatch.setattr(triton, "__version__", version)
    releases.supported.cache_clear()
    try:
        assert not releases.supported() and not releases.supported()
    finally:
        releases.supported.cache_clear()
    assert len(recwarn) == 1
    assert version in str(recwarn[0].message) and "portable" in str(recwarn[0].message)
