"""Flower's SuperNode, changed to answer quickly and to survive the death of its processes.

Usage: warm.py ARGUMENTS OF flower-supernode

This script and warm_executor.py are the only files that reach into a SuperNode's internals.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import ERROR
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.fleet_pb2 import DeactivateNodeRequest
from flwr.supercore import log
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supernode import fleet_http_connection as fleet
from flwr.supernode import start_client_internal as node_loop
from flwr.supernode.cli import flower_supernode
from flwr.supernode.cli.flower_supernode import _parse_supernode_lifespan_config

QUICK, SLOW = 0.2, 2
"""Seconds between two looks for a message: just after the last one, and when idle."""
MOST_RESTARTS = 5
"""A node whose executor dies more often than this with no answer in between gives up."""


def _ending(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps for lack of memory"
    return f"was killed ({signal.strsignal(-code)})" if code < 0 else "ended without a reply"


class Executor:
    """The process that forks the ClientApps. It is started again whenever it dies."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._command: list[str] = []
        self._reports, self._reports_end = os.pipe()
        os.set_blocking(self._reports, False)
        self._wakings, self._wakings_end = os.pipe()
        self.restarts = 0

    def start(self, command: list[str]) -> None:
        """Start it with the arguments that Flower would give to `flower-superexec`."""
        self._command = command
        script = [sys.executable, "-P", str(Path(__file__).with_name("warm_executor.py"))]
        self._process = subprocess.Popen(
            [*script, str(self._reports_end), *command[1:]],
            stdin=self._wakings,
            pass_fds=[self._reports_end],
            process_group=0,
        )

    def wake(self) -> None:
        """Tell it that a task waits."""
        if self._process is not None:  # With --isolation process, the user starts Flower's own.
            os.write(self._wakings_end, b"!")

    def restart_if_dead(self) -> str | None:
        """If it has died, log why, start a new one, and return that cause."""
        if self._process is None or (code := self._process.poll()) is None:
            return None
        with suppress(ProcessLookupError):  # Nobody would report the end of its last ClientApp.
            os.killpg(self._process.pid, signal.SIGKILL)
        ending = _ending(code) if code < 0 else f"exited with status {code}"
        cause = f"the node's executor {ending}"
        self.restarts += 1
        if self.restarts > MOST_RESTARTS:
            raise RuntimeError(f"{cause}, and has been restarted {MOST_RESTARTS} times in vain.")
        log(ERROR, "fugas: %s. A new one is starting.", cause)
        self.start(self._command)
        return cause

    def ending_of(self, task_id: int) -> str | None:
        """Say how this task's ClientApp has ended, if that has been reported since last asked."""
        try:
            lines = os.read(self._reports, 1 << 16).splitlines()
        except BlockingIOError:
            return None
        codes = {int(task): int(code) for task, code in map(bytes.split, lines)}
        return f"the ClientApp {_ending(codes[task_id])}" if task_id in codes else None


def _stored_messages(state: Any, replies: bool) -> list[Message]:
    """Flower's own way to read a node's messages would mark them as delivered."""
    with state.lock_msg_store:
        messages = [entry.message for entry in state.msg_store.values()]
    return [m for m in messages if bool(m.metadata.reply_to_message_id) == replies]


def _has_whole_reply(state: Any) -> bool:
    """A ClientApp hands over its reply array by array, and can die halfway."""
    store = state.object_store
    names = [reply.metadata.message_id for reply in _stored_messages(state, replies=True)]
    with store.lock_store:
        trees = [store.get_object_tree(name) for name in names if name in store]
        return any(all(store.get(part.object_id) for part in iterate_object_tree(t)) for t in trees)


def _reply_with_error(state: Any, cause: str) -> None:
    """Answer the message in hand with an error, in place of anything that was begun."""
    for reply in _stored_messages(state, replies=True):
        state.delete_messages(message_ids=[reply.metadata.message_id])
        state.object_store.delete(reply.metadata.message_id)
    for message in _stored_messages(state, replies=False):
        log(ERROR, "fugas: %s. The server is told, and may send the message again.", cause)
        state.object_store.delete(message.metadata.message_id)
        state.record_message_processing_start(message.metadata.message_id)
        state.record_message_processing_end(message.metadata.message_id)
        error = Message(Error(ErrorCode.CLIENT_APP_CRASHED, cause), reply_to=message)
        node_loop._insert_message(error, state, state.object_store)


def await_reply(state: Any, executor: Executor) -> None:
    """Wait for a whole reply to the message in hand. Flower itself would wait for ever."""
    newest = state.get_tasks(order_by="pending_at", ascending=False, limit=1)
    task_id = newest[0].task_id if newest else 0
    executor.wake()
    while not _has_whole_reply(state):
        if cause := executor.restart_if_dead() or executor.ending_of(task_id):
            state.finish_task(task_id, SubStatus.FAILED, cause)
            if not _has_whole_reply(state):
                _reply_with_error(state, cause)
            return
        time.sleep(0.05)
    executor.restarts = 0


def _sign_off(node_id: int, unregistered_keys: Any) -> None:
    config = _parse_supernode_lifespan_config()
    flower = vars(fleet)
    interceptors = [
        flower["RuntimeVersionHttpInterceptor"](component_name="SuperNode"),
        flower["NodeAuthHttpInterceptor"](*(config.authentication_keys or unregistered_keys)),
    ]
    with flower["FleetHttpClient"].from_server_address(
        config.server_address, config.insecure, config.root_certificates, interceptors=interceptors
    ) as client:
        client.DeactivateNode(DeactivateNodeRequest(node_id=node_id))


def sign_off_if_killed() -> None:
    """Leave a process behind that tells the SuperLink at once if this one is killed.

    The SuperLink would otherwise wait a minute for heartbeats, and refuse the node's key meanwhile.
    Call it before any thread starts, since it forks.
    """
    keys, connect = vars(fleet)["generate_key_pairs"](), fleet.http_request_response
    listening, telling = os.pipe()
    if not os.fork():
        try:
            os.close(telling)
            with open(listening) as pipe:
                said = pipe.read().split()
            if said and said[-1] != "left":
                log(ERROR, "fugas: the SuperNode has died. The SuperLink is told.")
                _sign_off(int(said[-1]), keys)
        finally:
            os._exit(0)
    os.close(listening)

    @contextmanager
    def connect_and_tell(*arguments: Any) -> Iterator[Any]:
        with connect(*arguments) as connection:
            os.write(telling, f"{connection[0]}\n".encode())
            try:
                yield connection
            finally:
                os.write(telling, b"left\n")

    vars(fleet)["generate_key_pairs"] = lambda: keys
    vars(node_loop)["http_request_response"] = connect_and_tell


def main() -> None:
    """Run the SuperNode with the forking executor, and with shorter pauses."""
    sign_off_if_killed()
    executor, push_messages = Executor(), node_loop._push_messages
    last_busy = time.monotonic()

    def wait_and_push(state: Any, **how: Any) -> None:
        nonlocal last_busy
        await_reply(state, executor)
        push_messages(state=state, **how)
        last_busy = time.monotonic()

    def idle(_: float) -> None:
        time.sleep(min(QUICK + (time.monotonic() - last_busy) / 4, SLOW))
        executor.restart_if_dead()

    vars(node_loop).update(
        subprocess=SimpleNamespace(Popen=executor.start),
        time=SimpleNamespace(**vars(time) | {"sleep": idle}),
        _push_messages=wait_and_push,
    )
    flower_supernode()
    # It returns only after an error that it has logged, and its HTTP thread would live on.
    os._exit(1)


if __name__ == "__main__":
    main()
