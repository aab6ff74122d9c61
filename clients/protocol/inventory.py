"""What a site reports about the data that requests cover."""

import hashlib
import re
from collections.abc import Iterable

from pydantic import NonNegativeInt

from clients.protocol.base_models import Instruction

MISSING = "fugas.missing"
"""Config key: the digest of the marks that the site could not find at the handshake."""
DATA_CHANGED = "its forgotten samples are not as they were at the handshake"
MOST_ON_ROLL = 4096


def missing_digest(marks: tuple[str, ...]) -> str:
    return hashlib.sha256(" ".join(marks).encode()).hexdigest()[:16]


def share_in(entry: str) -> float | None:
    """In place of a list's file, a request may name a share of the samples, such as "30%"."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", entry)
    return float(found[1]) / 100 if found else None


class Inventory(Instruction):
    counts: dict[str, NonNegativeInt] = {}
    """All of its samples by class: also the held-out ones, and those that are forgotten."""
    digest: str = ""
    """Of its training samples and their labels."""
    sketch: tuple[str, ...] = ()
    """Sites that hold the same data have the same sketch."""
    key: str = ""
    """The name of the key behind the next three. They are sent once a request names its samples."""
    missing: tuple[str, ...] = ()
    """The marks of forgotten samples that it cannot find."""
    reissued: NonNegativeInt = 0
    """How many of those ids it now has on other samples."""
    roll: str = ""
    """The lowest keyed digests of its samples' contents. They show whether any is new."""

    @property
    def size(self) -> int:
        return sum(self.counts.values())

    def resembles(self, sketch: Iterable[str]) -> bool:
        """One band in common could come from two rows that happen to be alike."""
        return len(set(self.sketch) & set(sketch)) > 1


class SampleList(Instruction):
    """A list of samples to forget, as its site has read it."""

    marks: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    """Marks of the names that no sample has: typing mistakes, or samples already deleted."""
    digest: str = ""
    """Keyed, of the names. It shows whether the list has been written anew."""
    doubt: str = ""
    """Where the first of those stands."""
    twins: NonNegativeInt = 0
    """Listed rows whose values a row with another id has too."""
    problem: str | None = None
    """If set, the list cannot be read."""
