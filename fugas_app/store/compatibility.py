"""Refuse to mix two different runs in one folder."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from clients.common.errors import InputError, quoted, suggestion
from clients.common.references import is_reference, load_reference
from fugas_app.settings.code_digest import differ, source_digest
from fugas_app.settings.keys import Settings
from fugas_app.settings.method_registry import RETIRED
from fugas_app.settings.methods import Method, resolve_all
from fugas_app.settings.name_checks import check_augmentation
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import find_manifest, load_manifest
from strategies import EXACT, METHODS

_FREE_IN_A_COMPARISON = (
    *("preset", "out", "methods", "names", "beside-paper", "seeds"),
    *("device", "workers", "gpus", "record", "federation", "wandb"),
    *("audit.second-retrain", "audit.landscape", "audit.max-accuracy-drop"),
    *("audit.max-loss-rise", "audit.shadows", *METHODS),
)
_SHAPING_PRETRAINING = (
    *("clients", "task", "model", "finetune", "weights"),
    *("data", "train", "tracer", "canaries"),
)
_FIXED_IN_A_FEDERATION = (
    *("seeds", "task", "model", "finetune", "weights"),
    *("data", "backdoor", "tracer", "train.mode"),
)
_FREE_DATA_KEYS = (
    *("data.path", "data.decimal", "data.ignore-columns", "data.augment"),
    *("data.id-column", "data.missing", "data.date-format", "data.columns"),
    *("data.encoding", "data.separator", "data.quoting", "data.not-missing"),
    "data.drop-unlabelled",
)


def _under(key: str, prefixes: Sequence[str]) -> bool:
    return key in prefixes or key.partition(".")[0] in prefixes


def _require_equal(
    folder: Path,
    stored: Settings,
    given: Settings,
    fixed: Callable[[str], bool],
    way: str = "Choose another --out",
) -> None:
    old, new = stored.flat(), given.flat()
    changed = [key for key in old if fixed(key) and old[key] != new[key]]
    if changed:
        details = "; ".join(
            f"{key} is {json.dumps(old[key])} there and {json.dumps(new[key])} here"
            for key in changed[:3]
        )
        raise InputError(f"{folder} holds a different run: {details}. {way}, or use its settings.")


def model_source(settings: Settings, whole_files: bool = True) -> str | None:
    """Digest the code of the user's own model and task. With neither, give None."""
    own = filter(is_reference, (settings.model, settings.task))
    return (
        " ".join(source_digest(load_reference(reference), whole_files) for reference in own) or None
    )


def _require_same_model(folder: Path, manifest: Manifest, settings: Settings) -> None:
    # A federation lives long, and its model's file may also hold its data, which must change.
    stored = manifest.model_source
    if stored and differ(stored, model_source(settings, manifest.kind == "comparison")):
        names = {"model": settings.model, "task": settings.task}
        own = [f"the {kind} {quoted(name)}" for kind, name in names.items() if is_reference(name)]
        raise InputError(
            f"the code of {' or '.join(own)} has changed since {folder} was trained. Undo that, or "
            "train in a new --out."
        )


def _require_same_comparison(
    folder: Path,
    manifest: Manifest,
    settings: Settings,
    methods: Sequence[Method],
    redo: Sequence[str],
) -> None:
    def fixed(key: str) -> bool:
        unknown = key == "clients" and settings.clients is None
        return not unknown and not _under(key, _FREE_IN_A_COMPARISON)

    old, new = manifest.settings.flat(), settings.flat()
    shaping = (*_SHAPING_PRETRAINING, "backdoor")
    reusable = all(old[key] == new[key] for key in old if fixed(key) and _under(key, shaping))
    way = "Choose another --out"
    if reusable:
        way += " (with --from, it can reuse this pretraining)"
    _require_equal(folder, manifest.settings, settings, fixed, way)
    _require_same_model(folder, manifest, settings)
    stored = {method.label: method for method in manifest.methods}
    for method in methods:
        if method.label in redo or method.edited_since(stored.get(method.label, method)):
            continue
        options = stored.get(method.label, method).all_options()
        for key, value in method.options.items():
            if (old := options.get(key, value)) != value:
                raise InputError(
                    f"{folder} holds {quoted(method.label)} with {key}={old}, not {value}. To add "
                    f"the variant beside it, list the method as {method.name}@{key}={value}."
                )


