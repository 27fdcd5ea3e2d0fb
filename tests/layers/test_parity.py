"""`isodelta.parity` and its command."""

import pytest
import torch
from layers.models import build, random_tokens

import isodelta
from isodelta._tools import cli
from isodelta.integrations.transformers import enable


class Drift(torch.nn.Module):
    """In decode it adds 1 from the given token on."""

    def __init__(self, start):
        super().__init__()
        self.start, self.steps = start, 0

    def forward(self, x):
        self.steps += x.shape[1] == 1
        return x + (self.steps > self.start) * torch.eye(x.shape[-1])[0]


class Toy(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.embedding, self.dropout = torch.nn.Embedding(64, 64), torch.nn.Dropout()
        self.flat, self.turned, self.some, self.sorted = (torch.nn.Identity() for _ in range(4))
        self.drift, self.after = Drift(start), torch.nn.Identity()

    def forward(self, tokens):
        x = self.dropout(self.embedding(tokens))
        self.flat(x.view(-1, 16))
        self.turned(x.mT)
        self.some(x[tokens > 32])
        self.sorted(x.flatten(0, 1)[tokens.flatten().argsort()])  # as experts see them
        return self.after(self.drift(x))


def test_names_the_cause_and_not_its_effects():
    model, tokens = Toy(3), random_tokens(3, 9)
    report = isodelta.parity(model, tokens, step=model)
    assert [(x.module, x.kind, x.token) for x in report.differences] == [
        ("drift", "Drift", 3),
        ("after", "Identity", 3),
    ]
    assert report.first.largest == pytest.approx(1) and not report.exact

    logits = model.embedding(tokens).detach()
    gaps = (logits.log_softmax(-1) - (logits + torch.eye(64)[0]).log_softmax(-1)).abs()
    gaps[:, :3] = 0
    assert report.max_gap == pytest.approx(gaps.max().item())
    assert report.mean_gap == pytest.approx(gaps[:, :-1].gather(2, tokens[:, 1:, None]).mean().item())
    assert "drift (Drift), from token 3" in str(report) and "no softmax attention and no MoE routing" in str(report)


def test_an_exact_model_is_left_as_it_was():
    model = Toy(100)
    model.flat.eval()
    report = isodelta.parity(model, random_tokens(3, 9), step=model)
    assert report.exact and report.first is None and report.compared == 7 and "has the bits" in str(report)
    assert model.dropout.training and not model.flat.training and not model.drift._forward_hooks


def test_a_nan_is_a_difference():
    model = Toy(100)
    model.after.register_forward_hook(lambda _, __, y: y * torch.nan if y.shape[1] == 1 else y)
    report = isodelta.parity(model, random_tokens(1, 3), step=model)
    assert report.first.module == "after" and not report.exact


def test_bad_input():
    model = Toy(0)
    for message, arguments in {
        "step must be given": (model, random_tokens(1, 3)),
        r"tokens has shape \[1, 1\]": (model, random_tokens(1, 1)),
        "tokens has dtype torch.float32": (model, torch.zeros(1, 3)),
        "model is a str": ("gpt2", random_tokens(1, 3)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            isodelta.parity(*arguments)


def test_a_model_without_attention_has_no_gap(device):
    model, tokens = build(layers="ll", device=device, dtype=torch.bfloat16), random_tokens(2, 10, device=device)
    enable(model, exact_dense=True)
    assert isodelta.parity(model, tokens).exact
    with torch.inference_mode():
        assert isodelta.parity(model, tokens.clone()).exact


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    build().save_pretrained(tmp_path)
    assert cli.main(["parity", str(tmp_path), "--length", "6", "--device", "cpu"]) == 1
    text = capsys.readouterr().out
    rows = {line.split()[0]: line for line in text.splitlines()}
    assert "model.layers.0.linear_attn" in rows["transformers"] and "model.layers.1.self_attn" in rows["exact_dense"]
    assert "no softmax attention and no MoE routing" in text

    (empty := tmp_path / "empty").mkdir()
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for arguments in ([str(empty)], [str(tmp_path)], [str(tmp_path), "--length", "1"]):
        with pytest.raises(SystemExit) as stop:
            cli.main(["parity", *arguments])
        assert stop.value.code == 2 and capsys.readouterr().err.startswith("isodelta: ")


def test_the_command_says_why_it_skips_float64(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    build(dtype=torch.float64).save_pretrained(tmp_path)
    cli.main(["parity", str(tmp_path), "--length", "2", "--device", "cpu"])
    assert "Not run: enable, exact_linear, exact_dense, since model.layers.0" in capsys.readouterr().out
