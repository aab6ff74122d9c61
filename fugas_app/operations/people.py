"""`fugas forget --person`: record people's requests, have the sites check them, and honour them."""

from collections.abc import Sequence
from pathlib import Path

from clients.common.errors import InputError, quoted, raise_all
from clients.data.tables.formats import column_name
from fugas_app import terminal
from fugas_app.operations import commands
from fugas_app.settings.job import Job
from fugas_app.settings.name_checks import require_known_ids
from fugas_app.settings.people_list import NamedPerson
from fugas_app.store.ledger import method_for, require_same_ids
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.people import id_keys
from fugas_app.store.people_batch import PeopleBatch
from strategies import CERTAIN_METHODS


class Batch(PeopleBatch):
    """The people whom one command names."""

    def __init__(self, job: Job, people: Sequence[NamedPerson]) -> None:
        manifest = load_manifest(out := Path(str(job.settings.out)), "federation")
        _require_usable(job, manifest)
        ids = {name for person in people for name in person.spellings()}
        sites = [name for name in job.confirmed if name.strip() not in ids]
        require_known_ids(job.model_copy(update={"confirmed": sites}), manifest.clients)
        self.job = job.model_copy(update={"confirmed": tuple(sites), "reference": None})
        super().__init__(out, manifest, people, job.confirmed, job.settings.data.shared_ids)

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


def forget_people(job: Job, people: Sequence[NamedPerson]) -> bool:
    """Record a request for each person, and unless the job is `record_only`, honour all open ones.

    Returns whether the audit still sees the data. Those that were refused are raised at the end.
    """
    batch = Batch(job, people)
    batch.fetch_keys()
    made, is_seen = batch.requests(), False
    for _, request in made:
        request.save(batch.out)
    if made:
        commands.look_up(batch.look_up({person.site for person, _ in made}))
    if accepted := batch.withdraw_mistakes(made, terminal.warn):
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
