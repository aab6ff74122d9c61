"""The rules for what may be asked of a stored federation. They need neither Flower nor data."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clients.common.errors import InputError, quoted, quoted_list
from clients.data.tables.formats import column_name
from clients.protocol.instructions import Removal
from fugas_app.errors import BAD_INPUT, MistakenRequestError, RejectedError, RunError, explain
from fugas_app.settings.job import Job, RequestSpec
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import EXACT_METHOD, Method, resolve
from fugas_app.settings.name_checks import class_named, require_clients, spelt_as_in
from fugas_app.store.compatibility import refuse_shadows, require_same_federation
from fugas_app.store.inbox import InboxRequest, read_inbox
from fugas_app.store.integrity import current_phase, require_up_to_date
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import INITIAL, PhaseFolder
from strategies import DEFAULT_METHOD, EXACT


def interrupted_request(manifest: Manifest, target: RequestSpec) -> LedgerRequest | None:
    """Return the ledger's entry for this target if its unlearning has begun and not ended."""
    return next((r for r in manifest.ledger if (r.status, r.target) == ("pending", target)), None)


def method_for(
    manifest: Manifest, target: RequestSpec, label: str | None, settings: Settings
) -> Method:
    """Choose a request's method.

    If none is named, an interrupted request goes on with the method that it began with, and a new
    one takes the default.
    """
    if manifest.settings.is_exact:
        if label not in (None, EXACT):
            raise InputError("an exact head is always solved anew, so it takes no --method.")
        return EXACT_METHOD
    if label is None:
        begun = interrupted_request(manifest, target)
        label = begun.method.label if begun else DEFAULT_METHOD
    return resolve(label, settings)


def rounds_trained(out: Path, manifest: Manifest) -> int:
    """Count the rounds of all trainings, and of an unfinished one as far as it got."""
    if not manifest.trainings:
        return 0
    last = manifest.trainings[-1]
    return last.rounds_before + PhaseFolder(out / last.folder).rounds_reached()


def require_same_ids(manifest: Manifest, settings: Settings) -> None:
    """Refuse another id column than the one by which people have been forgotten."""
    then, now = (column_name(s.data.id_column or "id") for s in (manifest.settings, settings))
    if then != now and any(r.person and not r.person.problem for r in manifest.inbox):
        raise InputError(
            f"people have been forgotten by the column {quoted(then)}, and another would not keep "
            "them out. Leave data.id-column as it was."
        )


def check_training(out: Path, manifest: Manifest | None, settings: Settings) -> None:
    """Refuse settings with which the federation in `out` cannot be trained, or trained further."""
    if len(settings.seeds) > 1:
        raise InputError("fugas train takes one seed. To run several, use fugas compare.")
    refuse_shadows(settings)
    if manifest is None:
        return
    require_up_to_date(out, manifest)
    require_same_federation(out, manifest, settings)
    require_same_ids(manifest, settings)
    if not settings.is_exact and settings.train.rounds < (trained := rounds_trained(out, manifest)):
        raise InputError(
            f"{out} has been trained for {trained} rounds, and train.rounds is the total. "
            f"Set it to {trained} or more."
        )


def check_request(out: Path, manifest: Manifest, job: Job) -> Removal:
    """Refuse a request that cannot be meant, and return the clients and classes to remove.

    Samples are looked up on their clients later. A method that starts over may name nothing, and
    then leaves out all that was ever requested.
    """
    target, method = job.target, method_for(manifest, job.target, job.method, job.settings)
    known, requested = list(manifest.clients), manifest.requested()
    starts_over = method == EXACT_METHOD or method.strategy.starts_over
    if not (target or job.record_only or (starts_over and (requested or manifest.inbox))):
        raise InputError("say what to forget, with --client, --person, --class or --samples.")
    require_same_ids(manifest, job.settings)
    for client in target.sample_lists:
        if client in target.clients:
            raise InputError(f"client {quoted(client)} is named by both --client and --samples.")
        if client in requested.clients:
            raise InputError(f"client {quoted(client)} has left as a whole, samples and all.")
    require_clients(list(target.sample_lists), known, keep_one=False)
    require_clients([*target.clients, *requested.clients], known)
    if job.without:
        require_clients([*job.without, *target.clients, *requested.clients], known)
    # A class that a retraining has taken out of the model can still be named again.
    named = tuple(dict.fromkeys((*manifest.form.classes, *requested.classes)))
    form = manifest.form.model_copy(update={"classes": named})
    classes = {class_named(name, form) for name in target.classes}
    by_place = [name for name in target.classes if spelt_as_in(name, named) not in named]
    if by_place and manifest.start_file(out, INITIAL) != out / INITIAL:
        raise InputError(
            f"a retraining may have moved the classes, so --class {by_place[0]} is in doubt. Give "
            f"the class's name: {quoted_list(manifest.form.classes)}."
        )
    if classes and set(manifest.form.classes) <= classes | set(requested.classes):
        raise InputError("that would forget every class. At least one must be retained.")
    return Removal() | Removal(clients=target.clients, classes=tuple(classes))


