"""`fugas inspect`: what a site's files are read as, before the site joins."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from clients.common.errors import FaultsError, InputError, quoted, quoted_list, suggestion
from clients.common.references import is_reference
from clients.data.readers.folders import site_entries
from clients.data.readers.public import TRAIN_SHAPES
from clients.data.readers.sources import open_partition, open_pool, open_site
from clients.data.samples import Stream
from clients.data.site import Site
from clients.protocol.run_setup import DataSettings
from fugas_app import terminal
from fugas_app.settings.loading import Flat, build_settings
from fugas_app.settings.name_checks import require_clients
from fugas_app.store.manifest import MANIFEST
from fugas_app.store.manifest_file import load_manifest

Facts = dict[str, Any]


def _unreadable(site: Site) -> Iterator[str]:
    """A stream shows its damage only when it is read."""
    for samples in (part for part in (site.train, site.test) if isinstance(part.source, Stream)):
        for place, name in enumerate(samples.sample_names()):
            try:
                samples.one(place)
            except Exception as error:
                yield f"sample {quoted(name)}: {error}"


def _cautions(site: Site, names: list[str]) -> Iterator[str]:
    yield from site.cautions
    for name in site.unignored:
        yield f"It has no column {quoted(name)} to ignore. {suggestion(name, site.columns)}"
    if not site.train.has_ids:
        yield (
            "Samples are named by their place, which shifts when one is deleted. In a table, a "
            "column named id lets a request name them for good."
        )
    elif blank := names.count(""):
        yield f"{blank:,} samples have no id, so no request can name them."
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        yield (
            f"Several samples share each of the names {quoted_list(repeated, 5)}, and go together."
        )
    if untested := site.train.counts().keys() - site.test.counts().keys():
        yield (
            f"No sample of class {quoted_list(untested)} is held out, so it cannot be "
            "measured here."
        )


def _inspected(source: str, open_it: Callable[[], Site], data: DataSettings) -> Facts:
    try:
        site = open_it()
        if data.classes:
            site = site.with_classes(data.classes)
    except InputError as error:
        faults = error.faults if isinstance(error, FaultsError) else [str(error)]
        return {"source": source, "problems": faults, "warnings": []}
    names = [*site.train.sample_names(), *(site.test.sample_names() if site.holds_out else ())]
    return {
        "source": source,
        "training-samples": len(site.train),
        "held-out-samples": len(site.test),
        "names-are-ids": site.train.has_ids,
        "first-names": names[:5],
        "classes": {name: site.train.counts().get(name, 0) for name in site.train.classes},
        "shape": site.train.shape,
        "features": site.columns,
        "kinds": {
            name: kind.model_dump() for name, kind in zip(site.columns, site.kinds, strict=False)
        },
        "problems": list(_unreadable(site)),
        "warnings": list(_cautions(site, names)),
    }


def _show(facts: Facts) -> None:
    if "classes" in facts:
        classes = [f"{quoted(name)} ({count:,})" for name, count in facts["classes"].items()]
        shape = " × ".join(map(str, facts["shape"]))
        terminal.say(
            f"{facts['source']}: {facts['training-samples']:,} samples to train on, and "
            f"{facts['held-out-samples']:,} held out.\n"
            f"  Names: {quoted_list(facts['first-names'])}, ...\n"
            f"  Classes ({len(classes)}): {', '.join(classes[:100])}\n"
            f"  Features ({shape})"
            + (f": {quoted_list(facts['features'], 200)}" if facts["features"] else "")
        )
    for name, column in facts.get("kinds", {}).items():
        if column["kind"] != "number" or column["known"] < 1:
            gaps = f", {1 - column['known']:.0%} missing" if column["known"] < 1 else ""
            terminal.say(f"    {quoted(name)}: {column['kind']}{gaps}")
    for warning in facts["warnings"]:
        terminal.warn(f"{facts['source']}: {warning}")


def _sources(
    source: str, config: str | None, overrides: Flat, client: str
) -> tuple[dict[str, Callable[[], Site]], DataSettings]:
    if Path(source, MANIFEST).exists():
        manifest = load_manifest(Path(source))
        known = list(manifest.clients) or [profile.client for profile in manifest.seeds[0].profiles]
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
    return {path: partial(open_site, path, name, data) for name, path in paths.items()}, data


def inspect(
    source: str,
    config: str | None,
    overrides: Flat,
    client: str,
    as_json: bool,
    names: bool = False,
) -> None:
    """Print what is read from a source, or only its samples' `names`, and raise its problems."""
    sources, data = _sources(source, config, overrides, client)
    if names:
        if len(sources) > 1:
            raise InputError(f"{source} holds several sites. Name one of them.")
        listed = list(next(iter(sources.values()))().train.sample_names())
        if as_json:
            terminal.emit({"names": listed})
        else:
            terminal.say("\n".join(listed))
        return
    found = [_inspected(title, open_it, data) for title, open_it in sources.items()]
    if as_json:
        terminal.emit({"sites": found})
    else:
        for facts in found:
            _show(facts)
    if problems := [problem for facts in found for problem in facts["problems"]]:
        raise FaultsError(problems)
