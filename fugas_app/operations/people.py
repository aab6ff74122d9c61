"""`fugas forget --person`: record people's requests, have the sites check them, and honour them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from clients.common.errors import InputError, quoted, raise_all
from clients.data.tables.formats import column_name
from fugas_app import terminal
from fugas_app.operations import commands
from fugas_app.settings.job import Job
from fugas_app.settings.name_checks import is_among, require_known_ids
from fugas_app.settings.people_list import NamedPerson, tidied
from fugas_app.store.inbox import InboxRequest, read_inbox
from fugas_app.store.ledger import method_for, require_same_ids
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.people import id_keys, new_request
from strategies import CERTAIN_METHODS


class Batch:
    """The people whom one command names. One that is refused does not hold up the others."""

    def __init__(self, job: Job, people: Sequence[NamedPerson]) -> None:
        self.out, self._confirmed = Path(str(job.settings.out)), job.confirmed
        self.manifest = manifest = load_manifest(self.out, "federation")
        _require_usable(job, manifest)
        ids = {name for person in people for name in person.spellings()}
        sites = [name for name in job.confirmed if name.strip() not in ids]
        require_known_ids(job.model_copy(update={"confirmed": sites}), manifest.clients)
        sharing: dict[str | None, list[str]] = defaultdict(list)
        for person in people:
            sharing[person.reference].append(person.id.strip())
        self.job = job.model_copy(update={"confirmed": tuple(sites), "reference": None})
        self.refusals: list[str] = []
        self.people: dict[tuple[object, ...], NamedPerson] = {}
        for person in people:
            try:
                person = tidied(person, manifest.clients, job.settings.data.shared_ids)
                _require_no_id(person.reference, sharing[person.reference])
                self.people.setdefault(person[:3], person)
            except InputError as error:
                self.refusals.append(f"{person.title()}: {error}")

    def look_up(self, sites: set[str]) -> Job:
        """Return the job that asks the sites, and waits for these."""
        staying = self.manifest.staying() - set(self.job.without)
        awaited = staying if self.job.settings.data.shared_ids and sites else staying & sites
        return self.job.model_copy(update={"record_only": True, "awaited": tuple(sorted(awaited))})

    def fetch_keys(self) -> None:
        """A run of an earlier release has no keys for ids, and nor has one that names them anew."""
        is_new = self.manifest.keep_id_settings(self.job.settings.data)
        keys = id_keys(self.manifest)
        sites = {person.site for person in self.people.values()} & keys.keys()
        if lacking := {site for site in sites if is_new or keys[site] is None}:
            commands.run_forgetting(self.look_up(lacking))
            self.manifest = load_manifest(self.out)

    def requests(self) -> list[tuple[NamedPerson, InboxRequest]]:
        """Make the unsaved requests."""
        keys, shared, made = id_keys(self.manifest), self.job.settings.data.shared_ids, []
        told = {(r.person.site, r.reference) for r in self.manifest.inbox if r.person}
        for person in self.people.values():
            if (
                person.site not in keys
                and person.reference
                and (person.site, person.reference) in told
            ):
                continue  # No site is left that could tell that it is the same person again.
            if person.site in keys and not keys[person.site]:
                self.refusals.append(
                    f"{person.title()}: its site has no ids, or has yet to send its key for "
                    "them. Connect it, and name their column in data.id-column."
                )
                continue
            request = new_request(
                person.site, person.id, person.reference, keys.get(person.site), shared
            )
            assert request.person is not None
            request.person.confirmed = any(
                is_among(n, self._confirmed) for n in (*person.spellings(), person.site) if n
            )
            made.append((person, request))
        return made


def _require_no_id(reference: str | None, ids: Sequence[str]) -> None:
    # A short number may be in a ticket's by chance.
    if reference and any(len(own) > 3 + 2 * own.isdecimal() and own in reference for own in ids):
        raise InputError("its reference holds a person's id, and is stored. Give another.")


def _require_usable(job: Job, manifest: Manifest) -> None:
    if job.target:
        raise InputError(
            "--person and --people go without --client, --class and --samples. Record each kind "
            "with --record-only, and then honour all with fugas forget DIR."
        )
    if method_for(manifest, job.target, job.method, job.settings).name not in CERTAIN_METHODS:
        raise InputError("a person is removed for certain, so --method can only be a retraining.")
    require_same_ids(manifest, job.settings)
    column = job.settings.data.id_column
    if column and not manifest.form.is_text and column_name(column) in manifest.form.columns:
        raise InputError(
            f"the column {quoted(column)} is an input of this run's model, and cannot be its id "
            "too. List the rows under that header with --samples, or begin a run with that id."
        )


def _withdraw_mistakes(batch: Batch, made: Sequence[tuple[NamedPerson, InboxRequest]]) -> None:
    stored = {request.name: request.person for request in read_inbox(batch.out)}
    for person, request in made:
        if (found := stored.get(request.name)) and found.problem:
            request.path(batch.out).unlink()
            batch.refusals.append(f"{person.title()}: {found.problem}")
        elif found and any(seen.look_alikes for seen in found.sightings.values()):
            terminal.warn(
                f"{person.title()}: some ids differ from it only in case, spaces or zeros, "
                "and their rows stay. If they are the same person's, name those spellings too."
            )


def forget_people(job: Job, people: Sequence[NamedPerson]) -> bool:
    """Record a request for each person, and unless the job is `record_only`, honour all open ones.

    Returns whether the audit still sees the data. Those that were refused are raised at the end.
    """
    batch = Batch(job, people)
    batch.fetch_keys()
    made, before, is_seen = batch.requests(), len(batch.refusals), False
    for _, request in made:
        request.save(batch.out)
    if made:
        commands.look_up(batch.look_up({person.site for person, _ in made}))
        _withdraw_mistakes(batch, made)
    if accepted := len(made) - (len(batch.refusals) - before):
        terminal.say(f"People on record, and barred from training from now on: {accepted:,}.")
    manifest = load_manifest(batch.out)
    is_due = manifest.open_requests() or not all(
        r.certified for r in manifest.ledger if r.target.person
    )
    try:
        if is_due and not job.record_only and (accepted or not batch.refusals):
            is_seen = commands.forget(batch.job)
    except BaseException:
        for refusal in batch.refusals:
            terminal.warn(f"not recorded: {refusal}")
        raise
    raise_all([f"{refusal} It is not recorded." for refusal in batch.refusals])
    return is_seen
