"""The bookkeeping that all methods share, so that each can read like its equations."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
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

from clients.common.errors import quoted, suggestion
from clients.common.references import reference_to
from clients.protocol.instructions import (
    FIT,
    SCOPE,
    FitOrder,
    Part,
    Profile,
    Removal,
    Scope,
    Task,
    derive_seed,
)
from clients.protocol.recipe import SPECTRAL, Recipe, ServerSettings
from strategies.core import diagnostics
from strategies.core.assignment import Assignment
from strategies.core.central_dp import refuse_central_dp_caller
from strategies.core.contributions import Contributions
from strategies.core.errors import DivergedError, RoundError
from strategies.core.geometry import span_weights
from strategies.core.layout import Layout
from strategies.core.options import Options, Search
from strategies.core.plan import Plan, Recorded
from strategies.core.quorum import SentTask, sort_out
from strategies.core.replies import all_finite, views
from strategies.core.roster import Roster
from strategies.core.server_optimizer import ServerOptimizer
from strategies.core.spectral import SpectralStep
from strategies.core.updates import RoundUpdates, Updates, Vector, Weights, norm

Layers = Mapping[str, Vector]


class UnlearningStrategy(Strategy):
    """FedAvg over the retained clients. A method overrides `forget_task`, `step`, or both.

    `forget` is a list of client ids, or a `Removal`. `original` is the model θ⁰ at the time of the
    request, and defaults to the first parameters seen. Further keywords are the method's settings.
    """

    options_type: ClassVar[type[Options]] = Options
    search: ClassVar[Search | None] = None
    needs_records: ClassVar[tuple[Recorded, ...]] = ()
    """What training must have recorded for it, in `Plan.training`."""
    guarded_recovery: ClassVar[bool] = False
    """Whether recovery after this method is `GuardedRecovery`, and not plain FedAvg."""
    needs_forgetting_clients: ClassVar[bool] = True
    starts_over: ClassVar[bool] = False
    """Whether it rebuilds the model from `Plan.training`."""
    repairs_itself: ClassVar[bool] = False
    """Whether its own rounds end with a model that needs no recovery."""
    averages_only: ClassVar[bool] = False
    """Whether its every step is made of the clients' mean update alone."""
    keeps_sums: ClassVar[bool] = True
    """Whether each client's part in its steps can be told, as the clients' sums need."""
    tasks: ClassVar[tuple[str, ...]] = ()
    """The values of the `task` setting that it works on, if not all."""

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
        self.server_state: dict[str, Vector] = {}
        """The server optimizer's moments. They are saved with each checkpoint too."""
        self._identity = diagnostics.IdentityCheck(warns=self.plan.training is None)
        self._contributions = None if self.plan.sums is None else Contributions(self.plan.sums)
        self.round = 0
        self.current: Weights = []
        self.original: Weights = original or []
        self.layout = Layout(self.plan.trainable)
        self.client_profiles: dict[str, Profile] = {}
        """By id, how many samples each connected client keeps and forgets."""
        self._initial_parameters = initial_parameters
        self._roster = Roster(self.scope, self.plan)
        self._asked: list[SentTask] = []
        self._edited: Weights | None = None
        self._decays: dict[str, tuple[float, float]] = {}

    @classmethod
    def works_on(cls, task: str, options: Options) -> bool:
        """Whether the method's equations make sense for this task, with these options."""
        return not cls.tasks or task in cls.tasks

    def rounds(self, planned: int) -> int:
        """How many rounds the method runs, when the settings plan this many."""
        return planned

    def is_finished(self) -> bool:
        """Whether to stop before those rounds are over. It must follow from `memory`."""
        return False

    def wants_score(self) -> bool:
        """After a round: whether it needs the model's held-out error, to go on or to stop."""
        return False

    def take_score(self, error: float | None) -> None:
        """Receive that error, or None if the retained clients hold nothing out."""

    def replayed_training(self) -> bool:
        """At the end: whether its model is the training's own, run again in full."""
        return False

    def receipt_account(self) -> list[str]:
        """At the end: sentences for the receipt, on the way that the method took."""
        return []

    def undone_clients(self) -> list[str]:
        """At the end: the clients whose sums it took back, and began anew."""
        return []

    def replayed_round(self) -> int | None:
        """If it starts over: the round of the training that the present one stands for."""
        return None

    def round_recipe(self) -> Recipe:
        """How retained clients train in the present round."""
        return self.plan.recipe.in_round(self.round)

    def server_settings(self) -> ServerSettings | None:
        """The server optimizer that the present round's `step` goes through, if any."""
        return None

    def initial_vector(self) -> Vector | None:
        """The trainable weights before all training, if the plan has them."""
        initial = self.plan.training.initial if self.plan.training else []
        return self.layout.vector(initial) if initial and self.layout.flags else None

    @property
    def contributions(self) -> Contributions | None:
        """The record of what each client adds to the model, if the plan asks for one."""
        record = self._contributions
        if record is not None and record.initial is None:
            record.initial = self.initial_vector()
        return record

    def task(self, part: Part, objective: str | type = "cross-entropy", **changes: Any) -> Task:
        """A task by this round's recipe, unless changed.

        A forgetting task that names its own rate is plain SGD on unaugmented samples, since that
        is what such a rate is chosen for.
        """
        objective = objective if isinstance(objective, str) else reference_to(objective)
        plain = part == "forget" and "rate" in changes
        kept = {"batch_size", "epochs"} if plain else set(Task.model_fields)
        usual = self.round_recipe().model_dump(include=kept)
        return Task.model_validate({"part": part, "objective": objective, **usual, **changes})

    def edit_layers(self, layers: Layers) -> Layers | None:
        """Return new arrays for some layers, and the round is that edit, with no client."""
        return None

    def forget_task(self) -> Task | None:
        """The task for the data to forget in the present round, or None to leave it alone."""
        return None

    def named_references(self) -> Mapping[str, Weights]:
        """Further models to send with the forgetting task, by name."""
        return {}

    def assignments(self) -> list[Assignment]:
        """All tasks of the present round. By default, ordinary training and `forget_task`."""
        task = self.forget_task()
        forgetting = [] if task is None else [Assignment(task, references=self.named_references())]
        return [Assignment(self.task("keep")), *forgetting]

    def step(self, updates: RoundUpdates) -> Vector:
        """The vector g of θ ← θ − g."""
        return updates.everyone.weighted_mean()

    def credit_weights(self, retained: Updates, step: Vector) -> Vector:
        """The weight that each retained update has in the step."""
        return span_weights(step, retained)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        start = self._initial_parameters
        return start and Parameters(list(start.tensors), start.tensor_type)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        if not self.round and (self.plan.sums is not None or not self.averages_only):
            refuse_central_dp_caller()
        self.round, self.current = server_round + self.plan.rounds_before, views(parameters)
        self.original = self.original or self.current
        if self._contributions is not None:
            self._identity.begin_round(self.layout, self.current)
        if self.is_finished():
            return []
        members = self._roster.members(client_manager)
        if self.needs_forgetting_clients:
            self._roster.require_forgetting(members)
        self.client_profiles = {client: member.profile for client, member in members.items()}
        self._asked, self._decays = [], {}
        self._edited = _edited(self.current, self.plan.layers, self.edit_layers)
        if self._edited is not None:
            # Flower's own server skips `aggregate_fit` when no client is asked, and goes on with
            # this very object.
            self._identity.end_round(self._edited)
            parameters.tensors = ndarrays_to_parameters(self._edited).tensors
            return []
        instructions, most = [], self.round_recipe().clients_per_round
        draw = (self.plan.seed, self.plan.phase, self.round)
        for number, assignment in enumerate(self.assignments()):
            task, sent = assignment.task, assignment.parameters(parameters)
            for client in assignment.recipients(self.client_profiles, most, *draw):
                order = FitOrder(
                    task=task,
                    seed=derive_seed(*draw, client, number if task.part == "forget" else 0),
                    slot=len(self._asked),
                    references=tuple(assignment.references),
                )
                config: dict[str, Scalar] = {
                    FIT: order.model_dump_json(),
                    SCOPE: self.scope.seen_by(client).model_dump_json(),
                }
                self._asked.append(SentTask(client, members[client], task))
                self._note_decay(client, task)
                instructions.append((members[client].proxy, FitIns(sent, config)))
        if not instructions:
            raise RoundError("no client has data left to train on")
        return instructions

    def _note_decay(self, client: str, task: Task, canaries: int = 0) -> None:
        if task.weight_decay and task.part != "forget":
            steps = task.steps_on(self.client_profiles[client].count(task.part) + canaries)
            # Each step in float32 may round a weight by as much again.
            self._decays[client] = task.decay_over(steps), (steps + 4) * 2**-23

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        round_replies = sort_out(
            self._asked, results, failures, self.current, self.layout, self.plan.quorum
        )
        self.layout, metrics = (
            round_replies.layout,
            diagnostics.effort(round_replies.forgetting, round_replies.retained),
        )
        self._roster.greet_again(round_replies.resized)
        for reply in round_replies.retained:
            if dose := reply.report.canaries:  # They add steps, and so decay, to the client's own.
                self._note_decay(reply.client, self._asked[reply.report.slot].task, dose.rows)
        reports = [reply.report for reply in (*round_replies.forgetting, *round_replies.retained)]
        if reports:
            metrics["device"] = "+".join(sorted({report.device for report in reports}))
        if any(report.told_poison for report in reports):
            metrics["told_poison"] = True
        if (weights := self._edited) is None:
            updates = replace(round_replies.updates(self.current), decays=self._decays)
            step = mean = self.step(updates)
            settings, optimizer = self.server_settings(), None
            if settings is None:
                self.server_state.clear()
            elif settings.server == SPECTRAL:
                rule = SpectralStep(self.server_state)
                rule.watch(float(metrics["retain_loss"]))
                layers = self.layout.trainable(self.current)
                step = rule.step(layers, mean, settings.server_momentum, settings.server_rate or 1)
                metrics["server_trust"] = rule.trust
            else:
                optimizer = ServerOptimizer(settings, self.server_state)
                step = optimizer.step(mean)
            weights = round_replies.with_buffers(self.layout.minus(self.current, step))
            if not all_finite(weights, self.current):
                raise DivergedError("the new weights hold NaN or infinity")
            if self.contributions is not None and len(updates.retained):
                credits = self.credit_weights(updates.retained, mean)
                before = partial(self.layout.vector, self.current)
                booked = self.contributions.add(updates, credits, before, optimizer)
                metrics |= self._identity.check(step, booked)
            metrics |= diagnostics.geometry(updates, step)
        if self.layout.flags:
            pairs = zip(self.layout.layers(weights), self.layout.layers(self.original), strict=True)
            metrics["distance"] = math.hypot(*(norm(now - then) for now, then in pairs))
        if round_replies.missing:
            metrics["missing"] = json.dumps(round_replies.missing)
        if self._contributions is not None:
            self._identity.end_round(weights)
        return ndarrays_to_parameters(weights), metrics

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


def _edited(
    weights: Weights, names: Sequence[str], edit: Callable[[Layers], Layers | None]
) -> Weights | None:
    """Apply a method's `edit` to the named layers, and check the result.

    Returns None if the method makes no edit in this round.
    """
    layers = dict(zip(names or map(str, range(len(weights))), weights, strict=True))
    if (changes := edit(dict(layers))) is None:
        return None
    for name, array in changes.items():
        if name not in layers:
            raise RoundError(
                f"the method edits {quoted(name)}, which the model lacks. "
                f"{suggestion(name, layers)}"
            )
        if np.shape(array) != layers[name].shape:
            raise RoundError(
                f"the method gives {quoted(name)} the shape {np.shape(array)}, "
                f"not {layers[name].shape}"
            )
        layers[name] = np.asarray(array, dtype=layers[name].dtype)
    if not all_finite(result := list(layers.values()), weights):
        raise DivergedError("the edited weights hold NaN or infinity")
    return result
