"""The command line, as a user meets it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import isodelta
import isodelta.compat.fla
import isodelta.compat.flashinfer
from isodelta._tools import cli, decoding, demo, records, workloads

SMALL = ["--heads", "1/2", "--lengths", "2x40", "70+3", "--normalize", "on"]


def record(library, us, **changes):
    cell = {"heads": 2, "v_heads": 8, "key_dim": 128, "value_dim": 128, "dtype": "bfloat16", "lengths": [64, 64]}
    made = {"date": "2027-01-02T12:00:00+00:00", "device": "A GPU", "fingerprint": "A GPU; triton 3", "torch": "2.11"}
    return {"format": 1, **cell, "normalize": True, "library": library, "us": us, **made} | changes


def saved(path, *records):
    path.write_text("".join(json.dumps(fields) + "\n" for fields in records))
    return str(path)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")


def test_info_as_a_module(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(isodelta.__path__[0]) + "/..")
    result = subprocess.run([sys.executable, "-m", "isodelta", "info"], capture_output=True, text=True, check=True)
    assert f"fingerprint: {isodelta.fingerprint('cpu')}" in result.stdout
    assert f"torch {torch.__version__}" in result.stdout


def test_demo_passes(device, capsys):
    assert cli.main(["demo", "--device", str(device)]) == 0
    text = capsys.readouterr().out
    assert text.count("  ok  ") == 8 and "tokens a second" in text


def test_demo_notices_bits_that_depend_on_the_batch(monkeypatch, capsys):
    def drifting(*arguments, rule=isodelta.gated_delta_rule, **options):
        return rule(*arguments, scale=0.0884, **options)

    monkeypatch.setattr(isodelta, "gated_delta_rule", drifting)
    monkeypatch.setattr(demo, "_time", lambda _: 1.0)
    monkeypatch.setattr(demo, "HEADS", 2)
    monkeypatch.setattr(demo, "V_HEADS", 2)
    assert cli.main(["demo", "--device", "cpu"]) == 1
    assert "FAILED alone as in the packed batch" in capsys.readouterr().out


def test_bench_of_kda(device, tmp_path, capsys):
    assert cli.main(["bench", "--rule", "kda", "--device", str(device), "--libraries", "isodelta", *SMALL]) == 0
    (path,) = tmp_path.glob("isodelta-bench-*.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(r["operation"] == "kimi_delta_attention" and r["relative_error"] < 0.005 for r in records)
    capsys.readouterr()
    plain = saved(tmp_path / "plain.jsonl", *(r | {"operation": "gated_delta_rule"} for r in records))
    assert cli.main(["bench", "--from", str(path), plain]) == 0
    text = capsys.readouterr().out
    assert (text.count("KDA, "), text.count("K = 128")) == (1, 2)
    assert "not timed for flashqla" in refusal(capsys, "bench", "--rule", "kda", "--libraries", "flashqla")


def test_bench_writes_what_it_can_draw_again(device, tmp_path, capsys):
    assert cli.main(["bench", "--device", str(device), "--libraries", "isodelta", *SMALL]) == 0
    first = capsys.readouterr().out
    (path,) = tmp_path.glob("isodelta-bench-*.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [fields["lengths"] for fields in records] == [[40, 40], [70, 3]]
    for fields in records:
        assert fields["fingerprint"] == isodelta.fingerprint(device)
        assert fields["us"] > 0 and 0 < fields["relative_error"] < 0.0045
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    assert cli.main(["bench", "--from", str(path)]) == 0
    assert capsys.readouterr().out in first


def test_a_peer_that_fails_or_crashes_is_reported(tmp_path, monkeypatch, capsys):
    for package, source in {"flash_qla": "raise ImportError('needs [sm_90]')", "fla": "import os; os._exit(1)"}.items():
        (tmp_path / f"{package}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        cli.main(["bench", "--device", "cpu", "--libraries", "fla", "flashqla", *SMALL, "--output", "out.jsonl"]) == 0
    )
    text = capsys.readouterr().out
    assert "flashqla failed in 2 cells: ImportError: needs [sm_90]" in text
    assert "fla failed in 2 cells: its process died" in text
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 4


def test_speed_up_is_over_the_fastest_peer_of_each_cell(tmp_path, capsys):
    other = {"lengths": [5, 9]}
    peers = saved(
        tmp_path / "peers.jsonl",
        *(record("isodelta", 999), record("fla", 40), record("flashqla", 20.0, added_later=1)),
        *(record("fla", 80.0, **other), record("flashqla", None, failure="no", **other)),
        record("fla", 1.0, device="Another GPU"),
    )
    ours = saved(tmp_path / "ours.jsonl", record("isodelta", 10.0), record("isodelta", 10.0, **other))
    assert cli.main(["bench", "--from", peers, ours, "--plot", "plot.svg"]) == 0
    text = capsys.readouterr().out
    assert "geometric mean 4.00x the fastest peer; 2.00x to 8.00x in 2 of 2 cells" in text
    assert "geometric mean 4.00x" in (tmp_path / "plot.svg").read_text()


def test_whole_numbers_may_have_a_point_or_none(tmp_path):
    (result,) = records.read(Path(saved(tmp_path / "a.jsonl", record("fla", 3, heads=2.0, peak_bytes=4096.0))))
    assert repr((result.us, result.cell.heads, result.peak_bytes)) == "(3.0, 2, 4096)"


def test_no_file_is_overwritten_unasked(tmp_path, capsys):
    kept, plot = saved(tmp_path / "kept.jsonl", record("isodelta", 1.0)), tmp_path / "plot.png"
    plot.write_text("mine")
    assert "kept.jsonl exists" in refusal(capsys, "bench", "--output", kept)
    assert "plot.png exists" in refusal(capsys, "bench", "--output", "plot.jsonl")
    assert "plot.png exists" in refusal(capsys, "bench", "--from", kept, "--plot", "plot.png")
    assert plot.read_text() == "mine"
    assert cli.main(["bench", "--from", kept, "--plot", "plot.png", "--force"]) == 0
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (json.dumps(record("fla", 1.0, format=2)), "its format is 2"),
        (json.dumps(record("fla", 1.0, format="1")), "its format is '1'"),
        (json.dumps(record("fla", 1.0, heads=1.5)), "heads is 1.5"),
        (json.dumps(record("fla", "fast")), "us is 'fast'"),
        (json.dumps(record("fla", 0)), "a positive time or a failure"),
        ('{"format": 1, "lengths": [1]}', "heads"),
        ('{"format": 1, "he', "not a benchmark record"),
        ("[]", "not a benchmark record"),
    ],
)
def test_a_bad_record_is_located(tmp_path, capsys, line, message):
    (tmp_path / "bad.jsonl").write_text(json.dumps(record("fla", 1.0)) + "\n" + line)
    error = refusal(capsys, "bench", "--from", "bad.jsonl")
    assert "bad.jsonl, line 2" in error and message in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--heads 3/4", "not a multiple"),
        ("--lengths 4x", "not a positive whole number"),
        ("--device cuda:99", "there is no device"),
        ("--plot a.doc", "must end in"),
        ("--output absent/a.jsonl", "there is no directory"),
        ("--from absent.jsonl", "absent.jsonl"),
        ("--from a.jsonl --libraries fla", "takes no --libraries"),
        ("--from a.jsonl --head-sizes 64", "takes no --head-sizes"),
        ("--compile-only --output a.jsonl", "write no --output"),
    ],
)
def test_bad_options(capsys, tmp_path, arguments, message):
    assert message in refusal(capsys, "bench", *arguments.split())
    assert not list(tmp_path.iterdir())


def test_backward(device, capsys):
    options = ["--device", str(device), "--backward", *SMALL]
    assert cli.main(["bench", *options, "--libraries", "isodelta", "--output", "out.jsonl"]) == 0
    text = capsys.readouterr().out
    assert "forward and backward" in text and ("MiB" in text) == (device.type == "cuda")
    for result in records.read(Path("out.jsonl")):
        assert result.cell.backward and result.us > 0 and result.relative_error < 0.005
        if device.type == "cuda":  # at least o, dq, dk and dv
            assert result.peak_bytes > sum(result.cell.lengths) * 6 * 128 * 2
    assert "--backward is not timed for flashinfer" in refusal(capsys, "bench", *options, "--libraries", "flashinfer")


def test_untuned_shapes_views_and_eager_calls(capsys):
    options = ["--device", "cpu", "--libraries", "isodelta", "--normalize", "on", "--head-sizes", "16/8", "--untuned"]
    assert cli.main(["bench", *options, "--strided", "--mode", "eager", "--heads", "3", "--output", "out.jsonl"]) == 0
    assert "slices of one projection; eager calls" in " ".join(capsys.readouterr().out.split())
    results = list(records.read(Path("out.jsonl")))
    assert [result.cell.lengths for result in results] == [(1,), (17,), (63,), (65,), (500,), (3000,)]
    assert all(result.cell.strided and result.relative_error < 0.005 for result in results)
    assert workloads.lengths_name(cli._lengths(name := workloads.UNTUNED_LENGTHS[-1])) == name


def test_decode(device, capsys):
    options = ["--device", str(device), "--decode", "--heads", "1/2", "--normalize", "on", "--lengths"]
    assert cli.main(["bench", *options, "2x1", "3x4", "--libraries", "isodelta", "--output", "out.jsonl"]) == 0
    assert "decode and verify" in capsys.readouterr().out
    results = list(records.read(Path("out.jsonl")))
    assert [result.cell.lengths for result in results] == [(1, 1), (4, 4, 4)]
    assert all(result.cell.decode and result.us > 0 and result.relative_error < 0.005 for result in results)
    assert "--decode is not timed for flashqla" in refusal(capsys, "bench", *options, "2x1", "--libraries", "flashqla")
    assert "sequences of one length" in refusal(capsys, "bench", *options, "1+4")


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize(("peer", "per_channel"), [("flashinfer", False), ("fla", False), ("fla", True)])
def test_peers_are_given_the_same_steps(peer, per_channel, tokens, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_decode", isodelta.compat.flashinfer)
    for rule in "gated_delta_rule", "kda":
        monkeypatch.setitem(sys.modules, f"fla.ops.{rule}", isodelta.compat.fla)
    w = workloads.prefill([tokens] * 2, 1, 2, normalize=True, device=device, per_channel=per_channel)
    d = decoding.decode(w)
    ours, theirs = (decoding.DECODERS[name](d)()[0] for name in ("isodelta", peer))
    assert workloads.relative_error(ours, theirs.double()) < 0.01
