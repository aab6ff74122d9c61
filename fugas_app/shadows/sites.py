"""A simulation's clients in one process, each without the samples that one shadow leaves out."""

from dataclasses import replace
from typing import Any

import numpy as np
from flwr.common import Parameters
from flwr.server.client_manager import ClientManager, SimpleClientManager

from clients.client import Config, LearnerClient
from clients.common.errors import InputError
from clients.data.samples import Array
from clients.local.learner import Learner
from clients.node import build_learner
from clients.node_config import NodeConfig
from clients.protocol.instructions import MeasureOrder, Scope, Tally, derive_seed
from clients.protocol.run_setup import HandshakeReply, Setup
from fugas_app.federation.admission import Member
from fugas_app.rounds.loop import Fits, Replies, tell_training_round
from fugas_app.rounds.utility import held_out_error
from fugas_app.store.shadows import FORGOTTEN, RETAINED, Margins, ShadowScores
from strategies.core.base import UnlearningStrategy
from strategies.core.replies import views

MOST_RETAINED = 0.2
"""The largest share of the retained people whose presence varies between shadows."""


def draw_halves(
    forgotten: Array, retained: Array, seed: int, shadow: int
) -> tuple[dict[str, Array], Array]:
    """From the people to forget and those who stay: whom the attack watches, and who is absent.

    Shadows 2k and 2k + 1 hold opposite halves. As many retained people are watched as leave.
    """
    if len(forgotten) < 2:
        raise InputError("audit.shadows needs two samples or people to forget, to draw halves.")
    # A person can have rows on both sides, if a class leaves.
    retained = np.setdiff1d(retained, forgotten)
    most = min(len(forgotten), int(MOST_RETAINED * len(retained)))
    chosen = np.random.default_rng(derive_seed(seed, "watched")).permutation(retained)[:most]
    watched = {FORGOTTEN: forgotten, RETAINED: chosen}
    rng = np.random.default_rng(derive_seed(seed, "halves", shadow // 2))
    absent = [rng.permutation(people)[shadow % 2 :: 2] for people in watched.values()]
    return watched, np.concatenate(absent)


class _Client(LearnerClient):
    """A client whose data and model are already built."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def learner(self, config: Config) -> Learner:
        return self._learner


class ShadowSites:
    """One shadow's `Sites`. They are called directly, since messages cost much of a round."""

    def __init__(self, setup: Setup, scope: Scope, shadow: int) -> None:
        self._scope, self._learners, self._manager = scope, list[Learner](), SimpleClientManager()
        people, divisions, first = [], [], 0
        for partition in range(setup.clients or 0):
            node = NodeConfig.of({"partition-id": partition, "num-partitions": 0}, setup, True)
            self._learners.append(build_learner(node, setup, node.client in scope.barred.samples))
            site = self._learners[-1].site
            people.append(first + site.people_of(site.train))
            divisions.append(site.divide(site.train, scope))
            first += len(site.train)
        self._people = everyone = np.concatenate(people)
        forget, keep = (np.concatenate([d.mask(p) for d in divisions]) for p in ("forget", "keep"))
        watched, absent = draw_halves(
            np.unique(everyone[forget]), np.unique(everyone[keep]), setup.seed, shadow
        )
        self._watched = {FORGOTTEN: forget, RETAINED: np.isin(everyone, watched[RETAINED])}
        self._held, self._ends = ~np.isin(everyone, absent), np.cumsum([*map(len, people)])[:-1]
        self._clients: dict[str, Any] = {}
        for learner, held in zip(self._learners, np.split(self._held, self._ends), strict=True):
            learner.site = learner.evaluator.site = site = replace(learner.site, absent=~held)
            self._manager.register(Member(HandshakeReply(profile=site.profile(scope)), None))
            self._clients[site.client] = _Client(learner).to_client()

    def gather(self, number: int, parameters: Parameters) -> ClientManager:
        """Every client takes part in every round."""
        return self._manager

    def fit(
        self, strategy: UnlearningStrategy, fits: Fits, parameters: Parameters, measure: bool
    ) -> Replies:
        """Have the clients do their tasks, one after the other."""
        tell_training_round(strategy, fits)
        return Replies([(member, self._clients[member.client].fit(fit)) for member, fit in fits])

    def tallies(self, parameters: Parameters) -> list[Tally]:
        """Measure a model on each client's held-out data."""
        self._learners[0].load(views(parameters))  # They share one model.
        return [own.evaluator.tally(self._scope, MeasureOrder()) for own in self._learners]

    def held_out_error(self, parameters: Parameters) -> float | None:
        """The retained clients' error, if they hold any data out."""
        return held_out_error(self.tallies(parameters))

    def counts(self, part: Any) -> int:
        """Count all clients' training samples to keep, to forget, or in all."""
        return sum(own.site.profile(self._scope).count(part) for own in self._learners)

    def score(self, parameters: Parameters) -> ShadowScores:
        """Take a model's margins on the watched samples, whether or not this shadow held them."""
        error, margins = self.held_out_error(parameters), {}
        for part, mask in self._watched.items():
            own = zip(self._learners, np.split(mask, self._ends), strict=True)
            values = np.concatenate([learner.evaluator.margins(chosen) for learner, chosen in own])
            margins[part] = Margins(values, self._held[mask], self._people[mask])
        return ShadowScores(margins, error)
