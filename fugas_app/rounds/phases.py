"""Phases, each a strategy and a number of rounds, and the order in which a method runs them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from flwr.common import ndarrays_to_parameters

from clients.protocol.instructions import Removal
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method, recovery_rounds
from fugas_app.store.phase import RELAPSE, STAGES, PhaseFolder
from strategies import RETRAININGS
from strategies.core.base import UnlearningStrategy
from strategies.core.fedavg import Continue, GuardedRecovery, Train
from strategies.core.plan import Plan, Training
from strategies.core.updates import Weights

TRAIN = "train"


@dataclass(frozen=True)
class Phase:
    """A number of rounds with one strategy, such as a training or a recovery."""

    title: str
    folder: PhaseFolder
    strategy: type[UnlearningStrategy]
    rounds: int
    measure_every: int
    draws: str
    """With the seed, the round and the client, this name decides all randomness."""
    start: PhaseFolder | None = None
    method: Method | None = None
    rounds_before: int = 0
    forecast: bool = False
    """Whether to read, at its end, what a request by each client could show."""
    recorded: bool = False
    """Whether to keep each client's sum."""
    parent: PhaseFolder | None = None
    """The model whose sums it goes on from. None if it starts from the initial weights."""
    resumable: bool = False
    """Whether a later training goes on with its server optimizer's state."""
    inputs: str | None = None
    """A digest of all that decides its result."""
    checkpointed: bool = True
    """Whether each round is stored, so that it can go on from there."""

    def begin(
        self, request: Removal, plan: Plan, start: Weights, original: Weights
    ) -> UnlearningStrategy:
        """Make its strategy. `plan` has the training's recipe, which is adapted to this phase."""
        recipe, training = plan.recipe, plan.training
        if training is not None and not self.strategy.starts_over:
            recipe = recipe.after(training.rounds, self.rounds)
        if self.method and training:
            paced = self.method.pace.applied
            recipes = {first: paced(earlier) for first, earlier in training.recipes.items()}
            recipe, training = paced(recipe), replace(training, recipes=recipes)
        plan = replace(plan, recipe=recipe, training=training)
        return self.strategy(
            request,
            plan=replace(plan, phase=self.draws, rounds_before=self.rounds_before),
            initial_parameters=ndarrays_to_parameters(start),
            original=original,
            **(self.method.options if self.method else {}),
        )

    @property
    def due(self) -> bool:
        """Whether it has yet to run. Nothing starts from a diverged model."""
        stages = (PhaseFolder(self.folder.path.with_name(stage)) for stage in STAGES[:2])
        stuck = self.start and any(stage.done and stage.summary().diverged for stage in stages)
        return not (self.folder.done or stuck)

    def remaining(self) -> int:
        """The most rounds that are left to run."""
        return max(self.rounds - self.folder.rounds_reached(), 0) if self.due else 0


def method_phases(
    method: Method,
    folder: Path,
    settings: Settings,
    training: Training,
    draws: str = "",
    before: PhaseFolder | None = None,
    request: Removal | None = None,
) -> Iterator[Phase]:
    """Unlearn, recover, the relapse probe and return, as far as the settings ask for them.

    `before` is a federation's current model. Then nothing returns, and the sums are kept up.
    """
    kind = method.strategy
    outline = kind(request or (), plan=Plan(training=training), **method.options)
    rounds = outline.rounds(method.pace.rounds or settings.unlearn.rounds)
    every = (settings.train if kind.starts_over else settings.unlearn).measure_every
    last = PhaseFolder(folder / "unlearned")
    first = Phase(f"{method.label}: unlearn", last, kind, rounds, every, f"{draws}unlearn")
    parent = None if kind.starts_over else before
    yield replace(first, method=method, recorded=before is not None, parent=parent)
    recovery = GuardedRecovery if kind.guarded_recovery else Continue
    relapse = 0 if method.name in RETRAININGS else settings.audit.relapse_rounds
    recovering = recovery_rounds(settings, method, training.rounds)
    back = settings.return_
    for name, stage, strategy, rounds, every in (
        ("recover", "recovered", recovery, recovering, settings.recover.measure_every),
        ("relapse", RELAPSE, Continue, relapse, 0),
        ("return", "returned", Train, 0 if before else back.rounds, back.measure_every),
    ):
        if rounds:
            place = PhaseFolder(folder / stage)
            title, recorded = f"{method.label}: {name}", before is not None and name == "recover"
            phase = Phase(title, place, strategy, rounds, every, draws + name, last)
            yield replace(phase, recorded=recorded, parent=last)
            last = place if name == "recover" else last


def discard_stale(phases: Iterable[Phase]) -> None:
    """What other inputs made, or what follows a phase that must run again, cannot be reused."""
    for phase in phases:
        orphaned = phase.start is not None and not phase.start.done
        if orphaned or not phase.folder.made_from(phase.inputs or ""):
            phase.folder.discard()
