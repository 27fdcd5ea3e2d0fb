"""Every option acts or raises, and an error names its argument before anything is written."""

import inspect

import pytest
import torch
from compare import assert_same_bits
from compat.inputs import Model

from isodelta.compat import fla, flash_qla, flashinfer, sglang, trtllm, vllm

MODEL = Model(torch.device("cpu"), torch.bfloat16, 4, 6)
X, POOL, SLOTS, OFFSETS = MODEL.tokens(2), MODEL.states(3), MODEL.indices([1]), MODEL.offsets([2])
ANY = torch.zeros(1)

PREFILL = X._asdict()
DECODE = {"A_log": MODEL.A_log, "dt_bias": MODEL.dt_bias, "q": X.q, "k": X.k, "v": X.v, "a": X.g, "b": X.beta}
POOLED = {"initial_state": POOL, "initial_state_indices": SLOTS}
UPDATE = DECODE | {"softplus_beta": 1.0, "softplus_threshold": 20.0}
UPDATE |= {"initial_state_source": POOL, "initial_state_indices": SLOTS}
PACKED = {"mixed_qkv": torch.cat([part[0].flatten(1) for part in X[:3]], 1), "a": X.g[0], "b": X.beta[0], "scale": 0.5}
PACKED |= {"A_log": MODEL.A_log, "dt_bias": MODEL.dt_bias, "initial_state": POOL, "out": X.v.transpose(0, 1).clone()}
PACKED |= {"ssm_state_indices": MODEL.indices([1, 2])}
FLAT = X.map(lambda part: part[0])._asdict() | {"cu_seqlens": OFFSETS, "gate_domain": "log"}
REPLAY = dict.fromkeys(["replayssm_rawv", "replayssm_rawk", "replayssm_g", "replayssm_beta"], ANY)

# A function, a valid call, and arguments each of which makes that call wrong.
TABLE = [
    (
        fla.chunk_gated_delta_rule,
        PREFILL,
        {"cp_context": object(), "head_first": True, "chunk_size": 128, "allow_neg_eigval": True, "A_log": MODEL.A_log}
        | {"use_gate_in_kernel": True, "return_intermediate_states": True, "use_qk_l2norm_in_kernel": "yes"},
    ),
    (
        fla.fused_recurrent_gated_delta_rule,
        PREFILL,
        {"gv": X.v, "beta": X.v, "gk": X.beta, "initial_state": POOL[:1], "dt_bias": MODEL.dt_bias, "v": None},
    ),
    (flash_qla.chunk_gated_delta_rule, PREFILL, {"cp_context": object(), "head_first": True}),
    (
        flashinfer.chunk_gated_delta_rule,
        FLAT | {"initial_state": POOL, "output_state": POOL, "state_indices": SLOTS},
        {"cu_seqlens": None, "gate_domain": "exp", "q": X.q, "g": X.g, "output": X.v, "output_state": POOL.mT}
        | {"state_indices": SLOTS.float(), "checkpoint_every_n_tokens": 32, "state_checkpoints": POOL}
        | {"prefix_lens": SLOTS, "batch_invariant": True, "train_states": POOL, "output_state_indices": OFFSETS},
    ),
    (
        flashinfer.gated_delta_rule_decode_pretranspose,
        DECODE | POOLED | {"state": None},
        {"state": POOL, "initial_state_indices": None, "intermediate_states_buffer": POOL[None, :1], "a": X.v},
    ),
    (
        flashinfer.gated_delta_rule_mtp,
        DECODE | POOLED,
        REPLAY
        | {"cache_replayssm": True, "verify_parents": OFFSETS[None], "ssm_state_indices": OFFSETS[None]}
        | {"output_state_indices": SLOTS},
    ),
    (
        sglang.chunk_gated_delta_rule,
        PREFILL | POOLED | {"cu_seqlens": OFFSETS},
        {"head_first": True, "out": X.v, "track_state": POOL, "chunk_offsets": SLOTS, "initial_state_indices": [1]},
    ),
    (
        sglang.fused_sigmoid_gating_delta_rule_update,
        UPDATE,
        REPLAY
        | dict.fromkeys(["ring_indices", "u_states_buffer", "k_states_buffer", "g_states_buffer"], ANY)
        | {"cache_ring": True, "match_cutedsl_decode": True, "retrieve_parent_token": OFFSETS[None], "lower_bound": 1},
    ),
    (
        sglang.fused_recurrent_gated_delta_rule_packed_decode,
        PACKED,
        {"mixed_qkv": PACKED["mixed_qkv"][:, 1:], "out": X.v, "ssm_state_indices": SLOTS, "b": ANY},
    ),
    (
        trtllm.fused_sigmoid_gating_delta_rule_update,
        UPDATE,
        {"softplus_beta": 2.0, "softplus_threshold": 5.0, "initial_state_source": POOL.mT, "A_log": None}
        | {"initial_state_indices": SLOTS[:0], "dt_bias": ANY, "output": X.q, "scale": float("nan")},
    ),
    (vllm.chunk_gated_delta_rule, PREFILL, {"core_attn_out": X.q, "checkpoint_state": POOL, "initial_state": POOL}),
    (
        vllm.fused_sigmoid_gating_delta_rule_update,
        DECODE | {"initial_state": POOL, "ssm_state_indices": OFFSETS[None]},
        {"beta": 0.5, "threshold": 1, "beta_scale": 3.0, "initial_state": None, "ssm_state_indices": SLOTS[None]}
        | {"num_accepted_tokens": 1},
    ),
]


