"""Drive the exact head's strategy: collect the sums that are due, and measure a head."""

import json
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, cast

from flwr.common import ndarrays_to_parameters

from clients.common.errors import quoted, quoted_list
from clients.protocol.exact import ExactOrder
from clients.protocol.instructions import Scope, Tally
from fugas_app.audit.exact.verdict import small_sites
from fugas_app.audit.exact.verification import card_of
from fugas_app.federation.members import Call, Federation
from fugas_app.federation.transport import Failure
from fugas_app.rounds.measuring import tally_in
from fugas_app.settings.keys import Settings
from fugas_app.store.files import sha256_of
from fugas_app.store.phase import PhaseFolder, Scores, Summary
from fugas_app.store.site_sums import SiteSums
from strategies.core.quorum import ClientError
from strategies.exact.head import Head
from strategies.exact.strategy import ExactHead


@dataclass
class Solution:
    """A new head, with what it cost and how it does on the sites' held-out data."""

    head: Head
    seconds: float
    rounds: int = 0
    samples: int = 0
    bytes_sent: int = 0
    tallies: dict[str, Tally] = field(default_factory=dict)

    def write(self, phase: PhaseFolder, settings: Settings, sums: SiteSums) -> None:
        """Store the head as a finished phase."""
        phase.discard()
        card_of(self.head, settings).write(phase.model, list(self.head.arrays.values()))
        phase.write_scores(Scores(self.tallies))
        stored = sum((sums.folder / entry.file).stat().st_size for entry in sums.entries.values())
        spent = {
            name: getattr(self, name) for name in ("rounds", "seconds", "samples", "bytes_sent")
        }
        phase.finish(
            Summary(**spent, audit_seconds=0, bytes_stored=stored, sha256=sha256_of(phase.model))
        )


class ExactRounds:
    """Brings a set of sums up to date with a scope, and solves for their head."""

    def __init__(self, settings: Settings, scope: Scope, sums: SiteSums) -> None:
        for client in sums.keys() & set(scope.barred.clients):
            del sums[client]
        self._sums = sums
        self._strategy = ExactHead(
            ExactOrder(model=settings.model, features=settings.exact.features),
            scope,
            sums.facts(),
            sums,
            balanced=settings.exact.balanced,
            class_order=settings.data.classes,
        )

    def solve_alone(self) -> Solution:
        """Solve from the stored sums, with no node."""
        started = time.perf_counter()
        return Solution(self._strategy.solve(), time.perf_counter() - started)

    def collect(
        self, federation: Federation, due: Collection[str], required: Collection[str]
    ) -> Solution:
        """Ask the `due` sites for their sums, and solve. Only the `required` ones must answer."""
        if not due:
            return self.solve_alone()
        strategy, started = self._strategy, time.perf_counter()
        strategy.due, strategy.required = sorted(due), set(required)
        rounds = sent = 0
        answered: set[str] = set()
        federation.reporter.expect(len(due))
        while strategy.due:
            federation.readmit()
            rounds += 1
            planned = strategy.configure_fit(
                rounds, ndarrays_to_parameters([]), federation.manager()
            )
            calls = cast(list[Call], planned)
            results, failures = list[Any](), list[Any]()
            for (member, _), answer in zip(calls, federation.ask(calls), strict=True):
                if isinstance(answer, Failure):
                    failures.append(ClientError(member.client, answer.reason))
                else:
                    results.append((member, answer))
                    sent += sum(map(len, answer.parameters.tensors))
            missing = json.loads(
                str(strategy.aggregate_fit(rounds, results, failures)[1]["missing"])
            )
            for client, reason in missing.items():
                federation.reporter.warn(
                    f"client {quoted(client)} keeps its earlier sums: {reason}"
                )
            answered |= {member.client for member, _ in calls} - missing.keys()
            federation.reporter.advance("collecting the sites' sums", len(calls))
        entries = {client: self._sums.entries[client] for client in answered}
        for client, entry in entries.items():
            holding = federation.members[client].handshake.holding
            entry.sketch = holding.sketch if holding else ()
        if small := small_sites(entries):
            federation.reporter.warn(
                f"client {quoted_list(small)} has no more training samples than features "
                f"({max(entries[c].facts.width for c in small):,}), so whoever reads its sums can "
                "recover much of its data. Guard the run's folder as you would the data."
            )
        assert strategy.head is not None
        samples = sum(entry.facts.samples for entry in entries.values())
        return Solution(strategy.head, time.perf_counter() - started, rounds, samples, sent)

    def measure(self, federation: Federation, head: Head) -> dict[str, Tally]:
        """Have the connected sites count a head's hits on their retained held-out data."""
        self._strategy.head = head
        parameters = ndarrays_to_parameters(list(head.arrays.values()))
        planned = self._strategy.configure_evaluate(0, parameters, federation.manager())
        calls = [call for call in cast(list[Call], planned) if call[0].connected]
        tallies = {}
        for (member, _), answer in zip(calls, federation.ask(calls), strict=True):
            if (tally := tally_in(federation, member, answer)) is not None:
                tallies[member.client] = tally
            else:
                reason = answer.reason if isinstance(answer, Failure) else "its reply is malformed"
                federation.reporter.warn(
                    f"client {quoted(member.client)} could not be measured: {reason}"
                )
        return tallies
