"""States updated in place, as the engines' adapters use them. These tests also run in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits
from conv.cases import Case
from rowtools import HALF, assert_all_same, randn

import isodelta
from isodelta._conv.call import Pool
from isodelta._conv.pool import convolve
from isodelta.compat import sglang


def plain(case, x, state):
    return isodelta.causal_conv1d(
        x, case.weight, case.bias, activation="silu", initial_state=state, output_final_state=True
    )


def on_pool(case, pool, x=None):
    return convolve(case.x if x is None else x, case.weight, case.bias, "silu", case.cu_seqlens, pool)


def indices(values, device):
    return torch.tensor([0, *values], dtype=torch.int32, device=device)[1:]


def test_padding_gaps_and_fresh_requests(device):
    offsets = [0, 2, 72, 75, 75, 80, 81, 90]
    case = Case.make(device, HALF, 93, offsets=offsets)
    case.x[0, 72:75] = case.x[0, 81:] = torch.nan
    memory = randn(7, 5, 64, dtype=HALF, device=device)
    memory[3] = torch.nan
    expected_memory, expected = memory.clone(), torch.zeros_like(case.x)
    slots, resumes = [5, 1, -1, 4, 3, 2, 6], [True, True, True, False, False, True, True]
    for n in (0, 1, 4, 5):
        state, rows = expected_memory[slots[n], :3].T[None], slice(offsets[n], offsets[n + 1])
        expected[:, rows], state[:] = plain(case, case.x[:, rows], state if resumes[n] else None)
    y = on_pool(case, Pool(memory[:, :4].mT, indices(slots, device), 6, torch.tensor(resumes, device=device)))
    assert_all_same([y, memory], [expected, expected_memory])


def test_drafts_roll_back(device):
    """Each call verifies four tokens, of which some stand. The outputs are those of a prefill of what stood."""
    case = Case.make(device, HALF, 4, batch=2)
    states, slots = randn(3, 64, 6, dtype=HALF, device=device), indices([2, 0], device)
    histories, accepted = states[[2, 0], :, :3], [1, 1]
    for counts in ([4, 1], [2, 3], [1, 4], [1, 1]):
        x = torch.randn_like(case.x)
        y = on_pool(case, Pool(states, slots, accepted=indices(accepted, device)), x)
        assert_same_bits(y, plain(case, x, histories)[0])
        histories = torch.cat([plain(case, x[n : n + 1, :c], histories[n : n + 1])[1] for n, c in enumerate(counts)])
        accepted = counts


def test_windows_receive_the_state_after_each_token(device):
    case = Case.make(device, HALF, 5, batch=3)
    windows = randn(4, 6, 64, 3, dtype=HALF, device=device)
    expected = windows.clone()
    for token in range(5):
        expected[[3, 0], token] = plain(case, case.x[:, : token + 1], case.state)[1][::2]
    on_pool(case, Pool(case.state, windows=windows, window_slots=indices([3, -1, 0], device)))
    assert_same_bits(windows, expected)


def test_a_tree_of_drafts_equals_each_of_its_paths(device):
    """Through SGLang's function. The second request is padding."""
    count = 19  # more than a tile
    case, parents = (
        Case.make(device, HALF, count, batch=2),
        [0, 0, 0, 1, 1, 2, 3, 0, 6, 8, 8, 4, 9, 12, 2, 13, 5, 1, 15],
    )
    children, siblings = [-1] * count, [-1] * count
    for token in range(count - 1, 0, -1):
        siblings[token], children[parents[token]] = children[parents[token]], token
    tree = [torch.tensor([links] * 2, device=device) for links in (children, siblings)]
    found, windows = torch.full((count, 2), 7, device=device).T, case.x.new_zeros(1, count, 64, 3)
    slots, state = indices([0, -1], device), case.state[:1].clone()
    with torch.device("meta"):  # the default device must not matter
        y = sglang.causal_conv1d_update(
            case.x.mT, case.state, case.weight, case.bias, "silu", None, slots, None, windows, slots, *tree, found
        ).mT
    assert found.tolist() == [parents, [7] * count] and not y[1].any()
    states = []
    for token, parent in enumerate(parents):
        expected, after = plain(case, case.x[:1, token : token + 1], states[parent] if token else state)
        states.append(after)
        assert_all_same([y[0, token], windows[0, token]], [expected[0, 0], after[0]])


