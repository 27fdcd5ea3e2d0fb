"""Recorded digests of the probes' results, for each fingerprint on which they were taken."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from isodelta._core.version import ARITHMETIC

FILE = Path(__file__).with_suffix(".json")


def of(tensors: Sequence[Tensor]) -> str:
    digest = hashlib.sha256()
    for x in tensors:
        digest.update(x.contiguous().cpu().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def recorded(fingerprint: str) -> dict[str, str]:
    return json.loads(FILE.read_text()).get(fingerprint, {})


def record(fingerprint: str, digests: dict[str, str]) -> None:
    """Those of an earlier arithmetic are dropped, as no fingerprint can match them again."""
    known = {key: x for key, x in json.loads(FILE.read_text()).items() if key.endswith(f"arithmetic {ARITHMETIC}")}
    known[fingerprint] = known.get(fingerprint, {}) | digests
    FILE.write_text(json.dumps(known, indent=2, sort_keys=True) + "\n")
