"""The commands that only read a stored run."""

import os
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.audit.wording import still_open
from fugas_app.cli import display
from fugas_app.errors import RunError
from fugas_app.settings.keys import WandbSettings
from fugas_app.settings.sources import Flat, build_settings
from fugas_app.store.files import exclusive, sha256_of, write_whole
from fugas_app.store.integrity import current_phase, out_of_date, require_up_to_date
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


def report(out: Path) -> None:
    from fugas_app.report.results import lines_of, read_results, summary_table

    kind = load_manifest(out).kind
    _publish(out, WandbSettings())
    if kind == "comparison":
        display.show_table(summary_table(lines_of(read_results(out))))
    display.say(f"Report: {out / 'report.html'}")


def upload(out: Path, overrides: Flat, again: bool = False) -> None:
    stored = load_manifest(out).settings.flat() | {"wandb.mode": "online"}
    wandb = build_settings(None, overrides, stored).wandb
    if wandb.mode == "off" or any(not key.startswith("wandb.") for key in overrides):
        raise InputError('upload takes only wandb.* settings, and wandb.mode cannot be "off".')
    if failure := _publish(out, wandb, again):
        raise RunError(f"W&B failed: {failure}")
    display.say("Sent to W&B." if wandb.mode == "online" else f"Written to {out / 'wandb'}.")


def export(out: Path, file: Path) -> None:
    manifest = load_manifest(out, "federation")
    require_up_to_date(out, manifest)
    current = current_phase(out, manifest)
    if file.suffix != ".safetensors" or file.is_dir():
        raise InputError(f"{file} is not the name of a .safetensors file.")
    current.weights()  # Refuses a damaged file.
    if file.exists() and sha256_of(file) != sha256_of(current.model):
        raise InputError(
            f"{file} exists, and holds something else. Delete it, or use another name."
        )
    write_whole(file, current.model.read_bytes())
    for sentence in filter(None, [out_of_date(manifest), *still_open(manifest)]):
        display.warn(sentence)
    display.say(f"Wrote {file} (SHA-256 {sha256_of(file)}).")
