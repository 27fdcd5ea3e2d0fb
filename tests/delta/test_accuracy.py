"""The forward against the float64 oracle."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import relative_error
from delta.cases import TOLERANCE, Kind, assert_accurate, oracle, run

import isodelta


def repeat_key(x, noise):
    k = x.k[:, :1].float() + noise * torch.randn_like(x.k, dtype=torch.float32)
    return x._replace(k=k.to(x.k.dtype))


def test_oracle_on_a_case_worked_by_hand():
    q, k = torch.tensor([[1.0, 0.0], [1.0, 2.0]]), torch.tensor([[1.0, 0.0], [0.5, 1.0]])
    v, g, beta = torch.tensor([[4.0], [3.0]]), torch.tensor([0.0, math.log(0.5)]), torch.tensor([0.5, 1.0])
    inputs = (x[None, :, None] for x in (q, k, v, g, beta))
    o, state = isodelta.reference.gated_delta_rule(*inputs, scale=1.0, normalize_qk=False, output_final_state=True)
    assert o.flatten().tolist() == pytest.approx([2.0, 7.25])
    assert state.flatten().tolist() == pytest.approx([2.25, 2.5])


@pytest.mark.parametrize("length", [1, 63, 64, 65, 512])
def test_random_input(any_kind, length):
    # With several sequences even one token gives enough outputs for a steady error.
    count = 8 if length == 1 else 2
    offsets = [n * length for n in range(count + 1)]
    assert_accurate(any_kind.tokens(count * length), offsets, any_kind.states(count))


def test_random_input_from_a_zero_state(any_kind):
    assert_accurate(any_kind.tokens(600))


@pytest.mark.parametrize("g", [-0.01, -0.1])
def test_steady_decay(kind, g):
    x = kind.tokens(512, 4, 16)
    assert_accurate(x._replace(g=torch.full_like(x.g, g)))


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("zero_state", [False, True])
def test_repeated_keys(any_kind, noise, zero_state):
    """A power series for the inverse diverges here, and a rounded inverse cancels badly."""
    x = repeat_key(any_kind.tokens(1024), noise).with_gates(0, 1)
    x.beta[..., :2], x.g[..., ::2] = 0.85, -1e-3
    state = None if zero_state else any_kind.states(1)
    (o, final), (exact_o, exact_final) = run(x, None, state), oracle(x, None, state)
    bound = {torch.bfloat16: 0.006, torch.float16: 0.003, torch.float32: 2e-5}[any_kind.dtype]
    # KDA's decayed keys are rounded, so its writes stray from the one key, and no later write takes that back.
    slack = {torch.bfloat16: 5, torch.float16: 1.5}.get(any_kind.dtype, 1) if any_kind.per_channel else 1
    for head in range(4):
        assert relative_error(o[:, :, head], exact_o[:, :, head]) <= slack * bound
    # The state sums a tile's rounded updates, which cancel. FLA's error in bf16 is 0.06 to 0.07.
    assert relative_error(final, exact_final) <= (0.07 if any_kind.dtype == torch.bfloat16 else 4 * bound)


def test_repeated_keys_do_not_drift(kind):
    x = repeat_key(kind.tokens(8192, 2, 2), 0.01).with_gates(-1e-3, 1)
    x.beta[..., 0] = 0.85
    assert_accurate(x, bound=0.006, state_bound=0.07)


def test_repeated_keys_that_overshoot(kind):
    """Errors vary threefold with the key. FLA's error in o is 0.14."""
    assert_accurate(repeat_key(kind.tokens(1024, 6, 6), 0.01).with_gates(0, 1.9), bound=0.08, state_bound=0.25)


def test_one_key_that_overshoots_stays_bounded(kind):
    """If all rows of `update` round alike, their errors add up and some heads diverge."""
    x = repeat_key(kind.tokens(1024, 12, 12), 0).with_gates(0, 1.9)
    (o, _), (exact_o, _) = run(x), oracle(x)
    assert max(relative_error(o[:, :, head], exact_o[:, :, head]) for head in range(12)) < 0.15


