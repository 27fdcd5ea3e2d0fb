"""Runs every kernel under compute-sanitizer, with torch's caching allocator off so that its slack hides nothing.

    python tests/sanitize.py [--tools memcheck racecheck] [--only PROBE...]

It needs a Hopper GPU to reach them all. The status is 1 if a tool finds a fault, or if no probe launches some kernel.
"""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

import isodelta
from isodelta._core.launch import Launcher
from isodelta._tools import probes

DEVICE = torch.device("cuda", 0)
RUN = (
    "import sys, torch; from isodelta._tools import probes; probes.results(sys.argv[1], torch.device('cuda'))[0].cpu()"
)


def kernels():
    """Triton's all have a launcher. Those that the Hopper driver launches are named for their rule."""
    found = set()
    for module in pkgutil.walk_packages(isodelta.__path__, "isodelta."):
        if not module.name.startswith(("isodelta.integrations", "isodelta._tools", "isodelta.__main__")):
            for value in vars(importlib.import_module(module.name)).values():
                for x in value if isinstance(value, tuple) else [value]:
                    if isinstance(x, Launcher):
                        found.add(x.kernel)
                    elif isinstance(x, triton.JITFunction) and x.__name__.startswith(("gated_delta", "kimi_delta")):
                        found.add(x)
    return found


def launched(names, threads):
    """This also fills the disk cache, so that nothing compiles under the tools."""
    found = set()
    triton.knobs.compilation.listener = lambda src, **_: found.add(src.fn)
    list(threads.map(lambda name: probes.results(name, DEVICE), names))
    return found


def sanitize(tool, name):
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        "--print-limit",
        "4",
        "--launch-timeout",
        "600",
    ]
    command += ["--kernel-name-exclude", "kns=_ZN2at", sys.executable, "-c", f"{RUN}; torch.cuda.synchronize()", name]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(f"{tool} {name}:", f"FAILED\n{done.stdout}{done.stderr}" if done.returncode else "clean", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tools", nargs="+", default=["memcheck", "racecheck"])
    parser.add_argument("--only", nargs="+", choices=probes.PROBES, metavar="PROBE")
    parser.add_argument("--jobs", type=int, default=8)
    args = parser.parse_args()
    names = args.only or list(probes.PROBES)
    with ThreadPoolExecutor(args.jobs) as threads:
        reached = launched(names, threads)
        missed = set() if args.only else kernels() - reached
        for kernel in missed:
            print(f"No probe launches {kernel.__module__}.{kernel.__name__}", flush=True)
        results = [threads.submit(sanitize, tool, name) for tool in args.tools for name in names]
    return int(bool(missed) or not all(result.result() for result in results))


if __name__ == "__main__":
    sys.exit(main())