FAULTS = {
    "must be below the number of slots, 4": ([3, 4], [1, 1], [0, 1]),
    "has 0 accepted tokens": ([3, 0], [1, 0], [0, 1]),
    "has 5 accepted tokens": ([3, 0], [4, 5], [0, 1]),
    "must be below the number of slots, 2": ([3, 0], [1, 1], [0, 2]),
}


def faulty(message, device):
    slots, accepted, rows = (indices(values, device) for values in FAULTS[message])
    states, windows = randn(4, 64, 6, dtype=HALF, device=device), randn(2, 4, 64, 3, dtype=HALF, device=device)
    return Case.make(device, HALF, 4, batch=2), Pool(states, slots, -1, None, accepted, windows, rows)


@pytest.mark.parametrize("message", FAULTS)
def test_faults_give_nan_and_write_nothing(message, kernel_device):
    case, pool = faulty(message, kernel_device)
    before = pool.states[:3].clone(), pool.windows[1].clone()
    y = on_pool(case, pool)
    assert y[0].isfinite().all() and y[1].isnan().all()
    assert_all_same([pool.states[:3], pool.windows[1]], before)


@pytest.mark.parametrize("message", FAULTS)
def test_faults_raise_when_checked(message, device, monkeypatch):
    monkeypatch.setenv("ISODELTA_CHECK", "1")
    case, pool = faulty(message, device)
    before = pool.states.clone()
    with pytest.raises(ValueError, match=message):
        on_pool(case, pool)
    assert_same_bits(pool.states, before)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "tokens"), [(256, 1), (1, 256)])
def test_in_place_never_races(batch, tokens):
    case = Case.make("cuda", HALF, tokens, 8192, batch=batch)
    expected_y, expected_state = plain(case, case.x, case.state)
    wrong = 0
    for _ in range(1000):
        state = case.state.clone()
        wrong += (on_pool(case, Pool(state)) != expected_y).any() | (state != expected_state).any()
    assert wrong == 0


def test_decoding_over_a_slice_of_a_projection(device):
    case = Case.make(device, HALF, 1, 24, batch=3)
    expected = convolve(case.x, case.weight, case.bias, "silu", None, Pool(states := case.state.clone()))
    wide = F.pad(case.x, (8, 16), value=torch.nan)
    x = wide[..., 8:32]
    assert convolve(x, case.weight, case.bias, "silu", None, Pool(case.state), x) is x
    assert_all_same([wide, case.state], [F.pad(expected, (8, 16), value=torch.nan), states])


@pytest.mark.parametrize("name", ["the pool of states", "intermediate_conv_window", "the output"])
def test_an_expanded_tensor_is_not_written(name, device):
    case = Case.make(device, HALF, 1, batch=2)
    targets = {"the pool of states": case.state, "intermediate_conv_window": case.state[:, None], "the output": case.x}
    states, windows, out = (x[:1].expand_as(x) if key == name else x.clone() for key, x in targets.items())
    pool = Pool(states, windows=windows, window_slots=indices([0, 1], device))
    with pytest.raises(ValueError, match=f"^{name} has strides"):
        convolve(case.x, case.weight, None, None, None, pool, out)


def test_autograd_notices_a_pool_that_has_changed(device):
    case = Case.make(device, HALF, 1)
    loss = (torch.ones_like(case.state, requires_grad=True) * case.state).sum()
    on_pool(case, Pool(case.state))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
