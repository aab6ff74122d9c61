"""The pipeline's backend for a model that this app's own loop has trained."""

from dataclasses import replace

from flwr.common import ndarrays_to_parameters

from clients.common.errors import InputError, quoted
from clients.protocol.instructions import Profile, Removal, Scope
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.findings import Finding
from fugas_app.audit.probes import forecasts
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.readiness import note_canaries
from fugas_app.errors import MistakenRequestError, RunError, absence_error
from fugas_app.federation.members import NOT_CONNECTED, Federation
from fugas_app.federation.return_guard import without_lost_labels
from fugas_app.jobs.connect import connect_clients, record_clients
from fugas_app.jobs.fresh_start import fresh_start, retained_form
from fugas_app.jobs.request_audit import BEFORE, audit_request
from fugas_app.pipeline.choice import choose_method, is_needed, is_repeat
from fugas_app.pipeline.run import Outcome, Run
from fugas_app.rounds.first_weights import origin_of
from fugas_app.rounds.initial_model import InitialModel, initial_model
from fugas_app.rounds.model_check import check_clients_model
from fugas_app.rounds.phases import discard_stale, method_phases
from fugas_app.rounds.runner import Runner
from fugas_app.rounds.utility import goal_for, note_utility
from fugas_app.store.files import digest_of, sha256_of
from fugas_app.store.integrity import checked, current_phase, require_starting_weights
from fugas_app.store.ledger import method_for
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import FROZEN, INITIAL, STAGES, PhaseFolder, Scores
from fugas_app.store.tensors import read_model
from fugas_app.store.training_history import recipes_to_replay, training_behind
from strategies import RETRAININGS


