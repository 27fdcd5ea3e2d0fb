"""Decode and verify on plain pools."""

import math
import random

import pytest
import torch
from compare import assert_same_bits
from compat.inputs import Model, assert_all_same, assert_near, assert_others_unchanged, oracle, ours

import isodelta
from isodelta.compat import fla, flashinfer, sglang, trtllm, vllm


def update(model, x, pool, slots, library=sglang, **options):
    gates = (model.A_log, x.g, model.dt_bias, 1.0, 20.0)
    return library.fused_sigmoid_gating_delta_rule_update(*gates, *x[:3], x.beta, pool, slots, None, True, **options)


def vllm_update(model, x, pool, slots, **options):
    options |= {"initial_state": pool, "ssm_state_indices": slots, "use_qk_l2norm_in_kernel": True}
    return vllm.fused_sigmoid_gating_delta_rule_update(model.A_log, x.g, x.beta, model.dt_bias, *x[:3], **options)


def mtp(model, x, pool, slots, **options):
    return flashinfer.gated_delta_rule_mtp(*x[:3], pool, slots, model.A_log, x.g, model.dt_bias, x.beta, **options)


def packed_decode(library, model, x, pool, slots):
    mixed, out = torch.cat([part.flatten(1) for part in x[:3]], 1), torch.empty_like(x.v)
    gates = (x.g[:, 0], x.beta[:, 0], model.A_log, model.dt_bias)
    scale = model.key_dim**-0.5
    results = library.fused_recurrent_gated_delta_rule_packed_decode(mixed, *gates, scale, pool, out, slots, True)
    assert results[0] is out and results[1] is pool
    return out


def pretransposed(model, x, pool, slots, **options):
    options |= {"initial_state": pool, "initial_state_indices": slots}
    gates = (model.A_log, x.g, model.dt_bias, x.beta)
    return flashinfer.gated_delta_rule_decode_pretranspose(*x[:3], None, *gates, **options)[0]


def trtllm_serving(model, x, pool, slots):
    q, k, v, a, b = x.map(lambda part: part.flatten(0, 1))
    x, offsets = x._make((q[None], k[None], v[None], a, b)), model.offsets([x.v.shape[1]] * len(slots))
    return update(model, x, pool, slots, trtllm, cu_seqlens=offsets).view(len(slots), -1, *v.shape[1:])


DECODES = {
    "trtllm": trtllm_serving,
    "sglang": update,
    "sglang_packed": lambda *arguments: packed_decode(sglang, *arguments),
    "vllm": lambda *arguments: vllm_update(*arguments)[0],
    "vllm_packed": lambda *arguments: packed_decode(vllm, *arguments),
    "flashinfer": pretransposed,
    "flashinfer_mtp": lambda *arguments: mtp(*arguments, disable_state_update=False)[0],
}


def states_after_each(model, x, state):
    """[B, T, HV, V, K]."""
    prefixes = (x.map(lambda part, t=t: part[:, : t + 1]) for t in range(x.v.shape[1]))
    return torch.stack([oracle(prefix, state, gates=model.gates)[1] for prefix in prefixes], 1)


@pytest.mark.parametrize("name", DECODES)
def test_padding_follows_each_library(model, name):
    x, pool = model.logits(1, batch=4), model.states(6)
    live, slots = ([3], [2]) if name.startswith("vllm") else ([1, 3], [0, 2])
    padding = [n for n in range(4) if n not in live]
    for part in x:
        part[padding] = math.nan
    pool[5] = math.nan
    before = pool.clone()
    o = DECODES[name](model, x, pool, model.indices([-1, 0, -1, 2]))
    expected, states = oracle(x.map(lambda part: part[live]), before[slots], gates=model.gates)
    assert_near(o[live], expected)
    assert_near(pool[slots], states)
    assert_same_bits(o[padding], torch.zeros_like(o[padding]))
    assert_others_unchanged(pool, before, slots)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_pool_with_gaps(model, dtype):
    if dtype == torch.bfloat16 and model.dtype == torch.float16:
        pytest.skip("Triton's interpreter gets bf16 wrong")
    x, size = model.logits(3, batch=2), model.states().numel()
    storage = model.randn(4, size + 16384, dtype=dtype)
    before = storage.clone()
    pool = storage[:, :size].view_as(model.states(4))
    expected, states = oracle(x, pool[[3, 1]], gates=model.gates)
    assert_near(update(model, x, pool, model.indices([3, 1], torch.int64)), expected)
    assert_near(pool[[3, 1]], states)
    assert_same_bits(storage[:, size:], before[:, size:])
    assert_others_unchanged(storage, before, [1, 3])


