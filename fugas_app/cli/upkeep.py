"""`fugas report` and `fugas upload`, which publish a stored run."""

import os
from collections.abc import Sequence
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.cli import display
from fugas_app.errors import RunError
from fugas_app.settings.keys import WandbSettings
from fugas_app.settings.naming import display_names, with_names
from fugas_app.settings.sources import Flat, build_settings
from fugas_app.store.files import exclusive
from fugas_app.store.manifest import load_manifest


def _refuse(message: str) -> None:
    raise InputError(message)


def _publish(out: Path, wandb: WandbSettings, again: bool = False) -> str | None:
    from fugas_app.report.publishing import publish_comparison, publish_federation
    from fugas_app.report.tracking import SENT, Tracker

    with exclusive(out):
        if again:
            (out / SENT).unlink(missing_ok=True)
        manifest, tracker = load_manifest(out), Tracker(wandb, Path(os.path.abspath(out)))
        if manifest.kind == "comparison":
            publish_comparison(out, manifest, tracker, display.warn)
        else:
            publish_federation(out, manifest, tracker, _refuse)
        return tracker.close()


def show_results(out: Path) -> None:
    from fugas_app.report.results import lines_of, read_results, summary_table

    names = display_names(load_manifest(out).settings)
    display.show_table(summary_table(lines_of(read_results(out), names)))


def report(out: Path, names: Sequence[str] = ()) -> None:
    manifest = load_manifest(out)
    if names:
        with exclusive(out):
            manifest = load_manifest(out, "comparison")
            manifest.settings = with_names(manifest.settings, names)
            manifest.save(out)
    _publish(out, WandbSettings())
    if manifest.kind == "comparison":
        show_results(out)
    display.say(f"Report: {out / 'report.html'}")


def report_several(folders: Sequence[Path], out: Path | None, names: Sequence[str]) -> None:
    from fugas_app.report.across import report_across

    out = out or folders[0].resolve().with_name("+".join(f.resolve().name for f in folders)[:200])
    display.show_table(report_across(folders, out, names))
    display.say(f"Report: {out / 'report.html'}")


def upload(out: Path, overrides: Flat, again: bool = False) -> None:
    stored = load_manifest(out).settings.flat() | {"wandb.mode": "online"}
    wandb = build_settings(None, overrides, stored).wandb
    if wandb.mode == "off" or any(not key.startswith("wandb.") for key in overrides):
        raise InputError('upload takes only wandb.* settings, and wandb.mode cannot be "off".')
    if failure := _publish(out, wandb, again):
        raise RunError(f"W&B failed: {failure}")
    display.say("Sent to W&B." if wandb.mode == "online" else f"Written to {out / 'wandb'}.")
