"""Keep forgotten data out, by comparing what each site reports with what it reported before."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from clients.common.errors import InputError, quoted, quoted_list
from clients.protocol.instructions import Scope
from clients.protocol.inventory import MOST_ON_ROLL, Inventory, SampleList
from fugas_app.errors import MistakenRequestError, NewRequestError
from fugas_app.events import Reporter
from fugas_app.federation.admission import Member
from fugas_app.settings.name_checks import is_among
from fugas_app.store.inbox import inbox_names
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import ClientRecord


def _has_newcomers(then: Inventory, now: Inventory) -> bool:
    """Tell whether new samples have appeared, as an edited forgotten sample would."""
    known = set(then.roll.split())
    reach = max(known) if len(known) == MOST_ON_ROLL else "g"
    return not known or any(d not in known and d <= reach for d in now.roll.split())


def _hardly_overlap(old: Sequence[str], new: Sequence[str]) -> bool:
    """Tell whether under a tenth of the digests have stayed. A site's turnover leaves more."""
    return 10 * len({*old} & {*new}) < min(len(old), len(new))


def _has_other_ids(then: Inventory, now: Inventory) -> bool:
    old, new = then.ids.split(), now.ids.split()
    return old[:1] == new[:1] and _hardly_overlap(old[1:], new[1:])


def check_sample_list(
    client: str,
    found: SampleList,
    record: ClientRecord | None = None,
    confirmed: Collection[str] = (),
) -> None:
    """Refuse a list of samples that cannot be read, or that may mean others than it finds."""
    problem = found.problem
    if record and found.unstated_places.rpartition("@")[2] not in ("", record.places):
        problem = (
            "its list goes by places, and its data has changed since the run first read it. Check "
            f"the numbers against the data as it is now, and begin the list with "
            f"{quoted(found.unstated_places)}."
        )
    unknown = set(found.absent) - set(record.absent if record else ())
    if unknown and not (problem or is_among(client, confirmed)):
        problem = (
            f"{found.doubt} If the {len(unknown):,} that it lacks were deleted, add "
            "--confirm-absent with this client's id."
        )
    if problem:
        raise MistakenRequestError(f"client {quoted(client)}: {problem}")


def first_places(record: ClientRecord, now: Inventory) -> str:
    """Return the version of a site's data that the run first saw. Format 3 did not note it."""
    then = record.holding or now
    is_same = (then.digest, then.size) == (now.digest, now.size)
    is_first = is_same and not (record.absent or record.lost)
    return record.places or (now.places if is_first else "unknown")


def without_lost_labels(manifest: Manifest, inventory: Inventory) -> Inventory:
    """A label that only forgotten rows had must not stay on record, though its site keeps them."""
    if manifest.settings.is_exact:  # Its classes are not fixed beforehand.
        return inventory
    return inventory.naming_only({*manifest.form.classes, *manifest.requested().classes})