def label(function):
    return f"{function.__module__.split('.')[2]}.{function.__name__}"


@pytest.mark.parametrize(
    ("function", "valid", "name", "value"),
    [
        pytest.param(function, valid, name, value, id=f"{label(function)}-{name}")
        for function, valid, wrong in TABLE
        for name, value in wrong.items()
    ],
)
def test_the_error_names_the_argument(function, valid, name, value):
    assert name in inspect.signature(function).parameters
    before = POOL.clone()
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        function(**valid | {name: value})
    assert_same_bits(POOL, before)


ONCE = {"checkpoint_every_n_tokens": 64, "checkpoint_cu_starts": MODEL.indices([0, 0])}
TRACKED = {"track_state": POOL[:1], "track_chunk_idx": SLOTS, "out": X.v, "output_indices": MODEL.indices([0, 1])}
BUFFERED = {"intermediate_states_buffer": MODEL.states(1, 2), "disable_state_update": False}

# A function, a valid call, and the arguments that it writes.
WRITERS = [
    (flashinfer.chunk_gated_delta_rule, FLAT | {"output": X.v[0], "output_state": POOL[:1]}, "output output_state"),
    (flashinfer.chunk_gated_delta_rule, FLAT | ONCE | {"state_checkpoints": POOL}, "state_checkpoints"),
    (flashinfer.chunk_gated_delta_rule, FLAT | {"batch_invariant": True, "train_states": POOL}, "train_states"),
    (flashinfer.gated_delta_rule_decode, DECODE | {"state": POOL[:1].mT, "output": X.v}, "state output"),
    (flashinfer.gated_delta_rule_decode_pretranspose, DECODE | {"state": POOL[:1]}, "state"),
    (flashinfer.gated_delta_rule_mtp, DECODE | POOLED | BUFFERED, "initial_state intermediate_states_buffer"),
    (
        sglang.chunk_gated_delta_rule,
        PREFILL | POOLED | TRACKED | {"cu_seqlens": OFFSETS},
        "initial_state track_state out",
    ),
    (sglang.fused_sigmoid_gating_delta_rule_update, UPDATE, "initial_state_source"),
    (sglang.fused_recurrent_gated_delta_rule_packed_decode, PACKED, "initial_state out"),
    (trtllm.fused_sigmoid_gating_delta_rule_update, UPDATE | {"output": X.v}, "initial_state_source output"),
    (vllm.chunk_gated_delta_rule, PREFILL | {"core_attn_out": X.v}, "core_attn_out"),
    (
        vllm.chunk_gated_delta_rule,
        PREFILL | {"checkpoint_state": POOL[:1], "checkpoint_offsets": SLOTS},
        "checkpoint_state",
    ),
    (vllm.fused_sigmoid_gating_delta_rule_update, DECODE | {"initial_state": POOL[:1]}, "initial_state"),
]


@pytest.mark.parametrize(
    ("function", "valid", "name"),
    [
        pytest.param(function, valid, name, id=f"{label(function)}-{name}")
        for function, valid, names in WRITERS
        for name in names.split()
    ],
)
def test_an_expanded_tensor_is_not_written(function, valid, name):
    x = valid[name]
    with pytest.raises(ValueError, match=f"^{name} has strides .* memory of its own"):
        function(**valid | {name: x[..., :1].expand_as(x)})


@pytest.mark.parametrize(
    ("function", "valid", "name"),
    [
        (flashinfer.chunk_gated_delta_rule, FLAT | {"state_indices": SLOTS}, "initial_state"),
        (flashinfer.gated_delta_rule_mtp, DECODE | POOLED, "initial_state"),
        (sglang.chunk_gated_delta_rule, PREFILL | POOLED | {"inplace_update": False}, "initial_state"),
        (
            sglang.fused_sigmoid_gating_delta_rule_update,
            UPDATE | {"disable_state_update": True},
            "initial_state_source",
        ),
    ],
)
def test_an_expanded_pool_may_be_read(function, valid, name):
    pool = POOL[:1].expand_as(POOL)
    assert_same_bits(*(function(**valid | {name: x})[0] for x in (pool, pool.contiguous())))


@pytest.mark.parametrize(("function", "valid"), [pytest.param(*row[:2], id=label(row[0])) for row in TABLE])
def test_unknown_keywords_raise(function, valid):
    function(**valid)
    with pytest.raises(TypeError, match="cu_seqlen"):
        function(**valid, cu_seqlen=OFFSETS)
