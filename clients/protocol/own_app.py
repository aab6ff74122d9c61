"""What `Forgettable` and the sites of a user's own Flower app say to each other."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, Field

from clients.protocol.base_models import Instruction
from clients.protocol.instructions import Trace

HANDSHAKE = "fugas.handshake"
"""The record of a message that only asks a node which site it is, and of the answer."""
AUDIT_ACTION = "fugas_audit"
"""The audit hook answers messages of the type "evaluate.fugas_audit"."""
AUDIT = "fugas.audit"
"""The record that holds an `AuditReply`."""
_JSON = "json"


class SiteReply(Instruction):
    """A node's answer to the handshake. With `error` set, it cannot take part."""

    site: str = Field(default="", max_length=200)
    has_audit_hook: bool = False
    partitions: int | None = None
    """Its node config's `num-partitions`, if it is known by its `partition-id` alone."""
    error: str | None = None


class AuditReply(Instruction):
    """What a site's audit hook found in one model."""

    trace: Trace | None = None
    """The tracer's reading. None if the site has canaries alone."""
    canaries: Trace | None = None
    loss: float | None = None
    """The mean loss on the samples that the site trains on."""


def placeholder_arrays(value: float) -> ArrayRecord:
    """An array for a message that has no model, since Flower's LocalDpMod insists on one.

    A reply takes another `value` than its question, as that mod divides by their distance.
    """
    return ArrayRecord({"fugas.placeholder": Array(np.array([value]))})


def as_record(reply: BaseModel) -> ConfigRecord:
    """Put a reply into one of Flower's records."""
    return ConfigRecord({_JSON: reply.model_dump_json()})


def json_in(content: RecordDict, record: str) -> str:
    """Take out the JSON that `as_record` stored."""
    return str(content.config_records[record][_JSON])
