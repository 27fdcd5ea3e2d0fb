"""Timing the libraries: they compile side by side, and are then timed one at a time.

Each package and head count has a process of its own, which lives through both phases. So nothing is compiled or
loaded twice, and a library that crashes takes no other with it.
"""

import datetime
import math
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, as_completed
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

import isodelta
from isodelta._tools import decoding, timing, workloads
from isodelta._tools.contenders import LIBRARIES, Bound
from isodelta._tools.records import Cell, Record

CHECKED_TOKENS = 80  # enough to cross a chunk's edge; the oracle is slow
DIED = "its process died"

Task = tuple[Cell, str]  # and a library's name


def run(
    tasks: list[Task], device: torch.device, jobs: int, progress: Progress, *, compile_only: bool = False
) -> Iterator[Record]:
    """Yields each task's record as it is made. With `compile_only`, only the failures."""
    compiles = device.type == "cuda"
    compiling = progress.add_task("compiling", total=len(tasks), visible=compiles)
    measuring = progress.add_task("timing", total=len(tasks), visible=not compile_only)
    fingerprint = isodelta.fingerprint(device)
    names = list(dict.fromkeys(map(_worker_of, tasks)))
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(names), jobs):
        workers = {name: ProcessPoolExecutor(1, context, _start, (device,)) for name in names[first : first + jobs]}
        wave = {task: workers[name] for task in tasks if (name := _worker_of(task)) in workers}
        try:
            warming = {worker.submit(_warm, *task, device): task for task, worker in wave.items() if compiles}
            failures = {}
            for future in as_completed(warming):
                failures[warming[future]] = _failure_of(future)
                progress.advance(compiling)
            for task, worker in wave.items():
                if failure := failures.get(task):
                    figures: dict[str, Any] = {"failure": failure}
                elif compile_only:
                    continue
                else:
                    figures = _measure_in(worker, task, device)
                date = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
                yield Record(*task, date, fingerprint.split(";")[0], fingerprint, str(torch.__version__), **figures)
                progress.advance(measuring)
        finally:
            for worker in workers.values():
                worker.shutdown(wait=False, cancel_futures=True)


def _worker_of(task: Task) -> tuple[str, int, int]:
    cell, library = task
    return LIBRARIES[library].package, cell.heads, cell.v_heads


def _measure_in(worker: ProcessPoolExecutor, task: Task, device: torch.device) -> dict[str, Any]:
    try:
        return worker.submit(_measure, *task, device).result()
    except BrokenExecutor:
        return {"failure": DIED}


def _failure_of(warming: Future[str | None]) -> str | None:
    return DIED if isinstance(warming.exception(), BrokenExecutor) else warming.result()


# The rest runs in the workers.


def _start(device: torch.device) -> None:
    quiet = os.open(os.devnull, os.O_WRONLY)  # the peers' compilers log a great deal
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a pool of its own
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _inputs(cell: Cell, device: torch.device) -> workloads.Prefill:
    w = workloads.prefill(
        list(cell.lengths),
        cell.heads,
        cell.v_heads,
        normalize=cell.normalize,
        key_dim=cell.key_dim,
        value_dim=cell.value_dim,
        dtype=getattr(torch, cell.dtype),
        device=device,
        per_channel=cell.operation == workloads.RULES["kda"],
    )
    if cell.strided:
        w.stride()
    return w


def _warm(cell: Cell, library: str, device: torch.device) -> str | None:
    """Call once, and return the failure if there is one."""
    try:
        _bind(_inputs(cell, device), library, cell)[0]()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except torch.OutOfMemoryError:  # the others hold memory now, and will not when this one is timed
        torch.cuda.empty_cache()
    except Exception as error:
        return _describe(error)
    return None


def _measure(cell: Cell, library: str, device: torch.device) -> dict[str, Any]:
    try:
        figures = _figures(_inputs(cell, device), library, cell)
        torch.cuda.empty_cache()
    except Exception as error:
        return {"failure": _describe(error)}
    return figures


def _bind(w: workloads.Prefill, library: str, cell: Cell) -> tuple[Bound, int]:
    """The call, and how many of them a graph should hold."""
    if cell.decode:
        d = decoding.decode(w)
        return decoding.DECODERS[library](d), d.calls
    forward = LIBRARIES[library].bind(w)
    if cell.mode == "compiled":
        torch.compiler.reset()  # or earlier cells would use up the recompiles, and leave this one eager
        forward = torch.compile(forward)
    if not cell.backward:
        return forward, 4
    leaves, d_out = [x.requires_grad_() for x in (w.q, w.k, w.v, w.g, w.beta, w.state)], torch.randn_like(w.v)

    @torch.enable_grad()
    def both() -> Tensor:
        out = forward()
        torch.autograd.grad(out, leaves, d_out)
        return out.detach()

    return both, 4


def _peak_bytes(call: Bound) -> int:
    """Above the inputs and the output's gradient."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _figures(w: workloads.Prefill, library: str, cell: Cell) -> dict[str, Any]:
    (call, calls), profiled = _bind(w, library, cell), cell.backward and w.q.is_cuda
    error = _relative_error(call(), w)
    if not math.isfinite(error):
        return {"failure": "its output is not finite"}
    host_us = round(timing.host_us(call), 1) if w.q.is_cuda else None  # first: calls just after a profile are slower
    if cell.mode != "graph" and w.q.is_cuda:
        us = timing.wall_us(call, 10)
    else:
        us = timing.busy_us(call) if profiled else timing.device_us(call, w.q.device, calls)
    return {
        "library_version": str(getattr(sys.modules[LIBRARIES[library].package], "__version__", "unknown")),
        "us": round(us, 2),
        "peak_bytes": _peak_bytes(call) if profiled else None,
        "host_us": host_us,
        "relative_error": round(error, 9),
    }


def _relative_error(out: Tensor, w: workloads.Prefill) -> float:
    """On the first tokens, to show that the libraries compute the same thing."""
    count = min(CHECKED_TOKENS, w.lengths[0])
    tokens = (x[:, :count] for x in (w.q, w.k, w.v, w.g, w.beta))
    oracle = getattr(isodelta.reference, workloads.RULES[w.rule])
    expected, _ = oracle(*tokens, normalize_qk=w.normalize, initial_state=w.state[:1])
    return workloads.relative_error(out.flatten(0, -3)[:count], expected[0])


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300].removesuffix(": ")
