"""Check what a user names, such as clients and classes, against what the data has."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from clients.common.errors import InputError, quoted, quoted_list, suggestion
from clients.protocol.run_setup import Schema
from fugas_app.settings.job import Job, RequestSpec
from fugas_app.settings.keys import Settings


def composed(name: str) -> str:
    """Return a name's usual Unicode form. "é" can also be typed as "e" and an accent."""
    return unicodedata.normalize("NFC", name)


def spelt_as_in(name: str, known: Collection[str]) -> str:
    """Return the known name that differs from `name` only in its Unicode form, or else `name`."""
    alike = [other for other in known if composed(other) == composed(name)]
    return alike[0] if len(alike) == 1 else name


def with_ids_as_in(target: RequestSpec, known: Collection[str]) -> RequestSpec:
    """Return the request with each client's id in the Unicode form that the run knows."""
    clients = tuple(spelt_as_in(client, known) for client in target.clients)
    lists = {spelt_as_in(client, known): file for client, file in target.sample_lists.items()}
    if len(lists) < len(target.sample_lists):
        raise InputError("--samples names one client in two spellings. Give it once per client.")
    return target.model_copy(update={"clients": clients, "sample_lists": lists})


def is_among(client: str, names: Collection[str]) -> bool:
    """Tell whether one of the names that a user typed is this client's id, in any Unicode form."""
    return composed(client) in map(composed, names)


def unknown_ids(job: Job, known: Collection[str]) -> list[tuple[str, str]]:
    """Return the flag and the id, for each id in the job's flags that is no client's."""
    given = {"--confirm-absent": job.confirmed, "federation.rebind": job.settings.federation.rebind}
    return [(flag, name) for flag in given for name in given[flag] if not is_among(name, known)]


def require_known_ids(job: Job, known: Collection[str]) -> None:
    """Refuse an id in `--confirm-absent` or `federation.rebind` that is no client's."""
    if unknown := unknown_ids(job, known):
        flag, client = unknown[0]
        raise InputError(
            f"{flag} names {quoted(client)}, which is not a client of this run. "
            f"{suggestion(client, known)}"
        )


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
    if not schema.has_classes:
        raise InputError(f"the task {quoted(schema.task)} has no classes. Name clients or samples.")
    if (name := spelt_as_in(name, schema.classes)) in schema.classes:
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
