"""`isodelta.distributed`, with real processes. On a GPU they all share it."""

import random

import pytest
import torch
from compare import assert_same_bits, relative_error
from delta.cases import Kind, assert_same_results, offsets_of
from split import ranks as work
from split.tools import RULES, tokens

import isodelta

CPU, CONV = torch.device("cpu"), "causal_conv1d"
SHARDINGS = {  # the size of the group, and the arguments of the context
    "one_sequence": (2, {"cu_seqlens": [0, 256]}),
    "straddling": (4, {"cu_seqlens": [2, 10, 10, 150, 151, 200], "tokens": 207}),
    "tiny_and_empty_ranks": (4, {"cu_seqlens": [0, 90, 100], "layout": [70, 1, 0, 29]}),
    "nothing_straddles": (2, {"cu_seqlens": [0, 40, 70, 140]}),
    "zigzag": (3, {"cu_seqlens": [0, 5, 150, 170], "layout": "zigzag", "tokens": 175}),
    "zigzag_per_sequence": (2, {"cu_seqlens": [0, 100, 103, 103, 140], "layout": "zigzag_per_sequence"}),
    "no_tokens": (2, {"cu_seqlens": [0, 0]}),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = work.Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield started
    started.close()


def problem(name, sharding, dtype=torch.float32, sizes=(24, 40), heads=(4, 8), fused=True, stateful=True):
    """The tokens, the other inputs and the results' gradients, on the CPU."""
    offsets = sharding["cu_seqlens"]
    length, count = sharding.get("tokens", offsets[-1]), len(offsets) - 1
    if name == CONV:
        x, d_y = torch.randn(2, 1, length, 26, dtype=dtype)
        state, d_state = torch.randn(2, count, 26, 3)
        return [x], (torch.randn(26, 4), torch.randn(26), state if stateful else None), (d_y, d_state)
    kind, gates = Kind(CPU, dtype, *sizes), (None, None)
    x = tokens(kind, name, length, *heads)
    if fused:
        x = x._replace(g=torch.randn_like(x.g), beta=torch.randn_like(x.beta) - 2)
        gates = torch.linspace(-8, -4, heads[1]), torch.randn(x.g.shape[2:]).flatten()
    state, d_state = kind.states(count, heads[1]), kind.states(count, heads[1])
    return list(x), (*gates, state if stateful else None), (torch.randn_like(x.v), d_state)


def assemble(shares, per_token):
    """Tensors at the indices `per_token` are put in order, and the others are summed."""
    order = torch.cat([places for places, _ in shares]).argsort()
    columns = enumerate(zip(*(found for _, found in shares), strict=True))
    return [torch.cat(parts, 1)[:, order] if i in per_token else sum(parts[1:], parts[0]) for i, parts in columns]


def both(ranks, size, sharding, name, device, inputs, **options):
    """The results of the group, and those of one device, which goes first so that most kernels compile once."""
    offsets = torch.tensor(sharding["cu_seqlens"], dtype=torch.int32, device=device)
    whole = work.differentiate(isodelta, name, device, *inputs, cu_seqlens=offsets, **options)
    shares = ranks.run(size, work.sharded, sharding, name, device, *inputs, **options)
    return assemble(shares, {0, *range(2, 2 + len(inputs[0]))}), whole


def assert_close(actual, expected, bound=5e-6):
    errors = [relative_error(a, b) for a, b in zip(actual, expected, strict=True)]
    assert all(error <= bound for error in errors), errors


@pytest.mark.parametrize("name", [*RULES, CONV])
@pytest.mark.parametrize("case", SHARDINGS)
def test_by_time_matches_one_device(ranks, case, name):
    size, sharding = SHARDINGS[case]
    found, whole = both(ranks, size, sharding, name, CPU, problem(name, sharding))
    assert_close(found, whole)
    if name == CONV:
        assert_same_results(found[:2], whole[:2])


@pytest.mark.parametrize("name", [*RULES, CONV])
@pytest.mark.parametrize("case", SHARDINGS)
def test_by_heads_has_one_devices_bits(ranks, case, name):
    size, sharding = SHARDINGS[case]
    inputs = problem(name, sharding, torch.bfloat16)
    found, whole = both(ranks, size, sharding | {"by": "heads"}, name, CPU, inputs)
    assert_same_results(found[: 2 + len(inputs[0])], whole[: 2 + len(inputs[0])])
    assert_close(found, whole)


@pytest.mark.parametrize("name", [*RULES, CONV])
@pytest.mark.parametrize("by", ["time", "heads"])
@pytest.mark.parametrize("size", [2, 4])
def test_errors_are_one_devices(ranks, device, size, by, name):
    """With a different weak gate in each head, a wrong gradient of the state shows on all ranks but the last."""
    sharding = {"cu_seqlens": [0, 256] if size == 2 else [0, 37, 300], "by": by}
    sizes, heads = (128, 128) if device.type == "cuda" else (32, 32), (16, 16)  # with few, dbeta's error is noisy
    offsets, errors = torch.tensor(sharding["cu_seqlens"], device=device), []
    # On Hopper dg's error is mostly one number for each head and chunk, so it moves by a quarter between draws.
    for _ in range(12 if (device.type, by, name) == ("cuda", "time", "gated_delta_rule") else 1):
        inputs = problem(name, sharding, torch.bfloat16, sizes, heads, False)
        found, whole = both(ranks, size, sharding, name, device, inputs)
        if by == "heads":
            assert_same_results(found[: 2 + len(inputs[0])], whole[: 2 + len(inputs[0])])
        wide = [[None if x is None else x.double() for x in group] for group in inputs]
        exact = work.differentiate(isodelta.reference, name, device, *wide, cu_seqlens=offsets)
        errors.append([[relative_error(*pair) for pair in zip(x, exact, strict=True)] for x in (found, whole)])
    group, alone = torch.tensor(errors).square().mean(0).sqrt()
    assert (group <= 1.1 * alone + 3e-7).all(), group / alone


@pytest.mark.gpu
@pytest.mark.parametrize("name", [RULES[0], CONV])
@pytest.mark.parametrize("by", ["time", "heads"])
def test_nccl_gives_what_gloo_does(ranks, by, name):
    """In zigzag, a single rank still has a piece to hand on, to itself."""
    sharding = {"cu_seqlens": [0, 37, 300], "by": by, "layout": "zigzag"}
    arguments = (sharding, name, "cuda:0", *problem(name, sharding, torch.bfloat16, (128, 128), (4, 4), False))
    assert_same_results(ranks.run(4, work.on_nccl, *arguments)[0][1], ranks.run(1, work.sharded, *arguments)[0][1])


def test_random_shardings(ranks):
    draw = random.Random(0)
    for _ in range(25):
        lengths = [draw.choice([0, 1, 2, 5, draw.randrange(300)]) for _ in range(draw.randrange(1, 5))]
        size, name, total = draw.choice([2, 3, 4]), draw.choice([*RULES, CONV, CONV]), sum(lengths)
        cuts = torch.tensor([0, *sorted(draw.randint(0, total) for _ in range(size - 1)), total]).diff().tolist()
        layout = draw.choice([cuts, "contiguous", "zigzag", "zigzag_per_sequence"])
        sharding = {"cu_seqlens": offsets_of(lengths), "layout": layout, "by": draw.choice(["time", "time", "heads"])}
        heads = draw.choice([(1, 4), (2, 4), (5, 5)] if sharding["by"] == "heads" else [(1, 1), (1, 3)])
        inputs = problem(name, sharding, sizes=(8, 5), heads=heads, fused=False, stateful=draw.random() < 0.5)
        options = {} if name == CONV else {"split_time": draw.choice([False, 64])}
        assert_close(*both(ranks, size, sharding, name, CPU, inputs, **options))


@pytest.mark.parametrize("by", ["time", "heads"])
@pytest.mark.parametrize("split_time", [False, 192])
def test_pieces_of_several_segments_and_v_first(ranks, by, split_time):
    sharding = {"cu_seqlens": [0, 250, 260, 3400, 3700], "by": by}
    x, (*gates, state), (d_out, d_state) = problem(RULES[0], sharding, sizes=(16, 8), heads=(1, 3), fused=False)
    inputs = [*x[:4], x[4] / 100], (*gates, state.mT), (d_out, d_state.mT)
    assert_close(*both(ranks, 3, sharding, RULES[0], CPU, inputs, state_v_first=True, split_time=split_time))


@pytest.mark.parametrize("case", ["straddling", "zigzag"])
def test_nan_in_a_layers_padding_reaches_no_gradient(ranks, case):
    size, sharding = SHARDINGS[case]
    layer, x = isodelta.nn.GatedDeltaNet(16, 1, 2, 8, 8), torch.randn(1, sharding["tokens"], 16)
    offsets = torch.tensor(sharding["cu_seqlens"])
    expected = torch.autograd.grad(layer(x, cu_seqlens=offsets).square().sum(), [*layer.parameters()])
    x[:, : offsets[0]] = x[:, offsets[-1] :] = torch.nan
    assert_close(assemble(ranks.run(size, work.padded_layer, sharding, layer, x), ()), expected, 1e-4)


def test_nan_stays_in_its_sequence(ranks):
    sharding = {"cu_seqlens": [0, 60, 160]}
    inputs = problem(RULES[0], sharding, fused=False)
    clean, _ = both(ranks, 4, sharding, RULES[0], CPU, inputs)
    inputs[0][1][:, 3] = inputs[2][0][:, 50] = torch.nan
    dirty, _ = both(ranks, 4, sharding, RULES[0], CPU, inputs)
    assert dirty[0][:, 59].isnan().all()
    for i in (0, *range(2, 7)):
        assert_same_bits(dirty[i][:, 60:], clean[i][:, 60:])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("fla.chunk_gated_delta_rule", "contiguous"),
        ("fla.chunk_gated_delta_rule", "zigzag"),
        ("fla.chunk_kda", "zigzag"),
        ("flash_qla.chunk_gated_delta_rule", "contiguous"),
        ("flash_qla.chunk_gated_delta_rule", "zigzag_per_sequence"),
    ],
)
def test_adapters_take_their_contexts(ranks, name, layout):
    sharding, rule = {"cu_seqlens": [0, 8, 40, 136, 160], "layout": layout}, RULES["kda" in name]
    x, others, (d_out, d_state) = problem(rule, sharding, fused=False, stateful=False)
    found = assemble(ranks.run(4, work.through_adapter, sharding, name, x, d_out), range(6))
    offsets = torch.tensor(sharding["cu_seqlens"])
    o, _, *gradients = work.differentiate(isodelta, rule, CPU, x, others, (d_out, 0 * d_state), cu_seqlens=offsets)
    assert_close(found, [o, *gradients])


