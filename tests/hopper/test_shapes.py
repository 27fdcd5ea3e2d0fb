"""The shapes of cluster: exactly one runs, and which one makes no difference."""

import itertools
import math
import random

import pytest
import torch
from compare import assert_same_bits
from delta.cases import Kind, assert_accurate, assert_same_results, offsets_of, run
from delta.test_slots import call, call_on_pool

pytest.importorskip("triton")

from isodelta._delta.hopper import forward, releases, shapes

H100 = {1: 132, 2: 66, 4: 30, 6: 17}
SHAPES = [blocks for blocks in shapes.PACE if blocks != 6 or releases.has_twins()]


def test_the_candidates_divide_all_shares_between_them():
    generator = random.Random(0)
    for _ in range(2000):
        clusters = generator.choice(
            [H100, {1: 114, 2: 57, 4: 27, 6: 14}, {1: 16, 2: 8, 4: 4, 6: 2}, {1: 3, 2: 1, 4: 0}]
        )
        heads, group = generator.randint(1, 40), generator.choice([1, 2, 3, 4, 7, 64, 200])
        tokens, sequences = int(2 ** generator.uniform(0, 20)), int(2 ** generator.uniform(0, 10))
        packed = generator.random() < 0.8
        chosen = shapes.candidates(clusters, heads * group, group, tokens, sequences, packed)
        assert chosen[0].low == -math.inf and chosen[-1].high == math.inf
        assert all(a.low < a.high == b.low < b.high for a, b in itertools.pairwise(chosen))
        assert all(group % x.team_size == 0 and 0 < x.team_size * x.teams <= clusters[x.blocks] for x in chosen)
        assert len(chosen) == 1 or (packed and sequences > 1)


@pytest.mark.parametrize(
    ("v_heads", "sequences", "blocks"), [(8, 1, 6), (16, 1, 6), (32, 1, 4), (64, 1, 2), (32, 4, 1), (32, 999, 1)]
)
def test_more_streams_get_smaller_clusters(v_heads, sequences, blocks):
    assert shapes.candidates(H100, v_heads, 2, 8192, sequences, packed=False)[0].blocks == blocks


@pytest.mark.parametrize(("tokens", "launched"), [(8192, [2, 4]), (2**20, [2, 4, 6])])
def test_a_small_possible_gain_is_not_worth_a_launch(tokens, launched):
    assert [shape.blocks for shape in shapes.candidates(H100, 8, 4, tokens, 8, packed=True)] == launched


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def tuned(request):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    yield Kind(torch.device("cuda:0"), request.param, 128, 128)
    forward._plan.cache_clear()


def force(monkeypatch, blocks, team_size, teams):
    monkeypatch.setattr(shapes, "candidates", lambda *_: [shapes.Shape(blocks, team_size, teams, -math.inf, math.inf)])
    forward._plan.cache_clear()


