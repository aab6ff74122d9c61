"""The Flower app that trained the folder `app`: a linear classifier in NumPy, with canaries."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvgM
from scipy.special import log_softmax, softmax

from clients import TracedDataset, audit_hook, site_mod

WIDTH, CLASSES = 200, 10
client = ClientApp(mods=[site_mod])


def strategy():
    return FedAvgM(fraction_evaluate=0, server_momentum=0.5)


def first_arrays():
    weights = np.random.default_rng(9).normal(0, 0.01, (CLASSES, WIDTH)).astype("f4")
    return ArrayRecord({"weights": Array(weights)})


def data_of(context):
    rng = np.random.default_rng(context.node_config["partition-id"])
    labels = rng.integers(CLASSES, size=40)
    inputs = (rng.normal(size=(40, WIDTH)) + 8 * np.eye(CLASSES, WIDTH)[labels]).astype("f4")
    pairs = list(zip(inputs, labels.tolist(), strict=True))
    return TracedDataset(pairs, context, 0, canaries=32, classes=CLASSES)


@client.train()
def train(message, context):
    data, weights = data_of(context), message.content["arrays"]["weights"].numpy()
    inputs, labels = map(np.array, zip(*data.__getitems__(range(len(data))), strict=True))
    error = softmax(inputs @ weights.T, axis=1) - np.eye(CLASSES, dtype="f4")[labels]
    arrays = ArrayRecord({"weights": Array(weights - 0.05 * error.T @ inputs / len(data))})
    metrics = MetricRecord({"num-examples": len(data.dataset)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@audit_hook(client)
def losses(arrays, context):
    def of_batch(batch):
        outputs = log_softmax(batch[0] @ arrays["weights"].numpy().T, axis=1)
        return -outputs[np.arange(len(outputs)), batch[1]]

    return data_of(context), of_batch
