"""The grid as a wrapped strategy sees it: each node is a known site, and none that has left."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from clients.common.errors import InputError, cause_of, natural_order, quoted
from clients.protocol.own_app import (
    PEOPLE,
    PeopleOrder,
    SiteOrder,
    SiteReply,
    handshake_content,
    handshake_in,
)

_FIRST_PATIENCE, _LATER_PATIENCE, _RETRY_AFTER = 600, 60, 300
"""Seconds. A node that failed the handshake is asked again now and then."""


def waited_for(condition: Callable[[], object], seconds: float) -> bool:
    """Wait until the condition holds, for at most this long. Tells whether it does."""
    deadline = time.monotonic() + seconds
    while not (holds := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.3)
    return holds


class SiteGrid(Grid):
    """Asks each new node which site it is, and hides those in `barred()` from the strategy."""

    def __init__(
        self,
        grid: Grid,
        barred: Callable[[], Collection[str]],
        warn: Callable[[str], None],
        timeout: float,
    ) -> None:
        self.whole, self._barred, self._warn, self._timeout = grid, barred, warn, timeout
        self.sites: dict[int, SiteReply] = {}
        """By node id."""
        self.handshake_types = ["evaluate", "train"]
        """A mod runs only for a type of message that the app handles. These are tried in turn."""
        self.order = SiteOrder()
        self.on_poll: Callable[[], None] = lambda: None
        """Called whenever the strategy looks for nodes."""
        self.people_for: Callable[[str], PeopleOrder | None] = lambda site: None
        self.sorts_replies = False
        """Sums of floats depend on their order, so a retraining takes the sites in turn."""
        self._told: dict[int, str] = {}
        """The nodes that have followed the order, and the type of message that reached each."""
        self._failed_at: dict[int, float] = {}
        self._last_trained: list[int] = []

    def exchange(self, messages: list[Message], timeout: float | None = None) -> list[Message]:
        """Send messages to any nodes. Each reply names the node that was asked."""
        if not messages:
            return []
        replies = list(self.whole.send_and_receive(messages, timeout=timeout or self._timeout))
        # The SuperLink answers for a node that is gone, and under its own id.
        asked = {m.metadata.message_id: m for m in messages if m.metadata.message_id}
        return [
            Message(reply.error, reply_to=question)
            if reply.has_error() and (question := asked.get(reply.metadata.reply_to_message_id))
            else reply
            for reply in replies
        ]

    def _ask(self, nodes: Collection[int], kind: str, patience: float) -> dict[int, str]:
        """Shake hands by this type of message. Returns why each node that answered has failed."""
        questions = [Message(handshake_content(self.order), node, kind) for node in nodes]
        failed, answered = {}, dict[str, int]()
        for reply in self.exchange(questions, min(patience, self._timeout)):
            node = reply.metadata.src_node_id
            if reply.has_error() or not (said := handshake_in(reply.content)):
                failed[node] = cause_of(reply.error.reason) if reply.has_error() else "no site id"
                continue
            found = SiteReply.model_validate_json(said)
            if found.is_masked and kind != "get_properties":
                found = SiteReply(error="Flower has secure aggregation only in its older API")
            if found.error:
                raise InputError(f"node {node} cannot take part: {found.error}.")
            if answered.setdefault(found.site, node) != node:
                raise InputError(two_nodes_claim(found.site))
            self.sites[node] = found
            self._told[node] = kind
        return failed

    def _shake_hands(self, nodes: Iterable[int]) -> None:
        now = time.monotonic()
        unknown = [node for node in nodes if node not in self._told]
        due = [
            n for n in unknown if now - self._failed_at.get(n, now - _RETRY_AFTER) >= _RETRY_AFTER
        ]
        patience = _LATER_PATIENCE if self._failed_at.keys() >= set(due) else _FIRST_PATIENCE
        asked, reasons = due, dict[int, str]()
        for kind in self.handshake_types:
            reasons |= (failed := self._ask(asked, kind, patience))
            asked = list(failed)
        for node in (node for node in due if node not in self._told):
            problem = (
                f"node {node} did not say which site it is ({reasons.get(node, 'no answer')}). "
                "Does its app have ClientApp(mods=[site_mod]), as the first mod? In place of "
                "start_client, call clients.start_site."
            )
            if not self.sites:
                raise InputError(problem)
            self._warn(f"{problem} It is left out for now.")
            self._failed_at[node] = time.monotonic()

    def tell(self, order: SiteOrder) -> None:
        """Give all nodes a new order. None takes part before it has followed that."""
        self.order, self._told = order, {}
        self.connected()

    def keeps_state(self) -> bool:
        """Whether the sites keep arrays in their state, by the last one that has trained."""
        self.order = self.order.model_copy(update={"anew": False})
        for node in self._last_trained:
            self._told.pop(node, None)
        self._shake_hands(self._last_trained)
        self._last_trained = []
        return any(found.has_state for found in self.sites.values())

    def connected(self) -> dict[int, str]:
        """Each connected node's site, including sites that have left."""
        self._shake_hands(nodes := list(self.whole.get_node_ids()))
        return {node: self.sites[node].site for node in nodes if node in self._told}

    def site_of(self, message: Message) -> str:
        """The site that sent this reply."""
        return self.sites[message.metadata.src_node_id].site

    def _allowed(self, messages: Iterable[Message]) -> list[Message]:
        listed = list(messages)
        self._shake_hands(nodes := {message.metadata.dst_node_id for message in listed})
        barred = self._barred()
        nodes = {node for node in nodes & self._told.keys() if self.sites[node].site not in barred}
        return [self._with_people(m) for m in listed if m.metadata.dst_node_id in nodes]

    def _with_people(self, message: Message) -> Message:
        """Each message says whom to leave out, since a node that restarts remembers nothing."""
        if order := self.people_for(self.sites[message.metadata.dst_node_id].site):
            content = RecordDict(dict(message.content))  # A strategy shares it among its messages.
            # In the app's own record, which is the one that Flower's older API and mods pass on.
            name, config = next(iter(content.config_records.items()), (PEOPLE, ConfigRecord()))
            content[name] = ConfigRecord({**config, PEOPLE: order.model_dump_json()})
            message.content = content
        return message

    def ask_about_people(self, orders: Mapping[int, PeopleOrder]) -> dict[str, SiteReply]:
        """Put a question to each of these nodes. Returns the sites' answers."""
        questions = [
            Message(handshake_content(self.order.model_copy(update={"people": order})), node, kind)
            for node, order in orders.items()
            for kind in [self._told[node]]
        ]
        return {
            self.site_of(reply): SiteReply(people_problem=cause_of(reply.error.reason))
            if reply.has_error()
            else SiteReply.model_validate_json(handshake_in(reply.content) or "")
            for reply in self.exchange(questions)
        }

    def get_node_ids(self) -> list[int]:
        connected, barred = self.connected(), self._barred()
        self.on_poll()
        return [node for node, site in connected.items() if site not in barred]

    def get_nodes(self) -> list[Any]:
        visible = set(self.get_node_ids())
        return [node for node in self.whole.get_nodes() if node.node_id in visible]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        replies = self.exchange(self._allowed(messages), timeout)
        if trained := [r for r in replies if r.metadata.message_type.startswith("train")]:
            self._last_trained = [trained[-1].metadata.src_node_id]
        if self.sorts_replies:
            replies.sort(key=lambda reply: natural_order(self.site_of(reply)))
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
