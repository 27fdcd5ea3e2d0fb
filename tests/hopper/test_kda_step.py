"""What is particular to KDA's step on Hopper: its notes, and its scouts."""

import random

import pytest
import torch
from compare import assert_same_bits
from delta.cases import offsets_of

import isodelta

pytestmark = pytest.mark.gpu


class Served:
    """Tokens [N, T, ...], their outputs in one call, and a cache that starts on stray bytes."""

    def __init__(self, sequences, heads, v_heads, length, dtype=torch.bfloat16, **options):
        with torch.device("cuda"):
            q, k, v, g = (torch.randn(sequences, length, n, 128, dtype=dtype) for n in (heads, heads, v_heads, v_heads))
            self.tokens = q, k, v, g, torch.randn(sequences, length, v_heads, dtype=dtype)
            self.gates = isodelta.Gates(torch.randn(v_heads) - 3, torch.randn(v_heads, 128))
            self.slots = torch.arange(sequences, dtype=torch.int32)
        self.expected, _ = isodelta.kimi_delta_attention(*self.tokens, gates=self.gates)
        options |= {"dtype": dtype, "device": "cuda", "rule": "kda"}
        self.cache = isodelta.StateCache(sequences, heads, v_heads, 128, 128, **options)
        self.cache.storage.fill_(255)
        self.cache.reset(self.slots)

    def extend(self, slots, starts, length, drafts=0):
        """Drafts from the second on are of other tokens, so they must be rejected."""
        window = slots.clamp(min=0)[:, None], starts[:, None] + torch.arange(length, device="cuda")
        tokens, right = [x[window] for x in self.tokens], min(length - drafts + 1, length)
        for x in tokens:
            x[:, right:].normal_()
        out = self.cache.extend(*tokens, slots, gates=self.gates, drafts=drafts)
        wanted = torch.where(slots[:, None, None, None] < 0, 0, self.expected[window])
        assert_same_bits(out[:, :right], wanted[:, :right])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("max_drafts", [0, 3, 32])
def test_notes_outlive_any_cut_and_any_rejected_drafts(dtype, max_drafts):
    """Long drafts complete several blocks, and some of the next tile, whose notes take the same place."""
    served, draw, done = Served(2, 2, 4, 700, dtype, max_drafts=max_drafts), random.Random(max_drafts), 0
    while done < 600:
        sure, drafts = draw.choice([1, 1, 1, 2, 16 - done % 16, draw.randint(1, 30)]), draw.randint(0, max_drafts)
        served.extend(served.slots, torch.full_like(served.slots, done), sure + drafts, drafts)
        kept = min(draw.randint(0, 1), drafts)
        served.cache.commit(served.slots, torch.full_like(served.slots, kept))
        done += sure + kept


@pytest.mark.parametrize(("sequences", "heads"), [(24, 32), (50, 32), (9, 200)])
def test_each_late_fold_is_done_once(sequences, heads):
    """Several sequences fold at once, among padding. Afterwards the slots are those of calls too small for scouts."""
    served = Served(sequences, heads, heads, 140)
    starts = torch.tensor([1 + 7 * n % 20 for n in range(sequences)], device="cuda")
    for slot, start in zip(served.slots.split(1), starts.tolist(), strict=True):
        served.extend(slot, starts[:1] * 0, start)
    slots = torch.where(served.slots % 5 == 2, -1, served.slots)
    before = served.cache.storage.clone()
    for step in range(66):
        served.extend(slots, starts + step, 1)

    together = served.cache.storage[:, -1].clone()
    served.cache.storage.copy_(before)
    for step in range(66):
        served.extend(slots[-1:], starts[-1:] + step, 1)
    assert torch.equal(served.cache.storage[:, -1], together)


def test_scouts_in_a_packed_batch():
    """Sequences get two tokens, one or none. Empty ones name a slot that another continues, as padding may."""
    served, draw = Served(30, 32, 32, 190), random.Random(0)
    done = [55 + n % 8 for n in range(30)]
    for slot, start in zip(served.slots.split(1), done, strict=True):
        served.extend(slot, slot * 0, start)
    for _ in range(24):
        lengths = draw.sample([0, 0, 1, 1, 1, 2] * 5, 30)
        slots = [n if length or draw.random() < 0.5 else draw.randrange(30) for n, length in enumerate(lengths)]
        places = [(n, done[n] + i) for n, length in enumerate(lengths) for i in range(length)]
        window = torch.tensor(places, device="cuda").unbind(1)
        slots, offsets = (served.slots.new_tensor(x) for x in (slots, offsets_of(lengths)))
        tokens = (x[window][None] for x in served.tokens)
        out = served.cache.extend(*tokens, slots, cu_seqlens=offsets, gates=served.gates)
        assert_same_bits(out[0], served.expected[window])
        done = [start + length for start, length in zip(done, lengths, strict=True)]
