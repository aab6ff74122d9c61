"""The rules for what may be asked of a stored federation. They need neither Flower nor data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from clients.common.errors import InputError, quoted
from clients.protocol.instructions import Removal
from fugas_app.settings.catalogue import built_in
from fugas_app.settings.job import Target
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method, resolve
from fugas_app.settings.naming import class_named, require_clients
from fugas_app.store.agreement import require_same_federation
from fugas_app.store.manifest import Manifest
from fugas_app.store.phase import PhaseFolder
from strategies import DEFAULT_METHOD


def method_flags(wanted: Callable[[Any], bool]) -> str:
    """For advice: the built-in methods whose strategy is as wanted."""
    return ", ".join(f"--method {name}" for name, kind in built_in().items() if wanted(kind))


def method_for(manifest: Manifest, target: Target, label: str | None, settings: Settings) -> Method:
    """With none named, an interrupted request goes on with the method that it began with."""
    begun = [r.method.label for r in manifest.ledger if (r.status, r.target) == ("pending", target)]
    return resolve(next(iter(begun), DEFAULT_METHOD) if label is None else label, settings)


def rounds_trained(out: Path, manifest: Manifest) -> int:
    """Over all trainings, counting an unfinished one as far as it got."""
    if not manifest.trainings:
        return 0
    last = manifest.trainings[-1]
    return last.rounds_before + PhaseFolder(out / last.folder).rounds_reached()


def check_training(out: Path, manifest: Manifest | None, settings: Settings) -> None:
    if len(settings.seeds) > 1:
        raise InputError("fugas train takes one seed. To run several, use fugas compare.")
    if manifest is None:
        return
    require_same_federation(out, manifest, settings)
    if settings.train.rounds < (trained := rounds_trained(out, manifest)):
        raise InputError(
            f"{out} has been trained for {trained} rounds, and train.rounds is the total. "
            f"Set it to {trained} or more."
        )


def check_request(
    out: Path, manifest: Manifest, settings: Settings, target: Target, method: Method
) -> Removal:
    """Returns the clients and classes to remove. Samples are looked up on their clients later.

    A method that starts over may name nothing, and then leaves out all in the ledger.
    """
    require_same_federation(out, manifest, settings)
    whole_ledger = Removal()
    if not (target.clients or target.classes or target.sample_lists):
        if not (manifest.ledger and method.strategy.starts_over):
            raise InputError("say what to forget, with --client, --class or --samples.")
        whole_ledger = manifest.requested()
    for client in set(target.clients) & target.sample_lists.keys():
        raise InputError(f"client {quoted(client)} is named by both --client and --samples.")
    trained = rounds_trained(out, manifest)
    if not manifest.trainings[-1].done:
        raise InputError(
            f"the training in {out} is unfinished. Give fugas train again, with "
            f"--set train.rounds={trained} if it should end where it stands."
        )
    if trained == 0 and method.strategy.starts_over:
        raise InputError(f"{method.name} redoes the training, and {out} holds no training rounds.")
    known, requested = list(manifest.clients), manifest.requested()
    require_clients(list(target.sample_lists), known, keep_one=False)
    require_clients([*target.clients, *requested.clients], known)
    classes = {class_named(name, manifest.form) for name in target.classes}
    if set(manifest.form.classes) <= classes | set(requested.classes):
        raise InputError("that would forget every class. At least one must be retained.")
    return whole_ledger | Removal(clients=target.clients, classes=tuple(classes))
