"""The pipeline's backend for a user's own app."""

import math
from collections.abc import Iterator
from statistics import fmean

from clients.common.errors import InputError
from clients.protocol.instructions import Profile, Removal, Tally
from fugas_app.audit.comparison_audit import ORIGINAL, cost
from fugas_app.audit.doubts import on_the_word
from fugas_app.audit.findings import Finding, finding
from fugas_app.audit.verdict import Verdict
from fugas_app.forgettable.app_audit import AppAudit, Reading, evaluated, keep_scores
from fugas_app.forgettable.app_methods import AppMethods
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays, SummedArrays, are_equal, read_named
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.recorded_phase import RecordedPhase
from fugas_app.forgettable.training import as_trained
from fugas_app.pipeline.choice import choose_method
from fugas_app.pipeline.run import Outcome, Run
from fugas_app.rounds.utility import goal_for, held_out_error, note_utility
from fugas_app.store.manifest_entries import DAMAGED, FORGOTTEN, LedgerRequest
from fugas_app.store.phase import INITIAL, STAGES, Row
from strategies import RETRAININGS


class AppBackend:
    """Has a request's model made and audited. `clean_arrays` replace the run's first ones."""

    _audit: AppAudit
    _is_scored = False

    def __init__(
        self, app: AppRun, arguments: StartArguments, clean_arrays: Arrays | None, run: Run
    ) -> None:
        self._app, self._run, self._clean_arrays = app, run, clean_arrays
        app.manifest = run.manifest
        self._given, self._arguments = arguments, as_trained(arguments, app)
        self._replayed: dict[str, Tally] | None = None
        """The new model's held-out score, if that model is a training's in full."""

    def connect(self) -> None:
        """The sites have looked up any people already, so that a mistake is never recorded."""

    def first_weights(self) -> Finding:
        """Only the user can say that the app's arrays never saw the sites' data."""
        if self._clean_arrays is not None and choose_method(self._run).method.name in RETRAININGS:
            return finding("pretrained")
        way = "clean=True, or pass others as clean_arrays="
        return on_the_word(self._run.manifest.settings, way)

    def prepare(self, request: LedgerRequest) -> None:
        """Refuse what could bring the data back, and wait for the sites that stay."""
        app, given = self._app, self._clean_arrays
        if given is not None:
            app.require_same_model(given, "clean_arrays are of")
            if app.summed.shapes and app.has_trained(given):
                raise InputError("clean_arrays are a model of this run. Pass newly drawn arrays.")
        first = (given or app.initial()) if request.clean else None
        app.require_strategy_free_of({*app.manifest.requested().clients, *request.holders}, first)
        app.begin_attempt(request, self._run.job.settings.federation.wait)

    def _profiles(self) -> list[Profile]:
        """Count the samples of the sites that are in the current model, as kept or as left out."""
        barred, gone = self._app.barred(), self._run.manifest.forgotten().clients
        counts = {s: r.classes for s, r in self._run.manifest.clients.items() if s not in gone}
        # Nobody has told us how many samples a site brought to a model that was trained without us.
        known = [n for classes in counts.values() for n in classes.values() if n] or [1]
        usual = round(fmean(known))
        return [
            Profile(
                client=site,
                **{"forget" if site in barred else "keep": {c: n or usual for c, n in own.items()}},
            )
            for site, own in counts.items()
        ]

    def _error_of(self, arrays: Arrays) -> float | None:
        """A model's held-out error, at the very sites whose score is the goal."""
        goal, is_first, self._is_scored = self._run.manifest.utility, not self._is_scored, True
        if is_first and self._audit.lacked_state():  # The goal may be far too easy.
            return math.inf
        tallies = self._audit.tallies(Reading(evaluated(self._app, self._arguments, arrays)))
        return held_out_error([t for site, t in tallies.items() if goal and site in goal.tallies])

    def _first_arrays(self, request: LedgerRequest, methods: AppMethods) -> Arrays:
        """Store the user's `clean_arrays`. Rounds that began from any others cannot be kept."""
        app, given = self._app, self._clean_arrays
        file = app.out / request.folder / INITIAL
        old = read_named(file) if file.exists() else app.initial()
        first = app.initial() if given is None else given
        app.summed = SummedArrays.of(first)
        if is_other := not are_equal(old, first):
            methods.discard()
        app.replace_old_arrays(first, drops_state=is_other)
        if given is None:
            file.unlink(missing_ok=True)
        else:
            app.summed.write(file, given)
        return first

    def _findings(self, request: LedgerRequest, rows: list[Row]) -> Iterator[Finding]:
        app = self._app
        if request.clean and request.earlier_attempts and (names := app.uncleared()):
            yield finding("uncleared-state", names=names)
        if not request.clean and (others := app.current().keys() - app.summed.shapes.keys()):
            yield finding("running-statistics", names=sorted(others)[:3])
        if app.is_imported() and request.before == app.manifest.trainings[0].folder:
            yield finding("trained-unseen", clients=app.trained_sites() - set(app.barred()))
        if request.clean and self._audit.lacked_state():
            yield finding("state-lost")
        if app.is_noised():
            yield finding("privacy-budget", count=sum("clients" in row for row in rows))
        if app.manifest.outstanding().people:
            yield finding("own-filter")
        yield finding("app-state")

    def attempt(self, request: LedgerRequest) -> Outcome:
        """Make the new model, and read it with the app's evaluate handlers and audit hooks."""
        app, manifest = self._app, self._run.manifest
        app.reset_strategy(app.current())
        self._audit = audit = AppAudit(app, self._arguments, request.unlearned.clients)
        # The training's own model is scored while it is there, since later requests aim at it too.
        if manifest.current == manifest.trainings[-1].folder:
            manifest.utility = None
        barred = Removal(clients=tuple(app.barred()))
        goal = goal_for(manifest, audit.tallies(audit.before), barred, self._profiles())
        methods = AppMethods(app, self._given, request)
        if request.clean:
            methods.retrain(self._first_arrays(request, methods), goal, self._error_of)
        else:
            methods.undo()
        return self._audited(request, methods)

    def _audited(self, request: LedgerRequest, methods: AppMethods) -> Outcome:
        audit, before, limits = self._audit, self._audit.before, self._run.job.settings.audit
        manifest = self._run.manifest
        arrays = RecordedPhase.finished(self._app, methods.folder).arrays
        summary = methods.folder.summary()
        after = Reading({}) if summary.diverged else audit.read(arrays)
        reason, relapsed = audit.harm(after, limits.max_accuracy_drop), None
        harm = Verdict(DAMAGED, reason) if reason else None
        if not (request.clean or harm) and audit.verdict(after).word == FORGOTTEN:
            relapsed = audit.read(methods.trained_on(arrays, limits.relapse_rounds), evaluate=False)
        if summary.replayed and not request.without:
            self._replayed = audit.tallies(after)
        if manifest.utility and request.before == manifest.trainings[-1].folder:
            manifest.utility.samples = sum(profile.count("all") for profile in self._profiles())
        if self._app.grid.keeps_state():
            keep_scores(methods.folder, after.metrics)
        shown = Reading({}, before.audits) if audit.lacked_state() else before
        old = audit.figures(shown, after) | audit.verdict(before).row()
        new = audit.figures(after, before, relapsed) | audit.verdict(after, relapsed).row()
        records = (manifest.clients[site] for site in request.unlearned.clients)
        return Outcome(
            {STAGES[0]: methods.folder},
            [{"stage": ORIGINAL} | old, {"stage": STAGES[0]} | new | cost([summary])],
            samples=sum(sum(record.classes.values()) for record in records),
            account=list(summary.account),
            findings=list(self._findings(request, methods.folder.rows())),
            blind_spots=list(audit.blind_spots(after)),
            harm=harm,
            is_measured=bool(audit.tallies(after).keys() & audit.tallies(before).keys()),
            trace=audit.planted_trace(after),
        )

    def adopt(self, request: LedgerRequest) -> None:
        """Note the new first arrays and the new goal, and which traces now cover every round."""
        app, manifest = self._app, self._run.manifest
        if request.clean:  # From now on, the run's first arrays are those that it began from.
            manifest.vouch_for_first_weights()
            app.note_retraining()
        note_utility(manifest, self._replayed, self._profiles())
        app.reset_strategy(app.current())
