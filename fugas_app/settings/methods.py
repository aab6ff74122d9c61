"""Turn a method's label, such as `fugas@rate=0.01` or `module:Class`, into a strategy."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import strategies
from clients.common.errors import InputError, quoted, suggestion
from clients.common.references import is_reference, load_reference
from clients.protocol.setup import Section
from fugas_app.settings.keys import Settings
from fugas_app.settings.sources import parse_assignments, validated
from strategies.core.options import METHODS

if TYPE_CHECKING:
    from strategies.core.base import UnlearningStrategy

RETRAIN = "retrain"
WITHOUT_THE_CLIENT = ("retrain", "federaser", "continue")


class Method(Section):
    label: str
    name: str
    options: dict[str, Any]

    @property
    def strategy(self) -> "type[UnlearningStrategy]":
        return _strategy(self.name)


def _strategy(name: str) -> "type[UnlearningStrategy]":
    kind = getattr(strategies, METHODS[name][0]) if name in METHODS else load_reference(name)
    if not (isinstance(kind, type) and issubclass(kind, strategies.UnlearningStrategy)):
        raise InputError(f"{quoted(name)} is not a method. Subclass strategies.UnlearningStrategy.")
    return kind


def resolve(label: str, settings: Settings) -> Method:
    name, *changes = label.split("@")
    if name not in METHODS and not is_reference(name):
        raise InputError(f"there is no method {quoted(name)}. {suggestion(name, METHODS)}")
    kind = METHODS[name][1] if name in METHODS else _strategy(name).options_type
    values = settings.model_dump().get(name, {}) | parse_assignments(changes)
    known = [field.alias or key for key, field in kind.model_fields.items()]
    options = validated(kind, values, known, of=f" of {name}")
    return Method(label=label, name=name, options=options.model_dump(mode="json"))


def resolve_all(labels: Iterable[str], settings: Settings) -> list[Method]:
    """Retrain comes first, since the others are judged against it."""
    expanded = [name for label in labels for name in (METHODS if label == "all" else [label])]
    ordered = sorted(dict.fromkeys(expanded), key=lambda label: label != RETRAIN)
    return [resolve(label, settings) for label in ordered]
