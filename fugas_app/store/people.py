"""Put people's requests on record, and note what the sites say of them."""

from collections.abc import Collection, Mapping
from pathlib import Path

from clients.common.errors import quoted
from clients.protocol.instructions import EVERY_SITE, Removal
from clients.protocol.people import SealedId, Sighting
from fugas_app.settings.job import RequestSpec
from fugas_app.store.inbox import InboxRequest, Person
from fugas_app.store.manifest import Manifest


def id_keys(manifest: Manifest) -> dict[str, str | None]:
    """By the site that a request may name: the public key for its id, if a site has told it.

    A site that has been forgotten needs none, and is missing.
    """
    keys = {client: record.id_key for client, record in manifest.clients.items()}
    if manifest.settings.data.shared_ids:
        shared = next(filter(None, map(keys.get, sorted(manifest.staying()))), None)
        return dict.fromkeys([EVERY_SITE, *keys], shared)
    return {c: key for c, key in keys.items() if c not in manifest.forgotten().clients}


def new_request(
    site: str, person: str, reference: str | None, key: str | None, everywhere: bool
) -> InboxRequest:
    """Make the unsaved request of one person, whose id is encrypted to `key` or else dropped."""
    named = Person(site=site, everywhere=everywhere, id=SealedId.of(person, key) if key else None)
    request = InboxRequest(
        target=RequestSpec(person=True), removal=Removal(), reference=reference, person=named
    )
    request.removal = _own_removal(request, EVERY_SITE if everywhere else site)
    return request


def _own_removal(request: InboxRequest, site: str) -> Removal:
    return Removal(people={site: (request.name,)})


def _problem(person: Person, staying: Collection[str]) -> str | None:
    if rival := next(filter(None, (seen.rival for seen in person.sightings.values())), None):
        return (
            f"the column {quoted(rival)} has that id too, in other rows. Say which column holds "
            "the ids, with --set data.id-column=NAME."
        )
    has_left = not (person.everywhere or person.site in staying)
    if person.rows or person.confirmed or has_left or person.unasked(staying):
        return None
    if any(seen.look_alikes for seen in person.sightings.values()):
        return (
            "that id is unknown, but one differs from it only in case, spaces or zeros. If that is "
            "the same person, spell it as the data does. If not, add --confirm-absent and the id."
        )
    who = "no site knows" if person.everywhere else f"the site {quoted(person.site)} does not know"
    return (
        f"{who} that id. Check it for a typing mistake. If it is right, and its rows were deleted, "
        "make the request again with --confirm-absent and the id."
    )


def _draw_conclusions(
    request: InboxRequest, earlier: InboxRequest | None, staying: Collection[str]
) -> None:
    """Set what a request covers. One with a problem covers nothing, though its id is barred."""
    person = request.person
    assert person is not None
    if earlier and earlier.person and earlier.person.rows and earlier.person.is_checked:
        # Whatever honours the earlier request honours this one, and the rows may be long gone.
        person.sightings, person.confirmed = earlier.person.sightings, earlier.person.confirmed
        person.problem, request.removal = None, earlier.removal
        return
    if person.rows and not any(
        seen.rows and seen.look_alikes for seen in person.sightings.values()
    ):
        # No site has both spellings, so another site's spreadsheet has respelt this person.
        spared = {"look_alikes": ""}
        person.sightings = {
            s: seen.model_copy(update=spared) for s, seen in person.sightings.items()
        }
    person.problem = _problem(person, staying)
    site = EVERY_SITE if person.everywhere else person.site
    has_left = person.site and person.site not in staying
    if person.problem and has_left and not any(s.rival for s in person.sightings.values()):
        person.problem, person.confirmed, site = None, True, person.site
    request.removal = Removal() if person.problem else _own_removal(request, site)


def note_sightings(
    out: Path, manifest: Manifest, reports: Mapping[str, Mapping[str, Sighting]]
) -> list[str]:
    """Store what each site has reported, by request. A request that repeats another goes.

    Returns a warning for each that was certified while its site was away, and proves unknown.
    """
    warnings = []
    staying = manifest.staying()
    by_name = {request.name: request for request in manifest.inbox}
    entered = {request.notice for request in manifest.ledger}
    for name, request in by_name.items():
        told = {site: report[name] for site, report in reports.items() if name in report}
        if not (person := request.person) or person.is_checked:
            continue
        before = request.model_dump()
        person.sightings = person.sightings | told
        earlier = by_name.get(next(filter(None, (seen.same_as for seen in told.values())), ""))
        is_repeat = (
            earlier and name not in entered and request.reference in (None, earlier.reference)
        )
        if earlier and earlier.person and is_repeat:
            if person.confirmed and not earlier.person.is_checked:
                earlier.person.confirmed = True
                _draw_conclusions(earlier, None, staying)
                earlier.save(out)
            request.path(out).unlink()
            manifest.inbox.remove(request)
            continue
        _draw_conclusions(request, earlier, staying)
        if request.model_dump() != before:
            request.save(out)
            if person.problem and name in entered:
                title = quoted(request.reference or name)
                warnings.append(f"no later export honours the request {title}: {person.problem}")
    return warnings
