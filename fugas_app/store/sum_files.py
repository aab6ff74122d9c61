"""The clients' sums on disk: one file per contributor, beside a phase's checkpoint.

A round writes new files for its own clients, named by that round. They count once the checkpoint
of the round is written, and only then are the older files deleted. So a run that is killed at any
moment finds the sums that belong to its checkpoint. No other module opens these files.
"""

import math
import shutil
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.store.files import file_name, make_folder, write_whole
from fugas_app.store.tensors import read_arrays, read_facts, write_arrays
from strategies.core.contributions import START, Sum

SUMS = "sums"
CACHE_BYTES = 1 << 28
"""Sums up to this size in all stay in memory, so that each file is read only once."""


def _round_of(file: Path) -> int:
    return int(file.name.partition("-")[0])


class SumFiles(MutableMapping[str, Sum]):
    """The sums of one phase, as they stood after the round `reached`."""

    def __init__(self, phase: Path, reached: int, cached: bool = True) -> None:
        self.path, self._reached = phase / SUMS, reached
        self._room = CACHE_BYTES if cached else 0
        self._cache: dict[str, tuple[Sum, float]] = {}
        found = sorted(self.path.glob("[0-9]*-*.safetensors"), key=_round_of)
        with self._advising():
            facts = {file: read_facts(file) for file in found if _round_of(file) <= reached}
        latest = {entry["client"]: file for file, entry in facts.items()}
        self.files: dict[str, Path] = dict(sorted(latest.items()))
        # Scaling always writes the start's file anew, so that one has the present scale.
        self._log_scale: float = facts[latest[START]]["log-scale"] if START in latest else 0.0
        self.are_usable = not any(facts[file].get("format-2", True) for file in latest.values())
        """Format 2 left weight decay out of its sums, so they cannot be taken back."""

    @classmethod
    def begin(
        cls,
        phase: Path,
        inherited: "SumFiles | None",
        without: Collection[str] = (),
        cached: bool = True,
    ) -> "SumFiles":
        """Start a phase's record, from the sums of the model that the phase goes on from."""
        drop_sums(phase)
        sums = cls(phase, 0, cached)
        make_folder(sums.path)
        if inherited is not None:
            for client in sorted(inherited.keys() - set(without)):
                sums._write(client, inherited[client], 0)
        return sums

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            advice = f"Or delete {self.path}, to go on without the record."
            raise InputError(f"{error} {advice}") from None

    def _remember(self, client: str, value: Sum, log_scale: float) -> None:
        if client in self._cache or (len(self._cache) + 1) * value.vector.nbytes <= self._room:
            value.vector.flags.writeable = False
            self._cache[client] = value, log_scale

    def _write(self, client: str, value: Sum, number: int) -> None:
        name = "+start" if client == START else file_name(client)
        file = self.path / f"{number}-{name}.safetensors"
        facts = {"client": client, "loss": value.loss, "log-scale": self._log_scale}
        write_arrays(file, {"sum": value.vector}, facts | {"format-2": False})
        self.files[client] = file
        self._remember(client, value, self._log_scale)

    def scale(self, factor: float) -> None:
        """Multiply every sum, but write no file: each notes the scale at which it was written."""
        self._log_scale += math.log(factor)

    def commit(self, reached: int) -> None:
        """Delete the files that newer ones replace. Call it once this round's checkpoint stands."""
        self._reached = reached
        for file in set(self.path.iterdir()) - set(self.files.values()):
            file.unlink()

    def names(self) -> list[str]:
        """The names of the files, which a checkpoint notes so that a lost one is noticed."""
        return sorted(file.name for file in self.files.values())

    def copy_to(self, phase: Path) -> None:
        """Give another phase the same files."""
        for file in self.files.values():
            write_whole(phase / SUMS / file.name, file.read_bytes())

    def __getitem__(self, client: str) -> Sum:
        if client in self._cache:
            value, log_scale = self._cache[client]
        else:
            file = self.files[client]
            with self._advising():
                arrays, facts = read_arrays(file)
            value, log_scale = Sum(arrays["sum"], facts["loss"]), facts.get("log-scale", 0.0)
            self._remember(client, value, log_scale)
        if log_scale == self._log_scale:
            return value
        return Sum(math.exp(self._log_scale - log_scale) * value.vector, value.loss)

    def __setitem__(self, client: str, value: Sum) -> None:
        self._write(client, value, self._reached + 1)

    def __delitem__(self, client: str) -> None:
        raise TypeError("a sum cannot be deleted within a round. Set it to zero")

    def __contains__(self, client: object) -> bool:
        return client in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.files))

    def __len__(self) -> int:
        return len(self.files)


def damaged_sums(phase: Path) -> Iterator[str]:
    """Read every sum of a phase, and give a sentence for each file that is damaged."""
    for file in sorted(phase.glob(f"{SUMS}/[0-9]*.safetensors")):
        try:
            read_arrays(file)
        except InputError as error:
            yield str(error)


def phases_with_sums(out: Path) -> list[Path]:
    """The phases of a federation that hold sums, even half-deleted ones."""
    patterns = (f"{level}/{name}" for level in ("*", "*/*") for name in (SUMS, f".{SUMS}"))
    return sorted({folder.parent for pattern in patterns for folder in out.glob(pattern)})


def drop_sums(phase: Path) -> None:
    """Delete all sums of a phase."""
    if (phase / SUMS).exists():
        # Half a record would pass for a whole one, so it first loses its name.
        shutil.rmtree(phase / f".{SUMS}", ignore_errors=True)
        (phase / SUMS).rename(phase / f".{SUMS}")
    if (phase / f".{SUMS}").exists():
        shutil.rmtree(phase / f".{SUMS}")
