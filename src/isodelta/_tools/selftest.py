"""`isodelta selftest`: each probe against its oracle, against a second run, and against its recorded digest."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from rich.console import Console
from rich.text import Text

import isodelta
from isodelta._tools import digests, probes, workloads


class Verdict(NamedTuple):
    digest: str
    error: float | None  # the worst relative L2 error of any result
    faults: list[str]


def check(name: str, device: torch.device) -> Verdict:
    with torch.autograd.set_multithreading_enabled(False):  # or all backwards would compile in turn, on one thread
        actual, again, expected = (probes.results(name, device, oracle=oracle) for oracle in (False, False, True))
    assert actual is not None and again is not None
    digest, error, faults = digests.of(actual), None, []
    if expected is not None:
        error = (
            torch.tensor([workloads.relative_error(*pair) for pair in zip(actual, expected, strict=True)]).max().item()
        )
        if not error <= (bound := 1e-4 if actual[0].dtype == torch.float32 else 0.02):
            faults.append(f"the error is over {bound}")
    if not all(x.isfinite().all() for x in actual):
        faults.append("a result is not finite")
    if digests.of(again) != digest:
        faults.append("a second run has other bits")
    if digests.recorded(isodelta.fingerprint(device)).get(name, digest) != digest:
        faults.append("the bits are not those recorded")
    return Verdict(digest, error, faults)


def _attempt(name: str, device: torch.device) -> Verdict:
    try:
        return check(name, device)
    except Exception as error:  # on a GPU that nobody has tried, anything may fail, and the rest should still run
        return Verdict("", None, [f"{type(error).__name__}: {error}"])


def run(device: torch.device, names: Sequence[str], jobs: int, record: bool, console: Console) -> bool:
    """Whether all passed. Only then are digests recorded."""
    fingerprint = isodelta.fingerprint(device)
    console.print(f"isodelta {isodelta.__version__} on {fingerprint}", style="bold")
    known, verdicts = digests.recorded(fingerprint), {}
    with ThreadPoolExecutor(jobs if device.type == "cuda" else 1) as threads:
        for name, verdict in zip(names, threads.map(lambda name: _attempt(name, device), names), strict=True):
            verdicts[name] = verdict
            error = "" if verdict.error is None else f"error {verdict.error:.1e}"
            notes = "; ".join(verdict.faults) or ("as recorded" if name in known else "")
            mark = Text("  FAILED", "red") if verdict.faults else Text("  ok    ", "green")
            console.print(mark, f"{name:18} {error:13} {verdict.digest} {notes}".rstrip(), soft_wrap=True)
    if failed := [name for name, verdict in verdicts.items() if verdict.faults]:
        console.print(f"{len(failed)} of {len(verdicts)} failed." + " No digest was recorded." * record)
    elif record:
        digests.record(fingerprint, {name: verdict.digest for name, verdict in verdicts.items()})
        console.print(f"Recorded in {digests.FILE}", soft_wrap=True)
    else:
        console.print(f"All {len(verdicts)} passed." + " No digests are recorded for this fingerprint." * (not known))
    return not failed
