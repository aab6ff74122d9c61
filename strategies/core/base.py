"""The bookkeeping that all methods share, so that each can read like its equations."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from clients.protocol.instructions import (
    FIT,
    SCOPE,
    FitOrder,
    Part,
    Removal,
    Scope,
    Task,
    derive_seed,
)
from strategies.core import diagnostics
from strategies.core.errors import DivergedError, RoundError
from strategies.core.layout import Layout
from strategies.core.options import Options
from strategies.core.plan import Plan
from strategies.core.quorum import Asked, Turnout, sort_out
from strategies.core.replies import Reply, all_finite, views
from strategies.core.roster import Participant, Roster
from strategies.core.updates import RoundUpdates, Updates, Vector, Weights, norm


@dataclass(frozen=True)
class Assignment:
    """A task for every client that has data in the task's part."""

    task: Task
    start: Weights | None = None
    """Where local training starts, if not at the global model."""
    reference: Weights | None = None
    """A second model for the objective."""
    clients: Sequence[str] | None = None
    """If given, only these clients."""


class UnlearningStrategy(Strategy):
    """FedAvg over the retained clients. A method overrides `forget_task`, `step`, or both.

    `forget` is a list of client ids, or a `Removal`. `original` is the model θ⁰ at the time of the
    request, and defaults to the first parameters seen. Further keywords are the method's settings.
    """

    options_type: ClassVar[type[Options]] = Options
    guarded_recovery: ClassVar[bool] = False
    """Whether recovery after this method is `GuardedRecovery`, and not plain FedAvg."""
    needs_forgetting_clients: ClassVar[bool] = True
    starts_over: ClassVar[bool] = False
    """Whether it rebuilds the model from `Plan.training`."""

    def __init__(
        self,
        forget: Iterable[str] | Removal = (),
        *,
        plan: Plan | None = None,
        initial_parameters: Parameters | None = None,
        original: Weights | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(forget, Removal):
            forget = Removal(
                clients=(forget,) if isinstance(forget, str) else tuple(map(str, forget))
            )
        self.plan = plan or Plan()
        self.options: Any = self.options_type(**options)
        self.scope = Scope(request=forget, excluded=self.plan.excluded)
        self.memory: dict[str, Vector] = {}
        """Arrays to carry from round to round. They are saved with each checkpoint."""
        self.round = 0
        self.current: Weights = []
        self.original: Weights = original or []
        self.layout = Layout(self.plan.trainable)
        self._initial_parameters = initial_parameters
        self._roster = Roster(self.scope, self.plan)
        self._asked: list[Asked] = []
        self._retained_samples = 0

    def rounds(self, planned: int) -> int:
        """How many rounds the method runs, when the settings plan this many."""
        return planned

    def task(self, part: Part, objective: str = "cross-entropy", **changes: Any) -> Task:
        """A task with the plan's rate, batch size and epochs, unless changed."""
        plan = self.plan
        usual = {"rate": plan.rate, "batch_size": plan.batch_size, "epochs": plan.epochs}
        return Task.model_validate({"part": part, "objective": objective, **usual, **changes})

    def forget_task(self) -> Task | None:
        return None

    def reference(self) -> Weights | None:
        """A second model to send with the forgetting task."""
        return None

    def assignments(self) -> list[Assignment]:
        task = self.forget_task()
        forgetting = [] if task is None else [Assignment(task, reference=self.reference())]
        return [Assignment(self.task("keep")), *forgetting]

    def step(self, updates: RoundUpdates) -> Vector:
        """The vector g of θ ← θ − g."""
        return updates.everyone.weighted_mean()

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self._initial_parameters

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self.round, self.current = server_round + self.plan.rounds_before, views(parameters)
        self.original = self.original or self.current
        members = self._roster.members(client_manager)
        if self.needs_forgetting_clients:
            self._roster.require_forgetting(members)
        self._retained_samples = sum(member.profile.count("keep") for member in members.values())
        self._asked, instructions = [], []
        for number, assignment in enumerate(self.assignments()):
            start, task = assignment.start, assignment.task
            tensors = (parameters if start is None else ndarrays_to_parameters(start)).tensors
            extra = ndarrays_to_parameters(assignment.reference or []).tensors
            sent = Parameters([*tensors, *extra], parameters.tensor_type)
            for client in self._chosen(members, assignment):
                copy = number if task.part == "forget" else 0
                seed = derive_seed(self.plan.seed, self.plan.phase, self.round, client, copy)
                config: dict[str, Scalar] = {
                    FIT: FitOrder(task=task, seed=seed, slot=len(self._asked)).model_dump_json(),
                    SCOPE: self.scope.seen_by(client).model_dump_json(),
                }
                self._asked.append(Asked(client, members[client], task.part, task.survey > 0))
                instructions.append((members[client].proxy, FitIns(sent, config)))
        if not instructions:
            raise RoundError("no client has data left to train on")
        return instructions

    def _chosen(self, members: dict[str, Participant], assignment: Assignment) -> list[str]:
        part, most = assignment.task.part, self.plan.clients_per_round
        named = members.keys() if assignment.clients is None else set(assignment.clients)
        able = [c for c, member in members.items() if c in named and member.profile.count(part)]
        if part == "forget" or most is None:
            return able
        draw = (self.plan.seed, self.plan.phase, self.round, "sample")
        return sorted(sorted(able, key=lambda client: derive_seed(*draw, client))[:most])

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        turnout = sort_out(
            self._asked, results, failures, self.current, self.layout, self.plan.quorum
        )
        self.layout = turnout.layout
        updates = RoundUpdates(self._updates(turnout.forgetting), self._updates(turnout.retained))
        step = self._step_after(turnout, updates)
        forgetting, retained = (
            [r for _, r in side] for side in (turnout.forgetting, turnout.retained)
        )
        weights = self.layout.with_buffers(
            self.layout.minus(self.current, step),
            [reply.weights for reply in retained],
            [reply.count for reply in retained],
        )
        if not all_finite(weights, self.current):
            raise DivergedError("the new weights hold NaN or infinity")
        metrics = diagnostics.effort(forgetting, retained)
        metrics |= diagnostics.geometry(updates, step)
        pairs = zip(self.layout.layers(weights), self.layout.layers(self.original), strict=True)
        metrics["distance"] = math.hypot(*(norm(now - then) for now, then in pairs))
        if turnout.missing:
            metrics["missing"] = json.dumps(turnout.missing)
        return ndarrays_to_parameters(weights), metrics

    def _step_after(self, turnout: Turnout, updates: RoundUpdates) -> Vector:
        return self.step(updates)

    def _updates(self, replies: list[tuple[str, Reply]]) -> Updates:
        replies = [(client, reply) for client, reply in replies if not reply.moments]
        return Updates(
            self.layout.layers(self.current),
            [self.layout.layers(reply.weights) for _, reply in replies],
            [client for client, _ in replies],
            [reply.count for _, reply in replies],
        )

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        return [
            (m.proxy, EvaluateIns(parameters, {SCOPE: self.scope.seen_by(c).model_dump_json()}))
            for c, m in self._roster.members(client_manager).items()
            if m.profile.keep
        ]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """The error rate and accuracy on the retained clients' held-out data."""
        counts = [result.num_examples for _, result in results]
        if not sum(counts):
            return None, {}
        error = float(np.average([result.loss for _, result in results], weights=counts))
        return error, {"accuracy": 1 - error}

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """The server holds no data."""
        return None
