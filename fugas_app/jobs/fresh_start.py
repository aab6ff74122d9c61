"""Give a retraining the classes, encoding and first weights of a run that never had the data."""

from pathlib import Path

from flwr.common import GetPropertiesIns

from clients.common.errors import InputError, natural_order, quoted
from clients.common.references import is_reference
from clients.data.tables.formats import column_name
from clients.protocol.instructions import derive_seed
from clients.protocol.run_setup import RETAINED_FORM, HandshakeReply
from clients.protocol.schema import Schema
from fugas_app.errors import RunError
from fugas_app.federation.admission import read_handshake
from fugas_app.federation.features import reencoded, rescaled
from fugas_app.federation.members import Federation
from fugas_app.federation.pretrained_classes import in_the_models_order
from fugas_app.rounds.initial_model import InitialModel, initial_model, parameter_shapes
from fugas_app.rounds.model_check import check_clients_model
from fugas_app.settings.keys import Settings
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest, RetainedForm
from fugas_app.store.phase import FROZEN, INITIAL
from fugas_app.store.tensors import read_facts, read_model, write_arrays

NO_SECOND_CLASS = "(none)"
"""A classifier needs two outputs, even if only one class stays."""


def _can_build_for(settings: Settings, then: Schema, now: Schema) -> bool:
    """A user's own model may have its numbers of inputs and outputs written into its code."""
    if not is_reference(settings.model) or (now.shape, now.outputs) == (then.shape, then.outputs):
        return True
    try:
        return parameter_shapes(settings, now) != parameter_shapes(settings, then)
    except InputError:
        return False


def _retained_classes(manifest: Manifest, held: set[str]) -> tuple[str, ...]:
    form, settings = manifest.form, manifest.settings
    if settings.data.classes or not form.has_classes:
        return form.classes
    target = manifest.trigger and manifest.trigger.target
    classes = tuple(name for name in form.classes if name in held or name == target)
    if new := held - set(classes):
        classes = tuple(sorted({*classes, *new}, key=natural_order))
    return in_the_models_order((*classes, NO_SECOND_CLASS)[: max(len(classes), 2)], settings)


def retained_form(federation: Federation, manifest: Manifest) -> RetainedForm:
    """Agree on the schema again, from what the sites say of the samples that they retain."""
    asked = [member for _, member in sorted(federation.members.items()) if member.profile.keep]
    answers = federation.ask([(m, GetPropertiesIns({RETAINED_FORM: True})) for m in asked])
    replies = list(map(read_handshake, answers, (member.client for member in asked)))
    told = [reply for reply in replies if isinstance(reply, HandshakeReply) and not reply.error]
    if not told:
        reason = getattr(replies[0], "reason", None) or getattr(replies[0], "error", "")
        raise RunError(f"no retained client answered (client {quoted(asked[0].client)}: {reason})")
    old, settings = manifest.form, manifest.settings
    form, scaling = rescaled(old, told)
    # A site that is away may need a class or an input that the others can do without.
    held = {name for reply in told if reply.form for name in reply.form.classes}
    is_whole = len(told) == len(asked)
    if is_whole:
        encoded = reencoded(old, told, set(map(column_name, settings.data.categories)))
        if is_whole := _can_build_for(settings, old, encoded[0]):
            form, scaling = encoded
        narrowed = form.model_copy(update={"classes": _retained_classes(manifest, held)})
        form = narrowed if _can_build_for(settings, form, narrowed) else form
    return RetainedForm(
        form=form,
        scaling=scaling if settings.model in ("auto", "mlp") else [],
        is_whole=is_whole and set(form.classes) <= {*held, NO_SECOND_CLASS},
        in_doubt=[reply.profile.client for reply in told if reply.cautions and reply.profile],
    )


def fresh_start(
    federation: Federation, out: Path, manifest: Manifest, request: LedgerRequest, current: Path
) -> InitialModel:
    """Draw the request's own first weights, or read them again, and tell the sites of its model.

    From the run's first weights, the first rounds with and without the data would differ by just
    what the data added. Frozen weights are stored again only if they differ from `current`'s.
    """
    assert request.scale is not None
    settings, form, seed = manifest.settings, request.scale.form, manifest.settings.seeds[0]
    first, frozen = out / request.folder / INITIAL, out / request.folder / FROZEN
    start = initial_model(
        settings,
        form,
        seed,
        request.scale.scaling,
        fingerprints=manifest.key_fingerprints(),
        like=first if first.exists() else None,
        simulated=federation.transport.simulated,
        redraw=derive_seed(seed, request.folder),
    )
    if not first.exists():
        if start.card.facts.get("frozen") not in (None, read_facts(current).get("frozen")):
            write_arrays(frozen, start.frozen, plain=True)
        start.card.write(first, start.weights)
    federation.setup = federation.setup.model_copy(update={"agreed": form})
    check_clients_model(federation, start, manifest.start_file(out, FROZEN, request), new=False)
    return start._replace(weights=read_model(first))
