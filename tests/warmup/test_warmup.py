"""After `warmup` nothing compiles, and nothing of the caller's has changed."""

import copy
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from compare import assert_same_bits

import isodelta
from isodelta._delta import ops
from isodelta._warmup import examples


def start(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    return subprocess.Popen([sys.executable, *arguments], env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        errors = process.communicate(timeout=1800)[1]
    finally:
        process.kill()
    assert process.returncode == 0, errors


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["model", "serving", "split", "portable_serving", "portable_split", "kda_model"])
def test_nothing_compiles_afterwards(case):
    finish(start(Path(__file__).with_name("traffic.py"), case))


@pytest.mark.gpu
def test_eight_processes_fill_one_empty_disk_cache_with_little_memory(tmp_path):
    """Nothing is tuned, so a warm-up needs no room to try things in."""
    code = """
import functools, torch, isodelta
torch.cuda.set_per_process_memory_fraction(2**27 / torch.cuda.mem_get_info()[1])
x, gate = torch.zeros(1, 2, 16, 16, device="cuda").half(), torch.zeros(1, 2, 16, device="cuda")
isodelta.warmup(functools.partial(isodelta.gated_delta_rule, x, x, x, gate, gate), isodelta.nn.RMSNorm(64).cuda())
"""
    for process in [start("-c", code, TRITON_CACHE_DIR=str(tmp_path)) for _ in range(8)]:
        finish(process)


def test_a_model_a_live_cache_and_the_generators_stay_as_they_were(device):
    layer = isodelta.nn.GatedDeltaNet(16, 1, 2, 16, 16, device=device)
    cache, slots = layer.new_cache(2), torch.tensor([1, 0], device=device)
    with torch.no_grad():
        layer(torch.randn(2, 70, 16, device=device), cache=cache, slots=slots, drafts=2)
    seen = []
    for parameter in layer.parameters():
        parameter.register_hook(seen.append)
    x = torch.randn(2, 1, 64, device=device)
    live = partial(cache.conv, x, layer.conv1d.weight[:, 0], None, slots, drafts=1)
    weights, storage, random = copy.deepcopy(layer.state_dict()), cache.storage.clone(), torch.get_rng_state()
    isodelta.warmup(layer, cache, live, training=device.type == "cpu", index_dtypes=[torch.int64])
    assert_same_bits(cache.storage, storage)
    assert_same_bits(torch.get_rng_state(), random)
    for name, parameter in layer.named_parameters():
        assert_same_bits(parameter, weights[name])
        assert parameter.grad is None
    assert not seen


def test_an_enabled_model_is_run_dense_and_packed_under_the_callers_autocast(monkeypatch):
    models = pytest.importorskip("layers.models")
    model, seen, run = models.build("qwen3_next", "llf"), set(), ops.run
    isodelta.integrations.transformers.enable(model, exact_linear=True)

    def spy(call, *rest):
        seen.add((call.q.dtype, call.cu_seqlens is not None))
        return run(call, *rest)

    monkeypatch.setattr(ops, "run", spy)
    with torch.autocast("cpu", torch.bfloat16):
        isodelta.warmup(model, training=True)
    assert seen == {(torch.bfloat16, False), (torch.bfloat16, True)}


def test_a_norm_whose_family_takes_no_residual():
    isodelta.warmup(isodelta.nn.RMSNorm(8, family="serving_no_residual"), training=True)


def test_the_backward_is_reached_from_inference_mode():
    layer = isodelta.nn.GatedDeltaNet(16, 1, 2, 16, 16)
    with torch.inference_mode():
        example = partial(isodelta.rms_norm, torch.ones(3, 8), torch.ones(8))
        isodelta.warmup(layer, layer.new_cache(1), example, training=True, index_dtypes=[torch.int32])
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_keywords_in_any_order_give_the_tokens_a_gradient(monkeypatch):
    shapes, x = [], torch.zeros(3, 8)
    monkeypatch.setattr(torch.autograd, "grad", lambda _, inputs, *__, **___: shapes.extend(y.shape for y in inputs))
    isodelta.warmup(partial(isodelta.rms_norm, weight=torch.ones(8), x=x), training=True)
    assert shapes == [x.shape]


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[..., 1:4], lambda x: x[:, :, 1:], lambda x: x.mT, lambda x: x[:, :, ::2, 3]]
)
def test_scratch_tensors_keep_the_examples_layout(view):
    x = view(torch.ones(1, 2, 3, 5, dtype=torch.bfloat16))
    y = examples._zeros_like(x, 3, 7)
    assert (y.shape, y.stride()[2:], y.data_ptr() % 16) == ((3, 7, *x.shape[2:]), x.stride()[2:], x.data_ptr() % 16)
    assert y.stride(1) % 16 == x.stride(1) % 16
    assert not y.any()


@pytest.mark.parametrize("gap", [0, 1, 16, 48])
def test_scratch_tensors_have_gaps_where_the_example_has(gap):
    """The convolution's backward has a variant for dense rows."""
    x = torch.ones(1, 2, 24 + gap)[..., :24]
    assert examples._zeros_like(x, 3, 7).is_contiguous() == x.is_contiguous()


def test_bad_input():
    norm, x = isodelta.nn.RMSNorm(8), torch.zeros(1, 2, 1, 16)
    for error, message, targets, options in (
        (TypeError, "needs a module", [], {}),
        (TypeError, r"targets\[1\] is a function", [norm, lambda: None], {}),
        (TypeError, r"targets\[0\] is a partial.*StateCache.extend", [partial(torch.relu, x)], {}),
        (ValueError, "nothing runs on isodelta", [torch.nn.Linear(2, 2)], {}),
        (ValueError, "meta device", [isodelta.nn.RMSNorm(8, device="meta")], {}),
        (ValueError, "index_dtypes", [norm], {"index_dtypes": torch.int32}),
        (ValueError, "jobs", [norm], {"jobs": 0}),
        (ValueError, "g has shape", [partial(isodelta.gated_delta_rule, x, x, x, x, x[..., 0])], {}),
    ):
        with pytest.raises(error, match=message):
            isodelta.warmup(*targets, **options)
