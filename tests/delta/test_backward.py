"""Gradients against float64 autograd, and their same-bits promises."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits, lazily_negated, relative_error, without_memory
from delta.cases import Kind, Tokens, assert_same_results, either_rule, exact_rule, needs_memory, offsets_of, run

import isodelta
from isodelta._delta.call import Call, GateForm
from isodelta._delta.grads import Grads, through_gates

NAMES = (*Tokens._fields, "state", "A_log", "dt_bias")
TOLERANCE = {torch.bfloat16: 0.006, torch.float16: 0.001, torch.float32: 1e-5}


def upstream(x, state):
    return torch.randn_like(x.v), torch.randn_like(state, dtype=torch.float32)


def gradients(x, offsets, state, seeds, rule=either_rule, gates=None, **options):
    """Of the tokens, the state and the gates' parameters. `gates` are the arguments of `Gates`."""
    exact = rule is exact_rule
    parameters, gate_options = gates or ((), None)
    leaves = [(t.double() if exact else t).detach().requires_grad_() for t in (*x, state, *parameters)]
    if gates:
        options["gates"] = isodelta.Gates(*leaves[6:], **gate_options)
    results = run(Tokens(*leaves[:5]), offsets, leaves[5], rule, **options)
    return torch.autograd.grad(results, leaves, [seed.to(t) for seed, t in zip(seeds, results, strict=True)])


def both(x, offsets, state, **options):
    arguments = (x, offsets, state, upstream(x, state))
    return gradients(*arguments, **options), gradients(*arguments, exact_rule, **options)


def assert_accurate(x, offsets, state, slack=1.0, **options):
    errors = {
        name: relative_error(*pair) for name, *pair in zip(NAMES, *both(x, offsets, state, **options), strict=False)
    }
    # Without decay dg is a long sum of either sign. FLA's error in bf16 is then 0.025.
    bounds = dict.fromkeys(errors, slack * TOLERANCE[x.v.dtype]) | {"g": max(slack, 3) * TOLERANCE[x.v.dtype]}
    assert all(errors[name] <= bounds[name] for name in errors), str(errors)


def test_random_input(any_kind):
    assert_accurate(any_kind.tokens(330), [0, 1, 65, 330], any_kind.states(3))


@pytest.mark.parametrize(("g", "beta"), [(0, 1), (-0.01, 1e-6), (-0.01, 1.9)])
def test_any_gates_from_a_zero_state(kind, g, beta):
    assert_accurate(kind.tokens(200).with_gates(g, beta), None, kind.states(1) * 0, slack=1 + beta / 2)


def test_resets_and_zero_strengths(any_kind):
    x = any_kind.tokens(150)
    x.g[:, 20:30], x.g[:, 64], x.beta[:, ::3] = -math.inf, -1e8, 0
    assert_accurate(x, None, any_kind.states(1))


@pytest.mark.parametrize("noise", [0, 0.01])
def test_repeated_keys(any_kind, noise):
    x = any_kind.tokens(300).with_gates(0, 1)
    x = x._replace(k=(x.k[:, :1] + noise * torch.randn_like(x.k, dtype=torch.float32)).to(x.k.dtype))
    x.beta[..., :2], x.g[..., ::2] = 0.85, -1e-3
    assert_accurate(x, None, any_kind.states(1), slack=25)  # in bf16, FLA's error in dbeta


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_key_repeated_8192_times(device, noise):
    """The fp32 CPU path stands in for the oracle, which would keep a state for each token."""
    kind = Kind(device, torch.bfloat16, 128, 128)
    x, state = kind.tokens(8192, 1).with_gates(0, 1), kind.states(1)
    x = x._replace(k=(x.k[:, :1] + noise * torch.randn_like(x.k, dtype=torch.float32)).to(x.k.dtype))
    x.beta[..., :2], x.g[..., ::2] = 0.85, -1e-3
    seeds = upstream(x, state)
    expected = gradients(x.map(lambda t: t.cpu().float()), None, state.cpu(), seeds)
    for name, *pair in zip(NAMES, gradients(x, None, state, seeds), expected, strict=False):
        assert relative_error(*pair) < 0.03, name


def test_any_norm(any_kind):
    x = any_kind.tokens(150).with_unit_rows()
    q, k = ((t * 10 ** (4 * torch.rand_like(t[..., :1]) - 2)) for t in x[:2])
    assert_accurate(x._replace(q=q, k=k), None, any_kind.states(1), slack=1.5)


