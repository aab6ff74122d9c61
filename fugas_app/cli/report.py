"""`fugas report` and `fugas upload`: publish a stored run as a page, or to W&B."""

from collections.abc import Sequence
from pathlib import Path

from clients.common.errors import InputError
from fugas_app import terminal
from fugas_app.errors import RunError
from fugas_app.operations.publishing import publish, show_results
from fugas_app.settings.keys import WandbSettings
from fugas_app.settings.loading import Flat, build_settings
from fugas_app.settings.name_checks import with_names
from fugas_app.store.files import exclusive
from fugas_app.store.manifest_file import load_manifest


def report(out: Path, names: Sequence[str] = ()) -> None:
    """Write one run's report again, after storing any new display `names` for its methods."""
    manifest = load_manifest(out)
    if names:
        with exclusive(out):
            manifest = load_manifest(out, "comparison")
            manifest.settings = with_names(manifest.settings, names)
            manifest.save(out)
    publish(out, WandbSettings())
    if manifest.kind == "comparison":
        show_results(out)
    terminal.say(f"Report: {out / 'report.html'}")


def report_several(folders: Sequence[Path], out: Path | None, names: Sequence[str]) -> None:
    """Write one report that sets several comparisons side by side."""
    from fugas_app.report.joint_report import report_across

    out = out or folders[0].resolve().with_name("+".join(f.resolve().name for f in folders)[:200])
    terminal.show_table(report_across(folders, out, names))
    terminal.say(f"Report: {out / 'report.html'}")


def upload(out: Path, overrides: Flat, again: bool = False) -> None:
    """Send the run in `out` to W&B. With `again`, that includes what was sent before."""
    stored = load_manifest(out).settings.flat() | {"wandb.mode": "online"}
    wandb = build_settings(None, overrides, stored).wandb
    if wandb.mode == "off" or any(not key.startswith("wandb.") for key in overrides):
        raise InputError('upload takes only wandb.* settings, and wandb.mode cannot be "off".')
    if failure := publish(out, wandb, again):
        raise RunError(f"W&B failed: {failure}")
    terminal.say("Sent to W&B." if wandb.mode == "online" else f"Written to {out / 'wandb'}.")
