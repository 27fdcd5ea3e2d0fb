"""The prefill adapters hold no arithmetic, so each must give the bits of `gated_delta_rule`."""

import math

import pytest
import torch
from compare import assert_same_bits
from compat.inputs import assert_all_same, assert_near, assert_others_unchanged, oracle, ours

import isodelta
from isodelta.compat import fla, flash_qla, flashinfer, sglang, vllm

LENGTHS = [130, 0, 64, 5]
CHUNKS = [(0, 0), (0, 64), (0, 128), (2, 0), (3, 0)]  # sequence, and tokens before the chunk
NORMALIZED = {"use_qk_l2norm_in_kernel": True}


@pytest.fixture
def packed(model):
    """Tokens, initial states and offsets."""
    return model.tokens(sum(LENGTHS)), model.states(len(LENGTHS)), model.offsets(LENGTHS)


def state_after(packed, n, count, run=ours, **options):
    x, states, offsets = packed
    start = int(offsets[n])
    return run(x.map(lambda part: part[:, start : start + count]), states[n : n + 1], **options)[1][0]


def entering_states(packed):
    return torch.stack([state_after(packed, *chunk) for chunk in CHUNKS])


def infer(x, offsets, **options):
    options = {"gate_domain": "log"} | NORMALIZED | options
    return flashinfer.chunk_gated_delta_rule(*x.map(lambda part: part[0]), cu_seqlens=offsets, **options)


@pytest.mark.parametrize("library", [fla, flash_qla], ids=["fla", "flash_qla"])
def test_first_nine_arguments_by_position(packed, library):
    x, states, offsets = packed
    o, final = library.chunk_gated_delta_rule(*x, 0.2, states.mT, True, True, cu_seqlens=offsets)
    assert_all_same((o, final.mT), ours(x, states, offsets, scale=0.2))
    results = library.chunk_gated_delta_rule(*x, 0.2, states, True, True, cu_seqlens=offsets, state_v_first=True)
    assert_all_same(results, (o, final.mT))


@pytest.mark.parametrize("library", [fla, flash_qla, sglang, vllm], ids=["fla", "flash_qla", "sglang", "vllm"])
def test_by_default_nothing_is_normalised_and_no_state_returned(model, library):
    x = model.tokens(70, batch=2)
    x = x._replace(k=x.k / 16)
    o, final, *_ = library.chunk_gated_delta_rule(*x)
    assert final is None
    assert_same_bits(o, ours(x, normalize_qk=False)[0])


def test_scheduling_options_change_nothing(model):
    x, offsets = model.tokens(70), model.offsets([70])
    expected, _ = ours(x)
    options = {"cu_seqlens": offsets, "cu_seqlens_cpu": offsets.cpu(), "use_graph": True, "max_num_seqs": 1}
    results = (
        fla.chunk_gated_delta_rule(*x, chunk_size=16, disable_recompute=True, **options, **NORMALIZED)[0],
        flash_qla.chunk_gated_delta_rule(*x, force_intra_cp=True, enable_fwd_cp_cache=False, **NORMALIZED)[0],
        infer(x, offsets, use_cp=True, backend="cudnn", max_seqlen=70, cu_seqlens_cpu=[0, 70], scale=0.0)[None],
        infer(x, offsets, batch_invariant=True)[None],
    )
    assert_all_same(results, [expected] * 4)


