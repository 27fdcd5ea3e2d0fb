"""Bad input raises before anything runs, naming the argument, what it got and what it needs."""

import re

import numpy as np
import pytest
import torch
from delta.cases import Kind, run

import isodelta
from isodelta import Gates


def ones(*shape, **options):
    return torch.ones(shape, **options)


def index(*values):
    return torch.tensor(values, dtype=torch.int32)


# Each case changes a good call with B, T, H, HV, K, V = 1, 9, 2, 4, 16, 32.
WRONG_TYPES = {
    "q is a list; it must be a tensor": lambda: {"q": [1.0]},
    "g is a NoneType; it must be a tensor": lambda: {"g": None},
    "q has dtype torch.float64; it must be torch.bfloat16 or": lambda: {"q": ones(1, 9, 2, 16).double()},
    "k has dtype torch.float16; it must be torch.float32": lambda: {"k": ones(1, 9, 2, 16).half()},
    "v has dtype torch.bfloat16; it must be torch.float32": lambda: {"v": ones(1, 9, 4, 32).bfloat16()},
    "beta has dtype torch.int64": lambda: {"beta": ones(1, 9, 4).long()},
    "g is a sparse or nested tensor": lambda: {"g": ones(1, 9, 4).to_sparse()},
    "normalize_qk is a numpy.bool": lambda: {"normalize_qk": np.True_},
    "cu_seqlens is a list": lambda: {"cu_seqlens": [0, 9]},
    "cu_seqlens has dtype torch.float32; it must be torch.int32 or torch.int64": lambda: {"cu_seqlens": ones(2)},
    "initial_state has dtype torch.float64": lambda: {"initial_state": ones(1, 4, 16, 32).double()},
    "scale is a Tensor; it must be a number": lambda: {"scale": ones()},
    "normalize_qk is a str; it must be True or False": lambda: {"normalize_qk": "no"},
    "output_final_state is a NoneType": lambda: {"output_final_state": None},
    "state_v_first is a int": lambda: {"state_v_first": 1},
    "gates is a tuple; it must be an isodelta.Gates or None": lambda: {"gates": (ones(4), ones(4))},
    "A_log is a NoneType": lambda: {"gates": Gates(None)},
    "dt_bias is a float": lambda: {"gates": Gates(ones(4), 0.5)},
    "beta_scale is a NoneType": lambda: {"gates": Gates(ones(4), beta_scale=None)},
    "unexpected keyword argument 'seq_idx'": lambda: {"seq_idx": index(0)},
}
WRONG_VALUES = {
    "q has shape [9, 2, 16]; it must be [B, T, H, K]": lambda: {"q": ones(9, 2, 16)},
    "v has shape [1, 9, 128]; it must be [B, T, HV, V]": lambda: {"v": ones(1, 9, 128)},
    "k has shape [1, 9, 4, 16]; it must be [B, T, H, K] = [1, 9, 2, 16]": lambda: {"k": ones(1, 9, 4, 16)},
    "v has shape [1, 8, 4, 32]; it must be [B, T, HV, V] = [1, 9, 4, 32]": lambda: {"v": ones(1, 8, 4, 32)},
    "g has shape [1, 9, 4, 16]; it must be [B, T, HV] = [1, 9, 4]": lambda: {"g": ones(1, 9, 4, 16)},
    "beta has shape [1, 9, 2]; it must be [B, T, HV] = [1, 9, 4]": lambda: {"beta": ones(1, 9, 2)},
    "v has 4 heads; it must have a positive multiple of the 3 heads": lambda: dict.fromkeys("qk", ones(1, 9, 3, 16)),
    "multiple of the 0 heads": lambda: dict.fromkeys("qk", ones(1, 9, 0, 16)),
    "q and k have head size 257; it must be from 1 to 256": lambda: dict.fromkeys("qk", ones(1, 9, 2, 257)),
    "v has head size 513; it must be from 1 to 512": lambda: {"v": ones(1, 9, 4, 513)},
    "v has head size 0": lambda: {"v": ones(1, 9, 4, 0)},
    "k is on meta; it must be on": lambda: {"k": ones(1, 9, 2, 16, device="meta")},
    "cu_seqlens is on meta": lambda: {"cu_seqlens": index(0, 9).to("meta")},
    "cu_seqlens has shape [0]; it must be [N + 1]": lambda: {"cu_seqlens": index()},
    "cu_seqlens has shape [1, 2]": lambda: {"cu_seqlens": index(0, 9)[None]},
    "initial_state has shape [4, 16, 32]; it must be [N, HV, K, V]": lambda: {"initial_state": ones(4, 16, 32)},
    "it must be [N, HV, K, V] = [2, 4, 16, 32]": lambda: {
        "initial_state": ones(1, 4, 16, 32),
        "cu_seqlens": index(0, 4, 9),
    },
    "it must be [N, HV, V, K] = [1, 4, 32, 16]": lambda: {"initial_state": ones(1, 4, 16, 32), "state_v_first": True},
    "scale is nan; it must be finite": lambda: {"scale": torch.nan},
    "A_log has shape [2]; it must be [HV] = [4]": lambda: {"gates": Gates(ones(2))},
    "dt_bias has shape [1, 4]": lambda: {"gates": Gates(ones(4), ones(1, 4))},
    "beta_scale is 3.0; it must be from 0 to 2": lambda: {"gates": Gates(ones(4), beta_scale=3)},
    "lower_bound is 5; it bounds a log decay": lambda: {"gates": Gates(ones(4), lower_bound=5)},
}


