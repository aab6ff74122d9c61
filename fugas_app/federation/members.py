"""The clients of a run, addressed by stable id, alike in simulation and deployment."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, get_args

from flwr.common import FitIns, FitRes
from flwr.server.client_manager import SimpleClientManager

from clients.common.errors import InputError, quoted, quoted_list
from clients.protocol.instructions import Part, Scope
from clients.protocol.inventory import DATA_CHANGED, MISSING, missing_digest
from clients.protocol.run_setup import PARTITION, HandshakeReply, KeyFingerprint, Setup
from fugas_app.errors import NewRequestError
from fugas_app.events import Reporter
from fugas_app.federation.admission import Admission, Member, simulated_nodes
from fugas_app.federation.handshake import Handshake, HandshakePlan, Lists
from fugas_app.federation.return_guard import ReturnGuard
from fugas_app.federation.transport import Failure, Question, Transport
from fugas_app.settings.keys import Settings
from fugas_app.store.manifest_entries import ClientRecord

Call = tuple[Member, Question]

NOT_CONNECTED = "it is not connected"
KEY_CHANGED = "its tracer key is not the one that it trained with"


class Federation:
    """The server's view of its clients: who they are, and how to send them messages."""

    setup: Setup
    scope: Scope
    _handshake: Handshake

    def __init__(self, transport: Transport, settings: Settings, reporter: Reporter) -> None:
        self.transport, self.reporter = transport, reporter
        self.members: dict[str, Member] = {}
        self.unusable: dict[str, str] = {}
        """Known clients that answered, but cannot open their data, with the reason."""
        self._rules, self._expected = settings.federation, settings.clients
        self.return_guard: ReturnGuard | None = None
        self.needs_everyone = False
        """Whether a retained client that drops out is waited for, as a forgetting one is."""
        self._fingerprints: dict[str, KeyFingerprint] = {}
        self.pool: list[int] = []
        """A simulation's nodes."""
        self.partitions: int | None = None
        """The number of simulated clients. Any simulated node can play any of them."""
        if transport.simulated:
            self.pool = simulated_nodes(transport, self._rules.wait)
            self.partitions = settings.clients or len(self.pool)

    def manager(self) -> SimpleClientManager:
        """Build the client manager that a Flower strategy samples its clients from."""
        manager = SimpleClientManager()
        for member in self.members.values():
            manager.register(member)
        return manager

    def handshakes(self, order: Callable[[str], Any] = str) -> list[HandshakeReply]:
        """List the members' answers to the handshake, with their ids sorted by `order`."""
        return [self.members[client].handshake for client in sorted(self.members, key=order)]

    def shake_hands(
        self,
        setup: Setup,
        scope: Scope,
        admission: Admission | None = None,
        lists: Lists | None = None,
        dispensable: Collection[str] = (),
    ) -> None:
        """Find out which clients are there and what they hold, and make them the members.

        `lists` names the files of samples that each client is to read. The clients in `dispensable`
        are not waited for.
        """
        self.setup, self.scope, admission = setup, scope, admission or Admission()
        self._handshake = Handshake(self.transport, self._rules, admission, self.reporter)
        known = admission.known.keys() - scope.excluded.clients
        plan = HandshakePlan(setup, scope, lists or {})
        if self.partitions is None:
            fewest = 1 if admission.known else self._expected or 2
            found = self._handshake.await_nodes(plan, fewest, known - set(dispensable))
        else:
            found = self._handshake.with_partitions(plan, self.pool, self.partitions)
        self.members = {m.client: m for m in found if m.handshake.error is None}
        self.unusable = {m.client: m.handshake.error for m in found if m.handshake.error}
        for client, error in self.unusable.items():
            if client not in known:
                raise InputError(f"client {quoted(client)}: {error}")
        for client in sorted(known - self.members.keys() - set(scope.request.clients)):
            reason = self.unusable.get(client, NOT_CONNECTED)
            self.members[client] = Member.absent(client, admission.known[client], reason)
        self._check_keys(admission)
        if self.return_guard:
            self.return_guard.review(found, scope)

    def set_aside(self, client: str, reason: str) -> None:
        """Count a client as failed from now on, for the given reason."""
        held = ClientRecord(classes=self.members[client].profile.keep)
        self.members[client], self.unusable[client] = Member.absent(client, held, reason), reason

    def _check_keys(self, admission: Admission) -> None:
        self._fingerprints = {
            c: record.seal for c, record in admission.known.items() if record.seal
        }
        owners: dict[str, str] = {}
        id_keys = {m.handshake.id_key: c for c, m in self.members.items() if m.handshake.id_key}
        if self.setup.data.shared_ids and len(id_keys) > 1:
            raise InputError(
                f"clients {quoted_list(id_keys.values())} have different keys for ids. With "
                "data.shared-ids, the id-key of every node must name a copy of one file."
            )
        for client, member in sorted(self.members.items()):
            if self.key_changed(client):
                self.reporter.warn(
                    f"client {quoted(client)}: {KEY_CHANGED}, so its trace cannot be read. "
                    "Restore the file that its tracer-key names."
                )
            if (own := member.handshake.seal) and owners.setdefault(own.key, client) != client:
                raise InputError(
                    f"clients {quoted(owners[own.key])} and {quoted(client)} have the same tracer "
                    "key, so their traces would mix. Give each a tracer-key file of its own."
                )

    def key_changed(self, client: str) -> bool:
        """Tell whether a client's tracer key differs from the one that it first trained with."""
        now, then = self.members[client].handshake.seal, self._fingerprints.get(client)
        return bool(now and then and now.key != then.key)

    def readmit(self) -> None:
        """Before a round: take back known clients whose nodes have come up since the handshake."""
        if self.return_guard:
            self.return_guard.look_for_requests()
        if self.partitions is not None:
            return
        try:
            plan = HandshakePlan(self.setup, self.scope)
            found = self._handshake.with_new_nodes(plan, list(self.members.values()))
            self._admit([m for m in found if m.client in self.members and not m.handshake.error])
        except InputError as error:
            self.reporter.warn(f"a node was refused: {error}")

    def _admit(self, members: Sequence[Member]) -> None:
        if self.return_guard:
            self.return_guard.review(members, self.scope)
            if self.return_guard.manifest.unread_lists().keys() & {m.client for m in members}:
                raise NewRequestError
        self.members |= {member.client: member for member in members}

    def ask(self, calls: Sequence[Call]) -> list[Any]:
        """Send each call, and return its result or `Failure`.

        A call that fails is repeated, up to `federation.retries` times, if that could help.
        """
        answers = self._send(calls)
        for left in range(self._rules.retries, -1, -1):
            pairs = zip(calls, answers, strict=True)
            if changed := {m.client for (m, _), answer in pairs if self._has_changed(m, answer)}:
                plan = HandshakePlan(self.setup, self.scope)
                members = [self.members[client] for client in changed if client in self.members]
                self._admit(self._handshake.repeat(plan, members))
            failed = [i for i, answer in enumerate(answers) if isinstance(answer, Failure) and left]
            again = [i for i in failed if self._worth_repeating(calls[i][0], answers[i])]
            if not again:
                break
            repeated = [(self.members[calls[i][0].client], calls[i][1]) for i in again]
            for index, answer in zip(again, self._send(repeated), strict=True):
                answers[index] = answer
        return answers

    def _has_changed(self, member: Member, answer: Any) -> bool:
        """Whether its answer shows other data than its last handshake did."""
        if isinstance(answer, Failure):
            return DATA_CHANGED in answer.reason
        counts = map(self.members[member.client].profile.count, get_args(Part))
        return isinstance(answer, FitRes) and answer.num_examples not in counts

    def _worth_repeating(self, member: Member, failure: Failure) -> bool:
        if failure.final:
            return False
        if not (member.profile.forget or self.needs_everyone):
            if failure.crashed:
                self.reporter.warn(
                    f"client {quoted(member.client)} failed ({failure.reason}); trying again"
                )
            return self._reachable(member, self.transport.nodes())
        who = f"{'forgetting ' if member.profile.forget else ''}client {quoted(member.client)}"
        self.reporter.warn(f"{who} failed ({failure.reason}); trying again")
        deadline = time.monotonic() + self._rules.wait
        while not self._reachable(self.members[member.client], self.transport.nodes()):
            if time.monotonic() > deadline:
                break
            time.sleep(self.transport.pause)
            self.readmit()
        return True

    @staticmethod
    def _reachable(member: Member, online: Collection[int]) -> bool:
        return member.partition is not None or member.node in online

    def _send(self, calls: Sequence[Call]) -> list[Any]:
        online = self.transport.nodes() if self.partitions is None else {}
        answers: list[Any] = [Failure(m.handshake.error or NOT_CONNECTED) for m, _ in calls]
        # Longest first, so that no worker starts a large client while the others run dry.
        order = sorted(
            (i for i, (member, _) in enumerate(calls) if self._reachable(member, online)),
            key=lambda i: (not isinstance(calls[i][1], FitIns), -calls[i][0].profile.count("all")),
        )
        plan = HandshakePlan(self.setup, self.scope)
        questions = []
        for place, index in enumerate(order):
            member, question = calls[index]
            config = plan.told_to(member.client, self.transport.simulated)
            if inventory := member.handshake.holding:
                config[MISSING] = missing_digest(inventory.missing)
            played = {} if member.partition is None else {PARTITION: member.partition}
            node = member.node or self.pool[place % len(self.pool)]
            questions.append(
                (node, replace(question, config={**question.config, **config, **played}))
            )
        replies = self.transport.exchange(questions, self._rules.timeout)
        for index, reply in zip(order, replies, strict=True):
            answers[index] = reply
        return answers
