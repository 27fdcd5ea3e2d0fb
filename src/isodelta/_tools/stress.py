"""`isodelta stress`: random ragged batches from several threads and streams, on a loaded GPU, compared byte for byte.

A stock of sequences is first run one at a time. Each must give the same bits in whatever batch it later lands.
"""

import contextlib
import itertools
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor

import isodelta

LENGTHS = [0, 1, 1, 2, 5, 17, 63, 64, 65, 127, 128, 129, 200, 333, 500, 1200]
PATIENCE = 300  # seconds without a finished call, after which a thread counts as hung
SLOTS = 48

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
        alone = zip(*(self.run([n], True) for n in range(len(lengths))), strict=True)
        self.expected = [torch.cat(parts) for parts in alone]

    def indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)

    def rows(self, spans: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        """The stock's rows in these (first row, count), and their offsets once packed."""
        offsets = [0, *itertools.accumulate(count for _, count in spans)]
        rows = torch.cat([torch.arange(first, first + count) for first, count in spans])
        return rows.to(self.device, non_blocking=True), self.indices(offsets)

    def places(self, chosen: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        return *self.rows([(self.starts[n], self.lengths[n]) for n in chosen]), self.indices(chosen)

    def run(self, chosen: Sequence[int], training: bool) -> list[Tensor]:
        """The output and the final states, and in training the gradients of the tokens and the initial states."""
        rows, offsets, numbers = self.places(chosen)
        inputs = [x.requires_grad_(training) for x in (*(x[rows] for x in self.tokens), self.states[numbers])]
        out, final = self.function(
            *(x[None] for x in inputs[:5]), gates=self.gates, cu_seqlens=offsets, initial_state=inputs[5],
            output_final_state=True,
        )  # fmt: skip
        assert final is not None
        gradients = torch.autograd.grad(out[0], inputs, self.d_out[rows]) if training else ()
        return [out[0].detach(), final.detach(), *gradients]


def _differs(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual.contiguous().view(torch.int16) != expected.view(torch.int16)).any()


def _batches(stock: Stock, chance: random.Random, most: int, training: bool) -> Iterator[Tensor]:
    """After each call, whether any bit differed. The answer stays on the device, so that launches queue up."""
    while True:
        chosen = chance.choices(range(len(stock.lengths)), k=round(most ** chance.random()))
        rows, _, numbers = stock.places(chosen)
        wanted = (x[numbers if i in (1, 7) else rows] for i, x in enumerate(stock.expected))
        yield torch.stack(list(map(_differs, stock.run(chosen, training), wanted))).any()


def _serving(stock: Stock, chance: random.Random, most: int) -> Iterator[Tensor]:
    """Each slot works through sequences in prompts, decodes and drafts, of which some are taken back."""
    settings = stock.settings
    cache = isodelta.StateCache(SLOTS, *settings[1:5], dtype=settings.dtype, device=stock.device, rule=settings.rule)
    long, spans = [n for n, length in enumerate(stock.lengths) if length > 64], [(0, 0)] * SLOTS  # of rows still to go
    while True:
        chosen = chance.sample(range(SLOTS), min(round(most ** chance.random()), SLOTS))
        if fresh := {slot: chance.choice(long) for slot in chosen if spans[slot][1] == 0}:
            cache.load(stock.indices([*fresh]), stock.states[stock.indices([*fresh.values()])])
            for slot, n in fresh.items():
                spans[slot] = stock.starts[n], stock.lengths[n]
        counts = [min(chance.choice((1, 1, 1, 4, 8, 30, 100, 300)), spans[slot][1]) for slot in chosen]
        drafts = [count if 1 < count <= cache.max_drafts else 0 for count in counts]
        kept = [chance.randint(0, count) for count in drafts]
        rows, offsets = stock.rows([(spans[slot][0], count) for slot, count in zip(chosen, counts, strict=True)])
        q, k, v, g, beta = (x[rows][None] for x in stock.tokens)
        slots = stock.indices(chosen)
        out = cache.extend(q, k, v, g, beta, slots, gates=stock.gates, cu_seqlens=offsets, drafts=stock.indices(drafts))
        cache.commit(slots, stock.indices(kept))
        for slot, count, drafted, accepted in zip(chosen, counts, drafts, kept, strict=True):
            advance = count - drafted + accepted
            spans[slot] = spans[slot][0] + advance, spans[slot][1] - advance
        yield _differs(out[0], stock.expected[0][rows])


class _Worker(threading.Thread):
    """Makes calls on a stream of its own. A daemon, so that a hang can be reported."""

    def __init__(self, name: str, calls: Iterator[Tensor], count: int, device: torch.device) -> None:
        super().__init__(name=name, daemon=True)
        self.calls, self.count, self.device = calls, count, device
        self.done, self.heard, self.fault = 0, time.monotonic(), ""

    def run(self) -> None:
        try:
            with _own_stream(self.device), torch.autograd.set_multithreading_enabled(False):
                while self.done < self.count and not self.fault:
                    wrong = torch.stack([*itertools.islice(self.calls, min(16, self.count - self.done))]).tolist()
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
    with _loaded(device), console.status("Running") as status:
        for worker in workers:
            worker.start()
        while running := [worker for worker in workers if worker.is_alive() and not worker.fault]:
            running[0].join(1)
            status.update(f"{sum(worker.done for worker in workers):,} of {calls:,} calls")
            for worker in running:
                if time.monotonic() - worker.heard > PATIENCE:
                    worker.fault = f"hung after {worker.done} calls"
    for worker in workers:
        verdict = f"FAILED: {worker.fault}" if worker.fault else f"{worker.done:,} calls with the same bits"
        console.print(f"  {worker.name}: {verdict}", soft_wrap=True)
    return not any(worker.fault for worker in workers)
