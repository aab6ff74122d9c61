"""Let a ClientApp in Flower's Message-API style obey FUGAS's strategies."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from clients.client import UnlearningClient
from clients.protocol.message_records import ACTION, arrays_in, packed, values_in


def serve_unlearning(app: ClientApp, client_fn: Callable[[Context], UnlearningClient]) -> None:
    """Add the handlers that `strategies.MessageStrategy` talks to."""

    @app.query(ACTION)
    def handshake(message: Message, context: Context) -> Message:
        properties = client_fn(context).get_properties(values_in(message.content))
        return Message(packed(properties), reply_to=message)

    @app.train(ACTION)
    def fit(message: Message, context: Context) -> Message:
        weights, config = arrays_in(message.content), values_in(message.content)
        arrays, count, metrics = client_fn(context).fit(weights, config)
        return Message(packed(metrics, arrays, count=count), reply_to=message)

    @app.evaluate(ACTION)
    def evaluate(message: Message, context: Context) -> Message:
        weights, config = arrays_in(message.content), values_in(message.content)
        loss, count, metrics = client_fn(context).evaluate(weights, config)
        return Message(packed(metrics, loss=loss, count=count), reply_to=message)
