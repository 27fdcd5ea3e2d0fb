"""The kernel that makes the table of checkpoints, against the PyTorch steps that the prefill tests cover."""

import random

import pytest
import torch

from isodelta._delta.pool import Checkpoints, checkpoints


def table(monkeypatch, kernel, wanted, v, cu_seqlens):
    monkeypatch.setattr(checkpoints, "uses_kernel", lambda _: kernel)
    return checkpoints.rows(wanted, v, cu_seqlens).tolist()


@pytest.mark.parametrize("sequences", [1, 5, 131])
def test_every_form(gpu_model, sequences, monkeypatch):
    choose = random.Random(sequences).choices
    lengths = choose([0, 1, 63, 64, 65, 128, 300], k=sequences)
    starts = gpu_model.offsets(choose(range(4), k=sequences))
    at, prefix = (gpu_model.indices(choose([0, 64, 100, 128, 192], k=sequences)) for _ in range(2))
    pages = gpu_model.indices(choose(range(-1, 99), k=sequences))
    packed = torch.empty(1, sum(lengths) + 150, device=gpu_model.device), gpu_model.offsets(lengths) + 70
    for wanted, batch in [
        (Checkpoints(), (torch.empty(sequences, 129, device=gpu_model.device), None)),
        (Checkpoints(), packed),
        (Checkpoints(starts), packed),
        (Checkpoints(at=at), packed),
        (Checkpoints(starts, every=64), packed),
        (Checkpoints(starts[:-1], None, 128, pages, prefix), packed),
    ]:
        assert table(monkeypatch, True, wanted, *batch) == table(monkeypatch, False, wanted, *batch)


def test_a_bad_offset_moves_no_earlier_checkpoint(gpu_model, monkeypatch):
    v, offsets = torch.empty(1, 400, device=gpu_model.device), gpu_model.indices([0, 130, 260, -500, -500, -500, 999])
    assert table(monkeypatch, True, Checkpoints(), v, offsets)[:6] == [0, 1, 2, 3, 4, 5]
