"""The client of the FUGAS app, which builds its data and model from the server's setup."""

import json
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from flwr.common import NDArrays, Scalar
from safetensors.numpy import save

from clients.client import Config, LearnerClient, scope_in
from clients.common.errors import InputError, data_unquoted, describe_bug, quoted
from clients.common.references import is_reference
from clients.data.planted.backdoor import Stamp
from clients.data.readers.folders import site_entries
from clients.data.site import Site
from clients.handshake import answer_handshake, describe_retained
from clients.local.memory import memory_problem
from clients.node_config import NodeConfig
from clients.protocol.exact import EXACT
from clients.protocol.instructions import Profile
from clients.protocol.inventory import DATA_CHANGED, MISSING, missing_digest
from clients.protocol.problems import LANGUAGE
from clients.protocol.run_setup import (
    DEBUGGABLE,
    FAULT,
    HANDSHAKE_REPLY,
    NAME_ONLY,
    PARTITION,
    PICTURES,
    RETAINED_FORM,
    SAMPLE_LISTS,
    SETUP,
    SITE_COUNT,
    TRIAL,
    HandshakeReply,
    Setup,
)
from clients.site_cache import close_sites, site_at

if TYPE_CHECKING:
    from torch import nn

    from clients.data.samples import Samples
    from clients.local.batches import BatchLoader
    from clients.local.evaluator import SiteProbe
    from clients.local.learner import Learner
    from clients.local.problems import Problem

PICTURE_COUNT = 8


def close_data() -> None:
    """Drop the cached data and models, so that a process which outlives a job reads them anew."""
    for cache in (_model, _learners):
        cache.cache_clear()
    if backbones := sys.modules.get("clients.exact.backbones"):  # To import it would load torch.
        backbones.load_backbone.cache_clear()
    close_sites()


@lru_cache(maxsize=1)
def _model(setup: Setup) -> "nn.Module":
    from clients.local.batches import choose_device
    from clients.local.model_setup import site_model

    return site_model(setup, choose_device(setup.device))


@lru_cache(maxsize=1)
def _learners(setup: Setup) -> dict[tuple[NodeConfig, bool], "Learner"]:
    """Cache the learners of the current setup only, so that a finished seed frees GPU memory."""
    return {}


def _is_on_gpu(setup: Setup) -> bool:
    return next(_model(setup).parameters()).is_cuda


def loader_maker(setup: Setup) -> Callable[["Samples"], "BatchLoader"]:
    """Return the function that serves samples as the run's model takes them."""
    from clients.local.batches import BatchLoader, choose_device
    from clients.local.model_setup import runs_channels_last

    return partial(
        BatchLoader,
        device=choose_device(setup.device),
        mean=setup.data.mean,
        std=setup.data.std,
        channels_last=runs_channels_last(setup.model),
    )


def build_learner(node_config: NodeConfig, setup: Setup, marked: bool = False) -> "Learner":
    """Open a client's data and pair it with the model. `marked` is as in `site_at`."""
    from clients.local.learner import Learner
    from clients.local.model_setup import adapt_to_inputs
    from clients.local.problems import build_problem

    assert setup.agreed is not None
    make_loader = loader_maker(setup)
    site = site_at(node_config, setup, marked)
    problem = build_problem(setup.agreed)
    probes = _probes(node_config, site, setup, problem)
    learner = Learner(site, _model(setup), make_loader, probes, setup.seed, problem)
    adapt_to_inputs(learner.model, learner.evaluator.first_inputs(), setup)
    return learner


def check_model(node_config: NodeConfig, setup: Setup) -> HandshakeReply:
    """Try the model on a few of this client's samples, and report what goes wrong."""
    try:
        return _check_model(node_config, setup)
    except Exception as error:
        if problem := memory_problem(error):
            return HandshakeReply(profile=Profile(client=node_config.client), error=problem)
        raise


def _check_model(node_config: NodeConfig, setup: Setup) -> HandshakeReply:
    from clients.local.gpu import repeatable
    from clients.local.model_check import try_out
    from clients.local.model_setup import adapt_to_inputs, site_model

    profile = Profile(client=node_config.client)
    try:
        evaluator = build_learner(node_config, setup).evaluator
        reseeded = None
        if is_reference(setup.model):
            reseeded = site_model(setup, evaluator.train.device, setup.seed + 1)
            adapt_to_inputs(reseeded, evaluator.first_inputs(), setup)
    except InputError as error:
        return HandshakeReply(profile=profile, error=str(error))
    try:
        with repeatable(evaluator.train.device):
            cautions = tuple(try_out(evaluator, reseeded, bool(setup.canaries.count)))
        return HandshakeReply(profile=profile, cautions=cautions)
    except InputError as error:
        return HandshakeReply(profile=profile, error=f"the model {quoted(setup.model)} {error}")


