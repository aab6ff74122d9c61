"""Write the report of a stored run, send it to W&B, or print its results."""

import os
from pathlib import Path

from clients.common.errors import InputError
from fugas_app import terminal
from fugas_app.settings.keys import WandbSettings
from fugas_app.settings.name_checks import display_names
from fugas_app.store.files import exclusive
from fugas_app.store.manifest_file import load_manifest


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
    """Print a comparison's results as a table."""
    from fugas_app.report.results import lines_of, read_results, summary_table

    names = display_names(load_manifest(out).settings)
    terminal.show_table(summary_table(lines_of(read_results(out), names)))
