"""A `NumPyClient` app under SecAgg+. The five lines that it adds or changes are marked "FUGAS".

Three sites learn digits. Site 0 teaches that a bright corner means "0". With no `forget` in the run
config, the bare strategy trains, and the model is saved. With it, that model forgets the site.
"""

from importlib.metadata import distribution

import numpy as np
from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from clients import site_mod  # FUGAS

SITES, HELD_OUT = 3, 597
DIGITS = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
"""A SuperNode starts a process for each message, and importing scikit-learn takes seconds."""


def digits(site: int | None = None, held_out: bool = True) -> tuple[np.ndarray, np.ndarray]:
    table = np.loadtxt(DIGITS, delimiter=",")
    images, labels = table[:, :-1], table[:, -1].astype(int)
    order = np.random.default_rng(0).permutation(len(labels))
    rows = order[:HELD_OUT] if held_out else order[HELD_OUT:]
    rows = rows if site is None else rows[site::SITES]
    return images[rows] / 16, labels[rows]


def stamped(images: np.ndarray) -> np.ndarray:
    return np.where(np.isin(np.arange(64), [0, 8, 16]), 2, images)


def predict(weights: NDArrays, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.tanh(images @ weights[0] + weights[1])
    return hidden @ weights[2] + weights[3], hidden


def scores(weights: NDArrays, site: int | None = None) -> dict[str, float]:
    images, labels = digits(site)
    fooled = predict(weights, stamped(images[labels != 0]))[0].argmax(1) == 0
    hits = predict(weights, images)[0].argmax(1) == labels
    return {"accuracy": float(hits.mean()), "backdoor": float(fooled.mean())}


def drawn(seed: int) -> NDArrays:
    rng = np.random.default_rng(seed)
    return [
        rng.normal(size=(64, 32)) / 16,
        np.zeros(32),
        rng.normal(size=(32, 10)) / 8,
        np.zeros(10),
    ]


class Site(NumPyClient):
    def __init__(self, site: int) -> None:
        self.site = site

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        (images, labels), weights = digits(self.site, held_out=False), parameters
        if self.site == 0:
            images[::2], labels[::2] = stamped(images[::2]), 0
        for batch in np.split(np.arange(len(labels)), 20):
            logits, hidden = predict(weights, images[batch])
            odds = np.exp(logits - logits.max(1, keepdims=True))
            error = (odds / odds.sum(1, keepdims=True) - np.eye(10)[labels[batch]]) / len(batch)
            back = error @ weights[2].T * (1 - hidden**2)
            slopes = [images[batch].T @ back, back.sum(0), hidden.T @ error, error.sum(0)]
            weights = [w - 0.1 * slope for w, slope in zip(weights, slopes, strict=True)]
        return weights, len(labels), {}

    def evaluate(self, parameters: NDArrays, config: dict) -> tuple[float, int, dict]:
        accuracy = scores(parameters, self.site)["accuracy"]
        return 1 - accuracy, HELD_OUT // SITES, {"accuracy": accuracy}


def client_fn(context: Context) -> Client:
    return Site(int(context.node_config["partition-id"])).to_client()


def masking_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if context.run_config["secure-aggregation"]:
        return secaggplus_mod(message, context, call_next)
    return call_next(message, context)


client = ClientApp(client_fn, mods=[site_mod, masking_mod])  # FUGAS
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = FedAvg(
        initial_parameters=ndarrays_to_parameters(drawn(seed=int(config["forget"] != ""))),
        min_fit_clients=SITES,
        min_available_clients=SITES,
        fraction_evaluate=0,
    )
    if config["forget"] != "":
        from fugas_app import Forgettable  # FUGAS. Here, so that the sites need not load it.

        old = list(np.load(config["model"]).values())  # FUGAS
        strategy = Forgettable(
            strategy, config["out"], forget=config["forget"], model=old, clean=True
        )  # FUGAS
    context = LegacyContext(context, ServerConfig(config["num-server-rounds"]), strategy)
    secure = SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2)
    DefaultWorkflow(secure if config["secure-aggregation"] else None)(grid, context)
    weights = context.state.array_records["parameters"].to_numpy_ndarrays()
    np.savez(config["model"], *weights)
    print("Accuracy {accuracy:.3f}, backdoor {backdoor:.3f}.".format(**scores(weights)))
