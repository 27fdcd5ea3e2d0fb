"""Tables and a plot of benchmark records."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from isodelta._tools.contenders import OURS, SPLIT
from isodelta._tools.records import Cell, Record
from isodelta._tools.workloads import RULES, lengths_name


@dataclass
class Panel:
    """The records that one table compares: one rule, device, dtype, head size and normalisation."""

    title: str
    rows: dict[Cell, dict[str, Record]] = field(default_factory=dict)

    @property
    def libraries(self) -> list[str]:
        return sorted({name for row in self.rows.values() for name in row}, key=lambda name: (name != OURS, name))

    @property
    def speedups(self) -> dict[Cell, float]:
        """The fastest peer's time over ours, in the cells that have both. Ours is the default's, if that was timed."""
        ratios = {}
        for cell, row in self.rows.items():
            times = {name: record.us for name, record in row.items() if record.us}
            ours = [times.pop(name) for name in (OURS, SPLIT) if name in times]
            if ours and times:
                ratios[cell] = min(times.values()) / ours[0]
        return ratios

    @property
    def summary(self) -> str:
        ratios = list(self.speedups.values())
        if not ratios:
            return f"no cell has times for both {OURS} and a peer"
        return (
            f"geometric mean {statistics.geometric_mean(ratios):.2f}x the fastest peer; "
            f"{min(ratios):.2f}x to {max(ratios):.2f}x in {len(ratios)} of {len(self.rows)} cells"
        )


def panels(records: Iterable[Record]) -> list[Panel]:
    """A later record replaces an earlier one of the same device, cell and library."""
    found: dict[str, Panel] = {}
    for record in records:
        cell = record.cell
        inputs = "q and k normalised in the call" if cell.normalize else "normalised inputs"
        rule = "KDA, " if cell.operation == RULES["kda"] else ""
        title = f"{rule}{record.device}, {cell.dtype}, K = {cell.key_dim}, V = {cell.value_dim}: {inputs}"
        title += "; forward and backward" * cell.backward + "; decode and verify" * cell.decode
        title += "; slices of one projection" * cell.strided + f"; {cell.mode} calls" * (cell.mode != "graph")
        found.setdefault(title, Panel(title)).rows.setdefault(cell, {})[record.library] = record
    return list(found.values())


def show(panel: Panel, console: Console) -> None:
    libraries, speedups = panel.libraries, panel.speedups
    table = Table("H/HV", "lengths", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in libraries:
        table.add_column(name.replace("_", "\n") + "\n(us)", justify="right", overflow="fold")
    table.add_column("speed-up", justify="right")
    for cell, row in panel.rows.items():
        best = min((record.us for record in row.values() if record.us), default=None)
        times = [_time(row.get(name), best) for name in libraries]
        speedup = f"{speedups[cell]:.2f}x" if cell in speedups else ""
        table.add_row(_heads_name(cell), lengths_name(cell.lengths), *times, speedup)
    console.print(Text(panel.title, "bold"), table, Text(panel.summary, "bold"), sep="\n")
    records = [record for row in panel.rows.values() for record in row.values()]
    errors = {name: [r.relative_error for r in records if r.library == name and r.relative_error] for name in libraries}
    if worst := ", ".join(f"{name} {max(found):.2g}" for name, found in errors.items() if found):
        console.print(f"worst relative error: {worst}")
    show_failures(records, console)
    console.print()


def show_failures(records: Iterable[Record], console: Console) -> None:
    for (library, failure), count in Counter((r.library, r.failure) for r in records if r.failure).items():
        console.print(f"{library} failed in {count} {'cell' if count == 1 else 'cells'}: {failure}", style="red")


def _time(record: Record | None, best: float | None) -> Text:
    if record is None:
        return Text()
    if record.us is None:
        return Text("failed", "red")
    memory = "" if record.peak_bytes is None else f" ({record.peak_bytes / 2**20:,.0f} MiB)"
    return Text.assemble((f"{record.us:,.1f}", "bold green" if record.us == best else ""), memory)


def _heads_name(cell: Cell) -> str:
    return f"{cell.heads}/{cell.v_heads}"


def plot(drawn: list[Panel], path: Path) -> None:
    """One bar chart for each panel, grouped by heads. Without a peer it shows our throughput."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4 * len(drawn)), layout="constrained")
    for panel, axes in zip(drawn, figure.subplots(len(drawn), squeeze=False)[:, 0], strict=True):
        if heights := panel.speedups:
            axes.axhline(1, color="black", linewidth=1, linestyle="--", label="fastest peer")
            axes.set_ylabel("speed-up")
            axes.set_title(f"{panel.title}\n{panel.summary}", fontsize=11)
        else:
            times = {cell: row[OURS].us for cell, row in panel.rows.items() if OURS in row}
            heights = {cell: sum(cell.lengths) / us for cell, us in times.items() if us}
            axes.set_ylabel(f"{OURS}, million tokens a second")
            axes.set_title(panel.title, fontsize=11)
        _bars(axes, heights)
    figure.savefig(path, dpi=130)


def _bars(axes: Any, heights: dict[Cell, float]) -> None:
    groups = list(dict.fromkeys(map(_heads_name, heights)))
    series = list(dict.fromkeys(cell.lengths for cell in heights))
    for i, lengths in enumerate(series):
        width = 0.86 / len(series)
        cells = [cell for cell in heights if cell.lengths == lengths]
        places = [groups.index(_heads_name(cell)) + (i - (len(series) - 1) / 2) * width for cell in cells]
        bars = axes.bar(places, [heights[cell] for cell in cells], width * 0.92, label=lengths_name(lengths))
        axes.bar_label(bars, fmt="%#.2g" if max(heights.values()) < 10 else "%.0f", fontsize=7.5, padding=1)
    axes.set_xticks(range(len(groups)), groups)
    axes.set_xlabel("key heads / value heads")
    axes.margins(x=0.015, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    if series:
        axes.legend(title="sequences x tokens", loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
