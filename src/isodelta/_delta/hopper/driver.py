"""Compiling a Gluon kernel and launching it through the CUDA driver.

Triton's launcher has no clusters of a size of our choosing, and spends more on tensor maps alone than a whole call
may take. Here all that follows from shapes and strides is settled once, in a `Launch`, and a call only adds addresses.
"""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from isodelta._core import cuda, keys, plans
from isodelta._core.launch import turn_to_compile
from isodelta._delta.hopper import releases
from isodelta._delta.hopper.fragments import WARPS

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
# Only the kernel's own PTX reads a tensor map, so any descriptor type serves to reserve its 128 bytes.
_TENSOR_MAP = "tensordesc<bf16[64],NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=16, rank=1)>"
# From cuda.h.
_MAX_DYNAMIC_SHARED, _CLUSTER_DIMENSION = 8, 4
_UINT16, _SWIZZLE_128, _PROMOTE_128 = 1, 3, 2


# A kernel's arguments are numbers, None, named tuples of arguments, and these three.


@dataclass(frozen=True)
class Pointer:
    index: int  # among the addresses that each launch is given
    dtype: torch.dtype


@dataclass(frozen=True)
class TensorMap:
    """A 16-bit tensor as the copy engine sees it. A box is 64 of the first axis, which is dense, by the second."""

    index: int
    shift: int  # bytes to add to the address
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second axis on


@dataclass(frozen=True)
class Constant:
    """A value that is compiled into the kernel."""

    value: int | bool


_OTHERS = {float: "fp32", TensorMap: _TENSOR_MAP}


def _leaves(values: tuple[Any, ...]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, tuple):
            found += _leaves(value)
        else:
            found.append(value)
    return found


def _constants(values: tuple[Any, ...], path: tuple[int, ...] = ()) -> list[tuple[tuple[int, ...], Any]]:
    found = []
    for i, value in enumerate(values):
        if isinstance(value, tuple):
            found += _constants(value, (*path, i))
        elif value is None or type(value) is Constant:
            found.append(((*path, i), value and value.value))
    return found


def _type_of(value: Any, name: str) -> Any:
    """Integers named as strides take 64 bits. Nothing is specialised on a number or on an alignment."""
    if isinstance(value, tuple):
        return type(value)(*map(_type_of, value, value._fields))  # type: ignore[attr-defined]
    if isinstance(value, Pointer):
        return _POINTERS[value.dtype]
    if type(value) is int:
        return "i64" if name.endswith("stride") else "i32"
    return _OTHERS.get(type(value), "constexpr")


@dataclass(frozen=True)
class Variant:
    """All that tells one compiled kernel from another, but for the cluster's size: its last argument, if it has one."""

    function: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    warps: int
    resident: int  # blocks that share an SM's registers

    @staticmethod
    def of(function: Any, arguments: tuple[Any, ...], warps: int = WARPS, resident: int = 1) -> "Variant":
        keys.settle(function)  # before a variant is hashed
        types = tuple(map(_type_of, arguments, function.arg_names))
        return Variant(function, types, tuple(_constants(arguments)), warps, resident)

    @property
    def clustered(self) -> bool:
        return len(self.function.arg_names) > len(self.types)

    def compile(self, blocks: int) -> Any:
        """For Hopper; no GPU is needed."""
        signature = dict(zip(self.function.arg_names, self.types + ("constexpr",) * self.clustered, strict=True))
        constants = self.constants + (((len(self.types),), blocks),) * self.clustered
        source = releases.source(self.function, signature, dict(constants))
        registers = min(2048 // (self.warps * self.resident) & -8, 255)
        options = {"num_warps": self.warps, "maxnreg": registers, "enable_fp_fusion": False}
        with turn_to_compile((self, blocks)):
            return triton.compile(source, GPUTarget("cuda", 90, 32), options)


@functools.cache
def _context(device: int) -> c_void_p:
    """The one that torch uses."""
    handle, context = c_int(), c_void_p()
    cuda.check(cuda.library().cuDeviceGet(byref(handle), device))
    cuda.check(cuda.library().cuDevicePrimaryCtxRetain(byref(context), handle))
    return context


@contextlib.contextmanager
def _current(device: int) -> Iterator[None]:
    cuda.check(cuda.library().cuCtxPushCurrent_v2(_context(device)))
    try:
        yield
    finally:
        cuda.library().cuCtxPopCurrent_v2(None)


def _load(compiled: Any, device: int, shared: int) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    with _current(device):
        cuda.check(cuda.library().cuModuleLoadData(byref(module), compiled.asm["cubin"]))
        cuda.check(cuda.library().cuModuleGetFunction(byref(function), module, compiled.name.encode()))
        cuda.check(cuda.library().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED, shared))
    return function


