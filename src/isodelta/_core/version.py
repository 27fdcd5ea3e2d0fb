"""The versions on which results' bits depend."""

import platform

import torch

__version__ = "0.1.0"
ARITHMETIC = 4  # goes up in any release that changes a bit of any result


def fingerprint(device: torch.device | str | int) -> str:
    """A string that is equal wherever equal calls give equal bits."""
    device = torch.device(device)
    if device.type == "cuda":
        import triton

        return f"{torch.cuda.get_device_name(device)}; triton {triton.__version__}; arithmetic {ARITHMETIC}"
    if device.type != "cpu":
        raise ValueError(f"device is {device}; it must be the CPU or a CUDA or ROCm GPU")
    # The BLAS inside torch picks its kernels by processor model, not only by instruction set.
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    features = torch.backends.cpu.get_cpu_capability()
    return f"{processor} ({features}); torch {torch.__version__}; arithmetic {ARITHMETIC}"
