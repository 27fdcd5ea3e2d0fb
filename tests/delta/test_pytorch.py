"""The operator under torch.compile, autocast and CUDA graphs."""

import pytest
import torch
from delta.cases import assert_same_results, offsets_of, run

import isodelta


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("bare", [False, True])
def test_opcheck(kind, bare):
    x = kind.tokens(100)
    optional = (None, None) if bare else (kind.indices([0, 30, 100]), kind.states(2))
    arguments = (*x, *optional, None, None, None, None, 0.1, True, False, not bare)
    torch.library.opcheck(torch.ops.isodelta.gated_delta_rule.default, arguments)


def test_meta_tensors(kind):
    x = kind.tokens(100, batch=3).map(lambda t: t.to("meta"))
    o, final = isodelta.gated_delta_rule(*x, output_final_state=True, state_v_first=True)
    assert (o.shape, o.dtype) == (x.v.shape, kind.dtype)
    assert (final.shape, final.dtype) == ((3, 4, kind.value_dim, kind.key_dim), torch.float32)


def test_one_compiled_graph_serves_every_shape(kind):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(isodelta.gated_delta_rule, backend=backend, fullgraph=True, dynamic=True)
    for lengths in ([70, 30, 9, 1, 11], [5, 300, 0], [64] * 7):
        arguments = (kind.tokens(sum(lengths)), offsets_of(lengths), kind.states(len(lengths)))
        assert_same_results(run(*arguments, rule=compiled), run(*arguments))
    assert len(graphs) == 1


def test_compiled_with_fused_gates(kind):
    x, (a_log, dt_bias) = kind.tokens(100), torch.randn(2, 4, device=kind.device)
    x = x._replace(g=x.g.to(kind.dtype), beta=x.beta.to(kind.dtype))

    def layer(*tokens, **options):
        return isodelta.gated_delta_rule(*tokens, gates=isodelta.Gates(a_log, dt_bias), **options)

    # Inductor needs a C++ compiler for the CPU, which the package does not.
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if x.q.is_cuda else "aot_eager")
    assert_same_results(run(x, rule=compiled), run(x, rule=layer))


def test_autocast_rounds_only_q_k_and_v(kind):
    wide, state = kind._replace(dtype=torch.float32).tokens(100), kind.states(1)
    narrow = wide._replace(q=wide.q.bfloat16(), k=wide.k.bfloat16(), v=wide.v.bfloat16())
    expected = run(narrow, None, state)
    with torch.autocast(kind.device.type, torch.bfloat16):
        assert_same_results(run(wide, None, state), expected)
        assert_same_results(run(narrow._replace(k=wide.k), None, state), expected)


def test_default_dtype_and_device_do_not_matter(kind):
    x, offsets, state = kind.tokens(100), kind.indices([0, 30, 100]), kind.states(2)
    expected = run(x, offsets, state)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            results = run(x, offsets, state)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_results(results, expected)


def test_path_is_reported(kind):
    x = kind.tokens(1)
    expected = ["cpu"] if x.q.is_cpu else ["portable", "hopper"] if kind.key_dim == 128 else ["portable"]
    assert isodelta.gated_delta_rule_path(x.k, x.v) in expected
    with pytest.raises(TypeError, match="it must be a tensor"):
        isodelta.gated_delta_rule_path(kind.key_dim, kind.value_dim)


@pytest.mark.parametrize(("length", "heads", "v_heads"), [(256, 2, 4), (4096, 16, 48)])
def test_cuda_graph_replays_with_other_offsets(gpu_kind, length, heads, v_heads):
    x, state = gpu_kind.tokens(length, heads, v_heads), gpu_kind.states(3, v_heads)
    offsets = gpu_kind.indices([0, 100, length, length])
    run(x, offsets, state)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(x, offsets, state)
    for values in ([0, 1, 65, 200], [0, 0, 0, length], [0, 0, 0, 0], [0, 100, length, length]):
        offsets.copy_(gpu_kind.indices(values))
        for t, fresh in zip(x, gpu_kind.tokens(length, heads, v_heads), strict=True):
            t.copy_(fresh)
        graph.replay()
        assert_same_results(results, run(x, offsets, state))


def test_no_sync(gpu_kind):
    x, offsets, state = gpu_kind.tokens(300), gpu_kind.indices([0, 100, 300]), gpu_kind.states(2)
    expected = run(x, offsets, state)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(x, offsets, state)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_results(results, expected)


def test_new_lengths_compile_nothing(gpu_kind, monkeypatch):
    import triton

    from isodelta._core import launch

    def sweep(lengths, counts):
        for length in lengths:
            x = gpu_kind.tokens(length)
            for count in counts:
                run(x, [length * n // count for n in range(count + 1)])

    # The launcher's table shows variants that earlier tests have already compiled.
    monkeypatch.setattr(launch, "_compiled", {})
    sweep([3, 101, 3001, 70_001], [2, 7, 13, 19, 41])
    variants, compiled = set(launch._compiled), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    sweep([1, 16, 17, 1025, 4097, 65_537], range(1, 34))
    assert not compiled
    assert set(launch._compiled) == variants
