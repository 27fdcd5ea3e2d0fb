"""`python traffic.py CASE` warms up, and then fails if any of a wide range of calls reaches the compiler.

Each case needs a process of its own, since kernels that an earlier test had loaded would hide a gap.
"""

import functools
import itertools
import sys

import torch
import triton

import isodelta

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
INDEX = {"device": "cuda", "dtype": torch.int32}
DENSE = [(1, 1), (2, 1), (16, 1), (33, 4), (257, 1), (1, 16), (1, 17), (2, 73), (1, 1025), (33, 130), (1, 4097)]
PACKED = [[1], [1] * 33, [4] * 200, [16], [0, 17, 1], [1025, 1, 1], [130] * 33, [4097, 0, 64], [65537]]


def batches():
    """B, T, the number of sequences, and the offsets."""
    yield from ((rows, length, rows, None) for rows, length in DENSE)
    yield from ((1, sum(x), len(x), torch.tensor([0, *itertools.accumulate(x)], **INDEX)) for x in PACKED)


def train(outputs):
    sum((x.float() ** 2).sum() for x in outputs).backward()


def model(make=lambda: isodelta.nn.GatedDeltaNet(256, 1, 2, **BF16)):
    parts = torch.nn.Sequential(isodelta.nn.RMSNorm(256, **BF16), make(), isodelta.nn.Linear(256, 1000, **BF16))
    isodelta.warmup(parts, training=True, index_dtypes=[torch.int32])
    yield
    norm, layer, head = parts
    for (rows, length, _, offsets), grad in itertools.product(batches(), (False, True)):
        x = torch.randn(rows, length, 256, requires_grad=True, **BF16)
        with torch.set_grad_enabled(grad):
            y, summed = norm(layer(norm(x), cu_seqlens=offsets), x)
            results = head(y), summed
        if grad:
            train(results)


def serving(make=lambda: isodelta.nn.GatedDeltaNet(256, 1, 2, **BF16)):
    layer = make()
    cache = layer.new_cache(300)
    isodelta.warmup(layer, cache, index_dtypes=[torch.int32])
    yield
    with torch.no_grad():
        for rows, length, count, offsets in batches():
            x, slots = torch.randn(rows, length, 256, **BF16), torch.arange(count, **INDEX)
            call = functools.partial(layer, x, cu_seqlens=offsets, cache=cache, slots=slots)
            call(drafts=torch.zeros_like(slots), snapshot=(torch.zeros_like(slots), torch.full_like(slots, -1)))
            call(drafts=min(length, 4) if offsets is None else 0)
            cache.commit(slots, torch.zeros_like(slots))
            cache.copy(slots[:1], slots[:1] + 299)
            cache.load(slots, cache.state(slots))
            cache.reset(slots)


def split(function=isodelta.gated_delta_rule, size=128):
    def call(length, count, offsets):
        q, k, v = (
            torch.randn(1, length, 4 * size, requires_grad=True, **BF16).unflatten(2, (4, size)).split([1, 1, 2], 2)
        )
        g = -torch.rand(1, length, 2, *[size] * (function is isodelta.kimi_delta_attention), device="cuda")
        state, beta = torch.zeros(count, 2, size, size, device="cuda"), torch.rand(1, length, 2, device="cuda")
        options = {"cu_seqlens": offsets, "initial_state": state, "output_final_state": True, "split_time": True}
        return functools.partial(function, q, k, v, g, beta, **options)

    isodelta.warmup(call(2, 1, torch.tensor([0, 2], **INDEX)), training=True)
    yield
    for _, length, count, offsets in batches():
        if offsets is not None:
            train(call(length, count, offsets)())
            train(call(length, count, offsets)()[:1])


CASES = {
    "model": model,
    "serving": serving,
    "split": split,
    "portable_serving": lambda: serving(lambda: isodelta.nn.GatedDeltaNet(256, 1, 2, 32, 48, **BF16)),
    "portable_split": lambda: split(size=32),
    "kda_model": lambda: model(lambda: isodelta.nn.KimiDeltaAttention(256, 2, **BF16)),
}


def main(case):
    compiled, steps = [], CASES[case]()
    triton.knobs.compilation.listener = lambda src, **_: compiled.append(src.name)  # also when the disk has it
    next(steps)
    assert compiled
    compiled.clear()
    next(steps, None)
    torch.cuda.synchronize()
    assert not compiled, f"compiled after the warm-up: {compiled}"


if __name__ == "__main__":
    main(sys.argv[1])
