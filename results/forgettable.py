"""Forget a site of plain_app.py by the default method and by `fugas-undo`; write forgettable.csv.

Usage: python -m results.forgettable FOLDER. A run that is stopped goes on from where it was.
"""

import argparse
import json
import logging
import random
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from flwr.serverapp import strategy as flower
from torch.optim import SGD, AdamW

from fugas_app import Forgettable
from fugas_app.errors import RejectedError
from fugas_app.forgettable.arrays import as_record, read_named
from fugas_app.report.results import Row, write_csv
from fugas_app.store.files import file_name, write_whole
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import STAGES, PhaseFolder
from results.local_grid import LocalGrid
from results.plain_app import Optimizer, PlainApp, cnn, mlp
from strategies import DEFAULT_METHOD, UNDO

ROUNDS = 50
COLUMNS = (
    *("strategy", "training", "seed", "asked", "method", "verdict", "rounds"),
    *("original_z", "z", "retrain_z", "accuracy", "retrain_accuracy"),
)


class Case(NamedTuple):
    """A strategy, and how its sites train."""

    strategy: Callable[[], flower.Strategy]
    name: str
    training: str = "SGD"
    seeds: tuple[int, ...] = (0,)


TRAININGS: dict[str, tuple[Optimizer, Any]] = {
    "SGD": (partial(SGD, lr=0.2), mlp),
    "SGD, decay": (partial(SGD, lr=0.2, weight_decay=0.02), mlp),
    "CNN, momentum, decay": (partial(SGD, lr=0.05, momentum=0.9, weight_decay=0.01), cnn),
    "CNN, AdamW": (partial(AdamW, lr=0.005, weight_decay=0.5), cnn),
}
_MAIN: dict[str, Callable[[], flower.Strategy]] = {
    "FedAvg": flower.FedAvg,
    "FedAvgM": partial(flower.FedAvgM, server_momentum=0.9, server_learning_rate=0.3),
    "FedAdam": partial(flower.FedAdam, eta=0.03),
}
CASES = [
    *(
        Case(make, name, how, (0, 1, 2))
        for name, make in _MAIN.items()
        for how in ("SGD", "SGD, decay")
    ),
    Case(flower.FedAvg, "FedAvg", "CNN, momentum, decay"),
    Case(flower.FedAvg, "FedAvg", "CNN, AdamW"),
    Case(
        partial(flower.FedAvg, fraction_train=0.5), "FedAvg, half the sites a round", "SGD, decay"
    ),
    Case(flower.Krum, "Krum"),
    Case(flower.FedMedian, "FedMedian"),
]


def measure(case: Case, seed: int, folder: Path) -> list[Row]:
    """Train once, forget a site by each method, and retrain without it by the bare strategy."""
    app = PlainApp(seed, *TRAININGS[case.training])
    leaver, trained = seed % app.sites, folder / "trained"

    def grid(without: int | None = None) -> Any:
        random.seed(seed)  # Flower samples the nodes with it.
        staying = [{"partition-id": site} for site in range(app.sites) if site != without]
        return LocalGrid(app.client(), staying)

    def unscored() -> flower.Strategy:
        strategy: Any = case.strategy()
        strategy.fraction_evaluate = 0  # Only a request reads the sites' scores.
        return strategy

    shutil.rmtree(folder, ignore_errors=True)
    training = Forgettable(unscored(), trained, sums=True)
    original = training.start(grid(), app.initial(), ROUNDS, clean=True).arrays
    retrained = unscored().start(grid(leaver), app.initial(), ROUNDS).arrays
    common = {"strategy": case.name, "training": case.training, "seed": seed}
    common |= {"original_z": app.z(original, leaver), "retrain_z": app.z(retrained, leaver)}
    common["retrain_accuracy"] = app.accuracy(retrained)
    rows = []
    for method in (DEFAULT_METHOD, UNDO):
        out = shutil.copytree(trained, folder / method)
        with suppress(RejectedError):  # Its model is measured all the same.
            Forgettable(case.strategy(), out).forget(grid(), leaver, method=method)
        (request,) = load_manifest(out).ledger
        phase = PhaseFolder(out / request.folder / STAGES[0])
        arrays = as_record(read_named(phase.model))
        row: Row = {"asked": method, "method": request.method.name, "verdict": request.verdict}
        row |= {"z": app.z(arrays, leaver), "accuracy": app.accuracy(arrays)}
        rows.append(common | row | {"rounds": sum("clients" in each for each in phase.rows())})
    shutil.rmtree(folder)
    return rows


def main() -> None:
    """Run the cases that FOLDER lacks, and write the table of all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", help="In place of each case's own.")
    parser.add_argument("--only", type=int, nargs="+", help="The cases' places in CASES.")
    given = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    rows = []
    for case in [CASES[place] for place in given.only] if given.only else CASES:
        for seed in given.seeds or case.seeds:
            file = given.folder / f"{file_name(f'{case.name} {case.training} {seed}')}.json"
            if not file.exists():
                write_whole(file, json.dumps(measure(case, seed, given.folder / "run")))
            for row in json.loads(file.read_bytes()):
                rows.append(row)
                print({k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()})
    write_csv(given.folder / "forgettable.csv", COLUMNS, rows)


if __name__ == "__main__":
    main()