@pytest.mark.parametrize("drafts", [1, 3])
def test_sliced_indices_and_gates_at_every_offset(model, drafts):
    x, start, slots = model.logits(drafts, batch=2), model.states(3), model.indices([2, 0])

    def results(move):
        pool, buffer = start.clone(), model.states(2, drafts).zero_()
        moved = x._replace(g=move(x.g), beta=move(x.beta))
        verified, _ = mtp(model, moved, pool, move(slots), intermediate_states_buffer=buffer)
        return verified, buffer, trtllm_serving(model, moved, pool, move(slots)), pool

    expected = results(torch.clone)
    for offset in range(9):
        assert_all_same(results(lambda t, offset=offset: at_offset(t, offset)), expected)


def at_offset(x, offset):
    return x.new_empty(x.numel() + offset)[offset:].view_as(x).copy_(x)


VIEWS = {
    "offset": lambda x: at_offset(x, 1),
    "every_other": lambda x: torch.stack((x, x), -1)[..., 0],
    "reversed_axes": lambda x: (
        x.permute(*range(x.ndim)) if x.ndim < 2 else x.transpose(0, -1).contiguous().transpose(0, -1)
    ),
    "wider_rows": lambda x: torch.cat((x, x, x), -1)[..., x.shape[-1] : 2 * x.shape[-1]],
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides_do_not_change_bits(model, view):
    x, start, slots, offsets = model.logits(5), model.states(3), model.indices([2, 0]), model.offsets([2, 3])

    def results(move):
        pool, out = move(start.clone()), move(torch.empty_like(x.v))
        assert update(model, x.map(move), pool, move(slots), trtllm, cu_seqlens=move(offsets), output=out) is out
        return out, pool

    assert_all_same(results(VIEWS[view]), results(torch.clone))


def test_bits_depend_on_neither_batch_nor_cuts_nor_other_heads(model):
    chance = random.Random(0)
    for _ in range(3):
        lengths = [chance.randrange(5) for _ in range(chance.randrange(1, 5))] + [2]
        x, start, offsets = model.logits(sum(lengths)), model.states(len(lengths)), model.offsets(lengths)
        pool, stepped = start.clone(), start.clone()
        o = update(model, x, pool, None, cu_seqlens=offsets)
        for t, n in enumerate(n for n, length in enumerate(lengths) for _ in range(length)):
            token = x.map(lambda part, t=t: part[:, t : t + 1])
            assert_same_bits(update(model, token, stepped, model.indices([n])), o[:, t : t + 1])
        assert_same_bits(stepped, pool)

    model.A_log, model.dt_bias = model.A_log[1:], model.dt_bias[1:]
    last_head = update(model, x.map(lambda part: part[:, :, -1:]), start[:, 1:], None, cu_seqlens=offsets)
    assert_all_same((last_head, start[:, 1:]), (o[:, :, 1:], pool[:, 1:]))


def test_empty_sequences_and_rows_outside(model):
    x, pool, offsets = model.logits(45), model.states(3), model.indices([2, 2, 5, 5])
    before = pool.clone()
    o = update(model, x, pool, model.indices([0, 1, 2]), cu_seqlens=offsets)
    assert_near(o, oracle(x, before, offsets, gates=model.gates)[0])
    assert not o[:, :2].any() and not o[:, 5:].any()
    assert_others_unchanged(pool, before, [1])

    after = pool.clone()
    assert not update(model, x, pool, offsets[:0], cu_seqlens=model.indices([0])).any()
    assert update(model, model.logits(1, batch=0), pool, offsets[:0]).numel() == 0
    assert update(model, model.logits(0), pool, offsets[:1]).numel() == 0
    channels_first = model.logits(2).map(lambda part: part.movedim(1, -1).contiguous().movedim(-1, 1)[:, :0])
    assert update(model, channels_first, pool, offsets[:1]).numel() == 0
    assert_same_bits(pool, after)


@pytest.mark.parametrize(("key_dim", "value_dim"), [(1, 1), (96, 20), (256, 9)])
def test_fp32_at_other_head_sizes(device, key_dim, value_dim):
    model = Model(device, torch.float32, key_dim, value_dim, heads=2, v_heads=6)
    x, pool = model.logits(2), model.states(1)
    expected, state = oracle(x, pool, gates=model.gates)
    assert_near(update(model, x, pool, None), expected)
    assert_near(pool, state)


def test_no_pool_is_a_zero_state(model):
    x = model.logits(2, batch=2)
    assert_same_bits(update(model, x, None, None, trtllm), update(model, x, model.states(2).zero_(), None, trtllm))


def test_verify_keeps_each_state_and_freezes_the_pool(model):
    x, pool, slots = model.logits(3, batch=3), model.states(4), model.indices([3, 0, 1])
    buffer = model.states(3, 4)
    before, old = pool.clone(), buffer.clone()
    options = {"intermediate_states_buffer": buffer, "intermediate_state_indices": model.indices([2, -1, 0, 1])}
    o = update(model, x, pool, slots, disable_state_update=True, cache_steps=3, **options)
    expected = states_after_each(model, x, before[slots])
    assert_near(o, oracle(x, before[slots], gates=model.gates)[0])
    assert_near(buffer[[2, 0], :3], expected[[0, 2]])
    assert_all_same((pool, buffer[1], buffer[:, 3]), (before, old[1], old[:, 3]))

    assert_all_same(mtp(model, x, pool, slots, intermediate_states_buffer=buffer[:, :3]), (o, before))
    assert_near(buffer[:, :3], expected)


@pytest.mark.parametrize("library", ["sglang", "flashinfer"])
def test_each_path_of_a_tree_equals_its_chain(model, library):
    x, pool, slots, buffer = model.logits(5, batch=2), model.states(2), model.indices([1, 0]), model.states(2, 5)
    parents = model.indices([[-1, 0, 0, 1, 2], [0, 0, 1, 1, 0]])
    if library == "sglang":
        options = {"disable_state_update": True, "intermediate_state_indices": model.indices([0, 1])}
        options |= {"intermediate_states_buffer": buffer, "retrieve_parent_token": parents}
        with torch.device("meta"):  # the default device must not matter
            o = update(model, x, pool, slots, **options)
    else:
        o, _ = mtp(model, x, pool, slots, intermediate_states_buffer=buffer, verify_parents=parents)
    for n, path in [(0, [0, 1, 3]), (0, [0, 2, 4]), (1, [0, 1, 2]), (1, [0, 1, 3]), (1, [0, 4])]:
        state = pool[slots[n : n + 1]]
        chain = update(model, x.map(lambda part, n=n, path=path: part[n : n + 1, path]), state, None)
        assert_all_same((o[n, path], buffer[n, path[-1]]), (chain[0], state[0]))


def test_vllm_starts_from_the_accepted_draft(model):
    x, pool = model.logits(3, batch=2), model.states(8)
    table, before = model.indices([[1, 2, 3], [6, 0, 4]]), pool.clone()
    flat = x.map(lambda part: part.flatten(0, 1)[None])
    options = {"cu_seqlens": model.offsets([3, 3]), "num_accepted_tokens": model.indices([2, 3])}
    expected = states_after_each(model, x, before[[2, 4]]).flatten(0, 1)

    o, states = vllm_update(model, flat, pool, table, inplace_final_state=False, **options)
    assert_near(o.view_as(x.v), oracle(x, before[[2, 4]], gates=model.gates)[0])
    assert_near(states, expected)
    assert_same_bits(pool, before)

    again, returned = vllm_update(model, flat, pool, table, **options)
    assert returned is pool
    assert_all_same((again, pool[[1, 2, 3, 6, 4]]), (o, states[[0, 1, 2, 3, 5]]))
    assert_others_unchanged(pool, before, [1, 2, 3, 4, 6])


def test_flashinfer_redirects_and_scatters_states(model):
    x, pool, slots = model.logits(2, batch=2), model.states(6), model.indices([0, 0])
    before = pool.clone()
    expected = states_after_each(model, x, before[slots])
    pretransposed(model, x, pool, slots, output_state_indices=model.indices([-1, 1]))
    assert_near(pool[1], expected[1, 1])
    assert_others_unchanged(pool, before, [1])

    out = torch.empty_like(x.v, dtype=torch.float32)
    mtp(
        model, x, pool, slots, ssm_state_indices=model.indices([[2, 3], [5, 4]]), disable_state_update=False, output=out
    )
    assert_near(out, oracle(x, before[slots], gates=model.gates)[0])
    assert_near(pool[[2, 3, 5, 4]], expected.flatten(0, 1))
    assert_same_bits(pool[0], before[0])


def test_flashinfer_states_without_a_pool_in_both_layouts(model):
    x, v_first = model.logits(1, batch=2), model.states(2)
    k_first, gates = v_first.mT.contiguous(), (model.A_log, x.g, model.dt_bias, x.beta)
    expected, states = oracle(x, v_first, gates=model.gates, scale=0.3)
    o, returned = flashinfer.gated_delta_rule_decode(*x[:3], k_first, *gates, 0.3)
    assert returned is k_first
    assert_near(o, expected)
    assert_near(k_first.mT, states)
    assert_all_same(flashinfer.gated_delta_rule_decode_pretranspose(*x[:3], v_first, *gates, 0.3), (o, k_first.mT))


@pytest.mark.parametrize(
    ("key_dim", "value_dim", "dtype", "length"),
    [
        (128, 128, torch.float32, 1),
        (128, 128, torch.bfloat16, 1),
        (128, 128, torch.bfloat16, 3),
        (96, 192, torch.float32, 3),
        (256, 9, torch.float16, 1),
        (16, 512, torch.float32, 1),
    ],
    ids=str,
)
def test_k_first_states_have_the_same_bits_at_other_head_sizes(device, key_dim, value_dim, dtype, length):
    """On a GPU the batch is large enough for the states to be prefetched."""
    model = Model(device, torch.bfloat16, key_dim, value_dim)
    batch = 520 if device.type == "cuda" else 2
    x, v_first = model.logits(length, batch), model.states(batch, dtype=dtype)
    k_first = v_first.mT.contiguous().mT
    assert_all_same((update(model, x, k_first, None), k_first), (update(model, x, v_first, None), v_first))


def test_gate_options(model):
    x, start = model.logits(4), model.states(1)
    gates = isodelta.Gates(model.A_log, model.dt_bias, lower_bound=-5.0)
    assert_near(update(model, x, start.clone(), None, lower_bound=-5.0), oracle(x, start, gates=gates)[0])

    gates = isodelta.Gates(model.A_log, model.dt_bias, beta_scale=2.0)
    assert_near(vllm_update(model, x, start.clone(), None, beta_scale=2.0)[1], oracle(x, start, gates=gates)[1])

    pool, g = start.clone(), -model.A_log.exp() * torch.nn.functional.softplus(x.g.double() + model.dt_bias)
    update(model, x, pool, None, round_beta_to_input_dtype=True)
    assert_near(pool, oracle(x._replace(g=g, beta=x.beta.double().sigmoid().to(model.dtype)), start)[1])


def kda_inputs(model, length, batch):
    """Channels alternate between almost no decay and far more than fp32 can hold."""
    x = model.logits(length, batch)
    model.dt_bias = model.randn(model.v_heads * model.key_dim)
    model.dt_bias[::2] += 1000
    return x._replace(g=model.randn(*x.g.shape, model.key_dim, dtype=model.dtype))


def kda_oracle(*arguments, **options):
    return ours(*arguments, rule=isodelta.reference.kimi_delta_attention, **options)


@pytest.mark.parametrize("bound", [None, -5.0])
def test_kda_in_every_library(model, bound):
    x, start, offsets = kda_inputs(model, 5, 1), model.states(3), model.offsets([3, 2])
    slots, gates = model.indices([2, 1]), isodelta.Gates(model.A_log, model.dt_bias, lower_bound=bound)
    expected, states = kda_oracle(x, start[slots], offsets, gates=gates)

    options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    options |= {"lower_bound": bound, "cu_seqlens": offsets}
    o, final = fla.fused_recurrent_kda(
        *x, model.A_log, model.dt_bias, None, start[slots].mT.contiguous(), True, **options
    )
    assert_near(o, expected)
    assert_near(final.mT, states)

    model.A_log, x, pool = model.A_log.view(1, 1, -1, 1), x._replace(g=x.g.flatten(2)), start.clone()
    served = update(model, x, pool, slots, cu_seqlens=offsets, is_kda=True, lower_bound=bound)
    assert_all_same((served, pool[slots]), (o, final.mT.contiguous()))
    if bound is None:
        assert_all_same(vllm_update(model, x, start, slots, cu_seqlens=offsets, is_kda=True), (o, pool))


def test_kda_decodes_as_it_verifies(model):
    x, pool, buffer = kda_inputs(model, 3, 2), model.states(2), model.states(2, 3)
    o = update(model, x, pool, None, is_kda=True, disable_state_update=True, intermediate_states_buffer=buffer)
    for t in range(3):
        token = update(model, x.map(lambda part, t=t: part[:, t : t + 1]), pool, None, is_kda=True)
        assert_all_same((token[:, 0], pool), (o[:, t], buffer[:, t]))


def test_flas_other_gates_for_each_channel(model):
    x, start = model.tokens(3, batch=2), model.states(2)
    raw = model.randn(*x.g.shape, model.key_dim)
    x = x._replace(g=-torch.nn.functional.softplus(raw))
    options = {"initial_state": start, "output_final_state": True, "state_v_first": True}
    options |= {"use_qk_l2norm_in_kernel": True}
    for results in (
        fla.fused_recurrent_gated_delta_rule(*x[:3], None, x.g, beta=x.beta, **options),
        fla.fused_recurrent_kda(*x, lower_bound=-5.0, **options),
        fla.fused_recurrent_kda(*x._replace(g=raw), use_gate_in_kernel=True, **options),
    ):
        for actual, expected in zip(results, kda_oracle(x, start), strict=True):
            assert_near(actual, expected)


def test_fla_recurrent(model):
    x, start, offsets = model.tokens(5), model.states(3), model.offsets([3, 0, 2])
    x = x._replace(k=torch.nn.functional.normalize(x.k, dim=-1))
    x.g[0, 1] = -math.inf
    initial = start.mT.contiguous()
    options = {"initial_state": initial, "output_final_state": True, "cu_seqlens": offsets}
    o, final = fla.fused_recurrent_gated_delta_rule(*x[:4], beta=x.beta, **options)
    expected, states = oracle(x, start, offsets, normalize_qk=False)
    assert_near(o, expected)
    assert_near(final.mT, states)
    assert_same_bits(initial.mT, start)

    o, final = fla.fused_recurrent_gated_delta_rule(*x[:3])
    assert final is None
    assert_near(o, oracle(x._replace(g=torch.zeros_like(x.g), beta=torch.ones_like(x.g)), normalize_qk=False)[0])


def spoil_slot(model, x, pool):
    return update(model, x, pool, model.indices([1, 9]), cu_seqlens=model.offsets([2, 2]))


def spoil_target(model, x, pool):
    x = x.map(lambda part: part.view(2, 2, *part.shape[2:]))
    return pretransposed(model, x, pool, model.indices([1, 2]), output_state_indices=model.indices([1, 9]))


def spoil_offsets(offsets):
    def call(model, x, pool):
        return update(model, x, pool, model.indices([1, 2, 3][: len(offsets) - 1]), cu_seqlens=model.indices(offsets))

    return call


def spoil_drafts(table, counts=(1, 1)):
    def call(model, x, pool):
        options = {"cu_seqlens": model.offsets([2, 2]), "num_accepted_tokens": model.indices(counts)}
        return vllm_update(model, x, pool, model.indices(table), **options)[0]

    return call


def spoil_tree(parents, rows, lengths=(2, 2)):
    def call(model, x, pool):
        buffer, tree = model.states(2, 2), model.indices([[0, 0], parents])
        options = {"intermediate_state_indices": model.indices(rows), "retrieve_parent_token": tree}
        options |= {"intermediate_states_buffer": buffer, "cu_seqlens": model.offsets(lengths)}
        return update(model, x, pool, model.indices([1, 2]), **options)

    return call


# Each call's first sequence is sound and uses slot 1. The rows from the given one on are at fault.
FAULTS = {
    "slot": (spoil_slot, 2, "is 9; it must be below the number of slots"),
    "target": (spoil_target, 2, "is 9; it must be below the number of slots"),
    "falling_offsets": (spoil_offsets([0, 2, 1, 4]), 2, r"cu_seqlens\[2\] is 1"),
    "offset_past_the_end": (spoil_offsets([0, 2, 2**30]), 2, r"cu_seqlens\[2\]"),
    "none_accepted": (spoil_drafts([[1, 0], [2, 3]], (1, 0)), 2, r"num_accepted_tokens\[1\] is 0"),
    "too_many_accepted": (spoil_drafts([[1, 0], [2, 3]], (1, 3)), 2, r"num_accepted_tokens\[1\] is 3"),
    "draft_slot": (spoil_drafts([[1, 0], [2, 9]]), 2, "is 9; it must be below the number of slots"),
    "later_parent": (spoil_tree([0, 1], [0, 1]), 2, "has parent 1"),
    "tree_without_a_row": (spoil_tree([0, 0], [0, -1]), 2, "needs a row"),
    "buffer_row": (spoil_tree([0, 0], [0, 2]), 2, "is 2; it must be below the number of slots"),
    "too_many_drafts": (spoil_tree([0, 0], [0, 1], (1, 3)), 1, "has 3 tokens"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_checked_faults_raise_and_change_nothing(model, checking, name):
    call, _, message = FAULTS[name]
    pool = model.states(4)
    before = pool.clone()
    with pytest.raises(ValueError, match=message):
        call(model, model.logits(4), pool)
    assert_same_bits(pool, before)


@pytest.mark.parametrize("name", FAULTS)
def test_unchecked_faults_give_nan_and_damage_no_slot(gpu_model, name):
    call, sound, _ = FAULTS[name]
    x, storage = gpu_model.logits(4), gpu_model.states(12)
    before = storage.clone()
    o = call(gpu_model, x, storage[1:5]).view_as(x.v)
    assert_near(o[:, :sound], oracle(x, before[2:3], gates=gpu_model.gates)[0][:, :sound])
    assert o[:, sound:].isnan().all()
    assert_others_unchanged(storage, before, [2])


def test_unchecked_offsets_spoil_fresh_states(gpu_model):
    x = gpu_model.tokens(4)
    options = {"beta": x.beta, "use_qk_l2norm_in_kernel": True, "output_final_state": True}
    o, final = fla.fused_recurrent_gated_delta_rule(*x[:4], cu_seqlens=gpu_model.indices([-1, 2, 4]), **options)
    assert o.isnan().all() and final.isnan().all()


def test_a_slot_written_twice_is_reported(model, checking):
    with pytest.raises(ValueError, match="repeats slot 1"):
        update(model, model.logits(1, batch=2), model.states(2), model.indices([1, 1]))


@pytest.mark.gpu
def test_slots_past_2_to_the_31_elements():
    model = Model(torch.device("cuda"), torch.bfloat16, 128, 128, 16, 32)
    x, start = model.logits(2), model.states(1, dtype=torch.bfloat16)
    pool = torch.zeros(4100, *start.shape[1:], dtype=torch.bfloat16, device="cuda")
    pool[4099] = start[0]
    buffer, options = pool.view(2050, 2, *start.shape[1:]), {"intermediate_state_indices": model.indices([2048])}
    o = update(model, x, pool, model.indices([4099]), intermediate_states_buffer=buffer, **options)
    assert_all_same((o, pool[4099], pool[4097]), (update(model, x, start, None), start[0], start[0]))
    assert pool.flatten(1).any(1).nonzero().flatten().tolist() == [4096, 4097, 4099]


@pytest.mark.gpu
def test_more_than_2_to_the_31_slots(monkeypatch):
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    model, slot = Model(torch.device("cuda"), torch.bfloat16, 1, 1, 1, 1), 2**31 + 5
    x, start = model.logits(2), model.states(1, dtype=torch.bfloat16)
    pool = start.new_zeros(slot + 1, 1, 1, 1)
    pool[slot] = start[0]
    o = update(model, x, pool, model.indices([slot], torch.int64))
    assert_all_same((o, pool[slot]), (update(model, x, start, None), start[0]))


@pytest.mark.gpu
def test_sliced_arguments_cost_one_launch_and_no_copy():
    model = Model(torch.device("cuda"), torch.bfloat16, 128, 128)
    x, pool, offsets = model.logits(2), model.states(6)[::2], at_offset(model.offsets([1, 1]), 1)
    x, slots = x._replace(g=at_offset(x.g[0], 3), beta=at_offset(x.beta[0], 5)), model.indices(range(3))[1:]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        update(model, x, pool, slots, trtllm, cu_seqlens=offsets, output=x.v)
        torch.cuda.synchronize()
    assert [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA] == ["_recur"]


def test_checked_read_of_a_slot_that_another_sequence_writes(model, checking):
    x, pool, slots = model.logits(1, batch=2), model.states(4), model.indices([1, 1])
    with pytest.raises(ValueError, match="sequence 1 starts from slot 1, which sequence 0 writes"):
        pretransposed(model, x, pool, slots, output_state_indices=model.indices([1, 2]))
    options = {"ssm_state_indices": model.indices([[2], [1]]), "disable_state_update": False}
    with pytest.raises(ValueError, match="sequence 0 starts from slot 1, which sequence 1 writes"):
        flashinfer.gated_delta_rule_mtp(*x[:3], pool, slots, model.A_log, x.g, model.dt_bias, x.beta, **options)
    pretransposed(model, x, pool, slots, output_state_indices=model.indices([2, 3]))


def test_autograd_notices_a_pool_that_has_changed(model):
    pool = model.states(2)
    loss = (torch.ones_like(pool, requires_grad=True) * pool).sum()
    pretransposed(model, model.logits(1), pool, model.indices([1]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