def test_flash_qlas_two_passes_with_states(ranks):
    sharding = {"cu_seqlens": [0, 40, 180], "layout": "zigzag_per_sequence"}
    x, others, (d_out, d_state) = problem(RULES[0], sharding, fused=False)
    x[1] = torch.nn.functional.normalize(x[1], dim=3)
    found = assemble(ranks.run(2, work.in_two_passes, sharding, x, others[2], d_out), range(6))
    options = {"cu_seqlens": torch.tensor(sharding["cu_seqlens"]), "normalize_qk": False}
    o, _, *gradients = work.differentiate(isodelta, RULES[0], CPU, x, others, (d_out, 0 * d_state), **options)
    assert_close(found, [o, *gradients])


@pytest.mark.parametrize("by", ["time", "heads"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("heads", "q is torch.float32 [1, T, 5, 8] on cpu on rank 2"),
        ("dtype", "float16"),
        ("gradient", "with a gradient"),
        ("offsets", "offsets"),
        ("scale", "scale is 2.0 on rank 2"),
        ("function", "causal_conv1d on rank 2"),
        ("tokens", "for this rank's tokens"),
        ("gate", "log decay"),
    ],
)
def test_ranks_that_disagree_all_raise(ranks, by, fault, words):
    messages = ranks.run(3, work.disagree, by, fault)
    assert all(words in str(message) for message in messages), messages


