"""Make a request's new model in a user's app: by `fugas-undo`, `fast-retrain`, or a replay."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
from flwr.common import ndarrays_to_parameters

from clients.protocol.instructions import MOST_SAMPLES
from clients.protocol.recipe import Recipe
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.app_sites import AppSites, PairedStateError, require_whole_round
from fugas_app.forgettable.arrays import Arrays
from fugas_app.forgettable.hooked_start import HookedStart, StartArguments
from fugas_app.forgettable.recorded_phase import RecordedPhase
from fugas_app.forgettable.training import as_trained, finished_rows
from fugas_app.pipeline.choice import retained_counts
from fugas_app.rounds.loop import Played, play
from fugas_app.rounds.phases import Phase
from fugas_app.store.integrity import current_phase
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import RELAPSE, STAGES, PhaseFolder, Row
from strategies import RETRAIN, FastRetrain, FugasUndo
from strategies.core.base import UnlearningStrategy
from strategies.core.fedavg import Continue
from strategies.core.plan import Goal, Plan, Training

S = TypeVar("S", bound=UnlearningStrategy)


class AppMethods:
    """Runs our strategies on the app's sites, and leaves the finished model in `folder`."""

    def __init__(self, app: AppRun, arguments: StartArguments, request: LedgerRequest) -> None:
        self._app, self._given, self._request = app, arguments, request
        self._arguments = as_trained(arguments, app)
        self._trained = rounds_trained(app.out, app.manifest)
        self.folder, self._fast_stages, self._relapse = (
            PhaseFolder(app.out / request.folder / name) for name in (STAGES[0], "stages", RELAPSE)
        )

    def discard(self) -> None:
        """Delete what an interrupted attempt has left."""
        self._fast_stages.discard()
        self.folder.discard()

    def _strategy(self, kind: type[S], sites: AppSites, training: Training, **options: Any) -> S:
        decays = [row["decay"] for row in finished_rows(self._app) if "decay" in row]
        plan = Plan(
            # A site's round counts as one step, which decays the weights as training's did.
            recipe=Recipe(rate=1, weight_decay=max([0, *decays[-1:]]), batch_size=MOST_SAMPLES),
            excluded=self._app.manifest.requested(),
            trainable=sites.trainable,
            layers=sites.layers,
            transposed=tuple(sites.layers[place] for place in self._app.summed.transposed()),
            training=training,
            sums=options.pop("sums", None),
        )
        first = ndarrays_to_parameters(sites.start)
        return kind(self._request.removal, plan=plan, initial_parameters=first, **options)

    def _play(
        self, strategy: UnlearningStrategy, sites: AppSites, folder: PhaseFolder, rounds: int
    ) -> Played:
        phase = Phase(folder.path.name, folder, type(strategy), rounds, 0, "")
        return play(strategy, sites, phase, self._app.reporter, cast(Any, strategy.plan.sums))

    def undo(self) -> None:
        """Take the leavers' sums back, and repair. It is short, so after a kill it begins again."""
        app, leaving = self._app, self._request.removal
        parent = current_phase(app.out, app.manifest)
        phase = RecordedPhase(app, self.folder, app.current())
        phase.begin(parent, without=leaving.clients)
        sites = AppSites(app, self._arguments, phase.arrays)
        first = sites.weights(app.initial())
        training = Training(first, self._trained, sums=parent.sums(cached=False) or {})
        undo = self._strategy(FugasUndo, sites, training, sums=phase.sums)
        played = self._play(undo, sites, self.folder, undo.rounds(0))
        phase.arrays, phase.rows = sites.arrays(played.parameters), played.rows
        if undo.contributions is not None:
            kept = retained_counts(app.manifest, leaving)
            undo.contributions.balance(app.summed.vector(phase.arrays), kept)
        phase.finish(undo.receipt_account(), undo.undone_clients(), played.diverged)

    def trained_on(self, arrays: Arrays, rounds: int) -> Arrays:
        """The model after a few more rounds, in which data that was only hidden would return."""
        sites = AppSites(self._app, self._arguments, arrays)
        strategy = self._strategy(Continue, sites, Training([], self._trained))
        self._relapse.discard()
        played = self._play(strategy, sites, self._relapse, rounds)
        self._relapse.discard()
        return sites.arrays(played.parameters)

    def retrain(
        self, first: Arrays, goal: Goal | None, error_of: Callable[[Arrays], float | None]
    ) -> None:
        """Train from the arrays `first`, or go on from where an interrupted attempt stopped."""
        summed = self._app.summed
        # Our step needs a model of floats that keeps its shape, which trees, for one, do not.
        can_step = summed.shapes and not summed.mismatch(self._app.current())
        # Under differential privacy it would lengthen the noise, and a replay may follow it.
        is_plain = self._request.method.name == RETRAIN or not can_step or self._app.is_noised()
        if self.folder.done:  # It was killed during the audit.
            self._app.use_own_state(self._request, anew=False)
        elif is_plain:
            self._replay(first, [])
        else:
            is_begun = self._fast_stages.checkpoint_file.exists()
            self._app.use_own_state(self._request, anew=not is_begun)
            self._fast_retrain(AppSites(self._app, self._arguments, first, error_of), first, goal)
        self._fast_stages.discard()

    def _fast_retrain(self, sites: AppSites, first: Arrays, goal: Goal | None) -> None:
        training = Training(sites.start, self._trained, goal=goal)
        # How long a site trains in a round is the app's own affair.
        strategy = self._strategy(FastRetrain, sites, training, server_only=True)
        rounds = sum(stage.rounds for stage in strategy.stages([1]) if stage.recipe)
        with suppress(PairedStateError):
            played = self._play(strategy, sites, self._fast_stages, rounds)
        if not strategy.is_finished():  # Its last stage is the training, which the app must redo.
            self._replay(first, self._fast_stages.rows())
            return
        phase = RecordedPhase(self._app, self.folder, sites.arrays(played.parameters))
        phase.rows = played.rows
        phase.finish(strategy.receipt_account())

    def _replay(self, first: Arrays, tried: list[Row]) -> None:
        """Redo each training by the app's own `start`, after the rounds that were `tried`."""
        app, phase = self._app, RecordedPhase(self._app, self.folder, first, first)
        if (state := phase.resume()) is None:
            phase.begin(None)
        app.use_own_state(self._request, anew=state is None)

        def check(row: Row, has_model: bool) -> None:
            require_whole_round(has_model, row.get("missing", {}))
            row["round"] = len(tried) + len(phase.rows)

        for place, training in enumerate(app.manifest.trainings):
            end = training.rounds_before + PhaseFolder(app.out / training.folder).summary().rounds
            if len(phase.rows) >= end:
                continue
            begin = 0 if training.goes_on else training.rounds_before
            arguments, done = as_trained(self._given, app, place), phase.rows[begin:]
            app.reset_strategy(phase.arrays, first)
            start = HookedStart(phase, arguments, done, (state or {}) if done else {}, check)
            start.run(end - begin)
            state = start.noted_state()
        name = type(app.strategy).__name__
        account = [f"The training was replayed in full with {name}, for {len(phase.rows)} rounds."]
        if tried:
            account.append(f"Before that, {len(tried)} faster rounds had fallen short.")
        finite = (name for name, array in app.current().items() if np.isfinite(array).all())
        is_sound = all(np.isfinite(phase.arrays.get(name, 0)).all() for name in finite)
        phase.rows = [*tried, *phase.rows]
        diverged = None if is_sound else "the new weights hold NaN or infinity"
        phase.finish(account, diverged=diverged, replayed=True)
