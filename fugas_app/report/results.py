"""results.csv, and the table of means that every view of it shows."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fugas_app.audit import paper_figures, probes
from fugas_app.audit.probes.behaviour import PREFIX
from fugas_app.store.files import write_whole

Row = dict[str, Any]

RESULTS = "results.csv"
COLUMNS = (
    *("seed", "request", "step", "method", "stage", "verdict"),
    *("accuracy", "accuracy_std", "worst_accuracy"),
    *probes.COLUMNS,
    *("js_to_retrain", "js_noise_floor", "weight_cosine", "output_cosine"),
    *paper_figures.COLUMNS,
    *("seconds", "audit_seconds", "rounds", "rounds_to_regain"),
    *("samples_processed", "bytes_sent", "bytes_stored"),
    *("status", "last_finite_round", "told_poison", "reason"),
)
_TEXT = ("method", "stage", "status", "verdict", "reason", "request", "run")
HEADINGS = {
    "accuracy": "Accuracy",
    "paper_accuracy": "Paper: acc.",
    "rmse": "RMSE",
    "loss": "Loss",
    "forget_loss": "Forget loss",
    "extraction_strength": "Extraction",
    "ulira_auc": "U-LiRA AUC",
    "ulira_tpr_at_1pct": "TPR at 1%",
    "tracer_z": "Tracer z",
    "canary_z": "Canary z",
    "asr": "ASR",
    "paper_asr": "Paper: ASR",
    "trigger_accuracy": "Trigger acc.",
    "f_acc": "F-Acc",
    "paper_f_acc": "Paper: F-Acc",
    "c_acc": "C-Acc",
    "paper_c_acc": "Paper: C-Acc",
    "r_acc": "R-Acc",
    "paper_r_acc": "Paper: R-Acc",
    "js_to_retrain": "JS to Retrain",
    "mia_auc": "MIA AUC",
    "seconds": "Seconds",
}
INTERVALS = {
    f"{attack}_{figure}": (f"{attack}_{short}_low", f"{attack}_{short}_high")
    for attack in ("ulira", "retained_ulira")
    for figure, short in (("auc", "auc"), ("tpr_at_1pct", "tpr"))
}
"""The columns that are shown with their 95% interval, and the columns of its ends."""


def own_headings(rows: Iterable[Row]) -> dict[str, str]:
    """Find the columns of the user's own metrics in these rows, and give each its heading."""
    return {c: c.removeprefix(PREFIX) for row in rows for c in row if c.startswith(PREFIX)}


def csv_cell(value: object) -> str:
    """Format one value for a CSV file, so that a spreadsheet reads text as text."""
    if isinstance(value, str):
        # A spreadsheet would run text that starts like a formula.
        return f"'{value}" if value.lstrip()[:1] in ("=", "+", "-", "@", "'") else value
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write these columns of the rows to a CSV file. A missing value is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([columns, *([csv_cell(row.get(c)) for c in columns] for row in rows)])
    write_whole(path, text.getvalue())


def read_results(out: Path) -> list[Row]:
    """Read the rows of a comparison's results.csv."""
    return read_csv(out / RESULTS)


def read_csv(path: Path) -> list[Row]:
    """Read a file that `write_csv` wrote, with numbers as floats and empty cells left out."""
    with path.open(newline="", encoding="utf-8") as file:
        return [
            {k: v.removeprefix("'") if k in _TEXT else float(v) for k, v in row.items() if v}
            for row in csv.DictReader(file)
        ]