@dataclass(frozen=True)
class ReturnGuard:
    """Stops a federation's job if forgotten data seems to be back, or a new request comes in."""

    out: Path
    manifest: Manifest
    confirmed: Collection[str]
    reporter: Reporter

    def look_for_requests(self) -> None:
        """Raise `NewRequestError` if the inbox has gained a request since the job read it."""
        if inbox_names(self.out) - {request.name for request in self.manifest.inbox}:
            raise NewRequestError

    def review(self, members: Iterable[Member], scope: Scope) -> None:
        """Compare the members' inventories with the stored ones, and store the new ones.

        It raises before anything is stored, so that the same command is refused again.
        """
        told = {member.client: member.handshake for member in members}
        reports = {client: own.holding for client, own in told.items() if own.holding}
        doubts = {
            client: doubt
            for client, inventory in sorted(reports.items())
            if (doubt := self._returned(client, inventory) or self._vanished(client, inventory))
        }
        if unconfirmed := [client for client in doubts if not is_among(client, self.confirmed)]:
            client = min(unconfirmed)
            raise InputError(
                f"client {quoted(client)} {doubts[client]} If you know that it holds none of that "
                "data, add --confirm-absent with its id. Receipts will say that you did."
            )
        before = self.manifest.model_dump(include={"clients"})
        for client, inventory in reports.items():
            if client in doubts:
                new = ClientRecord(pool=told[client].pool)
                self.manifest.clients.setdefault(client, new).vouched = True
            if record := self.manifest.clients.get(client):
                self._note(record, inventory, client, scope)
                record.id_key = told[client].id_key
        if before != self.manifest.model_dump(include={"clients"}):
            self.manifest.save(self.out)

    def _returned(self, client: str, now: Inventory) -> str | None:
        """Give a reason to think that this client holds another client's forgotten data."""
        records = self.manifest.clients
        own = records[client].holding if client in records else None
        if client in (left := self.manifest.requested().clients) or (client in records and not own):
            return None
        gained = set(now.sketch) - set(own.sketch if own else ())
        for other in [*left, *sorted(self.manifest.requested().partly_at - {client})]:
            theirs = records[other].holding
            respelt = client not in records and is_among(client.casefold(), [other.casefold()])
            if respelt or (theirs and theirs.resembles(gained)):
                return (
                    f"seems to hold the data of client {quoted(other)}, which a request covers in "
                    "whole or in part. Stop its node, give it its old id, or take that data away."
                )
        return None

    def _fewer(self, then: Inventory, now: Inventory) -> Counter[str]:
        """Count, for each forgotten class, the samples that have gone."""
        gone = self.manifest.requested().classes
        return +Counter({name: then.counts.get(name, 0) - now.counts.get(name, 0) for name in gone})

    def _vanished(self, client: str, now: Inventory) -> str | None:
        """Give a reason to think that it still holds forgotten data that it no longer finds."""
        if client not in self.manifest.clients or client in self.manifest.requested().clients:
            return None
        record = self.manifest.clients[client]
        then, missing = record.holding, len(set(now.missing) - set(record.absent))
        shrunk = then.size - now.size if then else 0
        if missing and then and then.key not in ("", now.key):
            return (
                "has another key than the one that marked its forgotten samples, so it cannot "
                "find them. Restore its key."
            )
        if then and _has_other_ids(then, now):
            return (
                "has given its samples other ids, so those of forgotten people may no longer be "
                "recognised. Restore its ids, or delete those people's rows."
            )
        is_redone = then and _hardly_overlap(then.roll.split(), now.roll.split())
        if now.ids and not (now.reissued and is_redone):  # However a row is edited, its id bars it.
            missing = sum(
                mark.startswith(".") or "." not in mark
                for mark in {*now.missing} - {*record.absent}
            )
        if missing and (then is None or shrunk < missing or _has_newcomers(then, now)):
            state = "has not shrunk to suit" if shrunk < missing else "has other changes too"
            return (
                f"no longer finds {missing:,} of its forgotten samples, and its data {state}. If "
                "they were edited, they would be trained on again. Restore its files, or delete "
                "those samples."
            )
        fewer = self._fewer(then, now) if then else Counter()
        if fewer.total() > max(shrunk, 0):
            return (
                f"has fewer samples of the forgotten class {quoted_list(fewer)}, and its data has "
                "not shrunk to suit. Under another label, they would be trained on again. Restore "
                "its files."
            )
        return None

    def _note(self, record: ClientRecord, now: Inventory, client: str, scope: Scope) -> None:
        record.places = first_places(record, now)
        then, asked = record.holding, set(scope.barred.samples.get(client, ()))
        if then:
            explained = max(
                len(set(now.missing) - set(record.absent)), self._fewer(then, now).total()
            )
            record.lost += max(then.size - now.size - explained, 0)
            # A leaver may clear out its files first. All that it held must be known again.
            if client in self.manifest.requested().clients:
                now = now.model_copy(update={"sketch": tuple(sorted({*then.sketch, *now.sketch}))})
        if now.reissued:
            self.reporter.warn(
                f"at client {quoted(client)}, {now.reissued:,} ids of forgotten samples are now on "
                "other samples. Those are left out too, until they get ids of their own."
            )
        record.absent = sorted(set(record.absent) - asked | set(now.missing))
        record.holding = without_lost_labels(self.manifest, now.model_copy(update={"missing": ()}))
