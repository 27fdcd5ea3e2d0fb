"""Calls that write to their arguments, under torch.compile and in CUDA graphs."""

import pytest
import torch
from compat.inputs import assert_all_same, ours

from isodelta.compat import fla, flash_qla, flashinfer, sglang, vllm


def sglang_prefill(model, x, pool, slots, offsets):
    o, _, h = sglang.chunk_gated_delta_rule(*x, None, pool, slots, offsets, use_qk_l2norm_in_kernel=True)
    return o, h[:, 0]


def flashinfer_prefill(model, x, pool, slots, offsets):
    options = {"initial_state": pool, "output_state": pool, "state_checkpoints": pool, "state_indices": slots}
    options |= {"output_state_indices": slots, "prefix_lens": slots + 60, "checkpoint_every_n_tokens": 64}
    options |= {
        "checkpoint_cu_starts": torch.arange(2, device=slots.device) * 2,
        "checkpoint_state_indices": slots[:1] + 4,
    }
    q, k, v, g, beta = (part[0] for part in x)
    options |= {"cu_seqlens": offsets, "use_qk_l2norm_in_kernel": True}
    return (flashinfer.chunk_gated_delta_rule(q, k, v, g.exp(), beta, **options),)


def vllm_prefill(model, x, pool, slots, offsets):
    buffer = x.v.new_empty(x.v.numel())
    return vllm.chunk_gated_delta_rule(
        *x, None, pool[:2], True, offsets, None, None, True, buffer, pool[2:4], slots * 64
    )


def fla_prefill(model, x, pool, slots, offsets):
    o, _, h = fla.chunk_gated_delta_rule(
        *x, None, None, False, True, cu_seqlens=offsets, return_intermediate_states=True
    )
    return o, h[:, 0]


def sglang_decode(model, x, pool, slots, offsets):
    gates = (model.A_log, x.g[0], model.dt_bias, 1.0, 20.0)
    return (sglang.fused_sigmoid_gating_delta_rule_update(*gates, *x[:3], x.beta[0], pool, slots, None, True, offsets),)


def vllm_verify(model, x, pool, slots, offsets):
    q, k, v, a, b = (part[0, :4].unflatten(0, (2, 2)) for part in x)
    options = {"ssm_state_indices": torch.stack((slots, slots + 4), 1), "num_accepted_tokens": slots % 2 + 1}
    options |= {"initial_state": pool, "use_qk_l2norm_in_kernel": True}
    return vllm.fused_sigmoid_gating_delta_rule_update(model.A_log, a, b, model.dt_bias, q, k, v, **options)[:1]


CALLS = [sglang_prefill, flashinfer_prefill, vllm_prefill, fla_prefill, sglang_decode, vllm_verify]


def arguments(model, length, slots, offsets):
    return model.tokens(length), model.states(8), model.indices(slots), model.indices(offsets)


def eager(call, model, x, pool, *indices):
    pool = pool.clone()
    return *call(model, x, pool, *indices), pool


@pytest.mark.parametrize("call", CALLS)
@torch.no_grad()
def test_compiled_in_one_graph_for_any_length(model, call):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in (150, "default"), (200, "fail_on_recompile"):
        x, pool, *indices = arguments(model, length, [1, 2], [0, 70, 140])
        expected = eager(call, model, x, pool, *indices)
        with torch.compiler.set_stance(stance):
            assert_all_same((*compiled(model, x, pool, *indices), pool), expected)


@pytest.mark.parametrize("call", [sglang_prefill, sglang_decode])
@torch.no_grad()
def test_inductor_writes_a_view_at_its_own_offset(model, call):
    torch.compiler.reset()
    x, _, *indices = arguments(model, 8, [1, 2], [0, 3, 8])
    expected = (pools := model.states(3, 8)).clone()
    call(model, x, expected[1], *indices)
    with torch.compiler.config.patch(force_disable_caches=True):
        torch.compile(lambda pools: call(model, x, pools[1], *indices), fullgraph=True, dynamic=True)(pools)
    assert_all_same(pools, expected)


def on_a_slice(decode, pools):
    return decode(pools[1]), decode(pools[2], pools[:1])


def on_a_copy(decode, pools):
    pool = pools[1].clone()
    return decode(pool[1:]), pool


def on_bytes(decode, pools):
    pools = pools.view(torch.uint8)
    return (decode(pools.view(torch.float32)[1], pools.view(torch.float32)[2:]),)


def after_a_write(decode, pools):
    pools[0] = pools[1]
    return decode(pools.flatten(2).view(pools.shape)[0]), pools.flatten(2)[1] * 2


@pytest.mark.parametrize(
    ("step", "dynamic"),
    [(on_a_slice, False), (on_a_copy, False), (on_a_copy, True), (on_bytes, False), (after_a_write, False)],
)
@torch.no_grad()
def test_inductor_writes_views_of_an_input_that_has_an_offset(model, step, dynamic):
    x, slots = model.logits(2), model.indices([1])

    def decode(pool, buffer=None):
        arguments = (model.A_log, x.g, model.dt_bias, 1.0, 20.0, *x[:3], x.beta, pool, slots, None, True)
        return sglang.fused_sigmoid_gating_delta_rule_update(*arguments, intermediate_states_buffer=buffer)

    torch.compiler.reset()
    expected = (memory := model.states(8, 3)).clone()
    layers = slice(2, None, 2) if step is after_a_write else slice(2, 5)
    with torch.compiler.config.patch(force_disable_caches=True):
        results = torch.compile(step, fullgraph=True, dynamic=dynamic)(decode, memory[layers])
    assert_all_same((*results, memory), (*step(decode, expected[layers]), expected))


