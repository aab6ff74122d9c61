"""How a node answers the messages of an exact head. It needs torch only for a pretrained model."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager

from flwr.common import NDArrays

from clients.client import Config, scope_in
from clients.common.errors import InputError
from clients.data.site import Site
from clients.exact.cache import cache_file
from clients.exact.features import SiteFeatures
from clients.exact.retained import Retained, require_samples, retained_samples
from clients.exact.summing import held_out_tally, site_sums
from clients.node_config import NodeConfig
from clients.protocol.exact import EXACT, HEAD, REFUSAL, ExactOrder
from clients.protocol.instructions import MEASURE
from clients.protocol.inventory import DATA_CHANGED, MISSING, missing_digest
from clients.protocol.problems import SQUARED_ERROR
from clients.protocol.run_setup import Setup
from clients.site_cache import site_at


@contextmanager
def _opened(
    node_config: NodeConfig, setup: Setup, config: Config
) -> Iterator[tuple[Site, Retained, SiteFeatures]]:
    scope = scope_in(config)
    site = site_at(node_config, setup, marked=node_config.client in scope.barred.samples)
    # A deployed node opens its data anew for each message, and the files may have changed.
    missing = missing_digest(site.missing(scope.barred))
    if config.get(MISSING, missing) != missing:
        raise InputError(DATA_CHANGED)
    require_samples(site)
    order = ExactOrder.model_validate_json(str(config[EXACT]))
    cache = cache_file(order.model, site.client)
    with closing(SiteFeatures(site, setup, order, cache)) as features:
        yield site, retained_samples(site, scope, setup.data), features


def send_sums(
    node_config: NodeConfig, setup: Setup, config: Config
) -> tuple[NDArrays, int, Config]:
    """Answer a `fit` message with the sums of all that the site retains."""
    try:
        with _opened(node_config, setup, config) as (site, retained, features):
            sums = site_sums(retained, features)
    except InputError as error:
        if str(error) == DATA_CHANGED:  # The server shakes hands anew, and asks again.
            raise
        return [], 0, {REFUSAL: str(error)}
    count = site.profile(scope_in(config)).count("keep")
    return list(sums.arrays().values()), count, {EXACT: sums.facts.model_dump_json()}


def measure_head(
    node_config: NodeConfig, setup: Setup, arrays: NDArrays, config: Config
) -> tuple[float, int, Config]:
    """Answer an `evaluate` message. Flower's "loss" is the error rate, or the squared error."""
    names, classes = json.loads(str(config[HEAD]))
    with _opened(node_config, setup, config) as (_, retained, features):
        tally = held_out_tally(retained, features, dict(zip(names, arrays, strict=True)), classes)
    if SQUARED_ERROR in tally.means:
        return tally.means[SQUARED_ERROR][0], len(retained.test), {MEASURE: tally.model_dump_json()}
    correct, total = sum(hits for hits, _ in tally.keep.values()), len(retained.test)
    return 1 - correct / max(total, 1), total, {MEASURE: tally.model_dump_json()}
