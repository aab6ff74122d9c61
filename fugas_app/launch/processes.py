"""Start and end child processes, and give them a private folder."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from clients.common.references import IMPORT_PATH
from fugas_app.errors import RunError
from fugas_app.offline import QUIET
from fugas_app.store.files import is_locked, locked

STARTUP_SECONDS = 120


def environment(**extra: str) -> dict[str, str]:
    """Build the environment for Flower's programs, with `extra` variables added.

    Flower starts its helpers by name, so this Python's scripts must come first on PATH.
    """
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    imports = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {
        IMPORT_PATH: os.getcwd(),
        **os.environ,
        **QUIET,
        "PATH": path,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in imports if entry),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1", "localhost"])),
        **extra,
    }


def free_port() -> int:
    """Ask the system for a loopback port that nothing listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Supervised:
    """A program that ends, with all its descendants, on `stop` or when this process dies."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        log: Path | None,
        cwd: Path,
        remove: Path | None = None,
        signs_off: bool = True,
        private: bool = False,
    ) -> None:
        """Without a `log` file, the program's output can be read from `process.stdout`.

        The folder `remove` goes with it. One that `signs_off` is asked to end before it is killed.
        Only this user can read the files that a `private` one creates.
        """
        self.log = log
        script = [sys.executable, "-P", str(Path(__file__).with_name("supervisor.py"))]
        output = (
            os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600) if log else subprocess.PIPE
        )
        self.process = subprocess.Popen(
            [*script, str(remove or ""), "signs-off" if signs_off else "", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
            umask=0o077 if private else -1,
            encoding="utf-8",
            errors="replace",
        )
        if log:
            os.close(output)

    @property
    def running(self) -> bool:
        """Whether the program has not ended yet."""
        return self.process.poll() is None

    def await_port(self, port: int, host: str = "127.0.0.1") -> None:
        """Wait until the program, a SuperLink, listens on its port. Raises if it never does."""
        deadline = time.monotonic() + STARTUP_SECONDS
        while self.running and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex((host, port)) == 0:
                    return
            time.sleep(0.1)
        tail = (
            self.log.read_text(errors="replace")[-1500:] if self.log and self.log.exists() else ""
        )
        raise RunError(f"Flower's SuperLink did not start. {tail}")

    def stop(self) -> None:
        """End the program and all that it started, and wait until they are gone."""
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.process.wait()

    def __enter__(self) -> "Supervised":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


_PREFIX, _LOCK = "fugas-", ".owner.lock"
_CLAIMED = ".claimed"
"""Marks a folder whose lock has been taken. One without it may be in use though it has no lock."""


def _parent() -> Path:
    # Ray keeps Unix sockets below it, and their paths are limited to about 100 bytes.
    return Path(tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp")


def delete_abandoned_folders() -> list[Path]:
    """Delete this user's temporary folders whose command was killed, and list them."""
    deleted = []
    for folder in sorted(_parent().glob(f"{_PREFIX}*")):
        with suppress(OSError):  # Another command may be deleting it too.
            is_own = not folder.is_symlink() and folder.stat().st_uid == os.getuid()
            if is_own and (folder / _CLAIMED).exists() and not is_locked(folder, _LOCK):
                shutil.rmtree(folder)
                deleted.append(folder)
    return deleted


@contextmanager
def private_folder() -> Iterator[Path]:
    """Yield a temporary folder with a short path, and delete it afterwards.

    If the process is killed first, the next one that needs such a folder deletes it.
    """
    made = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=_parent(), ignore_cleanup_errors=True)
    with made as name, locked(folder := Path(name), _LOCK):
        (folder / _CLAIMED).touch()
        delete_abandoned_folders()
        yield folder
