"""Inputs and calls that the delta rule's tests share.

On a GPU each dtype, head size and absent tensor compiles a kernel. So `run` makes one form of call unless told
otherwise: packed, with int32 offsets and an fp32 state in and out.
"""

import dataclasses
import itertools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits, relative_error

import isodelta

TOLERANCE = {torch.bfloat16: 0.0045, torch.float16: 0.001, torch.float32: 3e-6}


class Tokens(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor

    def map(self, function):
        return Tokens(*map(function, self))

    def cut(self, start, end):
        return self.map(lambda x: x[:, start:end])

    def with_gates(self, g, beta):
        return self._replace(g=torch.full_like(self.g, g), beta=torch.full_like(self.beta, beta))

    def with_unit_rows(self):
        q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in self[:2])
        return self._replace(q=q, k=k)


class Kind(NamedTuple):
    """What picks the arithmetic."""

    device: torch.device
    dtype: torch.dtype
    key_dim: int
    value_dim: int
    per_channel: bool = False

    def tokens(self, length, heads=2, v_heads=4, batch=1):
        """Raw Gaussian rows. Every fourth head never decays, and the others do slowly."""
        q, k = torch.randn(2, batch, length, heads, self.key_dim, dtype=self.dtype, device=self.device)
        v = torch.randn(batch, length, v_heads, self.value_dim, dtype=self.dtype, device=self.device)
        g = F.logsigmoid(torch.randn(*v.shape[:3], *[self.key_dim] * self.per_channel, device=self.device)) / 16
        g[:, :, 3::4] = 0
        return Tokens(q.clone(), k.clone(), v, g, torch.randn(v.shape[:3], device=self.device).sigmoid())

    def states(self, count, v_heads=4):
        return torch.randn(count, v_heads, self.key_dim, self.value_dim, device=self.device)

    def indices(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)


def offsets_of(lengths):
    return [0, *itertools.accumulate(lengths)]


def either_rule(*tokens, library=isodelta, **options):
    return (library.kimi_delta_attention if tokens[3].ndim == 4 else library.gated_delta_rule)(*tokens, **options)


def run(x, offsets=None, state=None, rule=either_rule, **options):
    """`offsets` default to one sequence, and `state` to zeros."""
    if not isinstance(offsets, torch.Tensor):
        offsets = torch.tensor(offsets or [0, x.q.shape[1]], dtype=torch.int32, device=x.q.device)
    if state is None:
        state = torch.zeros(len(offsets) - 1, x.v.shape[2], x.k.shape[3], x.v.shape[3], device=x.q.device)
    return rule(*x, cu_seqlens=offsets, initial_state=state, output_final_state=True, **options)


def exact_rule(*tokens, gates=None, **options):
    """With few heads a GPU spends longer launching the oracle's steps than a CPU does computing them."""
    if tokens[2].shape[2] < 8:
        tokens = [x.cpu() for x in tokens]
        options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
        if gates is not None:
            bias = None if gates.dt_bias is None else gates.dt_bias.cpu()
            gates = dataclasses.replace(gates, A_log=gates.A_log.cpu(), dt_bias=bias)
    return either_rule(*tokens, library=isodelta.reference, gates=gates, **options)


def oracle(*arguments, **options):
    return run(*arguments, rule=exact_rule, **options)


def assert_accurate(x, *arguments, bound=None, state_bound=None, **options):
    bound = bound or TOLERANCE[x.v.dtype]
    (o, state), (exact_o, exact_state) = run(x, *arguments, **options), oracle(x, *arguments, **options)
    assert (o.dtype, state.dtype) == (x.v.dtype, torch.float32)
    errors = relative_error(o, exact_o), relative_error(state, exact_state)
    assert errors[0] <= bound and errors[1] <= (state_bound or bound), f"the errors of o and the state are {errors}"


def assert_same_results(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


def assert_as_alone(x, offsets, states, results, sequences=None):
    """Each of `sequences` has, in `results`, the bits of a call that holds nothing else."""
    o, final = results
    for n in range(len(offsets) - 1) if sequences is None else sequences:
        start, end = offsets[n : n + 2]
        alone = run(x.cut(start, end).map(torch.clone), None, states[n : n + 1])
        assert_same_results((o[:, start:end], final[n : n + 1]), alone)


def peak_bytes(device, function):
    """The most memory that `function` holds at once, its results included."""
    if device.type == "cuda":
        function()
        torch.cuda.reset_peak_memory_stats(device)
        key = "requested_bytes.all."
        before = torch.cuda.memory_stats(device)[key + "current"]
        function()
        return torch.cuda.memory_stats(device)[key + "peak"] - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def needs_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")
