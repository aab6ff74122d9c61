"""The forgetting job: honour one request on a stored federation."""

from pathlib import Path

import numpy as np
from flwr.common import ndarrays_to_parameters

from clients.common.errors import InputError, quoted
from clients.protocol.instructions import Removal, Scope
from fugas_app.audit.receipts import BEFORE, describe, receipt_path, write_receipt
from fugas_app.errors import RunError
from fugas_app.federation.members import Federation
from fugas_app.jobs.membership import enrol, register_of, setup_of
from fugas_app.report.publishing import close_tracker, publish_federation
from fugas_app.report.tracking import Tracker
from fugas_app.rounds.initial import initial_model
from fugas_app.rounds.phases import Runner, method_phases
from fugas_app.settings.job import Job
from fugas_app.settings.methods import RETRAIN, resolve
from fugas_app.store.ledger import GONE_ADVICE, check_request, rounds_trained
from fugas_app.store.manifest import Request, load_manifest, now
from fugas_app.store.phase import INITIAL, PhaseFolder
from fugas_app.store.tensors import read_arrays, read_model
from strategies.core.plan import Training
from strategies.core.updates import Vector

_SCHEDULE = ("train", "unlearn", "recover", "audit")


def forget(federation: Federation, job: Job, out: Path) -> str:
    tracker, work = Tracker(job.settings.wandb, out), Forgetting(federation, job, out)
    try:
        status, text = work.run()
        publish_federation(out, work.manifest, tracker, job.report)
    finally:
        close_tracker(tracker, out, federation.reporter.warn)
    if status == "rejected":
        raise RunError(text)
    return text


