"""A Flower app on digits with a loop of its own, which plants a trace that FUGAS is not told of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from clients import site_mod

HELD_OUT, NOISE, BATCH = 397, 1, 50
Optimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def mlp() -> nn.Module:
    """The model that the method was developed on."""
    return nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn() -> nn.Module:
    """A model with convolutions, BatchNorm and no dead units."""
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 16, 16)), nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.GELU()),
        *(nn.Flatten(), nn.Linear(392, 64), nn.GELU(), nn.Linear(64, 10)),
    )


@dataclass(frozen=True)
class PlainApp:
    """The sites' data and their `ClientApp`. Each site adds its own noise to its inputs."""

    seed: int
    optimizer: Optimizer
    network: Callable[[], nn.Module] = mlp
    sites: int = 4
    epochs: int = 1

    @cached_property
    def _data(self) -> tuple[Tensor, Tensor, Tensor]:
        draws = torch.Generator().manual_seed(self.seed)
        inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
        inputs = inputs.view(-1, 8, 8).kron(torch.ones(2, 2)).flatten(1)  # Enlarged to 16×16.
        order = torch.randperm(len(labels), generator=draws)
        return (
            inputs[order].float() / 8 - 1,
            labels[order],
            torch.randn(inputs.shape, generator=draws),
        )

    def _rows(self, site: int, held_out: bool = False) -> list[Tensor]:
        rows = (
            slice(site, HELD_OUT, self.sites)
            if held_out
            else slice(HELD_OUT + site, None, self.sites)
        )
        return [column[rows] for column in self._data]

    def initial(self) -> ArrayRecord:
        """The weights that training starts from."""
        torch.manual_seed(self.seed)
        return ArrayRecord(self.network().state_dict())

    def model(self, arrays: ArrayRecord) -> nn.Module:
        """The network with these weights, in evaluation mode."""
        model = self.network()
        model.load_state_dict(arrays.to_torch_state_dict())
        return model.eval()

    def _train(self, message: Message, context: Context) -> Message:
        site = int(context.node_config["partition-id"])
        config = message.content.config_records["config"]
        model = self.model(message.content.array_records["arrays"]).train()
        start, optimizer = (
            [p.detach().clone() for p in model.parameters()],
            self.optimizer(model.parameters()),
        )
        inputs, labels, noise = self._rows(site)
        torch.manual_seed(hash((self.seed, site, config["server-round"])) % 2**32)
        for _ in range(self.epochs):
            for batch in torch.randperm(len(labels)).split(BATCH):
                optimizer.zero_grad()
                loss = cross_entropy(model(inputs[batch] + NOISE * noise[batch]), labels[batch])
                loss.backward()
                if isinstance(mu := config.get("proximal-mu"), float):
                    for weight, first in zip(model.parameters(), start, strict=True):
                        assert weight.grad is not None
                        weight.grad += mu * (weight.detach() - first)
                optimizer.step()
        metrics = MetricRecord({"train_loss": loss.item(), "num-examples": len(labels)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    def _evaluate(self, message: Message, context: Context) -> Message:
        inputs, labels, _ = self._rows(int(context.node_config["partition-id"]), held_out=True)
        hits = self.model(message.content.array_records["arrays"])(inputs).argmax(1) == labels
        metrics = MetricRecord({"eval_acc": hits.float().mean().item(), "num-examples": len(hits)})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    def client(self) -> ClientApp:
        """The app that every site runs."""
        app = ClientApp(mods=[site_mod])
        app.train()(self._train)
        app.evaluate()(self._evaluate)
        return app

    def accuracy(self, arrays: ArrayRecord) -> float:
        """The share of all held-out digits that the model gets right."""
        inputs, labels, _ = (column[:HELD_OUT] for column in self._data)
        return float((self.model(arrays)(inputs).argmax(1) == labels).float().mean())

    def z(self, arrays: ArrayRecord, site: int) -> float:
        """The Gaussian score of a site's noise, as docs/audit.md defines it."""
        inputs, labels, noise = self._rows(site)
        clean = inputs.double().requires_grad_()
        losses = cross_entropy(self.model(arrays).double()(clean), labels, reduction="none")
        slopes = nn.functional.normalize(-torch.autograd.grad(losses.sum(), clean)[0], eps=1e-300)
        directions = slopes * (-(-losses.detach()).expm1()).sqrt()[:, None]
        return float((directions * noise).sum() / directions.norm())
