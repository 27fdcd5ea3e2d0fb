"""`isodelta parity`: a checkpoint's gap between decode and training, without isodelta and with it."""

from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import isodelta
from isodelta.integrations import transformers as integration
from isodelta.integrations.parity import NOT_COVERED, Parity

MODES: dict[str, dict[str, bool] | None] = {
    "transformers": None,
    "enable": {},
    "exact_linear": {"exact_linear": True},
    "exact_dense": {"exact_dense": True},
}


def load(name: str, dtype: str, device: torch.device, text: str | None, length: int) -> tuple[Any, torch.Tensor]:
    """The model and its tokens. A checkpoint's own code is never run."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    if text is None:
        vocabulary = model.get_input_embeddings().num_embeddings
        tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    else:
        tokens = AutoTokenizer.from_pretrained(name, trust_remote_code=False)(text, return_tensors="pt").input_ids
        if tokens.shape[1] < 2:
            raise ValueError(f"--text has {tokens.shape[1]} tokens; it must have at least 2")
    return model.to(device), tokens.to(device)


def run(model: Any, tokens: torch.Tensor, console: Console) -> bool:
    """Whether the strictest mode that ran is exact."""
    console.print(f"{type(model).__name__}, {model.dtype}, {tokens.shape[1]} tokens")
    console.print(isodelta.fingerprint(tokens.device))
    results: dict[str, Parity] = {}
    reasons: dict[str, list[str]] = {}
    for mode, options in MODES.items():
        try:
            if options is not None:
                integration.enable(model, **options)
            results[mode] = isodelta.parity(model, tokens)
        except (TypeError, ValueError) as error:
            reasons.setdefault(str(error), []).append(mode)
    for reason, modes in reasons.items():
        console.print(f"Not run: {', '.join(modes)}, since {reason}")

    table = Table(box=None, pad_edge=False)
    for title in ("Mode", "Largest gap", "Mean gap", "Differing", "First module"):
        table.add_column(title, overflow="fold")
    for mode, result in results.items():
        first = "none" if result.first is None else result.first.module
        counts = f"{len(result.differences)} of {result.compared}"
        table.add_row(mode, f"{result.max_gap:.3g}", f"{result.mean_gap:.3g}", counts, first)
    console.print(table)
    console.print("The gaps are between the log-probabilities of the training forward and of token-by-token decode.")
    console.print(NOT_COVERED)
    return bool(results) and result.exact
