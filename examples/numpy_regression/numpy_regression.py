"""A regression in plain NumPy. The five lines that it adds or changes are marked "FUGAS".

Three sites predict a made-up quantity from eight inputs. At site 0 alone, the last input is not
zero, and it raises the quantity. Forgetting that site should take that effect away.
"""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy

from clients import site_mod  # FUGAS
from fugas_app import Forgettable, shield_ray  # FUGAS

client = ClientApp(mods=[site_mod])  # FUGAS
server = ServerApp()
shield_ray()  # Optional: keeps a simulation's Ray from asking cloud metadata addresses.


def samples(site: int, held_out: bool = False) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([site, held_out])
    inputs = rng.normal(size=(200, 8))
    inputs[:, -1] *= site == 0
    targets = np.sin(inputs[:, 0]) + inputs[:, 1] / 2 + inputs[:, -1] + rng.normal(size=200) / 10
    return inputs, targets[:, None]


def predict(weights: list[np.ndarray], inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.tanh(inputs @ weights[0] + weights[1])
    return hidden @ weights[2] + weights[3], hidden


@client.train()
def train(message: Message, context: Context) -> Message:
    weights = message.content["arrays"].to_numpy_ndarrays()
    inputs, targets = samples(context.node_config["partition-id"])
    for batch in np.split(np.arange(len(inputs)), 10):
        predicted, hidden = predict(weights, inputs[batch])
        error = (predicted - targets[batch]) / len(batch)
        back = error @ weights[2].T * (1 - hidden**2)
        slopes = [inputs[batch].T @ back, back.sum(0), hidden.T @ error, error.sum(0)]
        weights = [w - 0.1 * (slope + 0.005 * w) for w, slope in zip(weights, slopes, strict=True)]
    metrics = MetricRecord({"num-examples": len(inputs)})
    return Message(
        RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics}), reply_to=message
    )


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    inputs, targets = samples(context.node_config["partition-id"], held_out=True)
    predicted = predict(message.content["arrays"].to_numpy_ndarrays(), inputs)[0]
    mse = float(np.mean((predicted - targets) ** 2))
    metrics = MetricRecord({"mse": mse, "num-examples": len(inputs)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def fit(strategy: Strategy, grid: Grid, rounds: int) -> ArrayRecord:
    rng = np.random.default_rng(0)
    weights = [
        rng.normal(size=(8, 32)) / 4,
        np.zeros(32),
        rng.normal(size=(32, 1)) / 8,
        np.zeros(1),
    ]
    return strategy.start(grid, ArrayRecord(weights), num_rounds=rounds).arrays


@server.main()
def main(grid: Grid, context: Context) -> None:
    out, site, rounds = (context.run_config[key] for key in ("out", "forget", "num-server-rounds"))
    strategy = Forgettable(FedAvg(min_train_nodes=3, min_available_nodes=3), out)  # FUGAS
    if site == "":
        arrays = fit(strategy, grid, rounds)
    else:
        print(f"Forgetting site {site}. The first weights are random, so they are clean.")
        arrays = strategy.forget(grid, site, clean=True)  # FUGAS
    inputs = samples(1, held_out=True)[0]
    with_it, without = (
        predict(arrays.to_numpy_ndarrays(), x)[0] for x in (inputs + np.eye(8)[-1], inputs)
    )
    print(f"The last input's effect is {np.mean(with_it - without):.2f}.")
