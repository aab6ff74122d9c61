"""What each client has added to a phase's model: a file per client, beside the checkpoint.

A round writes new files for its own clients, named by that round. They count once the checkpoint
of the round is written, and only then do their forerunners go. So a run that is killed at any
moment finds the sums that belong to its checkpoint.
"""

import shutil
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from clients.common.errors import InputError
from fugas_app.store.files import file_name, write_whole
from fugas_app.store.tensors import read_arrays, read_facts, write_arrays
from strategies.core.plan import Sum
from strategies.core.updates import Vector

SUMS = "sums"


def _round_of(file: Path) -> int:
    return int(file.name.partition("-")[0])


@contextmanager
def _or_do_without(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{error} Or delete {folder}, to go on without the record.") from None


class SumFolder(MutableMapping[str, Sum]):
    def __init__(self, phase: Path, reached: int, without: Collection[str] = ()) -> None:
        self.path, self._reached = phase / SUMS, reached
        found = sorted(self.path.glob("[0-9]*-*.safetensors"), key=_round_of)
        with _or_do_without(self.path):
            files = {read_facts(f)["client"]: f for f in found if _round_of(f) <= reached}
        self.files = {c: file for c, file in sorted(files.items()) if c not in without}

    @classmethod
    def begin(cls, phase: Path, inherited: "SumFolder | None") -> "SumFolder":
        drop_sums(phase)
        sums = cls(phase, 0)
        sums.path.mkdir(parents=True)
        for client, file in inherited.files.items() if inherited else ():
            sums.files[client] = sums._file(client, 0)
            write_whole(sums.files[client], file.read_bytes())
        return sums

    def _file(self, client: str, number: int) -> Path:
        return self.path / f"{number}-{file_name(client)}.safetensors"

    def commit(self, reached: int) -> None:
        """Call it when the checkpoint of this round stands."""
        self._reached = reached
        for file in set(self.path.iterdir()) - set(self.files.values()):
            file.unlink()

    def names(self) -> list[str]:
        return sorted(file.name for file in self.files.values())

    def total(self) -> Vector:
        return sum((entry.vector for entry in self.values()), np.zeros(1, np.float32))

    def spread(self, rest: Vector, counts: Mapping[str, int]) -> None:
        """Share out what is in the model but in nobody's sum.

        Left by itself, it could be worked out from the model and the sums, and after a request it
        is what the leaving client added.
        """
        shares = {client: counts.get(client, 0) for client in self}
        for client in filter(shares.get, shares):
            vector, loss = self[client]
            self[client] = Sum(vector + shares[client] / sum(shares.values()) * rest, loss)

    def __getitem__(self, client: str) -> Sum:
        file = self.files[client]
        with _or_do_without(self.path):
            arrays, facts = read_arrays(file)
        return Sum(arrays["sum"], facts["loss"])

    def __setitem__(self, client: str, value: Sum) -> None:
        file = self._file(client, self._reached + 1)
        write_arrays(file, {"sum": value.vector}, {"client": client, "loss": value.loss})
        self.files[client] = file

    def __delitem__(self, client: str) -> None:
        raise TypeError("a sum cannot be deleted within a round. Set it to zero")

    def __contains__(self, client: object) -> bool:
        return client in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.files))

    def __len__(self) -> int:
        return len(self.files)


def drop_sums(phase: Path) -> None:
    if (phase / SUMS).exists():
        # Half a record would pass for a whole one, so it first loses its name.
        shutil.rmtree(phase / f".{SUMS}", ignore_errors=True)
        (phase / SUMS).rename(phase / f".{SUMS}")
    if (phase / f".{SUMS}").exists():
        shutil.rmtree(phase / f".{SUMS}")
