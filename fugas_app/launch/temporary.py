"""Private temporary folders, which hold decoded data and so must not outlive their command."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fugas_app.store.files import is_locked, locked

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
