"""Phases, each a strategy and a number of rounds, and the order in which a method runs them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.common import Parameters, ndarrays_to_parameters

from clients.protocol.recipe import Recipe
from fugas_app.audit.measures import headline
from fugas_app.federation.members import Federation
from fugas_app.rounds.loop import play_round
from fugas_app.rounds.measuring import collect_scores
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method
from fugas_app.store.phase import RELAPSE, STAGES, Checkpoint, PhaseFolder, Row, Scores, Summary
from fugas_app.store.tensors import ModelCard, write_arrays
from strategies import RETRAIN
from strategies.core.base import UnlearningStrategy
from strategies.core.errors import DivergedError
from strategies.core.fedavg import Continue, Train
from strategies.core.plan import Plan, Training
from strategies.core.recovery import GuardedRecovery
from strategies.core.replies import views
from strategies.core.updates import Weights

TRAIN = "train"


@dataclass(frozen=True)
class Phase:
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

    @property
    def due(self) -> bool:
        """Whether it has yet to run. Nothing starts from a diverged model."""
        stages = (PhaseFolder(self.folder.path.with_name(stage)) for stage in STAGES[:2])
        stuck = self.start and any(stage.done and stage.summary().diverged for stage in stages)
        return not (self.folder.done or stuck)

    def remaining(self) -> int:
        return max(self.rounds - self.folder.rounds_reached(), 0) if self.due else 0


def method_phases(
    method: Method,
    folder: Path,
    settings: Settings,
    training: Training,
    draws: str = "",
    returns: bool = True,
) -> Iterator[Phase]:
    """Unlearn, recover, the relapse probe and return, as far as the settings ask for them."""
    kind = method.strategy
    rounds = kind(plan=Plan(training=training), **method.options).rounds(settings.unlearn.rounds)
    every = (settings.train if kind.starts_over else settings.unlearn).measure_every
    last = PhaseFolder(folder / "unlearned")
    yield Phase(
        f"{method.label}: unlearn", last, kind, rounds, every, f"{draws}unlearn", None, method
    )
    recovery = GuardedRecovery if kind.guarded_recovery else Continue
    relapse = 0 if method.name == RETRAIN else settings.audit.relapse_rounds
    back = settings.return_
    for name, stage, strategy, rounds, every in (
        ("recover", "recovered", recovery, settings.recover.rounds, settings.recover.measure_every),
        ("relapse", RELAPSE, Continue, relapse, 0),
        ("return", "returned", Train, back.rounds if returns else 0, back.measure_every),
    ):
        if rounds:
            place = PhaseFolder(folder / stage)
            yield Phase(
                f"{method.label}: {name}", place, strategy, rounds, every, draws + name, last
            )
            last = place if name == "recover" else last


@dataclass(frozen=True)
class Runner:
    federation: Federation
    settings: Settings
    recipe: Recipe
    """The training's, by its own clock."""
    card: ModelCard
    prefix: str = ""
    on_round: Callable[[], None] = lambda: None

    def score(self, parameters: Parameters) -> Scores:
        audit, rules = self.settings.audit, self.settings.federation
        return collect_scores(self.federation, parameters, audit.samples, rules.quorum)

    def _strategy(
        self, phase: Phase, original: Weights, training: Training | None
    ) -> UnlearningStrategy:
        recipe, scope = self.recipe, self.federation.scope
        if training is not None and not phase.strategy.starts_over:
            recipe = recipe.after(training.rounds, phase.rounds)
        plan = Plan(
            recipe=recipe,
            seed=self.federation.setup.seed,
            phase=phase.draws,
            rounds_before=phase.rounds_before,
            excluded=scope.excluded | scope.withheld,
            quorum=self.settings.federation.quorum,
            trainable=self.card.trainable,
            layers=self.card.layers,
            training=training,
        )
        start = ndarrays_to_parameters(phase.start.weights() if phase.start else original)
        options: dict[str, Any] = phase.method.options if phase.method else {}
        return phase.strategy(
            scope.request, plan=plan, initial_parameters=start, original=original, **options
        )

    def run(self, phase: Phase, original: Weights, training: Training | None = None) -> Summary:
        """Run a phase to its end, from its checkpoint if it has one."""
        folder, reporter = phase.folder, self.federation.reporter
        if folder.done:
            return folder.summary()
        strategy = self._strategy(phase, original, training)
        parameters = strategy.initialize_parameters(self.federation.manager())
        assert parameters is not None
        rows: list[Row] = []
        if checkpoint := folder.checkpoint():
            parameters, rows = ndarrays_to_parameters(checkpoint.weights), checkpoint.rows
            strategy.memory = checkpoint.memory
        diverged = None
        for number in range(len(rows) + 1, phase.rounds + 1):
            due = bool(rows and phase.measure_every) and len(rows) % phase.measure_every == 0
            try:
                played = play_round(self.federation, strategy, number, parameters, due)
            except DivergedError as error:
                diverged = str(error)
                reporter.advance(self.prefix + phase.title, phase.rounds - len(rows))
                break
            if rows:
                rows[-1] |= played.before
            parameters, rows = played.parameters, [*rows, played.row]
            folder.write_checkpoint(Checkpoint(views(parameters), strategy.memory, rows))
            reporter.advance(f"{self.prefix}{phase.title} {number}/{phase.rounds}")
            self.on_round()
        if diverged and phase.draws == TRAIN:
            # The last finite weights are wrecked too, so the next try must not resume from them.
            folder.checkpoint_file.unlink(missing_ok=True)
            folder.write_rows([])
            raise DivergedError(
                f"training diverged in round {len(rows) + 1}: {diverged}. "
                "Lower train.rate; a comparison then needs a new --out."
            )
        return self._finish(folder, strategy, parameters, rows, diverged)

    def _finish(
        self,
        folder: PhaseFolder,
        strategy: UnlearningStrategy,
        parameters: Parameters,
        rows: list[Row],
        diverged: str | None,
    ) -> Summary:
        started = time.perf_counter()
        scores = self.score(parameters)
        scoring = time.perf_counter() - started
        if rows:
            rows[-1] |= headline(scores.tallies.values())
        folder.write_rows(rows)
        folder.write_scores(scores)
        self.card.write(folder.model, views(parameters))
        if isinstance(strategy, Train):
            write_arrays(folder.history, strategy.memory)
        training = strategy.plan.training
        summary = Summary(
            rounds=len(rows),
            seconds=sum(row["seconds"] for row in rows),
            audit_seconds=scoring + sum(row["audit_seconds"] for row in rows),
            samples=sum(row.get("samples", 0) for row in rows),
            bytes_sent=sum(row["bytes_sent"] for row in rows),
            bytes_stored=training.bytes_of(strategy.records) if training else 0,
            diverged=diverged,
        )
        folder.finish(summary)
        return summary

    def run_all(self, phases: list[Phase], original: Weights, training: Training) -> None:
        reporter = self.federation.reporter
        for phase in [phase for phase in phases if phase.due]:
            if not phase.due:
                reporter.advance(self.prefix + phase.title, phase.rounds)
            elif (summary := self.run(phase, original, training)).diverged:
                reporter.warn(
                    f"{self.prefix}{phase.title} diverged after round {summary.rounds}: "
                    f"{summary.diverged}"
                )
