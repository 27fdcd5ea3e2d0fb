"""`isodelta stress`: random ragged batches from several threads and streams, on a loaded GPU, compared byte for byte.

A stock of sequences is first run one at a time. Each must give the same bits in whatever batch it later lands.

Calls come in rounds, which are gathered and compared as a whole. A round's batches differ but have equal shapes, so
most are replayed from a plan. Otherwise the host would be too slow to keep the streams' kernels in each other's way.
"""

import contextlib
import itertools
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor

import isodelta

LENGTHS = [0, 1, 1, 2, 5, 17, 63, 64, 65, 127, 128, 129, 200, 333, 500, 1200]
PATIENCE = 300  # seconds without a finished call, after which a thread counts as hung
SLOTS = 48
ROUND_CALLS = {"cuda": 32, "cpu": 4}
ROUND_ELEMENTS = 2**26  # of a round's values and states

Round = Callable[[int], Tensor]  # makes up to that many calls, and says of each whether any bit differed

# Bursts of products with pauses between them, so that the share of the GPU that is left keeps changing.
_LOAD = """
import os, sys, time, torch
x, parent = torch.randn(4096, 4096, device=sys.argv[1], dtype=torch.bfloat16), os.getppid()
(x @ x).sum().item()
print(flush=True)
while os.getppid() == parent:
    (x @ x @ x).sum().item()
    time.sleep(0.002)
"""


class Settings(NamedTuple):
    rule: str
    heads: int
    v_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device


