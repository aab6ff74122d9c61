"""Match a round's replies to the tasks that were sent, and decide whether enough came back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.common import FitRes
from flwr.server.client_proxy import ClientProxy

from clients.common.errors import quoted
from clients.protocol.instructions import Part, Task
from strategies.core.errors import DivergedError, RoundError
from strategies.core.layout import Layout
from strategies.core.replies import NOT_FINITE, RejectedError, Reply, read_reply, report_of
from strategies.core.roster import Participant
from strategies.core.updates import RoundUpdates, Updates, Weights


class ClientError(RuntimeError):
    """An entry of Flower's `failures` that knows its client."""

    def __init__(self, client: str, reason: str) -> None:
        super().__init__(reason)
        self.client = client


@dataclass(frozen=True)
class SentTask:
    """A task that was sent. Its place in the round's list is its slot."""

    client: str
    member: Participant
    task: Task

    @property
    def part(self) -> Part:
        """The samples that the task is on."""
        return self.task.part


@dataclass(frozen=True)
class RoundReplies:
    """A round's usable replies, sorted into those of forgetting and of retained clients."""

    forgetting: list[Reply]
    retained: list[Reply]
    missing: dict[str, str]
    """For each retained client without a usable reply, the reason."""
    layout: Layout
    resized: frozenset[str] = frozenset()
    """The clients whose count of samples is no longer the handshake's."""

    def updates(self, current: Weights) -> RoundUpdates:
        """Turn the replies into updates, relative to the `current` global weights."""

        def rows(replies: list[Reply]) -> Updates:
            return Updates(
                self.layout.layers(current),
                [self.layout.layers(reply.arrays) for reply in replies],
                [reply.client for reply in replies],
                [reply.count for reply in replies],
            )

        losses = {reply.client: reply.report.loss for reply in self.retained}
        return RoundUpdates(rows(self.forgetting), rows(self.retained), losses=losses)

    def with_buffers(self, weights: Weights) -> Weights:
        """Replace the buffers in `weights`, such as BatchNorm's, by the retained clients' mean."""
        ends, counts = [r.arrays for r in self.retained], [r.count for r in self.retained]
        return self.layout.with_buffers(weights, ends, counts)


def sort_out(
    asked: Sequence[SentTask],
    results: Sequence[tuple[ClientProxy, FitRes]],
    failures: Sequence[object],
    current: Weights,
    layout: Layout,
    quorum: float,
) -> RoundReplies:
    """Check each reply against its task, and raise a `RoundError` if too few are usable.

    If `layout` is empty, it is learnt from the majority of the replies.
    """
    reasons = {f.client: str(f) for f in failures if isinstance(f, ClientError)}
    clients = {task.member.proxy.cid: task.client for task in asked}
    replies, resized = {}, set()
    for proxy, result in results:
        try:
            slot = report_of(result).slot
            if slot not in range(len(asked)) or asked[slot].client != clients[proxy.cid]:
                raise RejectedError("it answered a task that was not its own")
            task = asked[slot]
            if (count := task.member.profile.count(task.part)) != result.num_examples:
                resized.add(task.client)
            replies[slot] = read_reply(result, task.client, current, count)
        except RejectedError as rejection:
            reasons[clients[proxy.cid]] = str(rejection)
    if replies and not layout.flags:
        flags = [replies[slot].report.trainable for slot in sorted(replies)]
        layout = Layout(max(dict.fromkeys(flags), key=flags.count))
    for slot in [s for s, reply in replies.items() if reply.report.trainable != layout.flags]:
        reasons[asked[slot].client] = "it trains other layers than the federation does"
        del replies[slot]
    absent = [task for slot, task in enumerate(asked) if slot not in replies]
    missing = {task.client: reasons.get(task.client, "it did not answer") for task in absent}
    _require_quorum(asked, absent, missing, quorum)
    answered = [(asked[slot], replies[slot]) for slot in sorted(replies)]
    return RoundReplies(
        forgetting=[reply for task, reply in answered if task.part == "forget"],
        retained=[reply for task, reply in answered if task.part != "forget"],
        missing=missing,
        layout=layout,
        resized=frozenset(resized),
    )


def _require_quorum(
    asked: Sequence[SentTask], absent: Sequence[SentTask], missing: dict[str, str], quorum: float
) -> None:
    retained = sum(task.part != "forget" for task in asked)
    needed = max(math.ceil(quorum * retained - 1e-9), min(retained, 1))
    if culprits := [task.client for task in absent if task.part == "forget"]:
        problem = "a forgetting client failed"
    elif retained - len(absent) < needed:
        culprits = list(missing)
        problem = f"{retained - len(absent)} of {retained} clients answered, and {needed} must"
    else:
        return
    details = "; ".join(f"client {quoted(c)}: {missing[c]}" for c in dict.fromkeys(culprits[:5]))
    diverged = all(missing[client] == NOT_FINITE for client in culprits)
    raise (DivergedError if diverged else RoundError)(f"{problem} ({details})")
