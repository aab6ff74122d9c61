"""`fugas upload`: send a stored run to W&B."""

from pathlib import Path

from clients.common.errors import InputError
from fugas_app import terminal
from fugas_app.errors import RunError
from fugas_app.operations.publishing import publish
from fugas_app.settings.loading import Flat, build_settings
from fugas_app.store.manifest_file import load_manifest


def upload(out: Path, overrides: Flat, again: bool = False) -> None:
    """Send the run in `out` to W&B. With `again`, that includes what was sent before."""
    stored = load_manifest(out).settings.flat() | {"wandb.mode": "online"}
    wandb = build_settings(None, overrides, stored).wandb
    if wandb.mode == "off" or any(not key.startswith("wandb.") for key in overrides):
        raise InputError('upload takes only wandb.* settings, and wandb.mode cannot be "off".')
    if failure := publish(out, wandb, again):
        raise RunError(f"W&B failed: {failure}")
    terminal.say("Sent to W&B." if wandb.mode == "online" else f"Written to {out / 'wandb'}.")
