"""The ClientApp."""

import sys

from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Scalar,
    Status,
)

from clients.node import NodeClient
from clients.protocol.packing import is_joined, joined, parted
from clients.protocol.run_setup import DEBUGGABLE, FAULT, SHADOW
from fugas_app.errors import explain_any
from fugas_app.offline import restore_home, shield_ray


class Unpacking(Client):
    """A client that splits arrays which come joined into one, and answers in the same form."""

    def __init__(self, client: Client, is_local: bool = False) -> None:
        self._client, self._is_local = client, is_local

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        if SHADOW in ins.config:
            return GetPropertiesRes(Status(Code.OK, ""), self._run_shadow(str(ins.config[SHADOW])))
        return self._client.get_properties(ins)

    def _run_shadow(self, order: str) -> dict[str, Scalar]:
        """A shadow reads and writes the files that the server names, so no real node runs one."""
        if not (self._is_local or ((ray := sys.modules.get("ray")) and ray.is_initialized())):
            return {FAULT: "this node is no simulation's worker"}
        from fugas_app.shadows.order import ShadowOrder
        from fugas_app.shadows.worker import Shadow

        try:
            Shadow(ShadowOrder.model_validate_json(order)).run()
        except Exception as error:
            return {FAULT: explain_any(error)[1]}
        return {}

    def fit(self, ins: FitIns) -> FitRes:
        result = self._client.fit(FitIns(parted(ins.parameters), ins.config))
        if is_joined(ins.parameters):
            result.parameters = joined(result.parameters)
        return result

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        return self._client.evaluate(EvaluateIns(parted(ins.parameters), ins.config))


def client_fn(context: Context) -> Client:
    """Build the Flower client that answers one message on this node."""
    restore_home()
    return Unpacking(NodeClient(context.node_config).to_client(), DEBUGGABLE in context.node_config)


app = ClientApp(client_fn=client_fn)

# A simulation imports this module just before it starts Ray, however the run was submitted.
shield_ray()
