"""`enable` and `disable` on transformers' own classes."""

import copy
import inspect
import pickle

import pytest
import torch
from compare import assert_same_bits, relative_error
from layers.models import CACHE, FAMILIES, RECENT, after_first_block, build, first_layer, random_tokens, transformers

import isodelta
from isodelta.integrations.transformers import disable, enable

every_family = pytest.mark.parametrize("family", FAMILIES)
DISTINCT = ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "kimi_linear"]


def enabled(model, **options):
    model = copy.deepcopy(model)
    enable(model, **options)
    return model


def exact(family="qwen3_5_text", device="cpu", **changes):
    """With a dense MLP after the first layer, so that all of the first block has one set of bits."""
    if family == "qwen3_next":
        changes["mlp_only_layers"] = [0]
    model = build(family, device=device, dtype=torch.bfloat16, **changes)
    enable(model, exact_dense=True)
    return model


def left_padded(tokens, lengths):
    mask = torch.arange(tokens.shape[1]) >= tokens.shape[1] - torch.tensor(lengths)[:, None]
    return mask.to(tokens)


@every_family
def test_training_is_near_transformers(family):
    stock, tokens = build(family).train(), random_tokens(2, 70)
    model = enabled(stock)
    outputs = [x(tokens, labels=tokens) for x in (model, stock)]  # with the cache that they make by default
    assert 0 < relative_error(outputs[0].logits, outputs[1].logits) < 1e-5
    for output in outputs:
        output.loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if theirs.grad is not None:
            assert relative_error(ours.grad, theirs.grad) < 1e-4, name


@every_family
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_gives_transformers_tokens(family, beams):
    stock, tokens = build(family), random_tokens(2, 60)
    options = {"attention_mask": left_padded(tokens, [60, 7]), "num_beams": beams, "max_new_tokens": 7}
    ours = enabled(stock).generate(tokens, return_dict_in_generate=True, **options)
    assert isinstance(ours[CACHE].layers[0].cache, isodelta.StateCache)
    assert torch.equal(ours.sequences, stock.generate(tokens, **options))


@every_family
def test_a_layer_loads_transformers_weights(family):
    theirs, x = first_layer(build(family)), torch.randn(2, 20, 32)
    kind = isodelta.nn.KimiDeltaAttention if family == "kimi_linear" else isodelta.nn.GatedDeltaNet
    ours = kind.from_transformers(theirs)
    assert relative_error(ours(x), theirs(x)) < 1e-5
    assert not {x.data_ptr() for x in ours.parameters()} & {x.data_ptr() for x in theirs.parameters()}
    if family not in ("qwen3_next", "olmo_hybrid"):
        theirs.load_state_dict(ours.state_dict())  # the same names and shapes


@pytest.mark.parametrize("family", DISTINCT)
def test_decode_has_the_bits_of_training(family, device):
    model, tokens = exact(family, device), random_tokens(2, 70, device=device)
    expected, _ = after_first_block(model, tokens, use_cache=False)
    cache = None
    for start, stop in ((0, 37), (37, 62), (62, 63), (63, 64), (64, 65), (65, 70)):
        with torch.set_grad_enabled(start == 0):  # a training forward leaves a cache to go on from
            hidden, cache = after_first_block(model, tokens[:, start:stop], **{CACHE: cache})
        assert_same_bits(hidden, expected[:, start:stop])


def test_decode_has_the_bits_of_training_given_equal_projections():
    class Rounded(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x.double(), self.weight.double()).to(x.dtype)

    model, tokens = build(), random_tokens(1, 8)
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Rounded
    assert isodelta.parity(model, tokens).first.module.startswith("model.layers.0.linear_attn.")
    enable(model)
    assert not [x for x in isodelta.parity(model, tokens).differences if "linear_attn" in x.module]


@pytest.mark.parametrize("family", DISTINCT)
@pytest.mark.parametrize("grad", [False, True])
def test_masked_tokens_are_left_out(family, grad, device):
    model, tokens = exact(family, device), random_tokens(5, 71, device=device)
    mask = left_padded(tokens, [70, 40, 71, 71, 1])
    mask[2, 30:70], mask[3, :70] = 0, torch.rand(70) < 0.7
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    with torch.set_grad_enabled(grad):
        head, cache = after_first_block(
            model, tokens[:, :70], attention_mask=mask[:, :70], position_ids=positions[:, :70]
        )
    with torch.no_grad():
        tail, _ = after_first_block(model, tokens[:, 70:], attention_mask=mask, **{CACHE: cache})
        for row, live, hidden in zip(tokens, mask.bool(), torch.cat((head, tail), 1), strict=True):
            assert_same_bits(hidden[live], after_first_block(model, row[live][None], use_cache=False)[0][0])


