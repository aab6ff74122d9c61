"""The search for each method's best setting: the same rule, and one score, for all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import fmean

from clients.common.errors import InputError, quoted
from fugas_app import terminal
from fugas_app.audit.comparison_audit import ORIGINAL
from fugas_app.audit.probes.tracer import CLEAR
from fugas_app.operations.commands import comparison_settings, run_comparison
from fugas_app.report.results import Line, Row, read_results, write_csv
from fugas_app.settings.keys import Settings
from fugas_app.settings.loading import Flat, build_settings
from fugas_app.settings.method_registry import ALL, methods_for, strategy_named
from fugas_app.settings.methods import resolve
from strategies import RETRAIN

Grid = dict[str, list[str]]
Values = tuple[str, ...]
"""One point of a grid."""
Case = tuple[str, float, str]
"""A method, a seed and a request."""
FIRST_SEED = 100
MOST_WIDENINGS, WIDENING = 8, 3
TIE = 0.01
"""Gaps that differ by less than this are level."""
_SHOWN = (
    "accuracy",
    "loss",
    "forget_loss",
    "ulira_auc",
    "tracer_z",
    "canary_z",
    "asr",
    "js_to_retrain",
)
_LEAN = {
    "recover.rounds": 0,
    "return.rounds": 0,
    "audit.relapse-rounds": 0,
    "audit.second-retrain": False,
    "unlearn.measure-every": 0,
    "train.measure-every": 0,
}


def _excess(row: Row, retrain: Row, column: str) -> float:
    """A loss less Retrain's, as a share of that. One of the user's own can be 0, or negative."""
    usual = retrain.get(column, 0)
    return float((row.get(column, 0) - usual) / (abs(usual) or 1))


def _leak(row: Row, retrain: Row, original: Row) -> float:
    """What is left of the data, by the strongest measure that the run has."""
    if "ulira_auc" in row:
        return float(max(row["ulira_auc"] - 0.5, 0))
    if abs(original.get("tracer_z", 0)) > CLEAR:
        return float(abs(row["tracer_z"] - retrain["tracer_z"]) / abs(original["tracer_z"]) / 2)
    if "forget_loss" in retrain:
        return abs(_excess(row, retrain, "forget_loss"))
    if "js_to_retrain" not in row:
        raise InputError(
            "none of the data to forget could be scored, so there is nothing to tune by. Forget "
            "other data."
        )
    return float(max(row.get("asr", 0) - retrain.get("asr", 0), 0) + row["js_to_retrain"])


def gap(row: Row, retrain: Row, original: Row | None = None) -> float:
    """Score how far a model is from Retrain: the utility that it lost, plus what it leaks.

    Without classes, the first is the held-out loss's rise as a share. A diverged run scores 1 more.
    """
    if "forget_loss" in retrain:
        lost = _excess(row, retrain, "loss")
    elif "shadow_error" in row and "shadow_error" in retrain:  # A mean over many trainings.
        lost = row["shadow_error"] - retrain["shadow_error"]
    else:
        lost = retrain.get("accuracy", 0) - row.get("accuracy", 0)
    return float(max(lost, 0) + _leak(row, retrain, original or {}) + (row["status"] == "diverged"))


def parse_grid(entries: Iterable[str]) -> Grid:
    """Read `--grid` flags such as `rate=0.01,0.03` into the values to try for each key."""
    grid: Grid = {}
    for entry in entries:
        key, _, text = entry.partition("=")
        values = [value.strip() for value in text.split(",") if value.strip()]
        if not values or key.strip() in grid:
            raise InputError(f"--grid {quoted(entry)}: write it as rate=0.01,0.03, once per key.")
        grid[key.strip()] = values
    return grid


def _grid_of(label: str, given: Grid) -> Grid:
    if given:
        return given
    if (own := strategy_named(label.partition("@")[0]).search) is None:
        raise InputError(
            f"{quoted(label)} declares no search. Give one as --grid OPTION=VALUE,VALUE."
        )
    return {own.key: [f"{value:g}" for value in own.values]}


def _edges(grid: Grid, best: Values) -> Iterator[str]:
    for (key, values), value in zip(grid.items(), best, strict=True):
        with suppress(ValueError):  # Words have no order.
            numbers = set(map(float, values))
            if len(numbers) > 1 and float(value) in (min(numbers), max(numbers)):
                yield f"{key}={value}"


def _widened(method: str, key: str, gaps: Mapping[str, float], settings: Settings) -> Grid:
    """Add a value beyond the edge of the grid, if the best of these values' `gaps` is there.

    Values that are too weak to do anything are level with each other, so the top counts if it is.
    """
    ordered = sorted(gaps, key=float)
    lowest, (below, highest) = ordered[0], ordered[-2:]
    if gaps[highest] < min(gaps.values()) + TIE and gaps[highest] != gaps[below]:
        value = f"{float(highest) * WIDENING:.3g}"
    elif gaps[lowest] < min(gaps[other] for other in gaps if other != lowest):
        value = f"{float(lowest) / WIDENING:.3g}"
    else:
        return {key: [*gaps]}
    try:
        resolve(f"{method}@{key}={value}", settings)
    except InputError:  # The option is a whole number, or has a limit.
        return {key: [*gaps]}
    return {key: [*gaps, value]}


def _tries(method: str, grid: Grid) -> dict[Values, str]:
    return {
        values: "@".join([method, *map("=".join, zip(grid, values, strict=True))])
        for values in product(*grid.values())
    }


def _last_stages(out: Path, settings: Settings) -> dict[Case, Row]:
    """Each model's row after recovery, if there is any. A method that diverged has none."""
    rows = (r for r in read_results(out) if r["seed"] in settings.seeds)
    return {(r["method"], r["seed"], r["request"]): r for r in rows if r["stage"] != "returned"}


