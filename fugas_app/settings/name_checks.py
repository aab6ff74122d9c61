"""Check that the names, and the settings of a task, fit the run."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from clients.common.errors import InputError, quoted, quoted_list, suggestion
from clients.protocol.problems import CLASSIFICATION, LANGUAGE, REGRESSION
from clients.protocol.schema import Schema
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


_TASKS_OF_KEYS = {
    "data.classes": (CLASSIFICATION,),
    "data.label-map": (CLASSIFICATION,),
    "forget-classes": (CLASSIFICATION,),
    "backdoor.plant": (CLASSIFICATION,),
    "exact.balanced": (CLASSIFICATION,),
    "canaries.count": (CLASSIFICATION, REGRESSION, LANGUAGE),
    "data.prompt-column": (LANGUAGE,),
    "finetune.last-blocks": (LANGUAGE,),
}
"""The settings that only some tasks can use."""


def _check_language(settings: Settings) -> None:
    data = settings.data
    if not settings.model.startswith("hf:") or not data.text_column:
        raise InputError(
            f"task={LANGUAGE} needs a causal model as model=hf:NAME, and data.text-column. The "
            f"preset {LANGUAGE} sets both."
        )
    if data.text_column in data.prompt_columns:
        raise InputError("data.prompt-column and data.text-column must be two columns.")
    if settings.tracer.strength:
        raise InputError(
            "a language model takes no tracer. Set tracer.strength=0, and use canaries.count."
        )
    if settings.finetune.mode == "head" or settings.finetune.head_gain != 1:
        raise InputError(
            "a language model has no head of its own. Set finetune.mode to lora or full, and "
            "unset finetune.head-gain."
        )


def check_task(settings: Settings) -> None:
    """Raise an error that names the first setting which does not go with `task`."""
    task, values = settings.task, settings.flat()
    for key, tasks in _TASKS_OF_KEYS.items():
        if values[key] and task not in tasks:
            raise InputError(
                f"{key} is for the task {' or '.join(tasks)}, and the task is {quoted(task)}. "
                "Unset it."
            )
    if task == CLASSIFICATION:
        return
    if task != REGRESSION and (settings.is_exact or "exact" in settings.methods):
        raise InputError(f"an exact head is for {CLASSIFICATION} and {REGRESSION}, not for {task}.")
    if settings.data.split in ("shards", "overlap"):
        raise InputError(f"data.split={settings.data.split} needs classes, and {task} has none.")
    if task != REGRESSION and settings.data.augment:
        raise InputError(f"data.augment would move the inputs of {task}, and not its targets.")
    if task == LANGUAGE:
        _check_language(settings)
    elif settings.is_pretrained and not settings.is_exact:
        raise InputError(
            f"model={settings.model} can be fine-tuned only for {CLASSIFICATION} or {LANGUAGE}. "
            "Give a model of your own, or for a regression set train.mode=exact."
        )
