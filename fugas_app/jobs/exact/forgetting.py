"""The pipeline's backend for an exact head: drop or renew the sums concerned, and solve again."""

from collections.abc import Iterator

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import Removal, Scope
from fugas_app.audit.comparison_audit import ORIGINAL, cost
from fugas_app.audit.doubts import is_from_a_folder, on_the_word
from fugas_app.audit.findings import Finding, finding
from fugas_app.audit.measures import utility
from fugas_app.audit.verdict import Verdict
from fugas_app.errors import MistakenRequestError, RunError
from fugas_app.federation.members import NOT_CONNECTED, Federation
from fugas_app.jobs.connect import connect_clients
from fugas_app.jobs.exact.rounds import ExactRounds, Solution, shaped_sums, store_head
from fugas_app.pipeline.choice import is_needed
from fugas_app.pipeline.run import Outcome, Run
from fugas_app.settings.methods import EXACT_METHOD
from fugas_app.store.integrity import current_phase
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import STAGES
from fugas_app.store.site_sums import SiteSums
from fugas_app.store.tensors import read_arrays
from strategies.exact.head import Head
from strategies.exact.strategy import NothingLeftError

_OLD_HEAD = Verdict("not-forgotten", "This is the head from before the request.")


class ExactBackend:
    """Solves the head anew. A request for whole clients needs no node, and has no `federation`."""

    _solution: Solution
    _renewed: set[str]

    def __init__(self, federation: Federation | None, run: Run) -> None:
        self.federation, self.run, self.manifest = federation, run, run.manifest
        self._sums = SiteSums.of(run.out, run.manifest)
        self._before = dict(self._sums.entries)

    @property
    def due(self) -> set[str]:
        """The sites that must send their sums afresh."""
        run = self.run
        lists = run.asked.target.sample_lists if run.asked else self.manifest.unread_lists()
        named = run.removal | Removal(samples=dict.fromkeys(lists, ()))
        return self._sums.holders(named) & self.manifest.staying() - {*run.job.without, *run.away}

    def _scope(self) -> Scope:
        return Scope(excluded=self.manifest.requested())

    def connect(self) -> None:
        """Shake hands. A request can be honoured if every site that it concerns is there."""
        if (federation := self.federation) is None:
            return
        run, others = self.run, self.manifest.clients.keys() - self.due
        connect_clients(federation, run.job, run.out, self.manifest, self._scope, run.asked, others)
        if not ((run.asked and run.asked.unread()) or is_needed(run, EXACT_METHOD)):
            return
        run.away.update(
            self.due - {c for c, member in federation.members.items() if member.connected}
        )
        if run.away and (run.asked or not run.due()):
            client = min(run.away)
            reason = federation.unusable.get(client, NOT_CONNECTED).rstrip(".")
            raise RunError(
                f"client {quoted(client)} must send its sums afresh, but {reason}. To solve the "
                "head without it for now, add --without and its id."
            )

    def first_weights(self) -> Finding | None:
        """Say what the head's features come from, unless they are the samples' own values."""
        settings = self.manifest.settings
        if is_from_a_folder(settings):
            return on_the_word(settings)
        if not settings.is_pretrained:
            return None
        # Only the sites load the model, and they know it by the hash of its weights.
        backbone = next(iter(self._before.values())).facts.space.backbone
        revision = f"sha256:{backbone['weights-sha256']}"
        return finding("base-model", name=settings.model.partition(":")[2], revision=revision)

    def prepare(self, request: LedgerRequest) -> None:
        """Solve already, since only the sums show whether the request leaves any data."""
        federation, due = self.federation, self.due
        self._renewed = due
        for client in self._sums.keys() & set(request.without):
            del self._sums[client]
        self._rounds = rounds = ExactRounds(self.run.job.settings, self._scope(), self._sums)
        try:
            self._solution = (
                rounds.collect(federation, due, due) if federation else rounds.solve_alone()
            )
        except NothingLeftError as error:
            raise MistakenRequestError(str(error)) from None
        request.holders = tuple(sorted({*due, *request.removal.clients}))

    def _covered(self, removal: Removal) -> int:
        """Count the training samples that left the sums. A site may have gained others since."""
        total, after = 0, self._sums.entries
        for client, site in self._before.items():
            now = after[client].facts.counts if client in after else {}
            if client in (*removal.clients, *removal.samples) or removal.people_at(client):
                total += sum(max(n - now.get(name, 0), 0) for name, n in site.facts.counts.items())
            else:
                total += sum(site.facts.counts.get(name, 0) for name in removal.classes)
        return total

    def _account(self) -> Iterator[str]:
        if left := self._before.keys() - self._sums.keys():
            yield f"The sums of client {quoted_list(left)} were deleted."
        if self._renewed:
            yield f"Client {quoted_list(self._renewed)} sent sums afresh, and the old were deleted."
        else:
            yield "No site was asked for its sums."
        samples = sum(site.facts.samples for site in self._sums.entries.values())
        yield f"The head rests on {samples:,} samples of {len(self._sums):,} clients."

    def _findings(self, removal: Removal) -> Iterator[Finding]:
        manifest = self.manifest
        yield finding("trusts-sites", oldest=min(s.sent_at for s in self._sums.entries.values()))
        if manifest.settings.model != "auto" and removal.clients and manifest.superlink:
            yield finding("site-cache")
        if any(record.pool for record in manifest.clients.values()):
            yield finding("pooled")
        if self._renewed:
            yield finding("earlier-totals")

    def attempt(self, request: LedgerRequest) -> Outcome:
        """Measure both heads where the sites are connected, and store the new one."""
        out, manifest, solution, old = self.run.out, self.manifest, self._solution, {}
        if federation := self.federation:
            solution.tallies = self._rounds.measure(federation, solution.head)
            head = Head(*read_arrays(current_phase(out, manifest).model))
            old = self._rounds.measure(federation, head)
        # A site's files may have changed since it sent the sums that the head rests on.
        sketches = {client: set(site.sketch) for client, site in self._sums.entries.items()}
        for client in (*request.removal.clients, *request.removal.samples):
            known = manifest.clients[client].holding, self._before.get(client)
            sketches.setdefault(client, set()).update(*(each.sketch for each in known if each))
        phase = store_head(out, manifest, f"{request.folder}/{STAGES[0]}", solution, self._sums)
        common = sorted(old.keys() & solution.tallies.keys())
        before, after = (utility(each[c] for c in common) for each in (old, solution.tallies))
        rows = [
            {"stage": ORIGINAL, **before, **_OLD_HEAD.row()},
            {"stage": STAGES[0], **after, **cost([phase.summary()])},
        ]
        return Outcome(
            {STAGES[0]: phase},
            rows,
            self._covered(request.removal),
            list(self._account()),
            list(self._findings(request.removal)),
            doubts=list(shaped_sums(self._sums)),
            sketches=sketches,
        )

    def adopt(self, request: LedgerRequest) -> None:
        """Every site that held the data has sent new sums."""
        for record in self.manifest.clients.values():
            record.sum_carries = False
