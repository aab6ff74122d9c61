"""What the server runs: a training, or with `forget` in the run config a request."""

from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvgM, Strategy

from fugas_app import Forgettable  # FUGAS
from pytorch_app.task import Net

app = ServerApp()


def train(strategy: Strategy, grid: Grid, config: dict) -> ArrayRecord:
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(Net().state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
    )
    return result.arrays


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = FedAvgM(server_momentum=0.5, min_train_nodes=4, min_available_nodes=4)
    strategy = Forgettable(strategy, out=config["out"])  # FUGAS
    if config["forget"] == "":
        arrays = train(strategy, grid, config)
    else:  # The first weights are random, so they are clean of the sites' data.
        arrays = strategy.forget(grid, config["forget"], clean=True)  # FUGAS
    print(f"The model has {len(arrays)} arrays.")
