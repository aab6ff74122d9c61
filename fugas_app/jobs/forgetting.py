"""The forgetting job: honour one request on a stored federation."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.common import ndarrays_to_parameters

from clients.protocol.instructions import Profile, Removal
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes import forecasts
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.readiness import note_canaries
from fugas_app.audit.receipt_text import describe, still_open
from fugas_app.audit.receipts import BEFORE, close_request
from fugas_app.errors import RunError
from fugas_app.federation.members import Federation
from fugas_app.jobs.connect import restart_on_new_request
from fugas_app.jobs.fresh_start import fresh_start, retained_form, starts_afresh
from fugas_app.jobs.method_choice import can_try_again
from fugas_app.jobs.request_intake import RequestIntake
from fugas_app.report.publishing import publish_and_close
from fugas_app.rounds.earlier_traces import read_earlier_traces
from fugas_app.rounds.initial_model import InitialModel, initial_model
from fugas_app.rounds.model_check import check_clients_model
from fugas_app.rounds.phases import discard_stale, method_phases
from fugas_app.rounds.runner import Runner
from fugas_app.rounds.utility import goal_of, retained_part
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.store.attempts import methods_behind, since_retrain, verdict_of
from fugas_app.store.files import digest_of, sha256_of
from fugas_app.store.inbox import read_inbox
from fugas_app.store.integrity import checked, current_phase, require_starting_weights
from fugas_app.store.ledger import on_record, require_ready
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest, Utility
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import FROZEN, INITIAL, STAGES, PhaseFolder, Scores
from fugas_app.store.recipes import recipes_to_replay
from fugas_app.store.recovery import commit, finish_interrupted
from fugas_app.store.tensors import read_model
from fugas_app.store.training_history import training_behind
from strategies import RETRAININGS
from strategies.core.plan import Goal


def forget(federation: Federation, job: Job, out: Path) -> str:
    """Record the job's request, honour it with a receipt, and return the closing message."""
    with on_record(out, job) as (job, inbox_name):
        while True:
            request, text = restart_on_new_request(
                federation, lambda: _honour(federation, job, out, inbox_name)
            )
            if not (job.until_forgotten and request):
                break
            if not can_try_again(out, load_manifest(out), request):
                break
            verdict = verdict_of(out, request)
            federation.reporter.say(f"Request {request.number} ended {verdict}. Trying again.")
    publish_and_close(out, job, federation.reporter.warn)
    if request and request.status == "rejected":
        raise RunError(text)
    return text


def _honour(
    federation: Federation, job: Job, out: Path, inbox_name: str | None
) -> tuple[LedgerRequest | None, str]:
    """Make one attempt. Returns its ledger entry, if it was needed, and the closing message."""
    manifest = load_manifest(out, "federation")
    require_ready(out, manifest)
    finish_interrupted(out, manifest, federation.reporter.warn)
    own = next((entry for entry in manifest.inbox if entry.name == inbox_name), None)
    intake = RequestIntake(federation, job, out, manifest, own)
    removal = intake.connect()
    if message := intake.already_done(removal):
        if own and own.name == job.new_inbox_name and not own.reference:
            own.path(out).unlink()
        return None, "\n".join([message, *still_open(manifest)])
    if new := federation.scope.request:
        intake.check_holders(new)
    if intake.method.strategy.starts_over:
        require_starting_weights(out, manifest)
    request = intake.enter(removal)
    if request.method_reason:
        federation.reporter.say(request.method_reason)
    if request.scale is None and starts_afresh(manifest.settings, request):
        request.scale = retained_form(federation, manifest)
        manifest.save(out)
    _unlearn(federation, job.settings, out, manifest, request)
    manifest.inbox = read_inbox(out)
    profiles = [member.profile for member in federation.members.values()]
    reread = partial(_earlier_traces, federation, manifest, request)
    receipt = close_request(out, manifest, request, profiles, job.settings, reread)
    if request.status == "done":
        note_canaries(manifest, current_phase(out, manifest).scores().tallies)
        if request.scale:
            manifest.form, manifest.scaling = request.scale.form, request.scale.scaling
            for name in (INITIAL, FROZEN):
                if (file := out / request.folder / name).exists():
                    checked(out, manifest, file)
        _note_utility(out, manifest, request, profiles)
    request.scale = None
    commit(out, manifest)
    return request, describe(receipt, out / request.receipt_file)


def _earlier_traces(
    federation: Federation, manifest: Manifest, request: LedgerRequest, model: PhaseFolder
) -> list[dict[str, Any]]:
    """Read in the new model the data of each earlier request that was not honoured by Retrain."""
    if not manifest.settings.leaves_traces or request.method.name in RETRAININGS:
        return []
    done = [earlier for earlier in since_retrain(manifest) if earlier.status == "done"]
    done = [earlier for earlier in done if earlier.unlearned]
    # Of several attempts at the same data, the last one stands for all.
    latest = [
        earlier
        for place, earlier in enumerate(done)
        if all(earlier.unlearned - later.unlearned for later in [*done[place + 1 :], request])
    ]
    if not latest:
        return []
    return read_earlier_traces(federation, ndarrays_to_parameters(model.weights()), latest)


