"""Write the report of a stored run, send it to W&B, or print its results."""

import os
from pathlib import Path

from clients.common.errors import InputError
from fugas_app import terminal
from fugas_app.settings.keys import WandbSettings
from fugas_app.settings.name_checks import display_names
from fugas_app.store.files import exclusive
from fugas_app.store.manifest_file import load_manifest

_DISPENSABLE = ("Trigger acc.", "JS to Retrain", "MIA AUC", "Extraction", "Seconds")
_NOTES = {"told the poison": "as in its paper, it was told which samples were poisoned"}
_MEANINGS = {
    "Stage": "before the request, after the method, and after some more training",
    "Accuracy": "on the held-out data of the clients that stay",
    "ASR": "how often the leaving client's backdoor still works. Lower is better",
    "Tracer z": "within ±2.5, the model shows no trace of the data",
    "Canary z": "within ±2.5, the model shows no trace of the client",
    "JS to Retrain": "how far its answers are from those of a full retraining",
    "MIA AUC": "at 0.5, an attacker cannot tell which samples it trained on",
    "Verdict": "what these tests can see. The report gives each one's reason",
}
_VERDICTS = {
    "masked": "the main test passes, but another does not",
    "damaged": "the model works too badly to be used",
}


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
    from fugas_app.report.results import lines_of, read_results, summary_table

    settings = load_manifest(out).settings
    lines = lines_of(read_results(out), display_names(settings))
    heading, *rows = summary_table(lines)
    # That a method diverged or was helped stands below the table, which would be too wide.
    notes = {f"{line.name}: {_NOTES.get(note, note)}." for line in lines for note in line.notes()}
    rows = [[*row[:-1], line.verdict(notes=False)] for row, line in zip(rows, lines, strict=True)]
    shown = terminal.show_table([heading, *rows], _DISPENSABLE)
    legend = [f"{column}: {_MEANINGS[column]}." for column in shown if column in _MEANINGS]
    given = {row[-1] for row in rows}
    legend += [f"  {verdict}: {text}." for verdict, text in _VERDICTS.items() if verdict in given]
    if not settings.leaves_traces:
        legend.append("With no tracer or canary, the tests can miss much that a model memorised.")
    terminal.say("\n".join([*legend, *sorted(notes)]))
