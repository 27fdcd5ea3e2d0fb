"""What a release wrote still opens. Each folder here holds the files of one release, and is never written again."""

from pathlib import Path

import pytest
import torch

import isodelta
from isodelta._tools import cli

pytestmark = pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda x: x.name)


def test_benchmark_results_are_drawn(release, tmp_path, capsys):
    assert cli.main(["bench", "--from", str(release / "bench.jsonl"), "--plot", str(tmp_path / "plot.svg")]) == 0
    assert "in 1 of 1 cells" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["GatedDeltaNet", "KimiDeltaAttention"])
def test_a_layers_weights_and_states_continue_their_sequence(release, name, device):
    stored = torch.load(release / "layers.pt", device)[name]
    layer = getattr(isodelta.nn, name)(*stored["arguments"], device=device)
    layer.load_state_dict(stored["weights"])
    cache, slot = layer.new_cache(1), torch.tensor([0], device=device)
    cache.load(slot, stored["state"], conv_state=stored["conv_state"])
    with torch.no_grad():
        torch.testing.assert_close(layer(stored["x"], cache=cache, slots=slot), stored["y"], rtol=1e-4, atol=1e-5)
