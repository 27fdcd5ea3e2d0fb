"""transformers' own classes, small and random."""

import pytest
import torch
from rowtools import use_torch_kernels

transformers = pytest.importorskip("transformers")

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
QWEN = {**GDN, "head_dim": 16}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
KIMI = {
    **{"linear_num_heads": 2, "linear_head_dim": 16, "kv_lora_rank": 16, "v_head_dim": 16, "qk_nope_head_dim": 8},
    **{"qk_rope_head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
FAMILIES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN | MOE,
    "qwen3_next": QWEN | MOE,
    "olmo_hybrid": GDN,
    "kimi_linear": KIMI,
}
# Assisted generation of these models came after transformers 5.17.
RECENT = hasattr(transformers.Cache, "get_recurrent_states_to_keep")
CACHE = "cache" if RECENT else "past_key_values"


def build(family="qwen3_5_text", layers="lf", device="cpu", dtype=torch.float32, **changes):
    """`layers` has an l for linear attention and an f for full attention."""
    kinds = [{"l": "linear_attention", "f": "full_attention"}[letter] for letter in layers]
    options = COMMON | FAMILIES[family] | {"layer_types": kinds, "num_hidden_layers": len(kinds)} | changes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **options))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, 0)  # long memories, so that a leak between sequences shows
        elif "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    use_torch_kernels(model)
    return model.to(device, dtype).eval()


def first_layer(model):
    block = model.get_decoder().layers[0]
    return block.linear_attn if hasattr(block, "linear_attn") else block.self_attn


def random_tokens(*shape, device="cpu"):
    return torch.randint(1, COMMON["vocab_size"], shape, device=device)


def after_first_block(model, tokens, **options):
    """What no softmax attention has touched yet, and the cache."""
    output = model(tokens, output_hidden_states=True, **options)
    return output.hidden_states[1], output.get(CACHE)
