"""A seat's data, opened once and brought to the run's form."""

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from clients.common.errors import InputError
from clients.data.key import Key
from clients.data.site import Site
from clients.data.sources import close_sources, open_partition, open_site
from clients.protocol.setup import (
    DataSettings,
    Schema,
    Setup,
)
from clients.seat import Seat

if TYPE_CHECKING:
    pass


# A Ray worker serves many clients in turn, so the caches are keyed by seat.
@lru_cache(maxsize=4096)
def _site(seat: Seat, data: DataSettings, seed: int, schema: Schema | None) -> Site:
    # What the run knows as a class or a category is one, however it looks at this site.
    if schema and schema.columns:
        pairs = zip(schema.columns, schema.features, strict=False)
        categories = tuple(name for name, feature in pairs if feature.kind == "category")
        data = data.model_copy(update={"classes": schema.classes, "categories": categories})
    site = _opened(seat, data, seed)
    if schema is None:
        return site.with_classes(data.classes) if data.classes else site
    return site.conformed_to(schema)


def _opened(seat: Seat, data: DataSettings, seed: int) -> Site:
    if seat.source is None:
        return open_partition(data, seat.partition, seat.partitions, seed)
    return open_site(seat.source, seat.client, data, seed, seat.partitions)


def require_repeatable(seat: Seat, setup: Setup, site: Site) -> None:
    """Every process calls a data function anew, and must get the same samples from it."""
    if getattr(site.train.source, "dataset", None) is None or (site.pool and seat.partition):
        return
    close_sources()
    again = _opened(seat, setup.data, setup.seed).train
    if len(again) != len(site.train) or again[:16].contents() != site.train[:16].contents():
        raise InputError(
            "its data function gives other samples each time that it is called. Give its random "
            "generator a seed, and sort any list of files."
        )


@lru_cache(maxsize=4096)
def _keyed(site: Site, key: Key) -> Site:
    return replace(site, key=key)


def site_at(seat: Seat, setup: Setup, marked: bool = False) -> Site:
    """`marked` is whether a request names any of its samples, which takes a key."""
    site = _site(seat, setup.data, setup.seed, setup.agreed)
    return _keyed(site, seat.marking_key(setup.seed)) if marked else site


def close_sites() -> None:
    for cache in (_site, _keyed):
        cache.cache_clear()
    close_sources()
