"""Kimi Delta Attention: the gated delta rule's tests on gates with channels, and then what is its own."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits, relative_error
from delta import test_accuracy, test_backward, test_portable, test_pytorch, test_same_bits, test_slots, test_tensors
from delta.cases import TOLERANCE, Kind, assert_accurate, assert_same_results, oracle, run
from delta.conftest import INTERPRETED

import isodelta

SHARED = {
    test_accuracy: """random_input_from_a_zero_state any_strength tiny_strength strengths_of_all_sizes_in_one_tile
        zero_strength_and_decay_keep_the_state any_norm zero_rows normalisation_off long_keys_with_weak_writes scale
        strong_decay weak_gates_survive_resets any_grouping_of_heads repeated_keys repeated_keys_that_overshoot
        one_key_that_overshoots_stays_bounded""",
    test_same_bits: """alone_or_among_others state_layout dtypes_of_equal_values keys_repeated_up_to_the_value_heads
        later_tokens later_tokens_of_other_magnitudes grad_mode cuts_at_multiples_of_64 random_ragged_batches""",
    test_tensors: """any_strides each_input_has_its_own_strides inputs_are_not_modified
        empty_sequences_pass_their_state_on rows_outside_the_offsets_are_zero nan_stays_in_its_head
        nan_stays_in_its_sequence_and_shows_there""",
    test_slots: """pool_with_gaps_is_updated_in_place negative_slot_means_no_request checkpoints strided_output_buffer
        unchecked_slot_past_the_pool unchecked_bad_offsets_end_the_batch""",
    test_pytorch: "cuda_graph_replays_with_other_offsets no_sync",
    test_portable: "windows_do_not_change_bits",
    test_backward: """random_input any_gates_from_a_zero_state resets_and_zero_strengths repeated_keys any_norm
        normalisation_off small_upstream_gradients ragged_batches_have_the_bits_of_each_sequence_alone repeated_runs
        views_and_state_layout nan_stays_in_its_sequence unchecked_bad_offsets autocast cuda_graph""",
}
for module, names in SHARED.items():
    prefix = "test_gradients_" if module is test_backward else "test_"
    globals().update({prefix + name: getattr(module, f"test_{name}") for name in names.split()})


def _kinds(cpu, gpu):
    """The CPU has one arithmetic for all dtypes and sizes, so it gets small ones."""
    if INTERPRETED:
        cpu, gpu = [(torch.float32, 40, 24)], []
    return [
        pytest.param(
            Kind(device, dtype, key_dim, value_dim, per_channel=True),
            id=f"{str(dtype)[6:]}_{key_dim}x{value_dim}-{device.type}",
            marks=[pytest.mark.gpu] * (device.type == "cuda"),
        )
        for device, sizes in ((torch.device("cpu"), cpu), (torch.device("cuda", 0), gpu))
        for dtype, key_dim, value_dim in sizes
    ]


ONE_PER_PATH = [(torch.bfloat16, 128, 128), (torch.bfloat16, 80, 72)]


@pytest.fixture(
    params=_kinds([(torch.float32, 24, 40)], [*ONE_PER_PATH, (torch.float16, 128, 128), (torch.float32, 24, 40)])
)
def any_kind(request):
    return request.param


@pytest.fixture(params=_kinds([(torch.bfloat16, 24, 40)], ONE_PER_PATH))
def kind(request):
    return request.param


@pytest.fixture(params=_kinds([], ONE_PER_PATH))
def gpu_kind(request, monkeypatch):
    monkeypatch.delenv("ISODELTA_CHECK", raising=False)
    return request.param


def test_oracle_on_a_case_worked_by_hand():
    q, k = torch.tensor([[1.0, 0.0], [1.0, 2.0]]), torch.tensor([[1.0, 1.0], [0.5, 1.0]])
    v, g = torch.tensor([[4.0], [3.0]]), torch.tensor([[0.0, 0.0], [math.log(0.5), -math.inf]])
    inputs = (x[None, :, None] for x in (q, k, v, g, torch.tensor([0.5, 1.0])))
    options = {"scale": 1.0, "normalize_qk": False, "output_final_state": True}
    o, state = isodelta.reference.kimi_delta_attention(*inputs, **options)
    assert o.flatten().tolist() == pytest.approx([2.0, 7.25])
    assert state.flatten().tolist() == pytest.approx([2.25, 2.5])


def test_equal_channels_give_the_gated_delta_rule(kind):
    x = kind.tokens(150)
    g = x.g[..., :1].expand_as(x.g)
    for actual, expected in zip(run(x._replace(g=g)), oracle(x._replace(g=g[..., 0])), strict=True):
        assert relative_error(actual, expected) <= TOLERANCE[kind.dtype]


def test_a_tile_and_a_bit(any_kind):
    """Small enough for the interpreter."""
    arguments = (any_kind.tokens(85, 1, 1), [3, 85], any_kind.states(1, 1))
    assert_accurate(*arguments)
    test_backward.assert_accurate(*arguments, slack=1.2)


def hard_gates(x, pattern):
    g = torch.zeros_like(x.g)
    if pattern == "alternating":
        g[..., ::2] = -30
    elif pattern == "all sizes":
        g = -(10 ** (10 * torch.rand_like(g[:, :1]) - 7)) * torch.rand_like(g)
    else:
        g = x.g.masked_fill(torch.rand_like(g) < 0.03, -math.inf)
    return x._replace(g=g)


@pytest.mark.parametrize("pattern", ["alternating", "all sizes", "resets"])
def test_any_gates(any_kind, pattern):
    x, state = hard_gates(any_kind.tokens(129), pattern), any_kind.states(1)
    assert_accurate(x, None, state)
    test_backward.assert_accurate(x, None, state)


def test_weak_gates_add_up(any_kind):
    """With nothing written the state only decays, by gates below fp16's normal range."""
    x, state = any_kind.tokens(4096, 1, 1).with_gates(-1e-7, 0), any_kind.states(1, 1)
    lost = 1 - (run(x, None, state)[1].double() / state).mean().item()
    assert lost == pytest.approx(4096e-7, rel=0.02)