def _scored(label: str, last: Mapping[Case, Row]) -> Row:
    if not (own := {key[1:]: row for key, row in last.items() if key[0] == label}):
        raise InputError(f"{label} cannot honour this request, so there is nothing to tune.")
    gaps = (gap(row, last[RETRAIN, *case], last[ORIGINAL, *case]) for case, row in own.items())
    line = Line(label, "", [*own.values()])
    shown = {column: line.mean(column) for column in _SHOWN if line.values(column)}
    return {"method": label, **shown, "gap": fmean(gaps)}


def _try_all(
    source: str | None, overrides: Flat, grids: Mapping[str, Grid], reuse: Path | None, here: bool
) -> tuple[Settings, Path, dict[str, dict[Values, Row]]]:
    """Run what has not run yet, and score each method at each point of its grid."""
    tries = {method: _tries(method, grid) for method, grid in grids.items()}
    labels = [label for own in tries.values() for label in own.values()]
    fixed = {"out": "runs/tune", **_LEAN, **overrides, "methods": [RETRAIN, *labels]}
    settings, out = comparison_settings(source, fixed, reuse)
    if min(settings.seeds) < FIRST_SEED:
        raise InputError(f"tune on seeds from {FIRST_SEED} up. The lower ones are for reporting.")
    if not settings.audit.samples:
        raise InputError("tuning compares outputs with Retrain's, so audit.samples cannot be 0.")
    run_comparison(settings, out, reuse, report=False, in_process=here)
    last = _last_stages(out, settings)
    tried = {m: {v: _scored(label, last) for v, label in own.items()} for m, own in tries.items()}
    return settings, out, tried


def search(
    source: str | None,
    overrides: Flat,
    methods: Sequence[str] = (),
    grid: Grid | None = None,
    reuse: Path | None = None,
    in_process: bool = False,
) -> list[Row]:
    """Run each method with every value of its grid, and write the scores to search.csv.

    A method's own grid is widened while its best value lies on the edge. A given one is kept.
    """
    if not methods or list(methods) == [ALL]:
        if grid:
            raise InputError("--grid needs --methods, to say whose keys those are.")
        task = build_settings(source, overrides).task
        methods = [name for name in methods_for(task) if strategy_named(name).search]
    grids = {method: _grid_of(method, grid or {}) for method in methods}
    settings, out, tried = _try_all(source, overrides, grids, reuse, in_process)
    for _ in range(0 if grid else MOST_WIDENINGS):
        wider = {}
        for method, own in tried.items():
            (key,), gaps = grids[method], {value: row["gap"] for (value,), row in own.items()}
            wider[method] = _widened(method, key, gaps, settings)
        if wider == grids:
            break
        grids = wider
        settings, out, tried = _try_all(source, overrides, grids, reuse, in_process)
    found = [row for own in tried.values() for row in own.values()]
    for method, own in tried.items():
        best, row = min(own.items(), key=lambda entry: entry[1]["gap"])
        row["best"] = "yes"
        if edges := list(_edges(grids[method], best)):
            terminal.warn(f"the best of {method}, {' and '.join(edges)}, is on the grid's edge.")
    columns = ("method", *(c for c in _SHOWN if any(c in row for row in found)), "gap", "best")
    write_csv(out / "search.csv", columns, found)
    cells = [
        [f"{v:.3f}" if isinstance(v := row.get(c), float) else v or "" for c in columns]
        for row in found
    ]
    terminal.show_table([columns, *cells])
    terminal.say(f"Results: {out / 'search.csv'}")
    return found
