"""Carry out one handshake: with all simulated clients, or with real nodes as they come up."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr.common import GetPropertiesIns

from clients.protocol.instructions import SCOPE, Scope
from clients.protocol.run_setup import NAME_ONLY, PARTITION, SAMPLE_LISTS, SETUP, Setup
from fugas_app.errors import RunError
from fugas_app.events import Reporter
from fugas_app.federation.admission import Admission, Member, read_handshake
from fugas_app.federation.transport import Failure, Transport
from fugas_app.settings.keys import FederationSettings

Place = tuple[int, int | None]
"""A node, and in a simulation the partition that it is to play."""
Lists = Mapping[str, Mapping[str, float | None]]
"""By client, the lists to read, each with the time of its request unless that is being made."""


@dataclass(frozen=True)
class HandshakePlan:
    """What a handshake is about. Each client hears only its own part."""

    setup: Setup
    scope: Scope
    lists: Lists = field(default_factory=dict)

    @property
    def private(self) -> bool:
        """Whether the plan holds anything that one client may hear and another may not."""
        return bool(self.lists or self.setup.trigger or self.setup.people) or self.scope != Scope()

    def told_to(self, client: str, simulated: bool) -> dict[str, Any]:
        """Build the config entries that tell one client its own part of the plan."""
        # A simulated node plays every client, and caches its work by the setup.
        setup = self.setup if simulated else self.setup.seen_by(client)
        told = {SETUP: setup.model_dump_json(), SCOPE: self.scope.seen_by(client).model_dump_json()}
        if client in self.lists:  # Ages, since the site's clock may differ from the server's.
            ages = {file: made and time.time() - made for file, made in self.lists[client].items()}
            told[SAMPLE_LISTS] = json.dumps(ages)
        return told


class Handshake:
    """Asks nodes which client they are and what data they hold, and admits them as members."""

    def __init__(
        self,
        transport: Transport,
        rules: FederationSettings,
        admission: Admission,
        reporter: Reporter,
    ) -> None:
        self._transport, self._rules = transport, rules
        self._admission, self._reporter = admission, reporter
        self._seen_nodes: set[int] = set()

    def _exchange(self, questions: Sequence[tuple[int, GetPropertiesIns]]) -> list[Any]:
        """A node whose ClientApp has died is asked again, or it would be left out of the job."""
        answers = self._transport.exchange(questions, self._rules.timeout)
        for _ in range(self._rules.retries):
            again = [i for i, a in enumerate(answers) if isinstance(a, Failure) and a.crashed]
            for index in again:
                node, reason = questions[index][0], answers[index].reason
                self._reporter.warn(f"node {node} failed ({reason}); trying again")
            replies = self._transport.exchange([questions[i] for i in again], self._rules.timeout)
            for index, reply in zip(again, replies, strict=True):
                answers[index] = reply
        return answers

    def _ask(
        self, told: Mapping[Place, dict[str, Any]], keys: Mapping[int, str]
    ) -> dict[Place, Member]:
        questions = [
            (node, GetPropertiesIns(config | ({} if partition is None else {PARTITION: partition})))
            for (node, partition), config in told.items()
        ]
        members = {}
        answers = self._exchange(questions)
        for (node, partition), answer in zip(told, answers, strict=True):
            who = f"node {node}" if partition is None else f"partition {partition}"
            if not isinstance(handshake := read_handshake(answer, who), Failure):
                real = node if partition is None else None
                members[node, partition] = Member(handshake, real, partition, keys.get(node, ""))
            elif partition is None:
                self._reporter.warn(f"{who} failed the handshake: {handshake.reason}")
            else:
                raise RunError(f"{who} failed the handshake: {handshake.reason}")
        return members

    def _run(
        self,
        plan: HandshakePlan,
        places: Sequence[Place],
        keys: Mapping[int, str],
        present: Sequence[Member] = (),
    ) -> list[Member]:
        """If there is anything to keep from others, an unbound node must first say who it is."""

        def admitted(members: Iterable[Member]) -> list[Member]:
            others = list(present)
            for member in members:
                self._admission.check(member, [m for m in others if m.node in keys] if keys else ())
                others.append(member)
            return others[len(present) :]

        simulated = self._transport.simulated
        if not plan.private:
            told = dict.fromkeys(places, plan.told_to("", simulated))
            return admitted(self._ask(told, keys).values())
        anyones = plan.setup.seen_by("").model_copy(update={"people": None})
        asking = {SETUP: anyones.model_dump_json(), NAME_ONLY: True}
        owners = {place: self._admission.owner_of(keys.get(place[0])) for place in places}
        gone = plan.scope.excluded.clients
        clients = {
            place: client for place, client in owners.items() if client and client not in gone
        }
        named = self._ask({place: asking for place in places if place not in clients}, keys)
        admitted(named.values())
        left = {place: member for place, member in named.items() if member.client in gone}
        clients |= {place: member.client for place, member in named.items() if place not in left}
        told = {place: plan.told_to(client, simulated) for place, client in clients.items()}
        return admitted([*self._ask(told, keys).values(), *left.values()])

    def with_partitions(self, plan: HandshakePlan, pool: Sequence[int], count: int) -> list[Member]:
        """Shake hands with `count` simulated clients, played in turn by the nodes of `pool`."""
        return self._run(plan, [(pool[i % len(pool)], i) for i in range(count)], {})

    def with_new_nodes(self, plan: HandshakePlan, present: Sequence[Member]) -> list[Member]:
        """Shake hands with the real nodes that have come online since the last call."""
        online = self._transport.nodes()
        new = sorted(online.keys() - self._seen_nodes)
        self._seen_nodes.update(new)
        return self._run(plan, [(node, None) for node in new], online, present)

    def repeat(self, plan: HandshakePlan, members: Sequence[Member]) -> list[Member]:
        """Shake hands again with real nodes whose data has changed."""
        told: dict[Place, dict[str, Any]] = {
            (m.node, None): plan.told_to(m.client, False) for m in members if m.node
        }
        names = {member.node: member.client for member in members}
        fresh = [m for m in self._ask(told, self._transport.nodes()).values() if m.handshake.form]
        for member in fresh:
            self._admission.check(member, ())
        return [member for member in fresh if member.client == names[member.node]]

    def await_nodes(self, plan: HandshakePlan, fewest: int, awaited: set[str]) -> list[Member]:
        """Shake hands with real nodes as they come up, until enough have or the wait is over.

        Enough are at least `fewest` clients, with all of `awaited` among them. Too few is an error;
        a missing awaited client is not.
        """
        deadline = time.monotonic() + self._rules.wait
        members = self.with_new_nodes(plan, [])
        while len(members) < fewest or awaited - {member.client for member in members}:
            if time.monotonic() > deadline:
                break
            time.sleep(self._transport.pause)
            members += self.with_new_nodes(plan, members)
        if len(members) < fewest:
            raise RunError(
                f"{len(members)} of the {max(fewest, len(awaited))} clients connected within "
                f"{self._rules.wait:g} s. Start their SuperNodes, or raise federation.wait."
            )
        return members
