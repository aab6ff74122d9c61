"""Let the workers of one simulation map a single decoded copy of the data."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from clients.data.samples import Array

SCRATCH = "FUGAS_SCRATCH"
"""Names a folder that lives as long as the run. Without it, each process keeps its own copy."""


def shared_arrays(
    how: str, files: Iterable[Path], decode: Callable[[], dict[str, Array]]
) -> dict[str, Array]:
    """What `decode` makes of these files, as they are now."""
    root = os.environ.get(SCRATCH)
    if not root or not os.path.isdir(root):
        return decode()
    states = ((file.absolute(), file.stat()) for file in files)
    # Unlike the time of modification, that of the last change cannot be set back.
    key = repr([how, *((file, s.st_ino, s.st_size, s.st_ctime_ns) for file, s in states)])
    folder = Path(root) / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            arrays = decode()
            draft = folder.with_suffix(".draft")
            try:
                draft.mkdir(exist_ok=True)
                for name, array in arrays.items():
                    np.save(draft / f"{name}.npy", array, allow_pickle=False)
                draft.rename(folder)
            except OSError:
                return arrays  # Sharing only saves memory, so a full disk need not stop the run.
    return {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in folder.iterdir()}