def test_normalisation_off(any_kind):
    x = any_kind.tokens(150).with_unit_rows()
    x = x._replace(q=x.q * 3, k=x.k * 4, beta=x.beta / 16)
    x.q[:, ::7], x.k[:, ::5] = 0, 0
    assert_accurate(x, None, any_kind.states(1), normalize_qk=False, scale=-0.3)


def test_small_upstream_gradients(any_kind):
    x, state = any_kind.tokens(100), any_kind.states(1)
    seeds = upstream(x, state)
    factor = 2.0**-6 if any_kind.dtype == torch.float16 else 2.0**-40
    small = gradients(x, None, state, [seed * factor for seed in seeds])
    for a, b in zip(small, gradients(x, None, state, seeds), strict=True):
        assert relative_error(a.double() / factor, b) <= 1e-3


@pytest.mark.parametrize(("values", "seeds"), [(2.0**11, 2.0**-8), (2.0**-10, 2.0**6), (2.0**-2, 2.0**12)], ids=str)
def test_fp16_keeps_its_digits_at_any_magnitude(fp16_kind, values, seeds):
    """The first sequence is of ordinary size, and must not set the other's range."""
    x, state, offsets = fp16_kind.tokens(100, 1, 2), fp16_kind.states(2, 2), [0, 30, 100]
    d_out, d_final = upstream(x, state)
    for t, factor in zip(
        (x.v[0, 30:], state[1], d_out[0, 30:], d_final[1]), (values, values, seeds, seeds / 8), strict=True
    ):
        t *= factor
    ours, exact = (gradients(x, offsets, state, (d_out, d_final), rule) for rule in (either_rule, exact_rule))
    for name, a, b in zip(NAMES, ours, exact, strict=False):
        for rows in (0, 1) if name == "state" else ((0, slice(30)), (0, slice(30, None))):
            assert relative_error(a[rows], b[rows]) <= (3 if name == "g" else 1) * TOLERANCE[torch.float16], name


def test_fp16_with_fused_gates_and_padding(fp16_kind):
    x = fp16_kind.tokens(100, 1, 3)
    g, beta = torch.randn(2, *x.g.shape, device=fp16_kind.device)
    gates = (torch.randn(3, device=fp16_kind.device) - 3,), {"beta_scale": 1.5}
    assert_accurate(x._replace(g=g, beta=beta), [9, 9, 90], fp16_kind.states(2, 3), slack=3, gates=gates, scale=3.0)


@pytest.mark.parametrize("options", [{}, {"beta_scale": 2.0, "lower_bound": -5.0}], ids=["softplus", "bounded"])
def test_fused_gates(kind, options):
    x = kind.tokens(200)
    g, beta = torch.randn(2, *x.g.shape, device=kind.device).to(kind.dtype)
    rates = torch.tensor([0.1, 0.3, 1, 2], device=kind.device)
    parameters = (rates.log(), torch.randn_like(rates) - 2)[: 1 if options else 2]
    assert_accurate(x._replace(g=g, beta=beta), None, kind.states(1), slack=3, gates=(parameters, options))


def test_gate_gradients_under_strong_decay(kind):
    """Here dg is tiny, and a difference of running sums would lose it."""
    x = kind.tokens(256)
    x = x._replace(g=-16 * F.softplus(torch.randn_like(x.g) + 1))
    ours, exact = both(x, None, kind.states(1) * 0)
    assert not ours[3][:, 0].any()
    for head in range(4):
        assert relative_error(ours[3][..., head], exact[3][..., head]) <= 4 * TOLERANCE[kind.dtype]


def test_fused_gates_under_strong_decay(kind):
    """The weak head stays apart, since its gradients would hide the errors of the others."""
    x = kind.tokens(400)
    x = x._replace(g=(torch.randn_like(x.g) + 1).to(kind.dtype), beta=torch.randn_like(x.g).to(kind.dtype))
    rates = torch.tensor([16, 16, 8, 0.1], device=kind.device)
    ours, exact = both(x, None, kind.states(1) * 0, gates=((rates.log(), torch.zeros_like(rates)), {}))
    for head in range(4):
        assert relative_error(ours[3][..., head], exact[3][..., head]) <= 4 * TOLERANCE[kind.dtype]
        # The parameters' gradients are sums of either sign, so their errors go with the length of the terms.
        terms = exact[3][..., head].double().cpu()
        for actual, expected in zip(ours[6:], exact[6:], strict=True):
            assert abs(actual[head].item() - expected[head].item()) <= 8 * TOLERANCE[kind.dtype] * terms.norm()


