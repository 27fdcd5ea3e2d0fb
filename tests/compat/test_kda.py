"""The prefill adapters for KDA must give the bits of `kimi_delta_attention`."""

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits
from compat.inputs import assert_all_same, assert_others_unchanged, ours

import isodelta
from isodelta.compat import fla, sglang

LENGTHS = [130, 0, 5]
NORMALIZED = {"use_qk_l2norm_in_kernel": True}


def expected(*arguments, **options):
    return ours(*arguments, rule=isodelta.kimi_delta_attention, **options)


def logits(model):
    x = model.logits(sum(LENGTHS))
    return x._replace(g=model.randn(*x.g.shape, model.key_dim, dtype=model.dtype))


def tokens(model):
    x = logits(model)
    return x._replace(g=F.logsigmoid(x.g.float()) / 16, beta=x.beta.float().sigmoid())


def entering_states(x, states):
    return torch.cat([expected(x.map(lambda t, n=n: t[:, :n]), states[:1])[1] for n in (0, 64, 128)] + [states[2:]])


def test_fla_by_position_and_with_autograd(model):
    x, states, offsets = tokens(model).map(torch.Tensor.requires_grad_), model.states(3), model.offsets(LENGTHS)
    o, final = fla.chunk_kda(*x, 0.2, states.mT, True, True, safe_gate=True, lower_bound=-5, cu_seqlens=offsets)
    wanted = expected(x, states, offsets, scale=0.2)
    assert_all_same((o, final.mT), wanted)
    assert_all_same(torch.autograd.grad(o.sum(), x), torch.autograd.grad(wanted[0].sum(), x))


@pytest.mark.parametrize("bound", [None, -5.0])
@pytest.mark.parametrize("with_rate", [False, True])
def test_fla_fused_gates(model, bound, with_rate):
    x, bias = logits(model), model.randn(model.v_heads * model.key_dim)
    flags = dict.fromkeys(("use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"), True)
    a_log = model.A_log.view(1, 1, -1, 1) if with_rate else None
    o, final = fla.chunk_kda(*x, A_log=a_log, dt_bias=bias, lower_bound=bound, **flags, **NORMALIZED)
    assert final is None
    gates = isodelta.Gates(model.A_log * with_rate, bias, beta_scale=2.0, lower_bound=bound)
    assert_same_bits(o, expected(x, gates=gates)[0])


@torch.no_grad()
def test_fla_intermediate_states(model):
    x, states, offsets = tokens(model), model.states(3), model.offsets(LENGTHS)
    options = {"cu_seqlens": offsets, "cu_seqlens_cpu": offsets.cpu(), "state_v_first": True, **NORMALIZED}
    _, _, h = fla.chunk_kda(*x, initial_state=states, return_intermediate_states=True, **options)
    assert_same_bits(h[0], entering_states(x, states).to(model.dtype))


@pytest.mark.parametrize("bound", [None, -5.0])
def test_sglang_updates_its_pool(model, bound):
    x, pool, offsets, slots = logits(model), model.states(5), model.offsets(LENGTHS), [3, 0, 1]
    before, bias = pool.clone(), model.randn(model.v_heads * model.key_dim)
    gates = {"A_log": model.A_log.view(1, 1, -1, 1), "dt_bias": bias, "lower_bound": bound, "beta_is_raw": True}
    o = sglang.chunk_kda(*x, None, pool, model.indices(slots), True, offsets, **gates)
    wanted = expected(x, before[slots], offsets, gates=isodelta.Gates(model.A_log, bias, lower_bound=bound))
    assert_all_same((o, pool[slots]), wanted)
    assert_others_unchanged(pool, before, slots)


@pytest.mark.parametrize("returned", [False, True])
def test_sglang_tracks_a_state(model, returned):
    x, pool, tracked = tokens(model), model.states(3), model.states(3)
    entering, before = entering_states(x, pool), tracked.clone()
    options = {"track_state": tracked, "track_chunk_idx": model.indices([2, -1, -1]), **NORMALIZED}
    options |= {"cu_seqlens": model.offsets(LENGTHS), "output_intermediate_states": returned}
    result = sglang.chunk_kda(*x, initial_state=pool, initial_state_indices=model.indices([0, 1, 2]), **options)
    assert_all_same((tracked[0], tracked[1:]), (entering[2], before[1:]))
    if returned:
        assert_same_bits(result[1][0, :4], entering.to(model.dtype))


@pytest.mark.parametrize("library", [fla, sglang], ids=["fla", "sglang"])
def test_a_bias_that_would_be_ignored_raises(model, library):
    with pytest.raises(ValueError, match="would have no effect"):
        library.chunk_kda(*tokens(model), dt_bias=model.randn(model.v_heads * model.key_dim))