@torch.no_grad()
def test_two_views_that_each_need_a_copy_are_refused(model):
    def step(memory):
        pools = memory.transpose(0, 1) * 2  # computed in the graph, and not contiguous
        arguments = (model.A_log, x.g, model.dt_bias, 1.0, 20.0, *x[:3], x.beta, pools[0], slots, None, True)
        return sglang.fused_sigmoid_gating_delta_rule_update(*arguments, intermediate_states_buffer=pools[1:])

    torch.compiler.reset()
    x, slots = model.logits(2), model.indices([1])
    with pytest.raises(RuntimeError, match="writes two views"):
        torch.compile(step, fullgraph=True, backend="aot_eager")(model.states(3, 3))


@torch.no_grad()
def test_a_compiled_layer_writes_its_own_interleaved_pools(model):
    def layer(first, second):
        return *sglang_decode(model, x, first, *indices), *sglang_decode(model, x, second, *indices)

    torch.compiler.reset()
    x, _, *indices = arguments(model, 2, [1, 2], [0, 1, 2])
    compiled, expected = torch.compile(layer, fullgraph=True), (pages := model.states(2, 3, 2)).clone()
    for i in range(2):  # with Inductor's caches on, since the second graph must not be taken from them
        assert_all_same(compiled(*pages[i].unbind(1)), layer(*expected[i].unbind(1)))
    assert_all_same(pages, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("call", [sglang_prefill, sglang_decode, vllm_verify])
@torch.no_grad()
def test_inductor_does_not_copy_the_pool(gpu_model, call):
    torch.compiler.reset()
    x, _, *indices = arguments(gpu_model, 8, [1, 2], [0, 3, 8])
    pool = torch.zeros(1024, *gpu_model.states().shape, device="cuda")
    compiled = torch.compile(call, fullgraph=True)
    compiled(gpu_model, x, pool, *indices)
    expected = eager(call, gpu_model, x, pool, *indices)
    torch.cuda.reset_peak_memory_stats()
    results = compiled(gpu_model, x, pool, *indices)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < pool.nbytes / 2
    assert_all_same((*results, pool), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
@torch.no_grad()
def test_graph_replays_with_other_slots_and_offsets(gpu_model, call):
    x, pool, slots, offsets = arguments(gpu_model, 150, [1, 2], [0, 70, 150])
    call(gpu_model, x, pool, slots, offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(gpu_model, x, pool, slots, offsets)
    slots.copy_(torch.tensor([3, 1]))
    offsets.copy_(torch.tensor([0, 5, 135]))
    expected = eager(call, gpu_model, x, pool, slots, offsets)
    graph.replay()
    assert_all_same((*results, pool), expected)


def test_parameters_that_need_gradients_do_no_harm(model):
    x, pool, *indices = arguments(model, 4, [1, 2], [0, 1, 4])
    expected = eager(sglang_decode, model, x, pool, *indices)
    model.A_log = torch.nn.Parameter(model.A_log)
    assert_all_same(eager(sglang_decode, model, x, pool, *indices), expected)


@pytest.mark.parametrize("library", [fla, flash_qla], ids=["fla", "flash_qla"])
def test_training_adapters_pass_gradients(model, library):
    x = model.tokens(70).map(torch.Tensor.requires_grad_)
    o, _ = library.chunk_gated_delta_rule(*x, use_qk_l2norm_in_kernel=True)
    assert_all_same(torch.autograd.grad(o, x, x.v), torch.autograd.grad(ours(x)[0], x, x.v))


@pytest.mark.parametrize(
    "function", [fla.fused_recurrent_gated_delta_rule, sglang.chunk_gated_delta_rule, vllm.chunk_gated_delta_rule]
)
def test_a_missing_backward_raises(model, function):
    x = model.tokens(3).map(torch.Tensor.requires_grad_)
    o, *_ = function(**x._asdict(), use_qk_l2norm_in_kernel=True)
    with pytest.raises(NotImplementedError, match="no backward"):
        o.sum().backward()


@pytest.mark.parametrize("name", ["gated_delta_rule_pooled", "gated_delta_rule_recurrent"])
def test_operators_declare_what_they_write(model, name):
    x, pool, slots, offsets = arguments(model, 4, [1, 2], [0, 2, 4])
    shared = (*x, offsets, None, None, None, None, False, 0.1, True, True, torch.zeros_like(x.v), pool, pool.clone())
    if name == "gated_delta_rule_pooled":
        own = (model.states(2), model.indices([1, 0]), None, False)
    else:
        own = (model.states(2, 2), None, None, None, 0, False)
    torch.library.opcheck(getattr(torch.ops.isodelta, name).default, (*shared, slots, slots.clone(), *own))
