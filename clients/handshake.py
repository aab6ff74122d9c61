"""The handshake: how a node describes its data to the server before any training."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from logging import INFO
from pathlib import Path

import numpy as np
from flwr.common import log

from clients.common.errors import InputError
from clients.common.text import read_sample_list
from clients.data.blurred_means import Means, blurred
from clients.data.inventory import (
    cautions_of,
    drawn_share,
    inventory_of,
    listed_samples,
    people_in_doubt,
    rows_covered,
    sample_list_of,
)
from clients.data.people import public_key
from clients.data.planted.canaries import input_means
from clients.data.planted.tracer import Pattern
from clients.data.preview import rows_as_read
from clients.data.readers.folders import site_entries
from clients.data.samples import DictInputs, Samples
from clients.data.site import Site
from clients.exact.retained import retained_samples
from clients.node_config import NodeConfig
from clients.protocol.instructions import Profile, Scope
from clients.protocol.inventory import SampleList, share_in
from clients.protocol.problems import REGRESSION
from clients.protocol.run_setup import HandshakeReply, Setup
from clients.protocol.schema import Schema
from clients.site_cache import require_repeatable, site_at


def answer_handshake(
    node_config: NodeConfig,
    setup: Setup,
    scope: Scope,
    lists: Collection[str] = (),
    ages: Mapping[str, float | None] | None = None,
) -> HandshakeReply:
    """Describe this client's data. A client that has been forgotten does not even open it.

    `ages` says how many seconds ago a list's request was recorded, unless that was just now.
    """
    made = {entry: time.time() - age for entry, age in (ages or {}).items() if age is not None}
    if node_config.client in scope.excluded.clients:
        return HandshakeReply(profile=Profile(client=node_config.client))
    try:
        site = site_at(
            node_config, setup, marked=bool(lists) or node_config.client in scope.barred.samples
        )
        if not setup.agrees_anew:
            site.require_fit(scope.barred)
        key_fingerprint = None
        if setup.tracer.strength:
            Pattern.fitting(site.train, setup.tracer)  # Refuses inputs that cannot take noise.
        means = _for_canaries(node_config, site, setup) if setup.canaries.count else ()
        if setup.tracer.strength or setup.canaries.count:
            key_fingerprint = node_config.tracer_key(setup.seed).fingerprint(site.train)
        inventory, id_key = inventory_of(site, scope.barred), _id_key(node_config, site, setup)
        rivals = partial(people_in_doubt, site, id_column=setup.data.id_column)
        sightings = site.people.sightings(rivals) if site.people else {}
        if setup.agreed is None:
            require_repeatable(node_config, setup, site)
    except InputError as error:
        return HandshakeReply(profile=Profile(client=node_config.client), error=str(error))
    column_means: tuple[tuple[float, float], ...] = ()
    scaled = site.columns or (setup.model in ("auto", "mlp") and len(site.train.shape) == 1)
    if setup.agreed is None and scaled and not isinstance(site.train.source, DictInputs):
        column_means = _column_means(site)
    targets = _target_means(site.train, setup) if setup.agreed is None else ()
    how_read = {"reader_version": setup.data.reader_version, "task": setup.task}
    return HandshakeReply(
        profile=site.profile(scope),
        form=site.schema.model_copy(update=how_read),
        target_means=targets[0] if targets else None,
        column_means=column_means,
        input_means=means,
        columns=site.kinds,
        unignored=site.unignored,
        cautions=tuple(cautions_of(site)),
        listings={
            entry: _sample_list(node_config, site, setup, entry, scope, made.get(entry))
            for entry in lists
        },
        id_key=id_key,
        sightings=sightings,
        holding=inventory,
        pool=site.pool,
        seal=key_fingerprint,
    )


def _id_key(node_config: NodeConfig, site: Site, setup: Setup) -> str | None:
    if setup.people is None or not (site.train.has_ids or setup.data.shared_ids):
        return None
    try:
        return public_key(node_config.id_keys(setup.data)[-1])
    except InputError:
        if setup.data.shared_ids:
            raise
        return None  # A site that cannot store a key may train until one of its people asks.


def _target_means(samples: Samples, setup: Setup) -> Means:
    if setup.task != REGRESSION:
        return ()
    targets = np.asarray(samples.targets, np.float64)
    return ((targets.mean(), np.square(targets).mean()),)


def _reading_doubt(site: Site, kept: Samples, scope: Scope, setup: Setup) -> str | None:
    """Say how forgotten rows shaped the reading of the others, as by the file's decimal mark."""
    if site.pool:
        return None
    as_read = replace(site, train=site.train.as_read(), test=site.test.as_read())
    alone = retained_samples(as_read, scope, setup.data)
    ours, theirs = kept.contents(), alone.train.contents()
    if site.people and site.people.unnamed:  # Rows with no id decide only which are held out.
        ours = sorted(ours + site.retained(scope.barred)[1].contents())
        theirs = sorted(theirs + alone.test.contents())
    is_same = ours == theirs
    return alone.doubt or (None if is_same else "without them, other rows would be read otherwise")


