"""The commands that run Flower: each checks what it can, then submits a job."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clients.common.errors import InputError
from fugas_app.cli import display
from fugas_app.errors import BAD_INPUT, MistakenRequestError, RunError
from fugas_app.report.results import lines_of, read_results, summary_table
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.settings.sources import Flat, build_settings
from fugas_app.store.agreement import check_comparison
from fugas_app.store.files import COMMAND_LOCK, WRITER_LOCK, locked
from fugas_app.store.ledger import (
    check_training,
    notice_of,
    on_record,
    require_ready,
)
from fugas_app.store.manifest import Kind, Manifest, find_manifest, load_manifest


def _stored(manifest: Manifest) -> Flat:
    # Leave to rebind an id holds for one command only.
    return manifest.settings.flat() | {"federation.rebind": ()}


def _settings(source: str | None, overrides: Flat, kind: Kind) -> tuple[Settings, Path]:
    """Without a preset or file, a folder that holds a run supplies its own settings."""
    settings = build_settings(source, overrides)
    if source is None and settings.preset is None:
        manifest = find_manifest(Path(settings.out), kind) if settings.out else None
        if manifest is not None:
            settings = build_settings(None, overrides, _stored(manifest))
        elif kind == "comparison" and not any(key.startswith("data.") for key in overrides):
            settings = build_settings("quickstart", overrides)
    name = Path(source or settings.preset or "run").stem + (
        "" if kind == "comparison" else "-train"
    )
    out = Path(settings.out or os.path.abspath(Path("runs") / name))
    return settings.model_copy(update={"out": str(out)}), out


def _run(job: Job, out: Path, manifest: Manifest | None) -> str:
    """Returns the closing message, or raises the job's error."""
    from clients.data.scratch import SCRATCH
    from fugas_app.cli import preflight
    from fugas_app.launch.processes import private_folder
    from fugas_app.launch.submit import connection, submit

    with private_folder() as work:
        gpus = 0
        if job.superlink is None:
            counted = job.settings.model_copy(
                update={"clients": preflight.count_clients(job.settings, manifest)}
            )
            job = job.model_copy(update={"settings": counted})
            if manifest and job.command == "compare":
                check_comparison(counted, out)
            os.environ[SCRATCH] = str(work)
            preflight.try_out(job, manifest)
            gpus = preflight.count_gpus(counted)
        else:
            job = job.model_copy(update={"tls": not connection(job.superlink).get("insecure")})
        with locked(out, COMMAND_LOCK), display.watching() as watcher:
            with locked(out, WRITER_LOCK, patience=3):  # Is a run still going on a SuperLink?
                pass
            closing = submit(job, work, gpus, watcher)
    if closing["status"]:
        raise (InputError if closing["status"] == BAD_INPUT else RunError)(closing["text"])
    return str(closing["text"])


def run_comparison(
    settings: Settings, out: Path, superlink: str | None, report: bool = True
) -> str:
    _, manifest = check_comparison(settings, out)
    job = Job(command="compare", settings=settings, superlink=superlink, report=report)
    return _run(job, out, manifest)


def comparison_settings(source: str | None, overrides: Flat) -> tuple[Settings, Path]:
    return _settings(source, overrides, "comparison")


def compare(source: str | None, overrides: Flat, superlink: str | None) -> None:
    settings, out = comparison_settings(source, overrides)
    closing = run_comparison(settings, out, superlink)
    display.show_table(summary_table(lines_of(read_results(out))))
    display.say(closing)


def train(
    source: str | None, overrides: Flat, superlink: str | None, confirmed: Sequence[str] = ()
) -> None:
    settings, out = _settings(source, overrides, "federation")
    manifest = find_manifest(out, "federation")
    check_training(out, manifest, settings)
    superlink = superlink or (manifest.superlink if manifest else None)
    job = Job(command="train", settings=settings, superlink=superlink, confirmed=tuple(confirmed))
    display.say(_run(job, out, manifest))


def request_job(out: Path, overrides: Flat, superlink: str | None, **request: Any) -> Job:
    manifest = load_manifest(out, "federation")
    settings = build_settings(None, overrides | {"out": str(out)}, _stored(manifest))
    return Job(
        command="forget", settings=settings, superlink=superlink or manifest.superlink, **request
    )


def forget(job: Job) -> None:
    out = Path(str(job.settings.out))
    with on_record(out, job) as (job, notice):
        try:
            require_ready(out, manifest := load_manifest(out))
            display.say(_run(job, out, manifest))
        except MistakenRequestError:
            raise
        except (InputError, RunError) as error:
            waiting = load_manifest(out).open_requests()
            if not notice or "not adopted" in str(error) or notice not in map(notice_of, waiting):
                raise
            kind = InputError if isinstance(error, InputError) else RunError
            raise kind(
                f"{error} The request is on record, and its data stays out of training. Give the "
                "same command again to honour it."
            ) from None
