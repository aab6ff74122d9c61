"""Train with Flower's FedAvg, then forget a client, all on Flower's stock `Server`.

Of four clients, only "site-0" has the digit 0. Forgetting it should take that digit away.
"""

import torch
from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, ServerConfig, SimpleClientManager
from flwr.server.compat import start_grid
from flwr.server.strategy import FedAvg, Strategy
from flwr.serverapp import Grid, ServerApp
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from clients import UnlearningClient
from fugas_app import shield_ray
from strategies import Fugas, Plan

SITES = 4
DIGITS = load_digits()
INPUTS, LABELS = torch.tensor(DIGITS.data / 4 - 1).float(), torch.tensor(DIGITS.target)


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def client_fn(context: Context) -> Client:
    site = int(context.node_config["partition-id"])
    owner = torch.where(LABELS == 0, 0, 1 + torch.arange(len(LABELS)) % (SITES - 1))
    data = TensorDataset(INPUTS[owner == site], LABELS[owner == site])
    return UnlearningClient(f"site-{site}", make_model(), data).to_client()


def run(grid: Grid, strategy: Strategy, rounds: int) -> Parameters:
    stock = Server(client_manager=SimpleClientManager(), strategy=strategy)
    start_grid(grid=grid, server=stock, config=ServerConfig(num_rounds=rounds))
    return stock.parameters


def show(stage: str, parameters: Parameters) -> None:
    model, arrays = make_model(), map(torch.tensor, parameters_to_ndarrays(parameters))
    model.load_state_dict(dict(zip(model.state_dict(), arrays, strict=True)))
    hits = (model(INPUTS).argmax(dim=1) == LABELS).float()
    print(f"{stage}: zeros {hits[LABELS == 0].mean():.2f}, others {hits[LABELS != 0].mean():.2f}")


client = ClientApp(client_fn=client_fn)
server = ServerApp()
shield_ray()  # Optional: keeps a simulation's Ray from asking cloud metadata addresses.


@server.main()
def main(grid: Grid, context: Context) -> None:
    fedavg = FedAvg(min_available_clients=SITES, min_fit_clients=SITES, fraction_evaluate=0)
    fedavg.initial_parameters = ndarrays_to_parameters(
        [p.detach().numpy() for p in make_model().parameters()]
    )
    trained = run(grid, fedavg, rounds=20)
    show("trained", trained)

    fugas = Fugas(["site-0"], plan=Plan(min_clients=SITES), initial_parameters=trained, rate=0.05)
    show("unlearned", run(grid, fugas, rounds=6))
