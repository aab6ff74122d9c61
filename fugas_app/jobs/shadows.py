"""Hand a comparison's shadow trainings to the simulation's workers."""

from flwr.common import GetPropertiesIns

from clients.common.errors import InputError
from clients.protocol.run_setup import FAULT, SHADOW
from fugas_app.errors import RunError
from fugas_app.federation.members import Federation
from fugas_app.federation.transport import Failure
from fugas_app.settings.keys import Settings
from fugas_app.shadows.order import ShadowOrder

_WEEK = 7 * 24 * 3600
"""A shadow is a whole comparison, which `federation.timeout` is not meant for."""


def check_shadows(settings: Settings, federation: Federation) -> None:
    """Refuse shadows where they cannot run, before anything is trained."""
    if settings.audit.shadows and not federation.partitions:
        raise InputError(
            "audit.shadows needs a simulation, since a shadow reads every client's data."
        )


def run_shadows(federation: Federation, first: ShadowOrder, prefix: str) -> None:
    """Run each shadow that has work left. `first` is the order for shadow 0."""
    total, nodes = first.settings.audit.shadows, federation.pool
    orders = (first.model_copy(update={"shadow": number}) for number in range(total))
    due = [o for o in orders if o.is_due(o.folder.original) or any(o.due_methods())]
    federation.reporter.expect(len(due))
    for done in range(0, len(due), len(nodes)):
        wave = zip(nodes, due[done:], strict=False)
        calls = [(n, GetPropertiesIns({SHADOW: o.model_dump_json(by_alias=True)})) for n, o in wave]
        for answer in federation.transport.exchange(calls, _WEEK):
            if isinstance(answer, Failure):
                raise RunError(f"a shadow failed: {answer.reason}")
            if FAULT in answer.properties:
                raise RunError(f"a shadow failed: {answer.properties[FAULT]}")
        left = len(due) - done - len(calls)
        federation.reporter.advance(f"{prefix}shadow {total - left}/{total}", len(calls))
