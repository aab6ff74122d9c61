"""A SuperNode that starts each ClientApp by a fork, with Flower and torch already imported.

Usage: warm.py ARGUMENTS OF flower-supernode

This is the one file that reaches into Flower's internals. It runs as a script and imports no
package of the app, so every message runs its own bundle's code, and reads the data anew.
"""

import gc
import importlib
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

PRELOADED = (
    *("flwr.client", "flwr.clientapp", "flwr.compat.client", "flwr.supernode.cli"),
    *("torch", "torch.optim", "numpy.ma", "numpy.random", "safetensors.numpy", "PIL.ImageOps"),
    *("bs4", "filelock", "httpcore", "pydantic"),
)
QUICK, SLOW = 0.2, 2
"""Seconds between two looks for a message: just after the last one, and when idle."""
_EXECUTOR = "--as-executor"


def _fork_clientapp(command: list[str], **_: Any) -> None:
    from flwr.supernode.cli import flwr_clientapp

    if command[0] != "flwr-clientapp":
        raise ValueError(f"a node runs only ClientApps, not {command[0]}")
    if os.fork():
        return
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        sys.argv = command
        flwr_clientapp()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # The SuperNode learns the outcome from the reply.


def _reap(*_: Any) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def run_executor() -> None:
    """Run Flower's SuperExec, which starts the ClientApps, so that it forks each of them."""
    from flwr.supercore.cli import flower_superexec
    from flwr.supercore.superexec.executor import subprocess_executor

    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # Or each fork would copy the pages of all that its collector looks at.
    signal.signal(signal.SIGCHLD, _reap)
    forking = SimpleNamespace(Popen=_fork_clientapp, DEVNULL=subprocess.DEVNULL)
    vars(subprocess_executor)["subprocess"] = forking
    flower_superexec()


def run_node() -> None:
    """Run Flower's SuperNode, so that it polls more often and starts the forking executor."""
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli import flower_supernode

    last_busy = time.monotonic()

    def sleep(seconds: float) -> None:
        """Flower naps briefly while a ClientApp works, and for seconds when it has no message."""
        nonlocal last_busy
        if seconds < 1:
            time.sleep(seconds / 10)
            last_busy = time.monotonic()
        else:
            time.sleep(min(QUICK + (time.monotonic() - last_busy) / 4, SLOW))

    def start_executor(command: list[str]) -> None:
        subprocess.Popen([sys.executable, "-P", __file__, _EXECUTOR, *command[1:]])

    os.environ.setdefault("FLWR_SUPEREXEC_TASK_POLL_INTERVAL", str(QUICK))
    vars(start_client_internal).update(
        subprocess=SimpleNamespace(Popen=start_executor),
        time=SimpleNamespace(**vars(time) | {"sleep": sleep}),
    )
    flower_supernode()


if __name__ == "__main__":
    if _EXECUTOR in sys.argv:
        sys.argv.remove(_EXECUTOR)
        run_executor()
    else:
        run_node()
