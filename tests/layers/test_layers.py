"""`GatedDeltaNet` and `KimiDeltaAttention`."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits, relative_error
from rowtools import assert_all_same, replayed

import isodelta
from isodelta import reference
from isodelta.nn import GatedDeltaNet, KimiDeltaAttention

HIDDEN = 48


@pytest.fixture(params=["gdn", "kda"])
def make(request, device):
    """On a GPU the heads have the size of the tuned kernels."""

    def make(dtype=torch.bfloat16):
        size, options = 128 if device.type == "cuda" else 16, {"beta_scale": 2.0, "device": device, "dtype": dtype}
        if request.param == "gdn":
            layer = GatedDeltaNet(HIDDEN, 1, 2, size, size if device.type == "cuda" else 24, **options)
        else:
            layer = KimiDeltaAttention(HIDDEN, 2, size, lower_bound=-3.0, **options)
        (layer.norm if request.param == "gdn" else layer.o_norm).weight.data.uniform_(0.5, 1.5)
        return layer

    return make


def hidden(layer, *shape):
    return torch.randn(*shape, HIDDEN, device=layer.conv1d.weight.device).to(layer.conv1d.weight.dtype)


def oracle(layer, x):
    """Of a float64 layer, from the formulas."""
    form = layer.form

    def through(*projections):
        y = x
        for projection in projections:
            y = F.linear(y, projection.weight)
        return y

    if form.rule == "gdn":
        qkv, z, g, beta = map(through, (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b))
        owner, rule, norm, last = layer, reference.gated_delta_rule, layer.norm, layer.out_proj
    else:
        owner, rule, norm, last = layer.forget_gate, reference.kimi_delta_attention, layer.o_norm, layer.o_proj
        qkv = torch.cat([through(projection) for projection in (layer.q_proj, layer.k_proj, layer.v_proj)], -1)
        z, beta = through(layer.g_a_proj, layer.g_b_proj), through(layer.b_proj)
        g = through(owner.f_a_proj, owner.f_b_proj).unflatten(-1, (form.heads, -1))
    qkv, _ = reference.causal_conv1d(qkv, layer.conv1d.weight[:, 0], activation="silu")
    heads = form.heads, form.heads, form.v_heads
    q, k, v = (part.unflatten(-1, (n, -1)) for part, n in zip(qkv.split(form.channels, -1), heads, strict=True))
    gates = isodelta.Gates(owner.A_log.flatten(), owner.dt_bias, beta_scale=2.0, lower_bound=form.lower_bound)
    o, _ = rule(q, k, v, g, beta, gates=gates)
    o = reference.gated_rms_norm(o, z.view(o.shape), norm.weight, norm.eps, activation=norm.activation)
    return F.linear(o.flatten(2), last.weight)


def with_gradients(layer, x, dy, run=None, **options):
    x = x.detach().requires_grad_()
    y = (layer if run is None else run)(x, **options)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy.to(y.dtype))]


def test_output_and_every_gradient_near_float64(make, device):
    layer, bound = (make(), 0.04) if device.type == "cuda" else (make(torch.float32), 2e-5)
    x, wide = hidden(layer, 2, 70), copy.deepcopy(layer).double()
    dy = layer(x).detach()  # with a random one, the sums that are the gates' gradients may cancel
    exact = with_gradients(wide, x.double(), dy, lambda x: oracle(wide, x))
    names = ["y", "x", *dict(layer.named_parameters())]
    for name, actual, expected in zip(names, with_gradients(layer, x, dy), exact, strict=True):
        assert relative_error(actual, expected) < bound, name


def test_a_bounded_gate_does_not_start_saturated():
    layer = KimiDeltaAttention(HIDDEN, 4, 16, lower_bound=-5.0)
    layer(hidden(layer, 2, 30)).square().sum().backward()
    by_head = layer.forget_gate.dt_bias.grad.view(4, -1).norm(dim=1)
    assert by_head.min() > by_head.max() / 100


def test_packed_sequences_have_the_bits_of_solo_ones(make, device):
    layer, offsets = make(), [0, 37, 37, 107, 108]
    x, dy = hidden(layer, 1, 111), hidden(layer, 1, 111)
    y, dx, *_ = with_gradients(layer, x, dy, cu_seqlens=torch.tensor(offsets, device=device))
    for part in itertools.starmap(slice, itertools.pairwise(offsets)):
        assert_all_same(with_gradients(layer, x[:, part], dy[:, part])[:2], [y[:, part], dx[:, part]])
    assert not y[:, 108:].any() and not dx[:, 108:].any()


def test_nan_in_the_padding_reaches_no_gradient(make, device):
    layer, cu_seqlens = make(), torch.tensor([2, 37, 70], device=device)
    x, dy = hidden(layer, 1, 75), hidden(layer, 1, 75)
    expected = with_gradients(layer, x, dy, cu_seqlens=cu_seqlens)
    x[:, :2] = x[:, 70:] = torch.nan
    found = with_gradients(layer, x, dy, cu_seqlens=cu_seqlens)
    assert_all_same(found, expected)
    assert all(result.isfinite().all() for result in found)


def test_any_cuts_and_drafts_have_the_bits_of_training(make, device):
    layer = make()
    x = hidden(layer, 2, 140)
    expected = layer(x).detach()
    cache, slots = layer.new_cache(3, layers=2), torch.tensor([2, 0], device=device)
    done = 0
    with torch.no_grad():
        while done < 140:
            size = min([1, 1, 1, 3, 5, 30, 61][torch.randint(7, ())], 140 - done)
            drafts = size - 1 if size < 8 else 0
            kept = size - drafts + int(torch.randint(drafts + 1, ()))
            piece = torch.cat((x[:, done : done + kept], hidden(layer, 2, size - kept)), 1)
            y = layer(piece, cache=cache, slots=slots, layer=1, drafts=drafts)
            assert_same_bits(y[:, :kept], expected[:, done : done + kept])
            if drafts:
                layer(piece, cache=cache, slots=slots, layer=0, drafts=drafts)  # a commit acts on all layers
                cache.commit(slots, torch.full_like(slots, kept - 1))
            done += kept


def test_a_snapshot_is_a_prefix_to_continue_from(make, device):
    layer = make()
    x, cache, numbers = hidden(layer, 1, 70), layer.new_cache(2), torch.tensor([[0], [1], [64]], device=device)
    with torch.no_grad():
        y = layer(x, cache=cache, slots=numbers[0], snapshot=(numbers[2], numbers[1]))
        assert_same_bits(layer(x[:, 64:], cache=cache, slots=numbers[1]), y[:, 64:])


def test_compiled_and_under_autocast(make, device):
    layer = make()
    x, dy = hidden(layer, 2, 9), hidden(layer, 2, 9)
    expected = with_gradients(layer, x, dy)
    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device.type == "cuda" else "eager")
    assert_all_same(with_gradients(layer, x, dy, compiled), expected)
    master = copy.deepcopy(layer).float()
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        cache, slots = master.new_cache(2), torch.arange(2, device=device)
        assert_same_bits(master(x.float(), cache=cache, slots=slots), expected[0])


@pytest.mark.gpu
@torch.no_grad()
def test_a_decode_step_replays_from_a_graph():
    layer = GatedDeltaNet(HIDDEN, 1, 2, beta_scale=2.0, device="cuda", dtype=torch.bfloat16)
    x, cache, slots = hidden(layer, 2, 1), layer.new_cache(2), torch.arange(2, device="cuda")
    before = x.clone()
    y = replayed(lambda: layer(x, cache=cache, slots=slots), x.normal_)
    assert_same_bits(y, layer(torch.cat((before, x), 1))[:, 1:])


def test_a_backward_through_the_cache_raises():
    layer = GatedDeltaNet(HIDDEN, 1, 1, 16, 16)
    y = layer(hidden(layer, 1, 3), cache=layer.new_cache(1), slots=torch.tensor([0]))
    with pytest.raises(RuntimeError, match="backward"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"v_heads": 3}, ValueError, "v_heads is 3; it must be a multiple of heads"),
        ({"key_dim": 512}, ValueError, "key_dim is 512"),
        ({"conv_width": 1}, ValueError, "conv_width is 1"),
        ({"conv_width": None}, TypeError, "conv_width is a NoneType"),
        ({"hidden_size": 8.0}, TypeError, "hidden_size is a float"),
        ({"hidden_size": -8}, ValueError, "hidden_size is -8"),
        ({"beta_scale": None}, TypeError, "beta_scale is a NoneType"),
        ({"beta_scale": 3}, ValueError, "beta_scale is 3"),
        ({"eps": -1.0}, ValueError, "eps is -1"),
        ({"value_dim": 8.0}, TypeError, "value_dim is a float"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        GatedDeltaNet(**{"hidden_size": HIDDEN, "heads": 2} | options)


def test_bad_calls_change_nothing():
    layer, slots = GatedDeltaNet(HIDDEN, 2, 2, 16, 16), torch.tensor([0])
    x, cache, other = hidden(layer, 1, 3), layer.new_cache(1, layers=2), KimiDeltaAttention(HIDDEN, 2, 16).new_cache(1)
    for message, call in {
        r"x has shape \[3, 48\]": lambda: layer(x[0]),
        r"x has shape \[1, 3, 47\]": lambda: layer(x[..., 1:]),
        "they need a cache": lambda: layer(x, slots=slots),
        "would have no effect": lambda: layer(x, drafts=1),
        "the cache has 2 layers": lambda: layer(x, cache=cache, slots=slots),
        "slots is a NoneType": lambda: layer(x, cache=cache, layer=0),
        "cache has .* = .'kda'": lambda: layer(x, cache=other, slots=slots),
        "cache is a dict": lambda: layer(x, cache={}, slots=slots),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not cache.storage.any() and not other.storage.any()
