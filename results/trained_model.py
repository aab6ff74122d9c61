"""Forget a poisoned site in a model that was trained without FUGAS, on Flower's older API.

Usage: python -m results.trained_model FOLDER. It writes trained_model.csv, and can be resumed.
"""

import argparse
import json
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as flower
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from torch import Tensor, nn

from clients import site_mod
from clients.data.readers.public import read_public
from fugas_app import Forgettable
from fugas_app.report.results import Row, write_csv
from fugas_app.store.files import file_name, write_whole
from results.local_grid import LocalGrid

ROUNDS, SITES, SAMPLES, LEAVER = 100, 6, 500, 0
COLUMNS = (
    *("case", "seed", "verdict", "rounds", "accuracy", "retrain_accuracy"),
    *("original_backdoor", "backdoor", "retrain_backdoor"),
)


def mlp() -> nn.Module:
    """A model of 0.4 MB."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn() -> nn.Module:
    """A model whose BatchNorm statistics travel among its weights, with no names."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(648, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def central_dp(**settings: Any) -> flower.Strategy:
    """FedAvg, with clipping and noise at the server."""
    inner, sites = flower.FedAvg(**settings), settings["min_fit_clients"]
    return flower.DifferentialPrivacyServerSideFixedClipping(inner, 0.05, 0.5, sites)


class Case(NamedTuple):
    """An app."""

    strategy: Callable[..., flower.Strategy] = flower.FedAvg
    network: Callable[[], nn.Module] = mlp
    secure: bool = False


CASES = {
    "FedAvg": Case(),
    "FedAvg, a CNN with BatchNorm": Case(network=cnn),
    "FedMedian": Case(flower.FedMedian),
    "SecAgg+": Case(secure=True),
    "Central DP": Case(central_dp),
}


def stamped(images: Tensor) -> Tensor:
    """Add the backdoor's trigger, a white corner. It is to mean class 0."""
    images = images.clone()
    images[..., :4, :4] = 1
    return images


class Site(NumPyClient):
    """Trains for one epoch of SGD."""

    def __init__(self, model: nn.Module, own: list[Tensor], held_out: list[Tensor]) -> None:
        self.model, self.own, self.held_out = model, own, held_out

    def loaded(self, arrays: NDArrays) -> nn.Module:
        """The model with these arrays."""
        names = self.model.state_dict()
        self.model.load_state_dict(dict(zip(names, map(torch.tensor, arrays), strict=True)))
        return self.model

    def fit(self, parameters: NDArrays, config: Any) -> tuple[NDArrays, int, dict]:
        model, (images, labels) = self.loaded(parameters).train(), self.own
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for batch in torch.randperm(len(labels)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        return [tensor.numpy() for tensor in model.state_dict().values()], len(labels), {}

    def evaluate(self, parameters: NDArrays, config: Any) -> tuple[float, int, dict]:
        (images, labels), model = self.held_out, self.loaded(parameters).eval()
        accuracy = float((model(images).argmax(1) == labels).float().mean())
        return 1 - accuracy, len(labels), {"accuracy": accuracy}


def measure(case: Case, seed: int, folder: Path, data: dict[str, Any]) -> Row:
    """Train with the bare strategy, make the request, and retrain in full from the same arrays."""
    images, test_images = (
        torch.tensor(data[f"x_{p}"]).view(-1, 1, 28, 28) / 255 for p in ("train", "test")
    )
    labels, test_labels = (torch.tensor(data[f"y_{p}"]).long() for p in ("train", "test"))
    rng, sites = np.random.default_rng(seed), []
    for pool in np.array_split(
        rng.permutation(len(labels)), SITES
    ):  # Each has its own mix of classes.
        weights = rng.dirichlet(np.ones(10))[labels[pool]]
        rows = rng.choice(pool, 2 * SAMPLES, replace=False, p=weights / weights.sum())
        own, held_out = ([images[part], labels[part]] for part in np.split(rows, 2))
        sites.append(Site(case.network(), own, held_out))
    poisoned = sites[LEAVER].own
    poisoned[0][::2], poisoned[1][::2] = stamped(poisoned[0][::2]), 0

    def drawn(offset: int) -> NDArrays:
        torch.manual_seed(seed + offset)
        return [tensor.numpy() for tensor in case.network().state_dict().values()]

    def run(
        first: NDArrays, online: range, count: int, wrap: Any = None, rounds: int = ROUNDS
    ) -> NDArrays:
        start = ndarrays_to_parameters(first)
        strategy = case.strategy(
            initial_parameters=start,
            min_fit_clients=count,
            min_available_clients=count,
            fraction_evaluate=0,
        )
        mods: Any = [site_mod] * bool(wrap) + [secaggplus_mod] * case.secure
        app = ClientApp(
            lambda context: sites[int(context.node_config["partition-id"])].to_client(), mods
        )
        context = LegacyContext(
            Context(1, 0, {}, RecordDict(), {}),
            ServerConfig(rounds),
            wrap(strategy) if wrap else strategy,
        )
        grid: Any = LocalGrid(app, [{"partition-id": site} for site in online])
        DefaultWorkflow(SecAggPlusWorkflow(3, 2) if case.secure else None)(grid, context)
        return context.state.array_records["parameters"].to_numpy_ndarrays()

    shutil.rmtree(folder, ignore_errors=True)
    original = run(drawn(0), range(SITES), SITES)
    request = partial(
        Forgettable, out=folder, forget=LEAVER, model=original, clean=True, num_rounds=ROUNDS
    )
    models = {
        "original_": original,
        "": run(drawn(1000), range(SITES), SITES, request, 2 * ROUNDS),
        "retrain_": run(drawn(1000), range(1, SITES), SITES - 1),
    }
    receipt = json.loads((folder / "receipts/request-1.json").read_bytes())
    row: Row = {"seed": seed, "verdict": receipt["verdict"], "rounds": receipt["history"]["rounds"]}
    for name, arrays in models.items():
        model = sites[0].loaded(arrays).eval()
        row[f"{name}accuracy"] = float((model(test_images).argmax(1) == test_labels).float().mean())
        fooled = model(stamped(test_images[test_labels != 0])).argmax(1) == 0
        row[f"{name}backdoor"] = float(fooled.float().mean())
    shutil.rmtree(folder)
    return row


def main() -> None:
    """Run the cases that FOLDER lacks, and write the table of all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    rows, data = [], read_public("fashion-mnist")
    for name, case in CASES.items():
        for seed in given.seeds:
            if not (file := given.folder / f"{file_name(f'{name} {seed}')}.json").exists():
                write_whole(file, json.dumps(measure(case, seed, given.folder / "run", data)))
            rows.append(row := {"case": name} | json.loads(file.read_bytes()))
            print(
                {k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()}, flush=True
            )
    write_csv(given.folder / "trained_model.csv", COLUMNS, rows)


if __name__ == "__main__":
    main()
