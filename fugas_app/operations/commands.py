"""The commands that run Flower: each checks what it can, then submits a job."""

import os
from pathlib import Path
from typing import Any

from clients.common.errors import InputError, quoted
from clients.common.references import is_defined_here
from clients.protocol.run_setup import Setup
from fugas_app import terminal
from fugas_app.errors import BAD_INPUT, MistakenRequestError, RunError
from fugas_app.events import Relay
from fugas_app.operations.publishing import show_results
from fugas_app.settings.job import Job, RequestSpec
from fugas_app.settings.keys import Settings
from fugas_app.settings.loading import Flat, build_settings
from fugas_app.settings.name_checks import with_ids_as_in
from fugas_app.store.compatibility import check_comparison, check_reuse, require_same_federation
from fugas_app.store.files import COMMAND_LOCK, WRITER_LOCK, locked
from fugas_app.store.ledger import (
    check_training,
    on_record,
    require_ready,
    telling_whether_recorded,
)
from fugas_app.store.manifest import Kind, Manifest
from fugas_app.store.manifest_file import find_manifest, load_manifest
from strategies import RETRAIN


def _stored(manifest: Manifest) -> Flat:
    # Permission to rebind an id holds for one command only.
    stored = manifest.settings.flat() | {"federation.rebind": ()}
    # A method from a script or a notebook keeps its results, but can run only there.
    here = [
        m
        for m in stored["methods"]
        if not m.startswith("__main__:") or is_defined_here(m.partition("@")[0])
    ]
    return stored | {"methods": here or [RETRAIN]}


def _settings(
    source: str | None, overrides: Flat, kind: Kind, reuse: Path | None = None
) -> tuple[Settings, Path]:
    """Without a preset or file, a folder that holds a run supplies its own settings."""
    defaults: Flat = {"recover.rounds": "auto"} if kind == "federation" else {}
    settings = build_settings(source, overrides, defaults)
    name = Path(source or settings.preset or "run").stem
    if source is None and settings.preset is None:
        manifest = find_manifest(Path(settings.out), kind) if settings.out else None
        if manifest is not None:
            settings = build_settings(None, overrides, _stored(manifest))
        elif reuse is not None:
            reused = _stored(load_manifest(reuse, kind)) | {"out": None}
            settings = build_settings(None, overrides, reused)
        elif kind == "comparison" and not any(key.startswith("data.") for key in overrides):
            settings, name = build_settings("quickstart", overrides), "quickstart"
    if kind == "federation":
        name += "-train"
    out = Path(settings.out or os.path.abspath(Path("runs") / name))
    stored = find_manifest(out, kind) if kind == "federation" else None
    if stored and stored.settings.record.sums and (source or overrides.get("preset")):
        # A preset that says nothing of the sums must not end their record.
        settings = build_settings(source, overrides, defaults | {"record.sums": True})
    return settings.model_copy(update={"out": str(out)}), out


def _prepared(job: Job, out: Path, manifest: Manifest | None) -> tuple[Job, Setup | None]:
    """Check what can be checked here. Returns the job, and a simulation's setup."""
    from clients.node import close_data
    from fugas_app.launch.submit import connection
    from fugas_app.operations import preflight

    if job.superlink is not None:
        if job.in_process:
            raise InputError(
                f"this run is on the SuperLink {quoted(job.superlink)}, not in process."
            )
        return job.model_copy(update={"tls": not connection(job.superlink).get("insecure")}), None
    close_data()
    clients = preflight.count_clients(job.settings, manifest)
    job = job.model_copy(update={"settings": job.settings.model_copy(update={"clients": clients})})
    if job.command == "compare":
        check_comparison(job.settings, out, job.redo)
    if job.reuse:
        check_reuse(job.settings, Path(job.reuse))
    return job, preflight.try_out(job, manifest)


def _run_here(job: Job, watcher: terminal.Watcher) -> str:
    from fugas_app.federation.transport import Transport
    from fugas_app.jobs.run_job import run_job
    from fugas_app.launch.in_process import local_simulation

    with local_simulation() as grid:
        return run_job(job, Transport(grid), Relay(watcher))


def _run_without_nodes(job: Job, out: Path) -> str:
    from fugas_app.jobs.run_job import run_job

    with locked(out, COMMAND_LOCK), terminal.watching() as watcher:
        return run_job(job, None, Relay(watcher))


