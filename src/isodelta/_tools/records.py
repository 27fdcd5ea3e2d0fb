"""The benchmark's results, and the JSON Lines files in which users keep them."""

import dataclasses
import json
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = 1  # goes up when a field is removed or changes its meaning; readers skip fields that they do not know


@dataclass(frozen=True)
class Cell:
    """One workload."""

    heads: int
    v_heads: int
    key_dim: int
    value_dim: int
    dtype: str
    lengths: tuple[int, ...]
    normalize: bool
    operation: str = "gated_delta_rule"
    backward: bool = False
    decode: bool = False
    strided: bool = False
    mode: str = "graph"  # or "eager", "compiled"


@dataclass(frozen=True)
class Record:
    """One library on one cell: its figures, or else why it failed."""

    cell: Cell
    library: str
    date: str
    device: str
    fingerprint: str
    torch: str
    library_version: str | None = None
    us: float | None = None
    host_us: float | None = None
    relative_error: float | None = None
    failure: str | None = None
    peak_bytes: int | None = None


def to_line(record: Record) -> str:
    fields = dataclasses.asdict(record)
    cell = fields.pop("cell")
    return json.dumps({"format": FORMAT, **cell, **fields}, allow_nan=False) + "\n"


def read(path: Path) -> Iterator[Record]:
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if line.strip():
            try:
                yield _from_line(line)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{path}, line {number}: not a benchmark record: {error}") from error


def _from_line(line: bytes) -> Record:
    fields = json.loads(line)
    found = fields.get("format") if isinstance(fields, dict) else None
    if found != FORMAT:
        raise ValueError(f"its format is {found!r}, and this release of isodelta reads format {FORMAT}")
    cell = Cell(**_select(Cell, fields | {"lengths": tuple(map(int, fields.get("lengths", ())))}))
    record = Record(**_select(Record, fields | {"cell": cell}))
    if not cell.lengths or not (record.failure or (record.us or 0) > 0):
        raise ValueError("it needs lengths, and either a positive time or a failure")
    return record


def _select(kind: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """The entries that `kind` has fields for, checked against the fields' types."""
    chosen = {}
    for field in dataclasses.fields(kind):
        if field.name in fields:
            value = chosen[field.name] = fields[field.name]
            wanted: Any = tuple if isinstance(field.type, types.GenericAlias) else field.type
            if not isinstance(value, wanted) and type(value) in (int, float) and value % 1 == 0:
                # Some JSON writers drop a float's ".0", and pandas adds one to integers in a column with a null.
                chosen[field.name] = float(value) if type(value) is int else int(value)
            if not isinstance(chosen[field.name], wanted):
                raise TypeError(f"{field.name} is {value!r}")
    return chosen
