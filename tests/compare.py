"""Comparisons that NaN cannot pass by accident."""

import torch


def relative_error(actual, expected):
    """Relative L2 error; NaN if `actual` holds one, so that every bound on it fails."""
    assert actual.shape == expected.shape
    actual, expected = actual.double(), expected.double().to(actual.device)
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def lazily_negated(x):
    """Equal to x, but its memory holds -x, as that of `z.conj().imag` does."""
    return (-x)._neg_view()


def without_memory(x):
    """Zeros, like the gradient of `sgn`."""
    return torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    differs = actual.detach().view(integer) != expected.detach().view(integer)
    assert not differs.any(), f"{differs.sum()} of {differs.numel()} differ, first at {differs.nonzero()[0].tolist()}"
