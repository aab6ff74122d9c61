"""The sums behind an exact head: one file per site, and beside the head a list of those that count.

New sums get a file of their own, and count only once the manifest names a head that lists them.
So a command that is killed leaves the old head with its old sums, or the new with the new.
"""

import hashlib
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path

from pydantic import TypeAdapter

from clients.protocol.exact import Sums, SumsFacts
from clients.protocol.instructions import Removal
from fugas_app.store.files import DRAFT, file_name, read_stored, write_whole
from fugas_app.store.integrity import checked
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import Entry, now
from fugas_app.store.phase import SITE_SUMS, PhaseFolder
from fugas_app.store.tensors import file_content, read_arrays

SITES = "sites.json"
SEND_AGAIN = "Restore it from a backup, or give fugas train while that site is connected."


class SiteEntry(Entry):
    """Where one site's sums are stored, and what is known of them."""

    file: str
    sha256: str
    sent_at: str
    facts: SumsFacts
    sketch: tuple[str, ...] = ()
    """The sketch of the site's data at that time. Its files may have changed since."""


_ENTRIES = TypeAdapter(dict[str, SiteEntry])


class SiteSums(MutableMapping[str, Sums]):
    """The sites' sums by client id, each read from its file when it is asked for."""

    def __init__(self, folder: Path, entries: Mapping[str, SiteEntry] | None = None) -> None:
        self.folder, self.entries = folder, dict(entries or {})

    @classmethod
    def of(cls, out: Path, manifest: Manifest | None) -> "SiteSums":
        """Open the sums behind a federation's current head."""
        if manifest is None or manifest.current is None:
            return cls(out / SITE_SUMS)
        file = checked(out, manifest, out / manifest.current / SITES)
        return cls(
            out / SITE_SUMS, read_stored(file, lambda p: _ENTRIES.validate_json(p.read_bytes()))
        )

    def facts(self) -> dict[str, SumsFacts]:
        """Return what each site has said about its sums."""
        return {client: entry.facts for client, entry in self.entries.items()}

    def holders(self, removal: Removal) -> set[str]:
        """Return the sites that stay, and whose sums may depend on some of this data."""
        classes = set(removal.classes)
        by_class = {c for c, site in self.entries.items() if classes & {*site.facts.classes_read}}
        by_person = filter(removal.people_at, self.entries)
        return {*by_class, *by_person, *removal.samples} - set(removal.clients)

    def write_list(self, folder: Path) -> Path:
        """Write, into a head's folder, the list of the sums behind that head."""
        content = _ENTRIES.dump_json(dict(sorted(self.entries.items())), by_alias=True)
        write_whole(folder / SITES, content)
        return folder / SITES

    def __getitem__(self, client: str) -> Sums:
        entry = self.entries[client]

        def parse(path: Path) -> Sums:
            arrays, facts = read_arrays(path, SEND_AGAIN)
            if SumsFacts.model_validate(facts) != entry.facts:
                raise ValueError("it holds other sums")
            return Sums(entry.facts, arrays["gram"], arrays["by_class"], arrays.get("by_target"))

        return read_stored(self.folder / entry.file, parse, SEND_AGAIN)

    def __setitem__(self, client: str, sums: Sums) -> None:
        content = file_content(sums.arrays(), sums.facts.model_dump(mode="json"))
        digest = hashlib.sha256(content).hexdigest()
        file = f"{file_name(client)}-{digest[:16]}.safetensors"
        write_whole(self.folder / file, content)
        self.entries[client] = SiteEntry(file=file, sha256=digest, sent_at=now(), facts=sums.facts)

    def __delitem__(self, client: str) -> None:
        del self.entries[client]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def outdated_files(out: Path, manifest: Manifest | None, also_kept: bool = False) -> list[Path]:
    """List all sums that the current head does not rest on, and what is left of older heads.

    A head that the operator asked to keep is listed only with `also_kept`.
    """
    asked = manifest.ledger[manifest.purged :] if manifest and not also_kept else []
    kept = {PhaseFolder(out / request.before).model for request in asked if request.keeps_old}
    current = {entry.file for entry in SiteSums.of(out, manifest).entries.values()}
    files = [file for file in (out / SITE_SUMS).glob("*") if file.name not in current]
    for folder in (*out.glob("training-*"), *out.glob("request-*/*/")):
        if manifest and folder != out / str(manifest.current):
            phase = PhaseFolder(folder)
            files += filter(Path.exists, [phase.model, phase.scores_file, folder / SITES])
            files += folder.glob(f".*{DRAFT}")
    return sorted(set(files) - kept)
