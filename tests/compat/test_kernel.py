"""What can be shown of the recurrent kernel without a GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compat.inputs import Model

from isodelta._delta.pool import recurrent
from isodelta.compat import fla, sglang, vllm

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def test_in_the_interpreter():
    slow = ("every_offset", "depend_on_neither", "head_sizes", "test_checked", "every_other", "wider_rows")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-k", f"not ({' or '.join(slow)})"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    tests = [str(Path(__file__).with_name(name)) for name in ("test_decode.py", "test_checkpoints.py")]
    result = subprocess.run([*command, *tests], env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-6000:]


def tree(model, x, slots):
    options = {"cu_seqlens": model.offsets([2]), "retrieve_parent_token": model.offsets([0])[None]}
    options |= {"intermediate_states_buffer": model.states(1, 2), "use_qk_l2norm_in_kernel": True}
    gates = (model.A_log, x.g, model.dt_bias, 1.0, 20.0)
    sglang.fused_sigmoid_gating_delta_rule_update(*gates, *x[:3], x.beta, model.states(2), slots, **options)


def chain(model, x, slots):
    options = {"ssm_state_indices": slots.expand(1, 2), "num_accepted_tokens": slots, "use_qk_l2norm_in_kernel": True}
    options |= {"initial_state": model.states(2, dtype=torch.bfloat16)}
    vllm.fused_sigmoid_gating_delta_rule_update(model.A_log, x.g, x.beta, model.dt_bias, *x[:3], **options)


def per_channel(model, x, slots):
    gk = model.randn(*x.g.shape, model.key_dim)
    fla.fused_recurrent_gated_delta_rule(*x[:3], gk=gk, output_final_state=True, cu_seqlens=model.offsets([2]))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize(("call", "key_dim"), [(tree, 128), (chain, 128), (per_channel, 128), (per_channel, 200)])
def test_compiles_with_the_state_spread_over_the_threads(target, call, key_dim, monkeypatch):
    from offline import compiling_for

    from isodelta._delta.pool.recurrent import kernel

    monkeypatch.setattr(recurrent, "run", kernel.forward)
    monkeypatch.setattr(kernel.launch, "from_hopper_on", lambda _: target in ("sm_90", "sm_100"))
    model = Model(torch.device("cpu"), torch.bfloat16, key_dim, 128)
    with compiling_for(target) as kernels:
        call(model, model.logits(2), model.indices([1]))
    (compiled,) = kernels
    assert compiled.asm["llir"].count(" fmul ") < 600  # a thread that held whole rows would need thousands
