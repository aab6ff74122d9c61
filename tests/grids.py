"""Test doubles for Flower's grid, which run the real ClientApp in this process."""

import random

from flwr.app import Error, Message
from flwr.superlink.grid import InMemoryGrid

from fugas_app.launch.in_process import LocalNodes


class DeployedGrid(LocalNodes):
    """Nodes with their own configs and keys. `meddle` may raise, or replace a reply."""

    def __init__(self, node_configs, keys=None, meddle=None):
        ids = random.Random().sample(range(10, 10**9), len(node_configs))
        super().__init__(dict(zip(ids, node_configs, strict=True)))
        self.keys = dict(zip(ids, keys or map(str, ids), strict=True))
        self.meddle = meddle or (lambda config, message, reply: reply)
        self.sent = []

    def answer(self, message):
        config = self.configs[message.metadata.dst_node_id]
        self.sent.append((config, message.metadata.message_type))
        try:
            return self.meddle(config, message, super().answer(message))
        except Exception as error:
            return Message(Error(0, str(error)), reply_to=message)

    def pull_messages(self, message_ids):
        replies = super().pull_messages(message_ids)
        random.Random().shuffle(replies)
        return replies


class SimulatedGrid(DeployedGrid, InMemoryGrid):
    def __init__(self, nodes, meddle=None):
        configs = [{"partition-id": i, "num-partitions": nodes} for i in range(nodes)]
        super().__init__(configs, meddle=meddle)