@pytest.mark.parametrize("by", ["time", "heads"])
def test_compiled_checkpointed_and_changed_in_place(ranks, by):
    x = list(tokens(Kind(CPU, torch.float32, 8, 8), RULES[0], 50, 2, 2))
    for plain, *others in ranks.run(2, work.in_a_model, by, x):
        assert plain.any()
        assert_same_results(others, [plain, plain])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"cu_seqlens": [0, 9, 5]}, ValueError, "cu_seqlens"),
        ({"cu_seqlens": [0, 2.5]}, TypeError, "cu_seqlens"),
        ({"by": "tokens"}, ValueError, "by is"),
        ({"layout": "ring"}, ValueError, "layout"),
        ({"layout": [4, 4, 4]}, ValueError, "layout"),
        ({"tokens": 5}, ValueError, "number of tokens"),
    ],
)
def test_bad_contexts(ranks, options, error, words):
    with pytest.raises(error, match=words):
        ranks.run(2, work.sharded, {"cu_seqlens": [0, 9]} | options, *[None] * 5)


@pytest.mark.parametrize("by", ["time", "heads"])
def test_the_example_trains_as_one_process_does(ranks, by):
    (alone,), (sharded, _) = ranks.run(1, work.example, by), ranks.run(2, work.example, by)
    assert alone[-1] < alone[0] - 0.3
    assert sharded == pytest.approx(alone, rel=1e-4)
