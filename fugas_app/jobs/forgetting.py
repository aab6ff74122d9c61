"""The forgetting job: honour one request on a stored federation."""

from dataclasses import replace
from pathlib import Path

from flwr.common import ndarrays_to_parameters

from fugas_app.audit.evidence import Evidence
from fugas_app.audit.probes.tracer import forecast
from fugas_app.audit.receipt_text import describe, still_open
from fugas_app.audit.receipts import BEFORE, close_request
from fugas_app.errors import RunError
from fugas_app.federation.members import Federation
from fugas_app.jobs.connect import restart_on_new_request
from fugas_app.jobs.request_intake import RequestIntake
from fugas_app.report.publishing import close_tracker, publish_federation
from fugas_app.report.wandb_logging import Tracker
from fugas_app.rounds.initial_model import initial_model
from fugas_app.rounds.model_check import check_clients_model
from fugas_app.rounds.phases import discard_stale, method_phases
from fugas_app.rounds.runner import Runner
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.store.files import digest_of, sha256_of
from fugas_app.store.inbox import read_inbox
from fugas_app.store.integrity import (
    checked,
    current_phase,
    finish_interrupted,
    issue_receipts,
    require_starting_weights,
)
from fugas_app.store.ledger import on_record, require_ready
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import FROZEN, INITIAL, PhaseFolder
from fugas_app.store.recipes import recipes_to_replay
from fugas_app.store.sum_retention import drop_stale_sums
from fugas_app.store.tensors import read_model
from fugas_app.store.training_history import training_behind


def forget(federation: Federation, job: Job, out: Path) -> str:
    """Record the job's request, honour it with a receipt, and return the closing message."""
    with on_record(out, job) as (job, inbox_name):
        status, text = restart_on_new_request(
            federation, lambda: _honour(federation, job, out, inbox_name)
        )
    tracker = Tracker(job.settings.wandb, out)
    try:
        publish_federation(out, load_manifest(out), tracker, federation.reporter.warn, job.report)
    finally:
        close_tracker(tracker, out, federation.reporter.warn)
    if status == "rejected":
        raise RunError(text)
    return text


def _honour(federation: Federation, job: Job, out: Path, inbox_name: str | None) -> tuple[str, str]:
    """Carry out the request. Returns its status and the closing message."""
    manifest = load_manifest(out, "federation")
    require_ready(out, manifest)
    finish_interrupted(out, manifest, federation.reporter.warn)
    own = next((entry for entry in manifest.inbox if entry.name == inbox_name), None)
    intake = RequestIntake(federation, job, out, manifest, own)
    removal = intake.connect()
    if message := intake.already_done(removal):
        if own and own.name == job.new_inbox_name and not own.reference:
            own.path(out).unlink()
        return "done", "\n".join([message, *still_open(manifest)])
    if new := removal - manifest.forgotten():
        intake.check_holders(new)
    if intake.method.strategy.starts_over:
        require_starting_weights(out, manifest)
    request = intake.enter(removal)
    _unlearn(federation, job.settings, out, manifest, request)
    manifest.inbox = read_inbox(out)
    profiles = [member.profile for member in federation.members.values()]
    receipt = close_request(out, manifest, request, profiles, job.settings)
    manifest.save(out)
    issue_receipts(out, manifest)
    drop_stale_sums(out, manifest)
    return request.status, describe(receipt, out / request.receipt_file)


def _unlearn(
    federation: Federation,
    settings: Settings,
    out: Path,
    manifest: Manifest,
    request: LedgerRequest,
) -> None:
    stored = (out / INITIAL).exists()
    seed = settings.seeds[0]
    load = request.started_over and not stored
    current = current_phase(out, manifest)
    start = initial_model(
        settings,
        manifest.form,
        seed,
        manifest.scaling,
        load,
        manifest.key_fingerprints(),
        current.model,
    )
    card, initial = start[:2]
    check_clients_model(federation, start, out / FROZEN, new=False)
    training = replace(
        training_behind(out, manifest, settings, request.method, request.removal),
        initial=read_model(checked(out, manifest, out / INITIAL)) if stored else initial,
    )
    folder = out / request.folder
    draws = f"{request.folder}-"
    scope = federation.scope
    asked = request.model_dump(mode="json", include={"removal", "requested_at", "before"})
    inputs = digest_of(asked, request.method.label, sha256_of(current.model))
    planned = method_phases(
        request.method, folder, settings, training, draws, current, scope.request
    )
    phases = [replace(phase, inputs=inputs) for phase in planned]
    discard_stale(phases)
    federation.reporter.expect(sum(phase.remaining() for phase in phases))
    recipes = recipes_to_replay(manifest, training.rounds, settings)
    # Where others hold data to forget too, a curve without the leavers would show only a part.
    frugal = not (federation.transport.simulated or scope.request.classes or scope.request.samples)
    runner = Runner(federation, settings, recipes[max(recipes)], card, frugal=frugal)
    original = current.weights()
    before = PhaseFolder(folder / BEFORE)
    if not before.scores_file.exists() or not phases[0].folder.rounds_reached():
        before.write_scores(runner.score(ndarrays_to_parameters(original)))
    for sentence in forecast(Evidence(before.scores())):
        federation.reporter.say(sentence)
    runner.run_all(phases, original, training)
