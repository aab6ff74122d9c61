"""`fugas train` for an exact head: each connected site sends its sums, and new sites join."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from clients.common.errors import InputError, quoted, quoted_list
from clients.data.tables.feature_encoding import common_column
from clients.protocol.exact import SumsFacts
from clients.protocol.instructions import Scope
from clients.protocol.schema import Column
from fugas_app.audit.measures import utility
from fugas_app.audit.receipt_text import still_open
from fugas_app.federation.members import Federation
from fugas_app.federation.schema import agree_on_schema
from fugas_app.jobs.connect import (
    admission_of,
    connect_clients,
    record_clients,
    restart_on_new_request,
    setup_of,
)
from fugas_app.jobs.exact.rounds import ExactRounds, one_version_only, store_head
from fugas_app.report.publishing import publish_and_close
from fugas_app.rounds.model_check import warn_of_data
from fugas_app.settings.job import Job
from fugas_app.settings.name_checks import require_known_ids
from fugas_app.store.ledger import check_training
from fugas_app.store.manifest import Manifest, library_versions
from fugas_app.store.manifest_entries import TrainingRecord
from fugas_app.store.manifest_file import find_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.recovery import finish_interrupted
from fugas_app.store.site_sums import SiteSums
from fugas_app.store.tensors import read_facts


def _new_manifest(federation: Federation, job: Job) -> Manifest:
    """The sites are checked against each other, but agree on nothing that shapes a sum."""
    settings = job.settings
    federation.shake_hands(setup_of(federation, settings, None), Scope(), admission_of(job, None))
    require_known_ids(job, federation.members)
    form = agree_on_schema(federation.handshakes(), settings).form
    own = next(handshake.form for handshake in federation.handshakes() if handshake.form)
    form = own.model_copy(update={"classes": form.classes})
    return Manifest(
        kind="federation",
        settings=settings,
        versions=library_versions(),
        form=form,
        secret_keys=settings.has_own_data,
    )


def _require_one_spelling(manifest: Manifest, sites: Mapping[str, SumsFacts]) -> None:
    """A request for "cat" would miss "Cat", and which spelling stays would depend on who does."""
    if manifest.settings.data.classes:
        return
    names = {name for facts in sites.values() for name in facts.classes_read}
    names.update(manifest.requested().classes)
    counts = Counter(name.casefold().rstrip(".") for name in names)
    if alike := [name for name in names if counts[name.casefold().rstrip(".")] > 1]:
        raise InputError(
            f"the labels {quoted_list(alike)} look like spellings of one class. Use one spelling "
            "at all sites, or begin a run with the classes in data.classes."
        )


def _require_same_kinds(
    out: Path, manifest: Manifest, sites: Mapping[str, SumsFacts], new: Collection[str]
) -> None:
    kinds = {f"client {quoted(client)}": sites[client].kinds for client in sorted(new)}
    if manifest.current:
        kinds["the other sites"] = read_facts(PhaseFolder(out / manifest.current).model)["kinds"]
    for name, *found in zip(manifest.form.columns, *kinds.values(), strict=False):
        common_column(
            name, {who: Column(kind=kind) for who, kind in zip(kinds, found, strict=True)}
        )


def _train(federation: Federation, job: Job, out: Path) -> str:
    manifest = find_manifest(out, "federation")
    check_training(out, manifest, job.settings)
    if known := manifest:
        finish_interrupted(out, known, federation.reporter.warn)
        # A site that is away keeps its sums, so none is waited for.
        away = known.clients if known.current else ()
        connect_clients(
            federation, job, out, known, lambda: Scope(excluded=known.requested()), None, away
        )
    manifest = manifest or _new_manifest(federation, job)
    warn_of_data(federation)
    sums = SiteSums.of(out, manifest)
    before = {client: (entry.sha256, entry.sketch) for client, entry in sums.entries.items()}
    rounds = ExactRounds(job.settings, federation.scope, sums)
    due = {
        c for c, member in federation.members.items() if member.connected and member.handshake.form
    }
    for client, reason in federation.unusable.items():
        federation.reporter.warn(f"client {quoted(client)} keeps its earlier sums: {reason}")
    new = due - before.keys()
    solution = rounds.collect(federation, due, required=new)
    _require_one_spelling(manifest, sums.facts())
    _require_same_kinds(out, manifest, sums.facts(), new)
    solution.tallies = rounds.measure(federation, solution.head)
    record_clients(federation, job, manifest)
    manifest.settings = job.settings
    after = {client: (entry.sha256, entry.sketch) for client, entry in sums.entries.items()}
    unfinished = manifest.trainings and not manifest.trainings[-1].done
    if after != before or unfinished:
        if not unfinished:
            count = len(manifest.trainings)
            manifest.trainings.append(
                TrainingRecord(folder=f"training-{count + 1}", rounds_before=count)
            )
            manifest.save(out)
        record = manifest.trainings[-1]
        store_head(out, manifest, record.folder, solution, sums)
        record.done, manifest.current = True, record.folder
    manifest.save(out)
    for sentence in still_open(manifest):
        federation.reporter.warn(sentence)
    text = (
        f"The exact head in {out} rests on {solution.head.facts['samples']:,} samples of "
        f"{len(sums):,} clients{'' if after != before else ', as it did'}."
    )
    figures = utility(solution.tallies.values())
    if "rmse" in figures:
        return f"{text} RMSE: {figures['rmse']:.4g}."
    return f"{text} accuracy: {figures['accuracy']:.3f}." if figures else text


def train(federation: Federation, job: Job, out: Path) -> str:
    """Bring the exact head in `out` up to date with the sites, and return the closing message."""
    with one_version_only(out):
        text = restart_on_new_request(federation, lambda: _train(federation, job, out))
    publish_and_close(out, job, federation.reporter.warn)
    return text
