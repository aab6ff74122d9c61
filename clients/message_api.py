"""Let a ClientApp in Flower's Message-API style obey FUGAS's strategies."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.client.mod import make_ffn
from flwr.clientapp import ClientApp

from clients.client import Config, UnlearningClient
from clients.common.errors import InputError
from clients.own_app.mods import (
    SECURE_AGGREGATION,
    handler_mods,
    has_local_dp,
    has_secure_aggregation,
    training_mods,
)
from clients.protocol.instructions import FIT, PROFILE, FitReport, Profile
from clients.protocol.message_records import ACTION, arrays_in, packed, values_in
from clients.protocol.own_app import placeholder_arrays


def _without_classes(properties: Config) -> Config:
    """Keep the number of samples, which any Flower client tells, but not how many of each class."""
    profile = Profile.model_validate_json(str(properties[PROFILE]))
    keep, forget = (
        {"all": n} if n else {} for n in (profile.count("keep"), profile.count("forget"))
    )
    return {PROFILE: Profile(client=profile.client, keep=keep, forget=forget).model_dump_json()}


def _without_loss(metrics: Config) -> Config:
    report = FitReport.model_validate_json(str(metrics[FIT]))
    return {FIT: report.model_copy(update={"loss": 0.0}).model_dump_json()}


def serve_unlearning(app: ClientApp, client_fn: Callable[[Context], UnlearningClient]) -> None:
    """Add the handlers that `strategies.MessageStrategy` talks to.

    They pass the same mods as the app's own handlers do, whether those come before or after.
    """

    def client_at(context: Context) -> UnlearningClient:
        if has_secure_aggregation(training_mods(app)):
            raise InputError(SECURE_AGGREGATION)
        return client_fn(context)

    def fit(message: Message, context: Context) -> Message:
        weights, config = arrays_in(message.content), values_in(message.content)
        arrays, count, metrics = client_at(context).fit(weights, config)
        if has_local_dp(training_mods(app)):  # The mod adds noise to the arrays alone.
            metrics = _without_loss(metrics)
        return Message(packed(metrics, arrays, count=count), reply_to=message)

    def evaluate(message: Message, context: Context) -> Message:
        weights, config = arrays_in(message.content), values_in(message.content)
        loss, count, metrics = client_at(context).evaluate(weights, config)
        return Message(packed(metrics, loss=loss, count=count), reply_to=message)

    @app.query(ACTION)
    def handshake(message: Message, context: Context) -> Message:
        properties = client_at(context).get_properties(values_in(message.content))
        if has_local_dp(training_mods(app)):
            properties = _without_classes(properties)
        content = packed(properties)
        content["arrays"] = placeholder_arrays(1)
        return Message(content, reply_to=message)

    @app.train(ACTION)
    def fit_within_mods(message: Message, context: Context) -> Message:
        return make_ffn(fit, handler_mods(app, "train"))(message, context)

    @app.evaluate(ACTION)
    def evaluate_within_mods(message: Message, context: Context) -> Message:
        return make_ffn(evaluate, handler_mods(app, "evaluate"))(message, context)
