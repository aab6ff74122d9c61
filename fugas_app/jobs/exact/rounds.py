"""Drive the exact head's strategy: collect the sums that are due, and measure and store a head."""

import json
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from flwr.common import ndarrays_to_parameters

from clients.common.errors import InputError, natural_order, quoted, quoted_list
from clients.exact.cache import delete_cache
from clients.protocol.exact import ExactOrder
from clients.protocol.instructions import Scope, Tally
from clients.protocol.inventory import Inventory
from fugas_app.audit.exact_head import card_of
from fugas_app.audit.findings import Finding, finding
from fugas_app.federation.members import Call, Federation
from fugas_app.federation.transport import Failure
from fugas_app.rounds.measuring import tally_in
from fugas_app.settings.keys import Settings
from fugas_app.store.files import sha256_of
from fugas_app.store.integrity import checked
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import find_manifest
from fugas_app.store.phase import PhaseFolder, Scores, Summary
from fugas_app.store.site_sums import SITES, SiteSums, outdated_files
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
        if small := [
            c for c, site in entries.items() if 0 < site.facts.samples <= site.facts.width
        ]:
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


def shaped_sums(sums: SiteSums) -> Iterator[Finding]:
    """Find the sites at which forgotten rows may have decided how the others are read."""
    for client, facts in sorted(sums.facts().items()):
        if facts.doubt:
            yield finding("shaped-totals", client=client, reason=facts.doubt)


def store_head(
    out: Path, manifest: Manifest, folder: str, solution: Solution, sums: SiteSums
) -> PhaseFolder:
    """Write a head and the list of its sums, and bring the unsaved manifest in line with them."""
    phase = PhaseFolder(out / folder)
    solution.write(phase, manifest.settings, sums)
    manifest.hashes = {k: v for k, v in manifest.hashes.items() if not k.endswith(SITES)}
    checked(out, manifest, phase.model)
    checked(out, manifest, sums.write_list(phase.path))
    requested, sites = manifest.requested(), sums.facts()
    for client, record in manifest.clients.items():
        record.classes = dict(sites[client].counts) if client in sites else {}
        record.former_classes = []
        if client in requested.clients:  # The sketch is what notices if its data comes back.
            record.holding = record.holding and Inventory(sketch=record.holding.sketch)
    held = {name for facts in sites.values() for name in facts.classes_read}
    classes = manifest.settings.data.classes or sorted(
        {*held, *requested.classes}, key=natural_order
    )
    manifest.form = manifest.form.model_copy(update={"classes": tuple(classes)})
    return phase


def delete_outdated(out: Path) -> None:
    """Delete all that the saved manifest's head does not rest on, and simulated leavers' caches."""
    manifest = find_manifest(out, "federation")
    for file in outdated_files(out, manifest):
        file.unlink()
    if manifest and manifest.superlink is None:
        for client in manifest.requested().clients:
            delete_cache(manifest.settings.model, client)


@contextmanager
def one_version_only(out: Path) -> Iterator[None]:
    """However the block ends, keep only one version of each site's sums."""
    try:
        yield
    except BaseException:
        with suppress(InputError, OSError):  # The first error is the one to report.
            delete_outdated(out)
        raise
    delete_outdated(out)
