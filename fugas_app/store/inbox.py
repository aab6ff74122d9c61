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
    name: str = Field(default_factory=_new_name, exclude=True)
    made_at: str = Field(default_factory=now)
    reference: str | None = None
    target: RequestSpec
    removal: Removal
    """It gains a client's samples when that client has read its list."""
    digests: dict[str, str] = {}
    """By client: of its list, as it was read."""
    unmatched: dict[str, int] = {}
    """By client: listed names that no sample had."""
    twins: dict[str, int] = {}
    """By client: listed rows whose values a row with another id has too."""

    def unread(self) -> dict[str, str]:
        lists = self.target.sample_lists.items()
        return {client: file for client, file in lists if client not in self.removal.samples}

    def path(self, out: Path) -> Path:
        return out / INBOX / f"{self.name}.json"

    def save(self, out: Path) -> None:
        write_whole(self.path(out), to_json(self.model_dump(mode="json"), indent=1))


def notice_names(out: Path) -> set[str]:
    return {file.stem for file in (out / INBOX).glob("[!.]*.json")}


def read_inbox(out: Path) -> list[InboxRequest]:
    def parse(path: Path) -> InboxRequest:
        notice = InboxRequest.model_validate_json(path.read_text(encoding="utf-8-sig"))
        return notice.model_copy(update={"name": path.stem})

    advice = "Restore it from a backup, or delete it if it is no request."
    return [
        read_stored(out / INBOX / f"{name}.json", parse, advice)
        for name in sorted(notice_names(out))
    ]
