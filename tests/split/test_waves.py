"""`split_time=True` with 9 to 16 value heads on Hopper, where first segments run beside the others' maps."""

import functools

import pytest
import torch
from compare import assert_same_bits, relative_error
from delta.cases import Kind, assert_same_results, offsets_of, run

import isodelta
from isodelta._delta import ops

pytestmark = pytest.mark.gpu
CUT = 1536 * 9  # the shortest sequence that is, at 9 value heads


@pytest.fixture
def kind():
    if ops.choose_path(torch.device("cuda", 0), torch.bfloat16, 128, 128) != "hopper":
        pytest.skip("needs Hopper")
    return Kind(torch.device("cuda"), torch.bfloat16, 128, 128)


def tokens(kind, length):
    """Heads of every reach, and writes so weak that the state outlives a segment."""
    x = kind.tokens(length, 3, 9)
    return x._replace(g=-torch.rand_like(x.g) * torch.logspace(-6, 0, 9, device="cuda"), beta=x.beta / 30)


def poisoned(x, *arguments, **options):
    """The allocator hands the output this memory again."""
    torch.full_like(x.v, 7.0)
    return run(x, *arguments, split_time=True, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_errors_are_the_serial_paths(kind, dtype):
    x, state = tokens(kind._replace(dtype=dtype), CUT + 37), kind.states(1, 9)
    split, serial = poisoned(x, [0, CUT + 37], state), run(x, [0, CUT + 37], state)
    exact = run(x, None, state, rule=isodelta.reference.gated_delta_rule)
    for a, b, c in zip(split, serial, exact, strict=True):
        assert not torch.equal(a, b) and relative_error(a, c) <= 1.1 * relative_error(b, c)


def test_bits_repeat_in_any_batch(kind):
    offsets = [5 + x for x in offsets_of([100, CUT, 0, CUT - 1, 40_001, *[3] * 300, 20_000])]
    x, states = tokens(kind, offsets[-1] + 70), kind.states(len(offsets) - 1, 9)
    x.v[:, offsets[5] : offsets[6]] = torch.nan
    o, final = poisoned(x, offsets, states)
    assert not o[:, :5].any() and not o[:, -70:].any()
    for n in (0, 1, 3, 4, 6, len(states) - 1):
        (start, end), own = offsets[n : n + 2], slice(n, n + 1)
        alone = run(x.cut(start, end), [0, end - start], states[own], split_time=end - start >= CUT)
        assert_same_results((o[:, start:end], final[own]), alone)
    assert_same_bits(final[2], states[2])


def test_dense_batches_and_forms_of_state(kind):
    x, states = tokens(kind, 2 * CUT), kind.states(2, 9)
    o, final = run(x, [0, CUT, 2 * CUT], states, split_time=True)
    dense = functools.partial(isodelta.gated_delta_rule, *x.map(lambda y: y[0].unflatten(0, (2, CUT))), split_time=True)
    found = dense(initial_state=states.mT.contiguous(), output_final_state=True, state_v_first=True)
    assert_same_results((found[0].view(o.shape), found[1].mT), (o, final))
    assert_same_bits(dense(initial_state=states)[0].view(o.shape), o)


@pytest.mark.parametrize("bad", [0, 2, 3])
def test_bad_offsets_give_nan(kind, bad):
    offsets = [0, CUT, CUT + 9, 2 * CUT + 9, 2 * CUT + 50]
    x, states, sound = tokens(kind, offsets[-1]), kind.states(4, 9), max(bad - 1, 0)
    good, found = (
        run(x, offsets, states, split_time=True),
        poisoned(x, [*offsets[:bad], -3, *offsets[bad + 1 :]], states),
    )
    for a, b, end in zip((good[0][0], good[1]), (found[0][0], found[1]), (offsets[sound], sound), strict=True):
        assert_same_bits(b[:end], a[:end])
        assert b[end:].isnan().all()


def test_a_graph_replays_with_other_offsets(kind):
    x, offsets, states = tokens(kind, 30_000), kind.indices([0, 100, 200, 300]), kind.states(3, 9)
    for _ in range(3):
        run(x, offsets, states, split_time=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run(x, offsets, states, split_time=True)
    for ends in ([0, 1, 29_000, 29_990], [0, CUT, CUT, 30_000], [0, 9000, 18_000, 27_000]):
        offsets.copy_(kind.indices(ends))
        graph.replay()
        assert_same_results(replayed, run(x, offsets, states, split_time=True))
