"""Sum up regimes.csv as a table, and hold each regime against the goals."""

from pathlib import Path
from statistics import fmean

from fugas_app.report.results import Row, read_csv
from fugas_app.report.tables import markdown
from strategies import RETRAIN, UNDO

_HEADINGS = [
    "Regime",
    "Rounds",
    "z before",
    "Retrain: z",
    "z after",
    "Farthest z",
    "z after relapse",
]
_HEADINGS += ["Accuracy", "Work", "Misses"]


def _mean(rows: list[Row], column: str) -> float:
    return fmean(row[column] for row in rows)


def _cells(name: str, rows: list[Row]) -> list[str]:
    ours, retrain = ([row for row in rows if row["method"] == name] for name in (UNDO, RETRAIN))
    readings = ("tracer_z", "relapse_tracer_z", "final_z")
    farthest = max((row[key] for row in ours for key in readings if key in row), key=abs)
    before, after, relapse = (_mean(ours, key) for key in ("original_z", *readings[:2]))
    gain = _mean(ours, "accuracy") - _mean(retrain, "accuracy")
    work = _mean(ours, "samples_processed") / _mean(retrain, "samples_processed")
    misses = {
        "z": abs(farthest) >= 3 or max(abs(after), abs(relapse)) > 1.5,
        "accuracy": gain < -0.015,
        "work": ours[0]["rounds"] >= 100 and round(work, 3) > 0.15,
    }
    return [
        name,
        f"{ours[0]['rounds']:.0f}",
        *(f"{z:.1f}" for z in (before, _mean(retrain, "tracer_z"), after, farthest, relapse)),
        f"{gain:+.3f}",
        f"{work:.0%}",
        ", ".join(goal for goal, missed in misses.items() if missed),
    ]


def regime_table(file: Path) -> str:
    """Return one line for each regime, with the means over its seeds and leavers."""
    rows = read_csv(file)
    names = dict.fromkeys(row["run"] for row in rows)
    lines = [_cells(name, [row for row in rows if row["run"] == name]) for name in names]
    return markdown([_HEADINGS, *lines])
