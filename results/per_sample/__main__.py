"""Judge the methods by U-LiRA, and write WORK/per-sample.csv. A run that was stopped goes on.

On the task `even`, each rival first gets `fugas tune` on seed 100, which writes WORK/search.
"""

import argparse
import tomllib
from pathlib import Path

from fugas_app.audit.comparison_audit import ORIGINAL
from fugas_app.audit.probes.shadows import Shadows
from fugas_app.operations import commands, tuning
from fugas_app.report.results import Row, read_results, write_csv
from fugas_app.settings.keys import flatten
from fugas_app.settings.loading import Flat
from results.per_sample.inputs import inputs
from strategies import CONTINUE, RETRAININGS, UNDO

TASKS = tomllib.loads(Path(__file__).with_name("tasks.toml").read_text(encoding="utf-8"))
COLUMNS = (
    *("run", "seed", "method", "stage", "samples_processed", "accuracy", "loss", "rmse"),
    *Shadows.columns,
    "last_finite_round",
)
SEARCH_SHADOWS = 8


def _settings(task: str, seed: int, given: argparse.Namespace) -> Flat:
    folder = given.work / f"{task}-{seed}"
    values = dict(flatten(TASKS["all"])) | dict(flatten(TASKS[task]))
    values |= inputs(task, given, folder / "data", seed)
    return values | {"seeds": seed, "out": str(folder / "run")}


def _compare(values: Flat) -> list[Row]:
    values = dict(values)
    settings, out = commands.comparison_settings(values.pop("preset", None), values)
    commands.run_comparison(settings, out, in_process=True, report=False)
    return read_results(out)


def _tuned_rivals(given: argparse.Namespace) -> list[str]:
    values = _settings("even", tuning.FIRST_SEED, given)
    values |= {"audit.shadows": SEARCH_SHADOWS, "out": str(given.work / "search")}
    return [row["method"] for row in tuning.search(None, values, in_process=True) if "best" in row]


def _rows(task: str, seed: int, given: argparse.Namespace, rivals: list[str]) -> list[Row]:
    values, methods = _settings(task, seed, given), [*RETRAININGS, UNDO, *rivals, *given.also]
    if seed and not rivals:  # A retraining's shadows cost most, so it gets them on one seed.
        _compare(values | {"methods": methods, "audit.shadows": 0})
        methods = methods[len(RETRAININGS) :]
    rows, wanted = _compare(values | {"methods": methods}), (ORIGINAL, *RETRAININGS, *methods)
    return [row | {"run": task} for row in rows if row["method"] in wanted]


def main() -> None:
    """Run the tasks that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda text: Path(text).absolute())
    for name in ("parkinsons", "banking77", "tofu"):
        parser.add_argument(f"--{name}", type=Path, help="its file or folder")
    for name in ("fashion", "cifar10"):
        parser.add_argument(f"--{name}", type=Path, help="an .npz of it, in place of a download")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS)[1:])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--also", nargs="+", default=[], help="further methods, such as your own")
    given, rows = parser.parse_args(), list[Row]()
    for task in given.tasks:
        rivals = [CONTINUE, *_tuned_rivals(given)] if task == "even" else []
        rows += [row for seed in given.seeds for row in _rows(task, seed, given, rivals)]
        write_csv(given.work / "per-sample.csv", COLUMNS, rows)


if __name__ == "__main__":
    main()