def _config(variant: Variant, grid: tuple[int, int, int], shared: int) -> cuda.Config:
    """Clusters lie along the grid's first axis, and the kernel may start before the previous one has ended."""
    attributes = struct.pack("<i4xi60xi4x3I52x", cuda.PROGRAMMATIC_SERIALIZATION, 1, _CLUSTER_DIMENSION, grid[0], 1, 1)
    return cuda.Config(grid, (32 * variant.warps, 1, 1), shared, None, attributes, 1 + variant.clustered)


class Program:
    """A variant on one device, in every size of cluster at once, so that no later length has to compile.

    `shared` gives the bytes of shared memory for each size.
    """

    def __init__(self, variant: Variant, device: int, shared: dict[int, int]) -> None:
        with ThreadPoolExecutor() as threads:
            compiled = dict(zip(shared, threads.map(variant.compile, shared), strict=True))
        self.variant, self.device, self.shared = variant, device, shared
        self.functions = {blocks: _load(compiled[blocks], device, shared[blocks]) for blocks in shared}
        self.resident_clusters = {blocks: self._count_resident(blocks) for blocks in shared if variant.clustered}

    def _count_resident(self, blocks: int) -> int:
        """It varies between cards of one model, whose SMs are grouped differently."""
        count, config = c_int(), _config(self.variant, (blocks, 1, 1), self.shared[blocks])
        with _current(self.device):
            cuda.check(cuda.library().cuOccupancyMaxActiveClusters(byref(count), self.functions[blocks], byref(config)))
        return count.value


class Launch:
    """One or more launches of a program, each a grid and its arguments. All have the same tensor maps."""

    def __init__(self, program: Program, launches: Sequence[tuple[tuple[int, int, int], tuple[Any, ...]]]) -> None:
        self._device, self._context, self._lock = program.device, _context(program.device), threading.Lock()

        # The driver takes a pointer to each parameter. Those for one address all lead to the same cell.
        leaves = [_leaves(arguments) for _, arguments in launches]
        maps = [value for value in leaves[0] if type(value) is TensorMap]
        count = 1 + max(value.index for value in leaves[0] if type(value) in (Pointer, TensorMap))
        self._addresses, self._pack = (c_uint64 * count)(), struct.Struct(f"{count}Q").pack_into
        self._memory = ctypes.create_string_buffer(128 * (len(maps) + 1) + 8 * sum(len(x) + 1 for x in leaves))
        free = ctypes.addressof(self._memory) + 127 & -128
        self._maps = [(value, c_void_p(free + 128 * i)) for i, value in enumerate(maps)]
        self._mapped: list[int | None] = [None] * len(maps)
        zero = free = free + 128 * len(maps)
        self._kernels = []
        for (grid, _), values in zip(launches, leaves, strict=True):
            cells: list[int | None] = []
            places = (cell.value for _, cell in self._maps)
            for value in values:
                if type(value) is TensorMap:
                    cells += [next(places), zero, zero]  # Triton adds a size and a stride
                elif type(value) is Pointer:
                    cells.append(ctypes.addressof(self._addresses) + 8 * value.index)
                elif type(value) in (int, float):
                    cells.append(free := free + 8)
                    (ctypes.c_int64 if type(value) is int else ctypes.c_float).from_address(free).value = value
            parameters = (c_void_p * (len(cells) + 2))(*cells, zero, zero)  # and two pointers to scratch memory
            blocks = grid[0] if program.variant.clustered else 1
            config = _config(program.variant, grid, program.shared[blocks])
            self._kernels.append((config, byref(config), program.functions[blocks], parameters))

    def __call__(self, addresses: Sequence[int]) -> None:
        plans.note(self, addresses)
        driver, stream = cuda.library(), torch._C._cuda_getCurrentRawStream(self._device)
        with self._lock:
            cuda.check(driver.cuCtxPushCurrent_v2(self._context))
            try:
                self._pack(self._addresses, 0, *addresses)
                for i, (tensor_map, cell) in enumerate(self._maps):
                    if (address := addresses[tensor_map.index]) != self._mapped[i]:
                        _point(tensor_map, cell, address, first=self._mapped[i] is None)
                        self._mapped[i] = address
                for config, reference, function, parameters in self._kernels:
                    config.stream = stream
                    cuda.check(driver.cuLaunchKernelEx(reference, function, parameters, None))
            finally:
                driver.cuCtxPopCurrent_v2(None)


def _point(tensor_map: TensorMap, cell: c_void_p, address: int, *, first: bool) -> None:
    start, rank = c_void_p(address + tensor_map.shift), len(tensor_map.sizes)
    if first:
        sizes, strides = (c_uint64 * rank)(*tensor_map.sizes), (c_uint64 * rank)(*tensor_map.strides)
        box, steps = (c_uint * rank)(64, sizes[1], *[1] * (rank - 2)), (c_uint * rank)(*[1] * rank)
        encode = cuda.library().cuTensorMapEncodeTiled
        cuda.check(encode(cell, _UINT16, rank, start, sizes, strides, box, steps, 0, _SWIZZLE_128, _PROMOTE_128, 0))
    else:
        cuda.check(cuda.library().cuTensorMapReplaceAddress(cell, start))
