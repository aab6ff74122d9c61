"""Sum up forgettable.csv as a table."""

import csv
from pathlib import Path
from statistics import fmean

from fugas_app.report.results import Row
from fugas_app.report.tables import markdown

_HEADINGS = [
    *("Strategy", "Sites' training", "Seeds", "Decay found", "Nobody's", "Method", "Rounds"),
    *("z before", "z after", "Farthest z", "Retrain: z", "Accuracy"),
]


def _cells(rows: list[Row]) -> list[str]:
    def mean(column: str) -> float:
        return fmean(float(row[column]) for row in rows)

    return [
        *(rows[0]["strategy"], rows[0]["training"], str(len(rows)), f"{mean('decay'):.3f}"),
        f"{mean('unattributed'):.0%}",
        ", ".join(sorted({row["method"] for row in rows})),
        f"{mean('rounds'):.0f}",
        *(f"{z:.1f}" for z in (mean("original_z"), mean("z"))),
        f"{max((float(row['z']) for row in rows), key=abs):.1f}",
        f"{mean('retrain_z'):.1f}",
        f"{mean('accuracy') - mean('retrain_accuracy'):+.3f}",
    ]


def forgettable_table(file: Path) -> str:
    """Return one line for each strategy and way of training, with the means over its seeds."""
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines()):
        cases.setdefault((row["strategy"], row["training"]), []).append(row)
    return markdown([_HEADINGS, *map(_cells, cases.values())])
