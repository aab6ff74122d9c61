"""Run a site's SuperNode, with warm ClientApps and its data kept decoded."""

import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from clients.data.shared_cache import SCRATCH, drop_outdated
from fugas_app.launch.processes import Supervised, private_folder

LEAST_PAUSE = 5.0
"""Seconds between two looks at the data's files."""
_BUSY_SHARE = 0.005


@contextmanager
def following_the_files(scratch: Path) -> Iterator[None]:
    """While the block lasts, delete decoded data soon after its files change, even with no run."""
    ended = threading.Event()

    def follow() -> None:
        pause = LEAST_PAUSE
        while not ended.wait(pause):
            started = time.thread_time()
            drop_outdated(scratch)
            # A folder of images can have very many files to look at.
            pause = max(LEAST_PAUSE, (time.thread_time() - started) / _BUSY_SHARE)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def warm_node(
    arguments: Sequence[str],
    env: Mapping[str, str],
    log: Path | None,
    cwd: Path,
) -> Iterator[Supervised]:
    """Run a SuperNode while the block lasts. `arguments` are those of `flower-supernode`."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("warm.py")), *arguments]
    with private_folder() as scratch, following_the_files(scratch):
        env = {**env, SCRATCH: str(scratch)}
        with Supervised(command, env, log, cwd, scratch, private=True) as node:
            yield node
