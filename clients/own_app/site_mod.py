"""The mod that tells `Forgettable` which site a node is."""

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from clients.common.errors import InputError
from clients.own_app import audit_hook
from clients.own_app.mods import SECURE_AGGREGATION, has_secure_aggregation, mods_around
from clients.own_app.site_id import partition_count, site_id
from clients.protocol.own_app import HANDSHAKE, SiteReply, as_record, placeholder_arrays


def site_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer `Forgettable`'s handshake with the site's id. All other messages pass unchanged."""
    if HANDSHAKE not in message.content:
        return call_next(message, context)
    try:
        if has_secure_aggregation(mods_around(call_next)):
            raise InputError(SECURE_AGGREGATION)
        reply = SiteReply(
            site=site_id(context),
            has_audit_hook=bool(audit_hook.APPS),
            partitions=partition_count(context),
        )
    except InputError as error:
        reply = SiteReply(error=str(error))
    content = RecordDict({HANDSHAKE: as_record(reply), "fugas.arrays": placeholder_arrays(1)})
    return Message(content, reply_to=message)
