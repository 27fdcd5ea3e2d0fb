"""Errors, PyTorch's features and the adapter."""

import pytest
import torch
from rope.test_values import inputs
from rowtools import assert_all_same, assert_at_home_in_pytorch

import isodelta
from isodelta.compat import sglang

Q, TABLES = torch.ones(1, 2, 3, 4, 1, 16), isodelta.rope_3d_tables(2, 3, 4, 16)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, r"q has shape \[2, 3, 4, 1, 16\]", {"q": Q[0]}),
        (TypeError, "k has dtype torch.float16", {"k": Q.half()}),
        (ValueError, "k has shape", {"k": Q[..., :8]}),
        (TypeError, "tables is a tuple", {"tables": tuple(TABLES)}),
        (ValueError, r"tables.cos_h has shape \[4, 3\]", {"tables": isodelta.rope_3d_tables(2, 4, 3, 16)}),
        (ValueError, r"tables.sin_w has shape \[4, 1\]", {"tables": TABLES._replace(sin_w=torch.ones(4, 1))}),
        (ValueError, r"tables.cos_t has shape \[\]", {"tables": TABLES._replace(cos_t=torch.ones(()))}),
        (TypeError, "tables.cos_t has dtype", {"tables": TABLES._replace(cos_t=TABLES.cos_t.half())}),
        (ValueError, "tables cover 24 channels", {"tables": isodelta.rope_3d_tables(2, 3, 4, 24)}),
        (
            ValueError,
            "must be detached",
            {"tables": isodelta.rope_3d_tables(torch.ones(2, requires_grad=True), 3, 4, 16)},
        ),
        (ValueError, r"k_norm_weight has shape \[8\]", {"k_norm_weight": torch.ones(8)}),
        (TypeError, "q_scale is a Tensor", {"q_scale": torch.ones(())}),
    ],
)
def test_bad_input(error, message, changes):
    with pytest.raises(error, match=message):
        isodelta.rope_3d(**{"q": Q, "k": Q, "tables": TABLES} | changes)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "head_dim is 12", {"head_dim": 12}),
        (ValueError, "height is -1", {"height": -1}),
        (TypeError, "frames is a float", {"frames": 2.0}),
        (ValueError, r"frames has shape \[\]", {"frames": torch.tensor(2)}),
        (ValueError, "base is 0", {"base": 0}),
    ],
)
def test_bad_tables(error, message, changes):
    with pytest.raises(error, match=message):
        isodelta.rope_3d_tables(**{"frames": 2, "height": 3, "width": 4, "head_dim": 16} | changes)


def test_at_home_in_pytorch(device):
    q, k, dq, dk, _ = inputs(device, torch.bfloat16)

    def call(q, k, weight):
        tables = isodelta.rope_3d_tables(*q.shape[1:4], 64, device=device)
        return isodelta.rope_3d(q, k, tables, q_norm_weight=weight, q_scale=0.125)

    assert_at_home_in_pytorch(call, [q, k, torch.randn(64, device=device)], [dq, dk])


def test_opcheck():
    q, k = (torch.randn_like(Q, requires_grad=True) for _ in range(2))
    torch.library.opcheck(torch.ops.isodelta.rope_3d, (q, k, list(TABLES), 0.5, False))
    weight = torch.randn(16, requires_grad=True)
    torch.library.opcheck(torch.ops.isodelta.normalized_rope_3d, (q, k, list(TABLES), weight, None, 0.1, 0.5))


def test_sglangs_function(device):
    q, k, _, _, tables = inputs(device, torch.float16)
    assert_all_same(sglang.fused_ltx25_decoder_rope(q, k, *tables, 16, 24), isodelta.rope_3d(q, k, tables))
    with pytest.raises(ValueError, match="dim_h is 16"):
        sglang.fused_ltx25_decoder_rope(q, k, *tables, 16, 16)
