"""Choose a request's method where the user has named none: the cheapest that is left to try."""

from pathlib import Path
from typing import NamedTuple

from clients.protocol.instructions import Removal
from fugas_app.settings.job import Job
from fugas_app.settings.methods import Method, recovery_rounds, resolve
from fugas_app.store.attempts import attempts_at, still_seen, verdict_of
from fugas_app.store.ledger import interrupted_request, method_for, rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import STAGES, PhaseFolder
from fugas_app.store.training_history import training_behind
from strategies import DEFAULT_METHOD, RETRAIN, RETRAININGS
from strategies.core.plan import Plan

MOST_ATTEMPTS = 3
"""With --until-forgotten: the first method, then shrinking, then Retrain."""


class MethodChoice(NamedTuple):
    """A method, with a sentence that says why if it is not the one that the user would expect."""

    method: Method
    reason: str | None = None


def is_repeat(out: Path, manifest: Manifest, job: Job, removal: Removal) -> bool:
    """Whether any of this data has been unlearned already, but the audit was not content."""
    if not (job.target and removal):
        return False
    if any(removal.overlaps(request.unlearned) for request in still_seen(out, manifest)):
        return True
    done = [request for request in attempts_at(manifest, removal) if request.status == "done"]
    return job.until_forgotten and bool(done) and verdict_of(out, done[-1]) != "forgotten"


def expected_rounds(
    out: Path, manifest: Manifest, job: Job, method: Method, removal: Removal
) -> int:
    """The most rounds of client work to expect of the method itself, by the folder alone."""
    training = training_behind(out, manifest, job.settings, method, removal)
    kept = {
        client: sum(n for name, n in record.classes.items() if name not in removal.classes)
        for client, record in manifest.clients.items()
        if client not in (removal | manifest.requested()).clients
    }
    outline = method.strategy(removal, plan=Plan(training=training), **method.options)
    return outline.expected_rounds(method.pace.rounds or job.settings.unlearn.rounds, kept)


def _has_shrunk(out: Path, attempt: LedgerRequest) -> bool:
    took_back = PhaseFolder(out / attempt.folder / STAGES[0]).summary().undone
    return attempt.method.name == DEFAULT_METHOD and not took_back


def _only_retrain_is_left(out: Path, last: LedgerRequest) -> str | None:
    if last.status == "rejected":
        return "the last attempt damaged the model"
    if verdict_of(out, last) == "inconclusive":
        return "the audit could not vouch for the last attempt"
    return "no stronger way was left" if _has_shrunk(out, last) else None


def can_try_again(out: Path, manifest: Manifest, last: LedgerRequest) -> bool:
    """Whether --until-forgotten has reason, and a stronger way, to go on after this attempt."""
    is_certain = last.method.name in RETRAININGS and last.status == "done"
    if is_certain or last.method.name == RETRAIN or verdict_of(out, last) == "forgotten":
        return False
    return bool(rounds_trained(out, manifest)) or not _only_retrain_is_left(out, last)


def choose_method(out: Path, manifest: Manifest, job: Job, removal: Removal) -> MethodChoice:
    """The named method, an interrupted request's own, or else the default or Retrain."""
    settings, attempts = job.settings, attempts_at(manifest, removal)
    # With --until-forgotten, the named method is only the first to try.
    tried = {attempt.method.label for attempt in attempts} - {RETRAIN}
    label = None if job.until_forgotten and job.method in tried else job.method
    method = method_for(manifest, job.target, label, settings)
    if label is None and (begun := interrupted_request(manifest, job.target)):
        return MethodChoice(method, begun.method_reason)
    trained, repeat = rounds_trained(out, manifest), is_repeat(out, manifest, job, removal)
    if label is not None or not trained or not (repeat or removal - manifest.forgotten()):
        return MethodChoice(method)
    retrain = resolve(RETRAIN, settings)
    goes_on = attempts and (repeat or job.until_forgotten)
    if goes_on and (cause := _only_retrain_is_left(out, attempts[-1])):
        return MethodChoice(retrain, f"The model is trained anew, since {cause}.")
    removal = removal if repeat else removal - manifest.forgotten()
    own = expected_rounds(out, manifest, job, method, removal) + settings.audit.relapse_rounds
    own += recovery_rounds(settings, method, trained)
    anew = trained + recovery_rounds(settings, retrain, trained)
    # From weights that may know the data, Retrain is no more certain than any other method.
    if anew > own or not settings.starts_clean:
        return MethodChoice(method)
    return MethodChoice(
        retrain,
        f"No method was named, and {RETRAIN} is certain and costs no more: {anew} rounds, where "
        f"{method.label} and its audit could take {own}.",
    )
