"""Forget a site of plain_app.py under each of Flower's strategies, and write forgettable.csv.

Usage: python -m results.forgettable FOLDER. A run that is stopped goes on from where it was.
"""

import argparse
import json
import logging
import random
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.serverapp import strategy as flower
from torch.optim import SGD, Adam, AdamW

from fugas_app import Forgettable
from fugas_app.report.results import Row, write_csv
from fugas_app.store.files import file_name, write_whole
from fugas_app.store.phase import PhaseFolder
from results.local_grid import LocalGrid
from results.plain_app import Optimizer, PlainApp, cnn, mlp

ROUNDS = 50
COLUMNS = (
    *("strategy", "training", "seed", "method", "rounds", "decay", "unattributed"),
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
    "Adam, L2": (partial(Adam, lr=0.005, weight_decay=0.001), mlp),
}
_MAIN: dict[str, Callable[[], flower.Strategy]] = {
    "FedAvg": flower.FedAvg,
    "FedAvgM": partial(flower.FedAvgM, server_momentum=0.9, server_learning_rate=0.3),
    "FedProx": partial(flower.FedProx, proximal_mu=0.1),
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
    Case(flower.FedAvg, "FedAvg", "Adam, L2"),
    Case(
        partial(flower.FedAvg, fraction_train=0.5), "FedAvg, half the sites a round", "SGD, decay"
    ),
    Case(partial(flower.FedYogi, eta=0.01), "FedYogi"),
    Case(partial(flower.FedAdagrad, eta=0.05), "FedAdagrad"),
    Case(partial(flower.QFedAvg, client_learning_rate=0.2, q=0.01), "QFedAvg"),
    Case(partial(flower.MultiKrum, num_nodes_to_select=3), "MultiKrum"),
    Case(flower.Krum, "Krum"),
    Case(flower.FedMedian, "FedMedian"),
    Case(partial(flower.FedTrimmedAvg, beta=0.25), "FedTrimmedAvg"),
]


def measure(case: Case, seed: int, out: Path) -> Row:
    """Train, forget a site in a new run, and retrain without it by the bare strategy."""
    app = PlainApp(seed, *TRAININGS[case.training])
    leaver = seed % app.sites

    def grid(without: int | None = None) -> Any:
        random.seed(seed)  # Flower samples the nodes with it.
        staying = [{"partition-id": site} for site in range(app.sites) if site != without]
        return LocalGrid(app.client(), staying)

    shutil.rmtree(out, ignore_errors=True)
    original = Forgettable(case.strategy(), out).start(grid(), app.initial(), ROUNDS).arrays
    rows = PhaseFolder(out / "training-1").rows()
    unlearned = Forgettable(case.strategy(), out).forget(grid(), leaver)
    receipt = json.loads((out / "receipts/request-1.json").read_bytes())
    retrained = unlearned
    if receipt["method"]["name"] != "retrain":
        retrained = case.strategy().start(grid(leaver), app.initial(), ROUNDS).arrays
    shutil.rmtree(out)
    return {
        **{"strategy": case.name, "training": case.training, "seed": seed},
        **{"method": receipt["method"]["name"], "rounds": receipt["audit"][-1]["rounds"]},
        "decay": float(np.mean([row["decay"] for row in rows])),
        "unattributed": rows[-1]["unattributed"],
        **{"original_z": app.z(original, leaver), "z": app.z(unlearned, leaver)},
        "retrain_z": app.z(retrained, leaver),
        **{"accuracy": app.accuracy(unlearned), "retrain_accuracy": app.accuracy(retrained)},
    }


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
            rows.append(json.loads(file.read_bytes()))
            print({k: round(v, 3) if isinstance(v, float) else v for k, v in rows[-1].items()})
    write_csv(given.folder / "forgettable.csv", COLUMNS, rows)


if __name__ == "__main__":
    main()
