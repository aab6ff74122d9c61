"""The commands as Python functions. docs/comparing.md describes them."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from clients.common.errors import InputError, quoted
from clients.common.references import is_importable, is_reference, reference_to
from fugas_app.operations import commands, status, tuning
from fugas_app.operations.people import forget_people
from fugas_app.report.results import Row, read_results
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.keys import flatten
from fugas_app.settings.loading import Flat
from fugas_app.settings.people_list import People, named_in
from fugas_app.store.manifest_file import load_manifest

Place = str | os.PathLike[str]
MethodLike = str | type | tuple[str | type, Mapping[str, Any]]


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _named(value: Any, key: str, in_process: bool) -> Any:
    """Turn a setting's value into what the command line would give, such as `module:name`."""
    if isinstance(value, list | tuple | range):
        return [_named(item, f"{key}_{n}", in_process) for n, item in enumerate(value)]
    if callable(value):
        value = reference_to(value, key.replace(".", "_").replace("-", "_"))
    if isinstance(value, str) and not in_process:
        reference = value.partition("@")[0]
        if is_reference(reference) and not is_importable(reference):
            raise InputError(
                f"{quoted(reference)} exists only in this process. Move it into a module, or "
                "leave in_process on."
            )
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _label(method: MethodLike, in_process: bool) -> str:
    kind, options = method if isinstance(method, tuple) else (method, {})
    if not (isinstance(kind, str | type) and isinstance(options, Mapping)):
        raise InputError(f"a method is a label, a class, or a (class, dict) pair, not {method!r}.")
    changes = (f"@{key.replace('_', '-')}={_text(value)}" for key, value in options.items())
    return _named(kind, "method", in_process) + "".join(changes)


def _labels(methods: Sequence[MethodLike] | str | type, in_process: bool) -> list[str]:
    if isinstance(methods, str | type):
        methods = methods.split(",") if isinstance(methods, str) else [methods]
    return [_label(method, in_process).strip() for method in methods]


def _values(settings: Mapping[str, Any] | None, out: Place | None, in_process: bool) -> Flat:
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a dict, not {settings!r}.")
    given = dict(flatten(settings or {})) | ({} if out is None else {"out": out})
    return {key: _named(value, key, in_process) for key, value in given.items()}


def _several(values: Any) -> Iterable[Any]:
    return values if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _names(values: Iterable[Any] | str | int) -> tuple[str, ...]:
    return tuple(map(str, _several(values)))


def compare(
    preset: Place | None = None,
    methods: Sequence[MethodLike] = (),
    settings: Mapping[str, Any] | None = None,
    out: Place | None = None,
    *,
    reuse: Place | None = None,
    redo: Sequence[MethodLike] = (),
    in_process: bool = True,
) -> list[Row]:
    """Compare methods, as `fugas compare` does, and return the rows of results.csv."""
    values = _values(settings, out, in_process)
    values |= {"methods": _labels(methods, in_process)} if methods else {}
    how = {"redo": _labels(redo, in_process), "in_process": in_process}
    reused = None if reuse is None else Path(reuse)
    rows = read_results(commands.compare(_named(preset, "", True), values, reused, **how))
    return [row | {"seed": int(row["seed"])} for row in rows]


def tune(
    preset: Place | None = None,
    methods: Sequence[MethodLike] = (),
    grid: Mapping[str, Iterable[Any]] | None = None,
    settings: Mapping[str, Any] | None = None,
    out: Place | None = None,
    *,
    reuse: Place | None = None,
    in_process: bool = True,
) -> list[Row]:
    """Search the methods' settings, as `fugas tune` does, and return the rows of search.csv."""
    values = {"seeds": [100, 101]} | _values(settings, out, in_process)
    tried = {
        key.replace("_", "-"): list(map(_text, _several(own))) for key, own in (grid or {}).items()
    }
    labels = _labels(methods, in_process)
    reused = None if reuse is None else Path(reuse)
    return tuning.search(_named(preset, "", True), values, labels, tried, reused, in_process)


def train(
    preset: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    out: Place | None = None,
    *,
    in_process: bool = True,
) -> dict[str, Any]:
    """Train a federation, as `fugas train` does, and return what `fugas status --json` prints."""
    values = _values(settings, out, in_process)
    return status.status_of(
        commands.train(_named(preset, "", True), values, None, in_process=in_process)
    )


def forget(
    out: Place,
    clients: Iterable[Any] = (),
    classes: Iterable[Any] = (),
    samples: Mapping[Any, Place] | None = None,
    *,
    people: People = (),
    record_only: bool = False,
    confirm_absent: Iterable[Any] = (),
    method: MethodLike | None = None,
    settings: Mapping[str, Any] | None = None,
    reference: str | None = None,
    until_forgotten: bool = False,
    without: Iterable[Any] = (),
    keep_old: bool = False,
    in_process: bool = True,
) -> dict[str, Any] | None:
    """Honour a request, as `fugas forget` does, and return its receipt.

    Returns None if it was only recorded, or if all of that data was forgotten already.
    """
    if not all(isinstance(which, str | os.PathLike) for which in (samples or {}).values()):
        raise InputError("samples maps each client to the file, at that client, that lists them.")
    folder = Path(out)
    lists = {str(client): os.fspath(which) for client, which in (samples or {}).items()}
    issued = {request.number for request in load_manifest(folder).ledger if request.closed}
    job = commands.request_job(
        folder,
        _values(settings, None, in_process),
        None,
        target=RequestSpec(clients=_names(clients), classes=_names(classes), sample_lists=lists),
        method=None if method is None else _label(method, in_process),
        reference=reference,
        until_forgotten=until_forgotten,
        without=_names(without),
        keep_old=keep_old,
        record_only=record_only,
        confirmed=_names(confirm_absent),
        in_process=in_process,
    )
    if named := named_in(people, reference):
        forget_people(job, named)
    else:
        commands.forget(job)
    new = [r for r in load_manifest(folder).ledger if r.closed and r.number not in issued]
    return dict(json.loads((folder / new[-1].receipt_file).read_bytes())) if new else None
