"""`fugas export`: a stored model as a file of its own."""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from clients.common.errors import InputError, quoted_list, suggestion
from fugas_app import terminal
from fugas_app.audit.comparison_audit import ORIGINAL, SeedAudit
from fugas_app.audit.receipt_text import still_open
from fugas_app.settings.name_checks import display_names
from fugas_app.store.export import (
    honoured,
    request_token,
    split_statement,
    whole_model,
    with_statement,
    write_export_list,
)
from fugas_app.store.files import sha256_of, write_whole
from fugas_app.store.integrity import checked, current_phase, out_of_date, require_up_to_date
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import FROZEN, PhaseFolder
from fugas_app.store.signing import signing_key
from fugas_app.store.tensors import read_arrays, read_facts
from strategies import EXACT


class ModelChoice(NamedTuple):
    """One of a comparison's models."""

    method: str | None = None
    seed: int | None = None
    stage: str | None = None
    request: int | None = None


def _compared(out: Path, manifest: Manifest, which: ModelChoice) -> PhaseFolder:
    labels = [ORIGINAL, *(method.label for method in manifest.methods)]
    labels += {EXACT} & {*manifest.settings.methods}
    by_name = {name: label for label, name in display_names(manifest.settings).items()}
    if which.method not in labels:
        which = which._replace(method=by_name.get(which.method or "", which.method))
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
            f"--seed {r.seed} --request {r.request}" if r.request else f"--seed {r.seed}"
            for r in manifest.seeds
        )
        raise InputError(f"say which run of {out}. Choose from {quoted_list(choices)}.")
    phases = SeedAudit(out, manifest, records[0]).phases(which.method)
    finished = {stage: phase for stage, phase in phases.items() if phase.done}
    stage = which.stage or next((s for s in reversed(finished) if s != "returned"), "")
    if stage not in finished:
        raise InputError(f"that stage has no model. The finished ones are {quoted_list(finished)}.")
    return finished[stage]


def _list_files(folder: Path, file: Path, out: Path, manifest: Manifest) -> None:
    try:
        write_export_list(folder, file, out if manifest.kind == "federation" else None)
    except InputError as error:
        terminal.warn(f"the list of the files in {folder.name}/ is not signed: {error}")
        write_export_list(folder, file, None)


def _write_folders(file: Path, out: Path, manifest: Manifest) -> None:
    from clients.local.model_setup import pretrained_model
    from clients.local.state_dict import load_named

    settings, classes = manifest.settings, manifest.form.classes
    model = pretrained_model(settings.model, manifest.form, settings.finetune, settings.data)
    load_named(model, read_arrays(file)[0])
    # A new folder is listed, so that no file which was in the target before is signed for.
    with TemporaryDirectory(prefix=f".{file.name}-", dir=file.parent) as draft:
        for folder in model.save_folders(Path(draft), classes):
            _list_files(folder, file, out, manifest)
            target = file.with_suffix("") / folder.name
            target.mkdir(parents=True, exist_ok=True)
            for written in folder.iterdir():
                written.replace(target / written.name)
            terminal.say(f"Wrote {target}.")


def _stated(content: bytes, out: Path, manifest: Manifest) -> bytes:
    if not (requests := honoured(manifest)):
        return content
    try:
        key = signing_key(out)
    except InputError as error:
        terminal.warn(f"the export does not state which requests it honours: {error}")
        return content
    return with_statement(content, key, (request_token(key, request) for request in requests))


def export(out: Path, file: Path, which: ModelChoice | None = None, force: bool = False) -> None:
    """Write a federation's current model, or the chosen model of a comparison, to `file`."""
    manifest = load_manifest(out)
    which = which or ModelChoice()
    if manifest.kind == "comparison":
        current = _compared(out, manifest, which)
    elif which != ModelChoice():
        raise InputError(f"{out} is a federation, which exports only its current model.")
    else:
        require_up_to_date(out, manifest)
        current = current_phase(out, manifest)
        if (waiting := still_open(manifest)) and not force:
            raise InputError(f"{waiting[0]} Honour it first, or export all the same with --force.")
    if file.suffix != ".safetensors" or file.is_dir():
        raise InputError(f"{file} is not the name of a .safetensors file.")
    current.weights()  # Refuses a damaged file.
    home = out if manifest.kind == "federation" else out / current.path.relative_to(out).parts[0]
    if (frozen := manifest.start_file(home, FROZEN)).relative_to(out).as_posix() in manifest.hashes:
        checked(out, manifest, frozen)
    content = whole_model(current.model, frozen)
    if file.exists() and split_statement(file)[0] != hashlib.sha256(content).hexdigest():
        raise InputError(
            f"{file} exists, and holds something else. Delete it, or use another name."
        )
    has_folder = manifest.settings.is_pretrained and read_facts(current.model).get("mode") != EXACT
    if has_folder and file.with_suffix("").exists() and not file.exists():
        raise InputError(
            f"{file.with_suffix('')} exists, and the export would go there too. Use another name."
        )
    write_whole(file, _stated(content, out, manifest), shared=True)
    for sentence in filter(None, [out_of_date(manifest), *still_open(manifest)]):
        terminal.warn(sentence)
    terminal.say(f"Wrote {file} (SHA-256 {sha256_of(file)}).")
    if has_folder:
        _write_folders(file, out, manifest)