@pytest.fixture
def small(device):
    return Kind(device, torch.float32, 16, 32)


@pytest.mark.parametrize("message", [*WRONG_TYPES, *WRONG_VALUES])
def test_bad_form(small, message):
    with small.device:
        change = (WRONG_TYPES | WRONG_VALUES)[message]()
    with pytest.raises(TypeError if message in WRONG_TYPES else ValueError, match=re.escape(message)):
        isodelta.gated_delta_rule(**(small.tokens(9)._asdict() | change))


def test_offsets_need_a_batch_of_one(small):
    with pytest.raises(ValueError, match="the batch size is 2; with cu_seqlens it must be 1"):
        run(small.tokens(9, batch=2))


def test_offsets_left_on_the_host(gpu_kind):
    with pytest.raises(ValueError, match="cu_seqlens is on cpu; it must be on cuda:0"):
        run(gpu_kind.tokens(9), index(0, 9))


@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 5, 4, 9], r"\[2\] is 4; .* from 5 to 9"),
        ([0, 10], r"\[1\] is 10; .* from 0 to 9"),
        ([-1, 9], r"\[0\] is -1"),
    ],
)
def test_checking_names_a_bad_offset(small, offsets, message):
    with pytest.raises(ValueError, match="cu_seqlens" + message):
        run(small.tokens(9), offsets)


@pytest.mark.usefixtures("checking")
def test_checking_names_a_positive_gate(kind):
    x = kind.tokens(9)
    x.g[0, 8, 1] = 0.6
    assert run(x, [0, 8])[0].isfinite().all()
    with pytest.raises(ValueError, match=r"g holds 0\.6; it is a log decay, so it must be at most 0"):
        run(x)


@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize("beta", [-0.5, 2.5])
def test_checking_names_a_strength_out_of_range(kind, beta):
    x = kind.tokens(9)
    x.beta[0, 8, 1] = beta
    assert run(x, [0, 8])[0].isfinite().all()
    with pytest.raises(ValueError, match=f"beta holds {beta}; it is a write strength, not a logit"):
        run(x)


@pytest.mark.usefixtures("checking")
def test_checking_names_raw_keys(any_kind):
    x = any_kind.tokens(1024).with_gates(0, 1)
    with pytest.raises(ValueError, match="not finite because the keys k are not normalised"):
        run(x, normalize_qk=False)


@pytest.mark.usefixtures("checking")
def test_checking_does_not_blame_unit_keys(kind):
    x = kind.tokens(70).with_unit_rows().with_gates(0, 2)
    x.v[:, 0] = torch.nan
    assert run(x, normalize_qk=False)[0].isnan().all()
