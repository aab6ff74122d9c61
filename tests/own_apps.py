"""A tiny Flower app in NumPy, as a user would write it, and a grid that notes who was asked."""

import json

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from clients import site_mod
from fugas_app.store.manifest_file import load_manifest
from results.local_grid import LocalGrid

WIDTH, HIDDEN = 24, 12
COUNT = "norm.num_batches_tracked"
ALL_FOUR = {"min_available_nodes": 4, "min_train_nodes": 4, "min_evaluate_nodes": 4}


def initial(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"hidden": (HIDDEN, WIDTH), "bias": (HIDDEN,), "head": (HIDDEN,)}
    arrays = {name: rng.normal(size=shape).astype("f4") / 5 for name, shape in shapes.items()}
    statistics = {"norm.running_mean": np.zeros(WIDTH, "f4"), COUNT: np.array(0)}
    return record(arrays | statistics)


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def values(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def bits(arrays):
    return [(name, array.dtype, tuple(array.shape), array.data) for name, array in arrays.items()]


def samples(site, held_out=False):
    """Input `site` is zero at every other site, so only that site moves its weights."""
    rng = np.random.default_rng([site, held_out])
    inputs = rng.normal(size=(30 + 10 * site, WIDTH)).astype("f4")
    inputs[:, [other for other in range(8) if other != site]] = 0
    return inputs, inputs[:, site] + np.tanh(inputs[:, -1])


def predict(w, inputs):
    hidden = np.tanh(inputs @ w["hidden"].T + w["bias"])
    return hidden @ w["head"], hidden


def trained(w, inputs, targets, rate=0.1, decay=0.0):
    for _ in range(3):
        predicted, hidden = predict(w, inputs)
        error = (predicted - targets) / len(targets)
        back = np.outer(error, w["head"]) * (1 - hidden**2)
        slopes = {"hidden": back.T @ inputs, "bias": back.sum(0), "head": hidden.T @ error}
        w = w | {name: w[name] - rate * (g + decay * w[name]) for name, g in slopes.items()}
    mean = (w["norm.running_mean"] + inputs.mean(0)) / 2
    return w | {"norm.running_mean": mean, COUNT: w[COUNT] + 3}


def client_app(decay=0.0, mods=(site_mod,), train_mods=(), evaluates=True, data=None):
    app = ClientApp(mods=list(mods))

    @app.train(mods=list(train_mods))
    def train(message, context):
        inputs, targets = data(context) if data else samples(context.node_config["partition-id"])
        rate = message.content["config"].get("lr", 0.1)
        w = trained(values(message.content["arrays"]), inputs, targets, rate, decay)
        loss = float(np.mean((predict(w, inputs)[0] - targets) ** 2))
        metrics = MetricRecord({"train_loss": loss, "num-examples": len(targets)})
        return Message(RecordDict({"arrays": record(w), "metrics": metrics}), reply_to=message)

    def evaluate(message, context):
        inputs, targets = samples(context.node_config["partition-id"], held_out=True)
        loss = float(
            np.mean((predict(values(message.content["arrays"]), inputs)[0] - targets) ** 2)
        )
        metrics = MetricRecord({"mse": loss, "num-examples": len(targets)})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    if evaluates:
        app.evaluate()(evaluate)
    return app


class WatchedGrid(LocalGrid):
    """`meddle(site, message)` may raise to stop the run, or return a reply of its own."""

    def __init__(self, app=None, sites=range(4), meddle=None, **more):
        super().__init__(app or client_app(), [{"partition-id": site, **more} for site in sites])
        self.meddle, self.trained, self.replies = meddle, [], []

    def answer(self, message):
        site = self.contexts[message.metadata.dst_node_id].node_config["partition-id"]
        reply = (self.meddle and self.meddle(site, message)) or super().answer(message)
        if message.metadata.message_type == "train":
            self.trained.append(site)
            self.replies.append(reply)
        return reply


def killed_in_round(number, kind="train"):
    def kill(site, message):
        config = message.content.config_records.get("config", {})
        if (message.metadata.message_type, config.get("server-round"), site) == (kind, number, 2):
            raise KeyboardInterrupt

    return kill


def killed_at_message(count):
    """Stops the run in place of the message of this number, of whatever kind."""
    left = iter(range(count, -1, -1))

    def kill(site, message):
        if next(left, None) == 1:
            raise KeyboardInterrupt

    return kill


def last_receipt(out):
    return json.loads((out / load_manifest(out).ledger[-1].receipt_file).read_text())


def last_findings(out):
    return {found["code"]: found for found in last_receipt(out)["findings"]}
