"""FlashQLA's low-level forward and backward."""

import itertools

import pytest
import torch
from compare import assert_same_bits, relative_error
from compat.inputs import BOUNDS, assert_all_same, oracle, ours

from isodelta.compat import fla, flash_qla


@pytest.fixture(params=[None, [2, 132, 132, 196, 201]], ids=["dense", "packed"])
def problem(request, model):
    """Tokens with keys of about unit length, V-first states and offsets."""
    model.heads, model.v_heads = 2, 4
    x = model.tokens(205) if request.param else model.tokens(70, batch=2)
    x.g[:, 66] = -torch.inf
    offsets = request.param and model.indices(request.param)
    return x._replace(k=x.k * model.key_dim**-0.5), model.states(4 if request.param else 2), offsets


def test_forward(problem):
    x, states, offsets = problem
    options = {"initial_state": states, "cu_seqlens": offsets, "state_v_first": True}
    sums, inverses, o, h, final, cache = flash_qla.chunk_gated_delta_rule_fwd(*x, output_h=True, **options)
    assert_all_same((o, final), ours(x, states, offsets, normalize_qk=False))
    with torch.no_grad():
        assert_same_bits(h[:, :2], fla.chunk_gated_delta_rule(*x, return_intermediate_states=True, **options)[2][:, :2])
    assert (sums.dtype, inverses.dtype, cache) == (torch.float32, x.k.dtype, None)
    assert flash_qla.chunk_gated_delta_rule_fwd(*x, output_final_state=False, **options)[3:5] == (None, None)

    expected_sums, expected = torch.zeros_like(sums), torch.zeros_like(inverses, dtype=torch.float64)
    for first, last in itertools.pairwise([0, 70] if offsets is None else offsets.tolist()):
        for start in range(first, last, 64):
            end = min(start + 64, last)
            expected_sums[:, start:end] = x.g[:, start:end].clamp(min=-128).cumsum(1)
            k = x.k[:, start:end].double().repeat_interleave(2, 2)
            lower = torch.einsum("bihc,bjhc,bih->bhij", k, k, x.beta[:, start:end].double()).tril(-1)
            system = lower.cpu() + torch.eye(end - start)
            expected[:, start:end, :, : end - start] = system.inverse().transpose(1, 2)
    torch.testing.assert_close(sums, expected_sums)
    assert relative_error(inverses, expected) < 0.002


def test_backward(problem):
    x, states, offsets = problem
    seeds = torch.randn_like(x.v), torch.randn_like(states)
    leaves = [t.double().requires_grad_() for t in (*x, states)]
    results = oracle(leaves[:5], leaves[5], offsets, normalize_qk=False, scale=0.3)
    expected = torch.autograd.grad(results, leaves, [seed.double() for seed in seeds])

    options = {"scale": 0.3, "initial_state": states, "cu_seqlens": offsets, "state_v_first": True}
    sums, inverses, *_ = flash_qla.chunk_gated_delta_rule_fwd(*x, **options)
    d_q, d_k, d_v, d_beta, d_g, d_state = flash_qla.chunk_gated_delta_rule_bwd(
        *x[:3], sums, x.beta, inverses, *seeds, **options
    )
    for actual, exact, like in zip((d_q, d_k, d_v, d_g, d_beta, d_state), expected, (*x, states), strict=True):
        assert actual.dtype == like.dtype
        assert relative_error(actual, exact) < 2 * BOUNDS[x.v.dtype]


def test_repeated_calls_agree(problem):
    """The later ones are replayed, into memory that held NaN."""
    x, states, offsets = problem
    options, results = {"initial_state": states, "cu_seqlens": offsets, "state_v_first": True}, []
    for _ in range(4):
        sums, inverses, o, _, final, _ = flash_qla.chunk_gated_delta_rule_fwd(*x, **options)
        grads = flash_qla.chunk_gated_delta_rule_bwd(*x[:3], sums, x.beta, inverses, o, final, **options)
        made = (
            sums,
            inverses,
            o,
            final,
            *grads,
            *flash_qla.chunk_gated_delta_rule(*x, None, states, True, True, offsets, state_v_first=True),
        )
        results.append([y.clone() for y in made])
        for y in made:
            y.fill_(torch.nan)
    assert_all_same(results[-1], results[0])


def test_no_state_and_bad_input(model):
    x = model.tokens(5)
    sums, inverses, o, *_ = flash_qla.chunk_gated_delta_rule_fwd(*x._replace(k=x.k / 16))
    arguments = *x[:3], sums, x.beta
    assert flash_qla.chunk_gated_delta_rule_bwd(*arguments, inverses, o)[5] is None
    with pytest.raises(ValueError, match="A has shape"):
        flash_qla.chunk_gated_delta_rule_bwd(*arguments, inverses[..., :32], o)
    with pytest.raises(ValueError, match="do has shape"):
        flash_qla.chunk_gated_delta_rule_bwd(*arguments, inverses, o[:, :4])
    with pytest.raises(ValueError, match="dht has shape"):
        flash_qla.chunk_gated_delta_rule_bwd(*arguments, inverses, o, model.states(2))
    with pytest.raises(TypeError, match="cp_context"):
        flash_qla.chunk_gated_delta_rule_fwd(*x, cp_context=object())


def test_compiled(problem):
    x, states, offsets = problem

    def both(*x):
        options = {"initial_state": states, "cu_seqlens": offsets, "state_v_first": True}
        sums, inverses, o, _, final, _ = flash_qla.chunk_gated_delta_rule_fwd(*x, **options)
        return flash_qla.chunk_gated_delta_rule_bwd(*x[:3], sums, x[4], inverses, o, final, **options)

    assert_all_same(torch.compile(both, backend="aot_eager", fullgraph=True)(*x), both(*x))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_kernel_compiles(target):
    pytest.importorskip("triton")
    from offline import compiling_for

    from isodelta._delta.portable import terms

    k, g = torch.empty(1, 70, 2, 128, dtype=torch.bfloat16), torch.empty(1, 70, 4)
    with compiling_for(target) as kernels:
        terms.write(k, g, g, torch.tensor([0, 70]), g, k)
        terms.gates_of(g, None)
    assert [kernel.name for kernel in kernels] == ["plan", "tile_terms", "clear_ends", "plan", "tile_gates"]
