"""Run a program, and end it and all that it started as soon as standard input closes.

The command that starts this script holds the other end of that pipe, so nothing outlives the
command, even if it is killed outright.

Usage: supervisor.py FOLDER_TO_REMOVE SIGNS_OFF PROGRAM [ARG...]
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def _reap_orphans(child: int) -> None:
    """Adopted orphans that have ended would stay as zombies. `Popen` collects its own child."""
    peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while (ended := os.waitid(os.P_ALL, 0, peek)) and ended.si_pid != child:
        os.waitpid(ended.si_pid, 0)


def supervise(folder: str, signs_off: bool, command: list[str]) -> int:
    """Run the command until it ends or standard input closes, and return its exit status.

    Then kill all that it started, and delete `folder`.
    """
    if sys.platform == "linux":
        # Ray and Flower detach their children. This makes orphans ours, so that they can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    me, seen = psutil.Process(), set[psutil.Process]()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], 1)[0]:
            if sys.platform == "linux":
                _reap_orphans(child.pid)
            else:
                seen.update(me.children(recursive=True))
    finally:
        if signs_off and child.poll() is None:
            # A node that signs off can reconnect at once. One that is killed must be timed out.
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(8)
        elif signs_off and child.returncode < 0:
            # A node that was killed has left a process that signs off for it.
            psutil.wait_procs(me.children(), timeout=5)
        for _ in range(20):
            if not (alive := [p for p in {*seen, *me.children(recursive=True)} if p.is_running()]):
                break
            for process in alive:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(alive, timeout=1)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
    return child.returncode or 0


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1], bool(sys.argv[2]), sys.argv[3:]))
