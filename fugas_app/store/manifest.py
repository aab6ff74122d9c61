"""manifest.json: what a folder holds, and the ledger of requests."""

import platform
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from importlib import metadata
from pathlib import Path
from typing import Literal

from pydantic import Field

from clients.common.errors import natural_order
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import EVERY_SITE, Removal
from clients.protocol.people import Barred
from clients.protocol.run_setup import KeyFingerprint, Setup, Trigger
from clients.protocol.schema import Schema
from fugas_app import __version__
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method
from fugas_app.store.files import (
    RESTORE,
    DamageError,
    to_json,
    write_whole,
)
from fugas_app.store.inbox import INBOX, InboxRequest
from fugas_app.store.manifest_entries import (
    PROVEN,
    UNDECIDED,
    AppRecord,
    ClientRecord,
    Entry,
    LedgerRequest,
    PurgeRecord,
    SeedRecord,
    TrainingRecord,
    Utility,
)

FORMAT_VERSION = 4
MANIFEST = "manifest.json"
Kind = Literal["comparison", "federation"]
_LIBRARIES = ("flwr", "ray", "torch", "torchvision", "numpy", "qpsolvers", "osqp", "scikit-learn")


class Manifest(Entry):
    """The content of manifest.json: a run's settings, its data's schema, and its history."""

    format_version: int = FORMAT_VERSION
    kind: Kind
    settings: Settings
    versions: dict[str, str]
    superlink: str | None = None
    form: Schema
    scaling: list[tuple[float, float]] = []
    """Per column of a table, its centre and scale."""

    methods: list[Method] = []
    model_source: str | None = None
    """In a comparison, a digest of the code of the user's own model."""
    seeds: list[SeedRecord] = []

    app: AppRecord | None = None
    """Set if `Forgettable` wrote the folder. The settings and the form then play no part."""
    clients: dict[str, ClientRecord] = {}
    trigger: Trigger | None = None
    secret_keys: bool = False
    """As `Setup.secret_keys`. Earlier formats drew a simulated site's key from the seed."""
    trainings: list[TrainingRecord] = []
    utility: Utility | None = None
    ledger: list[LedgerRequest] = []
    current: str | None = None
    """The folder of the current model."""
    hashes: dict[str, str] = {}
    """The SHA-256 of the starting weights and of each model that was, or could become, current."""
    weights_sha256: str | None = None
    """The SHA-256 of the file of weights that the run began from."""
    base_revision: str | None = None
    """If the model is from the Hugging Face hub: the commit that the run began from."""
    purged: int = 0
    """A purge has deleted the old models of the requests up to this number."""
    purges: list[PurgeRecord] = []
    """Formats 1 and 2 kept no record of a purge but `purged`."""
    serial: int = 0
    """How often a federation's manifest has been written."""

    inbox: list[InboxRequest] = Field(default=[], exclude=True)
    superseded: Path | None = Field(default=None, exclude=True)
    """If manifest.json was out of date: the spare copy that was read in its place."""

    def settled(self) -> list[LedgerRequest]:
        """List the honoured requests. Starting over honours all before it, even failed ones."""
        fresh = max(
            (r.number for r in self.ledger if r.status == "done" and r.started_over), default=0
        )
        return [r for r in self.ledger if r.status == "done" or r.number < fresh]

    def forgotten(self) -> Removal:
        """Return all data that the current model has unlearned."""
        return _union(self.settled())

    def vouch_for_first_weights(self) -> None:
        """Note, for all later requests too, that the first weights never saw the sites' data."""
        self.settings = self.settings.model_copy(update={"public_weights": True})

    def keep_id_settings(self, data: DataSettings) -> bool:
        """Note, for all later commands too, what counts as a person's id. Tells if that is new."""
        old = self.settings.data
        new = old.model_copy(update={"id_column": data.id_column, "shared_ids": data.shared_ids})
        self.settings = self.settings.model_copy(update={"data": new})
        for record in self.clients.values() if new.shared_ids != old.shared_ids else ():
            record.id_key = None
        return new != old

    def staying(self) -> set[str]:
        """Return the clients that have not asked to leave."""
        requests: list[LedgerRequest | InboxRequest] = [*self.ledger, *self.inbox]
        return self.clients.keys() - {c for request in requests for c in request.removal.clients}

    def adopted(self) -> list[LedgerRequest]:
        """List the attempts whose model was put into use."""
        return [request for request in self.ledger if request.status == "done"]

    def proven(self, certainly: bool = False) -> Removal:
        """Return the data that is shown to be gone: by any verdict, or by one that is certain."""
        gone = Removal.union(r.proves for r in self.adopted() if r.is_certain or not certainly)
        gone = reduce(Removal.__sub__, (request.unlearned for request in self.still_seen()), gone)
        # A proof lapses while a site that stays holds much the same data.
        left, held = self.requested().clients, {c: r.holding for c, r in self.clients.items()}
        kept = [(client, own.sketch) for client, own in held.items() if own and client not in left]
        returned = [
            client
            for client in (*gone.clients, *gone.partly_at)
            if (own := held[client]) and any(c != client and own.resembles(s) for c, s in kept)
        ]
        return gone - Removal(clients=tuple(returned))

    def still_seen(self) -> list[LedgerRequest]:
        """List the attempts whose data the audit saw when it last looked for it."""
        seen: dict[int, LedgerRequest] = {}
        for request in self.adopted():
            if request.clean:  # Only a trace that has outlived one retraining outlives the next.
                seen = {number: r for number, r in seen.items() if r.clean}
            if request.verdict not in (*UNDECIDED, None):
                seen = {
                    number: r
                    for number, r in seen.items()
                    if r.unlearned - request.unlearned or (r.clean and not request.clean)
                }
            seen |= {number: self.ledger[number - 1] for number in request.sees}
        return [seen[number] for number in sorted(seen)]

    def sees(self, removal: Removal) -> bool:
        """Whether the audit still sees some of this data."""
        seen = (request.unlearned for request in self.still_seen())
        return any(removal.overlaps(part) or part.overlaps(removal) for part in seen)

    def is_repeat(self, removal: Removal) -> bool:
        """Whether a request for this data must work on all of it again, unlearned or not."""
        return self.sees(removal) or not removal - self.forgotten()

    def since_retraining(self) -> list[LedgerRequest]:
        """List the attempts with a receipt that came after the last adopted clean retraining."""
        last = max((request.number for request in self.adopted() if request.clean), default=0)
        return [request for request in self.ledger[last:] if request.closed]

    def attempts_at(self, removal: Removal) -> list[LedgerRequest]:
        """List those of them that covered all of this data, oldest first."""
        covering = (request for request in self.since_retraining() if not removal - request.removal)
        return [request for request in covering if removal.overlaps(request.unlearned)]

    def passes_over_unproven(self, attempt: LedgerRequest) -> bool:
        """Whether an attempt may leave some of its data to earlier work that proved nothing."""
        if attempt.clean or self.settings.is_exact:
            return False
        before = self.model_copy(update={"ledger": self.ledger[: attempt.number - 1]})
        unproven, seen = Removal(), before.still_seen()
        for earlier in (r for r in before.since_retraining() if r.status == "done"):
            if earlier.verdict in PROVEN:
                unproven -= earlier.unlearned
            else:
                unproven |= earlier.unlearned
        unproven = reduce(Removal.__or__, (r.unlearned for r in seen), unproven)
        if before.is_repeat(attempt.removal):
            unproven -= attempt.removal
        # No test can vouch for data that has got back into a retraining.
        returned = (r.unlearned for r in seen if r.clean)
        unproven = reduce(Removal.__or__, returned, unproven)
        return _may_cover(attempt.removal, unproven) or _may_cover(unproven, attempt.removal)

    def methods_behind(self, request: LedgerRequest) -> list[str]:
        """Name the methods that led to a request's model: of adopted attempts, and its own."""
        earlier = [self.ledger[number - 1] for number in request.earlier_attempts]
        return [*(e.method.name for e in earlier if e.status == "done"), request.method.name]

    def requested(self) -> Removal:
        """Return all data that anyone asked to remove, whether or not that succeeded."""
        return _union([*self.ledger, *self.inbox])

    def unread_lists(self) -> dict[str, dict[str, float]]:
        """Return the lists that each client must read before it trains, and when each was named."""
        left = self.requested().clients
        lists: dict[str, dict[str, float]] = {}
        for request in self.inbox:
            for client, file in request.unread().items():
                if client not in left:
                    lists.setdefault(client, {})[file] = request.recorded_at()
        return lists

    def open_requests(self) -> list[LedgerRequest | InboxRequest]:
        """List the requests that are not unlearned, or are still seen, each in its latest form."""
        forgotten, seen = self.forgotten(), self.still_seen()
        entered = {request.notice for request in self.ledger}
        latest: dict[object, LedgerRequest | InboxRequest] = {
            request.name: request
            for request in self.inbox
            if request.removal - forgotten
            or any(
                client not in forgotten.clients and request.name not in forgotten.people_at(client)
                for client in request.unread()
            )
            or (request.person and request.person.problem and request.name not in entered)
        }
        latest |= {
            request.notice or str(request.target): request
            for request in self.ledger
            if request.removal - forgotten or request in seen
        }
        return list(latest.values())

    def left_out(self) -> set[str]:
        """Return the retained clients that the current model was made without."""
        last = next(reversed(self.adopted()), None)
        is_current = last and last.trainings == len(self.trainings)
        return self.staying().intersection(last.without if last and is_current else ())

    def barred_people(self) -> tuple[tuple[str, str], ...]:
        """Describe the people to leave out, for `Setup.people`."""
        entered = {request.notice for request in self.ledger if request.target.person}
        if lost := entered - {request.name for request in self.inbox}:
            raise DamageError(
                f"{INBOX}/{min(map(str, lost))}.json is missing, and only that file keeps its "
                f"person out of training. {RESTORE}"
            )
        parts: dict[str, Barred] = defaultdict(Barred)
        for request in self.inbox:
            if (person := request.person) and person.id:
                part = parts[EVERY_SITE if person.everywhere else person.site]
                part.ids[request.name] = person.id
                part.asked.extend([] if person.is_checked else [request.name])
                for site, seen in person.sightings.items():
                    if seen.contents or seen.look_alikes:
                        parts[site].sightings[request.name] = seen
        return tuple(
            (site, part.model_dump_json(exclude_defaults=True)) for site, part in parts.items()
        )

    def outstanding(self) -> Removal:
        """Return the data that no round uses any more, but that the model has not unlearned."""
        return self.requested() - self.forgotten()

    def unfinished_purge(self) -> PurgeRecord | None:
        """Return the purge that was cut short, if there is one."""
        return next((purge for purge in self.purges if not purge.closed), None)

    def purge_of(self, number: int) -> PurgeRecord | None:
        """Return the first finished purge that covered the request with this number."""
        return next((p for p in self.purges if p.closed and p.last_request >= number), None)

    def holders(self, removal: Removal) -> set[str]:
        """Return the clients that hold, or last held, a part of `removal` not yet forgotten."""
        new = removal - (forgotten := self.forgotten())
        by_class = {
            c for c, r in self.clients.items() if {*r.classes, *r.former_classes} & set(new.classes)
        }
        by_person = filter(new.people_at, self.clients)
        return {*new.clients, *new.samples, *by_class, *by_person} - set(forgotten.clients)

    def start_file(self, out: Path, name: str, attempt: LedgerRequest | None = None) -> Path:
        """Find the first or the frozen weights of the current model, or of an `attempt`'s.

        A retraining may have its own, which take the place of the run's once it is adopted.
        """
        if attempt and (own := out / attempt.folder / name).exists():
            return own
        adopted = (f"{r.folder}/{name}" for r in reversed(self.ledger) if r.status == "done")
        return out / next((path for path in adopted if path in self.hashes), name)

    def data_settings(self, settings: Settings) -> DataSettings:
        """Return the settings with which this run's data is read.

        A folder of sites stays one, even when so few are left that it looks like a pool.
        """
        sites = self.settings.data.path and any(not r.pool for r in self.clients.values())
        data = settings.data.as_read_for(self.form)
        return data.model_copy(update={"split": "sites"}) if sites else data

    def setup(self, settings: Settings, clients: int | None) -> Setup:
        """Build the setup that this federation's clients are sent, with the agreed schema."""
        agreed = {
            "data": self.data_settings(settings),
            "agreed": None if settings.is_exact else self.form,  # It would outlive a leaver.
            "barred_classes": self.requested().classes,
            "trigger": self.trigger,
            "secret_keys": self.secret_keys,
            "people": self.barred_people(),
        }
        return settings.setup(settings.seeds[0], clients).model_copy(update=agreed)

    def with_known_classes(self, setup: Setup) -> Setup:
        """Fix the setup's classes to this run's, so that a comparison reads labels as it did."""
        data = setup.data.as_read_for(self.form).model_copy(update={"classes": self.form.classes})
        return setup.model_copy(update={"data": data})

    def key_fingerprints(self) -> list[KeyFingerprint]:
        """List the fingerprints of the tracer keys, in an order that hides whose each is."""
        fingerprints = (record.seal for record in self.clients.values() if record.seal)
        return sorted(fingerprints, key=lambda fingerprint: fingerprint.key)

    def save(self, folder: Path) -> None:
        """Write manifest.json, and for a federation a spare copy of it too."""
        if self.kind == "federation":
            self.serial += 1
        content = to_json(self.model_dump(mode="json"), indent=1)
        write_whole(folder / MANIFEST, content)
        if self.serial:
            # Its name is new each time, so no backup that is copied over the folder replaces it.
            write_whole(spare := folder / f"manifest.{self.serial}.spare", content)
            for older in set(spare_copies(folder)) - {spare}:
                older.unlink()


def _union(requests: Iterable[LedgerRequest | InboxRequest]) -> Removal:
    return Removal.union(request.removal for request in requests)


def _may_cover(first: Removal, second: Removal) -> bool:
    """A class may have records at any site."""
    return second.overlaps(first) or bool(
        first.classes and (second.clients or second.samples or second.people)
    )


def library_versions() -> dict[str, str]:
    """Look up the installed versions of the libraries on which results depend."""
    versions = {"fugas": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def spare_copies(folder: Path) -> list[Path]:
    """List the spare copies of a folder's manifest, oldest first."""
    return sorted(folder.glob("manifest.[0-9]*.spare"), key=lambda file: natural_order(file.name))
