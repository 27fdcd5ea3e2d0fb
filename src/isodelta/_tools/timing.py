"""The clocks. Each takes a call without arguments, runs it once untimed, and returns microseconds per call."""

import itertools
import statistics
import time
from collections.abc import Callable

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


def host_us(call: Callable[[], object], calls: int = 20) -> float:
    """The median time until a call returns: the host's work on a GPU, and the whole call on a CPU."""
    call()
    marks = [time.perf_counter()]
    for _ in range(calls):
        call()
        marks.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(marks)) * 1e6


def device_us(call: Callable[[], object], device: torch.device) -> float:
    """The clock by which libraries are compared on `device`."""
    return graph_us(call) if device.type == "cuda" else host_us(call, calls=3)
