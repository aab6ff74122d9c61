"""The pipeline's backend for a user's own app."""

from collections.abc import Iterator
from dataclasses import replace
from time import monotonic, sleep
from typing import Any

import numpy as np
from flwr.common import ndarrays_to_parameters

from clients.protocol.instructions import Profile, Removal
from fugas_app.audit.comparison_audit import ORIGINAL, cost
from fugas_app.audit.doubts import on_the_word
from fugas_app.audit.findings import Finding, finding
from fugas_app.errors import RunError, absence_error
from fugas_app.forgettable.app_audit import AppAudit, Reading
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.app_sites import WITHOUT, AppSites, require_whole_round
from fugas_app.forgettable.arrays import Arrays, are_equal, read_named
from fugas_app.forgettable.hooked_start import HookedStart, StartArguments
from fugas_app.forgettable.recorded_phase import RecordedPhase
from fugas_app.forgettable.training import stored_configs
from fugas_app.pipeline.choice import retained_counts
from fugas_app.pipeline.run import Outcome, Run
from fugas_app.rounds.loop import Played, play
from fugas_app.rounds.phases import Phase
from fugas_app.rounds.utility import goal_for, held_out_error, note_utility
from fugas_app.store.files import digest_of, sha256_of
from fugas_app.store.integrity import checked, current_phase
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest_entries import FORGOTTEN, LedgerRequest
from fugas_app.store.phase import INITIAL, RELAPSE, STAGES, PhaseFolder, Row
from fugas_app.store.sum_files import SumFiles
from strategies import RETRAIN
from strategies.core.base import UnlearningStrategy
from strategies.core.fedavg import Continue
from strategies.core.plan import Plan, Training
from strategies.fast_retrain import FastRetrain
from strategies.fugas_undo import FugasUndo

_FAST_STAGES = "stages"
"""In a request's folder, while it runs: the checkpoint of `fast-retrain`."""