def _first_baseline(out: Path, manifest: Manifest, request: LedgerRequest) -> Scores | None:
    """The scores from before the last attempt, if this one follows it with nothing between.

    The audit has power only against a model that still shows the data clearly.
    """
    if not request.earlier_attempts:
        return None
    last = manifest.ledger[request.earlier_attempts[-1] - 1]
    before = PhaseFolder(out / last.folder / BEFORE)
    follows = request.before.startswith(f"{last.folder}/") and last.removal == request.removal
    return before.scores() if follows and before.scores_file.exists() else None


def _note_utility(
    out: Path, manifest: Manifest, request: LedgerRequest, profiles: list[Profile]
) -> None:
    """A full replay of the training shows what the retained data allows, so it becomes the goal."""
    assert manifest.utility is not None
    if (first := PhaseFolder(out / request.folder / STAGES[0])).summary().replayed:
        kept = sum(profile.count("keep") for profile in profiles)
        manifest.utility = Utility(tallies=first.scores().tallies, samples=kept)
    named = {name for tally in manifest.utility.tallies.values() for name in tally.keep}
    gone = manifest.forgotten() | Removal(classes=tuple(named - set(manifest.form.classes)))
    manifest.utility.tallies = retained_part(manifest.utility.tallies, gone)


def _goal(federation: Federation, manifest: Manifest, before: Scores) -> Goal | None:
    """A run of an earlier format has no record of its training's utility, and takes its model's."""
    profiles = [member.profile for member in federation.members.values()]
    if manifest.utility is None:
        samples = sum(profile.count("all") for profile in profiles)
        manifest.utility = Utility(
            tallies=retained_part(before.tallies, Removal()), samples=samples
        )
    tallies = retained_part(manifest.utility.tallies, federation.scope.barred)
    kept = sum(profile.count("keep") for profile in profiles)
    return goal_of(tallies.values(), manifest.utility.samples, kept)


def _stored_start(
    federation: Federation, out: Path, manifest: Manifest, request: LedgerRequest, current: Path
) -> InitialModel:
    """Tell the sites of the current model, and return it with the weights that it began from."""
    settings, first = manifest.settings, manifest.start_file(out, INITIAL)
    load = request.started_over and not first.exists()
    seed, keys = settings.seeds[0], manifest.key_fingerprints()
    start = initial_model(settings, manifest.form, seed, manifest.scaling, load, keys, current)
    check_clients_model(federation, start, manifest.start_file(out, FROZEN), new=False)
    if first.exists():
        return start._replace(weights=read_model(checked(out, manifest, first)))
    # A purge may have deleted imported weights.
    return start if load or settings.starts_clean else start._replace(weights=[])


def _unlearn(
    federation: Federation,
    settings: Settings,
    out: Path,
    manifest: Manifest,
    request: LedgerRequest,
) -> None:
    current, folder, scope = current_phase(out, manifest), out / request.folder, federation.scope
    start = _stored_start(federation, out, manifest, request, current.model)
    training = training_behind(out, manifest, settings, request.method, scope.request)
    asked = request.model_dump(mode="json", include={"removal", "requested_at", "before", "scale"})
    inputs = digest_of(asked, request.method.label, sha256_of(current.model))
    planned = method_phases(
        request.method, folder, settings, training, f"{request.folder}-", current, scope.request
    )
    phases = [replace(phase, inputs=inputs) for phase in planned]
    discard_stale(phases)
    federation.reporter.expect(sum(phase.remaining() for phase in phases))
    recipes = recipes_to_replay(manifest, training.rounds, settings)
    # Where others hold data to forget too, a curve without the leavers would show only a part.
    frugal = not (federation.transport.simulated or scope.request.classes or scope.request.samples)
    runner = Runner(federation, settings, recipes[max(recipes)], start.card, frugal=frugal)
    original = current.weights()
    before = PhaseFolder(folder / BEFORE)
    if not before.scores_file.exists() or not phases[0].folder.rounds_reached():
        first = _first_baseline(out, manifest, request) if scope.request else None
        before.write_scores(first or runner.score(ndarrays_to_parameters(original)))
    trusted = trusts_canaries(methods_behind(manifest, request))
    seen, clean = Evidence(before.scores()), manifest.settings.starts_clean
    for sentence in forecasts(Baselines(seen, trusts_canaries=trusted, starts_clean=clean)):
        federation.reporter.say(sentence)
    if request.scale:
        start = fresh_start(federation, out, manifest, request, current.model)
        runner, original = replace(runner, card=start.card), start.weights
    goal = _goal(federation, manifest, before.scores())
    runner.run_all(phases, original, replace(training, initial=start.weights, goal=goal))
