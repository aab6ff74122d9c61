"""Recognise a forgotten sample, even after its site has edited its files.

A mark is a set of keyed digests of one sample. It has several parts, since an edit can change any
one of them. All parts depend on the site's key, so the server, which stores the marks, cannot test
them against a guess.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from clients.data.samples import Array, DictInputs, Samples, fingerprint
from clients.data.site_key import SiteKey

PROJECTIONS = 6
NEAR = 0.1
"""Two samples are alike if every projection differs by less than this share of its spread."""
_PROBES = 256


class Mark(NamedTuple):
    """The keyed digests by which a site finds a forgotten sample again."""

    id: str
    """The digest of the exact name. Empty if the name is only a place, such as a line number."""
    name: str
    """The digest of the name as `plain_name` spells it."""
    content: str
    """The digest of the input. Empty if the sample was already deleted, or has a duplicate."""
    projections: str
    """Encrypted projections of the content, which rounding and compression hardly move."""

    def __str__(self) -> str:
        return ".".join(self)


class Match(NamedTuple):
    """The samples that a mark points at."""

    places: list[int]
    """The samples to keep out."""
    certain: bool
    """Whether the marked sample is surely among them. An id alone may have been reissued."""


def plain_name(name: str) -> str:
    """Strip a name of what spreadsheets and converters change: case, zeros, an image's suffix."""
    name = re.sub(r"\.(png|jpe?g|bmp|gif|tiff?|webp|p[pg]m)$", "", name.strip().casefold())
    return re.sub(r"^\+?0*([0-9]+?)(?:[.,]0*)?$", r"\1", name)


def _places_by(keys: Iterable[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return places


class MarkFinder:
    """Makes marks for a set of samples, and finds the samples that a mark points at."""

    def __init__(self, samples: Samples, key: SiteKey | None, by_name: bool = True) -> None:
        self.samples, self._optional_key = samples, key
        self._names = samples.sample_names() if by_name else []
        self._matches: dict[str, Match] = {}
        self._by_name_projected: dict[str, Array] = {}

    @property
    def _key(self) -> SiteKey:
        assert self._optional_key is not None
        return self._optional_key

    def _keyed(self, kind: str, text: str) -> str:
        return b64encode(self._key.bytes_for(f"{kind} {text}", 9)).decode() if text else ""

    @cached_property
    def contents(self) -> list[str]:
        """The fingerprint of each sample's input."""
        return self.samples.contents()

    @cached_property
    def _by_id(self) -> dict[str, list[int]]:
        return _places_by(self._keyed("id", name) for name in self._names)

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        return _places_by(self._keyed("name", plain_name(name)) for name in self._names)

    @cached_property
    def _by_content(self) -> dict[str, list[int]]:
        return _places_by(self._keyed("content", content) for content in self.contents)

    @cached_property
    def _by_fingerprint(self) -> dict[str, list[int]]:
        """Format 1 stored one fingerprint without a key: of the name, or of the content."""
        names = (fingerprint(name.encode(errors="replace")) for name in self._names)
        return _places_by(names) | _places_by(self.contents)

    def _values(self, place: int) -> Array:
        values = self.samples.one(place)
        if isinstance(self.samples.source, DictInputs):  # Their lengths differ.
            return np.bincount(np.frombuffer(values.tobytes().lower(), np.uint8), minlength=256)
        values = np.nan_to_num(values.astype(np.float64))
        # In a table, one column of large numbers would drown the rest.
        return np.arcsinh(values) if values.ndim == 1 else values.ravel()

    @cached_property
    def _directions(self) -> Array:
        return self._key.normals(map(str, range(PROJECTIONS)), len(self._values(0)))

    def _projected(self, place: int) -> Array:
        return (self._directions @ self._values(place)).astype("<f4")

    @cached_property
    def _tolerance(self) -> Array:
        places = range(0, len(self.samples), 1 + len(self.samples) // _PROBES)
        return NEAR * np.std([self._projected(place) for place in places], axis=0)

    def _xor_cipher(self, content: bytes, nonce: bytes) -> bytes:
        pad = self._key.bytes_for(f"gist {nonce.hex()}", len(content))
        return bytes(a ^ b for a, b in zip(content, pad, strict=True))

    def _resembling(self, mark: Mark) -> list[int]:
        """Compare a mark with all samples of its name at once, since a person may have many."""
        if not (places := self._by_name.get(mark.name, [])):
            return []
        if mark.name not in self._by_name_projected:
            self._by_name_projected[mark.name] = np.stack(list(map(self._projected, places)))
        encrypted = b64decode(mark.projections)
        stored = np.frombuffer(self._xor_cipher(encrypted[6:], encrypted[:6]), "<f4")
        near = np.abs(self._by_name_projected[mark.name] - stored) <= self._tolerance
        return np.compress(near.all(axis=1), places).tolist()

    def mark(self, place: int, by_content: bool) -> Mark:
        """Make the mark of one sample. With `by_content`, the mark also matches exact copies."""
        nonce = self._key.bytes_for(f"nonce {self._names[place]} {self.contents[place]}", 6)
        projections = nonce + self._xor_cipher(self._projected(place).tobytes(), nonce)
        content = self._keyed("content", self.contents[place]) if by_content else ""
        return self.mark_of_name(self._names[place])._replace(
            content=content, projections=b64encode(projections).decode()
        )

    def mark_of_name(self, name: str) -> Mark:
        """Make a mark from a name alone, for a sample that the site does not hold."""
        exact = self._keyed("id", name) if self.samples.has_ids else ""
        return Mark(exact, self._keyed("name", plain_name(name)), "", "")

    def name_at(self, place: int) -> str:
        """Return one sample's name, which is empty for a table's row with no id."""
        return self._names[place]

    def rows_of(self, mark: str) -> Array:
        """Return the source rows of the samples that a stored mark points at."""
        return self.samples.rows[self.find(mark).places]

    def find(self, text: str) -> Match:
        """Find the samples that a stored mark points at."""
        if text not in self._matches:
            self._matches[text] = self._match(text)
        return self._matches[text]

    def _match(self, text: str) -> Match:
        if "." not in text:
            places = self._by_fingerprint.get(text, [])
            return Match(places, bool(places))
        mark = Mark(*text.split("."))
        same = self._by_content.get(mark.content, []) if mark.content else []
        named = self._by_name.get(mark.name, []) if mark.name else []
        if mark.projections:
            named = self._resembling(mark)
        elif not mark.id:
            named = []
        by_id = self._by_id.get(mark.id, []) if mark.id and self.samples.has_ids else []
        return Match([*same, *named, *by_id], bool(same or named))
