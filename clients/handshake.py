"""The handshake: how a node describes its data to the server before any training."""

import re
from collections.abc import Sequence

import numpy as np

from clients.common.errors import InputError
from clients.common.text import read_sample_list
from clients.data.inventory import drawn_names, inventory_of, sample_list_of
from clients.data.planted.tracer import Pattern
from clients.data.samples import DictInputs
from clients.data.site import Site
from clients.node_config import NodeConfig
from clients.protocol.instructions import Profile, Scope
from clients.protocol.inventory import SampleList, share_in
from clients.protocol.run_setup import HandshakeReply, Setup
from clients.site_cache import require_repeatable, site_at


def answer_handshake(
    node_config: NodeConfig, setup: Setup, scope: Scope, lists: Sequence[str] = ()
) -> HandshakeReply:
    """Describe this client's data. A client that has been forgotten does not even open it."""
    if node_config.client in scope.excluded.clients:
        return HandshakeReply(profile=Profile(client=node_config.client))
    try:
        site = site_at(
            node_config, setup, marked=bool(lists) or node_config.client in scope.barred.samples
        )
        key_fingerprint = None
        if setup.tracer.strength:
            Pattern.fitting(site.train, setup.tracer)  # Refuses inputs that cannot take noise.
            key_fingerprint = node_config.tracer_key(setup.seed).fingerprint(site.train)
        inventory = inventory_of(site, scope.barred)
        if setup.agreed is None:
            require_repeatable(node_config, setup, site)
    except InputError as error:
        # What was taken for a header may be a patient's row, and the server stores errors.
        stored = setup.agreed is not None or not node_config.simulated
        problem = re.sub(r" \(found .*\)(?=\. Set)", "", str(error)) if stored else str(error)
        return HandshakeReply(profile=Profile(client=node_config.client), error=problem)
    column_means: tuple[tuple[float, float], ...] = ()
    scaled = site.columns or (setup.model in ("auto", "mlp") and len(site.train.shape) == 1)
    if setup.agreed is None and scaled and not isinstance(site.train.source, DictInputs):
        column_means = _column_means(site)
    return HandshakeReply(
        profile=site.profile(scope),
        form=site.schema.model_copy(update={"reader_version": setup.data.reader_version}),
        column_means=column_means,
        columns=site.kinds,
        unignored=site.unignored,
        cautions=site.cautions,
        listings={entry: _sample_list(node_config, site, setup, entry, scope) for entry in lists},
        holding=inventory,
        pool=site.pool,
        seal=key_fingerprint,
    )


def _sample_list(
    node_config: NodeConfig, site: Site, setup: Setup, entry: str, scope: Scope
) -> SampleList:
    """Resolve one entry of a request, which is a list's file or a share, to samples' marks."""
    try:
        if (share := share_in(entry)) is not None:
            return sample_list_of(
                site, drawn_names(site, share, setup.seed, scope), entry, scope.barred
            )
        file = node_config.locate(entry, setup.data)
        return sample_list_of(site, read_sample_list(file), str(file), scope.barred)
    except InputError as error:
        return SampleList(problem=str(error))


def _column_means(site: Site) -> tuple[tuple[float, float], ...]:
    """Return each column's mean and mean square, from which the server standardises inputs."""
    values = site.train[:: 1 + len(site.train) // 10_000].inputs().astype(np.float64)
    categories = [index for index, column in enumerate(site.kinds) if column.kind == "category"]
    values[:, categories] = 0  # Until the schema is agreed, a category is a hash.
    known = np.maximum(np.isfinite(values).sum(axis=0), 1)
    return tuple(zip(np.nansum(values, 0) / known, np.nansum(values**2, 0) / known, strict=True))