def test_tokens_without_strength_or_history(kind):
    x = kind.tokens(200)
    x.beta[:, 5::9], x.beta[:, 7], x.g[:, 3::50] = 0, 1e-12, -math.inf
    ours, exact = both(x, None, kind.states(1))
    assert not ours[2][:, 5::9].any() and not ours[3][:, 3::50].any()
    assert relative_error(ours[2][:, 7], exact[2][:, 7]) <= 2 * TOLERANCE[kind.dtype]
    assert relative_error(ours[4][:, 5::9], exact[4][:, 5::9]) <= 2 * TOLERANCE[kind.dtype]


@pytest.mark.parametrize(
    ("dtype", "key_dim", "value_dim"),
    [
        (torch.bfloat16, 64, 64),
        (torch.bfloat16, 100, 100),
        (torch.bfloat16, 256, 512),
        (torch.bfloat16, 32, 16),
        (torch.bfloat16, 95, 65),
        (torch.bfloat16, 160, 128),
        (torch.float32, 128, 128),
        (torch.float32, 3, 1),
    ],
    ids=str,
)
def test_any_head_size(device, dtype, key_dim, value_dim):
    kind = Kind(device, dtype, key_dim, value_dim)
    assert_accurate(kind.tokens(128, 2, 2), [0, 30, 128], kind.states(2, 2), slack=1.2)


@pytest.mark.parametrize("seed", range(4))
def test_ragged_batches_have_the_bits_of_each_sequence_alone(any_kind, seed):
    draw = random.Random(seed)
    heads = draw.randint(1, 2)
    v_heads = heads * draw.randint(1, 3)
    offsets = offsets_of([draw.choice([0, 1, 64, 65, draw.randrange(700)]) for _ in range(draw.randint(2, 7))])
    x, state = any_kind.tokens(offsets[-1], heads, v_heads), any_kind.states(len(offsets) - 1, v_heads)
    d_out, d_final = upstream(x, state)
    *tokens, d_state = gradients(x, offsets, state, (d_out, d_final))
    for n in range(len(state)):
        start, end = offsets[n : n + 2]
        alone = gradients(x.cut(start, end), None, state[n : n + 1], (d_out[:, start:end], d_final[n : n + 1]))
        assert_same_results((*Tokens(*tokens).cut(start, end), d_state[n : n + 1]), alone)


def test_repeated_runs(kind):
    x, state = kind.tokens(4096 if kind.device.type == "cuda" else 300, 4, 16), kind.states(1, 16)
    arguments = (x, None, state, upstream(x, state))
    first = gradients(*arguments)
    for _ in range(3):
        assert_same_results(gradients(*arguments), first)


def test_dense_without_states(kind):
    x = kind.tokens(100, batch=3).map(torch.Tensor.requires_grad_)
    d_out, zeros = torch.randn_like(x.v), kind.states(3).zero_()
    dense = torch.autograd.grad(isodelta.gated_delta_rule(*x)[0], x, d_out)
    packed = gradients(
        x.map(lambda t: t.flatten(0, 1)[None]), [0, 100, 200, 300], zeros, (d_out.flatten(0, 1)[None], zeros)
    )
    assert_same_results([t.flatten(0, 1)[None] for t in dense], packed[:5])


def test_views_and_state_layout(kind):
    x, state = kind.tokens(100), kind.states(1).bfloat16()
    d_out, d_final = torch.ones_like(x.v), torch.randn_like(state, dtype=torch.float32)
    *expected, d_state = gradients(x, None, state.float(), (d_out, d_final))
    views = x.map(lambda t: t.transpose(1, 2).contiguous().transpose(1, 2))
    seeds = (d_out[0, 0, 0, 0].expand_as(d_out), d_final.mT)
    actual = gradients(views, None, state.mT.contiguous(), seeds, state_v_first=True)
    assert_same_results(actual, (*expected, d_state.mT.bfloat16()))


def test_lazy_upstream_gradients(kind):
    x, state = kind.tokens(20, 1, 1), kind.states(1, 1)
    d_out, d_final = upstream(x, state)
    lazy = gradients(x, None, state, (without_memory(d_out), lazily_negated(d_final)))
    assert_same_results(lazy, gradients(x, None, state, (torch.zeros_like(d_out), d_final)))


