"""Find out which clients are connected, and check that each is who it says."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from flwr.common import Code, GetPropertiesIns, GetPropertiesRes, Scalar, Status
from flwr.server.client_proxy import ClientProxy
from pydantic import ValidationError

from clients.common.errors import InputError, quoted
from clients.protocol.instructions import MOST_SAMPLES, PROFILE, Profile
from clients.protocol.run_setup import HANDSHAKE_REPLY, HandshakeReply
from fugas_app.errors import RunError
from fugas_app.federation.transport import Failure, Transport
from fugas_app.settings.name_checks import is_among
from fugas_app.store.manifest_entries import ClientRecord


class Member(ClientProxy):
    """A client as a strategy sees it. The round loop, not this proxy, carries its messages."""

    def __init__(
        self,
        handshake: HandshakeReply,
        node: int | None,
        partition: int | None = None,
        key: str = "",
    ) -> None:
        assert handshake.profile is not None
        self.handshake = handshake
        self.profile = handshake.profile
        self.client = handshake.profile.client
        self.node, self.partition, self.key = node, partition, key
        super().__init__(f"{self.client}@{node}")

    @classmethod
    def absent(cls, client: str, record: ClientRecord, reason: str) -> "Member":
        """Stand in for a known client that cannot take part. It counts against the quorum."""
        return cls(
            HandshakeReply(profile=Profile(client=client, keep=record.classes), error=reason), None
        )

    @property
    def connected(self) -> bool:
        """Whether a real or simulated node answered the handshake as this client."""
        return self.node is not None or self.partition is not None

    def get_properties(self, *_: Any, **__: Any) -> GetPropertiesRes:
        return GetPropertiesRes(Status(Code.OK, ""), {PROFILE: self.profile.model_dump_json()})

    def _unused(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("return instructions from configure_fit; the loop sends them")

    get_parameters = fit = evaluate = reconnect = _unused


def read_handshake(answer: GetPropertiesRes | Failure, who: str) -> HandshakeReply | Failure:
    """Parse a node's answer to the handshake. `who` names the node in an error."""
    if isinstance(answer, Failure):
        return answer
    try:
        handshake = HandshakeReply.model_validate_json(str(answer.properties.get(HANDSHAKE_REPLY)))
    except ValidationError:
        return Failure("its handshake is malformed")
    if handshake.profile is None:
        raise InputError(f"{who}: {handshake.error}")
    if (count := handshake.profile.count("all")) > MOST_SAMPLES:
        raise InputError(
            f"client {quoted(handshake.profile.client)} claims {count:,} samples, and the limit is "
            f"{MOST_SAMPLES:,}. Check that node, or stop it."
        )
    return handshake


def simulated_nodes(transport: Transport, wait: float) -> list[int]:
    """Wait for a simulation's nodes, and list them in the order in which Flower polls them."""
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline:
        nodes = list(transport.nodes())
        answers = transport.exchange([(node, GetPropertiesIns({})) for node in nodes], wait)
        places: list[Mapping[str, Scalar]] = [
            answer.properties for answer in answers if not isinstance(answer, Failure)
        ]
        if places and len(places) == len(nodes) == places[0]["num-partitions"]:
            return [
                n
                for _, n in sorted(
                    zip((int(p["partition-id"]) for p in places), nodes, strict=True)
                )
            ]
        time.sleep(0.1)
    raise RunError(f"the simulated nodes did not start within {wait:g} s. Raise federation.wait.")


@dataclass(frozen=True)
class Admission:
    """The clients that a run knows, and the rule that ties their ids to their nodes' keys."""

    known: Mapping[str, ClientRecord] = field(default_factory=dict)
    bind: bool = False
    rebind: Collection[str] = ()

    def owner_of(self, key: str | None) -> str | None:
        """Return the client whose id is bound to this node key, if there is one."""
        if not (key and self.bind) or self.rebind:
            return None
        return next((name for name, record in self.known.items() if record.node_key == key), None)

    def check(self, member: Member, others: Collection[Member]) -> None:
        """Refuse a node whose id is taken or bound to another key, or whose pool has changed."""
        client = member.client
        for other in others:
            if other.client == client:
                raise InputError(
                    f"nodes {other.node} and {member.node} both claim to be client "
                    f"{quoted(client)}. Give each its own client-id, or stop one."
                )
        record = self.known.get(client)
        if record and member.handshake.form and record.pool != member.handshake.pool:
            raise InputError(
                f"client {quoted(client)} is a share of a pooled data set, and that data or the "
                "number of clients has changed. The data would be split anew, and forgotten "
                "samples would return. Restore the data, or start a run with one source per client."
            )
        if not self.bind or is_among(client, self.rebind):
            return
        for name, record in self.known.items():
            if record.node_key and (name == client) != (record.node_key == member.key):
                fact = "another node's key" if name == client else f"this node, as {quoted(name)}"
                raise InputError(
                    f"node {member.node} claims to be client {quoted(client)}, but the run has "
                    f"bound an id to {fact}. Stop that node. If its key was replaced on purpose, "
                    "name the client in federation.rebind. Without node authentication, "
                    "set federation.bind-ids=false."
                )