class Stock:
    """Sequences that lie end to end, with the results that each gives alone."""

    def __init__(self, settings: Settings, lengths: Sequence[int], seed: int) -> None:
        self.settings, self.lengths, self.starts = settings, lengths, [0, *itertools.accumulate(lengths)]
        rule, heads, v_heads, key_dim, value_dim, dtype, self.device = settings
        self.function = isodelta.kimi_delta_attention if rule == "kda" else isodelta.gated_delta_rule
        generator, gate = torch.Generator().manual_seed(seed), (v_heads, key_dim)[: 1 + (rule == "kda")]
        shapes = (heads, key_dim), (heads, key_dim), (v_heads, value_dim), gate, (v_heads,), (v_heads, value_dim)
        *self.tokens, self.d_out = (
            torch.randn(sum(lengths), *shape, generator=generator).to(self.device, dtype) for shape in shapes
        )
        bias = torch.randn(gate, generator=generator).to(self.device)
        self.gates = isodelta.Gates(torch.linspace(-6, 0, v_heads, device=self.device), bias)
        self.states = torch.randn(len(lengths), v_heads, key_dim, value_dim, generator=generator).to(self.device)
        alone = zip(*(self.run([[n]], True) for n in range(len(lengths))), strict=True)
        self.expected = [torch.cat(parts, 1)[0] for parts in alone]

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)

    def calls(self, counts: Sequence[int], most: int) -> int:
        """How many batches of these lengths make a round."""
        _, _, v_heads, key_dim, value_dim, *_ = self.settings
        size = (sum(counts) + len(counts) * key_dim) * v_heads * value_dim
        return max(1, min(most, ROUND_ELEMENTS // size))

    def rows(self, spans: Sequence[Sequence[tuple[int, int]]]) -> tuple[Tensor, Tensor]:
        """For each batch, the stock's rows in these (first row, count), and their offsets once packed."""
        firsts, counts = torch.tensor(spans).unbind(2)
        offsets = torch.nn.functional.pad(counts.cumsum(1), (1, 0))
        shifts = (firsts - offsets[:, :-1]).flatten().repeat_interleave(counts.flatten())
        total = len(shifts) // len(spans)
        return self.indices(shifts.view(len(spans), total) + torch.arange(total)), self.indices(offsets)

    def places(self, batches: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor, Tensor]:
        spans = [[(self.starts[n], self.lengths[n]) for n in batch] for batch in batches]
        return *self.rows(spans), self.indices(batches)

    def run(self, batches: Sequence[Sequence[int]], training: bool) -> list[Tensor]:
        """Each one's output and final states, and in training the gradients of its tokens and initial states."""
        rows, offsets, numbers = self.places(batches)
        inputs = [x.requires_grad_(training) for x in (*(x[rows] for x in self.tokens), self.states[numbers])]
        results = [
            self.function(*tokens, gates=self.gates, cu_seqlens=packed, initial_state=state, output_final_state=True)
            for *tokens, state, packed in _each(*(x[:, None] for x in inputs[:5]), inputs[5], offsets)
        ]
        outs, finals = zip(*results, strict=True)
        out = torch.cat(outs)
        gradients = torch.autograd.grad(out, inputs, self.d_out[rows]) if training else ()
        return [out.detach(), torch.stack(finals).detach(), *gradients]


def _each(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A round's calls, each with tensors of its own."""
    return zip(*map(torch.unbind_copy, tensors), strict=True)


def _differs(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual.view(torch.int16) != expected.view(torch.int16)).flatten(1).any(1)


def _batches(stock: Stock, chance: random.Random, sequences: int, training: bool) -> Round:
    """A round takes the same sequences in different orders."""

    def make_round(most: int) -> Tensor:
        chosen = chance.choices(range(len(stock.lengths)), k=round(sequences ** chance.random()))
        calls = stock.calls([stock.lengths[n] for n in chosen], most)
        batches = [chance.sample(chosen, len(chosen)) for _ in range(calls)]
        rows, _, numbers = stock.places(batches)
        wanted = (x[numbers if i in (1, 7) else rows] for i, x in enumerate(stock.expected))
        return torch.stack(list(map(_differs, stock.run(batches, training), wanted))).any(0)

    return make_round


def _serving(stock: Stock, chance: random.Random, sequences: int) -> Round:
    """Each slot works through sequences in prompts, decodes and drafts, of which some are taken back."""
    settings = stock.settings
    beginnings = stock.indices(range(SLOTS, total := SLOTS + len(stock.lengths)))  # a slot for each initial state
    cache = isodelta.StateCache(total, *settings[1:5], dtype=settings.dtype, device=stock.device, rule=settings.rule)
    left = [range(0)] * SLOTS  # each slot's rows that are still to go
    sizes = [size for size in (1, 1, 1, 4, 8, 30, 100, 300) if size <= max(stock.lengths)]

    def request(slot: int, count: int) -> tuple[int, ...]:
        """Its slot; the copy that starts a sequence there, if any; its first row and count; drafts made and kept."""
        start = -1, -1
        if len(left[slot]) < count:
            n = chance.choice([n for n, length in enumerate(stock.lengths) if length >= max(count, 65)])
            left[slot], start = range(*stock.starts[n : n + 2]), (SLOTS + n, slot)
        drafts = count if 1 < count <= cache.max_drafts else 0
        kept, first = chance.randint(0, drafts), left[slot][0]
        left[slot] = left[slot][count - drafts + kept :]
        return slot, *start, first, count, drafts, kept

    def make_round(most: int) -> Tensor:
        counts = chance.choices(sizes, k=min(round(sequences ** chance.random()), SLOTS))
        steps = [
            list(map(request, chance.sample(range(SLOTS), len(counts)), chance.sample(counts, len(counts))))
            for _ in range(stock.calls(counts, most))
        ]
        rows, offsets = stock.rows([[(x[3], x[4]) for x in step] for step in steps])
        slots, sources, targets, _, _, drafts, kept = stock.indices(steps).unbind(2)
        calls = _each(*(x[rows[:, None]] for x in stock.tokens), slots, sources, targets, offsets, drafts, kept)
        cache.load(beginnings, stock.states)
        outs = []
        for q, k, v, g, beta, slot, source, target, packed, drafted, accepted in calls:
            cache.copy(source, target)
            outs.append(cache.extend(q, k, v, g, beta, slot, gates=stock.gates, cu_seqlens=packed, drafts=drafted))
            cache.commit(slot, accepted)
        return _differs(torch.cat(outs), stock.expected[0][rows])

    return make_round


class _Worker(threading.Thread):
    """Makes calls on a stream of its own. A daemon, so that a hang can be reported."""

    def __init__(self, name: str, make_round: Round, count: int, device: torch.device) -> None:
        super().__init__(name=name, daemon=True)
        self.make_round, self.count, self.device = make_round, count, device
        self.done, self.heard, self.fault = 0, time.monotonic(), ""

    def run(self) -> None:
        try:
            with _own_stream(self.device), torch.autograd.set_multithreading_enabled(False):
                while (left := self.count - self.done) > 0 and not self.fault:
                    wrong = self.make_round(min(ROUND_CALLS[self.device.type], left)).tolist()
                    if True in wrong:
                        self.fault = f"call {self.done + wrong.index(True)} changed bits"
                    self.done, self.heard = self.done + len(wrong), time.monotonic()
        except Exception as error:
            self.fault = f"after {self.done} calls, {type(error).__name__}: {error}"


def _own_stream(device: torch.device) -> Any:
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _loaded(device: torch.device) -> Iterator[None]:
    """A GPU also runs products from another process, and from another stream of this one."""
    if device.type != "cuda":
        yield
        return
    stop = threading.Event()

    def multiply() -> None:
        with _own_stream(device):
            x = torch.ones(4096, 4096, device=device, dtype=torch.bfloat16)
            while not stop.wait(0.001):
                (x @ x).sum().item()

    with subprocess.Popen([sys.executable, "-c", _LOAD, str(device)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            if not process.stdout.readline():
                raise OSError(f"a second process cannot use {device}")
            threading.Thread(target=multiply, daemon=True).start()
            yield
        finally:
            stop.set()
            process.kill()


def run(settings: Settings, calls: int, sequences: int, seed: int, console: Console) -> bool:
    """Whether all `calls` finished with the right bits. A batch has up to `sequences`."""
    device = settings.device
    console.print(f"isodelta {isodelta.__version__} on {isodelta.fingerprint(device)}", style="bold")
    stock = Stock(settings, LENGTHS, seed)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the other streams read the stock
    chances = (random.Random(f"{seed} {i}") for i in itertools.count())
    kinds = {
        "prefill": _batches(stock, next(chances), sequences, False),
        "training": _batches(stock, next(chances), sequences, True),
        "serving": _serving(stock, next(chances), sequences),
        "serving, a second cache": _serving(stock, next(chances), sequences),
    }
    workers = [_Worker(name, x, len(range(i, calls, len(kinds))), device) for i, (name, x) in enumerate(kinds.items())]
    try:
        with _loaded(device), console.status("Running") as status:
            for worker in workers:
                worker.start()
            while running := [worker for worker in workers if worker.is_alive() and not worker.fault]:
                running[0].join(1)
                status.update(f"{sum(worker.done for worker in workers):,} of {calls:,} calls")
                for worker in running:
                    if time.monotonic() - worker.heard > PATIENCE:
                        worker.fault = f"hung after {worker.done} calls"
    finally:  # an interrupted run also says how far it came
        for worker in workers:
            worker.count = 0
            verdict = f"FAILED: {worker.fault}" if worker.fault else f"{worker.done:,} calls with the same bits"
            console.print(f"  {worker.name}: {verdict}", soft_wrap=True)
        for worker in workers:
            if worker.is_alive() and not worker.fault:
                worker.join(10)  # Python aborts if it exits while a thread is inside torch
    return not any(worker.fault for worker in workers)
