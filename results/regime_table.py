"""Sum up regimes.csv as a table, and hold each regime against the goals."""

from pathlib import Path
from statistics import fmean

from fugas_app.report.results import Row, read_csv
from fugas_app.report.tables import markdown
from strategies import RETRAIN, UNDO

_HEADINGS = [
    "Regime",
    "Rounds",
    "Seeds",
    "z before",
    "Retrain: z",
    "z after",
    "Farthest z",
    "z after relapse",
]
_HEADINGS += ["Accuracy", "Work", "puf: z", "puf: accuracy", "Misses"]


def _of(rows: list[Row], method: str) -> list[Row]:
    return [row for row in rows if row["method"].partition("@")[0] == method]


def _mean(rows: list[Row], column: str) -> float:
    return fmean(row[column] for row in rows)


def _cells(name: str, rows: list[Row]) -> list[str]:
    ours, retrain, puf = (_of(rows, method) for method in (UNDO, RETRAIN, "puf"))
    readings = ("tracer_z", "relapse_tracer_z", "final_z")
    farthest = max((row[key] for row in ours for key in readings if key in row), key=abs)
    before, after, relapse = (_mean(ours, key) for key in ("original_z", *readings[:2]))
    gain, pufs_gain = (_mean(own, "accuracy") - _mean(retrain, "accuracy") for own in (ours, puf))
    work = _mean(ours, "samples_processed") / _mean(retrain, "samples_processed")
    misses = {
        "z": abs(farthest) >= 3 or max(abs(after), abs(relapse)) > 1.5,
        "accuracy": abs(gain) > 0.02,
        "work": ours[0]["rounds"] >= 100 and round(work, 3) > 0.1,
    }
    return [
        name,
        f"{ours[0]['rounds']:.0f}",
        str(len({row["seed"] for row in ours})),
        *(f"{z:.1f}" for z in (before, _mean(retrain, "tracer_z"), after, farthest, relapse)),
        f"{gain:+.3f}",
        f"{work:.0%}",
        f"{_mean(puf, 'tracer_z'):.1f}",
        f"{pufs_gain:+.3f}",
        ", ".join(goal for goal, missed in misses.items() if missed),
    ]


def regime_table(file: Path) -> str:
    """Return one line for each regime, with the means over its seeds and leavers."""
    rows = read_csv(file)
    names = dict.fromkeys(row["run"] for row in rows)
    lines = [_cells(name, [row for row in rows if row["run"] == name]) for name in names]
    return markdown([_HEADINGS, *lines])
