"""A site of `start_server`. Flower's `start_client` takes no mods, and never renews a client."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.compat.client.app import start_client_internal

from clients.common.errors import InputError
from clients.own_app.site_mod import site_mod

_BUILD_ANEW = "start_site needs a function that builds a new client and its model in each call."


def site_app(client_id: str, client_fn: Callable[[Context], Any]) -> ClientApp:
    """Keep one client for each `context.state`, so that a retraining begins with a new one."""
    built: dict[object, Any] = {}

    def named(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        context.node_config["client-id"] = str(client_id)
        return call_next(message, context)

    def client_for(context: Context) -> Any:
        key = context.state.setdefault("fugas.client", ConfigRecord({"key": uuid4().hex}))["key"]
        if key not in built:
            client = getattr(made := client_fn(context), "numpy_client", made)
            if any(client is earlier for earlier in built.values()):
                raise InputError(_BUILD_ANEW)
            built[key] = client
        return built[key].to_client()

    if not callable(client_fn):
        raise InputError(_BUILD_ANEW)
    return ClientApp(client_for, mods=[named, site_mod])


def start_site(client_id: str, client_fn: Callable[[Context], Any], **connection: Any) -> None:
    """Connect as `start_client` does, and with its keywords, such as `server_address`."""
    app = site_app(client_id, client_fn)
    start_client_internal(node_config={}, load_client_app_fn=lambda *_: app, **connection)