class AppBackend:
    """Runs a request's method on the app's sites. `clean_arrays` replace the run's first ones."""

    _audit: AppAudit

    def __init__(
        self, app: AppRun, arguments: StartArguments, clean_arrays: Arrays | None, run: Run
    ) -> None:
        self._app, self._run, self._clean_arrays = app, run, clean_arrays
        app.manifest, app.without = run.manifest, run.job.without
        last = run.manifest.trainings[-1]
        self._trained = rounds_trained(run.out, run.manifest)
        self._last_round = max(self._trained - (0 if last.goes_on else last.rounds_before), 1)
        configs = stored_configs(run.out, last)
        self._arguments = replace(
            arguments, train_config=configs["train"], evaluate_config=configs["evaluate"]
        )

    def connect(self) -> None:
        """A request is for whole sites, so there is no list to read."""

    def first_weights(self) -> Finding:
        """Only the user can say that the app's arrays never saw the sites' data."""
        if self._clean_arrays is not None:
            return finding("pretrained")
        return on_the_word(
            self._run.manifest.settings, "clean=True, or pass others as clean_arrays="
        )

    def prepare(self, request: LedgerRequest) -> None:
        """Wait for the sites that stay. A retraining needs them all."""
        app, wait = self._app, self._run.job.settings.federation.wait
        app.require_strategy_free_of(app.manifest.requested().clients)
        if self._clean_arrays is not None:
            app.require_same_model(self._clean_arrays, "clean_arrays are of")
        staying = {site for site, record in app.manifest.clients.items() if record.classes}
        staying, deadline = staying - set(app.barred()), monotonic() + wait
        while (absent := staying - set(app.grid.connected().values())) and monotonic() < deadline:
            sleep(0.3)
        if absent and request.clean:
            raise absence_error(dict.fromkeys(sorted(absent), "it is not connected"), WITHOUT)
        if not app.grid.get_node_ids():
            raise RunError(f"no remaining site connected within {wait:g} s.")

    @property
    def _profiles(self) -> list[Profile]:
        barred, records = self._app.barred(), self._app.manifest.clients.items()
        return [
            Profile(client=site, **{"forget" if site in barred else "keep": record.classes})
            for site, record in records
        ]

    def _sites(self, start: Arrays, anew: bool) -> AppSites:
        def error_of(arrays: Arrays) -> float | None:
            return held_out_error(
                self._audit.tallies(Reading(self._audit.evaluated(arrays))).values()
            )

        return AppSites(self._app, self._arguments, start, error_of, anew, self._last_round)

    def _strategy(
        self,
        kind: type[UnlearningStrategy],
        sites: AppSites,
        start: Arrays,
        training: Training,
        sums: SumFiles | None = None,
        **options: Any,
    ) -> Any:
        transposed = tuple(sites.layers[place] for place in self._app.summed.transposed())
        plan = Plan(
            excluded=self._app.manifest.requested(),
            trainable=sites.trainable,
            layers=sites.layers,
            transposed=transposed,
            training=training,
            sums=sums,
        )
        first = ndarrays_to_parameters(sites.weights(start))
        return kind(self._run.removal, plan=plan, initial_parameters=first, **options)

    def _play(
        self,
        strategy: UnlearningStrategy,
        sites: AppSites,
        folder: PhaseFolder,
        rounds: int,
        **how: Any,
    ) -> Played:
        phase = Phase(folder.path.name, folder, type(strategy), rounds, 0, "", **how)
        if not folder.made_from(phase.inputs or ""):
            folder.discard()
        return play(strategy, sites, phase, self._run.reporter, strategy.plan.sums)  # type: ignore[arg-type]

    def _undo(self, request: LedgerRequest, folder: PhaseFolder) -> None:
        app, parent = self._app, current_phase(self._run.out, self._run.manifest)
        phase, sites = (
            RecordedPhase(app, folder, app.current()),
            self._sites(app.current(), anew=False),
        )
        phase.begin(parent, without=request.removal.clients)
        first = sites.weights(app.initial())
        training = Training(first, self._trained, sums=parent.sums(cached=False) or {})
        undo = self._strategy(FugasUndo, sites, phase.arrays, training, phase.sums)
        played = self._play(undo, sites, folder, undo.rounds(0))
        phase.arrays, phase.rows = sites.arrays(played.parameters), played.rows
        undo.contributions.balance(
            app.summed.vector(phase.arrays), retained_counts(app.manifest, request.removal)
        )
        phase.finish(undo.receipt_account(), undo.undone_clients(), played.diverged)

    def _trained_on(self, request: LedgerRequest, arrays: Arrays) -> Arrays:
        """The model after a few more rounds, in which data that was only hidden would return."""
        sites, folder = (
            self._sites(arrays, anew=False),
            PhaseFolder(self._run.out / request.folder / RELAPSE),
        )
        folder.discard()
        strategy = self._strategy(Continue, sites, arrays, Training([], self._trained))
        played = self._play(strategy, sites, folder, self._run.job.settings.audit.relapse_rounds)
        folder.discard()
        return sites.arrays(played.parameters)

    def _replay(self, folder: PhaseFolder, first: Arrays) -> RecordedPhase:
        """Redo each training by the app's own `start`, from the checkpoint in `folder` if any."""
        app, phase = self._app, RecordedPhase(self._app, folder, first, first)
        if (state := phase.resume()) is None:
            phase.begin(None)

        def check(row: Row, has_model: bool) -> None:
            require_whole_round(has_model, row.get("missing", {}))
            row["round"] = len(phase.rows)

        for training in app.manifest.trainings:
            end = training.rounds_before + PhaseFolder(app.out / training.folder).summary().rounds
            if len(phase.rows) >= end:
                continue
            begin, configs = (
                0 if training.goes_on else training.rounds_before,
                stored_configs(app.out, training),
            )
            own = replace(
                self._arguments, train_config=configs["train"], evaluate_config=configs["evaluate"]
            )
            done = phase.rows[begin:]
            app.reset_strategy()
            start = HookedStart(phase, own, done, (state or {}) if done else {}, check)
            start.run(end - begin)
            state = start.state()
        return phase

    def _first_arrays(self, request: LedgerRequest, folder: PhaseFolder) -> Arrays:
        """Store the user's `clean_arrays`. Rounds that began from any others cannot be kept."""
        file, given = self._run.out / request.folder / INITIAL, self._clean_arrays
        stored = read_named(file) if file.exists() else None
        if (stored is None) != (given is None) or (
            stored and given and not are_equal(stored, given)
        ):
            folder.discard()
            file.unlink(missing_ok=True)
        if given is not None and not file.exists():
            self._app.summed.write(file, given)
        return self._clean_arrays or self._app.initial()

    def _retrain(self, request: LedgerRequest, folder: PhaseFolder, first: Arrays) -> None:
        app, manifest, fast = (
            self._app,
            self._run.manifest,
            PhaseFolder(folder.path.with_name(_FAST_STAGES)),
        )
        rows: list[Row] = []
        # Our step needs a model of floats that keeps its shape, which trees, for one, do not.
        is_fixed = app.summed.shapes and not app.summed.mismatch(app.current())
        if request.method.name != RETRAIN and is_fixed:
            sites, barred = self._sites(first, anew=True), Removal(clients=tuple(app.barred()))
            goal = goal_for(
                manifest, self._audit.tallies(self._audit.before), barred, self._profiles
            )
            training = Training(sites.weights(first), self._trained, goal=goal)
            strategy: FastRetrain = self._strategy(FastRetrain, sites, first, training)
            rounds = sum(stage.rounds for stage in strategy.stages([1])[:-1])
            origin = manifest.start_file(app.out, INITIAL, request)
            played = self._play(strategy, sites, fast, rounds, inputs=digest_of(sha256_of(origin)))
            rows = played.rows
            if strategy.is_finished():
                phase = RecordedPhase(app, folder, sites.arrays(played.parameters))
                phase.rows = rows
                phase.finish(strategy.receipt_account())
                return
        phase = self._replay(folder, first)
        name, is_finite = type(app.strategy).__name__, self._is_finite(phase.arrays)
        account = [f"The training was replayed in full with {name}, for {len(phase.rows)} rounds."]
        phase.rows = [*rows, *phase.rows]
        phase.finish(
            account,
            diverged=None if is_finite else "the new weights hold NaN or infinity",
            replayed=True,
        )

    def _is_finite(self, arrays: Arrays) -> bool:
        finite = (name for name, array in self._app.current().items() if np.isfinite(array).all())
        return all(np.isfinite(arrays.get(name, 0)).all() for name in finite)

    def _findings(self, request: LedgerRequest) -> Iterator[Finding]:
        app = self._app
        if request.clean and request.earlier_attempts and (names := app.uncleared()):
            yield finding("uncleared-state", names=names)
        if not request.clean and (others := app.current().keys() - app.summed.shapes.keys()):
            yield finding("running-statistics", names=sorted(others)[:3])
        yield finding("app-state")

    def attempt(self, request: LedgerRequest) -> Outcome:
        """Make the new model, and read it with the app's evaluate handlers and audit hooks."""
        app, most_drop = self._app, self._run.job.settings.audit.max_accuracy_drop
        folder = PhaseFolder(app.out / request.folder / STAGES[0])
        app.reset_strategy()
        self._audit = audit = AppAudit(
            app, self._arguments, request.removal.clients, self._last_round
        )
        if request.clean:
            first = self._first_arrays(request, folder)
            if not folder.done:  # Or else it was killed during the audit.
                self._retrain(request, folder, first)
            PhaseFolder(folder.path.with_name(_FAST_STAGES)).discard()
        else:
            self._undo(request, folder)
        arrays, summary = RecordedPhase.finished(app, folder).arrays, folder.summary()
        after = Reading({}) if summary.diverged else audit.read(arrays)
        harm, relapsed = audit.harm(after, most_drop), None
        if not (request.clean or harm) and audit.verdict(after).word == FORGOTTEN:
            relapsed = audit.read(self._trained_on(request, arrays), evaluate=False)
        rows = [
            {"stage": ORIGINAL}
            | audit.figures(audit.before, after)
            | audit.verdict(audit.before).row(),
            {"stage": STAGES[0]} | audit.figures(after, audit.before, relapsed) | cost([summary]),
        ]
        rows[1] |= audit.verdict(after, relapsed).row()
        self._tallies = audit.tallies(after) if summary.replayed and not request.without else None
        records = (app.manifest.clients[site] for site in request.removal.clients)
        return Outcome(
            {STAGES[0]: folder},
            rows,
            samples=sum(sum(record.classes.values()) for record in records),
            account=list(summary.account),
            findings=list(self._findings(request)),
            blind_spots=list(audit.blind_spots(after)),
            harm=harm,
            is_measured=bool(audit.tallies(after) and audit.tallies(audit.before)),
            trace=audit.planted_trace(after),
        )

    def adopt(self, request: LedgerRequest) -> None:
        """Note the new first arrays, and what a retraining has made of the sites' traces."""
        app, manifest = self._app, self._run.manifest
        if (first := app.out / request.folder / INITIAL).exists():
            checked(app.out, manifest, first)
            manifest.settings = manifest.settings.model_copy(update={"public_weights": True})
        if request.clean:
            app.note_retraining()
        if manifest.utility is None:  # So that a later retraining aims at the training's model.
            goal_for(manifest, self._audit.tallies(self._audit.before), Removal(), self._profiles)
        note_utility(manifest, self._tallies, self._profiles)
        app.reset_strategy()
