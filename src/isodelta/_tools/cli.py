"""The `isodelta` command."""

import argparse
import importlib.util
import itertools
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import isodelta
from isodelta._tools import (
    bench,
    contenders,
    decoding,
    demo,
    info,
    parity,
    probes,
    records,
    report,
    selftest,
    stress,
    workloads,
)

# The GPU's cells would keep a CPU busy for hours.
CPU_HEADS = [(4, 16), (16, 32)]
CPU_LENGTHS = ["1x256", "1x2048", "8x256"]
DTYPES = ("bfloat16", "float16", "float32")
MODES = ("graph", "eager", "compiled")
NORMALIZE = {"both": (True, False), "on": (True,), "off": (False,)}


class UsageError(Exception):
    """A mistake of the user's, shown without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        return args.run(args, Console(highlight=False, markup=False, emoji=False))
    except (UsageError, OSError) as error:
        parser.exit(2, f"isodelta: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "isodelta: interrupted\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("isodelta", description=isodelta.__doc__)
    parser.add_argument("--version", action="version", version=f"isodelta {isodelta.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    subparsers = {}
    for name, run, summary in (
        ("demo", _demo, "run the gated delta rule, and check its accuracy, bits and speed"),
        ("bench", _bench, "time a delta rule beside the other libraries that are installed"),
        ("parity", _parity, "find where a model's decode stops having the bits of its training forward"),
        ("selftest", _selftest, "check every kernel against its oracle and its recorded bits"),
        ("stress", _stress, "run random batches from several threads on a loaded GPU, and compare their bits"),
        ("info", _info, "print the fingerprint and what else a bug report needs"),
    ):
        subparsers[name] = commands.add_parser(name, help=summary, description=summary)
        subparsers[name].set_defaults(run=run)
        if name != "info":
            subparsers[name].add_argument("--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if any)")

    jobs = min(8, os.cpu_count() or 1)
    add = subparsers["selftest"].add_argument
    add("--only", nargs="+", choices=probes.PROBES, metavar="PROBE", help=", ".join(probes.PROBES))
    add("--jobs", type=_positive, default=jobs, metavar="N", help=f"threads that compile at once (default: {jobs})")
    add("--record", action="store_true", help="if all pass, add their digests to those that the package holds")

    add = subparsers["stress"].add_argument
    add("--calls", type=_positive, metavar="N", help="default: 100000 on a GPU, and 200 on a CPU")
    add("--sequences", type=_positive, default=40, metavar="N", help="the most in a batch (default: 40)")
    add("--rule", choices=workloads.RULES, default="gdn", help="default: gdn")
    add("--heads", type=_heads, default=(2, 6), metavar="H/HV", help="default: 2/6")
    add("--head-size", type=_pair, default=(128, 128), metavar="K/V", help="default: 128/128")
    add("--dtype", choices=DTYPES, default="bfloat16", help="default: bfloat16")
    add("--seed", type=int, default=0, help="default: 0")

    add = subparsers["parity"].add_argument
    add("model", metavar="MODEL", help="a causal language model of transformers: a folder, or a name on the Hub")
    add("--dtype", choices=("auto", *DTYPES), default="auto", help="default: as saved")
    add = subparsers["parity"].add_mutually_exclusive_group().add_argument
    add("--text", help="what to run, through the model's tokenizer (default: random tokens)")
    add("--length", type=_positive, default=80, metavar="N", help="how many random tokens (default: 80)")

    add = subparsers["bench"].add_argument_group("what to time").add_argument
    add("--rule", choices=workloads.RULES, default="gdn", help="the gated delta rule (default) or Kimi Delta Attention")
    add("--backward", action="store_true", help="time the forward and the backward together, and take their memory")
    add("--decode", action="store_true", help="time steps on a cache: 32x1 decodes, and 32x4 verifies four drafts")
    add("--libraries", nargs="+", choices=contenders.LIBRARIES, metavar="NAME", help=", ".join(contenders.LIBRARIES))
    add("--heads", nargs="+", type=_heads, metavar="H/HV", help="key and value heads, such as 16/32")
    add("--lengths", nargs="+", type=_lengths, metavar="BATCH", help="such as 4x8192, 100+37+2000 or ragged")
    add("--untuned", action="store_true", help="default to heads and lengths that no kernel was tuned on")
    add("--strided", action="store_true", help="pass q, k and v as slices of one projection")
    add("--mode", choices=MODES, default="graph", help="the GPU's time alone (default), or whole calls with the host's")
    add("--head-sizes", nargs="+", type=_pair, default=[(128, 128)], metavar="K/V", help="default: 128/128")
    add("--dtype", choices=DTYPES, default="bfloat16", help="default: bfloat16")
    add("--normalize", choices=NORMALIZE, default="both", help="whether the call normalises q and k (default: both)")
    add = subparsers["bench"].add_argument_group("compiling").add_argument
    add("--jobs", type=_positive, default=jobs, metavar="N", help=f"processes that compile at once (default: {jobs})")
    add("--compile-only", action="store_true", help="fill the libraries' disk caches, and time nothing")
    add = subparsers["bench"].add_argument_group("files").add_argument
    add("--output", type=Path, metavar="JSONL", help="default: isodelta-bench-DATE-TIME.jsonl")
    add("--plot", type=Path, metavar="IMAGE", help="a .png, .svg or .pdf (default: a PNG beside the output)")
    add("--from", nargs="+", type=Path, dest="sources", metavar="JSONL", help="draw saved results, and time nothing")
    add("--force", action="store_true", help="overwrite files that exist")
    return parser


def _positive(text: str) -> int:
    if not re.fullmatch("[0-9]+", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _pair(text: str) -> tuple[int, int]:
    first, slash, second = text.partition("/")
    return _positive(first), _positive(second if slash else first)


def _heads(text: str) -> tuple[int, int]:
    heads, v_heads = _pair(text)
    if v_heads % heads:
        raise argparse.ArgumentTypeError(f"{v_heads} value heads are not a multiple of {heads} key heads")
    return heads, v_heads


def _lengths(text: str) -> tuple[int, ...]:
    if text in workloads.LENGTHS:
        return tuple(workloads.LENGTHS[text])
    terms = (term.rpartition("x") for term in text.split("+"))
    return tuple(n for count, x, length in terms for n in [_positive(length)] * (_positive(count) if x else 1))


def _device(text: str) -> torch.device:
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if (name := "cuda:0" if text == "cuda" else text) not in present:
        raise argparse.ArgumentTypeError(f"there is no device {text!r}; this machine has {', '.join(present)}")
    return torch.device(name)


def _chosen_device(args: argparse.Namespace) -> torch.device:
    return args.device or torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def _demo(args: argparse.Namespace, console: Console) -> int:
    device = _chosen_device(args)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return 0 if demo.run(device, console) else 1


def _selftest(args: argparse.Namespace, console: Console) -> int:
    names = list(dict.fromkeys(args.only or probes.PROBES))
    return 0 if selftest.run(_chosen_device(args), names, args.jobs, args.record, console) else 1


def _stress(args: argparse.Namespace, console: Console) -> int:
    device = _chosen_device(args)
    settings = stress.Settings._make((args.rule, *args.heads, *args.head_size, getattr(torch, args.dtype), device))
    calls = args.calls or (100_000 if device.type == "cuda" else 200)
    try:
        return 0 if stress.run(settings, calls, args.sequences, args.seed, console) else 1
    except ValueError as error:
        raise UsageError(error) from error


def _parity(args: argparse.Namespace, console: Console) -> int:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("parity needs transformers: pip install transformers")
    if args.length < 2:
        raise UsageError(f"--length is {args.length}; it must be at least 2")
    try:
        model, tokens = parity.load(args.model, args.dtype, _chosen_device(args), args.text, args.length)
    except (ValueError, OSError) as error:
        raise UsageError(error) from error
    except Exception as error:  # each reader of weights has its own, and status 1 would report a gap
        raise UsageError(f"{args.model} cannot be loaded: {type(error).__name__}: {error}") from error
    return 0 if parity.run(model, tokens, console) else 1


def _info(args: argparse.Namespace, console: Console) -> int:
    for line in info.lines():
        print(line, flush=True)
    return 0


def _bench(args: argparse.Namespace, console: Console) -> int:
    if (args.sources or args.compile_only) and args.output:
        raise UsageError("--from and --compile-only time nothing, so they write no --output")
    if args.compile_only and (args.sources or args.plot):
        raise UsageError("--compile-only draws nothing, so it takes neither --from nor --plot")
    if args.sources:
        defaults = vars(_parser().parse_args(["bench"]))
        given = [name for name in defaults.keys() - {"sources", "plot", "force"} if vars(args)[name] != defaults[name]]
        if given:
            raise UsageError(
                f"--from draws every record and times nothing, so it takes no --{min(given).replace('_', '-')}"
            )
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if args.plot and not can_plot:
        raise UsageError("--plot needs matplotlib: pip install matplotlib")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot is {args.plot}; it must end in .png, .svg or .pdf")
    if not (args.sources or args.compile_only):
        args.output = args.output or Path(time.strftime("isodelta-bench-%Y%m%d-%H%M%S.jsonl"))
        if can_plot:
            args.plot = args.plot or args.output.with_suffix(".png")
    _check_targets([path for path in (args.output, args.plot) if path], args.force)

    results = _load(args.sources) if args.sources else _run(args, console)
    if args.compile_only:
        report.show_failures(results, console)
    else:
        panels = report.panels(results)
        for panel in panels:
            report.show(panel, console)
        if args.output:
            console.print(f"Results: {args.output}", soft_wrap=True)
        if args.plot:
            report.plot(panels, args.plot)
            console.print(f"Plot: {args.plot}", soft_wrap=True)
        elif not can_plot:
            console.print("A plot needs matplotlib: pip install matplotlib")
    return int(not args.sources and any(r.failure and r.library == contenders.OURS for r in results))


def _check_targets(paths: list[Path], force: bool) -> None:
    """Before minutes go into timing."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError(f"{paths[0]} cannot hold both the results and the plot")
    for path in paths:
        if path.exists() and not force:
            raise UsageError(f"{path} exists; choose another name, or pass --force to overwrite it")
        if not path.parent.is_dir():
            raise UsageError(f"{path} cannot be written: there is no directory {path.parent}")


