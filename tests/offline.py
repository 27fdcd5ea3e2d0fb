"""Compiling kernels for a GPU that is not there."""

import contextlib
import re
import subprocess
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from isodelta._core.launch import Launcher

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class _AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return TARGETS[self.target]

    def get_current_device(self):
        return self.target  # Triton keeps one table of kernels per device

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(target):
    """Inside, a `Launcher` given CPU tensors compiles its kernel and runs nothing. Yields the compiled kernels."""
    kernels = []

    def compile_only(launcher, grid, *arguments, reserve=0, claim=0, **options):
        kernels.append(launcher.kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDriver(target)),
        mock.patch.object(Launcher, "__call__", compile_only),
    ):
        yield kernels


def sass_of(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def stray_descriptors(sass):
    """The instructions that build a `wgmma` descriptor's upper word from a register that should be zero, and is not.

    ptxas 12.8 emits them, with no warning, in some kernels whose descriptors share an address and differ in that word.
    """
    zero, stray = {"URZ"}, []
    for text in re.findall(r"/\*\w{4,5}\*/\s+(?:@\S+ )?(.*?) *;", sass):
        upper = re.match(r"UIADD3\.X \w+, (UR\d+), (?:0x[4c]0000|-0x[37]ffff)\w{3},", text)
        if upper and upper[1] not in zero:
            stray.append(text)
        if written := re.match(r"(\S+) (UR\d+), (\w+)", text):
            (zero.add if written[1] == "UMOV" and written[3] in zero else zero.discard)(written[2])
    return stray


def unfinished_reads(sass):
    """The opcode of a load from shared memory and the address of a barrier's arrival, wherever a warp may arrive while
    that load is on its way. The copy engine can overtake it, and overwrite what it was to read.

    An instruction's second word names a scoreboard for its result, and those that it waits for. Loads return in order.
    """
    pattern = r"/\*(\w{4,5})\*/\s+(@\S+ )?(\w+)(.*?);\s+/\* \w+ \*/\s+/\* (\w+) \*/"
    code = {int(at, 16): (*rest, int(word, 16) >> 46) for at, *rest, word in re.findall(pattern, sass)}
    paths = [(at + 16, op, control & 7) for at, (_, op, _, control) in code.items() if op in ("LDS", "LDSM")]
    found, seen = set(), set()
    while paths:
        at, load, board = path = paths.pop()
        guard, op, rest, control = code[at]
        if path in seen or (control >> 6 & 63) >> board & 1 or (op in ("LDS", "LDSM", "FENCE") and not guard):
            continue
        seen.add(path)
        if board == 7 and op == "SHFL":  # without a scoreboard, a load relies on a later result's
            board = control & 7
        if op == "SYNCS" and rest.startswith(".ARRIVE"):
            found.add((load, at))
        if op == "BRA":
            paths.append((int(re.search(r"0x\w+", rest)[0], 16), load, board))
        if guard or not (op == "EXIT" or (op == "BRA" and "," not in rest)):
            paths.append((at + 16, load, board))
    return sorted(found)
