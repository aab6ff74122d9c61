"""A Flower grid whose nodes are one `ClientApp` in this process, for experiments and tests."""

import copy
import secrets
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.task_identity import TaskIdentity


class LocalGrid:
    """As in any new run, the nodes get new ids. An exception becomes an error reply."""

    run = SimpleNamespace(run_id=1)
    """The loops of Flower's older API read this."""

    def __init__(self, app: ClientApp, node_configs: Sequence[Mapping[str, Any]]) -> None:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        nodes = {secrets.randbits(60): dict(config) for config in node_configs}
        self.app = app
        self.contexts = {n: Context(1, n, config, RecordDict(), {}) for n, config in nodes.items()}

    @classmethod
    def of(cls, app: ClientApp, partitions: int) -> "LocalGrid":
        """Nodes that are known by their `partition-id`, as in a simulation."""
        configs = [{"partition-id": n, "num-partitions": partitions} for n in range(partitions)]
        return cls(app, configs)

    def get_node_ids(self) -> list[int]:
        """List the nodes, in the order of their configs."""
        return list(self.contexts)

    def answer(self, message: Message) -> Message | None:
        """Run the app on a copy of the message. None stands for a node that stays silent."""
        try:
            return self.app(copy.deepcopy(message), self.contexts[message.metadata.dst_node_id])
        except Exception as error:
            return Message(Error(0, f"{type(error)}:<'{error}'>"), reply_to=message)

    def send_and_receive(self, messages: Iterable[Message], **_: Any) -> list[Message]:
        """Answer the messages in the order of the nodes, so that a run repeats bit for bit."""
        order = {node: place for place, node in enumerate(self.contexts)}
        listed = sorted(messages, key=lambda message: order[message.metadata.dst_node_id])
        return [reply for reply in map(self.answer, listed) if reply is not None]
