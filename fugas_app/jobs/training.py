"""The training job: start a federation's model, or train it further."""

from pathlib import Path

from clients.protocol.instructions import Scope
from fugas_app.audit.probes import headline
from fugas_app.audit.probes.tracer import outlook, z_of
from fugas_app.audit.readiness import advice, canary_notice, canary_readings, note_canaries
from fugas_app.audit.receipt_text import still_open
from fugas_app.federation.members import Federation
from fugas_app.federation.return_guard import ReturnGuard
from fugas_app.federation.schema import agree_on_schema
from fugas_app.jobs.connect import (
    admission_of,
    connect_clients,
    record_clients,
    restart_on_new_request,
    setup_of,
)
from fugas_app.report.publishing import close_tracker, publish_federation, training_track
from fugas_app.report.wandb_logging import Tracker
from fugas_app.rounds.first_weights import hub_revision
from fugas_app.rounds.initial_model import initial_model
from fugas_app.rounds.model_check import check_clients_model, warn_of_data
from fugas_app.rounds.phases import TRAIN, Phase, discard_stale
from fugas_app.rounds.runner import Runner
from fugas_app.rounds.utility import note_utility
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.settings.name_checks import require_known_ids
from fugas_app.store.compatibility import model_source
from fugas_app.store.files import digest_of, sha256_of
from fugas_app.store.integrity import checked, current_phase
from fugas_app.store.ledger import check_training, rounds_trained
from fugas_app.store.manifest import Manifest, library_versions
from fugas_app.store.manifest_entries import TrainingRecord
from fugas_app.store.manifest_file import find_manifest, load_manifest
from fugas_app.store.phase import FROZEN, INITIAL, PhaseFolder
from fugas_app.store.recovery import commit, finish_interrupted
from fugas_app.store.tensors import read_model
from fugas_app.store.training_history import note_recipe
from strategies.core.fedavg import Train


def _new_manifest(federation: Federation, job: Job, settings: Settings) -> Manifest:
    federation.shake_hands(setup_of(federation, settings, None), Scope(), admission_of(job, None))
    require_known_ids(job, federation.members)
    agreed = agree_on_schema(federation.handshakes(), settings)
    manifest = Manifest(
        kind="federation",
        settings=settings,
        versions=library_versions(),
        form=agreed.form,
        scaling=agreed.scaling,
        trigger=agreed.trigger,
        model_source=model_source(settings, whole_files=False),
        secret_keys=settings.has_own_data,
    )
    federation.setup = setup_of(federation, settings, manifest)
    return manifest