@pytest.mark.parametrize("cut", [1, 2, 7, 16, 24, 32, 49, 63, 97])
def test_later_gates(any_kind, cut):
    x, state = any_kind.tokens(128), any_kind.states(1)
    g = torch.cat((x.g[:, :cut], hard_gates(x, "all sizes").g[:, cut:]), 1)
    assert_same_bits(run(x._replace(g=g), None, state)[0][:, :cut], run(x, None, state)[0][:, :cut])


def logits(kind, length):
    x = kind.tokens(length)
    x = x._replace(g=(3 * torch.randn_like(x.g)).to(kind.dtype), beta=torch.randn_like(x.beta).to(kind.dtype))
    a_log = torch.tensor([0.01, 0.1, 1, 16], device=kind.device).log()
    return x, (a_log, torch.randn(4 * kind.key_dim, device=kind.device) - 2)


@pytest.mark.parametrize("options", [{}, {"beta_scale": 2.0, "lower_bound": -5.0}], ids=["softplus", "bounded"])
def test_fused_gates(kind, options):
    (x, parameters), state = logits(kind, 150), kind.states(2)
    x.g[:, 5], x.g[:, 6] = 200, -200
    assert_accurate(x, [0, 70, 150], state, gates=isodelta.Gates(*parameters, **options))
    test_backward.assert_accurate(x, [0, 70, 150], state, slack=3, gates=(parameters, options))


def test_forms_of_the_bias_and_other_heads(kind):
    x, (a_log, bias) = logits(kind, 100)
    o, final = run(x, gates=isodelta.Gates(a_log, bias))
    rows = bias.view(4, -1).T.contiguous().T
    assert_same_results(run(x, gates=isodelta.Gates(a_log, rows)), (o, final))
    shard = x._replace(q=x.q[:, :, 1:], k=x.k[:, :, 1:], v=x.v[:, :, 3:], g=x.g[:, :, 3:], beta=x.beta[:, :, 3:])
    assert_same_results(run(shard, gates=isodelta.Gates(a_log[3:], rows[3:])), (o[:, :, 3:], final[:, 3:]))