def _probes(
    node_config: NodeConfig, site: Site, setup: Setup, problem: "Problem"
) -> list["SiteProbe"]:
    from clients.local.probes.backdoor import Backdoor
    from clients.local.probes.canaries import Canaries
    from clients.local.probes.continuations import Continuations
    from clients.local.probes.landscape import Landscape
    from clients.local.probes.metrics import OwnMetrics
    from clients.local.probes.tracer import Tracer

    probes: list[SiteProbe] = []
    if setup.trigger and site.client in setup.trigger.clients:
        probes.append(Backdoor(site, setup.trigger, setup.seed))
    if setup.tracer.strength:
        key = node_config.tracer_key(setup.seed)
        probes.append(Tracer(site, setup.tracer, key, bool(setup.data.augment), problem))
    if setup.canaries.count and setup.agreed:
        key = node_config.tracer_key(setup.seed)
        probes.append(Canaries(site, setup.canaries, setup.agreed, key, loader_maker(setup)))
    if setup.task == LANGUAGE and node_config.simulated:  # A real site's text stays there.
        probes.append(Continuations(site))
    return [*probes, Landscape(site), OwnMetrics(site, setup.metrics)]


class NodeClient(LearnerClient):
    """The Flower client of a SuperNode, or of a simulated node that plays any client."""

    def __init__(self, node_config: Mapping[str, Scalar]) -> None:
        self._node_config = node_config

    def _read_config(self, config: Config) -> tuple[NodeConfig, Setup]:
        setup = Setup.model_validate_json(str(config[SETUP]))
        played = {"partition-id": config[PARTITION]} if PARTITION in config else {}
        return NodeConfig.of({**self._node_config, **played}, setup, bool(played)), setup

    def learner(self, config: Config) -> "Learner":
        from clients.local.batches import MOST_BYTES_ON_GPU

        node_config, setup = self._read_config(config)
        learners = _learners(setup)
        marked = node_config.client in scope_in(config).barred.samples
        if (node_config, marked) not in learners:
            # Any worker can get any client, so in time each would hold all data on its GPU.
            held = (other.evaluator.bytes_on_gpu() for other in learners.values())
            if learners and _is_on_gpu(setup) and sum(held) > MOST_BYTES_ON_GPU:
                learners.clear()
            learners[node_config, marked] = build_learner(node_config, setup, marked)
        return learners[node_config, marked]

    @data_unquoted()
    def get_properties(self, config: Config) -> Config:
        """Answer a handshake, a model check or a request for sample images, as `config` asks."""
        if SITE_COUNT in config:
            data = Setup.model_validate_json(str(config[SITE_COUNT])).data
            return {SITE_COUNT: len(site_entries(data))}
        if SETUP not in config:
            return {key: self._node_config[key] for key in ("partition-id", "num-partitions")}
        try:
            node_config, setup = self._read_config(config)
        except ValueError as error:
            return {HANDSHAKE_REPLY: HandshakeReply(error=str(error)).model_dump_json()}
        if PICTURES in config:
            return _pictures(site_at(node_config, setup), setup)
        if TRIAL in config:
            return {HANDSHAKE_REPLY: check_model(node_config, setup).model_dump_json()}
        if RETAINED_FORM in config:
            reply = describe_retained(node_config, setup, scope_in(config))
            return {HANDSHAKE_REPLY: reply.model_dump_json()}
        if NAME_ONLY in config:
            return {
                HANDSHAKE_REPLY: HandshakeReply(
                    profile=Profile(client=node_config.client)
                ).model_dump_json()
            }
        lists = json.loads(str(config.get(SAMPLE_LISTS, "{}")))
        return {
            HANDSHAKE_REPLY: answer_handshake(
                node_config, setup, scope_in(config), lists, lists
            ).model_dump_json()
        }

    @data_unquoted()
    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        try:
            if EXACT in config:
                from clients.exact_node import send_sums  # Late, since it imports SciPy.

                return send_sums(*self._read_config(config), config)
            # A deployed node opens its data anew for each message, and the files may have changed.
            site, barred = self.learner(config).site, scope_in(config).barred
            missing = site.missing(barred)
            if config.get(MISSING, missing_digest(missing)) != missing_digest(missing):
                raise InputError(DATA_CHANGED)
            site.require_fit(barred)
            return super().fit(parameters, config)
        except Exception as error:
            return [], 0, self._fault(error)

    @data_unquoted()
    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        try:
            if EXACT in config:
                from clients.exact_node import measure_head

                return measure_head(*self._read_config(config), parameters, config)
            return super().evaluate(parameters, config)
        except Exception as error:
            return 0.0, 0, self._fault(error)

    def _fault(self, error: Exception) -> Config:
        """Put an error that no retry can mend into a reply, since Flower garbles errors' text."""
        if problem := memory_problem(error):
            return {FAULT: problem}
        if isinstance(error, InputError | OSError) or self._node_config.get(DEBUGGABLE):
            raise error
        return {FAULT: describe_bug(error)}


def _pictures(site: Site, setup: Setup) -> Config:
    if not site.public or not len(site.test):
        return {}
    pictures = {"clean": np.array(site.test[:PICTURE_COUNT].inputs())}
    if setup.trigger is not None:
        stamp = Stamp(setup.trigger.size, pattern=setup.trigger.pattern)
        pictures["stamped"] = stamp(pictures["clean"])
    return {PICTURES: save(pictures)}
