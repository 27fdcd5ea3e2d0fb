"""Accuracy and bits. These tests also run in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from rowtools import DTYPES, HALF, INTERPRETED, assert_accurate, assert_all_same, randn, views, with_gradients

import isodelta


def inputs(device, dtype, head_dim=64, grid=(2, 3, 4, 5, 3)):
    """q, k, gradients for both, and the tables."""
    tables = isodelta.rope_3d_tables(*grid[1:4], head_dim, device=device)
    return *randn(4, *grid, head_dim, dtype=dtype, device=device), tables


@pytest.mark.parametrize(
    ("head_dim", "dtype"), [(64, dtype) for dtype in DTYPES] + [(8, HALF), (24, HALF), (4104, HALF)], ids=str
)
def test_against_the_oracle(head_dim, dtype, device):
    q, k, dq, dk, tables = inputs(device, dtype, head_dim, (2, 3, 4, 5, 3) if head_dim < 100 else (1, 2, 1, 2, 1))
    results = with_gradients(lambda q, k: isodelta.rope_3d(q, k, tables), [q, k], [dq, dk])
    exact = with_gradients(lambda q, k: isodelta.reference.rope_3d(q, k, tables), [q.double(), k.double()], [dq, dk])
    assert_accurate(results, exact)


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, HALF), (24, torch.float32)], ids=str)
def test_fusing_changes_no_bit(head_dim, dtype, device):
    q, k, dq, dk, tables = inputs(device, dtype, head_dim)
    weights = list(randn(2, head_dim, dtype=dtype, device=device))

    def fused(q, k, q_weight, k_weight, library=isodelta):
        return library.rope_3d(q, k, tables, q_norm_weight=q_weight, k_norm_weight=k_weight, eps=0.01, q_scale=0.3)

    def steps(q, k, q_weight, k_weight):
        return isodelta.rope_3d(
            isodelta.rms_norm(q, q_weight, 0.01) * 0.3, isodelta.rms_norm(k, k_weight, 0.01), tables
        )

    expected = with_gradients(steps, [q, k, *weights], [dq, dk])
    assert_all_same(fused(q, k, *weights), expected[:2])
    assert_all_same(with_gradients(fused, [q, k, *weights], [dq, dk]), expected)
    assert_accurate(expected[:2], fused(q, k, *weights, isodelta.reference), 2)


def test_strides_alignment_batch_and_heads_change_no_bit(device):
    q, k, _, _, tables = inputs(device, HALF, grid=(2, 2, 1, 3, 3))
    expected = isodelta.rope_3d(q, k, tables)
    strided = isodelta.Rope3DTables(*(table.T.contiguous().T for table in tables))
    for moved in zip(views(q), views(k), strict=True):
        assert_all_same(isodelta.rope_3d(*moved, strided), expected)
    part = (slice(1, 2), ..., slice(1, 2), slice(None))
    assert_all_same(isodelta.rope_3d(q[part], k[part], tables), [x[part] for x in expected])


def test_any_split_of_the_channels(device):
    q, k = torch.randn(2, 1, 2, 3, 4, 1, 10, device=device)
    tables = isodelta.Rope3DTables(
        *(torch.randn(shape, device=device) for shape in [(2, 3)] * 2 + [(3, 0)] * 2 + [(4, 2)] * 2)
    )
    assert_accurate(isodelta.rope_3d(q, k, tables), isodelta.reference.rope_3d(q, k, tables))


@pytest.mark.parametrize("grid", [(0, 2, 2, 2, 2), (1, 0, 2, 2, 2), (1, 2, 2, 2, 0)], ids=str)
def test_an_empty_axis(grid, device):
    q, k, dq, dk, tables = inputs(device, HALF, grid=grid)
    assert all(
        x.shape == q.shape for x in with_gradients(lambda q, k: isodelta.rope_3d(q, k, tables), [q, k], [dq, dk])
    )


def test_fused_gradients_over_many_tiles(device, monkeypatch):
    """Each program then steps through positions with a carry in every axis."""
    if INTERPRETED:
        from isodelta._norm import tiling

        monkeypatch.setattr(tiling, "backward", lambda *call, plan=tiling.backward: replace(plan(*call), lanes=1))
    grid = (2, 3, 2, 5, 3) if device.type == "cpu" else (2, 7, 31, 33, 5)
    q, k, dq, dk, tables = inputs(device, HALF, 40, grid)
    leaves = [list(views(q))[1], k, *torch.randn(2, 40, device=device)]

    def fused(q, k, q_weight, k_weight):
        return isodelta.rope_3d(q, k, tables, q_norm_weight=q_weight, k_norm_weight=k_weight, eps=0.0)

    def steps(q, k, q_weight, k_weight):
        return isodelta.rope_3d(isodelta.rms_norm(q, q_weight, 0.0), isodelta.rms_norm(k, k_weight, 0.0), tables)

    assert_all_same(with_gradients(fused, leaves, [dq, dk]), with_gradients(steps, leaves, [dq, dk]))
