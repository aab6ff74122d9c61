"""Turn the people whom one command or one call names into requests, and withdraw the mistakes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from clients.common.errors import InputError, quoted
from fugas_app.settings.name_checks import is_among
from fugas_app.settings.people_list import NamedPerson, tidied
from fugas_app.store.inbox import InboxRequest, read_inbox
from fugas_app.store.manifest import Manifest
from fugas_app.store.people import id_keys, new_request

Made = list[tuple[NamedPerson, InboxRequest]]
_NO_KEY = (
    "its site has no ids, or has yet to send its key for them. Connect it, and name their column "
    "in data.id-column."
)


def _require_no_id(reference: str | None, ids: Sequence[str]) -> None:
    # A short number may be in a ticket's by chance.
    if reference and any(len(own) > 3 + 2 * own.isdecimal() and own in reference for own in ids):
        raise InputError("its reference holds a person's id, and is stored. Give another.")


class PeopleBatch:
    """One person who is refused does not hold up the others."""

    def __init__(
        self,
        out: Path,
        manifest: Manifest,
        people: Sequence[NamedPerson],
        confirmed: Collection[str],
        shared_ids: bool,
    ) -> None:
        self.out, self.manifest = out, manifest
        self._confirmed, self._shared = confirmed, shared_ids
        self.refusals: list[str] = []
        self.people: dict[tuple[object, ...], NamedPerson] = {}
        sharing: dict[str | None, list[str]] = defaultdict(list)
        for person in people:
            sharing[person.reference].append(person.id.strip())
        for person in people:
            try:
                person = tidied(person, manifest.clients, shared_ids)
                _require_no_id(person.reference, sharing[person.reference])
                self.people.setdefault(person[:3], person)
            except InputError as error:
                self.refusals.append(f"{person.title()}: {error}")

    def requests(self, no_key: str = _NO_KEY) -> Made:
        """Make the unsaved requests. `no_key` refuses one whose id cannot be encrypted."""
        keys, made = id_keys(self.manifest), []
        told = {(r.person.site, r.reference) for r in self.manifest.inbox if r.person}
        for person in self.people.values():
            site, reference = person.site, person.reference
            if site not in keys and reference and (site, reference) in told:
                continue  # No site is left that could tell that it is the same person again.
            if site in keys and not keys[site]:
                self.refusals.append(f"{person.title()}: {no_key}")
                continue
            request = new_request(site, person.id, reference, keys.get(site), self._shared)
            assert request.person is not None
            request.person.confirmed = any(
                is_among(name, self._confirmed) for name in (*person.spellings(), site) if name
            )
            made.append((person, request))
        return made

    def withdraw_mistakes(
        self, made: Made, warn: Callable[[str], None], failed: Mapping[str, str] = {}
    ) -> int:
        """Delete the requests that are refused, also where a site `failed`, and count the rest."""
        before = len(self.refusals)
        stored = {request.name: request.person for request in read_inbox(self.out)}
        for person, request in made:
            if not (found := stored.get(request.name)):
                continue
            meant = (site for site in failed if self._shared or site == person.site)
            if problem := next((f"site {quoted(s)}: {failed[s]}." for s in meant), found.problem):
                request.path(self.out).unlink()
                self.refusals.append(f"{person.title()}: {problem}")
            elif any(seen.look_alikes for seen in found.sightings.values()):
                warn(
                    f"{person.title()}: some ids differ from it only in case, spaces or zeros, and "
                    "their rows stay. If they are the same person's, name those spellings too."
                )
        return len(made) - (len(self.refusals) - before)
