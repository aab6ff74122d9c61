"""Let a site of a user's own app read its tracer in a model, from a loss per sample."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.client.mod import make_ffn
from flwr.clientapp import ClientApp

from clients.own_app.mods import handler_mods, has_local_dp, mods_for
from clients.protocol.instructions import Trace
from clients.protocol.own_app import AUDIT, AUDIT_ACTION, AuditReply, as_record

Losses = Callable[[Any], Any]
Hook = Callable[[ArrayRecord, Context], tuple[Any, Losses]]

APPS: WeakSet[ClientApp] = WeakSet()
"""The apps in this process that have a hook. The server asks no other, which would log an error."""
_UNDER_DP = "the site trains with local differential privacy, and a reading would have no noise"


def audit_hook(app: ClientApp) -> Callable[[Hook], Hook]:
    """Register the function with which a site audits a model.

    The function takes the model's `ArrayRecord` and the `Context`. It returns the site's
    `TracedDataset`, and a function that gives one loss per sample of a batch.
    """

    def register(hook: Hook) -> Hook:
        def read(message: Message, context: Context) -> Message:
            from clients.own_app.trace_reading import read_trace  # Late, as it imports torch.

            if has_local_dp(mods_for(app, "train")):
                reply = AuditReply(trace=Trace(problem=_UNDER_DP))
            else:
                reply = read_trace(lambda: hook(message.content.array_records["arrays"], context))
            return Message(RecordDict({AUDIT: as_record(reply)}), reply_to=message)

        @app.evaluate(AUDIT_ACTION)
        def answer(message: Message, context: Context) -> Message:
            return make_ffn(read, handler_mods(app, "evaluate"))(message, context)

        APPS.add(app)
        return hook

    return register
