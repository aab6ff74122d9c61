"""Decide from a run's folder whether a request needs an attempt, and by which method."""

from typing import NamedTuple

from clients.protocol.instructions import Removal
from fugas_app.pipeline.run import Run
from fugas_app.settings.methods import Method, resolve
from fugas_app.store.integrity import current_phase
from fugas_app.store.ledger import interrupted_request, method_for
from fugas_app.store.manifest import Manifest
from fugas_app.store.phase import INITIAL
from fugas_app.store.tensors import read_model
from strategies import CERTAIN_METHODS, DEFAULT_METHOD, RETRAIN, RETRAININGS, UNDO
from strategies.core.contributions import Contributions, obstacle
from strategies.core.layout import flattened


class MethodChoice(NamedTuple):
    """A method, with a sentence that says why if it is not the one that the user named."""

    method: Method
    reason: str | None = None


def retained_counts(manifest: Manifest, removal: Removal) -> dict[str, int]:
    """Count the samples that each remaining client keeps, by its last report."""
    return {
        client: sum(n for name, n in record.classes.items() if name not in removal.classes)
        for client, record in manifest.clients.items()
        if client not in (removal | manifest.requested()).clients
    }


def _undo_obstacle(run: Run) -> str | None:
    manifest, removal = run.manifest, run.removal
    if is_repeat(run):
        return "an earlier attempt has used the sums already"
    current, first = current_phase(run.out, manifest), manifest.start_file(run.out, INITIAL)
    if not (sums := current.sums(cached=False)):
        return "the run keeps no sums (see record.sums)"
    # Rounds with a robust rule, such as Krum, cannot be repaired by averaging.
    if any(row.get("own_weighting") for row in current.rows()):
        return "the app's strategy chooses among the updates"
    initial = flattened(read_model(first, trainable_only=True)) if first.exists() else None
    model = flattened(read_model(current.model, trainable_only=True))
    holders, kept = manifest.holders(removal), retained_counts(manifest, removal)
    record = Contributions(sums, initial)
    return obstacle(record, model, holders, kept, manifest.settings.starts_clean)


def is_repeat(run: Run) -> bool:
    """Whether the request names data that was unlearned before, which the audit must see again."""
    return bool(run.asked and run.removal) and run.manifest.is_repeat(run.removal)


def choose_method(run: Run) -> MethodChoice:
    """The named method, an interrupted request's own, or else the default."""
    job, manifest = run.job, run.manifest
    method = method_for(manifest, job.target, job.method, job.settings)
    begun = interrupted_request(manifest, job.target)
    reason = begun.method_reason if begun and job.method is None else None
    if method.name in CERTAIN_METHODS:
        return MethodChoice(method, reason)
    default = resolve(DEFAULT_METHOD, job.settings)
    tried = [a for a in manifest.attempts_at(run.removal) if a.method.label == method.label]
    if job.until_forgotten and (tried or not _is_open(run)) and run.removal - manifest.proven():
        return MethodChoice(default, "The data is not shown to be gone yet, so it retrains.")
    if method.name == UNDO and _is_open(run) and (cause := _undo_obstacle(run)):
        return MethodChoice(default, f"{UNDO} gave way to {DEFAULT_METHOD}, since {cause}.")
    return MethodChoice(method, reason)


def _is_open(run: Run) -> bool:
    return run.manifest.sees(run.removal) or bool(run.removal - run.manifest.forgotten())


def is_needed(run: Run, method: Method) -> bool:
    """Whether the request is open, or this method could improve on how it was honoured."""
    manifest = run.manifest
    if _is_open(run):
        return True
    is_certain = not run.removal - manifest.proven(certainly=True)
    if method.name in CERTAIN_METHODS and not is_certain:
        return True
    if method.name not in RETRAININGS and (is_certain or not method.strategy.starts_over):
        return False
    # One rebuild can follow another: by another rule, or with a site that the last did without.
    last = manifest.adopted()[-1]
    is_other = run.job.method is not None and not method.same_as(last.method)
    is_mending = last.harmed and run.job.method == RETRAIN  # It may have had the wrong settings.
    return is_other or is_mending or bool(set(last.without) - set(run.job.without))