def require_ready(out: Path, manifest: Manifest) -> None:
    """Refuse to honour a request while the training is unfinished or the folder is damaged."""
    require_up_to_date(out, manifest)
    if not manifest.trainings[-1].done:
        way = (
            "call start again (with num_rounds"
            if manifest.app
            else "run fugas train again (with --set train.rounds"
        )
        raise RunError(
            f"the training in {out} is unfinished. Let it end, or {way}="
            f"{rounds_trained(out, manifest)} to end it where it stands)."
        )
    current_phase(out, manifest)


def inbox_name_of(request: LedgerRequest | InboxRequest) -> str | None:
    """Return the name of a request's file in the inbox. A bare rebuild has none."""
    return request.name if isinstance(request, InboxRequest) else request.notice


def record_request(
    out: Path, manifest: Manifest, target: RequestSpec, removal: Removal, reference: str | None
) -> tuple[InboxRequest, bool]:
    """Write a request to the inbox, unless it is there. Returns it, and whether it is new."""
    still_open = set(map(inbox_name_of, manifest.open_requests()))
    for inbox_request in manifest.inbox:
        # A list can be written anew under its old name.
        alive = inbox_request.name in still_open or not target.sample_lists
        if (
            alive
            and inbox_request.target == target
            and reference in (None, inbox_request.reference)
        ):
            return inbox_request, False
    for client, file in target.sample_lists.items():
        if file in manifest.unread_lists().get(client, ()):
            raise MistakenRequestError(
                f"client {quoted(client)} has yet to read {quoted(file)} for an earlier request. "
                "Keep that list as it was, and give this one another name."
            )
    inbox_request = InboxRequest(
        target=target, removal=removal, reference=reference, recorded=time.time()
    )
    inbox_request.save(out)
    manifest.inbox.append(inbox_request)
    return inbox_request, True


@contextmanager
def on_record(out: Path, job: Job) -> Iterator[tuple[Job, str | None]]:
    """Keep a job's request in the inbox, for good unless it proves a mistake within the block.

    Yields the job, and the request's name in the inbox.
    """
    manifest = load_manifest(out, "federation")
    removal = check_request(out, manifest, job)
    if not job.target:
        yield job, None
        return
    inbox_request, new = record_request(out, manifest, job.target, removal, job.reference)
    try:
        yield (
            job.model_copy(update={"new_inbox_name": inbox_request.name} if new else {}),
            inbox_request.name,
        )
    except MistakenRequestError:
        if new or inbox_request.name == job.new_inbox_name:
            inbox_request.path(out).unlink(missing_ok=True)
        raise


@contextmanager
def telling_whether_recorded(out: Path, job: Job) -> Iterator[None]:
    """Add to any expected error in the block whether the job's request is on record."""
    try:
        yield
    except Exception as error:
        found = explain(error)
        if not (found and job.target) or isinstance(error, MistakenRequestError | RejectedError):
            raise
        recorded = any(request.target == job.target for request in read_inbox(out))
        if found[0] == BAD_INPUT and not recorded:
            raise
        state = (
            "is on record, and its data stays out of training" if recorded else "is not recorded"
        )
        kind = InputError if found[0] == BAD_INPUT else RunError
        raise kind(f"{found[1]} The request {state}. Make it again to honour it.") from None