@pytest.mark.parametrize("beta", [0.05, 1, 1.9, 2])
def test_any_strength(any_kind, beta):
    x = any_kind.tokens(300)
    # Near 2 a write reflects the state, and so damps no error. In bf16 FLA's error at 1.9 is 1.4 tolerances.
    bound = TOLERANCE[any_kind.dtype] * {1.9: 1.4, 2: 1.6}.get(beta, 1)
    assert_accurate(x._replace(beta=torch.full_like(x.beta, beta)), bound=bound, state_bound=1.5 * bound)


@pytest.mark.parametrize("beta", [1e-6, 1e-4, 1e-2])
def test_tiny_strength(kind, beta):
    """Not in fp16, where such outputs are subnormal."""
    assert_accurate(kind.tokens(300).with_gates(-0.01, beta))


def test_strengths_of_all_sizes_in_one_tile(any_kind):
    x = any_kind.tokens(300)
    assert_accurate(x._replace(beta=10 ** (-6 * torch.rand_like(x.beta))))


def test_zero_strength_and_decay_keep_the_state(any_kind):
    state = any_kind.states(1)
    assert torch.equal(run(any_kind.tokens(130).with_gates(0, 0), None, state)[1], state)


@pytest.mark.parametrize("norm", [1e-3, 1e4, "mixed"])
def test_any_norm(any_kind, norm):
    x = any_kind.tokens(200).with_unit_rows()

    def rescale(rows):
        factor = 10 ** (7 * torch.rand_like(rows[..., :1], dtype=torch.float32) - 3) if norm == "mixed" else norm
        return (rows.float() * factor).to(rows.dtype)

    assert_accurate(x._replace(q=rescale(x.q), k=rescale(x.k)), None, any_kind.states(1))


def test_zero_rows(any_kind):
    x = any_kind.tokens(200)
    x.q[:, ::3], x.k[:, ::5] = 0, 0
    assert_accurate(x, None, any_kind.states(1))


@pytest.mark.parametrize(("q_norm", "scale"), [(1, None), (1e-3, 100.0), (1e3, 1e-3)])
def test_normalisation_off(any_kind, q_norm, scale):
    x = any_kind.tokens(200).with_unit_rows()
    x = x._replace(q=x.q * q_norm, k=x.k * 0.9)
    assert_accurate(x, None, any_kind.states(1), normalize_qk=False, scale=scale)


def test_tiny_queries_with_normalisation_off(kind):
    x = kind.tokens(200).with_unit_rows()
    assert_accurate(x._replace(q=x.q * 1e-8), normalize_qk=False)


def test_long_keys_with_weak_writes(any_kind):
    """Only beta |k|^2 is bounded."""
    x = any_kind.tokens(200).with_unit_rows()
    norm = 8 if any_kind.dtype == torch.float16 else 512
    assert_accurate(x._replace(k=x.k * norm, beta=x.beta / norm**2), normalize_qk=False, scale=1.0)


@pytest.mark.parametrize("scale", [-0.3, 1, 0.0])
def test_scale(kind, scale):
    assert_accurate(kind.tokens(100), None, kind.states(1), scale=scale)


@pytest.mark.parametrize("g", [-6, -30, -math.inf])
def test_strong_decay(any_kind, g):
    """The state is then little but the last token's write, whose roundings have nothing to average with."""
    x, state_bound = any_kind.tokens(129), 1.2 * TOLERANCE[any_kind.dtype]
    assert_accurate(x._replace(g=torch.full_like(x.g, g)), None, any_kind.states(1), state_bound=state_bound)


@pytest.mark.parametrize("g", [-1e8, -math.inf])
def test_weak_gates_survive_resets(any_kind, g):
    x = any_kind.tokens(200)
    x.g[:, :20], x.g[:, 64], x.g[:, 191] = g, g, g
    assert_accurate(x, None, any_kind.states(1))


