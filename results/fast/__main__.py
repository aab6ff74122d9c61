"""Run `fast-retrain` and its baselines in each regime of regimes.toml, and write WORK/fast.csv.

SOURCES holds cifar10.npz, parkinsons_updrs.csv, and the folders banking77 and heart.
A run that is stopped goes on from where it was.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fugas_app.operations import commands
from fugas_app.report.results import Row, read_results, write_csv
from fugas_app.settings.keys import flatten
from fugas_app.store.files import file_name
from fugas_app.store.phase import SeedFolder
from results.fast.inputs import data_settings
from results.fast.tables import REGIMES

MOMENTA = (0.3, 0.6, 0.8, 0.9)
COLUMNS = (
    *("run", "seed", "method", "rounds", "samples_processed", "accuracy", "loss", "rmse"),
    "earlier",
)
_COMMON = {
    **{"backdoor.plant": False, "recover.rounds": 0, "unlearn.measure-every": 0},
    **{"audit.second-retrain": False, "audit.relapse-rounds": 0, "audit.samples": 0},
    "record.gigabytes": 0,
}


def settings_of(name: str, sources: Path, work: Path) -> dict[str, Any]:
    """Return all the settings of one regime."""
    entry = REGIMES["regimes"][name]
    (data,) = entry.keys() - {"unseen"}
    values: dict[str, Any] = _COMMON | dict(flatten(REGIMES[data])) | dict(flatten(entry[data]))
    values["train.measure-every"] = values["train.rounds"] // 4
    return values | data_settings(data, sources, work)


def compare(name: str, seed: int, labels: list[str], given: argparse.Namespace) -> dict[str, Row]:
    """Train once, forget one client with each method, and return the rows by label."""
    values = settings_of(name, given.sources, given.work)
    values["seeds"], values["methods"] = seed, labels
    values["out"] = str(out := given.work / f"{file_name(name)}-{seed}")
    settings = commands.comparison_settings(values.pop("preset", None), values)
    commands.run_comparison(*settings, in_process=True, report=False)
    rows = {row["method"]: row for row in read_results(out)}
    earlier = SeedFolder(out, seed).pretraining.rows()[3 * values["train.measure-every"] - 1]
    rows["original"]["earlier"] = earlier.get("loss", earlier.get("accuracy"))
    return rows


def momentum(rounds: int, beta: float) -> str:
    """The label of the baseline with momentum alone."""
    return f"results.fast.momentum:Momentum@rounds={rounds}@beta={beta}"


def tune(name: str, seed: int, given: argparse.Namespace) -> Iterator[Row]:
    """Try each momentum for a fifth of the rounds."""
    rounds = math.ceil(settings_of(name, given.sources, given.work)["train.rounds"] / 5)
    rows = compare(name, seed, [momentum(rounds, beta) for beta in MOMENTA], given)
    for beta in MOMENTA:
        yield rows[momentum(rounds, beta)] | {"run": name, "method": f"momentum {beta}"}


def measure(name: str, seed: int, given: argparse.Namespace) -> Iterator[Row]:
    """The two baselines get as many samples as `fast-retrain` took, but half of them at most."""
    values = settings_of(name, given.sources, given.work)
    methods = {"retrain": "retrain", "fast-retrain": "fast-retrain", "server step": "fast-retrain"}
    if values.get("train.optimizer") != "adamw":  # AdamW's recipe stays as it is in any case.
        methods["server step"] += "@server-only=true"
    rows = compare(name, seed, list(methods.values()), given)
    share = rows["fast-retrain"]["samples_processed"] / rows["retrain"]["samples_processed"]
    rounds = math.ceil(round(min(share, 0.5) * values["train.rounds"], 6))
    methods["cut short"] = f"retrain@rounds={rounds}"
    methods["momentum"] = momentum(rounds, REGIMES["momentum"][name])
    rows = compare(name, seed, list(methods.values()), given)
    for method, label in ({"original": "original"} | methods).items():
        yield rows[label] | {"run": name, "method": method}


def main() -> None:
    """Run the regimes that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("work", "sources"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the regimes' names")
    parser.add_argument("--tune", action="store_true", help="try each momentum")
    given, rows = parser.parse_args(), list[Row]()
    given.work.mkdir(parents=True, exist_ok=True)
    for seed in given.seeds:
        for name in REGIMES["regimes"]:
            if any(part in name for part in given.only):
                rows += (tune if given.tune else measure)(name, seed, given)
                write_csv(given.work / ("momenta.csv" if given.tune else "fast.csv"), COLUMNS, rows)


if __name__ == "__main__":
    main()
