"""The search behind each method's default: the same number of tries, and one score for all."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean

from clients.common.errors import InputError, quoted
from fugas_app import terminal
from fugas_app.operations.commands import comparison_settings, run_comparison
from fugas_app.report.results import Line, Row, read_results, write_csv
from fugas_app.settings.loading import Flat, build_settings
from fugas_app.settings.method_registry import ALL, methods_for, strategy_named
from strategies import RETRAIN

Grid = dict[str, list[str]]
FIRST_SEED = 100
_SHOWN = ("accuracy", "asr", "js_to_retrain")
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


def gap(row: Row, retrain: Row) -> float:
    """Score how far a model is from Retrain: lost accuracy, plus excess ASR, plus JS divergence.

    Without classes, it is the held-out loss's rise plus the forget loss's distance, as shares of
    Retrain's. A run that diverged scores 1 more.
    """
    penalty = 1 if row["status"] == "diverged" else 0
    if "forget_loss" in retrain:
        rise, distance = (_excess(row, retrain, column) for column in ("loss", "forget_loss"))
        return float(max(rise, 0) + abs(distance) + penalty)
    if "js_to_retrain" not in row:
        raise InputError(
            "none of the data to forget could be scored, so there is nothing to tune by. Forget "
            "other data."
        )
    lost = max(retrain.get("accuracy", 0) - row.get("accuracy", 0), 0)
    excess = max(row.get("asr", 0) - retrain.get("asr", 0), 0)
    return float(lost + excess + row["js_to_retrain"] + penalty)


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
            f"{quoted(label)} declares no search. Give one, as in --grid rate=0.01,0.03."
        )
    return {own.key: [f"{value:g}" for value in own.values]}


def _edges(grid: Grid, best: tuple[str, ...]) -> Iterator[str]:
    for (key, values), value in zip(grid.items(), best, strict=True):
        with suppress(ValueError):  # Words have no order.
            numbers = set(map(float, values))
            if len(numbers) > 1 and float(value) in (min(numbers), max(numbers)):
                yield f"{key}={value}"


def search(
    source: str | None,
    overrides: Flat,
    methods: Sequence[str] = (),
    grid: Grid | None = None,
    reuse: Path | None = None,
    in_process: bool = False,
) -> list[Row]:
    """Run each method with every value of its grid, and write the scores to search.csv."""
    if not methods or list(methods) == [ALL]:
        if grid:
            raise InputError("--grid needs --methods, to say whose keys those are.")
        task = build_settings(source, overrides).task
        methods = [name for name in methods_for(task) if strategy_named(name).search]
    grids = {method: _grid_of(method, grid or {}) for method in methods}
    tries = {
        "@".join([method, *map("=".join, zip(own, values, strict=True))]): (method, values)
        for method, own in grids.items()
        for values in product(*own.values())
    }
    fixed = {"out": "runs/tune", **_LEAN, **overrides, "methods": [RETRAIN, *tries]}
    settings, out = comparison_settings(source, fixed, reuse)
    if min(settings.seeds) < FIRST_SEED:
        raise InputError(f"tune on seeds from {FIRST_SEED} up. The lower ones are for reporting.")
    if not settings.audit.samples:
        raise InputError("tuning compares outputs with Retrain's, so audit.samples cannot be 0.")
    run_comparison(settings, out, reuse, report=False, in_process=in_process)
    rows = [
        r for r in read_results(out) if r["stage"] == "unlearned" and r["seed"] in settings.seeds
    ]
    retrain = {(row["seed"], row["request"]): row for row in rows if row["method"] == RETRAIN}
    found: list[Row] = []
    shown = _SHOWN if settings.data.has_classes else ("loss", "forget_loss", "canary_z")
    for label in tries:
        line = Line(label, "unlearned", [row for row in rows if row["method"] == label])
        if not line.rows:
            raise InputError(f"{label} cannot honour this request, so there is nothing to tune.")
        distance = fmean(gap(row, retrain[row["seed"], row["request"]]) for row in line.rows)
        found.append({"method": label, **{c: line.mean(c) for c in shown}, "gap": distance})
    for method, own in grids.items():
        best = min(
            (row for row in found if tries[row["method"]][0] == method), key=itemgetter("gap")
        )
        best["best"] = "yes"
        if edges := list(_edges(own, tries[best["method"]][1])):
            terminal.warn(f"the best of {method}, {' and '.join(edges)}, is on the grid's edge.")
    columns = ("method", *shown, "gap", "best")
    write_csv(out / "search.csv", columns, found)
    cells = [
        [f"{v:.3f}" if isinstance(v := row.get(c), float) else v or "" for c in columns]
        for row in found
    ]
    terminal.show_table([columns, *cells])
    terminal.say(f"Results: {out / 'search.csv'}")
    return found
