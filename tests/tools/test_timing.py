"""How the clocks read a profiler's trace. No test depends on a time."""

import pytest
import torch

from isodelta._tools import timing

SLEEP = "at::cuda::(anonymous namespace)::spin_kernel(long)"


def test_overlapping_kernels_count_once():
    assert timing.covered([(10, 12), (0, 5), (1, 2), (4, 7)]) == 9


@pytest.mark.parametrize("lost", range(7))
def test_a_trace_that_lacks_its_start_gives_only_whole_calls(lost):
    trace = [(t + a, t + b, name) for t in (0, 20, 40) for a, b, name in ((0, 1, SLEEP), (2, 6, "x"), (5, 9, "y"))]
    calls = timing.whole_calls(reversed([*trace[lost:], (60, 61, SLEEP)]))
    assert [timing.covered(call) for call in calls] == [7] * ((9 - lost) // 3)


def test_a_trace_without_a_whole_call_is_refused():
    with pytest.raises(RuntimeError, match="no whole call"):
        timing.whole_calls([(2, 6, "x"), (7, 8, SLEEP)])


@pytest.mark.gpu
def test_the_profiler_shows_each_call(monkeypatch):
    x = torch.ones(8, device="cuda")
    monkeypatch.setattr(timing, "covered", len)
    assert timing.busy_us(lambda: x.neg_().abs_()) == 2  # in place, as kernels poison new memory
