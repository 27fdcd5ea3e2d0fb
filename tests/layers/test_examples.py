"""The examples, small."""

import argparse
import re

import pytest
import sample
import torch
import train
from byte_model import ByteModel


def test_train_then_sample(device, tmp_path, capsys):
    model, width = str(tmp_path / "model.pt"), "128" if device.type == "cuda" else "32"
    options = ["--width", width, "--head-dim", width, "--steps", "40", "--batch", "4", "--length", "32"]
    train.main([*options, "--output", model, "--device", str(device)])
    first, *_, last = map(float, re.findall(r"([\d.]+) bits", capsys.readouterr().out))
    assert last < first - 1.5
    with pytest.raises(SystemExit):
        train.main([*options, "--output", model])  # it would overwrite

    assert sample.main(["--model", model, "--tokens", "12", "--temperature", "0.2", "--device", str(device)]) == 0
    text = capsys.readouterr().out
    assert "72 of 72 log-probabilities have the trainer's bits" in text
    assert int(re.search(r"(\d+) drafts accepted", text)[1]) > 0


def test_training_repeats_bit_for_bit(device):
    """Whole steps on real text, back to back, where a race or a read of stale memory would show."""
    width, steps, length = (128, 60, 512) if device.type == "cuda" else (16, 3, 70)
    sizes = {"width": width, "head_dim": width, "layers": 2, "steps": steps, "batch": 4, "length": length}
    args = argparse.Namespace(text=None, device=device, **sizes)
    first, second = (torch.stack(list(train.train(train.new_model(args), args))) for _ in range(2))
    assert torch.equal(first, second)


def test_no_sample_depends_on_batching_chunks_or_drafts():
    model, noise = ByteModel(32, 16, 1), -torch.empty(3, 10, 256).exponential_().log()
    noise[..., 2:] = -1e4  # only two bytes, so that drafts are often right and often wrong

    def served(*options):
        requests = [sample.Request([1, 0] * n, 2 * n, x) for n, x in zip((1, 30, 4), noise, strict=True)]
        sample.serve(model, requests, *options, 1.0)
        return [(x.tokens, torch.stack(x.log_probs).tolist()) for x in requests], sum(x.accepted for x in requests)

    (plain, _), (busy, accepted) = served(1, 100, 0), served(2, 25, 3)
    assert plain == busy and accepted
