"""The mod that tells `Forgettable` which site a node is."""

import sys

from flwr.app import Context, Message
from flwr.clientapp.mod import LocalDpMod
from flwr.clientapp.typing import ClientAppCallable

from clients.common.errors import InputError
from clients.own_app import audit_hook, mods
from clients.own_app.site_id import partition_count, site_id
from clients.own_app.site_state import only_the_apps, switch_state
from clients.protocol.own_app import (
    AUDIT_ACTION,
    PEOPLE,
    PeopleOrder,
    SiteOrder,
    SiteReply,
    handshake_content,
    handshake_in,
)

_MASKING = ("secagg_mod", "secaggplus_mod")


def _described(order: SiteOrder, message: Message, context: Context) -> SiteReply:
    app, on_people = mods.calling_app(), {}
    if order.people:
        from clients.own_app.kept_rows import look_up  # Late, as most sites never need its imports.

        on_people = look_up(order.people, context, message.metadata)
    training, evaluating = mods.mods_for(app, "train"), mods.mods_for(app, "evaluate")
    own = app._registered_funcs.keys() - {f"evaluate.{AUDIT_ACTION}"}
    has_handler = bool(app._call) or any(name.startswith("evaluate.") for name in own)
    return SiteReply(
        site=site_id(context),
        has_audit_hook=bool(audit_hook.APPS),
        has_state=bool(context.state.array_records),
        # That mod fails on a reply with no arrays, and its error never reaches the server.
        evaluates=has_handler and not any(isinstance(mod, LocalDpMod) for mod in evaluating),
        is_masked=any(getattr(m, "__name__", "") in _MASKING for m in training),
        is_noised=mods.has_local_dp(training) or "opacus" in sys.modules,
        partitions=partition_count(context),
        **on_people,
    )


def _handled(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    for config in message.content.config_records.values():
        if PEOPLE in config:
            from clients.own_app.kept_rows import filtering

            order = PeopleOrder.model_validate_json(str(config.pop(PEOPLE)))
            trains = message.metadata.message_type.startswith("train")
            with filtering(order, context, trains) as active:
                reply = call_next(message, context)
            if trains:
                active.require_used(reply)
            return reply
    return call_next(message, context)


def site_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer `Forgettable`'s handshake, in either of Flower's APIs. Other messages pass."""
    if said := handshake_in(message.content):
        switch_state(context.state, order := SiteOrder.model_validate_json(said))
    with only_the_apps(context.state):
        if not said:
            return _handled(message, context, call_next)
        try:
            reply = _described(order, message, context)
        except InputError as error:
            reply = SiteReply(error=str(error))
    return Message(handshake_content(reply), reply_to=message)
