"""Turn a method's label, such as `fugas@rate=0.01` or `module:Class`, into a strategy."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic_core import PydanticUndefined, to_jsonable_python

from clients.protocol.section import Section
from fugas_app.settings.catalogue import ALL, option_keys, strategy_named
from fugas_app.settings.keys import Settings
from fugas_app.settings.sources import parse_assignments, validated
from strategies import METHODS, RETRAIN

if TYPE_CHECKING:
    from strategies.core.base import UnlearningStrategy


class Method(Section):
    label: str
    name: str
    options: dict[str, Any]

    @property
    def strategy(self) -> "type[UnlearningStrategy]":
        return strategy_named(self.name)

    def all_options(self) -> dict[str, Any]:
        """An option that was added since this was stored has its default."""
        fields = self.strategy.options_type.model_fields.items()
        usual = {
            f.alias or key: f.default for key, f in fields if f.default is not PydanticUndefined
        }
        return dict(to_jsonable_python(usual)) | self.options

    def same_as(self, other: "Method") -> bool:
        return self.label == other.label and self.all_options() == other.all_options()


def resolve(label: str, settings: Settings) -> Method:
    name, *changes = label.split("@")
    kind = strategy_named(name).options_type
    values = (settings.model_extra or {}).get(name, {}) | parse_assignments(changes)
    options = validated(kind, values, option_keys(kind), of=f" of {name}")
    return Method(label=label, name=name, options=options.model_dump(mode="json"))


def resolve_all(labels: Iterable[str], settings: Settings) -> list[Method]:
    """Retrain comes first, since the others are judged against it."""
    expanded = [name for label in labels for name in (METHODS if label == ALL else [label])]
    ordered = sorted(dict.fromkeys(expanded), key=lambda label: label != RETRAIN)
    return [resolve(label, settings) for label in ordered]