def _train(federation: Federation, job: Job, out: Path, tracker: Tracker) -> Manifest:
    settings = job.settings
    manifest = find_manifest(out, "federation")
    check_training(out, manifest, settings)
    if manifest is not None:
        finish_interrupted(out, manifest, federation.reporter.warn)
    if manifest is None:
        manifest = _new_manifest(federation, job, settings)
    else:
        known = manifest
        is_over = known.trainings[-1].done and rounds_trained(out, known) == settings.train.rounds
        away = known.clients if is_over else ()  # With no round to run, nobody is waited for.
        connect_clients(
            federation, job, out, known, lambda: Scope(excluded=known.requested()), None, away
        )
        if is_over:
            if federation.members.keys() - manifest.clients.keys():
                record_clients(federation, job, manifest)
                manifest.save(out)
                federation.reporter.say("They are enrolled. To train on them, raise train.rounds.")
            return manifest
    fresh = manifest.current is None and not (out / INITIAL).exists()
    start = current_phase(out, manifest).model if manifest.current else out / INITIAL
    record_clients(federation, job, manifest)
    like = None if fresh else start
    begun = initial_model(
        settings,
        manifest.form,
        settings.seeds[0],
        manifest.scaling,
        fresh,
        manifest.key_fingerprints(),
        like,
        federation.transport.simulated,
    )
    card, initial = begun[:2]
    warn_of_data(federation)
    if settings.canaries.count:
        federation.reporter.say(canary_notice(settings.canaries))
    frozen = manifest.start_file(out, FROZEN)
    check_clients_model(federation, begun, frozen, fresh)
    if fresh and settings.weights:
        manifest.weights_sha256 = sha256_of(Path(settings.weights))
    if fresh:
        manifest.hashes, manifest.base_revision = {}, hub_revision(settings)
    if frozen.exists():
        checked(out, manifest, frozen)
    if not manifest.trainings or manifest.trainings[-1].done:
        name = f"training-{len(manifest.trainings) + 1}"
        before = rounds_trained(out, manifest)
        manifest.trainings.append(TrainingRecord(folder=name, rounds_before=before))
    note_recipe(manifest.trainings[-1], rounds_trained(out, manifest), settings.recipe())
    # The operator's word on the first weights lasts, even if a preset or a file lacks it.
    is_vouched = settings.public_weights or manifest.settings.public_weights
    manifest.settings = settings.model_copy(update={"public_weights": is_vouched})
    manifest.save(out)
    if fresh:
        card.write(start, initial)
    checked(out, manifest, start)
    manifest.save(out)
    federation.return_guard = ReturnGuard(out, manifest, job.confirmed, federation.reporter)

    record = manifest.trainings[-1]
    phase = Phase(
        title=TRAIN,
        folder=PhaseFolder(out / record.folder),
        strategy=Train,
        rounds=settings.train.rounds - record.rounds_before,
        measure_every=settings.train.measure_every,
        draws=TRAIN,
        rounds_before=record.rounds_before,
        forecast=True,
        recorded=True,
        resumable=True,
        parent=PhaseFolder(out / manifest.current) if manifest.current else None,
        inputs=digest_of(record.rounds_before, sha256_of(start)),
    )
    discard_stale([phase])
    track = training_track(out, manifest, record)
    federation.reporter.expect(phase.remaining())
    runner = Runner(
        federation, settings, settings.recipe(), card, on_round=lambda: tracker.follow(track)
    )
    runner.run(phase, read_model(start))
    record.done, manifest.current = True, record.folder
    checked(out, manifest, phase.folder.model)
    for client, tally in (tallies := phase.folder.scores().tallies).items():
        manifest.clients[client].trace = z_of([tally.kept_trace])
    note_canaries(manifest, tallies)
    note_utility(manifest, tallies, [member.profile for member in federation.members.values()])
    commit(out, manifest)
    return manifest


def train(federation: Federation, job: Job, out: Path) -> str:
    """Start, resume or extend the training in `out`, and return the closing message."""
    tracker = Tracker(job.settings.wandb, out)
    try:
        manifest = restart_on_new_request(federation, lambda: _train(federation, job, out, tracker))
        publish_federation(out, manifest, tracker, federation.reporter.warn, job.report)
    finally:
        close_tracker(tracker, out, federation.reporter.warn)
    for sentence in still_open(load_manifest(out)):
        federation.reporter.warn(sentence)
    assert manifest.current is not None
    current = PhaseFolder(out / manifest.current)
    text = f"The model in {out} has been trained for {rounds_trained(out, manifest)} rounds."
    if current.scores_file.exists():
        tallies = current.scores().tallies
        for name, value in headline(tallies.values()).items():
            form = ".4g" if name == "rmse" else ".3f"  # The target's units can be of any size.
            text += f" {name}: {value:{form}}."
        said = outlook(tallies, alone=not manifest.settings.canaries.count)
        text += "".join(f"\n{sentence}" for sentence in said)
    if seen := [z for z in canary_readings(out, manifest).values() if z is not None]:
        text += f"\nThe canaries' z is {min(seen):.1f} to {max(seen):.1f} by client."
        text += "".join(f"\n{s}" for s in advice(out, manifest, rounds_trained(out, manifest)))
    return text