def test_a_prompt_in_chunks_of_any_size():
    model, tokens = enabled(build()), random_tokens(2, 8)
    options = {"attention_mask": left_padded(tokens, [8, 2]), "max_new_tokens": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    whole, *cut = (model.generate(tokens, prefill_chunk_size=size, **options).logits[0] for size in (None, 1, 5))
    assert all(relative_error(logits, whole) < 1e-5 for logits in cut)


def test_masked_rows_get_no_output_and_give_no_gradient():
    layer, x = first_layer(enabled(build())), torch.randn(2, 9, 32)
    mask = torch.rand(2, 9) < 0.6
    x[~mask] = torch.nan
    y = layer(x.requires_grad_(), attention_mask=mask)
    y.square().sum().backward()
    assert not y[~mask].any() and not x.grad[~mask].any() and x.grad[mask].all()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("marks", ["position_ids", "seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_have_the_bits_of_solo_ones(marks, use_cache, device):
    model, samples = exact(device=device), [random_tokens(n) for n in (37, 1, 70, 5)]
    collate = transformers.DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=True)
    packed = collate([{"input_ids": sample.tolist()} for sample in samples])
    options = {marks: packed[marks].to(device), "use_cache": use_cache}
    hidden, _ = after_first_block(model, packed["input_ids"].to(device), **options)
    solo = [after_first_block(model, sample[None].to(device), use_cache=False)[0] for sample in samples]
    assert_same_bits(hidden, torch.cat(solo, 1))


@torch.no_grad()
def test_padded_rows_of_packed_sequences_go_on_from_their_last():
    model, tokens = exact(), random_tokens(2, 11)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 0, 0, 4], [0, 0, 0, 1, 0, 0, 1, 2, 3, 4, 5]])
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1], [0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1]])
    head, cache = after_first_block(model, tokens[:, :10], attention_mask=mask[:, :10], position_ids=positions[:, :10])
    tail, _ = after_first_block(model, tokens[:, 10:], attention_mask=mask, **{CACHE: cache})
    hidden = torch.cat((head, tail), 1)
    for row, places in ((0, [0, 1, 2]), (0, [3, 4, 5, 6, 10]), (1, [2, 3]), (1, [4]), (1, [5, 6, 7, 8, 9, 10])):
        assert_same_bits(hidden[row, places], after_first_block(model, tokens[row, places][None])[0][0])
    with pytest.raises(ValueError, match="a row holds several sequences; then the cache must be new"):
        model(tokens, position_ids=positions, **{CACHE: cache})


def test_checkpointing_keeps_packed_gradients():
    model, tokens = enabled(build()).train(), random_tokens(1, 12)
    gradients = []
    for _ in range(2):
        loss = model(tokens, position_ids=torch.arange(12)[None] % 5, labels=tokens, use_cache=False).loss
        gradients.append(torch.autograd.grad(loss, first_layer(model).conv1d.weight)[0])
        model.gradient_checkpointing_enable()
    assert_same_bits(*gradients)


@torch.no_grad()
def test_a_cache_can_be_copied_repeated_selected_and_reset():
    model, tokens = exact(), random_tokens(2, 6)
    expected, _ = after_first_block(model, tokens)
    _, prompt = after_first_block(model, tokens[:, :5])
    for change, rows in (
        (lambda cache: cache.reorder_cache(torch.tensor([1, 1])), [1, 1]),
        (lambda cache: cache.batch_repeat_interleave(2), [0, 0, 1, 1]),
        (lambda cache: cache.batch_select_indices(torch.tensor([1])), [1]),
        (lambda cache: None, [0, 1]),
    ):
        change(cache := copy.deepcopy(prompt))
        assert_same_bits(after_first_block(model, tokens[rows, 5:], **{CACHE: cache})[0], expected[rows, 5:])
    prompt.reset()
    assert_same_bits(after_first_block(model, tokens, **{CACHE: prompt})[0], expected)


@torch.no_grad()
@pytest.mark.parametrize("padding", [0, 3])
def test_crop_takes_back_tokens_of_several_calls(padding):
    model, tokens = exact(), random_tokens(1, 70)
    mask = left_padded(tokens, [70 - padding])
    expected, _ = after_first_block(model, tokens, attention_mask=mask)
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording()
    for start, stop, crop in ((0, 60, 0), (60, 66, 0), (66, 67, -9), (58, 68, -3), (65, 70, 0)):
        hidden, _ = after_first_block(model, tokens[:, start:stop], attention_mask=mask[:, :stop], **{CACHE: cache})
        assert_same_bits(hidden[:, padding:], expected[:, start:stop][:, padding:])
        if crop:
            cache.crop(crop)
    with pytest.raises(ValueError, match="tokens_to_remove is -6; it must be from -5 to 0"):
        cache.crop(-6)


