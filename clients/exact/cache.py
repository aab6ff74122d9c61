"""A site's cache of its samples' vectors. It is the site's data, and forgets what the site does."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from clients.common.errors import InputError
from clients.data.samples import Array
from clients.data.shared_cache import CACHE, cache_folder

_WRITE_EVERY = 256


def cache_file(model: str, client: str) -> Path:
    """Return the file that caches one client's vectors from a model.

    It does not go by the data's path, or data that moves would leave a cache that nobody prunes.
    """
    name = hashlib.sha256(json.dumps([model, client]).encode()).hexdigest()[:32]
    return cache_folder() / "features" / f"{name}.sqlite"


def delete_cache(model: str, client: str) -> None:
    """Delete one client's cache, with any journal that a killed process has left beside it."""
    file = cache_file(model, client)
    for path in (file, file.with_name(f"{file.name}-journal")):
        path.unlink(missing_ok=True)


def delete_all_caches() -> list[Path]:
    """Delete the caches of all of this user's clients and models, and list their files."""
    files = sorted((cache_folder() / "features").glob("*.sqlite*"))
    for file in files:
        file.unlink(missing_ok=True)
    return files


class VectorCache:
    """Vectors by the digests of their model and their sample, in a private file."""

    def __init__(self, file: Path, model: str) -> None:
        self._model, self._unwritten = model, 0
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            file.touch(0o600)
            self._base = sqlite3.connect(file, timeout=600)
            self._base.execute("PRAGMA secure_delete = ON")  # Deleted rows are overwritten.
            self._base.execute(
                "CREATE TABLE IF NOT EXISTS vectors "
                "(sample BLOB, model TEXT, vector BLOB, PRIMARY KEY (sample, model))"
            )
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"cannot use the cache of features {file} ({error}). Delete it, or let {CACHE} "
                "name another folder."
            ) from None

    def vector(self, sample: bytes, compute: Callable[[], Array]) -> Array:
        """Return the vector of the sample with this digest, and compute it only if it is new."""
        query = "SELECT vector FROM vectors WHERE sample = ? AND model = ?"
        if found := self._base.execute(query, (sample, self._model)).fetchone():
            return np.frombuffer(found[0], "<f4")
        vector = compute().astype("<f4")
        entry = sample, self._model, vector.tobytes()
        self._base.execute("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", entry)
        self._unwritten += 1
        if self._unwritten % _WRITE_EVERY == 0:
            self._base.commit()
        return vector

    def keep_only(self, samples: Iterable[bytes]) -> None:
        """Delete every other sample's vectors, whichever model they are from."""
        self._base.execute("CREATE TEMP TABLE kept (sample BLOB PRIMARY KEY)")
        self._base.executemany("INSERT OR IGNORE INTO kept VALUES (?)", zip(samples))
        self._base.execute("DELETE FROM vectors WHERE sample NOT IN (SELECT sample FROM kept)")
        self._base.execute("DROP TABLE kept")
        self._base.commit()

    def close(self) -> None:
        """Write what is new, and close the file."""
        self._base.commit()
        self._base.close()