class TrainedBackend:
    """Runs a request's method on the federation's own clients."""

    def __init__(self, federation: Federation, run: Run) -> None:
        self.federation, self.run, self.out, self.manifest = federation, run, run.out, run.manifest

    @property
    def _profiles(self) -> list[Profile]:
        return [member.profile for member in self.federation.members.values()]

    def _scope(self) -> Scope:
        run, still_open = self.run, self.manifest.outstanding()
        request, forgotten = run.removal - self.manifest.forgotten(), self.manifest.forgotten()
        if is_repeat(run) and is_needed(run, choose_method(run).method):
            request, forgotten = run.removal, forgotten - run.removal
        leaving = tuple(c for c in still_open.clients if c not in request.clients)
        return Scope(
            request=request, excluded=forgotten | Removal(clients=leaving), withheld=still_open
        )

    def connect(self) -> None:
        """Shake hands, and have the clients read the request's lists of samples."""
        federation, run, job = self.federation, self.run, self.run.job
        method = method_for(self.manifest, job.target, job.method, job.settings)
        gone = () if method.strategy.needs_forgetting_clients else run.removal.clients
        agrees_anew = method.name in RETRAININGS and not self.manifest.settings.weights
        federation.needs_everyone = False
        connect_clients(
            federation,
            job,
            self.out,
            self.manifest,
            self._scope,
            run.asked,
            (*gone, *job.without),
            agrees_anew,
        )
        if run.asked and (client := min(run.asked.unread().keys() - {*job.without}, default=None)):
            reason = federation.unusable.get(client, NOT_CONNECTED).rstrip(".")
            raise RunError(f"client {quoted(client)} has not read its list: {reason}.")

    def first_weights(self) -> Finding | None:
        """Say what the model began from, or return None if it was drawn from the seed."""
        return origin_of(self.manifest)

    def _require_holders(self, removal: Removal) -> None:
        members, advice = self.federation.members, "name no method, and the model is retrained"
        away = [client for client in removal.clients if client not in members]
        away += [
            client
            for client, member in members.items()
            if not member.connected and member.profile.keep.keys() & set(removal.classes)
        ]
        if away:
            error = self.federation.unusable.get(away[0])
            state = f"cannot open it ({error})" if error else "is not connected"
            raise RunError(
                f"client {quoted(away[0])} holds data to forget, but {state}. If the client is "
                f"gone for good, {advice}."
            )
        if not any(member.profile.forget for member in members.values()):
            raise InputError(
                "no client trains on that data: it is held out, or has been deleted. "
                f"If the model has seen it, {advice}."
            )

    def prepare(self, request: LedgerRequest) -> None:
        """Refuse an attempt that lacks a client, and have a retraining's schema agreed anew."""
        federation, members = self.federation, self.federation.members
        if not any(member.profile.keep or not member.connected for member in members.values()):
            raise MistakenRequestError("that would forget all data. Some must be retained.")
        if request.method.strategy.needs_forgetting_clients:
            self._require_holders(federation.scope.request)
        if request.started_over:
            require_starting_weights(self.out, self.manifest)
        record_clients(federation, self.run.job, self.manifest)
        if not request.clean:
            return
        absent = {
            client: federation.unusable.get(client, NOT_CONNECTED)
            for client, member in members.items()
            if member.profile.keep and not member.connected and client not in request.without
        }
        if absent:
            raise absence_error(absent)
        if not self.manifest.settings.weights:  # Imported weights fix the classes and the columns.
            request.scale = retained_form(federation, self.manifest)
        federation.members = {c: m for c, m in members.items() if c not in request.without}
        federation.needs_everyone = True

    def _first_baseline(self, request: LedgerRequest) -> Scores | None:
        """The scores from before the last attempt, if this one follows it with nothing between.

        The audit has power only against a model that still shows the data clearly.
        """
        if not request.earlier_attempts:
            return None
        last = self.manifest.ledger[request.earlier_attempts[-1] - 1]
        before = PhaseFolder(self.out / last.folder / BEFORE)
        follows = request.before.startswith(f"{last.folder}/") and last.removal == request.removal
        return before.scores() if follows and before.scores_file.exists() else None

    def _stored_start(self, request: LedgerRequest, current: PhaseFolder) -> InitialModel:
        """Tell the sites of the current model, and return it with its first weights."""
        out, manifest, settings = self.out, self.manifest, self.manifest.settings
        first = manifest.start_file(out, INITIAL)
        load, keys = request.started_over and not first.exists(), manifest.key_fingerprints()
        start = initial_model(
            settings, manifest.form, settings.seeds[0], manifest.scaling, load, keys, current.model
        )
        check_clients_model(self.federation, start, manifest.start_file(out, FROZEN), new=False)
        if first.exists():
            return start._replace(weights=read_model(checked(out, manifest, first)))
        # A purge may have deleted imported weights.
        return start if load or not settings.weights else start._replace(weights=[])

    def attempt(self, request: LedgerRequest) -> Outcome:
        """Score the old model, run the method's phases, and audit them."""
        federation, out, manifest = self.federation, self.out, self.manifest
        settings, scope, folder = self.run.job.settings, federation.scope, out / request.folder
        current = current_phase(out, manifest)
        start = self._stored_start(request, current)
        training = training_behind(out, manifest, settings, request.method, scope.request)
        named = {"removal", "requested_at", "before", "scale"}
        asked = request.model_dump(mode="json", include=named)
        inputs = digest_of(asked, request.method.label, sha256_of(current.model))
        planned = method_phases(
            request.method, folder, settings, training, f"{request.folder}-", current, scope.request
        )
        phases = [replace(phase, inputs=inputs) for phase in planned]
        discard_stale(phases)
        federation.reporter.expect(sum(phase.remaining() for phase in phases))
        recipes = recipes_to_replay(manifest, training.rounds, settings)
        # Where others hold data to forget too, a curve without the leavers would show only a part.
        frugal = not (federation.transport.simulated or scope.request.is_partial)
        runner = Runner(federation, settings, recipes[max(recipes)], start.card, frugal=frugal)
        original, before = current.weights(), PhaseFolder(folder / BEFORE)
        if not before.scores_file.exists() or not phases[0].folder.rounds_reached():
            first = self._first_baseline(request) if scope.request else None
            before.write_scores(first or runner.score(ndarrays_to_parameters(original)))
        baselines = Baselines(
            Evidence(before.scores()),
            looks=request.looks,
            trusts_canaries=trusts_canaries(manifest.methods_behind(request)),
            starts_clean=manifest.settings.starts_clean,
        )
        for sentence in () if request.clean else forecasts(baselines):
            federation.reporter.say(sentence)
        if request.scale:
            start = fresh_start(federation, out, manifest, request, current.model)
            runner, original = replace(runner, card=start.card), start.weights
        barred = scope.barred | Removal(clients=request.without)
        goal = goal_for(manifest, before.scores().tallies, barred, self._profiles)
        runner.run_all(phases, original, replace(training, initial=start.weights, goal=goal))
        return audit_request(federation, self.run, request, baselines)

    def adopt(self, request: LedgerRequest) -> None:
        """Note the new model's canaries, schema, first weights, class counts and utility."""
        out, manifest = self.out, self.manifest
        note_canaries(manifest, current_phase(out, manifest).scores().tallies)
        if request.scale:
            manifest.form, manifest.scaling = request.scale.form, request.scale.scaling
            for name in (INITIAL, FROZEN):
                if (file := out / request.folder / name).exists():
                    checked(out, manifest, file)
        for profile in self._profiles if request.clean else ():
            record = manifest.clients[profile.client]
            if profile.client not in manifest.requested().clients:  # A leaver's go with the purge.
                record.classes, record.former_classes = dict(profile.keep), []
                record.holding = record.holding and without_lost_labels(manifest, record.holding)
        first = PhaseFolder(out / request.folder / STAGES[0])
        is_best = first.summary().replayed and not request.without
        note_utility(manifest, first.scores().tallies if is_best else None, self._profiles)
