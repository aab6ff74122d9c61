"""Before Retrain, take the inputs' centres and scales anew, so that no forgotten row sets them."""

from flwr.common import GetPropertiesIns

from clients.protocol.problems import REGRESSION
from clients.protocol.run_setup import RETAINED_MEANS, HandshakeReply
from fugas_app.federation.admission import read_handshake
from fugas_app.federation.features import rescaled
from fugas_app.federation.members import Federation
from fugas_app.rounds.initial_model import InitialModel
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import InputScale, LedgerRequest
from strategies import RETRAIN
from strategies.core.updates import Weights


def _can_rescale(manifest: Manifest, request: LedgerRequest) -> bool:
    """Imported weights bring their own scale, and a run of an earlier format keeps its numbers."""
    form = manifest.form
    has_numbers = any(feature.kind in ("number", "date") for feature in form.features)
    is_own = not (manifest.settings.weights or form.is_legacy)
    has_scale = bool(manifest.scaling or form.canary_levels or has_numbers)
    return request.method.name == RETRAIN and is_own and (has_scale or form.task == REGRESSION)


def retained_scale(
    federation: Federation, manifest: Manifest, request: LedgerRequest
) -> InputScale | None:
    """Ask the sites for the scale of what they retain, or return None if the run's scale stays."""
    if not _can_rescale(manifest, request):
        return None
    asked = [m for _, m in sorted(federation.members.items()) if m.connected and m.profile.keep]
    answers = federation.ask([(m, GetPropertiesIns({RETAINED_MEANS: True})) for m in asked])
    replies = map(read_handshake, answers, (member.client for member in asked))
    told = [reply for reply in replies if isinstance(reply, HandshakeReply) and not reply.error]
    if not told:
        return None
    form, scaling = rescaled(manifest.form, told)
    return InputScale(form=form, scaling=scaling if manifest.scaling else [])


def with_scale_of(start: InitialModel, stored: Weights) -> Weights:
    """Return the `stored` first weights, with `start`'s centres and scales in place of theirs."""
    arrays = zip(start.card.layers, start.weights, stored, strict=True)
    return [now if name in start.scale_layers else first for name, now, first in arrays]