@pytest.mark.gpu
def test_every_shape_and_cut_gives_the_same_bits(tuned, monkeypatch):
    """Few teams cut the streams at other tiles, and 150 are more than run at once."""
    offsets = offsets_of([700, 37, 0, 1, 64, 300, 1290, 0, 0, 129])
    x, states = tuned.tokens(offsets[-1] + 50, 8, 16), tuned.states(len(offsets) - 1, 16)
    x = x._replace(k=x.k * 10 ** (5 * torch.rand_like(x.k[..., :1]) - 2))  # fp16 rescales such keys
    assert_accurate(x, offsets, states)
    expected = run(x, offsets, states)
    for blocks, team_size, teams in itertools.product(SHAPES, (1, 2), (1, 3, 7, 15, 150)):
        force(monkeypatch, blocks, team_size, teams)
        assert_same_results(run(x, offsets, states), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shift", [0, 3])
def test_every_shape_leaves_the_same_narrow_checkpoints(tuned, shift, monkeypatch):
    """V first and at any alignment, where a cluster of four uses its outbox. The fourth sequence is padding."""
    offsets = offsets_of([700, 37, 0, 130, 64, 300])
    x, start, entries = tuned.tokens(offsets[-1]), tuned.states(6), offsets[-1] // 64 + 6
    rows = torch.randperm(entries).tolist()
    rows[1], rows[-2] = -1, entries
    states = {"initial": start, "initial_slots": tuned.indices([0, 1, 2, -1, 4, 5])}
    states["checkpoint_rows"] = tuned.indices(rows)
    expected = tuned.states(entries).mT
    before = torch.cat([x.v.new_ones(shift), expected.mT.flatten().to(tuned.dtype)])
    call(x, offsets, checkpoints=expected, **states)
    for blocks, teams in itertools.product((1, 2, 4), (1, 3, 7, 30)):
        force(monkeypatch, blocks, 1, teams)
        kept = before.clone()[shift:].view(expected.shape).mT
        call(x, offsets, checkpoints=kept, **states)
        assert_same_bits(kept, expected.to(tuned.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", SHAPES)
def test_every_shape_finishes_alike_beside_other_work(tuned, blocks, monkeypatch):
    offsets = offsets_of([3000, *torch.randint(0, 400, (60,)).tolist()])
    x, states = tuned.tokens(offsets[-1], 4, 12), tuned.states(len(offsets) - 1, 12)
    offsets = tuned.indices(offsets)
    expected = run(x, offsets, states)
    force(monkeypatch, blocks, 3, 40 // blocks)
    noise, other = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    for i in range(100):
        with torch.cuda.stream(other):
            noise[: 128 * (i % 32)] @ noise
        assert_same_results(run(x, offsets, states), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", SHAPES)
def test_every_shape_updates_a_pool_in_place(tuned, blocks, monkeypatch):
    """With so few tiles, one chain of a cluster could write a state before another has read it."""
    offsets = offsets_of(torch.randint(0, 200, (200,)).tolist())
    x, states = tuned.tokens(offsets[-1], 2, 4), tuned.states(200, 4)
    expected = run(x, offsets, states)
    force(monkeypatch, blocks, 2, 7)
    for _ in range(20):
        pool = states.clone()
        assert_same_results((call_on_pool(tuned, x, offsets, pool, [*range(200)]), pool), expected)


@pytest.mark.gpu
def test_calls_that_feed_each_other_without_a_gap(tuned):
    """Launches overlap, and a call is up to three of them, so each must still see all of the one before."""
    count, v_heads = 8, 32
    x, start = tuned.tokens(4096, 16, v_heads), tuned.states(count, v_heads)
    cuts = [
        tuned.indices(offsets_of(n)) for n in ([512] * 8, [1536] + [320] * 7, [4089] + [1] * 7)
    ]  # one for each shape

    def chain_of_calls(pause):
        v, state = x.v, start
        for offsets in cuts * 4 + cuts[::-1] * 4:
            v, state = run(x._replace(v=v), offsets, state, scale=1.0)
            pause()
        return v, state

    assert_same_results(chain_of_calls(lambda: None), chain_of_calls(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.parametrize("normalize", [True, False])
def test_a_replay_up_to_any_row_reproduces_that_row(tuned, normalize):
    """What exact decode rests on: the open tile, with zeros for the tokens to come, gives the full tile's bits."""
    x, state = tuned.tokens(64), tuned.states(1)
    x = x if normalize else x.with_unit_rows()
    whole, _ = run(x, None, state, normalize_qk=normalize)
    prefixes = x.map(lambda tensor: torch.cat([tensor[:, :rows] for rows in range(1, 65)], 1))
    offsets = offsets_of(range(1, 65))
    replayed, _ = run(prefixes, offsets, state.expand(64, -1, -1, -1), normalize_qk=normalize)
    assert_same_bits(replayed[:, [end - 1 for end in offsets[1:]]], whole)
