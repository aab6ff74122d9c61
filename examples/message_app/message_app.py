"""An app in Flower's Message-API style trains as it always did, and then forgets a client.

Of four clients, only "site-0" has the digit 0. Forgetting it should take that digit away.
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from clients import UnlearningClient, serve_unlearning
from fugas_app import shield_ray
from strategies import Fugas, MessageStrategy, Plan

SITES = 4
client = ClientApp()
server = ServerApp()
shield_ray()  # Optional: keeps a simulation's Ray from asking cloud metadata addresses.


def digits(site: int | None = None) -> TensorDataset:
    inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
    owner = torch.where(labels == 0, 0, 1 + torch.arange(len(labels)) % (SITES - 1))
    own = owner >= 0 if site is None else owner == site
    return TensorDataset(inputs[own].float() / 4 - 1, labels[own])


def network(arrays: ArrayRecord | None = None) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    if arrays:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    model, data = network(message.content["arrays"]), digits(context.node_config["partition-id"])
    for inputs, labels in DataLoader(data, 32, shuffle=True):
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        for weight in model.parameters():
            weight.data -= 0.05 * weight.grad
        model.zero_grad()
    metrics = MetricRecord({"num-examples": len(data)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def unlearning_client(context: Context) -> UnlearningClient:
    site = int(context.node_config["partition-id"])
    return UnlearningClient(f"site-{site}", network(), digits(site))


serve_unlearning(client, unlearning_client)


@server.main()
def main(grid: Grid, context: Context) -> None:
    arrays, (inputs, labels) = ArrayRecord(network().state_dict()), digits().tensors
    fugas = Fugas(["site-0"], plan=Plan(min_clients=SITES), rate=0.05)
    for stage, strategy, rounds in (
        (
            "trained",
            FedAvg(fraction_evaluate=0, min_available_nodes=SITES, min_train_nodes=SITES),
            20,
        ),
        ("unlearned", MessageStrategy(fugas), 6),
    ):
        arrays = strategy.start(grid, arrays, num_rounds=rounds).arrays
        hits = (network(arrays)(inputs).argmax(dim=1) == labels).float()
        print(
            f"{stage}: zeros {hits[labels == 0].mean():.2f}, others {hits[labels > 0].mean():.2f}"
        )
