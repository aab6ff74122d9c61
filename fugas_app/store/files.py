"""Write files whole or not at all, read them with clear errors, and keep a folder to one writer."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pydantic_core
from filelock import FileLock, Timeout

from clients.common.errors import InputError
from fugas_app.systems import unsupported_system

T = TypeVar("T")

DRAFT = ".draft"
COMMAND_LOCK, WRITER_LOCK = ".command.lock", ".writer.lock"
JOB, LOG = ".job.json", "fugas.log"
RESTORE = "Restore it from a backup."


class DamageError(InputError):
    """A stored file is missing, or is not what was written."""


def make_folder(folder: Path) -> None:
    """Create a folder, and any that are missing above it, for their owner alone."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)


def make_private(folder: Path, but: str) -> None:
    """Close all in a folder to other users, since earlier releases and restores leave it open."""
    for path in folder.rglob("*"):
        with suppress(OSError):  # Not every file system has permissions.
            mode = path.lstat().st_mode
            if mode & 0o077 and not stat.S_ISLNK(mode) and path != folder / but:
                path.chmod(stat.S_IMODE(mode) & ~0o077)


def write_whole(path: Path, content: bytes | str, shared: bool = False) -> None:
    """Write a file so that a crash leaves either its old content or the new, never a part.

    Only its owner can read it. A file that is made to be `shared` follows the umask instead.
    """
    if shared:
        path.parent.mkdir(parents=True, exist_ok=True)
    make_folder(path.parent)
    draft = path.with_name(f".{path.name}{DRAFT}")
    try:
        draft.unlink(missing_ok=True)  # One that a killed command left would keep its permissions.
        with open(draft, "xb", opener=partial(os.open, mode=0o666 if shared else 0o600)) as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        # Without this, a power cut could keep a later file and lose this one.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None


def _encodable(value: Any) -> Any:
    if isinstance(value, str):  # A file's name or an argument may hold bytes that are no text.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return list(map(_encodable, value)) if isinstance(value, list | tuple) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """Encode a value as strict JSON, in which NaN and infinity become null."""
    return (
        pydantic_core.to_json(_encodable(value), indent=indent, inf_nan_mode="null").decode() + "\n"
    )


def read_stored(path: Path, parse: Callable[[Path], T], advice: str = RESTORE) -> T:
    """Parse a stored file.

    Any failure becomes a `DamageError` with the file's name and `advice`.
    """
    try:
        return parse(path)
    except InputError:
        raise
    except Exception as error:
        state = "damaged" if path.exists() else "missing"
        reason = str(error).split("\n")[0]
        raise DamageError(f"{path} is {state} ({reason}). {advice}") from None


def sha256_of(path: Path) -> str:
    """Hash a file's content, and return the digest in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_hash(path: Path, expected: str) -> None:
    """Raise a `DamageError` unless the file has the expected SHA-256."""

    def compare(path: Path) -> None:
        if sha256_of(path) != expected:
            raise ValueError(f"its SHA-256 should be {expected}")

    read_stored(path, compare)


def digest_of(*parts: Any) -> str:
    """Hash values that JSON can hold, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def file_name(text: str) -> str:
    """Turn text into a name that is safe on any file system, and differs for different texts."""
    safe = re.sub(r"[^a-z0-9.=@-]+", "_", text.lower()).strip("._-")[:60]
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return safe if safe == text else f"{safe}-{digest}"


@contextmanager
def locked(folder: Path, name: str, patience: float = 0) -> Iterator[None]:
    """Hold one of a folder's locks. The system releases it when the process dies."""
    if problem := unsupported_system():  # Whatever writes a run takes a lock first.
        raise InputError(problem)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(folder / name)
        lock.acquire(timeout=patience)
    except Timeout:
        raise InputError(
            f"another command is working in {folder}. Wait for it to end, or stop it "
            "(with `flwr stop`, if it runs on a SuperLink of your own)."
        ) from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path, name: str) -> bool:
    """Tell whether some process holds one of a folder's locks right now."""
    try:
        with FileLock(folder / name, timeout=0) if (folder / name).exists() else nullcontext():
            return False
    except OSError as error:  # Also in a folder that this user may only read.
        return isinstance(error, Timeout)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold both of a folder's locks, for a command that writes there without the ServerApp."""
    with locked(folder, COMMAND_LOCK), locked(folder, WRITER_LOCK, patience=3):
        yield
