"""Find a method's class by its name. Loading one imports Flower, so names are checked first."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

import strategies
from clients.common.errors import InputError, quoted, suggestion
from clients.common.references import is_reference, load_reference
from clients.protocol.base_models import Section
from strategies import DEFAULT_METHOD, EXACT, METHODS
from strategies.core.options import Options

if TYPE_CHECKING:
    from strategies.core.base import UnlearningStrategy

ALL = "all"
RETIRED = ("fugas-auto",)
"""Methods of earlier releases. A stored run may name them, but they cannot run again."""


def require_method(name: str) -> None:
    """Refuse a name that is neither one of our methods nor written as `module:Class`."""
    if name == EXACT:
        raise InputError(
            f"{EXACT} takes no options, and cannot unlearn a model that was trained in rounds. "
            f"Begin a run with train.mode={EXACT}, or list {EXACT} in fugas compare --methods."
        )
    if name not in (*METHODS, *RETIRED) and not is_reference(name):
        raise InputError(f"there is no method {quoted(name)}. {suggestion(name, METHODS)}")


def strategy_named(name: str) -> "type[UnlearningStrategy]":
    """Import the strategy class of a built-in method, or of a `module:Class` reference."""
    require_method(name)
    if name in RETIRED:
        raise InputError(
            f"the method {quoted(name)} has been removed, though its stored results still open. "
            f"Choose another, such as {DEFAULT_METHOD}."
        )
    kind = resolve_name(METHODS[name]) if name in METHODS else load_reference(name)
    if not (isinstance(kind, type) and issubclass(kind, strategies.UnlearningStrategy)):
        raise InputError(f"{quoted(name)} is not a method. Subclass strategies.UnlearningStrategy.")
    return kind


def built_in() -> "dict[str, type[UnlearningStrategy]]":
    """Import the strategy class of every built-in method, by name."""
    return {name: strategy_named(name) for name in METHODS}


def methods_for(task: str) -> list[str]:
    """Name the built-in methods that work on this task."""
    return [name for name, kind in built_in().items() if not kind.tasks or task in kind.tasks]


def option_keys(kind: type[Section]) -> list[str]:
    """List the keys of a section as a user writes them, with hyphens."""
    return [field.alias or key for key, field in kind.model_fields.items()]


def sections() -> dict[str, type[Options]]:
    """Return, by method, the options that are settings too, such as `fugas.rate`."""
    kinds = {name: strategy.options_type for name, strategy in built_in().items()}
    return {
        name: kind for name, kind in kinds.items() if kind.model_fields and not kind.variant_only
    }
