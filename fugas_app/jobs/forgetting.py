"""The forgetting job: honour one request on a stored federation."""

from pathlib import Path

import numpy as np
from flwr.common import ndarrays_to_parameters

from fugas_app.audit.evidence import Evidence
from fugas_app.audit.probes.tracer import forecast
from fugas_app.audit.receipts import BEFORE, describe, receipt_path, write_receipt
from fugas_app.errors import RunError
from fugas_app.federation.members import Federation
from fugas_app.jobs.intake import Intake
from fugas_app.report.publishing import close_tracker, publish_federation
from fugas_app.report.tracking import Tracker
from fugas_app.rounds.initial import initial_model
from fugas_app.rounds.phases import method_phases
from fugas_app.rounds.runner import Runner
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest import Manifest, Request, load_manifest
from fugas_app.store.phase import INITIAL, STAGES, PhaseFolder
from fugas_app.store.recipes import recipes_to_replay
from fugas_app.store.record import drop_stale_sums, note_request
from fugas_app.store.tensors import read_arrays, read_model
from strategies.core.plan import Training
from strategies.core.updates import Vector


def forget(federation: Federation, job: Job, out: Path) -> str:
    tracker, manifest = Tracker(job.settings.wandb, out), load_manifest(out, "federation")
    try:
        status, text = _honour(federation, job, out, manifest)
        publish_federation(out, manifest, tracker, job.report)
    finally:
        close_tracker(tracker, out, federation.reporter.warn)
    if status == "rejected":
        raise RunError(text)
    return text


def _honour(federation: Federation, job: Job, out: Path, manifest: Manifest) -> tuple[str, str]:
    """The request's status and the closing message."""
    intake = Intake(federation, job, out, manifest)
    removal = intake.convene()
    if message := intake.already_done(removal):
        return "done", message
    if new := removal - manifest.forgotten():
        intake.check_holders(new)
    request = intake.enter(removal)
    _unlearn(federation, job.settings, out, manifest, request)
    profiles = [member.profile for member in federation.members.values()]
    receipt = write_receipt(out, manifest, request, profiles, job.settings)
    if receipt["status"] == "done":
        undone = PhaseFolder(out / request.folder / STAGES[0]).summary().undone
        note_request(manifest, request, undone)
    request.status = receipt["status"]
    if request.status == "done":
        manifest.current, gone = receipt["model-after"]["folder"], manifest.forgotten().classes
        for record in manifest.clients.values():
            record.classes = {name: n for name, n in record.classes.items() if name not in gone}
            record.former_classes = [name for name in record.former_classes if name not in gone]
    manifest.save(out)
    drop_stale_sums(out, manifest)
    return request.status, describe(receipt, receipt_path(out, request))


def _history(out: Path, manifest: Manifest) -> dict[str, Vector]:
    parts: dict[str, list[Vector]] = {}
    for training in manifest.trainings:
        norms, _ = read_arrays(PhaseFolder(out / training.folder).history)
        for client, rows in norms.items():
            parts.setdefault(client, []).append(rows)
    return {client: np.vstack(rows) for client, rows in parts.items()}


def _unlearn(
    federation: Federation, settings: Settings, out: Path, manifest: Manifest, request: Request
) -> None:
    starts_over, stored = request.started_over, (out / INITIAL).exists()
    seed, load = settings.seeds[0], starts_over and not stored
    card, initial = initial_model(
        settings, manifest.form, seed, manifest.scaling, load, manifest.seals()
    )
    current = PhaseFolder(out / request.before)
    trained = rounds_trained(out, manifest)
    recipes = recipes_to_replay(manifest, trained, settings)
    records = request.method.strategy.needs_records
    training = Training(
        initial=read_model(out / INITIAL) if stored else initial,
        rounds=trained,
        history=_history(out, manifest) if starts_over or "norms" in records else {},
        drawn=not settings.weights,
        sums=(current.sums() if "sums" in records else None) or {},
        holders=manifest.holders(request.removal),
        recipes=recipes if len(recipes) > 1 else {},
    )
    folder, draws = out / request.folder, f"{request.folder}-"
    phases = list(
        method_phases(
            request.method, folder, settings, training, draws, current, federation.scope.request
        )
    )
    federation.reporter.expect(sum(phase.remaining() for phase in phases))
    runner = Runner(federation, settings, recipes[max(recipes)], card)
    original, before = current.weights(), PhaseFolder(folder / BEFORE)
    if not before.scores_file.exists():
        before.write_scores(runner.score(ndarrays_to_parameters(original)))
    for sentence in forecast(Evidence(before.scores())):
        federation.reporter.say(sentence)
    runner.run_all(phases, original, training)
