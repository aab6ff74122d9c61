"""Test doubles for Flower's grid, which run the real ClientApp in this process."""

import random
from types import SimpleNamespace

from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import InMemoryGrid

from fugas_app.client_app import app


class DeployedGrid:
    """Nodes with their own configs and keys. `meddle` may raise, or replace a reply."""

    def __init__(self, node_configs, keys=None, meddle=None):
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        ids = random.Random().sample(range(10, 10**9), len(node_configs))
        self.configs = dict(zip(ids, node_configs, strict=True))
        self.keys = dict(zip(ids, keys or map(str, ids), strict=True))
        self.meddle = meddle or (lambda config, message, reply: reply)
        self.sent = []
        self._replies = {}

    def get_nodes(self):
        return [SimpleNamespace(node_id=n, public_key=self.keys[n].encode()) for n in self.configs]

    def push_messages(self, messages):
        for message in messages:
            name = message.metadata.__dict__["_message_id"] = str(len(self.sent))
            node = message.metadata.dst_node_id
            config = self.configs[node]
            self.sent.append((config, message.metadata.message_type))
            try:
                reply = app(message, Context(1, node, config, RecordDict(), {}))
                reply = self.meddle(config, message, reply)
            except Exception as error:
                reply = Message(Error(0, str(error)), reply_to=message)
            if reply is not None:
                self._replies[name] = reply
            yield name

    def pull_messages(self, message_ids):
        replies = [self._replies.pop(name) for name in message_ids if name in self._replies]
        random.Random().shuffle(replies)
        return replies


class SimulatedGrid(DeployedGrid, InMemoryGrid):
    def __init__(self, nodes, meddle=None):
        configs = [{"partition-id": i, "num-partitions": nodes} for i in range(nodes)]
        super().__init__(configs, meddle=meddle)
