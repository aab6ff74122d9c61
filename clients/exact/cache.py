"""A site's cache of its samples' vectors. It is the site's data, and forgets what the site does."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from clients.common.errors import InputError
from clients.data.samples import Array
from clients.data.shared_cache import CACHE, cache_folder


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
        self._model = model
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

    def vectors(
        self, samples: Sequence[bytes], compute: Callable[[list[int]], Sequence[Array]]
    ) -> list[Array]:
        """Return the vectors of the samples with these digests. `compute` gets new ones' places."""
        query = "SELECT vector FROM vectors WHERE sample = ? AND model = ?"
        found = [self._base.execute(query, (sample, self._model)).fetchone() for sample in samples]
        if new := [place for place, row in enumerate(found) if row is None]:
            for place, vector in zip(new, compute(new), strict=True):
                found[place] = (vector.astype("<f4").tobytes(),)
            entries = [(samples[place], self._model, *found[place]) for place in new]
            self._base.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", entries)
            self._base.commit()
        return [np.frombuffer(row[0], "<f4") for row in found]

    def keep_only(self, samples: Iterable[bytes]) -> None:
        """Delete every other sample's vectors, whichever model they are from."""
        self._base.execute("CREATE TEMP TABLE kept (sample BLOB PRIMARY KEY)")
        self._base.executemany("INSERT OR IGNORE INTO kept VALUES (?)", zip(samples))
        self._base.execute("DELETE FROM vectors WHERE sample NOT IN (SELECT sample FROM kept)")
        self._base.execute("DROP TABLE kept")
        self._base.commit()

    def close(self) -> None:
        """Close the file."""
        self._base.close()
