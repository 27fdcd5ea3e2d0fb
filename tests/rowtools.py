"""What the tests of the norms, the convolution and the rotation share.

Under TRITON_INTERPRET=1 those tests run the Triton kernels on CPU tensors.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint
from compare import assert_same_bits, lazily_negated, relative_error

from isodelta._core import checks

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter gets bf16 wrong
DTYPES = list(dict.fromkeys([HALF, torch.float16, torch.float32]))
SHARED_BYTES = {"sm_80": 101_376, "sm_90": 232_448, "sm_100": 232_448, "gfx942": 65_536}  # sm_86 runs sm_80's code

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@contextlib.contextmanager
def kernels_on_cpu_tensors():
    with contextlib.ExitStack() as stack:
        for family in ("_norm", "_conv", "_rope", "_linear"):
            gpu = importlib.import_module(f"isodelta.{family}.gpu")
            stack.enter_context(mock.patch(f"isodelta.{family}.ops.path", lambda _, gpu=gpu: gpu))
        stack.enter_context(
            mock.patch.object(checks, "values_wanted", lambda _: os.environ.get("ISODELTA_CHECK") == "1")
        )
        yield


@pytest.fixture(autouse=INTERPRETED)
def interpreted(monkeypatch):
    """Also a memory checker: each load and store must lie between the first and last element of one argument."""
    from triton.runtime.interpreter import InterpreterBuilder

    from isodelta._core.launch import Launcher

    spans = []

    def launch(launcher, grid, *arguments, original=Launcher.__call__, **options):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor) and x.numel()]
        spans[:] = [(x.data_ptr(), x[(-1,) * x.ndim].data_ptr()) for x in tensors]
        original(launcher, grid, *arguments, **options)

    def checked(original, mask_position):
        def access(builder, pointers, *rest):
            mask = rest[mask_position]
            mask.data = mask.data.astype(
                bool
            )  # Triton 3.9 broadcasts a scalar condition as integers, and refuses those
            touched = pointers.data[mask.data]
            if touched.size:
                low, high = touched.min(), touched.max()
                assert any(first <= low and high <= last for first, last in spans), "an access is out of bounds"
            return original(builder, pointers, *rest)

        return access

    monkeypatch.setattr(Launcher, "__call__", launch)
    for name, mask_position in (("create_masked_load", 0), ("create_masked_store", 1)):
        monkeypatch.setattr(InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), mask_position))
    with kernels_on_cpu_tensors():
        yield


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda:0", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """For what only the kernels do, with the checks of values off."""
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    return torch.device(request.param)


def run_in_interpreter(*files, but=()):
    """`but` holds words from the names of tests that would take it long and show nothing new."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-W", "ignore::RuntimeWarning", *map(str, files)]
    command += ["-k", " and ".join(f"not {word}" for word in but)]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-6000:]


@contextlib.contextmanager
def planning_for(target):
    from isodelta._fused import gpu
    from isodelta._norm import tiling

    recent = target in ("sm_90", "sm_100")
    with (
        mock.patch("isodelta._core.launch.from_hopper_on", lambda _: recent),
        mock.patch.object(tiling, "_shared_bytes", lambda _: SHARED_BYTES[target]),
        mock.patch.object(tiling, "forward", tiling.forward.__wrapped__),
        mock.patch.object(tiling, "backward", tiling.backward.__wrapped__),
        mock.patch.object(gpu, "_plan", gpu._plan.__wrapped__),
    ):
        yield


def compiled_names(target, calls):
    """Compile what `calls()` launches, and see that it fits in shared memory."""
    from offline import compiling_for

    with kernels_on_cpu_tensors(), planning_for(target), compiling_for(target) as kernels:
        calls()
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_BYTES[target]
    return {kernel.name for kernel in kernels}


@contextlib.contextmanager
def no_compiling():
    import triton

    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", side_effect=AssertionError("a kernel compiled")):
        yield


def randn(*shape, dtype, device):
    return torch.randn(shape, device=device).to(dtype)


def views(x):
    """Tensors equal to x, among NaNs: off alignment, sliced from wider ones, with gaps, negated, and transposed."""

    def inside(shape, cut):
        return cut(x.new_full(shape, torch.nan)).copy_(x)

    *outer, width = x.shape
    yield inside((x.numel() + 1,), lambda wide: wide[1:].view(x.shape))
    yield inside((*outer, width + 16), lambda wide: wide[..., 8:-8])
    yield inside((*outer, width + 3), lambda wide: wide[..., 3:])
    yield inside((*outer, 2 * width), lambda wide: wide[..., ::2])
    yield lazily_negated(x)
    if outer:
        yield inside((*outer[:-1], outer[-1] + 2, width), lambda wide: wide[..., 1:-1, :])
        yield x.transpose(0, -2).contiguous().transpose(0, -2)


def with_gradients(function, inputs, cotangents):
    """The outputs, then the inputs' gradients."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    outputs = [y for y in (outputs if isinstance(outputs, tuple) else (outputs,)) if y is not None]
    cotangents = [dy.to(y.dtype) for y, dy in zip(outputs, cotangents, strict=False)]
    return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, inputs, cotangents)]


def assert_accurate(results, exact, roundings=1):
    """As near as that many roundings to each result's dtype allow, with room for fp32 arithmetic."""
    for i, (actual, expected) in enumerate(zip(results, exact, strict=True)):
        assert relative_error(actual, expected) < roundings * torch.finfo(actual.dtype).eps / 2 + 1e-6, i


def assert_all_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual.contiguous(), wanted.contiguous())


def replayed(call, change):
    """The results of a CUDA graph of `call`, replayed after `change` has altered its inputs."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    change()
    graph.replay()
    return results


def assert_at_home_in_pytorch(function, inputs, cotangents):
    """Compiled for any size, under autocast, checkpointed and without gradients, it gives the bits of an eager call."""
    expected = with_gradients(function, inputs, cotangents)
    torch._dynamo.reset()
    for variant in (
        torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"),
        torch.autocast(inputs[0].device.type, torch.bfloat16)(function),
        lambda *inputs: torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False),
    ):
        assert_all_same(with_gradients(variant, inputs, cotangents), expected)
    with torch.inference_mode():
        outputs = function(*inputs)
    assert_same_bits(outputs[0] if isinstance(outputs, tuple) else outputs, expected[0])


def use_torch_kernels(model):
    """If FLA is installed, transformers 5.17 calls it even on a CPU."""
    modeling = sys.modules[type(model).__module__]
    for name, function in list(vars(modeling).items()):
        if name.endswith(("_gated_delta_rule", "_kimi_delta_attention")):
            setattr(modeling, name, inspect.unwrap(function))
