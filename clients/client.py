"""The Flower client that FUGAS's strategies talk to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from safetensors.numpy import save

from clients.common.errors import InputError
from clients.data.readers.torch_datasets import samples_of
from clients.data.seeding import generators_restored
from clients.data.site import Site
from clients.protocol.instructions import (
    FIT,
    MEASURE,
    PROFILE,
    SCOPE,
    SCORES,
    FitOrder,
    MeasureOrder,
    Scope,
    Task,
)
from clients.protocol.run_setup import TRAINING_ROUND

if TYPE_CHECKING:
    from torch import nn

    from clients.local.learner import Learner

Config = dict[str, Scalar]


def scope_in(config: Config) -> Scope:
    """Read from a message's config which data is being, or has been, forgotten."""
    return Scope.model_validate_json(str(config.get(SCOPE, "{}")))


class LearnerClient(NumPyClient):
    """A Flower client that decodes each message and hands the work to a `Learner`."""

    def learner(self, config: Config) -> "Learner":
        """Return the learner that a message with this config is meant for."""
        raise NotImplementedError

    @contextmanager
    def _working(self, config: Config) -> Iterator["Learner"]:
        from clients.local.gpu import repeatable

        learner = self.learner(config)
        with repeatable(learner.evaluator.train.device):
            yield learner

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        """Do the task in `config`, after measuring the received model if that is asked for too."""
        scope = scope_in(config)
        metrics: Config = {}
        order = FitOrder.model_validate_json(str(config[FIT])) if FIT in config else self.default()
        training_round = int(config.get(TRAINING_ROUND, 0))
        with self._working(config) as learner:
            if MEASURE in config:
                learner.load(parameters)
                metrics[MEASURE] = learner.evaluator.tally(scope, MeasureOrder()).model_dump_json()
            arrays, count, report = learner.fit(parameters, order, scope, training_round)
        return arrays, count, metrics | {FIT: report.model_dump_json()}

    def default(self) -> FitOrder:
        """Return plain training, for a strategy that sends no task, such as Flower's FedAvg."""
        return FitOrder(task=Task(), seed=int(np.random.default_rng().integers(1 << 62)), slot=0)

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        """Measure the model. Flower's "loss" is the error rate on retained held-out data."""
        scope = scope_in(config)
        order = MeasureOrder.model_validate_json(str(config.get(MEASURE, "{}")))
        metrics: Config = {}
        with self._working(config) as learner:
            learner.load(parameters)
            if order.scores and (scores := learner.evaluator.scores(scope, order.scores)):
                metrics[SCORES] = save(scores)
            tally = learner.evaluator.tally(scope, order)  # Last: it may run a user's metric.
        metrics[MEASURE] = tally.model_dump_json()
        correct = sum(hits for hits, _ in tally.keep.values())
        total = sum(count for _, count in tally.keep.values())
        accuracy = correct / max(total, 1)
        return 1 - accuracy, total, metrics | {"accuracy": accuracy}


class UnlearningClient(LearnerClient):
    """A `NumPyClient` for your own Flower app. It obeys every strategy in `strategies`.

    `train` and `test` are map-style torch data sets of (input, class number) pairs. Without
    `test`, nothing is held out. `client_id` must stay the same across runs.
    """

    @generators_restored()
    def __init__(
        self, client_id: str, model: "nn.Module", train: Any, test: Any = None, device: str = "auto"
    ) -> None:
        from clients.local.batches import BatchLoader, choose_device
        from clients.local.learner import Learner

        samples = samples_of(train, by_name=False)
        site = Site.of(
            samples, samples[:0] if test is None else samples_of(test, by_name=False), holdout=0
        )
        if not all(name.isdecimal() for name in site.train.classes):
            raise InputError("labels must be class numbers that count from 0.")
        classes = tuple(map(str, range(max(map(int, site.train.classes)) + 1)))
        site = site.with_classes(classes)
        chosen = choose_device(device)
        self._learner = Learner(
            replace(site, client=str(client_id)),
            model.to(chosen),
            partial(BatchLoader, device=chosen),
        )

    def learner(self, config: Config) -> "Learner":
        return self._learner

    @contextmanager
    def _working(self, config: Config) -> Iterator["Learner"]:
        """Hook the model so that it returns logits, only during a task, since it is the user's."""
        from clients.local.model_adapter import adapt, find_call_style

        model, evaluator = self._learner.model, self._learner.evaluator
        with (
            generators_restored(),
            super()._working(config) as learner,
            adapt(model, find_call_style(model, evaluator.first_inputs())),
        ):
            yield learner

    @generators_restored()
    def get_properties(self, config: Config) -> Config:
        """Answer the handshake with the client's id and its sample counts."""
        return {PROFILE: self._learner.site.profile(scope_in(config)).model_dump_json()}

    def get_parameters(self, config: Config) -> NDArrays:
        """Return the model's state dict as a list of arrays."""
        from clients.local.state_dict import get_arrays

        return get_arrays(self._learner.model)