def _load(sources: list[Path]) -> list[records.Record]:
    try:
        results = [record for path in sources for record in records.read(path)]
    except ValueError as error:
        raise UsageError(error) from error
    if not results:
        raise UsageError(f"there are no records in {', '.join(map(str, sources))}")
    return results


def _tasks(args: argparse.Namespace, device: torch.device) -> list[bench.Task]:
    """In timing order: the libraries take turns on each cell, so that they meet the same clocks and heat."""
    libraries = args.libraries or contenders.defaults(device, args.rule)
    if without := [name for name in libraries if args.rule not in contenders.LIBRARIES[name].rules]:
        raise UsageError(f"--rule {args.rule} is not timed for {', '.join(without)}")
    if args.backward and args.decode:
        raise UsageError("--decode has no --backward")
    if args.decode and args.mode == "compiled":
        raise UsageError("--decode has no --mode compiled")
    if args.backward or args.decode:
        flag, able = ("--backward", contenders.TRAINING) if args.backward else ("--decode", tuple(decoding.DECODERS))
        if args.libraries and (without := [name for name in libraries if name not in able]):
            raise UsageError(f"{flag} is not timed for {', '.join(without)}")
        libraries = [name for name in libraries if name in able]
    if missing := [name for name in libraries if not contenders.installed(name)]:
        raise UsageError(f"not installed: {', '.join(missing)}")
    on_gpu = device.type == "cuda"
    gpu_heads = workloads.KDA_HEADS if args.rule == "kda" else workloads.HEADS
    batches = list(workloads.LENGTHS) if on_gpu else CPU_LENGTHS
    if args.decode:
        gpu_heads, batches = (
            gpu_heads if args.rule == "kda" else decoding.HEADS,
            decoding.BATCHES if on_gpu else ["1x1", "1x4"],
        )
        if any(len(set(lengths)) > 1 for lengths in args.lengths or ()):
            raise UsageError("--decode needs sequences of one length, such as 32x1 or 32x4")
    heads = gpu_heads if on_gpu else CPU_HEADS
    if args.untuned:
        heads = workloads.UNTUNED_HEADS
        batches = decoding.UNTUNED_BATCHES if args.decode else workloads.UNTUNED_LENGTHS[: None if on_gpu else 6]
    grid = itertools.product(
        args.heads or heads,
        args.head_sizes,
        args.lengths or map(_lengths, batches),
        NORMALIZE[args.normalize],
    )
    kind = workloads.RULES[args.rule], args.backward, args.decode, args.strided, args.mode
    cells = [
        records.Cell(heads, v_heads, key_dim, value_dim, args.dtype, lengths, normalize, *kind)
        for (heads, v_heads), (key_dim, value_dim), lengths, normalize in grid
    ]
    return list(dict.fromkeys(itertools.product(cells, libraries)))


def _run(args: argparse.Namespace, console: Console) -> list[records.Record]:
    device = _chosen_device(args)
    tasks = _tasks(args, device)
    console.print(f"{', '.join(dict.fromkeys(name for _, name in tasks))} on {isodelta.fingerprint(device)}")
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        made = bench.run(tasks, device, args.jobs, progress, compile_only=args.compile_only)
        if args.compile_only:
            return list(made)
        results = []
        with args.output.open("w" if args.force else "x", encoding="utf-8", buffering=1) as file:
            for record in made:
                file.write(records.to_line(record))
                results.append(record)
    return results
