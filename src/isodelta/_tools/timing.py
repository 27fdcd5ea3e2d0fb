"""The clocks. Each takes a call without arguments, runs it once untimed, and returns microseconds per call."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable

import torch


def graph_us(call: Callable[[], object], calls: int = 4, replays: int = 9) -> float:
    """GPU time without the host's: the median over replays of a CUDA graph that holds `calls` calls."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / calls


def wall_us(call: Callable[[], object], calls: int) -> float:
    """Of eager calls back to back, so the host's time or the GPU's, whichever is longer. The median of three runs."""
    times = []
    for _ in range(4):  # the first compiles
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times[1:])


def busy_us(call: Callable[[], object], calls: int = 5) -> float:
    """The median time for which any kernel runs. It serves calls that a graph cannot capture."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda._sleep(1)
        for _ in range(calls):
            call()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
    kernels = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    return statistics.median(map(covered, whole_calls((x.time_range.start, x.time_range.end, x.name) for x in kernels)))


def whole_calls(kernels: Iterable[tuple[float, float, str]]) -> list[list[tuple[float, float]]]:
    """The kernels' intervals between each two sleeps. With CUDA 12.6 to 13.0 a trace may lack its first kernels."""
    trace = sorted(kernels)
    sleeps = [i for i, (_, _, name) in enumerate(trace) if "spin_kernel" in name]
    if len(sleeps) < 2:
        raise RuntimeError("the profiler's trace holds no whole call")
    return [[x[:2] for x in trace[first + 1 : last]] for first, last in itertools.pairwise(sleeps)]


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """A kernel may start early and wait for the one before, so a plain sum would count that time twice."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def host_us(call: Callable[[], object], calls: int = 20) -> float:
    """The median time until a call returns: the host's work on a GPU, and the whole call on a CPU."""
    call()
    marks = [time.perf_counter()]
    for _ in range(calls):
        call()
        marks.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(marks)) * 1e6


def device_us(call: Callable[[], object], device: torch.device, calls: int = 4) -> float:
    """The clock by which libraries are compared on `device`."""
    return graph_us(call, calls) if device.type == "cuda" else host_us(call, calls=3)
