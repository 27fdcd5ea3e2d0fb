"""How a slot holds a value head's fp32 state, so that a step reads only the half that it multiplies with.

The state is a series of chunks, each 16 bytes for every thread of a warpgroup, with elements in the order of the
chain's registers. The first 16 chunks are the state rounded to 16 bits. In fp16 the fp32 state follows. In bf16 it
suffices to add its low 16 bits, and a bit for each element that says whether the rounding carried.

This file needs no Triton. `stored` reads and writes the form.
"""

import torch

CHUNK = 16 * 128  # bytes
ROUNDED = 16  # chunks
NOTES = 31 * 1024  # bytes that follow a state of KDA's: see `kda.notes`


def state_bytes(dtype: torch.dtype) -> int:
    return CHUNK * (2 * ROUNDED + 1 if dtype == torch.bfloat16 else 3 * ROUNDED)
