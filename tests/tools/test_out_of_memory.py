"""A cache's call that runs out of memory, at any of its allocations, leaves the cache as it was."""

import itertools

import pytest
import torch
from compare import assert_same_bits
from torch.utils._python_dispatch import TorchDispatchMode

import isodelta
from isodelta._core import library


class Exhausted(TorchDispatchMode):
    """Lets `spare` operations return new memory, and fails the next."""

    def __init__(self, spare):
        super().__init__()
        self.spare = spare

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(x.alias_info is None and isinstance(x.type, torch.TensorType) for x in function._schema.returns):
            self.spare -= 1
            if self.spare < 0:
                raise torch.OutOfMemoryError
        return function(*args, **(kwargs or {}))


def calls(cache, device):
    """Of each kind, on two histories whose drafts cross the end of a tile."""
    size, channels = cache.key_dim, 4 * cache.key_dim
    slots, others, counts = torch.tensor([[0, 2], [1, 3], [1, 2]], device=device)
    q, k, v = torch.randn(2, 150, 4, size, device=device).bfloat16().split([1, 1, 2], 2)
    g = -torch.rand(2, 150, 2, *[size] * (cache.rule == "kda"), device=device)
    tokens = q, k, v, g, torch.rand(2, 150, 2, device=device)
    x, taps = torch.randn(2, 150, channels, device=device).bfloat16(), torch.randn(channels, 4, device=device)
    state, snapshot = torch.randn(2, 2, size, size, device=device), (torch.full_like(slots, 64), others)
    cache.extend(*(y[:, :65] for y in tokens), slots, drafts=2)
    cache.conv(x[:, :65], taps, None, slots, drafts=2)
    odd = torch.empty(2, 150, 2, size + 1, dtype=v.dtype, device=device)[..., 1:]
    return {
        "verify": lambda: cache.extend(*(y[:, :4] for y in tokens), slots, drafts=4),
        "prefill": lambda: cache.extend(*tokens, slots, snapshot=snapshot),
        "prefill into an unaligned buffer": lambda: cache.extend(*tokens, slots, out=odd),
        "conv": lambda: cache.conv(x, taps, None, slots, snapshot=snapshot),
        "commit": lambda: cache.commit(slots, counts),
        "commit with a snapshot": lambda: cache.commit(slots, counts, snapshot=snapshot),
        "copy": lambda: cache.copy(slots, slots.flip(0)),
        "reset": lambda: cache.reset(slots),
        "load": lambda: cache.load(slots, state),
    }


@pytest.mark.parametrize(("rule", "size"), [("gdn", 128), ("gdn", 16), ("kda", 128)])
def test_any_allocation_may_fail(rule, size, device, monkeypatch):
    if device.type == "cpu" and size == 128:
        size = 24  # the CPU has one path for all sizes
    monkeypatch.setattr(library, "needs_dispatch", lambda *_, **__: False)  # so that the mode sees inside operators
    cache = isodelta.StateCache(4, 1, 2, size, size, dtype=torch.bfloat16, device=device, rule=rule, conv_width=4)
    kinds, failures = calls(cache, device), 0
    before = cache.storage.clone()
    for name, call in kinds.items():
        with Exhausted(10**9) as counter:
            call()
        after, total = cache.storage.clone(), 10**9 - counter.spare
        assert not torch.equal(after, before), name
        # Writes come late if anywhere, so the last allocations are all tried.
        for spare in sorted({*range(0, total, total // 8 + 1), *itertools.islice(reversed(range(total)), 12)}):
            cache.storage.copy_(before)
            with pytest.raises(torch.OutOfMemoryError), Exhausted(spare):
                call()
            assert torch.equal(cache.storage, before), f"{name}, at allocation {spare} of {total}"
            failures += 1
        cache.storage.copy_(before)
        call()
        assert_same_bits(cache.storage, after)
        cache.storage.copy_(before)
    assert failures
