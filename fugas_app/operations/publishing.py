"""Write the report of a stored run, send it to W&B, or print its results."""

import os
from pathlib import Path

from clients.common.errors import InputError
from fugas_app import terminal
from fugas_app.settings.keys import WandbSettings
from fugas_app.settings.name_checks import display_names
from fugas_app.store.files import exclusive
from fugas_app.store.manifest_file import load_manifest

_DISPENSABLE = ("Trigger acc.", "JS to Retrain", "MIA AUC", "Extraction", "Seconds", "TPR at 1%")


def _refuse(message: str) -> None:
    raise InputError(message)


def publish(out: Path, wandb: WandbSettings, again: bool = False) -> str | None:
    """Write a run's report and send the run to W&B. Returns why W&B failed, if it did."""
    from fugas_app.report.publishing import publish_comparison, publish_federation
    from fugas_app.report.wandb_logging import SENT, Tracker

    with exclusive(out):
        if again:
            (out / SENT).unlink(missing_ok=True)
        manifest, tracker = load_manifest(out), Tracker(wandb, Path(os.path.abspath(out)))
        if manifest.kind == "comparison":
            publish_comparison(out, manifest, tracker, terminal.warn)
        else:
            publish_federation(out, manifest, tracker, _refuse)
        return tracker.close()


def show_results(out: Path) -> None:
    """Print a comparison's results as a table, and say what its columns mean."""
    from fugas_app.report.legend import legend
    from fugas_app.report.results import lines_of, read_results, summary_table

    settings = load_manifest(out).settings
    lines = lines_of(read_results(out), display_names(settings))
    heading, *rows = summary_table(lines)
    # That a method diverged or was helped stands below the table, which would be too wide.
    rows = [[*row[:-1], line.verdict(notes=False)] for row, line in zip(rows, lines, strict=True)]
    shown = terminal.show_table([heading, *rows], _DISPENSABLE)
    terminal.say("\n".join(legend(shown, lines)))
    if not (settings.leaves_traces or settings.audit.shadows):
        terminal.say("With no tracer or canary, the tests can miss much that a model memorised.")
