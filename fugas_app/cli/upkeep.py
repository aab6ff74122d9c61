"""The commands that only read a stored run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from clients.common.errors import InputError, listing, suggestion
from fugas_app.audit.assessment import ORIGINAL, SeedAudit
from fugas_app.audit.wording import still_open
from fugas_app.cli import display
from fugas_app.errors import RunError
from fugas_app.settings.keys import WandbSettings
from fugas_app.settings.naming import display_names, with_names
from fugas_app.settings.sources import Flat, build_settings
from fugas_app.store.files import exclusive, sha256_of, write_whole
from fugas_app.store.integrity import current_phase, out_of_date, require_up_to_date
from fugas_app.store.manifest import Manifest, load_manifest
from fugas_app.store.phase import PhaseFolder


class Choice(NamedTuple):
    """One of a comparison's models."""

    method: str | None = None
    seed: int | None = None
    stage: str | None = None
    request: int | None = None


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


def _compared(out: Path, manifest: Manifest, which: Choice) -> PhaseFolder:
    labels = [ORIGINAL, *(method.label for method in manifest.methods)]
    if which.method not in labels:
        raise InputError(
            f"say which model, with --method. {suggestion(which.method or '', labels)}"
        )
    records = [
        r
        for r in manifest.seeds
        if which.seed in (None, r.seed) and which.request in (None, r.request)
    ]
    if len(records) != 1:
        choices = (
            f"--seed {r.seed}" + f" --request {r.request}" * bool(r.request) for r in manifest.seeds
        )
        raise InputError(f"say which run of {out}. Choose from {listing(choices)}.")
    phases = SeedAudit(out, manifest, records[0]).phases(which.method)
    finished = {stage: phase for stage, phase in phases.items() if phase.done}
    stage = which.stage or next((s for s in reversed(finished) if s != "returned"), "")
    if stage not in finished:
        raise InputError(f"that stage has no model. The finished ones are {listing(finished)}.")
    return finished[stage]


def export(out: Path, file: Path, which: Choice | None = None) -> None:
    manifest, which = load_manifest(out), which or Choice()
    if manifest.kind == "comparison":
        current = _compared(out, manifest, which)
    elif which != Choice():
        raise InputError(f"{out} is a federation, which exports only its current model.")
    else:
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
