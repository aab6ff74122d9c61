"""The ClientApp."""

from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, GetPropertiesIns, GetPropertiesRes

from clients.node import NodeClient
from clients.protocol.packing import is_joined, joined, parted
from fugas_app.offline import restore_home, shield_ray


class Unpacking(Client):
    """A client that splits arrays which come joined into one, and answers in the same form."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        return self._client.get_properties(ins)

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
    return Unpacking(NodeClient(context.node_config).to_client())


app = ClientApp(client_fn=client_fn)

# A simulation imports this module just before it starts Ray, however the run was submitted.
shield_ray()