def _run(job: Job, out: Path, manifest: Manifest | None) -> str:
    """Run the job to its end. Returns the closing message, or raises the job's error."""
    if not job.needs_nodes:
        return _run_without_nodes(job, out)
    from clients.data.shared_cache import scratch_folder
    from fugas_app.launch.processes import private_folder
    from fugas_app.launch.submit import submit
    from fugas_app.operations import preflight

    if job.record_only and job.superlink is None:  # Nothing trains, so Ray would only cost time.
        job = job.model_copy(update={"in_process": True})
    with private_folder() as work, scratch_folder(None if job.in_process else work):
        job, setup = _prepared(job, out, manifest)
        with locked(out, COMMAND_LOCK), terminal.watching() as watcher:
            with locked(out, WRITER_LOCK, patience=3):  # Is a run still going on a SuperLink?
                pass
            if job.in_process:
                return _run_here(job, watcher)
            gpus = preflight.count_gpus(job.settings, remote=job.superlink is not None)
            per_gpu = preflight.workers_per_gpu(job.settings, setup) if gpus else 0
            closing = submit(job, work, gpus, watcher, per_gpu)
    if closing["status"]:
        raise (InputError if closing["status"] == BAD_INPUT else RunError)(closing["text"])
    return str(closing["text"])


def run_comparison(settings: Settings, out: Path, reuse: Path | None = None, **how: Any) -> str:
    """Run a comparison, and return its closing message. `how` holds further fields of the `Job`."""
    job = Job(
        command="compare", settings=settings, reuse=os.path.abspath(reuse) if reuse else None, **how
    )
    return _run(job, out, check_comparison(settings, out, job.redo)[1])


def comparison_settings(
    source: str | None, overrides: Flat, reuse: Path | None = None
) -> tuple[Settings, Path]:
    """Work out a comparison's settings and its folder from a preset or file and the overrides."""
    return _settings(source, overrides, "comparison", reuse)


def compare(source: str | None, overrides: Flat, reuse: Path | None = None, **how: Any) -> Path:
    """Run a comparison, print its table of results, and return its folder."""
    settings, out = comparison_settings(source, overrides, reuse)
    closing = run_comparison(settings, out, reuse, **how)
    show_results(out)
    terminal.say(closing)
    return out


def train(source: str | None, overrides: Flat, superlink: str | None, **how: Any) -> Path:
    """Train a federation, or train it further, and return its folder."""
    settings, out = _settings(source, overrides, "federation")
    manifest = find_manifest(out, "federation")
    check_training(out, manifest, settings)
    superlink = superlink or (manifest.superlink if manifest else None)
    job = Job(command="train", settings=settings, superlink=superlink, **how)
    terminal.say(_run(job, out, manifest))
    return out


def request_job(out: Path, overrides: Flat, superlink: str | None, **request: Any) -> Job:
    """Build the job for a request to forget, with the settings that the federation has stored."""
    manifest = load_manifest(out, "federation")
    settings = build_settings(None, overrides | {"out": str(out)}, _stored(manifest))
    require_same_federation(out, manifest, settings)
    job = Job(
        command="forget", settings=settings, superlink=superlink or manifest.superlink, **request
    )
    target, without = (
        with_ids_as_in(named, manifest.clients)
        for named in (job.target, RequestSpec(clients=job.without))
    )
    return job.model_copy(update={"target": target, "without": without.clients})


def run_forgetting(job: Job) -> None:
    """Run a job on a stored federation, and print its closing message."""
    out = Path(str(job.settings.out))
    if closing := _run(job, out, load_manifest(out)):
        terminal.say(closing)


def look_up(job: Job) -> None:
    """Have the sites look up requests that are on record. If they cannot now, they will later."""
    try:
        run_forgetting(job)
    except MistakenRequestError:
        raise
    except (InputError, RunError) as error:
        terminal.warn(f"the sites will check the request later, before they train: {error}")


def _awaited(job: Job, manifest: Manifest) -> tuple[str, ...] | None:
    if job.record_only:
        return tuple(job.target.sample_lists)
    # For whole clients, an exact head needs only the sums that it has.
    waiting = manifest.open_requests()
    only_clients = all(
        r.removal and r.target == RequestSpec(clients=r.target.clients) for r in waiting
    )
    return () if job.settings.is_exact and not job.target and only_clients else None


def forget(job: Job) -> bool:
    """Record the job's request, and honour it. Returns whether the audit still sees the data."""
    out = Path(str(job.settings.out))
    if job.record_only and not job.target:
        raise InputError("say what to record, with --client, --person, --class or --samples.")
    with telling_whether_recorded(out, job), on_record(out, job) as (job, inbox_name):
        manifest = load_manifest(out)
        job = job.model_copy(update={"awaited": _awaited(job, manifest)})
        if not job.record_only:
            require_ready(out, manifest)
            run_forgetting(job)
        elif job.awaited:
            look_up(job)
    manifest = load_manifest(out)
    if job.record_only:
        terminal.say("The request is on record, and its data is barred from training.")
        return False
    if not job.target and any(request.target.person for request in manifest.open_requests()):
        raise RunError("some people's requests could not be honoured, as said above.")
    return any(request.notice == inbox_name for request in manifest.still_seen())
