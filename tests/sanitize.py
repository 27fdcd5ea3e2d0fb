"""Runs every kernel under compute-sanitizer, with torch's caching allocator off so that its slack hides nothing.

    python tests/sanitize.py [--tools memcheck racecheck] [--only PROBE...]

It needs a Hopper GPU to reach them all. The status is 1 if a tool finds an error, or if no probe launches some kernel.
"""

import argparse
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import isodelta
from isodelta._core.launch import Launcher
from isodelta._delta.hopper import ptx
from isodelta._tools import probes

# In the Hopper kernels a warp syncs, and then one lane arrives on a barrier for all. racecheck does not follow that
# order, and reports the other 31 lanes' accesses. So under it every lane arrives, and barriers count 32 times as far.


@gluon.jit
def init_barrier(barrier, arrivals: gl.constexpr):
    ptx.do_once("mbarrier.init.shared::cta.b64 [$1], $2;", ",r,r", (barrier, 32 * arrivals))


@gluon.jit
def arrive(barrier):
    ptx.do("mbarrier.arrive.shared::cta.b64 _, [$1];", ",r", (barrier,))


@gluon.jit
def expect(barrier, size: gl.constexpr):
    ptx.do_once("mbarrier.expect_tx.shared::cta.b64 [$1], $2;", ",r,r", (barrier, size))
    arrive(barrier)


@gluon.jit
def arrive_remotely(barrier, wanted):
    text: gl.constexpr = """{ .reg .pred p; .reg .b32 a; selp.b32 a, $1, -1, $2; shfl.sync.idx.b32 a, a, $3, 31, -1;
        setp.ne.b32 p, a, -1; @p mbarrier.arrive.shared::cluster.b64 _, [a]; }"""
    for lane in gl.static_range(8):  # no cluster is larger
        ptx.do(text, ",r,b,r", (barrier, wanted, lane))


_do = ptx.do


@gluon.constexpr_function
def _waiting(text):
    """It also loses the stores of a warp that arrives on a named barrier where another already waits."""
    return text.replace("bar.arrive 1,", "bar.sync 1,")


@gluon.jit
def do(text: gl.constexpr, constraints: gl.constexpr = None, operands=None):
    _do(_waiting(text), constraints, operands)


def arrive_with_every_lane():
    for function in (init_barrier, arrive, expect, arrive_remotely, do):
        setattr(ptx, function.__name__, function)


def run(tool, names):
    """What a tool watches. It prints the kernels that it launches."""
    if tool == "racecheck":
        arrive_with_every_lane()
    triton.knobs.compilation.listener = lambda src, **_: print("launches", name_of(src.fn), flush=True)
    for name in names:
        probes.results(name, torch.device("cuda", 0))
        torch.cuda.synchronize()
        print("finished", name, flush=True)


def name_of(kernel):
    return f"{kernel.__module__}.{kernel.__name__}"


def kernels():
    """Triton's all have a launcher. Those that the Hopper driver launches are named for their rule."""
    found = {}
    for module in pkgutil.walk_packages(isodelta.__path__, "isodelta."):
        if not module.name.startswith(("isodelta.integrations", "isodelta._tools", "isodelta.__main__")):
            for value in vars(importlib.import_module(module.name)).values():
                for x in value if isinstance(value, tuple) else [value]:
                    if isinstance(x, Launcher):
                        found[name_of(x.kernel)] = x.kernel
                    elif isinstance(x, triton.JITFunction) and x.__name__.startswith(("gated_delta", "kimi_delta")):
                        found[name_of(x)] = x
    return found


def sanitize(tool, name):
    """Whether it was clean, and the kernels that ran."""
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "8"]
    command += ["--launch-timeout", "600", "--kernel-name-exclude", "kns=_ZN2at"]  # torch's own
    command += [sys.executable, __file__, "--watched", "--tools", tool, "--only", name]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    # racecheck only warns of lanes in one warp, such as those that store one value in one place.
    clean = done.returncode == 0 and re.search(r"SUMMARY: (.*\()?0 errors", done.stdout) is not None
    notes = f"\n{done.stdout}{done.stderr}" if not clean or "Warning" in done.stdout else ""
    print(f"{tool} {name}: {'no error' if clean else 'FAILED'}{notes}", flush=True)
    return clean, {line.split()[1] for line in done.stdout.splitlines() if line.startswith("launches ")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tools", nargs="+", default=["memcheck", "racecheck"])
    parser.add_argument("--only", nargs="+", choices=probes.PROBES, metavar="PROBE")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--watched", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = args.only or list(probes.PROBES)
    if args.watched:
        return run(args.tools[0], names)
    with ThreadPoolExecutor(args.jobs) as threads:
        futures = [threads.submit(sanitize, tool, name) for tool in args.tools for name in names]
    clean, reached = zip(*(future.result() for future in futures), strict=True)
    missed = set() if args.only else set(kernels()).difference(*reached)
    for kernel in sorted(missed):
        print(f"No probe launches {kernel}")
    return int(bool(missed) or not all(clean))


if __name__ == "__main__":
    sys.exit(main())
