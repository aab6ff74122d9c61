"""FedAvg with torchvision transforms and a DataLoader. It loads data once.

With `race`, it finds how soon FedAvg, FedAvgM and FedAdam reach one accuracy.
"""

import json
import time
from contextlib import suppress
from functools import cache, partial
from statistics import median
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms

from fugas_app import shield_ray

client = ClientApp()
server = ServerApp()
shield_ray()


def cnn(name: str) -> nn.Module:
    """Build the same network as the FUGAS model of this name."""
    first, second, hidden = {"cnn-small": (16, 32, 128), "cnn4": (32, 64, 512)}[name]
    return nn.Sequential(
        *(nn.Conv2d(3, first, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(25 * second, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
    )


class Images(Dataset):
    """Serves items as torchvision's CIFAR10 does."""

    def __init__(self, path: str, part: str = "train") -> None:
        with np.load(path) as archive:
            self.images, self.labels = archive[f"x_{part}"], archive[f"y_{part}"].tolist()
        steps = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


images_at = cache(Images)


@client.train()
def train(message: Message, context: Context) -> Message:
    """Train one epoch of SGD on this node's images, and reply with the new weights."""
    node = context.node_config
    if "data" in node:
        share = images_at(node["data"])
    else:
        images = images_at(context.run_config["data"])
        share = Subset(images, range(node["partition-id"], len(images), node["num-partitions"]))
    model = cnn(context.run_config["model"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    device = torch.device(context.run_config["device"])
    model.to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    total = 0.0
    for inputs, labels in DataLoader(share, batch_size=32, shuffle=True):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimiser.step()
        total += loss.item()
    metrics = MetricRecord({"loss": total, "num-examples": len(share)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


RIVALS = {
    **{f"FedAvgM, momentum {m}": partial(FedAvgM, server_momentum=m) for m in (0.6, 0.8, 0.9)},
    **{f"FedAdam, rate {eta}": partial(FedAdam, eta=eta) for eta in (0.003, 0.01, 0.03)},
}
NEARLY = 0.01


def course(grid: Grid, context: Context, make: Any, rounds: int, aim: float) -> dict[str, Any]:
    """Train with one strategy until it reaches `aim`. Scoring is left out of the rounds' times."""
    config, accuracies, seconds = context.run_config, list[float](), list[float]()
    test, clients, begun = images_at(config["data"], "test"), int(config["clients"]), 0.0
    inputs, labels = next(iter(DataLoader(test, batch_size=len(test))))
    torch.manual_seed(0)
    model = cnn(config["model"])

    def score(number: int, arrays: ArrayRecord) -> None:
        nonlocal begun
        if number:
            seconds.append(time.time() - begun)
            model.load_state_dict(arrays.to_torch_state_dict())
            with torch.no_grad():
                accuracies.append(float((model(inputs).argmax(1) == labels).float().mean()))
            if accuracies[-1] >= aim:
                raise StopIteration
        begun = time.time()

    strategy = make(fraction_evaluate=0, min_available_nodes=clients, min_train_nodes=clients)
    with suppress(StopIteration):
        strategy.start(grid, ArrayRecord(model.state_dict()), rounds, evaluate_fn=score)
    return {"accuracies": accuracies, "seconds": seconds}


def race(grid: Grid, context: Context) -> None:
    """Print the rounds and seconds in which each strategy comes near FedAvg's best accuracy."""
    most = int(context.run_config["rounds"])
    courses = {"FedAvg": course(grid, context, FedAvg, most, 1)}
    aim, reached = max(courses["FedAvg"]["accuracies"]) - NEARLY, {}
    for name, make in ({"FedAvg": FedAvg} | RIVALS).items():
        found = courses.get(name) or course(grid, context, make, most, aim)
        if rounds := [n for n, accuracy in enumerate(found["accuracies"], 1) if accuracy >= aim]:
            most = rounds[0]  # No later rival needs more rounds than the best so far.
            reached[name] = most, most * median(found["seconds"])
    print("race:", json.dumps({"aim": aim, "reached": reached}))


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Run FedAvg on all nodes, and print the time at which each round ends."""
    if context.run_config["race"]:
        race(grid, context)
        return
    clients = int(context.run_config["clients"])
    FedAvg(fraction_evaluate=0, min_available_nodes=clients, min_train_nodes=clients).start(
        grid,
        ArrayRecord(cnn(context.run_config["model"]).state_dict()),
        num_rounds=int(context.run_config["rounds"]),
        evaluate_fn=lambda number, _: print(f"round {number} ended at {time.time()}"),
    )
