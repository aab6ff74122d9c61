"""Sum up forgettable.csv as a table."""

import csv
from pathlib import Path
from statistics import fmean

from fugas_app.report.results import Row
from fugas_app.report.tables import markdown
from fugas_app.store.manifest_entries import DAMAGED
from strategies import DEFAULT_METHOD, UNDO

_HEADINGS = [
    *("Strategy", "Sites' training", "Seeds", "z before", "Retrain: z"),
    *(
        f"{name}: {figure}"
        for name in ("Default", "Undo")
        for figure in ("rounds", "z", "accuracy")
    ),
]


def _mean(rows: list[Row], column: str) -> float:
    return fmean(float(row[column]) for row in rows)


def _method_cells(rows: list[Row]) -> list[str]:
    if all(row["method"] != row["asked"] for row in rows):
        return ["gives way", "", ""]
    rounds = sorted(int(row["rounds"]) for row in rows)
    span = str(rounds[0]) if rounds[0] == rounds[-1] else f"{rounds[0]} to {rounds[-1]}"
    if rejected := sum(row["verdict"] == DAMAGED for row in rows):
        span += f", {rejected} rejected"
    gain = _mean(rows, "accuracy") - _mean(rows, "retrain_accuracy")
    return [span, f"{_mean(rows, 'z'):z.1f}", f"{gain:+.3f}"]


def _cells(rows: list[Row]) -> list[str]:
    cells = [rows[0]["strategy"], rows[0]["training"], str(len({row["seed"] for row in rows}))]
    cells += [f"{_mean(rows, column):z.1f}" for column in ("original_z", "retrain_z")]
    for method in (DEFAULT_METHOD, UNDO):
        cells += _method_cells([row for row in rows if row["asked"] == method])
    return cells


def forgettable_table(file: Path) -> str:
    """Return one line for each strategy and way of training, with the means over its seeds."""
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines()):
        cases.setdefault((row["strategy"], row["training"]), []).append(row)
    return markdown([_HEADINGS, *map(_cells, cases.values())])
