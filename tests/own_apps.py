"""A tiny Flower app in NumPy, as a user would write it, and a grid that notes who was asked."""

import json
import threading
from uuid import uuid4

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import NOOP_FLWR_AID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME as IN_MEMORY
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid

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


class FlowersGrid(InMemoryGrid):
    """Flower's own grid and SuperLink state, with nodes that answer whenever it is polled."""

    def __init__(self, app, sites=range(4), meddle=None):
        super().__init__(
            LinkStateFactory(IN_MEMORY, NoOpFederationManager(), ObjectStoreFactory()), 0
        )
        self.nodes, self.lock = WatchedGrid(app, sites, meddle), threading.Lock()
        run = self.state.create_run(
            "", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, "flwr-serverapp"
        )
        self.set_run(self.state.get_run_info(run_ids=[run])[0])
        TaskIdentity.run_id, contexts = run, {}
        for place, context in enumerate(self.nodes.contexts.values()):
            node = self.state.create_node(NOOP_FLWR_AID, "", bytes([place]), 3600)
            self.state.acknowledge_node_heartbeat(node, 3600)
            contexts[node] = context
        self.nodes.contexts = contexts

    def go_offline(self, site):
        (node,) = (
            n for n, c in self.nodes.contexts.items() if c.node_config["partition-id"] == site
        )
        self.state.deactivate_node(node)
        del self.nodes.contexts[node]

    def pull_messages(self, message_ids):
        with self.lock:
            for node in list(self.nodes.contexts):
                for message in self.state.get_message_ins(node, None):
                    reply = self.nodes.answer(message)
                    if node in self.nodes.contexts:
                        reply.metadata.__dict__["_message_id"] = str(uuid4())
                        self.state.store_message_res(reply)
            return super().pull_messages(message_ids)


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


def error_at(arrays, sites):
    inputs, targets = map(np.concatenate, zip(*(samples(s, True) for s in sites), strict=True))
    return np.mean((predict(values(arrays), inputs)[0] - targets) ** 2)


def scoring(metric, value_of):
    """Has each site report `value_of(arrays)` in place of its own score."""

    def meddle(site, message):
        if message.metadata.message_type == "evaluate" and "arrays" in message.content:
            value = value_of(message.content["arrays"])
            metrics = MetricRecord({metric: value, "num-examples": 100})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return meddle


def last_receipt(out):
    return json.loads((out / load_manifest(out).ledger[-1].receipt_file).read_text())


def last_findings(out):
    return {found["code"]: found for found in last_receipt(out)["findings"]}
