"""Refuse to mix two different runs in one folder."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from clients.common.errors import InputError, quoted
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method, resolve_all
from fugas_app.settings.naming import check_augmentation
from fugas_app.store.manifest import Manifest, find_manifest
from strategies import METHODS

_FREE_IN_A_COMPARISON = (
    *("preset", "out", "methods", "seeds", "device", "workers", "record", "federation", "wandb"),
    *("audit.second-retrain", "audit.max-accuracy-drop", *METHODS),
)
_FIXED_IN_A_FEDERATION = ("seeds", "model", "weights", "data", "backdoor", "tracer")
_FREE_DATA_KEYS = ("data.path", "data.decimal", "data.ignore-columns", "data.augment")


def _under(key: str, prefixes: Sequence[str]) -> bool:
    return key in prefixes or key.partition(".")[0] in prefixes


def _require_equal(
    folder: Path, stored: Settings, given: Settings, fixed: Callable[[str], bool]
) -> None:
    old, new = stored.flat(), given.flat()
    changed = [key for key in old if fixed(key) and old[key] != new[key]]
    if changed:
        details = "; ".join(
            f"{key} is {json.dumps(old[key])} there and {json.dumps(new[key])} here"
            for key in changed[:3]
        )
        raise InputError(
            f"{folder} holds a different run: {details}. Choose another --out, or use its settings."
        )


def _require_same_comparison(
    folder: Path, manifest: Manifest, settings: Settings, methods: Sequence[Method]
) -> None:
    def fixed(key: str) -> bool:
        unknown = key == "clients" and settings.clients is None
        return not unknown and not _under(key, _FREE_IN_A_COMPARISON)

    _require_equal(folder, manifest.settings, settings, fixed)
    stored = {method.label: method for method in manifest.methods}
    for method in methods:
        options = stored.get(method.label, method).all_options()
        for key, value in method.options.items():
            if (old := options.get(key, value)) != value:
                raise InputError(
                    f"{folder} holds {quoted(method.label)} with {key}={old}, not {value}. To add "
                    f"the variant beside it, list the method as {method.name}@{key}={value}."
                )


def check_comparison(settings: Settings, out: Path) -> tuple[list[Method], Manifest | None]:
    """All that can be checked without Flower or data."""
    methods = resolve_all(settings.methods, settings)
    for method in methods:
        if settings.train.rounds == 0 and method.strategy.starts_over:
            raise InputError(f"{method.name} redoes the training, so train.rounds cannot be 0.")
    manifest = find_manifest(out, "comparison")
    if manifest is not None:
        _require_same_comparison(out, manifest, settings, methods)
    return methods, manifest


def require_same_federation(folder: Path, manifest: Manifest, settings: Settings) -> None:
    """Data may move, and clients may come and go."""

    def fixed(key: str) -> bool:
        return _under(key, _FIXED_IN_A_FEDERATION) and key not in _FREE_DATA_KEYS

    _require_equal(folder, manifest.settings, settings, fixed)
    check_augmentation(settings, manifest.form)