@pytest.mark.skipif(not RECENT, reason="transformers refuses assisted generation for these models")
@pytest.mark.parametrize("by", ["lookup", "model"])
def test_assisted_generation_gives_the_greedy_tokens(by):
    model, tokens = enabled(build()), random_tokens(1, 6).repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 3}
    if by == "model":
        options = {"assistant_model": (assistant := copy.deepcopy(model))}
        assistant.lm_head.weight.data += 0.1 * torch.randn_like(assistant.lm_head.weight)
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    assert torch.equal(model.generate(tokens, max_new_tokens=12, **options), model.generate(tokens, max_new_tokens=12))


def test_a_static_cache_and_a_compiled_step():
    model, tokens = enabled(build()), random_tokens(2, 9)
    options = {"attention_mask": left_padded(tokens, [9, 4]), "max_new_tokens": 4}
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    torch._dynamo.reset()
    compiled = model.generate(tokens, cache_implementation="static", compile_config=config, **options)
    assert hasattr(model, "_compiled_call")
    assert torch.equal(compiled, model.generate(tokens, **options))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_model_makes_its_cache_in_one_graph(dynamic):
    model, tokens = exact(), random_tokens(2, 9)
    torch._dynamo.reset()
    with torch.no_grad():
        cache = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=dynamic)(tokens[:, :8])[CACHE]
        last, _ = after_first_block(model, tokens[:, 8:], **{CACHE: cache})
        assert_same_bits(last, after_first_block(model, tokens)[0][:, 8:])


def test_a_compiled_model_keeps_packed_sequences_apart():
    model, tokens = exact(), random_tokens(1, 12)
    options = {"position_ids": torch.arange(12)[None] % 5, "use_cache": False}
    torch._dynamo.reset()
    assert_same_bits(
        torch.compile(model, fullgraph=True, backend="eager")(tokens, **options).logits, model(tokens, **options).logits
    )


def test_only_this_model_changes_and_disable_restores_it():
    model, tokens = build(layers="lfl"), random_tokens(1, 9)
    other, signature = copy.deepcopy(model), inspect.signature(model.model.forward)
    before, parameters, text = model(tokens).logits, dict(model.named_parameters()), repr(model)
    enable(model, exact_dense=True)
    assert enable(model) == ["model.layers.0.linear_attn", "model.layers.2.linear_attn"]
    assert type(model.lm_head) is torch.nn.Linear and repr(model).count("kernels=isodelta") == 2
    assert inspect.signature(model.model.forward) == signature
    assert (
        all(a is parameters[name] for name, a in model.named_parameters())
        and model.state_dict().keys() == parameters.keys()
    )
    assert not torch.equal(model(tokens).logits, before)
    assert_same_bits(other(tokens).logits, before)
    assert_same_bits(pickle.loads(pickle.dumps(model))(tokens).logits, model(tokens).logits)
    disable(model)
    assert repr(model) == text and [*map(type, model.modules())] == [*map(type, other.modules())]
    assert_same_bits(model(tokens).logits, before)


@every_family
def test_save_pretrained_writes_the_same_files(family, tmp_path):
    stock = build(family)
    stock.save_pretrained(tmp_path / "stock")
    enabled(stock, exact_dense=True).save_pretrained(tmp_path / "ours")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


@pytest.mark.parametrize("family", DISTINCT)
def test_exact_modes_keep_the_function(family):
    stock, tokens = build(family), random_tokens(1, 9)
    assert relative_error(enabled(stock, exact_dense=True)(tokens).logits, stock(tokens).logits) < 1e-5


