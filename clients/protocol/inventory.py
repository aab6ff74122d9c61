"""What a site reports about the data that requests cover."""

import hashlib
import re
from collections.abc import Collection, Iterable

from pydantic import NonNegativeInt

from clients.protocol.base_models import Instruction

MISSING = "fugas.missing"
"""Config key: the digest of the marks that the site could not find at the handshake."""
DATA_CHANGED = "its forgotten samples are not as they were at the handshake"
MOST_ON_ROLL = 4096


def missing_digest(marks: tuple[str, ...]) -> str:
    """Digest the marks that a site cannot find, to notice when its files change in a job."""
    return hashlib.sha256(" ".join(marks).encode()).hexdigest()[:16]


def share_in(entry: str) -> float | None:
    """Read a share of the samples, such as "30%". Return None if the entry is a file's name."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", entry)
    return float(found[1]) / 100 if found else None


class Inventory(Instruction):
    """A site's summary of its data, by which the server notices forgotten data that returns."""

    counts: dict[str, NonNegativeInt] = {}
    """The site's samples by class, including held-out and forgotten ones."""
    digest: str = ""
    """A digest of the training samples and their labels."""
    places: str = ""
    """A digest that changes whenever a sample's line or index may have."""
    ids: str = ""
    """Once a request goes by its id column: a key's name, and its ids' lowest keyed digests."""
    sketch: tuple[str, ...] = ()
    """A MinHash of the samples. Sites that hold the same data have the same sketch."""
    key: str = ""
    """Identifies the site key with which `missing`, `reissued` and `roll` were computed.

    These four fields are sent only once a request names samples of the site.
    """
    missing: tuple[str, ...] = ()
    """The marks of forgotten samples that the site cannot find."""
    reissued: NonNegativeInt = 0
    """How many ids of the missing samples now belong to other samples."""
    roll: str = ""
    """The lowest keyed digests of the samples' contents, which show whether a sample is new."""

    @property
    def size(self) -> int:
        """The number of the site's samples."""
        return sum(self.counts.values())

    def naming_only(self, classes: Collection[str]) -> "Inventory":
        """Count the samples of all other classes under an empty name, which no label has."""
        counts = {name: count for name, count in self.counts.items() if name in classes}
        rest = self.size - sum(counts.values())
        return self.model_copy(update={"counts": counts | ({"": rest} if rest else {})})

    def resembles(self, sketch: Iterable[str]) -> bool:
        """Tell whether another sketch is of much the same data. One equal band may be chance."""
        return len(set(self.sketch) & set(sketch)) > 1


class SampleList(Instruction):
    """A list of samples to forget, as its site has read it."""

    marks: tuple[str, ...] = ()
    """One keyed digest per listed sample, by which only the site can find it again."""
    absent: tuple[str, ...] = ()
    """Marks of the names that no sample has: typing mistakes, or samples already deleted."""
    digest: str = ""
    """A keyed digest of the listed names, which shows whether the list has changed."""
    doubt: str = ""
    """A sentence that gives the file and line of the first name that no sample has."""
    twins: NonNegativeInt = 0
    """How many listed rows have the same values as a row with another id."""
    named_by: str = ""
    """How the list names its samples, such as 'the column "id"'."""
    unstated_places: str = ""
    """If it goes by places, and does not say of which version of the data: a header that would."""
    count: NonNegativeInt = 0
    """How many samples it names, held-out ones included."""
    cautions: tuple[str, ...] = ()
    """Warnings that the list may not mean what its writer did. They quote no sample."""
    problem: str | None = None
    """If set, the list cannot be read, and this is why."""
