"""The ServerApp: it runs one job and writes that job's folder."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from clients.common.errors import InputError
from fugas_app.errors import FAILED, explain
from fugas_app.events import Reporter
from fugas_app.federation.members import Federation
from fugas_app.federation.transport import Transport
from fugas_app.offline import restore_home
from fugas_app.settings.job import Job
from fugas_app.settings.sources import from_run_config
from fugas_app.store.files import WRITER_LOCK, locked, read_stored
from fugas_app.store.manifest import find_manifest

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    # `fugas` names a job's file. Plain `flwr run` sends settings, and gets a comparison.
    sent = str(context.run_config.get("job", ""))
    reporter = Reporter(as_json=bool(sent))
    try:
        if sent:
            advice = "Give the command on the SuperLink's machine, in a folder that both can use."
            job = read_stored(Path(sent), lambda p: Job.model_validate_json(p.read_bytes()), advice)
        else:
            job = Job(command="compare", settings=from_run_config(context.run_config))
        reporter.finish(0, run_job(job, Transport(grid), reporter))
    except Exception as error:
        explained = explain(error)
        reporter.finish(*explained or (FAILED, f"{type(error).__name__}: {error}"))
        # Raising is what marks the run as failed in `flwr ls`.
        raise error from (None if explained else error.__cause__)


def run_job(job: Job, transport: Transport, reporter: Reporter) -> str:
    """Returns the closing message."""
    if job.settings.out is None:
        raise InputError("set out to the folder that the results should go to.")
    out = Path(job.settings.out)
    find_manifest(out, "comparison" if job.command == "compare" else "federation")
    with locked(out, WRITER_LOCK, patience=3):
        federation = Federation(transport, job.settings, reporter)
        restore_home()
        # Imported late, so that bad settings are refused before torch loads.
        if job.command == "compare":
            from fugas_app.jobs.comparison import compare

            return compare(federation, job, out)
        from fugas_app.jobs.forgetting import forget
        from fugas_app.jobs.training import train

        return (train if job.command == "train" else forget)(federation, job, out)
