"""Errors, PyTorch's features and the engines' adapters."""

import pytest
import torch
from compare import assert_same_bits
from conv.cases import Case
from conv.test_pool import indices, plain
from rowtools import assert_all_same, assert_at_home_in_pytorch, randn

import isodelta
from isodelta.compat import sglang, vllm

X, W = torch.ones(1, 5, 6), torch.ones(6, 4)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, "x has dtype torch.int64", {"x": X.long()}),
        (ValueError, r"x has shape \[5, 6\]", {"x": X[0]}),
        (ValueError, r"weight has shape \[4, 6\]", {"weight": W.T}),
        (ValueError, r"weight has shape \[6, 1, 4\]", {"weight": W[:, None]}),
        (ValueError, "W from 2 to 8", {"weight": W[:, :1]}),
        (ValueError, "W from 2 to 8", {"weight": torch.ones(6, 9)}),
        (ValueError, r"bias has shape \[4\]", {"bias": W[0]}),
        (ValueError, "activation is 'relu'", {"activation": "relu"}),
        (ValueError, r"initial_state has shape \[1, 6, 4\]", {"initial_state": W[None]}),
        (ValueError, "batch size is 2", {"x": X.expand(2, 5, 6), "cu_seqlens": torch.tensor([0, 5])}),
        (ValueError, r"cu_seqlens\[1\] is 6", {"cu_seqlens": torch.tensor([0, 6])}),
        (TypeError, "output_final_state is a int", {"output_final_state": 1}),
        (TypeError, "seq_idx", {"seq_idx": None}),
    ],
)
def test_bad_input(error, message, changes):
    with pytest.raises(error, match=message):
        isodelta.causal_conv1d(**{"x": X, "weight": W} | changes)


def test_at_home_in_pytorch(device):
    case = Case.make(device, torch.bfloat16, 20, offsets=[0, 7, 20])

    def call(x, weight, bias, state):
        options = {"activation": "silu", "cu_seqlens": case.cu_seqlens, "output_final_state": True}
        return isodelta.causal_conv1d(x, weight, bias, initial_state=state, **options)

    assert_at_home_in_pytorch(call, [case.x, case.weight, case.bias, case.state], [case.dy, case.dfinal])


def test_only_the_state_is_used():
    x = torch.randn(1, 5, 6, requires_grad=True)
    isodelta.causal_conv1d(x, W, output_final_state=True)[1].sum().backward()
    assert x.grad[0, :, 0].tolist() == [0, 0, 1, 1, 1]


def test_opcheck():
    case = Case.make("cpu", torch.float32, 9, 6, offsets=[0, 2, 9])
    x, weight, bias, states, offsets = case.x, case.weight, case.bias, case.state.clone(), case.cu_seqlens
    torch.library.opcheck(
        torch.ops.isodelta.causal_conv1d_on_pool,
        (x, weight, bias, True, offsets, states, None, -1, *[None] * 7),
    )
    x, weight, bias, state = (x.requires_grad_() for x in (x, weight, bias, case.state))
    torch.library.opcheck(torch.ops.isodelta.causal_conv1d, (x, weight, bias, offsets, state, True, True))
    torch.library.opcheck(torch.ops.isodelta.causal_conv1d, (x, weight, None, None, None, False, False))


@pytest.mark.parametrize("engine", [sglang, vllm], ids=["sglang", "vllm"])
def test_prefill_then_decode_equals_one_call(engine, device):
    """The second request has slot 0, which is padding in vLLM alone."""
    case = Case.make(device, torch.bfloat16, 12, batch=2)
    expected, final = plain(case, case.x, None)
    pool, slots = randn(3, 3, 64, dtype=torch.bfloat16, device=device).mT, indices([2, 0], device)
    expected_pool = pool.clone()
    expected_pool[2] = final[0]
    if engine is vllm:
        expected[1] = 0
    else:
        expected_pool[0] = final[1]

    def prefill(x, **options):
        offsets = indices([0, x.shape[1], 2 * x.shape[1]], device)
        y = engine.causal_conv1d_fn(
            x.flatten(0, 1).T, case.weight, case.bias, pool, offsets, cache_indices=slots, **options
        )
        return y.T.reshape(x.shape)

    def update(x):
        y = engine.causal_conv1d_update(x, pool, case.weight, case.bias, True, conv_state_indices=slots)
        assert (y is x) == (engine is vllm)
        return y

    first, second, single, several = case.x.clone().split([5, 2, 1, 4], 1)
    pieces = (
        prefill(first),
        prefill(second, has_initial_state=slots >= 0),
        update(single[:, 0])[:, None],
        update(several.mT).mT,
    )
    assert_all_same([torch.cat(pieces, 1), pool], [expected, expected_pool])


