"""What can be shown of the kernel without a GPU, and what only a GPU can show."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from compare import assert_same_bits
from linear.test_values import inputs
from rowtools import (
    SHARED_BYTES,
    assert_accurate,
    compiled_names,
    needs_triton,
    no_compiling,
    replayed,
    run_in_interpreter,
)

import isodelta
from isodelta._core import plans

pytestmark = needs_triton


def launch(tile, x, weight, bias=None):
    from isodelta._linear import gpu

    y = x.new_empty(len(x), len(weight))
    gpu.launch(gpu.Gpu(True, 7), tile, gpu.Operand.of(x), gpu.Operand.of(weight), bias, y, x.shape[1])
    return y


def turned(x):
    return x.T.contiguous().T


def test_in_the_interpreter():
    """Its products are NumPy's, whose bits depend on the row."""
    run_in_interpreter(Path(__file__).with_name("test_values.py"), but=["1030", "301", "others", "strides", "expanded"])


def test_a_lone_row_with_a_stride_that_no_tensor_map_holds():
    from isodelta._linear import gpu

    row = torch.randn(2, 128).bfloat16()[:: 2**32]
    for x in (row, row.T):
        tile_map, *_ = gpu.Operand.of(x).arguments(next(iter(gpu.BY_COPY_ENGINE)), 64)
        assert 2 * max(tile_map.strides) < 2**40
        assert_same_bits(tile_map.base, row)


def test_no_size_wraps_in_32_bits(monkeypatch):
    """Triton's launcher would cut it short without a word."""
    from isodelta._linear import gpu

    launched = []
    monkeypatch.setattr(gpu, "_compiled", set())
    monkeypatch.setattr(gpu.kernels, "linear", lambda _, y, *rest, **options: launched.append(y))
    x, weight, y = (torch.empty(rows, 8, device="meta") for rows in (2**31 + 5, 8, 2**31 + 5))
    gpu.forward(x, weight, None, y)
    assert [(part.storage_offset() // 8, len(part)) for part in launched[-2:]] == [(0, 2**31 - 256), (2**31 - 256, 261)]
    with pytest.raises(ValueError, match="K = 2147483653 and N = 8; on a GPU each must be at most"):
        gpu.forward(y.T, x.T, None, weight)


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_compiles(target):
    from isodelta._linear import gpu

    def calls():
        x, weight, bias, _ = inputs("cpu", torch.bfloat16, 64, 64, 64)
        for tile in gpu.BY_THREADS | gpu.BY_COPY_ENGINE if target == "sm_90" else [gpu.PORTABLE]:
            launch(tile, x, weight, bias)
        if target == "sm_90":
            launch(tile, turned(x), turned(weight))
            launch(gpu.FP32_SMALL, x.float(), weight.float())
        if target == "gfx942":
            launch(gpu.FP32_LARGE, x.float(), weight.float())

    assert compiled_names(target, calls) == {"_linear"}


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["forward", "input gradient", "weight gradient"])
def test_every_tile_gives_the_same_bits(layout):
    from isodelta._linear import gpu

    if not gpu.gpu_of(torch.device("cuda", 0)).hopper:
        pytest.skip("only Hopper has several tiles")
    x, weight, bias, _ = inputs("cuda", torch.bfloat16, 1100, 1000, 528 if layout == "forward" else 533)
    x, weight = turned(x) if layout == "weight gradient" else x, weight if layout == "forward" else turned(weight)
    first, *others = (launch(tile, x, weight, bias) for tile in gpu.BY_THREADS | gpu.BY_COPY_ENGINE)
    assert_accurate([first], [torch.addmm(bias.double(), x.double(), weight.double().T)])
    for y in others:
        assert_same_bits(y, first)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_graph_replay_and_no_new_compiles(dtype):
    x, weight, _, _ = inputs("cuda", dtype, 9000, 64, 2048)
    isodelta.linear(x[:3], weight)
    with no_compiling():
        for rows in (1, 16, 17, 64, 100, 256, 700, 9000):
            y = replayed(lambda rows=rows: isodelta.linear(x[:rows], weight), x.normal_)
            for sign in (1, -1, -1, 1):  # equal calls on other memory
                assert_same_bits(isodelta.linear(sign * x[:rows], sign * weight), y)
            assert_same_bits(isodelta.linear(x[:1], weight), y[:1])
    with ThreadPoolExecutor() as thread:  # which starts without a CUDA context
        assert_same_bits(thread.submit(isodelta.linear, x, weight).result(), y)


@pytest.mark.gpu
def test_no_plan_repeats_the_launches_that_only_compile(monkeypatch):
    """A call is recorded the first time if one of equal sizes and another dtype came before."""
    from isodelta._linear import gpu

    monkeypatch.setattr(gpu, "_compiled", set())
    plans.forget()
    x, weight, _, _ = inputs("cuda", torch.bfloat16, 3, 64, 2048)
    isodelta.linear(x.float(), weight.float())
    for _ in range(3):
        isodelta.linear(x, weight)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        isodelta.linear(x, weight)
        torch.cuda.synchronize()
    assert sum(event.name == "_linear" for event in profile.events()) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 128])
def test_more_than_2_to_the_31_elements(width):
    x = torch.randn(2**20 + 5, 2048, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(width, 2048, dtype=torch.bfloat16, device="cuda")
    assert_same_bits(isodelta.linear(x, weight)[-3:], isodelta.linear(x[-3:].clone(), weight))
