"""Where data is cached, and how a simulation's workers map a single decoded copy of it."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from clients.data.samples import Array

CACHE = "FUGAS_CACHE"
SCRATCH = "FUGAS_SCRATCH"
"""Names a folder that lives as long as the run. Without it, each process keeps its own copy."""
_SOURCES = "sources.json"


def cache_folder() -> Path:
    """Return the folder in which downloaded data sets, and sites' features, are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fugas"
    return Path(os.environ.get(CACHE) or default)


@contextmanager
def scratch_folder(folder: Path | None) -> Iterator[None]:
    """Let this process and its children share decoded data through `folder`."""
    before = os.environ.get(SCRATCH, "")
    os.environ[SCRATCH] = str(folder or "")
    try:
        yield
    finally:
        os.environ[SCRATCH] = before


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _states(paths: Iterable[Path]) -> list[list[str | int]]:
    # Unlike the time of modification, that of the last change cannot be set back.
    return [[str(path), (s := path.stat()).st_ino, s.st_size, s.st_ctime_ns] for path in paths]


def _sources(folder: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads((folder / _SOURCES).read_text())
    return None


def _is_outdated(folder: Path) -> bool:
    with suppress(OSError, TypeError):
        return bool((then := _sources(folder)) != _states(Path(path) for path, *_ in then))
    return True


def drop_outdated(root: Path) -> None:
    """Delete the decoded data whose files have changed or gone, and any that is half written."""
    for folder in root.glob("*-*/"):
        subject = folder.name.partition("-")[0]
        with suppress(OSError), FileLock(root / f"{subject}.lock"):
            if folder.suffix or _is_outdated(folder):
                shutil.rmtree(folder)


def shared_arrays(
    how: str, files: Iterable[Path], decode: Callable[[], dict[str, Array]]
) -> dict[str, Array]:
    """Return the result of `decode`, from the shared folder if the files have not changed.

    `how` must hold every setting on which the result depends.
    """
    root = os.environ.get(SCRATCH)
    if not root or not os.path.isdir(root):
        return decode()
    paths = [file.absolute() for file in files]
    states = _states(paths)
    subject = _digest(how, os.path.commonpath(paths) if paths else "")
    folder = Path(root) / f"{subject}-arrays"
    with FileLock(Path(root) / f"{subject}.lock"):
        if _sources(folder) != states:
            shutil.rmtree(folder, ignore_errors=True)  # It may hold what has been deleted.
            arrays = decode()
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir(0o700)
                (draft / _SOURCES).write_text(json.dumps(states))
                for name, array in arrays.items():
                    np.save(draft / f"{name}.npy", array, allow_pickle=False)
                draft.rename(folder)
            except OSError:
                shutil.rmtree(draft, ignore_errors=True)
                return arrays  # Sharing only saves memory, so a full disk need not stop the run.
        stored = folder.glob("*.npy")
        return {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in stored}
