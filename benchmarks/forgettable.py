"""Time a round under `Forgettable` beside the bare strategy, in one process.

Usage: python -m benchmarks.forgettable FOLDER. The runs go into FOLDER, so choose a real disk.
Each figure is given in CPU time, and then by the wall clock.
"""

import logging
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM

from clients import build_model, site_mod
from fugas_app import Forgettable
from results.local_grid import LocalGrid

SITES, IN_A_ROUND, IMAGES, ROUNDS = 1000, 10, 500, 8
STRATEGIES = {
    "FedAvgM": partial(FedAvgM, server_momentum=0.9),
    "FedAdam": FedAdam,
}
network = partial(build_model, "cnn-small", (3, 32, 32), 10)
app = ClientApp(mods=[site_mod])
site_seconds = np.zeros(2)


def clocks() -> np.ndarray:
    """The processor's time, and the wall's, which includes waiting for the disk."""
    return np.array([time.process_time(), time.perf_counter()])


@app.train()
def train(message: Message, context: Context) -> Message:
    started, model = clocks(), network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.001)
    for batch in torch.arange(IMAGES).split(32):
        optimizer.zero_grad()
        logits = model(torch.randn(len(batch), 3, 32, 32))
        torch.nn.functional.cross_entropy(logits, batch % 10).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict())}
    content["metrics"] = MetricRecord({"num-examples": IMAGES})
    site_seconds[:] += clocks() - started
    return Message(RecordDict(content), reply_to=message)


def seconds_of(strategy: FedAvg | Forgettable) -> np.ndarray:
    """The median times of a round at the server, and at all of the round's sites together."""
    marks = []

    def mark(*_: object) -> None:
        marks.append([clocks() - site_seconds, site_seconds.copy()])

    arrays = ArrayRecord(network().state_dict())
    strategy.start(LocalGrid.of(app, SITES), arrays, ROUNDS, evaluate_fn=mark)
    return np.median(np.diff(marks[1:], axis=0), axis=0)


def main() -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for name, kind in STRATEGIES.items():
        make = partial(kind, fraction_train=IN_A_ROUND / SITES, fraction_evaluate=0)
        bare, sites = seconds_of(make())
        print(f"{name}: the sites take {sites.round(2)} s, and the bare server {bare.round(3)} s.")
        for sums in (False, True):
            with tempfile.TemporaryDirectory(dir=sys.argv[1]) as out:
                wrapped, _ = seconds_of(Forgettable(make(), out, sums))
            more = (100 * (wrapped - bare) / (sites + bare)).round(1)
            print(f"  With {sums=}, the server takes {wrapped.round(3)} s, which adds {more}%.")


if __name__ == "__main__":
    main()
