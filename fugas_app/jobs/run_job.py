"""Run one job over a transport, and keep its log."""

from functools import partial
from pathlib import Path

from clients.common.errors import InputError
from clients.protocol.instructions import Scope
from fugas_app.errors import RejectedError, explain_any
from fugas_app.events import Reporter
from fugas_app.federation.members import Federation
from fugas_app.federation.transport import Transport
from fugas_app.jobs.connect import connect_clients
from fugas_app.offline import restore_home
from fugas_app.pipeline.honour import honour, record
from fugas_app.pipeline.run import Run
from fugas_app.settings.job import Job
from fugas_app.store.files import LOG, WRITER_LOCK, locked
from fugas_app.store.manifest_file import find_manifest
from fugas_app.store.signing import create_keys


def _look_up(federation: Federation | None, run: Run) -> None:
    if federation:
        others = run.manifest.clients.keys() - set(run.job.awaited or ())
        connect_clients(
            federation,
            run.job,
            run.out,
            run.manifest,
            lambda: Scope(excluded=run.manifest.requested()),
            run.asked,
            others,
            agrees_anew=True,
        )


def _forget(job: Job, federation: Federation | None, out: Path, reporter: Reporter) -> str:
    from fugas_app.report.publishing import publish_and_close

    try:
        if job.settings.is_exact:
            from fugas_app.jobs.exact.forgetting import ExactBackend
            from fugas_app.jobs.exact.rounds import one_version_only

            with one_version_only(out):
                closing = honour(job, out, reporter, partial(ExactBackend, federation))
        else:
            from fugas_app.jobs.forgetting import TrainedBackend

            assert federation is not None
            closing = honour(job, out, reporter, partial(TrainedBackend, federation))
    except RejectedError:
        publish_and_close(out, job, reporter.warn)
        raise
    publish_and_close(out, job, reporter.warn)
    return closing


def _run(job: Job, transport: Transport | None, out: Path, reporter: Reporter) -> str:
    needed = transport if job.needs_nodes else None
    federation = Federation(needed, job.settings, reporter) if needed else None
    restore_home()
    if job.record_only:
        return record(job, out, reporter, partial(_look_up, federation))
    if job.command == "forget":
        return _forget(job, federation, out, reporter)
    assert federation is not None
    # Imported late, so that bad settings are refused before torch loads.
    if job.command == "compare":
        from fugas_app.jobs.comparison import compare as work
    elif job.settings.is_exact:
        from fugas_app.jobs.exact.training import train as work
    else:
        from fugas_app.jobs.training import train as work
    return work(federation, job, out)


def run_job(job: Job, transport: Transport | None, reporter: Reporter) -> str:
    """Run the job while holding its folder's lock, and return the closing message.

    A job that needs no nodes can do without a transport.
    """
    if job.settings.out is None:
        raise InputError("set out to the folder that the results should go to.")
    out = Path(job.settings.out)
    find_manifest(out, "comparison" if job.command == "compare" else "federation")
    with locked(out, WRITER_LOCK, patience=3):
        reporter.log_file = out / LOG
        reporter.log("start", f"fugas {job.command}")
        try:
            closing = _run(job, transport, out, reporter)
            if job.command == "train":  # So that sites can be given the public key from the start.
                create_keys(out)
        except Exception as error:
            reporter.log("error", explain_any(error)[1])
            raise
        reporter.log("done", closing)
        return closing
