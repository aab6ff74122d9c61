"""manifest.json: what a folder holds, and the ledger of requests."""

import json
import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import reduce
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict

from clients.common.errors import InputError, quoted
from clients.protocol.instructions import Profile, Removal
from clients.protocol.recipe import Recipe
from clients.protocol.section import Section
from clients.protocol.setup import DataSettings, Schema, Seal, Setup, Trigger
from fugas_app import __version__
from fugas_app.settings.job import Target
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method
from fugas_app.store.files import (
    COMMAND_LOCK,
    DRAFT,
    WRITER_LOCK,
    read_stored,
    to_json,
    write_whole,
)

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
Kind = Literal["comparison", "federation"]
_LIBRARIES = ("flwr", "ray", "torch", "torchvision", "numpy", "qpsolvers", "osqp", "scikit-learn")
_COMMANDS = {"comparison": "fugas compare", "federation": "fugas train"}


class Record(Section):
    model_config = ConfigDict(frozen=False)


class ClientRecord(Record):
    classes: dict[str, int] = {}
    """Its training samples per class, when last seen."""
    former_classes: list[str] = []
    """Those that it once had, and has deleted. The model learnt them from it all the same."""
    node_key: str | None = None
    """The SHA-256 of the public key that its id is bound to."""
    pool: str | None = None
    """If it is a share of a pooled data set, that pool's digest."""
    seal: Seal | None = None
    """Of the tracer key that it first trained with."""
    sum_carries: bool = False
    """Whether its recorded sum still holds what forgotten samples or classes added."""


class SeedRecord(Record):
    seed: int
    profiles: list[Profile]
    trigger: Trigger | None = None


class TrainingRecord(Record):
    folder: str
    rounds_before: int
    done: bool = False
    recipes: dict[int, Recipe] = {}
    """By the first round that used each. A training can be resumed with other settings."""
    assumed: bool = False
    """Whether format 1 left no record of its recipe, so that a later training's stands in."""


class Request(Record):
    number: int
    folder: str
    target: Target
    removal: Removal
    method: Method
    schedule: dict[str, Any]
    """The settings that shape this request's rounds."""
    before: str
    """The folder of the model that was current."""
    trainings: int
    """How many trainings came before it."""
    status: Literal["pending", "done", "rejected", "abandoned"] = "pending"
    started_over: bool = False
    requested_at: str


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    kind: Kind
    settings: Settings
    versions: dict[str, str]
    superlink: str | None = None
    form: Schema
    scaling: list[tuple[float, float]] = []
    """Per column of a table, its centre and scale."""

    methods: list[Method] = []
    seeds: list[SeedRecord] = []

    clients: dict[str, ClientRecord] = {}
    trigger: Trigger | None = None
    trainings: list[TrainingRecord] = []
    ledger: list[Request] = []
    current: str | None = None
    """The folder of the current model."""

    def settled(self) -> list[Request]:
        """The honoured requests. Starting over honours all before it, even those that failed."""
        fresh = max(
            (r.number for r in self.ledger if r.status == "done" and r.started_over), default=0
        )
        return [r for r in self.ledger if r.status == "done" or r.number < fresh]

    def forgotten(self) -> Removal:
        return _union(self.settled())

    def requested(self) -> Removal:
        """All data that anyone asked to remove, whether or not that succeeded."""
        return _union(self.ledger)

    def outstanding(self) -> Removal:
        """Data that no round uses any more, but that the current model has not unlearned."""
        return self.requested() - self.forgotten()

    def holders(self, removal: Removal) -> set[str]:
        """The clients that hold, or last held, any of this data that is not yet forgotten."""
        new = removal - (forgotten := self.forgotten())
        by_class = {
            c for c, r in self.clients.items() if {*r.classes, *r.former_classes} & set(new.classes)
        }
        return {*new.clients, *new.samples, *by_class} - set(forgotten.clients)

    def data_settings(self, settings: Settings) -> DataSettings:
        """A folder of sites stays one, even when so few are left that it looks like a pool."""
        sites = self.settings.data.path and any(not r.pool for r in self.clients.values())
        return settings.data.model_copy(update={"split": "sites"}) if sites else settings.data

    def setup(self, settings: Settings, clients: int | None) -> Setup:
        agreed = {
            "data": self.data_settings(settings),
            "agreed": self.form,
            "trigger": self.trigger,
        }
        return settings.setup(settings.seeds[0], clients).model_copy(update=agreed)

    def seals(self) -> list[Seal]:
        """In an order that does not tell whose each is."""
        return sorted((r.seal for r in self.clients.values() if r.seal), key=lambda seal: seal.key)

    def save(self, folder: Path) -> None:
        write_whole(folder / MANIFEST, to_json(self.model_dump(mode="json"), indent=1))


def _union(requests: Iterable[Request]) -> Removal:
    return reduce(Removal.__or__, (request.removal for request in requests), Removal())


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def library_versions() -> dict[str, str]:
    versions = {"fugas": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def _parse(path: Path) -> Manifest:
    content = json.loads(path.read_text(encoding="utf-8-sig"))
    if content["format-version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {content['format-version']}, and this release reads "
            f"versions up to {FORMAT_VERSION}. Upgrade FUGAS."
        )
    manifest = Manifest.model_validate(content)
    if manifest.format_version == 1:  # It kept the settings of the last training only.
        for training in manifest.trainings:
            training.recipes = {training.rounds_before + 1: manifest.settings.recipe()}
            training.assumed = training is not manifest.trainings[-1]
    manifest.format_version = FORMAT_VERSION
    return manifest


def load_manifest(folder: Path, kind: Kind | None = None) -> Manifest:
    if not (folder / MANIFEST).is_file():
        made_by = _COMMANDS[kind] if kind else " or ".join(_COMMANDS.values())
        raise InputError(f"{folder} holds no run. Give a folder that {made_by} wrote.")
    manifest = read_stored(folder / MANIFEST, _parse)
    if kind not in (None, manifest.kind):
        raise InputError(
            f"{folder} holds a run of {_COMMANDS[manifest.kind]}, and this command needs one of "
            f"{_COMMANDS[kind or '']}. Choose another folder."
        )
    return manifest


def find_manifest(folder: Path, kind: Kind) -> Manifest | None:
    """The manifest, or None if the folder is free for a new run."""
    if (folder / MANIFEST).exists():
        return load_manifest(folder, kind)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder for --out.")
    harmless = (COMMAND_LOCK, WRITER_LOCK, f".{MANIFEST}{DRAFT}", ".DS_Store", "lost+found")
    for entry in sorted(folder.iterdir()) if folder.exists() else ():
        if entry.name not in harmless:
            raise InputError(
                f"{folder} holds other files, such as {quoted(entry.name)}. "
                "Choose a new or empty folder for --out."
            )
    return None