@pytest.mark.parametrize("steady", [False, True])
def test_gate_gradients_under_strong_decay(any_kind, steady):
    """Here dg is tiny, and a difference of running sums would lose it."""
    x = any_kind.tokens(150)
    x = x._replace(g=torch.full_like(x.g, -30) if steady else -16 * F.softplus(torch.randn_like(x.g) + 1))
    ours, exact = test_backward.both(x, None, any_kind.states(1) * 0)
    assert not ours[3][:, 0].any()
    for head in range(4):
        assert relative_error(ours[3][:, :, head], exact[3][:, :, head]) <= 0.02


def test_gradients_of_padding(kind):
    x, state = kind.tokens(128), kind.states(2)
    for t in x:
        t[:, :9], t[:, 100:] = torch.nan, torch.nan
    for gradient in test_backward.gradients(x, [9, 50, 100], state, test_backward.upstream(x, state))[:5]:
        assert gradient.isfinite().all() and not gradient[:, :9].any() and not gradient[:, 100:].any()


@pytest.mark.parametrize(
    ("dtype", "key_dim", "value_dim"),
    [
        *((torch.bfloat16, *sizes) for sizes in ((256, 512), (95, 65), (64, 64), (32, 128), (32, 48), (16, 16))),
        *((torch.float16, *sizes) for sizes in ((96, 64), (16, 16))),
        (torch.float32, 3, 1),
    ],
    ids=str,
)
def test_any_head_size(device, dtype, key_dim, value_dim):
    kind = Kind(device, dtype, key_dim, value_dim, per_channel=True)
    arguments = (kind.tokens(100, 1, 1), [0, 30, 100], kind.states(2, 1))
    assert_accurate(*arguments)
    test_backward.assert_accurate(*arguments, slack=1.2)


@pytest.mark.parametrize(("batch", "length"), [(2, 0), (0, 9)])
def test_no_tokens(kind, batch, length):
    x, state = kind.tokens(length, batch=batch).map(torch.Tensor.requires_grad_), kind.states(batch)
    o, final = isodelta.kimi_delta_attention(*x, initial_state=state, output_final_state=True)
    assert_same_results((o, final), (x.v, state))
    assert torch.autograd.grad(o.sum(), x.g)[0].shape == x.g.shape


def test_compiled(kind):
    (x, parameters), state = logits(kind, 100), kind.states(2)
    arguments = (x, [0, 30, 100], state, test_backward.upstream(x, state))
    compiled = torch.compile(isodelta.kimi_delta_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    actual = test_backward.gradients(*arguments, compiled, gates=(parameters, {}))
    torch.compiler.reset()
    assert_same_results(actual, test_backward.gradients(*arguments, gates=(parameters, {})))


def test_errors(device, checking):
    x = Kind(device, torch.float32, 24, 40, per_channel=True).tokens(9)
    with pytest.raises(ValueError, match=r"g has shape \[1, 9, 4\]; it must be \[B, T, HV, K\]"):
        isodelta.kimi_delta_attention(*x._replace(g=x.beta))
    with pytest.raises(ValueError, match=r"g has shape \[1, 9, 4, 24\]; it must be \[B, T, HV\]"):
        isodelta.gated_delta_rule(*x)
    with pytest.raises(ValueError, match=r"dt_bias has shape \[4\]; it must be \[HV \* K\] = \[96\]"):
        isodelta.kimi_delta_attention(*x, gates=isodelta.Gates(x.beta[0, 0], x.beta[0, 0]))
    x.g[0, 8, 3, 23] = 0.5
    with pytest.raises(ValueError, match=r"g holds 0\.5"):
        isodelta.kimi_delta_attention(*x)