def test_one_input_and_one_result(kind):
    x, state = kind.tokens(100), kind.states(1)
    d_final = torch.randn_like(state)
    expected = gradients(x, None, state, (torch.zeros_like(x.v), d_final))[1]
    run(x._replace(k=x.k.requires_grad_()), None, state)[1].backward(d_final)
    assert_same_bits(x.k.grad, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_padding_and_empty_sequences(kind, fused):
    x, state = kind.tokens(128), kind.states(4)
    d_out, d_final = upstream(x, state)
    gates = (tuple(torch.randn(2, 4, device=kind.device)), {}) if fused else None
    expected = gradients(x.cut(9, 100), [0, 0, 41, 41, 91], state, (d_out[:, 9:100], d_final), gates=gates)
    for t in (*x, d_out):
        t[:, :9], t[:, 100:] = torch.nan, torch.nan
    actual = gradients(x, [9, 9, 50, 50, 100], state, (d_out, d_final), gates=gates)
    padded = [F.pad(t.movedim(1, -1), (9, 28)).movedim(-1, 1) for t in expected[:5]]
    assert_same_results(actual[:6], (*padded, expected[5]))
    assert_same_bits(actual[5][::2], d_final[::2])
    torch.testing.assert_close(actual[6:], expected[6:])


@pytest.mark.parametrize(("length", "offsets"), [(0, [0, 0]), (0, [0, 0, 0]), (5, [2, 2]), (5, [0])], ids=str)
def test_no_tokens_in_any_sequence(kind, length, offsets):
    x, state = kind.tokens(length), kind.states(len(offsets) - 1)
    seeds = upstream(x, state)
    assert_same_results(gradients(x, offsets, state, seeds), (*x.map(torch.zeros_like), seeds[1]))


def test_nan_stays_in_its_sequence(kind):
    x, state = kind.tokens(170), kind.states(3)
    seeds = upstream(x, state)
    *expected, d_state = gradients(x, [0, 37, 100, 170], state, seeds)
    for t in (*x, seeds[0]):
        t[:, 37:100] = torch.nan
    *actual, d_damaged = gradients(x, [0, 37, 100, 170], state, seeds)
    for start, end in ((0, 37), (100, 170)):
        assert_same_results(Tokens(*actual).cut(start, end), Tokens(*expected).cut(start, end))
    assert_same_bits(d_damaged[::2], d_state[::2])


def test_unchecked_bad_offsets(gpu_kind):
    x, state = gpu_kind.tokens(100), gpu_kind.states(3)
    d_out, d_final = upstream(x, state)
    *tokens, d_state = gradients(x, [0, 70, 60, 2**30], state, (d_out, d_final))
    expected = gradients(x.cut(0, 70), None, state[:1], (d_out[:, :70], d_final[:1]))
    assert_same_results((*Tokens(*tokens).cut(0, 70), d_state[:1]), expected)
    assert all(t.isnan().all() for t in (*Tokens(*tokens).cut(70, 100), d_state[1:]))


@pytest.mark.gpu
def test_states_of_more_than_2_to_the_31_elements():
    """The backward keeps a state for each tile, so those offsets wrap first."""
    needs_memory(30)
    kind, start = Kind(torch.device("cuda", 0), torch.bfloat16, 128, 128), 131_072
    x, state = kind.tokens(start + 200, 1, 64), kind.states(2, 64)
    d_out, d_final = upstream(x, state)
    tokens = Tokens(*gradients(x, [0, start, start + 200], state, (d_out, d_final))[:5])
    alone = gradients(x.cut(start, None), None, state[1:], (d_out[:, start:], d_final[1:]))
    assert_same_results(tokens.cut(start, None), alone[:5])


@pytest.mark.gpu
def test_activations_of_more_than_2_to_the_31_elements():
    needs_memory(48)
    kind = Kind(torch.device("cuda", 0), torch.bfloat16, 128, 128)
    x, offsets, state = kind.tokens(17 * 16384, 1, 64), offsets_of([16384] * 17), kind.states(17, 64)
    (d_out, d_final), start = upstream(x, state), offsets[-2]
    tokens = Tokens(*gradients(x, offsets, state, (d_out, d_final))[:5])
    alone = gradients(x.cut(start, None), None, state[-1:], (d_out[:, start:], d_final[-1:]))
    assert_same_results(tokens.cut(start, None), alone[:5])


@pytest.mark.parametrize("stride", [2**24, 2**39 - 16, 2**39])
def test_a_lone_token_with_a_huge_stride(kind, stride):
    """A tensor map starts up to 128 tokens before its tensor, and must not start below address zero."""
    x, state = kind.tokens(1), kind.states(1)
    d_out, d_final = upstream(x, state)
    *far, far_d_out = (t.as_strided(t.shape, (0, stride, *t.stride()[2:])) for t in (*x, d_out))
    assert_same_results(run(Tokens(*far), None, state), run(x, None, state))
    expected = gradients(x, None, state, (d_out, d_final))
    assert_same_results(gradients(Tokens(*far), None, state, (far_d_out, d_final)), expected)


def test_compiled_and_checkpointed(kind):
    x, state = kind.tokens(100), kind.states(2)
    arguments = (x, [0, 30, 100], state, upstream(x, state))
    expected = gradients(*arguments)
    compiled = torch.compile(isodelta.gated_delta_rule, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_results(gradients(*arguments, compiled), expected)
    torch.compiler.reset()

    def checkpointed(*tokens, **options):
        return torch.utils.checkpoint.checkpoint(isodelta.gated_delta_rule, *tokens, use_reentrant=False, **options)

    assert_same_results(gradients(*arguments, checkpointed), expected)


def test_autocast(kind):
    x, state = kind.tokens(100), kind.states(1)
    seeds = upstream(x, state)
    expected = gradients(x, None, state, seeds)
    with torch.autocast(kind.device.type, kind.dtype):
        assert_same_results(gradients(x.map(torch.Tensor.float), None, state, seeds), [t.float() for t in expected])


@pytest.mark.parametrize("fused", [False, True])
def test_opcheck(kind, fused):
    x = kind.tokens(70).map(torch.Tensor.requires_grad_)
    state, parameters = kind.states(2).mT.requires_grad_(), torch.randn(2, 4, device=kind.device)
    gates = (*(p.clone().requires_grad_() for p in parameters), None, 1.0) if fused else (None,) * 4
    arguments = (*x, kind.indices([0, 30, 70]), state, *gates, 0.1, True, True)
    torch.library.opcheck(torch.ops.isodelta.gated_delta_rule.default, (*arguments, fused))
    arguments = [t.detach() if torch.is_tensor(t) else t for t in (*arguments, *upstream(x, state))]
    torch.library.opcheck(torch.ops.isodelta.gated_delta_rule_backward.default, arguments)


@pytest.mark.parametrize("loss", [lambda o: o.square().sum(), torch.sum], ids=["squares", "sum"])
def test_second_derivatives_raise(kind, loss):
    """The sum's upstream gradient is a constant, so there only the inputs tie the gradient to the graph."""
    x = kind.tokens(10).map(torch.Tensor.requires_grad_)
    (d_k,) = torch.autograd.grad(loss(run(x)[0]), x.k, create_graph=True)
    assert torch.equal(d_k, *torch.autograd.grad(loss(run(x)[0]), x.k))
    with pytest.raises(NotImplementedError, match="second derivatives"):
        (d_k.sum() + x.k.sum()).backward()


def test_cuda_graph(gpu_kind):
    x, state, offsets = gpu_kind.tokens(256), gpu_kind.states(3), gpu_kind.indices([0, 100, 256, 256])
    arguments = (x, offsets, state, upstream(x, state))
    gradients(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gradients(*arguments)
    offsets.copy_(gpu_kind.indices([0, 1, 65, 200]))
    graph.replay()
    assert_same_results(results, gradients(*arguments))


@pytest.mark.parametrize("seed", range(6))
def test_the_gpu_takes_the_cpus_way_through_the_gates(gpu_kind, seed):
    from isodelta._delta.portable import logits

    draw, dtype = random.Random(seed), (torch.float32, torch.float16)[seed % 2]
    x = gpu_kind.tokens(draw.choice([0, 45, 70]) if seed else 90, 1, draw.choice([3, 35]), batch=2)
    with gpu_kind.device:
        shape = (*x.g.shape, x.k.shape[3]) if seed == 4 else x.g.shape
        g, beta = torch.randn(*shape, 2, dtype=dtype)[..., 0], torch.randn(x.beta.shape, dtype=dtype)
        forms = [
            GateForm(torch.randn(shape[2], 2)[:, 0], torch.randn(shape[2:]), None, 2.0),
            GateForm(torch.randn(shape[2]).half(), None, -5.0, None),
            GateForm(beta_scale=1.0),
            GateForm(),
        ]
        results = Grads(*x[:3], torch.randn(shape), torch.randn(beta.shape), None)
    g[:, :5], beta[:, :5], results.g[:, :5], results.beta[:, :5] = torch.nan, torch.nan, 0, 0
    call = Call(*x[:3], g, beta, x.v, 1.0, True, forms[seed % 4])
    expected = through_gates(call, results)
    torch.testing.assert_close(logits.through_gates(call, results), expected, rtol=2e-3, atol=1e-3)