def test_fla_fuses_either_gate_or_both(model):
    x, gate = model.logits(70), {"use_gate_in_kernel": True, "A_log": model.A_log, "dt_bias": model.dt_bias}
    doubled = {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    o, _ = fla.chunk_gated_delta_rule(*x, **gate, **doubled, **NORMALIZED)
    assert_same_bits(o, ours(x, gates=isodelta.Gates(model.A_log, model.dt_bias, beta_scale=2.0))[0])

    g = -model.A_log.exp() * torch.nn.functional.softplus(x.g.float() + model.dt_bias)
    beta, (expected, _) = x.beta.float().sigmoid(), oracle(x, gates=model.gates)
    assert_near(fla.chunk_gated_delta_rule(*x[:4], beta, **gate, **NORMALIZED)[0], expected)
    assert_near(
        fla.chunk_gated_delta_rule(*x[:3], g, x.beta, use_beta_sigmoid_in_kernel=True, **NORMALIZED)[0], expected
    )


@pytest.mark.parametrize("hint", ["none", "cu_seqlens_cpu", "chunk_indices"])
@torch.no_grad()
def test_fla_intermediate_states(model, packed, hint):
    x, states, offsets = packed
    hints = {"cu_seqlens_cpu": offsets.cpu(), "chunk_indices": model.indices([(n, t // 64) for n, t in CHUNKS])}
    options = {"cu_seqlens": offsets, "return_intermediate_states": True} | (
        {hint: hints[hint]} if hint in hints else {}
    )
    o, final, h = fla.chunk_gated_delta_rule(*x, None, states, True, True, transpose_state_layout=True, **options)
    assert h.shape[:2] == (1, 7 if hint == "none" else 5)
    assert_all_same((o, final, h[0, :5]), (*ours(x, states, offsets), entering_states(packed).to(model.dtype)))


@torch.no_grad()
def test_fla_intermediate_states_of_a_dense_batch(model):
    x = model.tokens(100, batch=3)
    _, _, h = fla.chunk_gated_delta_rule(*x, return_intermediate_states=True, **NORMALIZED)
    second = ours(x.map(lambda part: part[:, :64]))[1].mT.to(model.dtype)
    assert_same_bits(h, torch.stack((torch.zeros_like(second), second), 1))


@torch.no_grad()
def test_fla_intermediate_states_follow_autocast(model):
    x = model.tokens(70).map(torch.Tensor.float)
    with torch.autocast(model.device.type, torch.bfloat16):
        o, _, _ = fla.chunk_gated_delta_rule(*x, return_intermediate_states=True, **NORMALIZED)
        assert_same_bits(o, ours(x)[0])


def test_vllm_output_buffer_and_checkpoints(model, packed):
    x, states, offsets = packed
    buffer, checkpoints = model.randn(x.v.numel() + 7, dtype=model.dtype), model.states(4)
    tail, before = buffer[-7:].clone(), checkpoints.clone()
    for positions, written in ([128, 0, 64, 64], [0]), ([65, 64, 0, 0], []):
        options = {"checkpoint_state": checkpoints, "checkpoint_offsets": model.indices(positions)}
        results = vllm.chunk_gated_delta_rule(*x, None, states, True, offsets, None, None, True, buffer, **options)
        assert_all_same(results, ours(x, states, offsets))
        assert_all_same((buffer[:-7], buffer[-7:]), (results[0].flatten(), tail))
        assert_same_bits(checkpoints[0], state_after(packed, 0, 128))
        assert_others_unchanged(checkpoints, before, written)
        before = checkpoints.clone()


def test_sglang_updates_its_pool_and_tracks_a_chunk(model, packed):
    x, states, offsets = packed
    pool, slots, track = model.states(6, 2)[:, 0], model.indices([9, 4, 0, -1, 2])[1:], model.states(4)
    pool[[4, 0, 2]] = states[[0, 1, 3]]
    before, old_track = pool.clone(), track.clone()
    expected, finals = ours(x, states, offsets)
    expected[:, 130:194] = 0
    entering = entering_states(packed)
    for part in x:
        part[:, 130:194] = math.nan

    o, none, h = sglang.chunk_gated_delta_rule(*x, None, pool, slots, offsets, inplace_update=False, **NORMALIZED)
    assert none is None and h.shape[:2] == (1, 7)
    assert_all_same((o, pool, h[0, [0, 1, 2, 4]]), (expected, before, entering[[0, 1, 2, 4]].to(model.dtype)))

    options = {"chunk_indices": model.indices([[0, 0]] * 9), "chunk_offsets": model.indices([1, 4, 4, 8, 9])}
    options |= {"track_state": track, "track_chunk_idx": model.indices([2, 0, 0, 1])}
    o, _, h = sglang.chunk_gated_delta_rule(*x, None, pool, slots, offsets, **options, **NORMALIZED)
    assert_all_same((o, pool[[4, 0, 2]], track[0]), (expected, finals[[0, 1, 3]], entering[2]))
    assert_same_bits(h[0, [1, 2, 3, 8]], entering[[0, 1, 2, 4]].to(model.dtype))
    assert_others_unchanged(pool, before, [4, 2])
    assert_others_unchanged(track, old_track, [0])


def test_sglang_places_each_token(model):
    x, offsets, places = model.tokens(5), model.indices([1, 3, 4]), model.indices([0, 6, 2, 4, 4])
    out = model.tokens(8).v
    before = out.clone()
    assert sglang.chunk_gated_delta_rule(*x, cu_seqlens=offsets, out=out, output_indices=places, **NORMALIZED)[0] is out
    assert_same_bits(out[:, [6, 2, 4]], ours(x, None, offsets)[0][:, 1:4])
    assert_others_unchanged(out[0], before[0], [6, 2, 4])


def test_flashinfer_gates_are_linear_by_default(packed):
    x, states, offsets = packed
    x.g[0, 7] = -math.inf
    q, k, v, g, beta = x.map(lambda part: part[0])
    o, final = flashinfer.chunk_gated_delta_rule(q, k, v, g.exp(), beta, None, states, True, offsets, True)
    expected = oracle(x, states, offsets)
    assert_near(o[None], expected[0])
    assert_near(final, expected[1], v.dtype)
    ones = x._replace(g=torch.zeros_like(x.g), beta=torch.ones_like(x.beta))
    o = flashinfer.chunk_gated_delta_rule(q, k, v, cu_seqlens=offsets, **NORMALIZED)
    assert_same_bits(o[None], ours(ones, None, offsets)[0])


def test_the_other_librarys_gate_convention_is_reported(model, checking):
    x, offsets = model.tokens(64), model.offsets([64])
    with pytest.raises(ValueError, match="linear decay"):
        infer(x._replace(g=torch.full_like(x.g, -0.5)), offsets, gate_domain="linear")
    for library in (fla, flash_qla, sglang, vllm):
        with pytest.raises(ValueError, match="log decay"):
            library.chunk_gated_delta_rule(*x._replace(g=torch.full_like(x.g, 0.6)))


def test_flashinfer_with_more_query_heads_than_value_heads(model):
    x = model.tokens(20)
    x = x._replace(q=torch.cat((x.q, -2 * x.k), 2), v=x.v[:, :, :1])
    repeated = x._replace(k=x.k.expand_as(x.q), v=x.v.expand(-1, -1, 2, -1))
    assert_same_bits(infer(x, model.offsets([20]))[None], ours(repeated)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_flashinfer_pool_in_place(model, packed, dtype):
    x, _, offsets = packed
    pool, slots, out = model.states(8, dtype=dtype), model.indices([4, 1, -1, 0]), torch.empty_like(x.v[0])
    before = pool.clone()
    packed = x, pool.float()[[4, 1, 0, 0]], offsets
    expected, finals = ours(*packed)
    expected[:, 130:194] = 0
    options = {"state_checkpoints": pool, "checkpoint_cu_starts": model.indices([0, 2, 2, 3])}
    options |= {"checkpoint_state_indices": model.indices([-1, 6, 7]), "checkpoint_every_n_tokens": 64}
    options |= {"initial_state": pool, "output_state": pool, "state_indices": slots, "output_final_state": True}
    results = infer(x, offsets, output=out, **options)
    assert results[0] is out and results[1] is pool
    assert_all_same((out[None], pool[4], pool[0]), (expected, finals[0].to(dtype), finals[3].to(dtype)))
    assert_same_bits(pool[6], state_after(packed, 0, 128).to(dtype))
    assert_others_unchanged(pool.float(), before.float(), [4, 0, 6])


def test_flashinfer_fp8_states_saturate(model):
    x, final = model.tokens(3), model.states(1, dtype=torch.float8_e4m3fn)
    x = x._replace(v=x.v * 30000)
    infer(x, model.offsets([3]), output_state=final, output_final_state=True)
    assert final.float().abs().max() == 448


def test_flashinfer_separate_read_and_write_slots(model, packed):
    x, _, offsets = packed
    pool = model.states(6)
    before, states = pool.clone(), pool[[0, 0, 0, 0]]
    states[2] = 0
    slots = {"state_indices": model.indices([0, 0, -1, 0]), "output_state_indices": model.indices([1, 2, 3, -1])}
    o, _ = infer(x, offsets, initial_state=pool, output_state=pool, output_final_state=True, **slots)
    expected, finals = ours(x, states, offsets)
    assert_all_same((o[None], pool[[1, 3]]), (expected, finals[[0, 2]]))
    assert_others_unchanged(pool, before, [1, 3])


@pytest.mark.parametrize(
    ("every", "starts", "positions"),
    [(64, [0, 2, 2, 3, 3], [(0, 64), (0, 128), (2, 64)]), (128, [0, 1, 1, 1, 1], [(0, 128)])],
)
def test_flashinfer_checkpoints(model, packed, every, starts, positions):
    x, states, offsets = packed
    checkpoints = torch.empty_like(model.states(len(positions)))
    options = {"state_checkpoints": checkpoints, "checkpoint_cu_starts": model.indices(starts, torch.int64)}
    infer(x, offsets, initial_state=states, checkpoint_every_n_tokens=every, **options)
    assert_all_same(checkpoints, [state_after(packed, *position) for position in positions])


@pytest.mark.parametrize("fused", [False, True])
def test_flashinfer_checkpoints_at_absolute_positions(model, packed, fused):
    x, states, offsets = packed
    options, gates = {}, {"gates": model.gates} if fused else {}
    if fused:
        x = model.logits(sum(LENGTHS))
        options = {"use_gate_in_kernel": True, "A_log": model.A_log, "dt_bias": model.dt_bias, "beta_is_logit": True}
    checkpoints, positions = torch.empty_like(model.states(4)), [(0, 1), (0, 129), (2, 64), (3, 5)]
    options |= {"state_checkpoints": checkpoints, "checkpoint_cu_starts": model.indices([0, 2, 2, 3, 4])}
    options |= {"prefix_lens": model.indices([127, 128, 192, 251]), "checkpoint_every_n_tokens": 128}
    o, final = infer(x, offsets, initial_state=states, output_final_state=True, **options)
    expected = oracle(x, states, offsets, **gates)
    assert_near(o[None], expected[0])
    assert_near(final, expected[1], model.dtype)
    for checkpoint, position in zip(checkpoints, positions, strict=True):
        assert_near(checkpoint, state_after((x, states, offsets), *position, oracle, **gates), model.dtype)


def test_flashinfer_train_states(model, packed):
    x, states, offsets = packed
    kept = torch.empty_like(model.states(len(CHUNKS)))
    infer(x, offsets, batch_invariant=True, train_states=kept)
    assert_same_bits(kept, entering_states((x, torch.zeros_like(states), offsets)))


@pytest.mark.parametrize("offsets", [[0], [0, 0]], ids=str)
def test_no_tokens(model, offsets):
    x, states, offsets = model.tokens(0), model.states(len(offsets) - 1), model.indices(offsets)
    before = states.clone()
    o, _, h = sglang.chunk_gated_delta_rule(*x, None, states, None, offsets)
    assert o.numel() == h.numel() == 0
    assert_same_bits(infer(x, offsets, initial_state=states, output_final_state=True)[1], before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_checked_slot_past_the_pool(model, checking, dtype):
    pool = model.states(3, dtype=dtype)
    with pytest.raises(ValueError, match="is 7; it must be below the number of slots, 3"):
        infer(
            model.tokens(4), model.offsets([4]), initial_state=pool, output_state=pool, state_indices=model.indices([7])
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_unchecked_slot_past_the_pool(gpu_model, dtype):
    x, offsets, pool = gpu_model.tokens(4), gpu_model.offsets([2, 2]), gpu_model.states(3, dtype=dtype)
    before = pool.float().clone()
    o = infer(x, offsets, initial_state=pool, output_state=pool, state_indices=gpu_model.indices([7, 1]))
    assert o[:2].isnan().all() and o[2:].isfinite().all()
    assert_others_unchanged(pool.float(), before, [1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("pages", "message"),
    [([0, 1, 3], "row 3; it must be below the number of rows, 3"), ([0, 1, 1], "row 1; it must not be another")],
)
def test_checked_checkpoint_without_a_row_of_its_own(model, packed, checking, dtype, pages, message):
    x, states, offsets = packed
    kept, before = model.states(3, dtype=dtype), states.clone()
    options = {"state_checkpoints": kept, "checkpoint_state_indices": model.indices(pages)}
    options |= {"checkpoint_cu_starts": model.indices([0, 2, 2, 3]), "checkpoint_every_n_tokens": 64}
    options |= {"initial_state": states, "output_state": states}
    with pytest.raises(ValueError, match=f"sequence 2's checkpoint at token 64 goes to {message}"):
        infer(x, offsets, **options)
    assert_same_bits(states, before)
    infer(x, offsets, state_indices=model.indices([0, 1, -1, 3]), **options)  # padding has no checkpoints


def test_checked_buffer_too_short_for_the_chunks(model, packed, checking):
    x, _, offsets = packed
    message = "sequence 3's checkpoint at token 0 goes to row 4"
    with pytest.raises(ValueError, match=message):
        infer(x, offsets, batch_invariant=True, train_states=model.states(4))
    with pytest.raises(ValueError, match=message):
        sglang.chunk_gated_delta_rule(*x, cu_seqlens=offsets, chunk_indices=model.indices(CHUNKS[:4]), **NORMALIZED)


@pytest.mark.parametrize("offsets", [[0, 3, 9], [0, 5, 3], [-1, 3, 5]], ids=str)
def test_checked_offsets_are_reported_as_given(model, checking, offsets):
    x, offsets = model.tokens(5), model.indices(offsets)
    with pytest.raises(ValueError, match="cu_seqlens") as expected:
        ours(x, None, offsets)
    options = {"state_checkpoints": model.states(2), "checkpoint_cu_starts": model.indices([0, 1, 2])}
    for call in (
        lambda: infer(x, offsets, prefix_lens=model.indices([3, 4]), checkpoint_every_n_tokens=64, **options),
        lambda: flash_qla.chunk_gated_delta_rule_bwd(*x, model.randn(*x.g.shape, 64), x.v, cu_seqlens=offsets),
    ):
        with pytest.raises(ValueError) as error:
            call()
        assert str(error.value) == str(expected.value)