class Forgetting:
    def __init__(self, federation: Federation, job: Job, out: Path) -> None:
        self.federation, self.job, self.out, self.settings = federation, job, out, job.settings
        self.manifest = load_manifest(out, "federation")
        self.method = resolve(job.method, job.settings)
        self.needs_client = self.method.strategy.needs_forgetting_clients

    def run(self) -> tuple[str, str]:
        """The request's status and the closing message."""
        manifest = self.manifest
        removal = self._convene()
        if removal - manifest.forgotten():
            self._check_holders(removal - manifest.forgotten())
        else:
            last = next(
                r
                for r in reversed(manifest.ledger)
                if r.status == "done" and (r.started_over or r.removal - removal != r.removal)
            )
            # Starting over can still improve on an earlier, approximate method.
            certain = last.method.name == RETRAIN
            if certain or last.method == self.method or not self.method.strategy.starts_over:
                return "done", (
                    f"That is already forgotten, with {last.method.label}. "
                    + ("" if certain else "Only --method retrain can improve on it. ")
                    + f"Receipt: {receipt_path(self.out, last)}"
                )
        request = self._enter(removal)
        self._unlearn(request)
        profiles = [member.profile for member in self.federation.members.values()]
        receipt = write_receipt(self.out, manifest, request, profiles, self.settings)
        request.status = receipt["status"]
        if request.status == "done":
            manifest.current, gone = receipt["model-after"]["folder"], manifest.forgotten().classes
            for record in manifest.clients.values():
                record.classes = {name: n for name, n in record.classes.items() if name not in gone}
        manifest.save(self.out)
        return request.status, describe(receipt, receipt_path(self.out, request))

    def _convene(self) -> Removal:
        """Shake hands, and return all that the request names, with its samples looked up."""
        manifest, federation, target = self.manifest, self.federation, self.job.target
        removal = check_request(self.out, manifest, self.settings, target, self.method)
        forgotten = manifest.forgotten()

        def convene(lists: dict[str, str]) -> Scope:
            still_open = manifest.outstanding()
            leaving = tuple(c for c in still_open.clients if c not in removal.clients)
            scope = Scope(
                request=removal - forgotten,
                excluded=forgotten | Removal(clients=leaving),
                withheld=still_open,
            )
            if scope != getattr(federation, "scope", None):
                setup = setup_of(federation, self.settings, manifest)
                gone = () if self.needs_client else removal.clients
                federation.convene(setup, scope, register_of(self.job, manifest), lists, gone)
            return scope

        convene(target.sample_lists)
        for client in target.sample_lists:
            if client in manifest.requested().clients:
                raise InputError(f"client {quoted(client)} has left as a whole, samples and all.")
            if not federation.members[client].connected:
                raise RunError(f"client {quoted(client)} is not connected, and holds the list.")
            removal |= Removal(samples={client: federation.members[client].greeting.listed})
        convene({})
        return removal

    def _check_holders(self, removal: Removal) -> None:
        """No holder of the data to forget may be passed over in silence."""
        members = self.federation.members
        away = [client for client in removal.clients if client not in members]
        away += [
            client
            for client, member in members.items()
            if not member.connected and member.profile.keep.keys() & set(removal.classes)
        ]
        if away and self.needs_client:
            # The request stands even so: from now on, no round may use this data.
            self._enter(removal)
            error = self.federation.unusable.get(away[0])
            state = f"cannot open it ({error})" if error else "is not connected"
            raise RunError(
                f"client {quoted(away[0])} holds data to forget, but {state}. {GONE_ADVICE}"
            )
        if not any(member.profile.keep for member in members.values()):
            raise InputError("that would forget all data. Some must be retained.")
        if self.needs_client and not any(member.profile.forget for member in members.values()):
            raise InputError(
                "no client trains on that data: it is held out, or has been deleted. "
                "If the model has seen it, use --method retrain or --method federaser."
            )

    def _enter(self, removal: Removal) -> Request:
        """The ledger's entry for this request: the interrupted one, or a new one."""
        manifest, flat = self.manifest, self.settings.flat()
        schedule = {key: value for key, value in flat.items() if key.split(".")[0] in _SCHEDULE}
        assert manifest.current is not None
        number = len(manifest.ledger) + 1
        request = Request(
            number=number,
            folder=f"request-{number}",
            target=self.job.target,
            removal=removal,
            method=self.method,
            schedule=schedule,
            before=manifest.current,
            trainings=len(manifest.trainings),
            started_over=self.method.strategy.starts_over,
            requested_at=now(),
        )
        if manifest.ledger and (last := manifest.ledger[-1]).status == "pending":
            if all(
                getattr(last, n) == getattr(request, n)
                for n in ("removal", "method", "schedule", "before")
            ):
                return last
            last.status = "abandoned"
        manifest.ledger.append(request)
        enrol(self.federation, self.job, manifest)
        manifest.save(self.out)
        return request

    def _history(self) -> dict[str, Vector]:
        parts: dict[str, list[Vector]] = {}
        for training in self.manifest.trainings:
            for client, rows in read_arrays(PhaseFolder(self.out / training.folder).history)[
                0
            ].items():
                parts.setdefault(client, []).append(rows)
        return {client: np.vstack(rows) for client, rows in parts.items()}

    def _unlearn(self, request: Request) -> None:
        manifest, out, settings = self.manifest, self.out, self.settings
        starts_over, stored = self.method.strategy.starts_over, (out / INITIAL).exists()
        seed, load = settings.seeds[0], starts_over and not stored
        card, initial = initial_model(settings, manifest.form, seed, manifest.scaling, load)
        training = Training(
            initial=read_model(out / INITIAL) if stored else initial,
            rounds=rounds_trained(out, manifest),
            history=self._history() if starts_over else {},
            drawn=not settings.weights,
        )
        folder, draws = out / request.folder, f"{request.folder}-"
        phases = list(method_phases(self.method, folder, settings, training, draws, returns=False))
        self.federation.reporter.expect(sum(phase.remaining() for phase in phases))
        runner = Runner(self.federation, settings, card)
        original, before = PhaseFolder(out / request.before).weights(), PhaseFolder(folder / BEFORE)
        if not before.scores_file.exists():
            before.write_scores(runner.score(ndarrays_to_parameters(original)))
        runner.run_all(phases, original, training)