@pytest.mark.parametrize(("bias", "options"), [(True, {}), (False, {"beta_scale": 2.0, "lower_bound": -5.0})])
def test_fused_gates(kind, bias, options):
    x = kind.tokens(300)
    g, beta = (3 * torch.randn(2, *x.g.shape, device=kind.device)).to(kind.dtype)
    g[:, 5], g[:, 6], beta[:, 7], beta[:, 8] = 200, -200, 200, -200
    rates = torch.tensor([0.01, 0.1, 1, 16], device=kind.device)
    gates = isodelta.Gates(rates.log(), torch.randn_like(rates) - 2 if bias else None, **options)
    assert_accurate(x._replace(g=g, beta=beta), None, kind.states(1), gates=gates, bound=0.005)


def test_fused_gates_are_not_rounded(device):
    """Weak gates act over thousands of tokens, so an error in their last digits grows."""
    kind = Kind(device, torch.float32, 24, 40)
    x = kind.tokens(2048).with_gates(-9.3, -7.3)
    gates = isodelta.Gates(torch.ones(4, device=device), torch.full((4,), 0.123, device=device))
    x = x._replace(g=x.g.bfloat16(), beta=x.beta.bfloat16())
    assert_accurate(x, None, kind.states(1), gates=gates, bound=1e-5)


@pytest.mark.parametrize(
    ("dtype", "key_dim", "value_dim"),
    [
        (torch.bfloat16, 64, 128),
        (torch.bfloat16, 160, 128),
        (torch.bfloat16, 256, 512),
        (torch.bfloat16, 100, 100),
        (torch.bfloat16, 95, 65),
        (torch.bfloat16, 32, 64),
        (torch.float16, 16, 16),
        (torch.float16, 255, 17),
        (torch.float32, 128, 128),
        (torch.float32, 256, 512),
        (torch.float32, 1, 1),
    ],
    ids=str,
)
def test_any_head_size(device, dtype, key_dim, value_dim):
    kind = Kind(device, dtype, key_dim, value_dim)
    assert_accurate(kind.tokens(200), [0, 131, 200], kind.states(2))


@pytest.mark.parametrize(("heads", "v_heads"), [(1, 1), (1, 5), (3, 3), (2, 6)])
def test_any_grouping_of_heads(kind, heads, v_heads):
    assert_accurate(kind.tokens(200, heads, v_heads), [0, 131, 200], kind.states(2, v_heads))


def assert_accurate_at_the_end(x, bound):
    """Random keys overwrite a state: after 4096 tokens under 1e-4 of it is left, so the oracle may start there."""
    o, state = run(x)
    assert o.isfinite().all()
    exact_o, exact_state = oracle(x.cut(-4608, None))
    for head in range(x.v.shape[2]):
        assert relative_error(o[:, -512:, head], exact_o[:, -512:, head]) <= bound
        assert relative_error(state[:, head], exact_state[:, head]) <= bound


@pytest.mark.parametrize("length", [32_769, 40_000, 1_000_000])
def test_long_raw_fp16(fp16_kind, length):
    """Raw Gaussian keys overflow unless they are normalised. Half the heads have g = 0 and beta = 1."""
    if fp16_kind.device.type == "cuda":
        x = fp16_kind.tokens(length, *(2 * [16 if length < 100_000 else 2]))
    else:
        shrink = 1 if length < 100_000 else 8
        x = fp16_kind._replace(key_dim=fp16_kind.key_dim // shrink, value_dim=16).tokens(length, 1, 2)
    x.g[..., 1::2] = -0.05 * F.softplus(torch.randn_like(x.g[..., 1::2]))
    x.g[..., ::2], x.beta[..., ::2] = 0, 1
    assert_accurate_at_the_end(x, 0.0015)


def test_long_bf16(kind):
    x = kind.tokens(20_000, 1, 2)
    x.g[..., 0], x.g[..., 1] = -0.01, -0.1
    assert_accurate_at_the_end(x, TOLERANCE[kind.dtype])
