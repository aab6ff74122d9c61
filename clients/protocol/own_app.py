"""What `Forgettable` and the sites of a user's own Flower app say to each other."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.common import Code, GetPropertiesIns, GetPropertiesRes, Properties, Status
from flwr.compat.common import recorddict_compat as compat
from pydantic import BaseModel, Field

from clients.protocol.base_models import Instruction
from clients.protocol.instructions import Trace
from clients.protocol.people import Sighting

HANDSHAKE = "fugas.handshake"
"""The key of a `SiteOrder` and of its `SiteReply`. In both of Flower's APIs they travel in the
records of `get_properties`."""
PEOPLE = "fugas.people"
"""The config key of a `PeopleOrder`, in each message to a site that must leave someone out."""
AUDIT_ACTION = "fugas_audit"
"""The audit hook answers messages of the type "evaluate.fugas_audit"."""
AUDIT = "fugas.audit"
"""The record that holds an `AuditReply`."""


class PeopleOrder(Instruction):
    """The people whose rows a site must leave out."""

    barred: tuple[str, ...] = ()
    """Each is the JSON of a `Barred`."""
    shared_ids: bool = False
    trial: str | None = None
    """In a handshake: the content of a message to train, in Base64. The site handles it only to
    see its rows' ids, and sends no update."""


class SiteOrder(Instruction):
    """Asks a node which site it is, and tells it which `context.state` to work with.

    Each retraining has a state of its own, by a name. The training's is named "".
    """

    state: str = ""
    anew: bool = False
    """Whether that state is to be emptied."""
    drop: tuple[str, ...] = ()
    """The states that belong to no model any more. All others are set aside."""
    people: PeopleOrder | None = None
    """Asks for the site's key for ids and, with a trial, for its sightings."""


class SiteReply(Instruction):
    """A node's answer to the handshake. With `error` set, it cannot take part."""

    site: str = Field(default="", max_length=200)
    has_audit_hook: bool = False
    has_state: bool = False
    """Whether its `context.state` holds arrays, such as personal layers."""
    evaluates: bool = True
    """Whether it can answer a message to evaluate."""
    is_masked: bool = False
    """Whether it trains under secure aggregation."""
    is_noised: bool = False
    """Whether it trains under local differential privacy."""
    partitions: int | None = None
    """Its node config's `num-partitions`, if it is known by its `partition-id` alone."""
    id_key: str | None = None
    sightings: dict[str, Sighting] = {}
    people_problem: str | None = None
    """Why it cannot leave people out."""
    error: str | None = None


class AuditReply(Instruction):
    """What a site's audit hook found in one model."""

    trace: Trace | None = None
    """The tracer's reading. None if the site has canaries alone."""
    canaries: Trace | None = None
    loss: float | None = None
    """The mean loss on the samples that the site trains on."""


def handshake_content(said: SiteOrder | SiteReply) -> RecordDict:
    """Pack an order or its reply. Flower's LocalDpMod insists on an array that differs in them."""
    properties: Properties = {HANDSHAKE: said.model_dump_json()}
    if is_order := isinstance(said, SiteOrder):
        content = compat.getpropertiesins_to_recorddict(GetPropertiesIns(properties))
    else:
        answer = GetPropertiesRes(Status(Code.OK, ""), properties)
        content = compat.getpropertiesres_to_recorddict(answer)
    content["fugas.arrays"] = ArrayRecord([np.array([float(is_order)])])
    return content


def handshake_in(content: RecordDict) -> str | None:
    """Take out the JSON that `handshake_content` stored, if this is such a message."""
    return next(
        (str(r[HANDSHAKE]) for r in content.config_records.values() if HANDSHAKE in r), None
    )


def as_record(reply: BaseModel) -> ConfigRecord:
    """Put a reply into one of Flower's records."""
    return ConfigRecord({"json": reply.model_dump_json()})
