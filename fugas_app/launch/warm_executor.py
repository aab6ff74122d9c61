"""Flower's SuperExec, changed to start each ClientApp by a fork, with torch already imported.

Usage: warm_executor.py REPORT_FD ARGUMENTS OF flower-superexec

It runs as a script and imports no package of the app, so every message runs its own bundle's code,
and reads the data anew. When a ClientApp ends, the line "TASK_ID EXIT_CODE" goes to the SuperNode
through the pipe REPORT_FD. A byte on standard input says that a new task waits.
"""

import gc
import importlib
import os
import select
import subprocess
import sys
import time
import traceback
from types import SimpleNamespace
from typing import Any

from flwr.supercore.cli import flower_superexec
from flwr.supercore.superexec import run_superexec
from flwr.supercore.superexec.executor import LaunchResult, subprocess_executor
from flwr.supercore.superexec.executor.types import ExecutionSpec
from flwr.supernode.cli import flwr_clientapp

PRELOADED = (
    *("flwr.client", "flwr.clientapp", "flwr.compat.client"),
    *("torch", "torch.optim", "numpy.ma", "numpy.random", "safetensors.numpy", "PIL.ImageOps"),
    *("filelock", "httpcore", "pydantic"),
)
BUSY, IDLE = 0.2, 5
"""Seconds between two looks at the forks while any runs, and for a task that was not announced."""


class ForkingExecutor(subprocess_executor.SubprocessExecutor):
    """Forks where Flower would start a new Python, and reports how each fork has ended."""

    def __init__(self, reports: int) -> None:
        self._reports = reports
        self._launching = 0
        self._task_by_pid: dict[int, int] = {}
        forking = SimpleNamespace(Popen=self._fork, DEVNULL=subprocess.DEVNULL)
        vars(subprocess_executor)["subprocess"] = forking

    def launch(self, spec: ExecutionSpec) -> LaunchResult:
        self._launching = spec.task_id
        return super().launch(spec)

    def _fork(self, command: list[str], **_: Any) -> None:
        if command[0] != "flwr-clientapp":
            raise ValueError(f"a node runs only ClientApps, not {command[0]}")
        if pid := os.fork():
            self._task_by_pid[pid] = self._launching
            return
        try:
            # Or a privacy mod would draw the same noise for every message.
            sys.modules["numpy.random"].seed()
            sys.modules["torch"].default_generator.seed()
            sys.argv = command
            flwr_clientapp()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)  # The SuperNode learns the outcome from the reply, or from its absence.

    def reconcile(self) -> None:
        """Report the forks that have ended. Flower calls this before each look for a task."""
        for pid in list(self._task_by_pid):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                line = f"{self._task_by_pid.pop(pid)} {os.waitstatus_to_exitcode(status)}\n"
                os.write(self._reports, line.encode())

    def pause(self, _: float) -> None:
        """Sleep until there is a task. Asking for one all the time would cost an idle node dear."""
        woken = select.select([sys.stdin], [], [], BUSY if self._task_by_pid else IDLE)[0]
        if woken and not os.read(sys.stdin.fileno(), 4096):
            time.sleep(BUSY)  # The SuperNode is gone, and Flower is about to end this process.


def main() -> None:
    """Import what every ClientApp needs, and then serve the SuperNode's tasks."""
    executor = ForkingExecutor(int(sys.argv.pop(1)))
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # Or each fork would copy the pages of all that its collector looks at.
    vars(run_superexec).update(
        get_executor=lambda *_, **__: executor,
        time=SimpleNamespace(**vars(time) | {"sleep": executor.pause}),
    )
    flower_superexec()


if __name__ == "__main__":
    main()