@pytest.mark.parametrize("first", ["peft", "isodelta"])
def test_lora(first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    base, tokens = build(), random_tokens(2, 9)
    stock = adapted(copy.deepcopy(base))
    model = enabled(stock) if first == "peft" else adapted(enabled(base))
    results = []
    for x in (model, stock):
        output = x(tokens, labels=tokens)
        results.append(
            [output.logits, *torch.autograd.grad(output.loss, [p for p in x.parameters() if p.requires_grad])]
        )
    assert all(0 < relative_error(ours, theirs) < 1e-4 for ours, theirs in zip(*results, strict=True))
    assert torch.equal(*(x.generate(input_ids=tokens, max_new_tokens=3) for x in (model, stock)))
    with pytest.raises(ValueError, match=r"in_proj_qkv (is|has become) a peft"):
        enable(stock, exact_linear=True) if first == "peft" else adapted(enabled(base, exact_linear=True))(tokens)
    assert relative_error(model.merge_and_unload()(tokens).logits, results[1][0]) < 1e-4


@pytest.mark.parametrize("target", ["norm", "conv1d"])
def test_an_adapter_that_would_be_skipped_is_refused(target):
    peft = pytest.importorskip("peft")

    def adapted(model):
        names = {"target_modules": [f"linear_attn.{target}"]}
        return peft.get_peft_model(
            model, peft.LNTuningConfig(**names) if target == "norm" else peft.LoraConfig(r=160, **names)
        )

    message = f"{target} of a linear-attention layer is a peft"
    with pytest.raises(ValueError, match=message):
        enable(adapted(build()))
    with pytest.raises(ValueError, match=message):
        adapted(enabled(build()))(random_tokens(1, 3))


def test_quantised_projections_are_called_and_exact_linear_refuses_them():
    class Int8(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.register_buffer("codes", (weight * 100).round().to(torch.int8))

        def forward(self, x):
            return x @ self.codes.T.to(x.dtype) / 100

    stock, tokens = build(), random_tokens(1, 9)
    first_layer(stock).out_proj = Int8(first_layer(stock).out_proj.weight.detach())
    model = enabled(stock)
    with pytest.raises(ValueError, match=r"model.layers.0.linear_attn.out_proj is a .*Int8; to run on isodelta.linear"):
        enable(model, exact_linear=True)
    assert type(first_layer(model).in_proj_z) is torch.nn.Linear
    assert 0 < relative_error(model(tokens).logits, stock(tokens).logits) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear"])
def test_offloaded_weights(family):
    accelerate = pytest.importorskip("accelerate")
    model, tokens = build(family), random_tokens(1, 9)
    expected, stock = enabled(model, exact_linear=True)(tokens).logits, model(tokens).logits
    accelerate.cpu_offload(model.model.layers[0], torch.device("cpu"))
    enable(model, exact_linear=True)
    assert_same_bits(model(tokens).logits, expected)
    assert first_layer(model).conv1d.weight.is_meta
    disable(model)
    assert_same_bits(model(tokens).logits, stock)


def test_the_model_with_vision():
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 2,
    }
    marks = {"image_token_id": 63, "vision_start_token_id": 62, "vision_end_token_id": 61, "video_token_id": 60}
    config = transformers.Qwen3_5Config(text_config=build().config.to_dict(), vision_config=vision, **marks)
    stock, tokens = (
        transformers.Qwen3_5ForConditionalGeneration(config).eval(),
        torch.tensor([[5, 62, *[63] * 4, 61, 7]]),
    )
    inputs = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    inputs |= {"input_ids": tokens, "mm_token_type_ids": (tokens == 63).int()}
    model = enabled(stock)
    assert 0 < relative_error(model(**inputs).logits, stock(**inputs).logits) < 1e-5
    assert torch.equal(*(x.generate(**inputs, max_new_tokens=4) for x in (model, stock)))


def test_models_that_cannot_be_served():
    def changed(change):
        change(first_layer(model := build(layers="llf")))
        return model

    def subclassed(layer):
        layer.__class__ = type("Custom", (type(layer),), {})

    for message, model in {
        "model is a str": "Qwen/Qwen3.5-9B",
        "model is a Linear; it must have the linear-attention layers of Qwen3.5": torch.nn.Linear(1, 1),
        "hidden_act is 'gelu'": build(hidden_act="gelu"),
        "key_dim is 512": build(linear_key_head_dim=512),
        "has dtype torch.float64": build(dtype=torch.float64),
        r"layers.0.linear_attn is a .*Custom; it must be a layer of": changed(subclassed),
        "layers.0.linear_attn has a forward of its own": changed(lambda layer: setattr(layer, "forward", print)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            enable(model)
        assert "isodelta" not in repr(model)


@torch.no_grad()
def test_caches_that_cannot_be_continued():
    stock, tokens = build(), random_tokens(2, 4)
    model = enabled(stock)
    for message, user, cache, rows in (
        ("filled before isodelta was enabled", model, stock(tokens)[CACHE], 2),
        ("filled while isodelta was enabled", stock, model(tokens)[CACHE], 2),
        ("the batch has 1 rows; it must have the cache's 2", model, model(tokens)[CACHE], 1),
        ("it must be a LinearAttentionLayer", model, transformers.DynamicCache(), 2),
    ):
        for length in (1, 4):
            with pytest.raises((TypeError, ValueError), match=message):
                user(tokens[:rows, :length], **{CACHE: cache})
