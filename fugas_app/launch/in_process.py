"""A grid whose nodes are the ClientApp in this process: no Ray, and nothing to wait for."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import InMemoryGrid

from clients.common.errors import InputError
from clients.node import close_data
from clients.protocol.run_setup import DEBUGGABLE
from fugas_app.client_app import app


class LocalNodes:
    """The part of Flower's `Grid` that the transport uses."""

    pause = 0.0

    def __init__(self, configs: Mapping[int, dict[str, Any]]) -> None:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self.configs, self.keys = dict(configs), dict.fromkeys(configs, "")
        self._numbers, self._replies = count(), dict[str, Message | None]()

    def get_nodes(self) -> list[Any]:
        """List the nodes, each with its id and public key."""
        return [SimpleNamespace(node_id=n, public_key=self.keys[n].encode()) for n in self.configs]

    def answer(self, message: Message) -> Message | None:
        """Run the ClientApp on one message. A refusal becomes an error reply, as on a real node."""
        node = message.metadata.dst_node_id
        try:
            return app(message, Context(1, node, self.configs[node], RecordDict(), {}))
        except (InputError, OSError) as error:
            return Message(Error(0, str(error)), reply_to=message)

    def push_messages(self, messages: Iterable[Message]) -> Iterator[str]:
        """Answer each message at once, and yield the id under which its reply waits."""
        for message in messages:
            name = vars(message.metadata)["_message_id"] = str(next(self._numbers))
            self._replies[name] = self.answer(message)
            yield name

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Hand over the replies to these messages, each only once."""
        return list(filter(None, (self._replies.pop(name, None) for name in message_ids)))


class LocalSimulation(LocalNodes, InMemoryGrid):
    """One local node that plays every client. The transport takes it for a simulation."""

    def __init__(self) -> None:
        super().__init__({10: {"partition-id": 0, "num-partitions": 1, DEBUGGABLE: True}})


@contextmanager
def local_simulation() -> Iterator[LocalSimulation]:
    """Yield a grid for a run in this process.

    As in a Ray worker, torch gets one thread, since the number of threads changes the rounding.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield LocalSimulation()
    finally:
        torch.set_num_threads(threads)
        close_data()
