"""Open a client's data once per process, and bring it to the run's classes and columns."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from clients.common.errors import InputError
from clients.data.people import People, ids_of_file
from clients.data.readers.sources import close_sources, open_partition, open_site
from clients.data.sample_lists import unusable_ids
from clients.data.site import Site
from clients.data.site_key import SiteKey
from clients.data.tables.formats import column_name
from clients.node_config import NodeConfig
from clients.protocol.data_settings import DataSettings
from clients.protocol.people import Barred
from clients.protocol.problems import NO_CLASS
from clients.protocol.run_setup import Setup
from clients.protocol.schema import Schema


# A Ray worker serves many clients in turn, so the caches are keyed by the node's config.
@lru_cache(maxsize=4096)
def _site(
    node_config: NodeConfig,
    data: DataSettings,
    seed: int,
    schema: Schema | None,
    barred_classes: tuple[str, ...],
) -> Site:
    data = data.as_read_for(schema) if schema else data
    # The run's classes and category columns hold, even if this site's cells look like numbers.
    if schema and schema.columns:
        pairs = zip(schema.columns, schema.features, strict=False)
        categories = tuple(name for name, feature in pairs if feature.kind == "category")
        data = data.model_copy(update={"classes": schema.classes, "categories": categories})
        # A column that the model takes stays a feature. As data.id-column, it only serves lists.
        if data.id_column and column_name(data.id_column) in schema.columns and not schema.is_text:
            data = data.model_copy(update={"id_column": None})
    site = _open(node_config, data, seed)
    if schema is None:
        return site.with_classes(data.classes) if data.classes else site
    return site.conformed_to(schema, barred_classes)


def _open(node_config: NodeConfig, data: DataSettings, seed: int) -> Site:
    if node_config.source is None:
        return open_partition(data, node_config.partition, node_config.partitions, seed)
    return open_site(node_config.source, node_config.client, data, seed, node_config.partitions)


def require_repeatable(node_config: NodeConfig, setup: Setup, site: Site) -> None:
    """Refuse a data function whose samples differ between calls, since each process calls it."""
    if getattr(site.train.source, "dataset", None) is None or (site.pool and node_config.partition):
        return
    close_sources()
    again = _open(node_config, setup.data, setup.seed).train
    if len(again) != len(site.train) or again[:16].contents() != site.train[:16].contents():
        raise InputError(
            "its data function gives other samples each time that it is called. Give its random "
            "generator a seed, and sort any list of files."
        )


@lru_cache(maxsize=4096)
def _with_key(site: Site, key: SiteKey) -> Site:
    return replace(site, key=key)


@lru_cache(maxsize=4096)
def _repeated(site: Site, times: int) -> Site:
    return replace(site, train=site.train[np.tile(np.arange(len(site.train)), times)])


@lru_cache(maxsize=4096)
def _with_people(site: Site, keys: tuple[SiteKey, ...], barred: tuple[str, ...]) -> Site:
    names = [*site.train.sample_names(), *(site.test.sample_names() if site.test.has_ids else ())]
    owners, unnamed = [(name, place) for place, name in enumerate(names)], []
    if site.table is None:
        has_classes = site.train.classes != (NO_CLASS,)
        owners = [(own, place) for name, place in owners for own in ids_of_file(name, has_classes)]
    else:
        from clients.data.tables.columns import missing_spellings  # Late, since it imports Arrow.

        unusable = unusable_ids(names, missing_spellings(site.table.data))
        unnamed = [place for name, place in owners if name in unusable]
    contents = [content for finder in site.finders for content in finder.contents]
    parsed = list(map(Barred.model_validate_json, barred))
    return replace(site, people=People(owners, contents, parsed, keys, unnamed))


def site_at(node_config: NodeConfig, setup: Setup, marked: bool = False) -> Site:
    """Return a client's data. Set `marked` if a request names its samples, which takes its key."""
    site = _site(node_config, setup.data, setup.seed, setup.agreed, setup.barred_classes)
    if setup.trigger and site.client in setup.trigger.clients and setup.trigger.repeats > 1:
        site = _repeated(site, setup.trigger.repeats)
    barred = tuple(text for _, text in setup.seen_by(site.client).people or ())
    if barred and not site.train.has_ids:
        raise InputError(
            "its samples have no ids, so a person cannot be kept out of them. Give them the run's "
            "id column."
        )
    if barred:
        site = _with_people(site, node_config.id_keys(setup.data), barred)
    return _with_key(site, node_config.marking_key(setup.seed)) if marked else site


def close_sites() -> None:
    """Drop all cached data, so that the files are read again."""
    for cache in (_site, _repeated, _with_people, _with_key):
        cache.cache_clear()
    close_sources()
