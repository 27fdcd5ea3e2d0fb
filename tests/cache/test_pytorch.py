"""The cache under torch.compile, CUDA graphs, autograd and autocast."""

import copy
import pickle

import pytest
import torch
from cache.streams import Model
from compare import assert_same_bits
from delta.cases import offsets_of, peak_bytes
from torch._inductor.utils import run_and_get_code

from isodelta import StateCache
from isodelta._core import plans
from isodelta.cache import validate


def serve(model, cache, x, slots, offsets, drafts, positions, targets, counts, forks, spare):
    """One step of an engine, with all that a cache does."""
    options = {"cu_seqlens": offsets, "drafts": drafts, "snapshot": (positions, targets)}
    outputs = [model.call(cache, x, slots, layer=layer, **options) for layer in range(cache.layers)]
    cache.commit(slots, counts)
    cache.copy(slots, forks)
    cache.reset(spare[:1])
    cache.load(spare[1:], cache.state(slots[:1]), layer=1, conv_state=cache.conv_state(slots[:1]))
    return *outputs, cache.lengths(slots)


def steps(model, tokens=None):
    """Arguments of `serve` for three sequences, padded to `tokens` if given."""
    for lengths, *rest in (
        ([70, 3, 5], [0, 1, 2], [0, 2, 4], [64, 0, 0], [3, -1, -1], [0, 1, 4], [-1, 4, -1], [5, 6]),
        ([4, 62, 1], [2, 4, -1], [4, 0, 0], [0, 64, 0], [-1, 1, -1], [2, 0, 0], [5, -1, -1], [0, -1]),
        ([1, 0, 9], [6, 2, 3], [0, 0, 8], [0, 0, 0], [-1, -1, -1], [0, 0, 7], [3, -1, 6], [-1, 2]),
    ):
        slots, *rest = map(model.indices, rest)
        yield model.tokens(tokens or sum(lengths))[None], slots, model.indices(offsets_of(lengths)), *rest


def assert_all_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


