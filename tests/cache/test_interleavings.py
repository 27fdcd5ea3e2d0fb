"""Random traffic on a cache, beside a plain record of each slot's tokens."""

import random
from typing import NamedTuple

import pytest
import torch

SLOTS, LAYERS = 6, 2


class History(NamedTuple):
    tokens: torch.Tensor  # [layers, T, width], drafts included
    committed: int

    @property
    def pending(self):
        return self.tokens.shape[1] - self.committed

    def until(self, position):
        return History(self.tokens[:, :position], position)


class Traffic:
    def __init__(self, model, seed, max_drafts):
        self.model, self.random, self.max_drafts = model, random.Random(seed), max_drafts
        self.cache = model.cache(SLOTS, layers=LAYERS, max_drafts=max_drafts)
        self.empty = History(self.tokens(0), 0)
        self.histories = [self.empty] * SLOTS

    def tokens(self, length):
        return torch.stack([self.model.tokens(length) for _ in range(LAYERS)])

    def some_slots(self):
        """Some slots with padding among them, and the other slots."""
        slots, count = self.random.sample(range(SLOTS), SLOTS), self.random.randint(1, 4)
        chosen = slots[:count] + [-1] * self.random.randint(0, 1)
        self.random.shuffle(chosen)
        return chosen, slots[count:]

    def advance(self, slots, others, histories):
        """Record the slots' next histories, and snapshots of some where they reach a multiple of 64."""
        positions, targets = [0] * len(slots), [-1] * len(slots)
        for n, (slot, history) in enumerate(zip(slots, histories, strict=True)):
            if slot >= 0:
                reached = range(self.histories[slot].committed // 64 * 64 + 64, history.committed + 1, 64)
                if reached and others and self.random.random() < 0.6:
                    positions[n], targets[n] = self.random.choice(reached), others.pop()
                    self.histories[targets[n]] = history.until(positions[n])
                self.histories[slot] = history
        return positions, targets

    def mixed(self):
        """Lengths aim at the ends of tiles. Long padding makes the batch look like one of prefills."""
        slots, others = self.some_slots()
        lengths, drafts = [], []
        for slot in slots:
            history = self.histories[slot]
            edge = 64 - history.tokens.shape[1] % 64
            length = self.random.choice([0, 1, 3, max(1, edge - 3), edge, edge + 2, self.random.randint(1, 140)])
            length += 1300 * (slot < 0 and self.random.random() < 0.7)
            most = min(length, self.max_drafts)
            count = self.random.choice([0, most, self.random.randint(0, most)])
            lengths.append(length)
            drafts.append(count - (0 < count == length and history.pending + count > self.max_drafts))
        self.extend(slots, others, lengths, drafts, packed=True)

    def decode(self):
        slots, _ = self.some_slots()
        self.extend(slots, [], [1] * len(slots), [0] * len(slots), packed=False)

    def verify(self):
        slots, _ = self.some_slots()
        count = self.random.randint(0, self.max_drafts)
        fits = all(self.histories[slot].pending + count <= self.max_drafts for slot in slots)
        length = count if count and fits and self.random.random() < 0.5 else count + 1
        self.extend(slots, [], [length] * len(slots), [count] * len(slots), packed=False)

    def extend(self, slots, others, lengths, drafts, packed):
        pieces, before = [self.tokens(length) for length in lengths], [self.histories[slot] for slot in slots]
        after = []
        for history, piece, count in zip(before, pieces, drafts, strict=True):
            tokens = torch.cat((history.tokens, piece), 1)
            after.append(History(tokens, tokens.shape[1] - count if count < piece.shape[1] else history.committed))
        snapshot = self.advance(slots, others, after)
        for layer in range(LAYERS):
            own = [piece[layer] for piece in pieces]
            if packed:
                outputs = self.model.packed(self.cache, own, slots, drafts, snapshot, layer=layer)
            else:
                outputs = self.model.dense(self.cache, own, slots, drafts=drafts[0], layer=layer)
            for slot, history, piece, actual in zip(slots, before, own, outputs, strict=True):
                if slot < 0:
                    assert not actual.any()
                else:
                    self.model.assert_continues(actual, history.tokens[layer], piece)

    def commit(self):
        slots, others = self.some_slots()
        before = [self.histories[slot] for slot in slots]
        counts = [self.random.choice([x.pending, self.random.randint(0, x.pending)]) for x in before]
        snapshot = self.advance(slots, others, [x.until(x.committed + n) for x, n in zip(before, counts, strict=True)])
        snapshot = tuple(map(self.model.indices, snapshot)) if max(snapshot[1]) >= 0 else None
        self.cache.commit(self.model.indices(slots), self.model.indices(counts), snapshot=snapshot)

    def reset(self):
        slots = [self.random.randrange(SLOTS), -1]
        self.cache.reset(self.model.indices(slots))
        self.histories[slots[0]] = self.empty

    def copy(self):
        targets, _ = self.some_slots()
        sources, before = [self.random.randrange(-1, SLOTS) for _ in targets], list(self.histories)
        self.cache.copy(self.model.indices(sources), self.model.indices(targets))
        for source, target in zip(sources, targets, strict=True):
            if min(source, target) >= 0:
                self.histories[target] = before[source]

    def move_bytes(self):
        """As an engine would: through the host, in another order, into memory of another layout."""
        order = self.random.sample(range(SLOTS), SLOTS)
        layers, _, heads, size = self.cache.storage.shape
        memory = self.cache.storage.new_empty(heads, SLOTS, layers, size + 16 * self.random.randint(0, 9))
        storage = memory.permute(2, 1, 0, 3)[..., :size].copy_(self.cache.storage.cpu()[:, order])
        options = {"layers": LAYERS, "max_drafts": self.max_drafts, "format": self.cache.format}
        self.cache = self.model.cache(SLOTS, storage=storage, **options)
        self.histories = [self.histories[slot] for slot in order]

    def inspect(self, slot=None):
        slot = self.random.randrange(SLOTS) if slot is None else slot
        history, layer = self.histories[slot], self.random.randrange(LAYERS)
        self.model.assert_holds(self.cache, slot, history.tokens[layer, : history.committed], layer)

    def run(self, steps):
        weights = {self.mixed: 6, self.decode: 2, self.verify: 4, self.commit: 5, self.inspect: 2}
        weights |= {self.reset: 1, self.copy: 1, self.move_bytes: 1}
        for step in self.random.choices([*weights], [*weights.values()], k=steps):
            step()
        for slot in range(SLOTS):
            self.inspect(slot)


def test_each_kind(any_model):
    Traffic(any_model, seed=0, max_drafts=8).run(200 if any_model.device.type == "cuda" else 14)


@pytest.mark.parametrize(("seed", "max_drafts"), [(1, 8), (2, 0), (3, 32)])
def test_long_traffic(model, seed, max_drafts):
    Traffic(model, seed, max_drafts).run(200 if model.device.type == "cuda" else 80)