def test_sglang_splits_its_output():
    x, arguments = torch.randn(6, 5), (W, None, torch.zeros(1, 6, 3), torch.tensor([0, 5]), [5])
    y = sglang.causal_conv1d_fn(x, *arguments)
    assert_same_bits(sglang.causal_conv1d_fn(x, *arguments, output_split_size=2), torch.stack(y.T.split(2, 1)))


def test_sglang_fills_overlapping_windows(device):
    case = Case.make(device, torch.bfloat16, 4)
    row = case.x.new_zeros(1, 64, 6)
    expected = torch.cat([case.state[..., 1:], case.x.mT], 2)
    options = {
        "intermediate_conv_window": row.unfold(2, 3, 1).transpose(1, 2),
        "intermediate_state_indices": indices([0], device),
    }
    sglang.causal_conv1d_update(case.x.mT, case.state, case.weight, **options)
    assert_same_bits(row, expected)


def test_vllm_verifies_ragged_drafts(device):
    case = Case.make(device, torch.bfloat16, 5, offsets=[0, 4, 4, 5])
    pool, out = randn(4, 64, 6, dtype=torch.bfloat16, device=device), torch.empty_like(case.x[0])
    before, slots, accepted = pool.clone(), indices([1, 2, 3], device), indices([2, 1, 4], device)
    y = vllm.causal_conv1d_update(
        case.x[0], pool, case.weight, case.bias, "silu", slots, accepted, case.cu_seqlens, 4, out=out
    )
    expected = plain(case, case.x[:, :4], before[1:2, :, 1:4])[0], plain(case, case.x[:, 4:], before[3:, :, 3:])[0]
    assert y is out
    assert_all_same([y, pool[2]], [torch.cat(expected, 1)[0], before[2]])


def test_an_adapter_compiles_and_updates_its_pool():
    case = Case.make("cpu", torch.float32, 1, batch=2)
    expected = plain(case, case.x, case.state)
    update = torch.compile(sglang.causal_conv1d_update, fullgraph=True, backend="aot_eager")
    y = update(case.x[:, 0], case.state, torch.nn.Parameter(case.weight), case.bias, "silu")
    assert_all_same([y[:, None], case.state], expected)


@pytest.mark.parametrize(
    ("error", "message", "engine", "changes"),
    [
        (ValueError, "cache_seqlens is not supported", sglang, {"cache_seqlens": torch.zeros(2)}),
        (ValueError, r"pool of states has shape \[2, 6, 2\]", sglang, {"conv_state": torch.ones(2, 6, 2)}),
        (ValueError, r"pool of states has shape \[1, 6, 3\]", sglang, {"conv_state": torch.ones(1, 6, 3)}),
        (TypeError, "retrieve_next_sibling is a None", sglang, {"retrieve_next_token": torch.tensor([[-1], [-1]])}),
        (ValueError, "repeats slot 1", sglang, {"conv_state_indices": torch.tensor([1, 1])}),
        (ValueError, r"indices has shape \[1\]", vllm, {"conv_state_indices": torch.tensor([1])}),
        (
            TypeError,
            "intermediate_state_indices is a None",
            sglang,
            {"intermediate_conv_window": torch.ones(2, 1, 6, 3)},
        ),
        (ValueError, r"out has shape \[6\]", vllm, {"out": torch.ones(6)}),
        (ValueError, "must not overlap", vllm, {"x": torch.ones(6).expand(2, 6)}),
        (TypeError, "null_block_id is a str", vllm, {"null_block_id": "0"}),
    ],
)
def test_bad_input_to_an_adapter(error, message, engine, changes):
    pool = torch.zeros(2, 6, 3)
    with pytest.raises(error, match=message):
        engine.causal_conv1d_update(**{"x": torch.ones(2, 6), "conv_state": pool, "weight": W} | changes)
    assert not pool.any()
