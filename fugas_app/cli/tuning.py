"""The search behind each method's default: the same number of tries, and one score for all."""

from statistics import fmean

from clients.common.errors import InputError, quoted, suggestion
from fugas_app.cli import display
from fugas_app.cli.commands import comparison_settings, run_comparison
from fugas_app.report.results import Row, lines_of, read_results, write_csv
from fugas_app.settings.catalogue import built_in
from fugas_app.settings.sources import Flat
from strategies import RETRAIN

FIRST_SEED = 100
_LEAN = {
    "recover.rounds": 0,
    "return.rounds": 0,
    "audit.relapse-rounds": 0,
    "audit.second-retrain": False,
    "unlearn.measure-every": 0,
    "train.measure-every": 0,
}


def gap(row: Row, retrain: Row) -> float:
    """How far a model is from Retrain: lost accuracy, plus excess ASR, plus JS divergence."""
    lost = max(retrain["accuracy"] - row["accuracy"], 0)
    excess = max(row.get("asr", 0) - retrain.get("asr", 0), 0)
    return float(lost + excess + row["js_to_retrain"] + (row["status"] == "diverged"))


def search(source: str | None, overrides: Flat, methods: str | None) -> None:
    grids = {name: kind.search for name, kind in built_in().items() if kind.search}
    names = (
        list(grids) if methods in (None, "all") else [n.strip() for n in str(methods).split(",")]
    )
    for name in (name for name in names if name not in grids):
        raise InputError(f"there is no search for {quoted(name)}. {suggestion(name, grids)}")
    labels = {f"{n}@{grids[n].key}={value:g}": n for n in names for value in grids[n].values}
    fixed = {"out": "runs/tune", **_LEAN, **overrides, "methods": [RETRAIN, *labels]}
    settings, out = comparison_settings(source, fixed)
    if min(settings.seeds) < FIRST_SEED:
        raise InputError(f"tune on seeds from {FIRST_SEED} up. The lower ones are for reporting.")
    run_comparison(settings, out, superlink=None, report=False)

    rows = [
        r for r in read_results(out) if r["stage"] == "unlearned" and r["seed"] in settings.seeds
    ]
    retrain = {row["seed"]: row for row in rows if row["method"] == RETRAIN}
    found: list[Row] = [
        {"method": line.method, "gap": fmean(gap(row, retrain[row["seed"]]) for row in line.rows)}
        | {column: line.mean(column) for column in ("accuracy", "asr", "js_to_retrain")}
        for line in lines_of(rows)
        if line.method in labels
    ]
    for name in names:
        min((r for r in found if labels[r["method"]] == name), key=lambda r: r["gap"])["best"] = (
            "yes"
        )
    columns = ("method", "accuracy", "asr", "js_to_retrain", "gap", "best")
    write_csv(out / "search.csv", columns, found)
    cells = [
        [f"{v:.3f}" if isinstance(v := row.get(c), float) else v or "" for c in columns]
        for row in found
    ]
    display.show_table([columns, *cells])
    display.say(f"Results: {out / 'search.csv'}")
