"""`fugas inspect`: what a site's files are read as, before the site joins."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from clients.common.errors import FaultsError, InputError, listing, quoted
from clients.data.public import TRAIN_SHAPES
from clients.data.samples import Stream
from clients.data.site import Site
from clients.data.sources import open_pool, open_site, site_entries
from clients.protocol.setup import DataSettings
from fugas_app.cli import display
from fugas_app.settings.sources import Flat, build_settings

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
    if not site.train.has_ids:
        yield (
            "Samples are named by their place, which shifts when one is deleted. In a table, a "
            "column named id lets a request name them for good."
        )
    elif blank := names.count(""):
        yield f"{blank:,} samples have no id, so no request can name them."
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        yield f"Several samples share each of the names {listing(repeated, 5)}, and go together."
    if untested := site.train.counts().keys() - site.test.counts().keys():
        yield f"No sample of class {listing(untested)} is held out, so it cannot be measured here."


def _inspected(source: str, client: str, data: DataSettings) -> Facts:
    try:
        known = source in TRAIN_SHAPES and data.path is None
        site = open_pool(data) if known else open_site(source, client, data)
        if data.classes:
            site = site.conformed_to(site.schema.model_copy(update={"classes": data.classes}))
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
        "problems": list(_unreadable(site)),
        "warnings": list(_cautions(site, names)),
    }


def _show(facts: Facts) -> None:
    if "classes" in facts:
        classes = [f"{quoted(name)} ({count:,})" for name, count in facts["classes"].items()]
        shape = " × ".join(map(str, facts["shape"]))
        display.say(
            f"{facts['source']}: {facts['training-samples']:,} samples to train on, and "
            f"{facts['held-out-samples']:,} held out.\n"
            f"  Names: {listing(facts['first-names'])}, ...\n"
            f"  Classes ({len(classes)}): {', '.join(classes[:100])}\n"
            f"  Features ({shape})"
            + (f": {listing(facts['features'], 200)}" * bool(facts["features"]))
        )
    for warning in facts["warnings"]:
        display.warn(f"{facts['source']}: {warning}")


def inspect(source: str, config: str | None, overrides: Flat, client: str, as_json: bool) -> None:
    named = source in TRAIN_SHAPES or (":" in source and not source.startswith((".", "/")))
    given = {"data.name": source, "data.path": ""} if named else {"data.path": source}
    data = build_settings(config, overrides | given).data
    sites = {name: str(path) for name, path in site_entries(data).items()} or {client: source}
    found = [_inspected(path, name, data) for name, path in sites.items()]
    if as_json:
        display.emit({"sites": found})
    else:
        for facts in found:
            _show(facts)
    if problems := [problem for facts in found for problem in facts["problems"]]:
        raise FaultsError(problems)
