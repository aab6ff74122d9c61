"""Each request as it was made, in a file of its own.

Writing one takes no lock, no node and no finished training, and a restored manifest loses none.
"""

import secrets
from pathlib import Path

from pydantic import Field

from clients.protocol.instructions import Removal
from fugas_app.settings.job import RequestSpec
from fugas_app.store.files import read_stored, to_json, write_whole
from fugas_app.store.manifest_entries import Entry, now

INBOX = "inbox"


def _new_name() -> str:
    return f"{now()[:19].replace(':', '')}-{secrets.token_hex(3)}"


class InboxRequest(Entry):
    """A request to forget as it was made, which keeps its data out of training from then on."""

    name: str = Field(default_factory=_new_name, exclude=True)
    made_at: str = Field(default_factory=now)
    reference: str | None = None
    target: RequestSpec
    removal: Removal
    """The data to forget. A client's samples are added once that client has read its list."""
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