@dataclass(frozen=True)
class Line:
    """One method at one stage, over all seeds, and over all clients if each leaves in turn."""

    method: str
    stage: str
    rows: list[Row]
    name: str = ""
    """What the user calls the method."""

    def heading(self) -> dict[str, str]:
        """Return the cells that tell this line from the others, by column."""
        first = self.rows[0]
        cells = {"Run": first["run"]} if "run" in first else {}
        if "step" in first:
            cells["Request"] = f"{first['step']:.0f}"
            if len({row.get("request") for row in self.rows}) == 1:
                cells["Request"] += f": {first['request']}"
        return cells | {"Method": self.name or self.method, "Stage": self.stage}

    def values(self, column: str) -> list[float]:
        """List a column's values over this line's rows, without the missing ones."""
        return [row[column] for row in self.rows if row.get(column) is not None]

    def mean(self, column: str) -> float | None:
        """Return a column's mean, or None if no row has it."""
        return fmean(values) if (values := self.values(column)) else None

    def cell(self, column: str) -> str:
        """Format a column's mean for a table, with its interval or the runs' standard deviation."""
        if not (values := self.values(column)):
            return ""
        if column in INTERVALS:
            low, high = map(self.mean, INTERVALS[column])
            return f"{fmean(values):.3f} ({low:.2f}–{high:.2f})"
        whole = column in ("rounds", "samples_processed", "bytes_sent", "bytes_stored")
        whole |= column == "rounds_to_regain"
        form = ",.0f" if whole else ".1f" if column.endswith(("seconds", "_z")) else ".3f"
        if column.endswith("rmse"):  # It has the target's units, so it can be of any size.
            form = ".4g"
        varies = len(values) > 1 and not (whole or column.startswith(paper_figures.PREFIX))
        spread = f" ± {stdev(values):{form}}" if varies else ""
        return f"{fmean(values):{form}}{spread}"

    def verdicts(self) -> Counter[str]:
        """Count how many of this line's rows got each verdict."""
        return Counter(row["verdict"] for row in self.rows if row.get("verdict"))

    def notes(self) -> list[str]:
        """Say if the method was helped, or diverged."""
        notes = ["told the poison"] if self.values("told_poison") else []
        if last := self.values("last_finite_round"):
            notes.append(f"diverged after round {min(last):.0f}")
        return notes

    def verdict(self, notes: bool = True) -> str:
        """Format the verdicts for a table."""
        counts = self.verdicts()
        words = [w if len(counts) == 1 else f"{w} ({n})" for w, n in counts.most_common()]
        return ", ".join(words + (self.notes() if notes else []))


def lines_of(rows: Iterable[Row], names: Mapping[str, str] | None = None) -> list[Line]:
    """Group rows into one line per method and stage. `names` holds the methods' display names."""
    grouped: dict[tuple[Any, ...], dict[str, list[Row]]] = {}
    for row in rows:
        stages = grouped.setdefault((row.get("step", 0), row["method"]), {})
        stages.setdefault(row["stage"], []).append(row)
    return [
        Line(method, stage, group, (names or {}).get(method, method))
        for (_, method), stages in sorted(grouped.items(), key=lambda item: item[0][0])
        for stage, group in stages.items()
    ]


def with_headings(
    lines: Sequence[Line], columns: Sequence[str], cells: Iterable[Sequence[str]]
) -> list[list[str]]:
    """Build a table in which each row of `cells` follows the heading of its line."""
    leading = [c for c in ("Run", "Request") if any(c in line.heading() for line in lines)]
    leading += ["Method", "Stage"]
    rows = zip(lines, cells, strict=True)
    return [
        [*leading, *columns],
        *([*(line.heading().get(c, "") for c in leading), *rest] for line, rest in rows),
    ]


def summary_table(lines: Sequence[Line]) -> list[list[str]]:
    """Build the main table: a heading row, then a row per line, without any empty column."""
    headings = HEADINGS | own_headings(row for line in lines for row in line.rows)
    used = [column for column in headings if any(line.values(column) for line in lines)]
    if "asr" in used:  # With a backdoor, these say little and make the table too wide.
        used = [column for column in used if column not in ("f_acc", "c_acc", "r_acc")]
    cells = ([*map(line.cell, used), line.verdict()] for line in lines)
    return with_headings(lines, [*(headings[column] for column in used), "Verdict"], cells)
