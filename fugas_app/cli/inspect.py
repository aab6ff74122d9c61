"""`fugas inspect`: what a site's files are read as, before the site joins."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from clients.common.errors import (
    FaultsError,
    InputError,
    may_quote_data,
    quoted,
    quoted_data,
    quoted_list,
    suggestion,
)
from clients.common.references import is_reference
from clients.data.inventory import cautions_of
from clients.data.preview import first_rows, pixel_range, row_line
from clients.data.readers.folders import site_entries
from clients.data.readers.public import TRAIN_SHAPES
from clients.data.readers.sources import folder_cautions, open_partition, open_pool, open_site
from clients.data.samples import Stream
from clients.data.site import Site
from clients.protocol.data_settings import DataSettings
from fugas_app import terminal
from fugas_app.settings.loading import Flat, build_settings
from fugas_app.settings.name_checks import require_clients, spelt_as_in
from fugas_app.store.manifest import MANIFEST
from fugas_app.store.manifest_file import load_manifest

Facts = dict[str, Any]
_ROWS_SHOWN = 3


def _unreadable(site: Site) -> Iterator[str]:
    """A stream shows its damage only when it is read."""
    for samples in (part for part in (site.train, site.test) if isinstance(part.source, Stream)):
        for place, name in enumerate(samples.sample_names()):
            try:
                samples.one(place)
            except Exception as error:
                yield f"sample {quoted_data(name, str(place))}: {error}"


def _cautions(site: Site) -> Iterator[str]:
    yield from cautions_of(site, quote_ids=may_quote_data())
    for name in site.unignored:
        yield f"It has no column {quoted(name)} to ignore. {suggestion(name, site.columns)}"


def _inspected(source: str, open_it: Callable[[], Site], data: DataSettings) -> Facts:
    try:
        site = open_it()
        if data.classes:
            site = site.with_classes(data.classes)
    except InputError as error:
        faults = error.faults if isinstance(error, FaultsError) else [str(error)]
        return {"source": source, "problems": faults, "warnings": []}
    names = [*site.train.sample_names(), *(site.test.sample_names() if site.holds_out else ())]
    problems = list(_unreadable(site))
    rows, roles = ([], {}) if problems else first_rows(site, _ROWS_SHOWN)
    classes, targets = site.train.classes if data.has_classes else (), site.train.targets
    return {
        "source": source,
        "training-samples": len(site.train),
        "held-out-samples": len(site.test),
        "names-are-ids": site.train.has_ids,
        "first-names": names[:5],
        "classes": {name: site.train.counts().get(name, 0) for name in classes},
        "target-range": None if targets is None else (targets.min().item(), targets.max().item()),
        "shape": site.train.shape,
        "features": site.columns,
        "kinds": {
            name: kind.model_dump() for name, kind in zip(site.columns, site.kinds, strict=False)
        },
        "columns": roles,
        "first-rows": rows,
        "pixel-range": None if problems else pixel_range(site),
        "problems": problems,
        "warnings": list(_cautions(site)),
    }


def _lines(facts: Facts) -> Iterator[str]:
    yield (
        f"{facts['source']}: {facts['training-samples']:,} samples to train on, and "
        f"{facts['held-out-samples']:,} held out."
    )
    shifting = "" if facts["names-are-ids"] else " (places, which shift when a sample is deleted)"
    if may_quote_data():
        yield f"  Names: {quoted_list(facts['first-names'])}, ...{shifting}"
    for role, column in facts["columns"].items():
        yield f"  {role.capitalize()}: {column}"
    classes = [f"{quoted(name)} ({count:,})" for name, count in facts["classes"].items()]
    if classes:
        yield f"  Classes ({len(classes)}): {', '.join(classes[:100])}"
    if facts["target-range"]:
        yield "  Targets: {:g} to {:g}".format(*facts["target-range"])
    if "text" not in facts["columns"]:
        features = f": {quoted_list(facts['features'], 200)}" if facts["features"] else ""
        yield f"  Features ({' × '.join(map(str, facts['shape']))}){features}"
    for name, column in facts["kinds"].items():
        if column["kind"] not in ("number", "text") or column["known"] < 1:
            gaps = f", {1 - column['known']:.0%} missing" if column["known"] < 1 else ""
            yield f"    {quoted(name)}: {column['kind']}{gaps}"
    if facts["pixel-range"]:
        low, high = facts["pixel-range"]
        yield f"  Pixels, in a sample of the images as read: {low:g} to {high:g}"
    if facts["first-rows"] and may_quote_data():
        yield "  First samples, as read:"
        yield from (f"    {row_line(row)}" for row in facts["first-rows"])


def _show(facts: Facts) -> None:
    if "classes" in facts:
        terminal.say("\n".join(_lines(facts)))
    for warning in facts["warnings"]:
        terminal.warn(f"{facts['source']}: {warning}")


def _sources(
    source: str, config: str | None, overrides: Flat, client: str, names: bool
) -> tuple[dict[str, Callable[[], Site]], DataSettings]:
    if Path(source, MANIFEST).exists():
        manifest = load_manifest(Path(source))
        known = list(manifest.clients) or [profile.client for profile in manifest.seeds[0].profiles]
        client = spelt_as_in(client, known)
        require_clients([client], known, keep_one=False)
        if manifest.superlink:
            raise InputError(f"the data of {source} is at its sites. Inspect it there.")
        settings = build_settings(config, overrides, manifest.settings.flat())
        data = manifest.data_settings(settings)
        sites = list(site_entries(data))
        place = (
            sites.index(client) if client in sites else int(client) if client.isdecimal() else -1
        )
        share = partial(open_partition, data, place, len(known), settings.seeds[0])
        return {f"client {quoted(client)}": share}, data
    named = source in TRAIN_SHAPES or is_reference(source) or source.startswith("hf:")
    given = {"data.name": source, "data.path": ""} if named else {"data.path": source}
    data = build_settings(config, overrides | given).data
    if source in TRAIN_SHAPES:
        return {source: partial(open_pool, data)}, data
    paths = {name: str(path) for name, path in site_entries(data).items()} or {client: source}
    for caution in folder_cautions(data):
        terminal.warn(caution)
    if data.client_column:
        chosen = [client] if names and client in paths else list(paths)
        return {f"client {quoted(c)}": partial(open_site, source, c, data) for c in chosen}, data
    return {path: partial(open_site, path, name, data) for name, path in paths.items()}, data


def _kind_of_place(site: Site) -> str:
    """Return the header that a list of these samples' places needs."""
    if site.table is None:
        return "index"
    table = site.table.read()
    return "index" if table.names_column(site.table.data) == "" else table.unit


def inspect(
    source: str,
    config: str | None,
    overrides: Flat,
    client: str,
    as_json: bool,
    names: bool = False,
) -> None:
    """Print what is read from a source, or only its samples' `names`, and raise its problems."""
    sources, data = _sources(source, config, overrides, client, names)
    if names:
        if len(sources) > 1:
            raise InputError(f"{source} holds several sites. Name one of them.")
        site = next(iter(sources.values()))()
        listed = site.train.sample_names()
        if as_json:
            terminal.emit({"names": listed})
        else:
            terminal.say(
                "\n".join(listed if site.train.has_ids else [_kind_of_place(site), *listed])
            )
        return
    found = [_inspected(title, open_it, data) for title, open_it in sources.items()]
    if as_json:
        terminal.emit({"sites": found})
    else:
        for facts in found:
            _show(facts)
    if problems := [problem for facts in found for problem in facts["problems"]]:
        raise FaultsError(problems)
