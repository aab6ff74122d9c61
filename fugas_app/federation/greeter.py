"""Carry out one handshake: with all simulated clients, or with real nodes as they come up."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.common import GetPropertiesIns

from clients.protocol.setup import PARTITION
from fugas_app.errors import RunError
from fugas_app.events import Reporter
from fugas_app.federation.handshake import Admission, Member, read_greeting
from fugas_app.federation.transport import Failure, Transport
from fugas_app.settings.keys import FederationSettings

Config = Mapping[str, Any]


class Greeter:
    def __init__(
        self,
        transport: Transport,
        rules: FederationSettings,
        admission: Admission,
        reporter: Reporter,
    ) -> None:
        self._transport, self._rules = transport, rules
        self._admission, self._reporter = admission, reporter
        self._greeted: set[int] = set()

    def greet_partitions(self, config: Config, pool: Sequence[int], count: int) -> list[Member]:
        questions = [
            (pool[index % len(pool)], GetPropertiesIns({**config, PARTITION: index}))
            for index in range(count)
        ]
        members = []
        for index, answer in enumerate(self._transport.exchange(questions, self._rules.timeout)):
            greeting = read_greeting(answer, f"partition {index}")
            if isinstance(greeting, Failure):
                raise RunError(f"partition {index} failed the handshake: {greeting.reason}")
            members.append(Member(greeting, None, partition=index))
            self._admission.check(members[-1], ())
        return members

    def greet_new_nodes(self, config: Config, present: Sequence[Member]) -> list[Member]:
        online = self._transport.nodes()
        new = sorted(online.keys() - self._greeted)
        self._greeted.update(new)
        questions = [(node, GetPropertiesIns(dict(config))) for node in new]
        answers = self._transport.exchange(questions, self._rules.timeout)
        members: list[Member] = []
        for node, answer in zip(new, answers, strict=True):
            greeting = read_greeting(answer, f"node {node}")
            if isinstance(greeting, Failure):
                self._reporter.warn(f"node {node} failed the handshake: {greeting.reason}")
                continue
            member = Member(greeting, node, key=online[node])
            self._admission.check(member, [m for m in (*present, *members) if m.node in online])
            members.append(member)
        return members

    def await_nodes(self, config: Config, fewest: int, awaited: set[str]) -> list[Member]:
        deadline = time.monotonic() + self._rules.wait
        members = self.greet_new_nodes(config, [])
        while len(members) < fewest or awaited - {member.client for member in members}:
            if time.monotonic() > deadline:
                break
            time.sleep(self._transport.pause)
            members += self.greet_new_nodes(config, members)
        if len(members) < fewest:
            raise RunError(
                f"{len(members)} of the {max(fewest, len(awaited))} clients connected within "
                f"{self._rules.wait:g} s. Start their SuperNodes, or raise federation.wait."
            )
        return members
