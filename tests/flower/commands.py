"""Run the real `fugas` command, and watch its processes."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from fugas_app.offline import QUIET


def user_environment(**extra):
    """Without the variables that keep Flower quiet: the product has to set them itself."""
    quiet = {*QUIET, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "FUGAS_SCRATCH"}
    return {key: value for key, value in os.environ.items() if key not in quiet} | extra


class Command:
    def __init__(self, *arguments, sets=None, cwd=None, script=None, **env):
        settings = [f"--set={key}={value}" for key, value in (sets or {}).items()]
        program = [str(script)] if script else ["-m", "fugas_app"]
        command = [sys.executable, *program, *map(str, arguments), *settings]
        self.process = psutil.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
            env=user_environment(**env),
        )
        self.seen = set()

    def wait_until(self, condition, seconds=900):
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None and not condition():
                raise AssertionError(f"it ended early:\n{self.process.stdout.read()}")
            if time.monotonic() > deadline:
                self.process.kill()
                raise TimeoutError
            with suppress(psutil.Error):
                self.seen.update(self.process.children(recursive=True))
            time.sleep(0.1)

    def finish(self, status=0):
        """Wait for the command, check its status and that it left no process, return its output."""
        self.wait_until(lambda: self.process.poll() is not None)
        output = self.process.stdout.read()
        assert self.process.returncode == status, output
        # After SIGKILL the supervisors clean up on their own, which takes a moment.
        psutil.wait_procs(self.seen, timeout=15 if status < 0 else 0)
        assert not [p for p in self.seen if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        return output

    def descendant(self, word):
        children = self.process.children(recursive=True)
        return next(p for p in children if word in str(p.as_dict(["cmdline"])["cmdline"]))


def fugas(*arguments, status=0, **how):
    return Command(*arguments, **how).finish(status)
