"""The ClientApp."""

from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp

from clients.node import NodeClient
from fugas_app.offline import restore_home, shield_ray


def client_fn(context: Context) -> Client:
    restore_home()
    return NodeClient(context.node_config).to_client()


app = ClientApp(client_fn=client_fn)

# A simulation imports this module just before it starts Ray, however the run was submitted.
shield_ray()