def test_compiled_in_one_graph_for_any_length(model):
    torch._dynamo.reset()
    eager, cache = model.cache(7, layers=2), model.cache(7, layers=2)
    compiled = torch.compile(serve, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, arguments in enumerate(steps(model)):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_all_same(compiled(model, cache, *arguments), serve(model, eager, *arguments))
        assert_same_bits(cache.storage, eager.storage)


def test_inductor_does_not_copy_the_storage(gpu_model):
    torch._dynamo.reset()
    cache, x, slots = gpu_model.cache(400, layers=2), gpu_model.tokens(1), gpu_model.indices([5])

    @torch.compile(fullgraph=True)
    def decode():
        for layer in range(2):
            o = cache.extend(*gpu_model.split(x[None]), slots, layer=layer, gates=gpu_model.gates)
        return o

    assert peak_bytes(x.device, decode) < cache.storage.nbytes / 4
    assert cache.lengths(slots, layer=1).tolist() == [2]


def test_inductor_keeps_a_read_before_a_write_without_a_copy(model):
    def move(cache, source, target):
        state = cache.state(source)
        cache.reset(source)
        cache.reset(target)
        cache.load(target, state)

    torch._dynamo.reset()
    cache, slots = model.cache(3), (model.indices([1]), model.indices([2]))
    model.call(cache, model.tokens(3)[None], slots[0])
    move(eager := copy.deepcopy(cache), *slots)
    with torch.compiler.config.patch(force_disable_caches=True):
        _, (code,) = run_and_get_code(torch.compile(move, fullgraph=True), cache, *slots)
    assert_same_bits(cache.storage, eager.storage)
    assert "torch.uint8" not in "".join(line for line in code.splitlines() if "empty_strided" in line)


def test_graph_replays_with_other_slots_offsets_and_counts(gpu_model):
    model, (first, *others) = gpu_model, steps(gpu_model, tokens=80)
    eager, cache, static = model.cache(7, layers=2), model.cache(7, layers=2), copy.deepcopy(first)
    serve(model, model.cache(7, layers=2), *first)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = serve(model, cache, *static)
    for arguments in (first, *others):
        torch._foreach_copy_(static, arguments)
        graph.replay()
        assert_all_same(results, serve(model, eager, *arguments))
        assert_same_bits(cache.storage, eager.storage)


def test_no_call_syncs(gpu_model):
    cache, arguments = gpu_model.cache(7, layers=2), list(steps(gpu_model))
    serve(gpu_model, cache, *arguments[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        *_, lengths = serve(gpu_model, cache, *arguments[1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert lengths.tolist() == [7, 64, 0]


def launches(call):
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def test_bookkeeping_is_one_launch_and_sliced_arguments_add_none(gpu_model):
    torch.use_deterministic_algorithms(False)  # which fills new tensors
    cache, slots, zeros = gpu_model.cache(9, layers=3), gpu_model.indices(range(9)), gpu_model.indices([0] * 9)
    for call in (lambda: cache.commit(slots, zeros), lambda: cache.reset(slots), lambda: cache.copy(zeros, slots)):
        assert len(launches(call)) == 1
    tokens = gpu_model.split(gpu_model.tokens(9)[:, None])
    sliced = [x[3:] for x in (*tokens, slots)]
    aligned = [x.clone(memory_format=torch.contiguous_format) for x in sliced]
    first, second = (launches(lambda x=x: cache.extend(*x, gates=gpu_model.gates)) for x in (sliced, aligned))
    assert first == second


def test_layers_share_one_plan(gpu_model, monkeypatch):
    """Otherwise a model's calls would each be checked and recorded anew, and then looked up among many."""
    model, cache, x = gpu_model, gpu_model.cache(1, layers=5), gpu_model.tokens(5)
    validated, check = [], validate.drafts
    monkeypatch.setattr(validate, "drafts", lambda *arguments: validated.append(0) or check(*arguments))
    plans.forget()
    for layer in range(5):
        model.dense(cache, [x[layer, None]], [0], layer=layer)
    assert len(validated) == 4  # twice for the rule, and twice for the convolution
    for layer in range(5):
        model.assert_holds(cache, 0, x[layer, None], layer)


def test_a_backward_raises(model):
    cache, x, slots = model.cache(1), model.tokens(3)[None].requires_grad_(), model.indices([0])
    o = cache.extend(*model.split(x), slots, gates=model.gates)
    y = cache.conv(x[..., : model.channels], model.weight, model.bias, slots, activation="silu")
    model.assert_continues(torch.cat((o.flatten(2), y), 2)[0], x[0].detach())
    for result in (o, y):
        with pytest.raises(NotImplementedError, match="no backward"):
            result.sum().backward()


def test_autocast_rounds_only_q_k_and_v(device):
    model = Model(device, torch.bfloat16, 128, 128)
    (q, k, v, g, beta), slots = model.split(model.tokens(3)[None]), model.indices([0])
    with torch.autocast(device.type, torch.bfloat16):
        o = model.cache(1).extend(q.float(), k.float(), v.float(), g, beta, slots, gates=model.gates)
    assert_same_bits(o, model.cache(1).extend(q, k, v, g, beta, slots, gates=model.gates))


def test_autocast_to_another_dtype_leaves_the_convolution_alone(device):
    model = Model(device, torch.float16, 128, 128)
    x, slots = model.tokens(3)[None, :, : model.channels], model.indices([0])

    def run(cache):
        y = cache.conv(x, model.weight, model.bias, slots)
        cache.load(slots, cache.state(slots), conv_state=cache.conv_state(slots))
        return y, cache.storage

    expected = run(model.cache(1))
    with torch.autocast(device.type, torch.bfloat16):
        assert_all_same(run(model.cache(1)), expected)


def test_memory_from_inference_mode_is_written_outside_it(model):
    cache, tokens, slots = model.cache(7, layers=2), model.split(model.tokens(3)[None]), model.indices([0])
    with torch.inference_mode():
        other, out = copy.deepcopy(cache), torch.empty_like(tokens[2])
    for arguments in steps(model):
        assert_all_same(serve(model, other, *arguments), serve(model, cache, *arguments))
    other.extend(*tokens, slots, gates=model.gates, out=out)
    assert_same_bits(out, cache.extend(*tokens, slots, gates=model.gates))
    assert_same_bits(other.storage, cache.storage)


def test_any_mode_and_default_device(model):
    x = model.tokens(70)
    with torch.inference_mode():
        cache = model.cache(1)
        model.dense(cache, [x[:3]], [0])
    with torch.device("meta"):
        outputs = model.dense(cache, [x[3:]], [0])
    model.assert_continues(outputs[0], x[:3], x[3:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_duplicate_serves_like_the_original(model, duplicate):
    cache, (first, *rest) = model.cache(7, layers=2), steps(model)
    serve(model, cache, *first)
    other = duplicate(cache)
    for arguments in rest:
        assert_all_same(serve(model, other, *arguments), serve(model, cache, *arguments))
    assert len(pickle.dumps(cache)) < 1.5 * cache.storage.numel()


def test_operators_declare_what_they_write():
    model = Model(torch.device("cpu"), torch.float32, 8, 8)
    cache, x, slots, zero = model.cache(2), model.tokens(3)[None], model.indices([1]), model.indices([0])
    tokens, place = [y.clone() for y in model.split(x)], (cache.storage, cache.format, 0, slots)
    requests, gates = (*place, None, 1, None, None), (model.gates.A_log, None, None, None, 1.0)
    for name, arguments in {
        "extend": (*requests, *tokens, *gates, 0.1, True, torch.zeros_like(tokens[2])),
        "conv": (*requests, x[..., : model.channels].clone(), model.weight, None, None, True),
        "commit": (*place[:2], slots, zero, None, None),
        "copy": (*place[:2], slots, zero),
        "state": place,
        "conv_state": place,
    }.items():
        operator = getattr(torch.ops.isodelta, f"cache_{name}").default
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_on_the_meta_device():
    cache = StateCache(2, 1, 2, 8, 4, dtype=torch.float16, device="meta")
    assert cache.state(torch.zeros(3, dtype=torch.int32, device="meta")).shape == (3, 2, 8, 4)


def test_autograd_notices_an_output_buffer_that_has_changed(model):
    tokens = model.split(model.tokens(1)[None])
    out = torch.zeros_like(tokens[2])
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    model.cache(1).extend(*tokens, model.indices([0]), gates=model.gates, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
