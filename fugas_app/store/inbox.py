"""Each request as it was made, in a file of its own.

Writing one takes no lock, no node and no finished training, and a restored manifest loses none.
"""

import secrets
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from clients.protocol.instructions import Removal
from clients.protocol.people import SealedId, Sighting
from fugas_app.settings.job import RequestSpec
from fugas_app.store.files import read_stored, to_json, write_whole
from fugas_app.store.manifest_entries import Entry, now

INBOX = "inbox"


def _new_name() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H%M%S-%f}{secrets.token_hex(2)}"


class Person(Entry):
    """The person whom a request names, and what the sites have said of them."""

    site: str
    """The site that the operator named, if any."""
    everywhere: bool = False
    id: SealedId | None = None
    """None if their site had been forgotten already."""
    sightings: dict[str, Sighting] = {}
    confirmed: bool = False
    """Whether the operator says that the id is right, though no site may know it."""
    problem: str | None = None
    """If the sites have looked, and the request cannot be met as it is: why."""

    @property
    def rows(self) -> int:
        """How many of their samples the sites found."""
        return sum(seen.rows for seen in self.sightings.values())

    @property
    def is_checked(self) -> bool:
        """Whether there is nothing more to ask of the sites about this id."""
        return bool(self.rows or (self.confirmed and self.sightings)) and not self.problem

    def is_in_doubt(self, sites: Collection[str]) -> bool:
        """Tell whether these sites may still use their rows, since the id could be a mistake."""
        return bool(self.problem or (not self.is_checked and self.unasked(sites)))

    def unasked(self, staying: Collection[str]) -> set[str]:
        """Return the sites that the request covers, and that have yet to look for the id."""
        meant = set(staying) if self.everywhere else {self.site}.intersection(staying)
        return meant - self.sightings.keys()


class InboxRequest(Entry):
    """A request to forget as it was made, which keeps its data out of training from then on."""

    name: str = Field(default_factory=_new_name, exclude=True)
    made_at: str = Field(default_factory=now)
    reference: str | None = None
    target: RequestSpec
    removal: Removal
    """The data to forget. A client's samples are added once that client has read its list."""
    person: Person | None = None
    recorded: float | None = None
    """The time of `made_at` to a fraction of a second. A list must be older."""
    digests: dict[str, str] = {}
    """For each client, the digest of its list of samples as it was read."""
    unmatched: dict[str, int] = {}
    """For each client, the number of listed names that no sample had."""
    twins: dict[str, int] = {}
    """For each client, the number of listed rows whose values a row with another id has too."""

    def unread(self) -> dict[str, str]:
        """Return the file of each list of samples that its client has yet to read, by client."""
        lists = self.target.sample_lists.items()
        return {client: file for client, file in lists if client not in self.removal.samples}

    def recorded_at(self) -> float:
        """Return the latest moment, in seconds since 1970, at which it can have been recorded."""
        return self.recorded or datetime.fromisoformat(self.made_at).timestamp() + 1

    def path(self, out: Path) -> Path:
        """Return this request's file in the federation's folder `out`."""
        return out / INBOX / f"{self.name}.json"

    def save(self, out: Path) -> None:
        """Write this request to its file in the federation's folder `out`."""
        write_whole(self.path(out), to_json(self.model_dump(mode="json"), indent=1))


def inbox_names(out: Path) -> set[str]:
    """List the names of the requests in a federation's inbox, without reading them."""
    return {file.stem for file in (out / INBOX).glob("[!.]*.json")}


def read_inbox(out: Path) -> list[InboxRequest]:
    """Read every request in a federation's inbox, oldest first."""

    def parse(path: Path) -> InboxRequest:
        request = InboxRequest.model_validate_json(path.read_text(encoding="utf-8-sig"))
        return request.model_copy(update={"name": path.stem})

    advice = "Restore it from a backup, or delete it if it is no request."
    return [
        read_stored(out / INBOX / f"{name}.json", parse, advice)
        for name in sorted(inbox_names(out))
    ]
