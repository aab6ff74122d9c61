"""Drive a strategy by hand, with clients whose replies a test dictates."""

from types import SimpleNamespace

import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager

from clients.protocol.instructions import FIT, PROFILE, FitOrder, FitReport, Profile


class Bench:
    def __init__(self, strategy, weights, counts, flags=None):
        self.strategy, self.weights, self.counts = strategy, weights, counts
        self.flags = flags or (True,) * len(weights)
        self.losses = {}
        self.manager, self.number, self.asked = SimpleClientManager(), 0, []
        for client, count in counts.items():
            part = "forget" if client in strategy.scope.request.clients else "keep"
            properties = {PROFILE: Profile(client=client, **{part: {"a": count}}).model_dump_json()}
            answer = SimpleNamespace(properties=properties)
            self.manager.register(
                SimpleNamespace(cid=client, get_properties=lambda *_, a=answer, **__: a)
            )

    def play(self, train, tamper=lambda client, result: result):
        """`train(client, task, arrays)` gives a client's new weights, or None if it fails."""
        self.number += 1
        parameters = ndarrays_to_parameters(self.weights)
        self.asked, results = [], []
        for proxy, fit in self.strategy.configure_fit(self.number, parameters, self.manager):
            order, arrays = (
                FitOrder.model_validate_json(fit.config[FIT]),
                parameters_to_ndarrays(fit.parameters),
            )
            self.asked.append(SimpleNamespace(client=proxy.cid, task=order.task, arrays=arrays))
            if (trained := train(proxy.cid, order.task, arrays[: len(self.weights)])) is not None:
                report = FitReport(
                    slot=order.slot,
                    loss=self.losses.get(proxy.cid, 0),
                    processed=1,
                    seconds=0,
                    trainable=self.flags,
                )
                sent, metrics = ndarrays_to_parameters(trained), {FIT: report.model_dump_json()}
                result = FitRes(Status(Code.OK, ""), sent, self.counts[proxy.cid], metrics)
                results.append((proxy, tamper(proxy.cid, result)))
        updated, self.metrics = self.strategy.aggregate_fit(self.number, results[::-1], [])
        self.weights = parameters_to_ndarrays(updated)
        return self.weights

    def step(self, **updates):
        """With one array, and these updates uₖ: the step g that the server takes."""
        before = self.weights[0]
        return (
            before
            - self.play(lambda client, _, arrays: [arrays[0] - np.array(updates[client], float)])[0]
        )
