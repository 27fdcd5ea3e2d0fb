"""`isodelta selftest`, its digests and `isodelta stress` pass, and notice what they are there to notice."""

import itertools
import json
import threading

import pytest
import torch

import isodelta
from isodelta._core.version import ARITHMETIC
from isodelta._delta import ops
from isodelta._tools import cli, digests, probes, selftest, stress

SELFTEST = ["selftest", "--device", "cpu", "--only", "gdn_fp32"]
STRESS = ["stress", "--device", "cpu", "--heads", "1/2", "--head-size", "16", "--sequences", "4", "--calls", "24"]


@pytest.mark.parametrize("name", probes.PROBES)
def test_a_probe_is_accurate_and_has_its_recorded_bits(name, device):
    """If a change is meant to move them, raise ARITHMETIC and run `isodelta selftest --record`."""
    assert selftest.check(name, device).faults == []


def test_the_inputs_are_the_same_on_any_machine():
    assert digests.of([probes.Draw("gdn", torch.device("cpu"))(1000)]) == "83cf0bc70c1c5cc9"


@pytest.mark.parametrize("name", ["norms_fp32", "norms_odd_fp32", "norm_families_fp32", "linear_fp16"])
def test_a_digest_notices_the_order_of_a_rows_sum(name):
    probe = probes.PROBES[name](probes.Draw(name, torch.device("cpu")))
    width = probe.inputs[0].shape[-1]
    moved = probe.ours(*(x.roll(1, -1) if x.shape[-1] == width else x for x in probe.inputs))
    before = probe.ours(*probe.inputs)
    pairs = [(before, moved)] if "linear" in name else zip(before[:4], (x.roll(-1, -1) for x in moved), strict=False)
    for one, other in pairs:
        torch.testing.assert_close(one, other)
        assert digests.of([one]) != digests.of([other])


def test_a_digest_notices_the_order_of_the_taps():
    x, weight, *_ = probes.PROBES["convolution_fp32"](probes.Draw("taps", torch.device("cpu"))).inputs
    one = isodelta.causal_conv1d(x, weight)[0][:, 3:]
    other = isodelta.causal_conv1d(x.flip(1), weight.flip(1))[0][:, 3:].flip(1)
    torch.testing.assert_close(one, other)
    assert digests.of([one]) != digests.of([other])


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "FILE", path := tmp_path / "digests.json")
    path.write_text(json.dumps({"A GPU; arithmetic 1": {"gdn": "0"}, f"A GPU; arithmetic {ARITHMETIC}": {"gdn": "1"}}))
    return path


def spoil(monkeypatch, change):
    run = ops.run

    def spoilt(call, *rest):
        kept = run(call, *rest)
        change(call)
        return kept

    monkeypatch.setattr(ops, "run", spoilt)


def last_bit(call):
    call.out.view(torch.int16).view(-1)[:1].bitwise_xor_(1)


def test_one_changed_bit_fails_and_is_not_recorded_over(records, monkeypatch, capsys):
    assert cli.main([*SELFTEST, "--record"]) == 0
    assert set(json.loads(saved := records.read_text())) == {
        f"A GPU; arithmetic {ARITHMETIC}",
        isodelta.fingerprint("cpu"),
    }
    assert cli.main(SELFTEST) == 0
    assert "as recorded" in capsys.readouterr().out
    spoil(monkeypatch, last_bit)
    assert cli.main([*SELFTEST, "--record"]) == 1
    assert "not those recorded" in capsys.readouterr().out
    assert records.read_text() == saved


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: call.out.mul_(1.01), "the error is over"),
        (lambda call: call.final.fill_(torch.nan), "the error is over 0.0001; a result is not finite"),
        (lambda call: call.out.add_(torch.rand(()) * 1e-7), "a second run has other bits"),
        (lambda call: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_selftest_names_a_fault(change, message, records, monkeypatch, capsys):
    spoil(monkeypatch, change)
    assert cli.main(SELFTEST) == 1
    assert message in capsys.readouterr().out


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_threads_and_streams_at_once_under_load(rule, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(stress, "LENGTHS", [0, 1, 5, 64, 130])
    arguments = STRESS if device.type == "cpu" else ["stress", "--calls", "600"]
    assert cli.main([*arguments, "--rule", rule]) == 0


def test_stress_notices_a_rare_bit_and_a_hang(monkeypatch, capsys):
    counts, release = {"prefill": itertools.count(), "training": itertools.count()}, threading.Event()

    def change(call):
        name = threading.current_thread().name
        if name in counts and call.out.numel() and next(counts[name]) == 2:
            last_bit(call) if name == "prefill" else release.wait(60)

    monkeypatch.setattr(stress, "LENGTHS", [1, 70])
    monkeypatch.setattr(stress, "PATIENCE", 3)
    spoil(monkeypatch, change)
    assert cli.main(STRESS) == 1
    release.set()
    shown = capsys.readouterr().out
    assert "prefill: FAILED: call 2 changed bits" in shown
    assert "training: FAILED: hung" in shown
