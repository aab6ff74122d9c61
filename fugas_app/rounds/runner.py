"""Run a phase: round by round from its checkpoint, and then score and store its model."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from flwr.common import Parameters
from flwr.server.client_manager import ClientManager

from clients.protocol.instructions import MeasureOrder
from clients.protocol.recipe import Recipe
from fugas_app.audit.probes import headline
from fugas_app.errors import absence_error
from fugas_app.federation.members import Federation
from fugas_app.federation.transport import Failure
from fugas_app.rounds.loop import Fits, Replies, labelled_state, play, tell_training_round
from fugas_app.rounds.measuring import canary_doses, collect_scores, tally_in, with_measuring
from fugas_app.rounds.phases import TRAIN, Phase
from fugas_app.rounds.recording import Recorder
from fugas_app.rounds.utility import held_out_error
from fugas_app.settings.keys import Settings
from fugas_app.store.files import sha256_of
from fugas_app.store.phase import Row, Scores, Summary
from fugas_app.store.sum_files import SumFiles
from fugas_app.store.tensors import ModelCard, write_arrays
from strategies.core.base import UnlearningStrategy
from strategies.core.errors import DivergedError
from strategies.core.fedavg import Train
from strategies.core.layout import Layout
from strategies.core.plan import Plan, Training
from strategies.core.quorum import ClientError
from strategies.core.replies import views
from strategies.core.updates import Weights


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

    def held_out_error(self, parameters: Parameters) -> float | None:
        """Ask the retained clients for a model's error, if they hold any data out."""
        quorum = self.settings.federation.quorum
        scores = collect_scores(self.federation, parameters, MeasureOrder(), quorum, retained=True)
        return held_out_error(scores.tallies.values())

    def gather(self, number: int, parameters: Parameters) -> ClientManager:
        """Find the clients that can take part in this round."""
        self.federation.readmit()
        return self.federation.manager()

    def fit(
        self, strategy: UnlearningStrategy, fits: Fits, parameters: Parameters, measure: bool
    ) -> Replies:
        """Have the clients do their tasks. With `measure`, they also measure `parameters`."""
        federation, replies = self.federation, Replies()
        tell_training_round(strategy, fits)
        sampled = strategy.round_recipe().clients_per_round is not None
        wanted = [
            member
            for member in federation.members.values()
            if (member.profile.forget or not sampled) and (member.profile.keep or not self.frugal)
        ]
        calls = with_measuring(fits, parameters, wanted) if measure else list(fits)
        answers = federation.ask(calls)
        for (member, _), answer in zip(fits, answers, strict=False):
            if isinstance(answer, Failure):
                replies.failures.append(ClientError(member.client, answer.reason))
            else:
                replies.results.append((member, answer))
        if federation.needs_everyone and replies.failures:
            raise absence_error({failure.client: str(failure) for failure in replies.failures})
        read = (tally_in(federation, call[0], a) for call, a in zip(calls, answers, strict=True))
        tallies = [tally for tally in read if tally is not None]
        replies.notes = canary_doses(federation, replies.results)
        replies.notes["clients"] = sorted({member.client for member, _ in replies.results})
        replies.measuring = sum(tally.seconds for tally in tallies)
        replies.before = headline(tallies) if measure else {}
        return replies

    def _strategy(
        self, phase: Phase, original: Weights, training: Training | None, sums: SumFiles | None
    ) -> UnlearningStrategy:
        scope = self.federation.scope
        plan = Plan(
            recipe=self.recipe,
            seed=self.federation.setup.seed,
            excluded=scope.excluded | scope.withheld,
            quorum=1 if self.federation.needs_everyone else self.settings.federation.quorum,
            trainable=self.card.trainable,
            layers=self.card.layers,
            transposed=self.card.transposed,
            training=training,
            sums=sums,
        )
        start = phase.start.weights() if phase.start else original
        return phase.begin(scope.request, plan, start, original)

    def run(self, phase: Phase, original: Weights, training: Training | None = None) -> Summary:
        """Run a phase to its end, from its checkpoint if it has one."""
        folder, reporter = phase.folder, self.federation.reporter
        if folder.done:
            return folder.summary()
        layout = Layout(self.card.trainable)
        recorder = Recorder(phase, self.federation, self.settings, layout, training)
        sums = recorder.open(original)
        strategy = self._strategy(phase, original, training, sums)
        titled = replace(phase, title=self.prefix + phase.title)
        parameters, rows, diverged = play(strategy, self, titled, reporter, sums, self.on_round)
        if rows and rows[0].get("device") == "cpu" and phase.draws == TRAIN:
            self._warn_of_idle_gpu()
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
            recorder.close(strategy, views(parameters))
        summary = self._finish(phase, strategy, parameters, rows, diverged, sums)
        if sums is not None:
            sums.commit(len(rows))
        return summary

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
            write_arrays(folder.server_state, labelled_state(strategy))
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
