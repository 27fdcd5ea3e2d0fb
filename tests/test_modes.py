"""Every operator under torch's global modes and with its lazy tensors: it gives the usual results, or raises."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compare import lazily_negated, without_memory
from rowtools import assert_all_same, with_gradients
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from isodelta._core import rows
from isodelta._tools import probes

NAMES = ["gdn_fp32", "kda_32x48", "gdn_split_32x48", "gdn_cache_32x48", "pools", "intermediates", "convolution"]
NAMES += ["norms", "rotation", "linear"]


@pytest.fixture(params=NAMES)
def probe(request, device):
    return probes.PROBES[request.param](probes.Draw(request.param, device))


def test_forward_mode_raises(probe):
    """Torch takes a derivative that is missing as zero."""
    first, *rest = probe.inputs
    with forward_ad.dual_level():
        for _ in range(3):  # tensors without a tangent are served, and leave no plan that would serve one with
            probe.ours(first, *rest)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            probe.ours(forward_ad.make_dual(first, torch.ones_like(first)), *rest)


@pytest.mark.parametrize("probe", [name for name in NAMES if "cache" not in name], indirect=True)
def test_jvp_raises(probe):
    first, *rest = probe.inputs
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: probe.ours(x, *rest), (first,), (first,))


def test_the_default_device_and_dtype_do_not_matter(probe):
    expected = tree_leaves(probe.ours(*probe.inputs))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = tree_leaves(probe.ours(*probe.inputs))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_all_same(results, expected)


@pytest.mark.parametrize("lazy", [lazily_negated, without_memory])
def test_lazy_tensors_count_by_their_values(probe, lazy):
    seeds = [torch.randn_like(x) for x in tree_leaves(probe.ours(*probe.inputs))] if probe.differentiable else []
    tensors, count = [*probe.inputs, *seeds], len(probe.inputs)

    def results(x):
        return with_gradients(probe.ours, x[:count], x[count:]) if seeds else tree_leaves(probe.ours(*x))

    for i, x in enumerate(tensors):
        for _ in range(2):  # which leaves a plan
            expected = results([*tensors[:i], lazy(x).clone(), *tensors[i + 1 :]])
        assert_all_same(results([*tensors[:i], lazy(x), *tensors[i + 1 :]]), expected)


def test_a_thread_that_leaves_does_not_reduce_anothers_precision():
    other = rows.plain_fp32()
    torch.set_float32_matmul_precision("medium")
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(other.__enter__).result()
            with rows.plain_fp32():
                thread.submit(other.__exit__, None, None, None).result()
                assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")
