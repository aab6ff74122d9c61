"""Turn a method's label, such as `fugas@rate=0.01` or `module:Class`, into a strategy."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic import PositiveFloat, PositiveInt
from pydantic_core import PydanticUndefined, to_jsonable_python

from clients.common.errors import InputError, quoted
from clients.protocol.base_models import Section
from clients.protocol.problems import LANGUAGE
from clients.protocol.recipe import Recipe
from fugas_app.settings.code_digest import differ, source_digest
from fugas_app.settings.keys import Settings
from fugas_app.settings.loading import parse_assignments, validated
from fugas_app.settings.method_registry import ALL, methods_for, option_keys, strategy_named
from strategies import EXACT, METHODS, RETRAIN
from strategies.core.plan import Plan, Training

if TYPE_CHECKING:
    from strategies.core.base import UnlearningStrategy


class MethodOverrides(Section):
    """What any method takes after an @, unless it has an option of that name."""

    rounds: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    batch_size: PositiveInt | None = None

    def applied(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the epochs and batch size that were given here."""
        return recipe.changed(**{k: v for k, v in self if v is not None and k != "rounds"})


class Method(Section):
    """A method as a run stores it: the label that the user wrote, and what that resolved to."""

    label: str
    name: str
    options: dict[str, Any]
    pace: MethodOverrides = MethodOverrides()
    """The rounds, epochs and batch size that the label gives after an @."""
    source: str | None = None
    """A digest of an outside method's code."""

    @property
    def strategy(self) -> "type[UnlearningStrategy]":
        """The class that carries out this method."""
        return strategy_named(self.name)

    def all_options(self) -> dict[str, Any]:
        """Return its options, with the default for any that was added since this was stored."""
        fields = self.strategy.options_type.model_fields.items()
        usual = {
            f.alias or key: f.default for key, f in fields if f.default is not PydanticUndefined
        }
        return dict(to_jsonable_python(usual)) | self.options

    def same_as(self, other: "Method") -> bool:
        """Tell whether both have the same label, options and code."""
        same = self.label == other.label and not self.edited_since(other)
        return same and self.all_options() == other.all_options()

    def edited_since(self, other: "Method") -> bool:
        """Tell whether the user's code for this method has changed since `other` was stored."""
        return differ(self.source, other.source)


EXACT_METHOD = Method(label=EXACT, name=EXACT, options={})
"""What the ledger of an exact head names. It is no way to unlearn a model that was trained."""


def recovery_rounds(settings: Settings, method: Method, trained: int) -> int:
    """How many rounds of recovery follow the method, after a training of `trained` rounds.

    With "auto": none if the method repairs the model itself, or else a quarter of the training,
    and ten at most. Imported weights, which had no training here, get the ten.
    """
    if settings.recover.rounds != "auto":
        return settings.recover.rounds
    if method.strategy.repairs_itself:
        return 0
    return min(math.ceil(trained / 4), 10) if trained else 10


def resolve(label: str, settings: Settings) -> Method:
    """Look up the method that a label names, and check the options that it is given."""
    name, *changes = label.split("@")
    strategy = strategy_named(name)
    own = option_keys(strategy.options_type)
    of = f" of {name}"
    values = (settings.model_extra or {}).get(name, {}) | parse_assignments(changes)
    common = [key for key in option_keys(MethodOverrides) if key not in own]
    pace = validated(
        MethodOverrides, {key: values.pop(key) for key in common if key in values}, common, of
    )
    options = validated(strategy.options_type, values, [*own, *common], of).model_dump(mode="json")
    if not strategy.works_on(settings.task, strategy.options_type(**options)):
        raise InputError(
            f"{label} needs {'a language model' if strategy.tasks == (LANGUAGE,) else 'classes'}, "
            f"and the task is {quoted(settings.task)}. The methods for it are "
            f"{', '.join(methods_for(settings.task))}."
        )
    if pace.rounds:
        outline = strategy(plan=Plan(training=Training([], 1)), **options)
        if outline.rounds(pace.rounds) == outline.rounds(pace.rounds + 1):
            raise InputError(f"{name} decides its own rounds, so it takes no @rounds.")
    source = None if name in METHODS else source_digest(strategy)
    return Method(label=label, name=name, options=options, pace=pace, source=source)


def resolve_all(labels: Iterable[str], settings: Settings) -> list[Method]:
    """Resolve each distinct label. Retrain comes first, as the others are judged against it."""
    every = methods_for(settings.task)
    expanded = [name for label in labels for name in (every if label == ALL else [label])]
    ordered = sorted(dict.fromkeys(expanded), key=lambda label: label != RETRAIN)
    return [resolve(label, settings) for label in ordered if label != EXACT]