def check_comparison(
    settings: Settings, out: Path, redo: Sequence[str] = ()
) -> tuple[list[Method], Manifest | None]:
    """Check all of a comparison that needs neither Flower nor data.

    Returns its methods, and the manifest that `out` already holds, if any.
    """
    if settings.is_exact:
        raise InputError(
            f"train.mode={EXACT} is for fugas train. To put an exact head beside a trained model, "
            f"unset it, and add {EXACT} to --methods."
        )
    if settings.recover.rounds == "auto":
        raise InputError(
            'recover.rounds cannot be "auto" in a comparison, which gives every method the same '
            "recovery. Give a number."
        )
    if settings.audit.shadows and settings.then:
        raise InputError("audit.shadows judges a single request, so it cannot go with then.")
    manifest = find_manifest(out, "comparison")
    # A removed method keeps its stored results, and runs no further.
    retired = [m.label for m in manifest.methods if m.name in RETIRED] if manifest else []
    methods = resolve_all([label for label in settings.methods if label not in retired], settings)
    for method in methods:
        if settings.train.rounds == 0 and method.strategy.starts_over:
            raise InputError(f"{method.name} redoes the training, so train.rounds cannot be 0.")
    labels = [*(method.label for method in methods), *({EXACT} & {*settings.methods})]
    for label in redo:
        if label not in labels:
            raise InputError(
                f"--redo {quoted(label)} is not among the methods. {suggestion(label, labels)}"
            )
    if manifest is not None:
        _require_same_comparison(out, manifest, settings, methods, redo)
    return methods, manifest


def check_reuse(settings: Settings, folder: Path) -> Manifest:
    """Check that the comparison in `folder` pretrained as `settings` would.

    Returns its manifest.
    """

    def fixed(key: str) -> bool:
        free = key in ("data.path", "train.measure-every") or (
            key == "clients" and not settings.clients
        )
        return _under(key, _SHAPING_PRETRAINING) and not free

    manifest = load_manifest(folder, "comparison")
    _require_equal(folder, manifest.settings, settings, fixed, "Leave out --from")
    _require_same_model(folder, manifest, settings)
    return manifest


def refuse_shadows(settings: Settings) -> None:
    """A federation would ignore them, and its user would think that the attack had been passed."""
    if settings.audit.shadows:
        raise InputError("audit.shadows is for fugas compare, which can train again. Set it to 0.")


def require_same_federation(folder: Path, manifest: Manifest, settings: Settings) -> None:
    """Refuse settings that a federation fixed when it began.

    Its data may move, and its clients may come and go.
    """

    def fixed(key: str) -> bool:
        if key == "data.shared-ids":  # Once people are barred under the shared key.
            return any(r.person and r.person.everywhere for r in manifest.inbox)
        if manifest.settings.is_exact:  # Stored sums cannot be read anew by other rules.
            return _under(key, (*_FIXED_IN_A_FEDERATION, "exact")) and key != "data.path"
        return _under(key, _FIXED_IN_A_FEDERATION) and key not in _FREE_DATA_KEYS

    if manifest.app:
        raise InputError(
            f"{folder} belongs to your own Flower app, which alone can train its model. There, "
            "call start or forget on Forgettable(strategy, out). Nothing has been recorded."
        )
    refuse_shadows(settings)
    _require_equal(folder, manifest.settings, settings, fixed)
    _require_same_model(folder, manifest, settings)
    check_augmentation(settings, manifest.form)
    then, now = manifest.settings.canaries.count, settings.canaries.count
    if now and not then:
        raise InputError(
            f"{folder} began without canaries, and ones that are added later could not speak for "
            "its earlier rounds. Choose another --out, or set canaries.count=0."
        )
    if now < then:
        raise InputError(
            f"{folder} has trained on {then} canaries per client, so canaries.count can rise but "
            "not fall. For the least dose, set canaries.repeats=1."
        )
