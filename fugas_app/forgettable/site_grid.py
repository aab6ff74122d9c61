"""The grid as a wrapped strategy sees it: each node is a known site, and none that has left."""

import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS
from flwr.serverapp import Grid

from clients.common.errors import InputError, cause_of, quoted
from clients.own_app.mods import SECURE_AGGREGATION
from clients.protocol.own_app import HANDSHAKE, SiteReply, json_in, placeholder_arrays

_FIRST_PATIENCE, _LATER_PATIENCE, _RETRY_AFTER = 600, 60, 300
"""Seconds. A node that failed the handshake is asked again now and then."""


def _refuse_secure_aggregation(replies: Iterable[Message]) -> None:
    # Flower's mod fails on a message without this record, before the site has trained.
    if any(
        reply.has_error() and RECORD_KEY_CONFIGS in str(reply.error.reason) for reply in replies
    ):
        raise InputError(f"{SECURE_AGGREGATION}.")


class SiteGrid(Grid):
    """Asks each new node which site it is, and hides those in `barred()` from the strategy."""

    def __init__(
        self, grid: Grid, barred: Callable[[], Collection[str]], warn: Callable[[str], None]
    ) -> None:
        self.whole, self._barred, self._warn = grid, barred, warn
        self.sites: dict[int, SiteReply] = {}
        """By node id."""
        self.handshake_types = ["evaluate", "train"]
        """A mod runs only for a type of message that the app handles. These are tried in turn."""
        self._failed_at: dict[int, float] = {}

    def _ask(self, nodes: Collection[int], kind: str, patience: float) -> dict[int, str]:
        """Shake hands by this type of message. Returns why each node that answered has failed."""
        content: dict[str, Any] = {HANDSHAKE: ConfigRecord(), "fugas.arrays": placeholder_arrays(0)}
        questions = [Message(RecordDict(content), node, kind) for node in nodes]
        replies = list(self.whole.send_and_receive(questions, timeout=patience))
        _refuse_secure_aggregation(replies)
        failed, answered = {}, dict[str, int]()
        for reply in replies:
            node = reply.metadata.src_node_id
            if reply.has_error() or HANDSHAKE not in reply.content:
                failed[node] = cause_of(reply.error.reason) if reply.has_error() else "no site id"
                continue
            found = SiteReply.model_validate_json(json_in(reply.content, HANDSHAKE))
            if found.error:
                raise InputError(f"node {node} cannot take part: {found.error}.")
            if answered.setdefault(found.site, node) != node:
                raise InputError(two_nodes_claim(found.site))
            self.sites[node] = found
        return failed

    def _shake_hands(self, nodes: Iterable[int]) -> None:
        now = time.monotonic()
        unknown = [node for node in nodes if node not in self.sites]
        due = [
            n for n in unknown if now - self._failed_at.get(n, now - _RETRY_AFTER) >= _RETRY_AFTER
        ]
        patience = _LATER_PATIENCE if self._failed_at.keys() >= set(due) else _FIRST_PATIENCE
        asked, reasons = due, dict[int, str]()
        for kind in self.handshake_types:
            if asked:
                reasons |= (failed := self._ask(asked, kind, patience))
                asked = list(failed)
        for node in (node for node in due if node not in self.sites):
            problem = (
                f"node {node} did not say which site it is ({reasons.get(node, 'no answer')}). "
                "Does its app have ClientApp(mods=[site_mod])?"
            )
            if not self.sites:
                raise InputError(problem)
            self._warn(f"{problem} It is left out for now.")
            self._failed_at[node] = time.monotonic()

    def connected(self) -> dict[int, str]:
        """Each connected node's site, including sites that have left."""
        self._shake_hands(nodes := list(self.whole.get_node_ids()))
        return {node: self.sites[node].site for node in nodes if node in self.sites}

    def site_of(self, message: Message) -> str:
        """The site that sent this reply."""
        return self.sites[message.metadata.src_node_id].site

    def _allowed(self, messages: Iterable[Message]) -> list[Message]:
        listed = list(messages)
        self._shake_hands({message.metadata.dst_node_id for message in listed})
        barred = self._barred()
        nodes = {node for node, found in self.sites.items() if found.site not in barred}
        return [message for message in listed if message.metadata.dst_node_id in nodes]

    def get_node_ids(self) -> list[int]:
        barred = self._barred()
        return [node for node, site in self.connected().items() if site not in barred]

    def get_nodes(self) -> list[Any]:
        visible = set(self.get_node_ids())
        return [node for node in self.whole.get_nodes() if node.node_id in visible]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        allowed = self._allowed(messages)
        replies = list(self.whole.send_and_receive(allowed, timeout=timeout)) if allowed else []
        _refuse_secure_aggregation(replies)
        return replies

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.whole.push_messages(self._allowed(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.whole.pull_messages(message_ids)

    def create_message(self, *arguments: Any, **keywords: Any) -> Message:
        return self.whole.create_message(*arguments, **keywords)

    def set_run(self, run: Any) -> None:
        self.whole.set_run(run)

    @property
    def run(self) -> Any:
        return self.whole.run


def two_nodes_claim(site: str) -> str:
    """The refusal of two nodes with one id, whose updates could not be told apart."""
    return f"two nodes claim to be site {quoted(site)}. Give each a client-id of its own."
