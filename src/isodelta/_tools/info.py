"""`isodelta info`: what a bug report needs."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator

import torch

import isodelta
from isodelta._delta import ops

PACKAGES = ("triton", "fla-core", "flash-qla", "flashinfer-python", "sglang", "vllm", "transformers", "diffusers")
SETTINGS = ("ISODELTA_CHECK", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "TRITON_INTERPRET", "TRITON_CACHE_DIR")


def lines() -> Iterator[str]:
    yield f"isodelta {isodelta.__version__}"
    yield f"python {platform.python_version()} on {platform.platform()}"
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'none'}"
    yield f"torch {torch.__version__} ({toolkit}; {torch.get_num_threads()} CPU threads)"
    for package in PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            yield f"{package} {distribution.version}"
    yield from (f"{name}={os.environ[name]}" for name in SETTINGS if name in os.environ)

    for device in [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]:
        yield f"\n{device}"
        yield f"  fingerprint: {isodelta.fingerprint(device)}"
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            memory = gpu.total_memory / 2**30
            yield f"  capability {gpu.major}.{gpu.minor}; {gpu.multi_processor_count} SMs; {memory:.0f} GiB"
        yield f"  path for bfloat16 at K = V = 128: {ops.choose_path(device, torch.bfloat16, 128, 128)}"
