"""Check what a user names, such as clients and classes, against what the data has."""

from collections import Counter
from collections.abc import Sequence

from clients.common.errors import InputError, quoted, quoted_list, suggestion
from clients.protocol.run_setup import Schema
from fugas_app.settings.keys import Settings


def require_clients(wanted: Sequence[str], known: Sequence[str], keep_one: bool = True) -> None:
    """Refuse an id that is not `known`, and with `keep_one` a choice of all clients."""
    for client in wanted:
        if client not in known:
            raise InputError(
                f"client {quoted(client)} does not take part in this run. "
                f"Its clients are {quoted_list(known)}."
            )
    if keep_one and set(known) <= set(wanted):
        raise InputError("that would forget every client. At least one must be retained.")


def class_named(name: str, schema: Schema) -> str:
    """Find a class by its name or, where no class is named by a number, by its place from 0."""
    if name in schema.classes:
        return name
    numbered = name.isdecimal() and not any(map(str.isdecimal, schema.classes))
    if numbered and int(name) < len(schema.classes):
        return schema.classes[int(name)]
    raise InputError(f"there is no class {quoted(name)}. {suggestion(name, schema.classes)}")


def check_augmentation(settings: Settings, schema: Schema) -> None:
    """Refuse `data.augment` for data that is not images."""
    if settings.data.augment and len(schema.shape) != 3:
        raise InputError(
            f"data.augment is for images, and the samples have the shape {schema.shape}. "
            "Leave it empty."
        )


def display_names(settings: Settings) -> dict[str, str]:
    """Return, for each method's label, the name by which tables and figures call it."""
    names = {label: label.removeprefix("__main__:") for label in settings.methods}
    for entry in settings.names:
        label, _, name = entry.partition(" as ")
        if not name.strip():
            raise InputError(f'names cannot hold {quoted(entry)}. Write it as "fugas as Ours".')
        names[label.strip()] = name.strip()
    for name, count in Counter(({"original": "original"} | names).values()).items():
        if count > 1:
            raise InputError(f"{count} methods would be called {quoted(name)}. Change names.")
    return names


def with_names(settings: Settings, names: Sequence[str]) -> Settings:
    """Add display names, each written as "METHOD as NAME", to a run's settings."""
    named = settings.model_copy(update={"names": tuple(dict.fromkeys([*settings.names, *names]))})
    known = ["original", *settings.methods]
    if unknown := display_names(named).keys() - {*known, *display_names(settings)}:
        label = min(unknown)
        raise InputError(f"there is no method {quoted(label)} to name. {suggestion(label, known)}")
    return named
