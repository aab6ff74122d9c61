"""Messages over Flower's grid. The only module that knows Flower's compatibility layer."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import Message, MessageType
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetPropertiesIns,
    MessageTypeLegacy,
)
from flwr.common.constant import ErrorCode
from flwr.compat.common import recorddict_compat as compat
from flwr.serverapp import Grid
from flwr.superlink.grid import InMemoryGrid

from clients.common.errors import cause_of
from clients.protocol.packing import joined, parted
from clients.protocol.run_setup import FAULT
from fugas_app.errors import RunError

Question = FitIns | EvaluateIns | GetPropertiesIns
_SIMULATED_PAUSE = 0.02
_LOST_WORKER = re.compile(r"ray\.exceptions\.(Actor\w+|RayActor|OutOfMemory|\w+Died|WorkerCrashed)")


@dataclass(frozen=True)
class Failure:
    """Stands in for the answer of a client that failed, and says why."""

    reason: str
    final: bool = False
    """Whether asking again would only fail again, or wait as long again."""
    crashed: bool = False
    """Whether the node's ClientApp died, though the node itself is still there."""


def _message(node: int, question: Question, ttl: float) -> Message:
    if isinstance(question, FitIns):
        kind, content = MessageType.TRAIN, compat.fitins_to_recorddict(question, True)
    elif isinstance(question, EvaluateIns):
        kind, content = MessageType.EVALUATE, compat.evaluateins_to_recorddict(question, True)
    else:
        kind = MessageTypeLegacy.GET_PROPERTIES
        content = compat.getpropertiesins_to_recorddict(question)
    return Message(content, dst_node_id=node, message_type=kind, ttl=ttl)


class Transport:
    """Sends Flower's instructions to nodes over a grid, and collects their answers."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.simulated = isinstance(grid, InMemoryGrid)
        self.pause = getattr(grid, "pause", _SIMULATED_PAUSE if self.simulated else 0.3)

    def nodes(self) -> dict[int, str]:
        """Return the connected nodes, each with the SHA-256 of its public key."""
        nodes = self._grid.get_nodes()
        return {node.node_id: hashlib.sha256(node.public_key).hexdigest() for node in nodes}

    def exchange(self, questions: Sequence[tuple[int, Question]], timeout: float) -> list[Any]:
        """Send each question to its node. Returns, in order, each one's result or `Failure`."""
        answers: list[Any] = [Failure("Flower did not accept the message")] * len(questions)
        waiting = {}
        for index, (node, question) in enumerate(questions):
            if not (self.simulated or isinstance(question, GetPropertiesIns)):
                question = replace(question, parameters=joined(question.parameters))
            # One at a time, since Flower drops a refused message without saying which.
            for message_id in filter(
                None, self._grid.push_messages([_message(node, question, timeout)])
            ):
                waiting[message_id] = index
        sent = time.monotonic()
        while waiting and (waited := time.monotonic() - sent) < timeout:
            time.sleep(self.pause * self._patience(waited, len(waiting), len(questions)))
            for reply in self._grid.pull_messages(list(waiting)):
                if (slot := waiting.pop(reply.metadata.reply_to_message_id, None)) is not None:
                    answers[slot] = self._read(reply, questions[slot][1])
        late = f"it did not answer within {timeout:g} s. If its node has stalled, restart it"
        for index, answer in enumerate(answers):
            if index in waiting.values() or _expired(answer):
                answers[index] = Failure(late, final=True)
        return answers

    def _patience(self, waited: float, waiting: int, asked: int) -> float:
        """Return how many pauses to let pass before the next look for replies."""
        if not self.simulated:  # Each look is work for the SuperLink, so a long round gets fewer.
            return min(1 + waited / 2, 5)
        # Each look takes CPU time from the workers, and is in vain while tasks queue for a core.
        queued = waiting - (os.cpu_count() or 1)
        seconds_left = queued * waited / max(asked - waiting, 1)
        return min(max(min(seconds_left / 4, waited / 20) / _SIMULATED_PAUSE, 1), 10)

    def _read(self, reply: Message, question: Question) -> Any:
        if reply.has_error():
            reason = reply.error.reason or ""
            if self.simulated and _LOST_WORKER.search(reason):
                # Flower keeps giving work to a dead worker, so going on would drop sound clients.
                raise RunError(
                    "a Ray worker died. Give the same command again to resume, with fewer workers "
                    f"if memory ran out. Ray says: {cause_of(reason)}"
                )
            if reply.error.code == ErrorCode.NODE_UNAVAILABLE:
                return Failure("its node went offline before it answered")
            return Failure(
                cause_of(reason), crashed=reply.error.code == ErrorCode.CLIENT_APP_CRASHED
            )
        try:
            if isinstance(question, FitIns):
                result = compat.recorddict_to_fitres(reply.content, False)
                return self._unless_faulty(replace(result, parameters=parted(result.parameters)))
            if isinstance(question, EvaluateIns):
                return self._unless_faulty(compat.recorddict_to_evaluateres(reply.content))
            return compat.recorddict_to_getpropertiesres(reply.content)
        except (KeyError, TypeError, ValueError):
            return Failure("its reply is malformed")

    def _unless_faulty(self, result: FitRes | EvaluateRes) -> FitRes | EvaluateRes | Failure:
        if FAULT not in result.metrics:
            return result
        if self.simulated:  # All clients run the same code, so to go on would hide a bug.
            raise RunError(f"a client failed: {result.metrics[FAULT]!s}")
        return Failure(str(result.metrics[FAULT])[:10_000], final=True)


def _expired(answer: Any) -> bool:
    """A message's time to live starts when it is made, so it can end before our deadline."""
    return isinstance(answer, Failure) and "Message Unavailable" in answer.reason
