"""Declared families, parity mode and the audit."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from compare import assert_same_bits, relative_error
from rowtools import assert_all_same, use_torch_kernels, with_gradients
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import isodelta
from isodelta._norm import cpu
from isodelta.compat import xorl

NO_RESIDUAL, RESIDUAL_TREE = xorl.RMS_NORM_FAMILIES
X, W = torch.ones(3, 8), torch.ones(8)


@pytest.fixture
def ran(monkeypatch):
    """The family of each norm that has run on the CPU."""
    for variable in ("ISODELTA_REQUIRE_FAMILY", "XORL_RMSNORM_REQUIRE_FAMILY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(cpu, "forward", spy := mock.Mock(wraps=cpu.forward))
    return lambda: [call.args[7] for call in spy.call_args_list]


def test_only_the_declaration_picks_the_family(ran):
    module = isodelta.nn.RMSNorm(8, family=RESIDUAL_TREE)
    module(X), module(X, X), module(X, family=NO_RESIDUAL), isodelta.rms_norm(X, W), isodelta.add_rms_norm(X, X, W)
    assert ran() == [RESIDUAL_TREE, RESIDUAL_TREE, NO_RESIDUAL, "pairwise", "pairwise"]


def test_xorl_functions(ran):
    x, residual, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    results = [
        xorl.bi_rms_norm(x, weight, 0.1, family=NO_RESIDUAL, zero_centered=True),
        xorl.rms_norm_v2(x, weight, 0.1, zero_centered=True),
        *xorl.bi_fused_add_rms_norm(x, residual, weight, 0.1, family=RESIDUAL_TREE),
        *xorl.rms_norm_v2(x, weight, 0.1, residual=residual),
    ]
    assert ran() == [NO_RESIDUAL, "pairwise", RESIDUAL_TREE, "pairwise"]
    assert_all_same(
        results, [isodelta.rms_norm(x, weight + 1, 0.1)] * 2 + [*isodelta.add_rms_norm(x, residual, weight, 0.1)] * 2
    )


def test_the_mode_routes_torchs_norm_nests_and_restores(ran):
    module = torch.nn.RMSNorm(8)
    with pytest.raises(KeyError), isodelta.parity_mode(RESIDUAL_TREE):
        module(X)
        with xorl.parity_mode(), torch.inference_mode():
            module(X)
        torch.nn.functional.rms_norm(X, [8])
        raise KeyError
    module(X)
    assert ran() == [RESIDUAL_TREE, NO_RESIDUAL, RESIDUAL_TREE]


def test_routed_calls_have_isodeltas_bits_and_gradients(device):
    x, dy = torch.randn(2, 5, 2, 64, device=device)
    inputs = [x, torch.randn(2, 64, device=device)]
    expected = with_gradients(
        lambda x, w: isodelta.rms_norm(x.flatten(1), w.flatten(), 0.1).view(x.shape), inputs, [dy]
    )
    with isodelta.parity_mode("pairwise"):
        assert_all_same(with_gradients(lambda x, w: torch.rms_norm(x, (2, 64), w, 0.1), inputs, [dy]), expected)
        with pytest.raises(ValueError, match="normalized_shape"):
            torch.rms_norm(x, (128,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_routed_calls_keep_torchs_default_eps(dtype):
    x = (torch.randn(4, 64) * 1e-4).to(dtype)
    with isodelta.parity_mode("pairwise"):
        routed = torch.rms_norm(x, (64,))
    assert relative_error(routed, torch.rms_norm(x, (64,))) < 1e-2


def test_undeclared_calls_warn_once_and_only_in_the_mode(ran):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        isodelta.rms_norm(X, W)
        with isodelta.parity_mode():
            isodelta.rms_norm(X, W, family="pairwise"), isodelta.l2norm(X), isodelta.gated_rms_norm(X, X, W)
            assert not caught
            torch.rms_norm(X, (8,)), isodelta.rms_norm(X, W), isodelta.nn.RMSNorm(8)(X)
            assert [warning.category for warning in caught] == [isodelta.UndeclaredFamilyWarning]
            isodelta.add_rms_norm(X, X, W), isodelta.add_rms_norm(X, X, W)
            assert len(caught) == 2


@pytest.mark.parametrize(
    ("mode", "variable", "value"),
    [
        (isodelta.parity_mode, "ISODELTA_REQUIRE_FAMILY", "1"),
        (xorl.parity_mode, "ISODELTA_REQUIRE_FAMILY", "1"),
        (xorl.parity_mode, "XORL_RMSNORM_REQUIRE_FAMILY", "Yes"),
    ],
)
def test_undeclared_calls_can_be_made_to_raise(mode, variable, value, ran, monkeypatch):
    monkeypatch.setenv(variable, value)
    compiled = torch.compile(isodelta.rms_norm, fullgraph=True, backend="aot_eager")
    compiled(X, W)
    with mode():
        for norm in (isodelta.rms_norm, compiled):
            with pytest.raises(RuntimeError, match=variable):
                norm(X, W)
        isodelta.rms_norm(X, W, family=NO_RESIDUAL)
    assert ran() == ["pairwise", NO_RESIDUAL]


SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
MODELS = {
    "qwen3": SIZES,
    "qwen3_moe": SIZES | EXPERTS,
    "qwen3_5_text": SIZES | HYBRID,
    "qwen3_5_moe_text": SIZES | HYBRID | EXPERTS,
    "qwen3_next": SIZES | HYBRID | EXPERTS,
}


def build(name):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **MODELS[name])).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    use_torch_kernels(model)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_declaring_a_models_sites(name, monkeypatch):
    model, tokens = build(name), torch.randint(32, (2, 5))
    parameters, before = dict(model.named_parameters()), model(tokens, use_cache=False).last_hidden_state
    assert all(entry.startswith("undeclared (Qwen3") for entry in isodelta.audit_families(model).values())

    hybrid = "layer_types" in MODELS[name]
    expected = dict.fromkeys(["layers.1.input_layernorm", "norm"], RESIDUAL_TREE) | {
        "layers.0.input_layernorm": NO_RESIDUAL
    }
    expected |= {f"layers.{i}.post_attention_layernorm": RESIDUAL_TREE for i in (0, 1)}
    expected |= {f"layers.{i}.self_attn.{x}_norm": NO_RESIDUAL for i in range(hybrid, 2) for x in "qk"}
    if hybrid:
        expected = {site: f"{family}, zero-centred" for site, family in expected.items()}
        expected["layers.0.linear_attn.norm"] = "pairwise, gated by silu"
    assert isodelta.declare_families(model) == isodelta.audit_families(model) == expected

    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())
    monkeypatch.setenv("ISODELTA_REQUIRE_FAMILY", "1")
    with isodelta.parity_mode():
        assert relative_error(model(tokens, use_cache=False).last_hidden_state, before) < 1e-5


def test_a_checkpointed_block_has_its_own_families():
    plain, model = build("qwen3"), build("qwen3")
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    assert [*isodelta.declare_families(model).values()] == [*isodelta.declare_families(plain).values()]


def test_the_audit_sees_the_norms_that_enable_runs():
    stock, model = build("qwen3_5_text"), build("qwen3_5_text")
    isodelta.integrations.transformers.enable(model)
    assert isodelta.compare_families(*map(isodelta.audit_families, (model, stock))) == {
        "layers.0.linear_attn.norm": ("pairwise, gated by silu", "undeclared (Qwen3_5RMSNormGated)")
    }
    isodelta.integrations.transformers.enable(model, exact_dense=True)
    assert isodelta.audit_families(model) == isodelta.declare_families(stock, "pairwise")


def test_comparing_audits():
    trainer = build("qwen3")
    isodelta.declare_families(trainer)
    sampler = copy.deepcopy(trainer)
    sampler.layers[1].self_attn.q_norm.family = RESIDUAL_TREE
    del sampler.norm
    assert isodelta.compare_families(*map(isodelta.audit_families, (trainer, sampler))) == {
        "layers.1.self_attn.q_norm": (NO_RESIDUAL, RESIDUAL_TREE),
        "norm": (RESIDUAL_TREE, None),
    }
    y = trainer.norm(X.repeat(1, 4))
    assert set(isodelta.declare_families(trainer, "pairwise").values()) == {"pairwise"}
    assert_same_bits(trainer.norm(X.repeat(1, 4)), y)


@pytest.mark.parametrize(
    ("extra", "message"), [(torch.nn.RMSNorm, "extra is a RMSNorm"), (isodelta.nn.RMSNorm, "extra is no site")]
)
def test_an_unknown_norm_changes_nothing(extra, message):
    model = build("qwen3")
    model.extra = extra(8)
    before = isodelta.audit_families(model)
    with pytest.raises(ValueError, match=message):
        isodelta.declare_families(model)
    assert isodelta.audit_families(model) == before


def test_an_offloaded_model_is_refused():
    model = pytest.importorskip("accelerate").cpu_offload(build("qwen3"), torch.device("cpu"))
    with pytest.raises(ValueError, match="offloaded by accelerate"):
        isodelta.declare_families(model)
