"""The ServerApp: it runs one job and writes that job's folder."""

from contextlib import suppress
from pathlib import Path

from flwr.app import Context
from flwr.common import GetPropertiesIns
from flwr.serverapp import Grid, ServerApp

from clients.protocol.run_setup import SITE_COUNT
from fugas_app.errors import RunError, explain, explain_any
from fugas_app.events import Reporter
from fugas_app.federation.admission import simulated_nodes
from fugas_app.federation.transport import Failure, Transport
from fugas_app.jobs.run_job import run_job
from fugas_app.operations.publishing import show_results
from fugas_app.settings.job import Job
from fugas_app.settings.keys import DEFAULT_CLIENTS, Settings
from fugas_app.settings.loading import from_run_config
from fugas_app.store.files import JOB, read_stored

app = ServerApp()
_FLOWERS_NODES = 2
"""How many nodes Flower simulates unless it is told a number. An app cannot change that."""


def _plain_settings(context: Context, transport: Transport) -> Settings:
    """Any simulated node can play any client, so Flower's default leaves their number to us."""
    settings = from_run_config(context.run_config)
    if settings.clients or not transport.simulated:
        return settings
    if len(nodes := simulated_nodes(transport, settings.federation.wait)) != _FLOWERS_NODES:
        return settings
    question = GetPropertiesIns({SITE_COUNT: settings.setup(0, None).model_dump_json()})
    (answer,) = transport.exchange([(nodes[0], question)], settings.federation.timeout)
    if isinstance(answer, Failure):
        raise RunError(f"the data cannot be opened: {answer.reason}")
    clients = answer.properties[SITE_COUNT] or DEFAULT_CLIENTS
    return settings.model_copy(update={"clients": clients})


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the job that the run config names, and report how it ended."""
    # `fugas` names a job's file. Plain `flwr run` sends settings, and gets a comparison.
    sent = str(context.run_config.get("job", ""))
    reporter, transport = Reporter(as_json=bool(sent)), Transport(grid)
    try:
        if sent:
            advice = "Give the command on the SuperLink's machine, in a folder that both can use."
            job = read_stored(Path(sent), lambda p: Job.model_validate_json(p.read_bytes()), advice)
        else:
            job = Job(command="compare", settings=_plain_settings(context, transport))
        closing = run_job(job, transport, reporter)
        if not sent:
            show_results(Path(str(job.settings.out)))
        reporter.finish(0, closing)
    except Exception as error:
        reporter.finish(*explain_any(error))
        # Raising is what marks the run as failed in `flwr ls`.
        raise error from (None if explain(error) else error.__cause__)
    finally:
        if sent and Path(sent).name == JOB:  # This tells the command that the job was not killed.
            with suppress(OSError):
                Path(sent).unlink()