def describe_retained(node_config: NodeConfig, setup: Setup, scope: Scope) -> HandshakeReply:
    """Describe the data as a new run's handshake does, but from the retained samples alone."""
    marked = node_config.client in scope.barred.samples
    is_partial = marked or bool(scope.barred.classes or setup.seen_by(node_config.client).people)
    try:
        site = site_at(node_config, setup, marked)
        kept, held_out = site.retained(scope.barred)
        if not len(kept):
            raise InputError("it retains no samples.")
        is_scaled = len(kept.shape) == 1 and not isinstance(kept.source, DictInputs)
        kinds = site.retained_kinds(scope.barred)
        columns = (
            _column_means(replace(site, train=kept.as_read(), kinds=kinds)) if is_scaled else ()
        )
        inputs = input_means(kept) if setup.canaries.count and not site.columns else ()
        doubt = _reading_doubt(site, kept, scope, setup) if is_partial and site.table else None
    except InputError as error:
        return HandshakeReply(profile=Profile(client=node_config.client), error=str(error))
    targets = _target_means(kept, setup)
    if is_partial:
        columns, inputs, targets = blurred(columns), blurred(inputs), blurred(targets)
    return HandshakeReply(
        profile=Profile(client=node_config.client, keep=kept.counts()),
        form=Schema(classes=tuple(kept.counts() | held_out.counts()), shape=kept.shape),
        column_means=columns,
        input_means=inputs,
        target_means=targets[0] if targets else None,
        columns=kinds,
        cautions=(doubt,) if doubt else (),
    )


def _for_canaries(
    node_config: NodeConfig, site: Site, setup: Setup
) -> tuple[tuple[float, float], ...]:
    """Tell the site's own log of its canaries. In a new run, describe the inputs' scale too."""
    if not node_config.simulated:
        log(INFO, "This run adds %d made-up canaries to this site's samples.", setup.canaries.count)
    return () if setup.agreed or site.columns else input_means(site.train)


def _sample_list(
    node_config: NodeConfig, site: Site, setup: Setup, entry: str, scope: Scope, made: float | None
) -> SampleList:
    """Resolve one entry of a request, which is a list's file or a share, to samples' marks."""
    try:
        if (share := share_in(entry)) is not None:
            file = entry
            found = drawn_share(site, share, setup.seed, scope)
        else:
            file = str(path := node_config.locate(entry, setup.data))
            _require_no_site(path, node_config, setup)
            data = setup.data
            fallback = None if data.rules.refuses_other_encodings else data.encoding or "cp1252"
            found = listed_samples(site, read_sample_list(path, fallback), file, data.id_column)
            if made is not None and path.stat().st_ctime > made:
                raise InputError(
                    f"{path} was written after its request was recorded, so it may list another "
                    "person's samples. Make a new request for it."
                )
        sample_list = sample_list_of(site, found, file, scope.barred)
        if not node_config.simulated:  # A simulation's log is the server's.
            _log_samples(site, file, sample_list)
    except InputError as error:
        return SampleList(problem=str(error))
    return sample_list


def _require_no_site(path: Path, node_config: NodeConfig, setup: Setup) -> None:
    sites = {} if node_config.source else site_entries(setup.data)
    if path.resolve() in (source.resolve() for source in sites.values()):
        raise InputError(
            f"{path} is also read as a client's data, and its rows would be trained on. Move the "
            "list out of that folder, or let its name end in .txt."
        )


def _log_samples(site: Site, file: str, sample_list: SampleList) -> None:
    """Tell the site's own log which samples a list means. It gets their places, and no cell."""
    rows = rows_covered(site, sample_list.marks)
    places = [f"sample {row}" for row in rows]  # An image's name may be a person's.
    if site.table is not None:
        places = [row["place"] for row in rows_as_read(site, rows)]
    log(
        INFO,
        "To forget: %s names %d samples by %s: %s",
        file,
        len(places),
        sample_list.named_by,
        ", ".join(places),
    )


def _column_means(site: Site) -> tuple[tuple[float, float], ...]:
    """Return each column's mean and mean square, from which the server standardises inputs."""
    values = site.train[:: 1 + len(site.train) // 10_000].inputs().astype(np.float64)
    categories = [index for index, column in enumerate(site.kinds) if column.kind == "category"]
    values[:, categories] = 0  # Until the schema is agreed, a category is a hash.
    known = np.maximum(np.isfinite(values).sum(axis=0), 1)
    return tuple(zip(np.nansum(values, 0) / known, np.nansum(values**2, 0) / known, strict=True))
