"""Run a phase: round by round from its checkpoint, and then score and store its model."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.common import Parameters, ndarrays_to_parameters

from clients.protocol.instructions import MeasureOrder
from clients.protocol.recipe import Recipe
from fugas_app.audit.probes import headline
from fugas_app.federation.members import Federation
from fugas_app.rounds.loop import play_round
from fugas_app.rounds.measuring import collect_scores
from fugas_app.rounds.phases import TRAIN, Phase
from fugas_app.rounds.recording import Recorder
from fugas_app.rounds.utility import held_out_error
from fugas_app.settings.keys import Settings
from fugas_app.store.files import digest_of, sha256_of
from fugas_app.store.phase import Checkpoint, Row, Scores, Summary
from fugas_app.store.sum_files import SumFiles
from fugas_app.store.tensors import ModelCard, read_arrays, write_arrays
from strategies.core.base import UnlearningStrategy
from strategies.core.errors import DivergedError
from strategies.core.fedavg import Train
from strategies.core.layout import Layout
from strategies.core.plan import Plan, Training
from strategies.core.replies import views
from strategies.core.updates import Vector, Weights

_BARRED = "barred"


def has_gpu() -> bool:
    """Whether torch finds a GPU on this machine."""
    import torch

    return torch.cuda.is_available()


@dataclass(frozen=True)
class Runner:
    """Runs phases on one federation, and stores each with its checkpoints and scores."""

    federation: Federation
    settings: Settings
    recipe: Recipe
    """The training's recipe, with its rounds counted from the training's start."""
    card: ModelCard
    prefix: str = ""
    on_round: Callable[[], None] = lambda: None
    frugal: bool = False
    """If true, a leaving client is measured only at the end of a phase, which saves messages."""
    continuations: int = 0
    """How many texts to forget a language model continues at the end of a phase, for a report."""

    def score(self, parameters: Parameters, forecast: bool = False) -> Scores:
        """Ask the clients how this model does, for the audit."""
        audit, rules = self.settings.audit, self.settings.federation
        order = MeasureOrder(
            scores=audit.samples, final=True, forecast=forecast, continuations=self.continuations
        )
        return collect_scores(self.federation, parameters, order, rules.quorum)

    def _held_out_error(self, parameters: Parameters) -> float | None:
        quorum = self.settings.federation.quorum
        scores = collect_scores(self.federation, parameters, MeasureOrder(), quorum, retained=True)
        return held_out_error(scores.tallies.values())

    def _strategy(
        self, phase: Phase, original: Weights, training: Training | None, sums: SumFiles | None
    ) -> UnlearningStrategy:
        recipe, scope = self.recipe, self.federation.scope
        if training is not None and not phase.strategy.starts_over:
            recipe = recipe.after(training.rounds, phase.rounds)
        if phase.method and training:
            paced = phase.method.pace.applied
            recipes = {first: paced(earlier) for first, earlier in training.recipes.items()}
            recipe, training = paced(recipe), replace(training, recipes=recipes)
        plan = Plan(
            recipe=recipe,
            seed=self.federation.setup.seed,
            phase=phase.draws,
            rounds_before=phase.rounds_before,
            excluded=scope.excluded | scope.withheld,
            quorum=self.settings.federation.quorum,
            trainable=self.card.trainable,
            layers=self.card.layers,
            transposed=self.card.transposed,
            training=training,
            sums=sums,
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
        layout = Layout(self.card.trainable)
        recorder = Recorder(phase, self.federation, self.settings, layout, training)
        sums = recorder.open(original)
        strategy = self._strategy(phase, original, training, sums)
        parameters = strategy.initialize_parameters(self.federation.manager())
        assert parameters is not None
        rows: list[Row] = []
        if checkpoint := folder.checkpoint():
            parameters, rows = ndarrays_to_parameters(checkpoint.weights), checkpoint.rows
            strategy.memory = checkpoint.memory
            strategy.server_state = self._usable(checkpoint.server_state)
        elif phase.resumable and phase.parent and phase.parent.server_state.exists():
            strategy.server_state = self._usable(read_arrays(phase.parent.server_state)[0])
        diverged = None
        for number in range(len(rows) + 1, phase.rounds + 1):
            if strategy.is_finished():
                reporter.advance(self.prefix + phase.title, phase.rounds - len(rows))
                break
            due = bool(rows and phase.measure_every) and len(rows) % phase.measure_every == 0
            try:
                played = play_round(self.federation, strategy, number, parameters, due, self.frugal)
            except DivergedError as error:
                diverged = str(error)
                reporter.advance(self.prefix + phase.title, phase.rounds - len(rows))
                break
            if rows:
                rows[-1] |= played.before
            if not rows and played.row.get("device") == "cpu" and phase.draws == TRAIN:
                self._warn_of_idle_gpu()
            parameters, rows = played.parameters, [*rows, played.row]
            if strategy.wants_score():
                strategy.take_score(self._held_out_error(parameters))
            summed = sums.names() if sums else ()
            memory, state = strategy.memory, self._labelled(strategy.server_state)
            folder.write_checkpoint(
                Checkpoint(views(parameters), memory, rows, phase.inputs, summed, state)
            )
            if sums is not None:
                sums.commit(len(rows))
            most = min(strategy.rounds(phase.rounds), phase.rounds)  # A method may know better now.
            reporter.advance(f"{self.prefix}{phase.title} {number}/{max(most, number)}")
            self.on_round()
        if diverged and phase.draws == TRAIN:
            # The last finite weights are wrecked too, so the next try must not resume from them.
            folder.checkpoint_file.unlink(missing_ok=True)
            folder.write_rows([])
            boosted = self.settings.backdoor.boost > 1
            culprits = "train.rate or backdoor.boost" if boosted else "train.rate"
            if self.recipe.server != "fedavg":
                culprits += " or train.server-rate"
            raise DivergedError(
                f"training diverged in round {len(rows) + 1}: {diverged}. "
                f"Lower {culprits}; a comparison then needs a new --out."
            )
        if sums is not None:
            recorder.close(sums, strategy, views(parameters))
        summary = self._finish(phase, strategy, parameters, rows, diverged, sums)
        if sums is not None:
            sums.commit(len(rows))
        return summary

    def _barred_digest(self) -> Vector:
        barred = digest_of(self.federation.scope.barred.model_dump(mode="json"))
        return np.frombuffer(barred.encode(), np.uint8)

    def _labelled(self, state: dict[str, Vector]) -> dict[str, Vector]:
        """The server optimizer's state, with a note of the data that it was built without."""
        return state | {_BARRED: self._barred_digest()} if state else {}

    def _usable(self, state: dict[str, Vector]) -> dict[str, Vector]:
        """After a new request the state starts afresh, or its momentum would add that data."""
        return state if np.array_equal(state.pop(_BARRED, ()), self._barred_digest()) else {}

    def _warn_of_idle_gpu(self) -> None:
        if self.federation.partitions and self.settings.device == "auto" and has_gpu():
            self.federation.reporter.warn(
                "this machine has a GPU, but the clients train on the CPU, since Ray gave them no "
                "share. Add client-resources-num-gpus=0.125 to --federation-config, or set gpus."
            )

    def _finish(
        self,
        phase: Phase,
        strategy: UnlearningStrategy,
        parameters: Parameters,
        rows: list[Row],
        diverged: str | None,
        sums: SumFiles | None,
    ) -> Summary:
        folder, started = phase.folder, time.perf_counter()
        scores = self.score(parameters, phase.forecast)
        scoring = time.perf_counter() - started
        if rows:
            rows[-1] |= headline(scores.tallies.values())
        folder.write_rows(rows)
        folder.write_scores(scores)
        self.card.write(folder.model, views(parameters))
        if isinstance(strategy, Train):
            write_arrays(folder.history, strategy.memory)
        if phase.resumable and strategy.server_state:
            write_arrays(folder.server_state, self._labelled(strategy.server_state))
        training = strategy.plan.training
        summary = Summary(
            rounds=len(rows),
            seconds=sum(row["seconds"] for row in rows),
            audit_seconds=scoring + sum(row["audit_seconds"] for row in rows),
            samples=sum(row.get("samples", 0) for row in rows),
            bytes_sent=sum(row["bytes_sent"] for row in rows),
            bytes_stored=training.bytes_of(strategy.needs_records) if training else 0,
            diverged=diverged,
            account=tuple(strategy.receipt_account()),
            summed=tuple(sums.names()) if sums else (),
            sha256=sha256_of(folder.model),
            inputs=phase.inputs,
            told_poison=any("told_poison" in row for row in rows),
            undone=tuple(strategy.undone_clients()),
            replayed=strategy.replayed_training(),
        )
        folder.finish(summary)
        return summary

    def run_all(self, phases: list[Phase], original: Weights, training: Training) -> None:
        """Run the unfinished phases in turn. None starts from a model that has diverged."""
        reporter = self.federation.reporter
        for phase in [phase for phase in phases if phase.due]:
            if not phase.due:
                reporter.advance(self.prefix + phase.title, phase.rounds)
            elif (summary := self.run(phase, original, training)).diverged:
                reporter.warn(
                    f"{self.prefix}{phase.title} diverged after round {summary.rounds}: "
                    f"{summary.diverged}"
                )
