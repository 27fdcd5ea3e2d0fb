"""isodelta as a backend of FLA itself."""

import pytest
import torch
from rowtools import assert_all_same, with_gradients

import isodelta

ops = pytest.importorskip("fla.ops")


@pytest.fixture(autouse=True)
def backend():
    isodelta.integrations.fla.enable()
    yield
    isodelta.integrations.fla.disable()


def inputs(device, kda):
    shapes = [(1, 128), (1, 128), (2, 128), (2, 128) if kda else (2,), (2,)]
    tensors = [torch.randn(1, 70, *shape, device=device).bfloat16() for shape in shapes]
    return [*tensors, torch.randn(2, device=device), torch.randn(256 if kda else 2, device=device)]


@pytest.mark.parametrize("kda", [False, True])
def test_flas_own_function_gives_isodeltas_bits(kda, device):
    """Called as FLA's layers call it, and with a keyword that means nothing."""
    cu_seqlens = torch.tensor([0, 5, 70], device=device)
    options = {"cu_seqlens": cu_seqlens, "output_final_state": True, "state_v_first": True}
    fused = {f"use_{name}_in_kernel": True for name in ("qk_l2norm", "gate", "beta_sigmoid")}

    def theirs(q, k, v, g, beta, A_log, dt_bias):
        rule = ops.chunk_kda if kda else ops.chunk_gated_delta_rule
        return rule(q=q, k=k, v=v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias, use_cache=True, **fused, **options)

    def ours(*tensors):
        rule = isodelta.kimi_delta_attention if kda else isodelta.gated_delta_rule
        return rule(*tensors[:5], gates=isodelta.Gates(*tensors[5:]), **options)

    tensors = inputs(device, kda)
    cotangents = [torch.randn_like(x) for x in ours(*tensors)]
    assert_all_same(with_gradients(theirs, tensors, cotangents), with_gradients(ours, tensors, cotangents))


def test_unused_gate_parameters_are_ignored_as_in_fla():
    q, k, v, g, beta, A_log, _ = inputs("cpu", False)
    tensors = q, k, v, -g.abs(), beta.sigmoid()
    o, _ = ops.chunk_gated_delta_rule(*tensors, use_qk_l2norm_in_kernel=True, A_log=A_log)
    assert_all_same([o], isodelta.gated_delta_rule(*tensors)[:1])


def test_context_parallel_calls_and_all_calls_after_disable_stay_with_fla(monkeypatch):
    monkeypatch.setattr("fla.ops.gated_delta_rule.chunk.ChunkGatedDeltaRuleFunction.apply", lambda *_: "FLA's")
    context = pytest.importorskip("fla.ops.cp").FLACPContext(cu_seqlens=torch.tensor([0, 70]))
    tensors = inputs("cpu", False)[:5]
    assert ops.chunk_gated_delta_rule(*tensors, cp_context=context) == "FLA's"
    isodelta.integrations.fla.disable()
    assert ops.chunk_gated_delta_rule(*tensors) == "FLA's"
