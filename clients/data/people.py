"""Find the samples of the people who have asked to be forgotten."""

import unicodedata
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from clients.common.errors import InputError
from clients.data.sample_lists import spelling_key, without_fraction
from clients.data.samples import Array
from clients.data.site_key import SiteKey
from clients.protocol.people import Barred, Sighting

_UNSEEN = Sighting()


def _private_key(key: SiteKey) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(key.bytes_for("ids", 32))


def public_key(key: SiteKey) -> str:
    """Derive the key to which the server encrypts ids."""
    return b64encode(_private_key(key).public_key().public_bytes_raw()).decode()


def _tidy(person: str) -> str:
    return without_fraction(
        unicodedata.normalize("NFC", person).strip().replace("\\", "/").strip("/")
    )


def ids_of_file(path: str, has_classes: bool) -> set[str]:
    """List the ids that cover a file: "P-17" for "cat/P-17/1.png" and "cat/2024/P-17.png".

    Further down than the first folder below any class's, a bare number is a visit's or a year's.
    """
    parts = PurePosixPath(path).with_suffix("").parts[has_classes:]
    leading = ("/".join(parts[:end]) for end in range(1, len(parts)))
    return {path, *leading, *(part for part in parts if not part.isdecimal())}


class People:
    """Says which of a site's samples belong to the people in `barred`.

    `owners` pairs an id with the place of a sample that it covers, and `contents` lists a
    fingerprint of each sample. The first of `keys` is the site's own. The samples at the places
    `unnamed` could be anyone's, so they are left out too.
    """

    def __init__(
        self,
        owners: Iterable[tuple[str, int]],
        contents: Sequence[str],
        barred: Sequence[Barred],
        keys: Sequence[SiteKey],
        unnamed: Sequence[int] = (),
    ) -> None:
        self._contents, self.key, self.unnamed = contents, keys[0], unnamed
        self._asked = {request for part in barred for request in part.asked}
        self._sightings = {r: seen for part in barred for r, seen in part.sightings.items()}
        private = {public_key(key): _private_key(key) for key in keys}
        sealed = sorted(pair for part in barred for pair in part.ids.items())
        if any(person.key not in private for _, person in sealed):
            raise InputError(
                "it lacks the key with which a forgotten person's id is read. Restore the file "
                "that its id-key or tracer-key names, or else its user's fugas/site.key."
            )
        self._ids = {
            request: _tidy(person.opened(private[person.key])) for request, person in sealed
        }
        self._scope = {request: person.key for request, person in sealed}
        by_id = defaultdict(list)
        for person, place in owners:
            by_id[person].append(place)
        self._by_spelling: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for person, places in by_id.items():
            self._by_spelling[spelling_key(tidy := _tidy(person))][tidy] += places

    def _digest(self, text: str) -> str:
        return b64encode(self.key.bytes_for(f"person {text}", 6)).decode()

    def _spellings(self, request: str) -> dict[str, list[int]]:
        return self._by_spelling.get(spelling_key(self._ids[request]), {})

    def _is_spared(self, request: str, spelling: str) -> bool:
        others = self._sightings.get(request, _UNSEEN).look_alikes.split()
        return bool(others) and self._digest(spelling) in others

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        """By request. A spreadsheet may respell an id, so all spellings count but others'."""
        by_content = defaultdict(list)
        for place, content in enumerate(self._contents if self._sightings else ()):
            by_content[self._digest(content)].append(place)
        found: dict[str, list[int]] = {}
        for request in self._ids:
            spellings = self._spellings(request).items()
            own = (places for name, places in spellings if not self._is_spared(request, name))
            copies = self._sightings.get(request, _UNSEEN).contents.split()
            found[request] = [
                p for places in (*own, *map(by_content.__getitem__, copies)) for p in places
            ]
        return found

    def mask(self, requests: Iterable[str]) -> Array:
        """Mark the samples of the people whom these requests name."""
        mask = np.zeros(len(self._contents), bool)
        mask[[place for request in requests for place in self._places.get(request, ())]] = True
        return mask

    @cached_property
    def left_out(self) -> Array:
        """The mask of the samples that may not be used."""
        mask = self.mask(self._ids)
        mask[list(self.unnamed)] = True
        return mask

    def sightings(self, rivals_of: Callable[[set[str]], Mapping[str, str]]) -> dict[str, Sighting]:
        """Answer the server's questions, by request. `rivals_of` finds ids that are in doubt."""
        rivals = rivals_of({self._ids[request] for request in self._asked})
        counts, found = Counter(self._contents if self._asked else ()), {}
        earlier: dict[tuple[str, str], list[str]] = defaultdict(list)
        for request, person in self._ids.items():
            alike = earlier[self._scope[request], spelling_key(person)]
            if request in self._asked and person in rivals:
                found[request] = Sighting(rival=rivals[person])
            elif request in self._asked:
                found[request] = self._sighting(request, alike, counts.__getitem__)
            alike.append(request)
        return found

    def _sighting(self, request: str, earlier: list[str], count: Callable[[str], int]) -> Sighting:
        spellings, spelt = self._spellings(request), self._ids[request]
        # Two people can have the same values, so only those that nobody else has are noted.
        own = Counter(self._contents[place] for place in spellings.get(spelt, ()))
        same = (other for other in earlier if self._ids[other] == spelt)
        return Sighting(
            rows=own.total(),
            contents=" ".join(sorted(self._digest(c) for c, n in own.items() if count(c) == n)),
            look_alikes=" ".join(sorted(self._digest(name) for name in spellings if name != spelt)),
            same_as=next(same, None),
        )
