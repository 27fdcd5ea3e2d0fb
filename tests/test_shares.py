"""The sum of the programs' shares of a gradient."""

import pytest
import torch
from compare import assert_same_bits, relative_error

shares = pytest.importorskip("isodelta._core.shares")


@pytest.mark.gpu
@pytest.mark.parametrize("lanes", [0, 2, 511, 513, 8192, 20_001])
def test_folding_many_first_changes_no_bit(lanes):
    parts = torch.randn(lanes, 336, device="cuda")
    plain, folded = torch.empty(2, 328, device="cuda")
    shares.add(parts, plain, 8)
    shares.add(parts.clone(), folded, 8, many=True)
    assert_same_bits(folded, plain)
    assert relative_error(plain, parts[:, :328].double().sum(0)) < 1e-6
