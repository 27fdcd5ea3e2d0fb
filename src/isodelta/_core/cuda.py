"""NVIDIA's driver, through which recorded calls launch with less host work than through Triton."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_uint, c_void_p
from typing import Any

import torch

from isodelta._core.plans.recorder import Address

PROGRAMMATIC_SERIALIZATION = 6  # the launch attribute that lets a kernel start before the previous one has ended


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA driver error {status}: {(text.value or b'').decode()}")


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.c_char_p),
        ("attribute_count", c_uint),
    )


def repeater(compiled: Any, device: int, grid: tuple[int, int, int], values: Sequence[Any]) -> tuple[Any, list[int]]:
    """A function that launches a loaded Triton kernel again on other addresses, and the present ones.

    `values` are its arguments, with addresses for tensors.
    """
    typed = [(kind, x) for kind, x in zip(compiled.src.signature.values(), values, strict=True) if kind != "constexpr"]
    addresses = [x for kind, x in typed if kind[0] == "*" or type(x) is Address]
    cells = (ctypes.c_int64 * (len(typed) + 1))()  # the addresses, the numbers, and a zero
    start, places, moving, fixed = ctypes.addressof(cells), [], 0, len(addresses)
    for kind, x in typed:
        if kind[0] == "*" or type(x) is Address:
            place, moving = moving, moving + 1
        else:
            place, fixed = fixed, fixed + 1
            struct.pack_into("f" if kind == "fp32" else "q", cells, 8 * place, x)
        places.append(start + 8 * place)
    parameters = (c_void_p * (len(typed) + 2))(*places, *[start + 8 * fixed] * 2)  # Triton adds two for scratch memory

    metadata, attributes = compiled.metadata, struct.pack("<i4xi60x", PROGRAMMATIC_SERIALIZATION, 1)
    config = Config(grid, (32 * metadata.num_warps, 1, 1), metadata.shared, None, attributes, int(metadata.launch_pdl))
    call = functools.partial(library().cuLaunchKernelEx, byref(config), c_void_p(compiled.function), parameters, None)
    pack, lock = struct.Struct(f"{len(addresses)}Q").pack_into, threading.Lock()

    def launch(addresses: Sequence[int], _: Any = compiled) -> None:  # which must stay loaded
        with lock:
            pack(cells, 0, *addresses)
            config.stream = torch._C._cuda_getCurrentRawStream(device)
            if call():  # a new thread has no context
                torch.cuda.set_device(device)
                check(call())

    return launch, addresses
