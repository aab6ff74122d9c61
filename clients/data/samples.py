"""Labelled samples, held as a selection of rows from an array or from a stream."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.common.errors import InputError, natural_order, quoted, quoted_list
from clients.data.seeding import seed_everything
from clients.protocol.problems import NO_CLASS
from clients.protocol.schema import MOST_CLASSES

Array = NDArray[Any]

TEXT, PROMPT = "text", "prompt"
CONVERSATION = "\ufdd0"
"""The prompt of a sample whose text is a conversation in JSON. Unicode keeps it out of texts."""
_CHUNK = 1024


@dataclass(frozen=True)
class Stream:
    """Inputs that are read when a batch needs them, so that they need not fit in memory."""

    read: Callable[[int], Any]
    shape: tuple[int, ...]
    dataset: Any = None
    """The user's torch data set, if that is what is read."""

    def __getitem__(self, rows: Array) -> Array:
        items = [self.read(int(row)) for row in rows]
        for row, item in zip(rows, items, strict=True):
            if item.shape != self.shape[1:]:
                raise InputError(
                    f"sample {row} has the shape {item.shape}, but the first has "
                    f"{self.shape[1:]}. Resize all samples to one shape."
                )
        return np.stack(items)


@dataclass(frozen=True)
class DictInputs(Stream):
    """Inputs that no one array can hold. Each is a dict of fields: arrays of any length, or text.

    `shape` is that of the first field.
    """

    def __getitem__(self, rows: Array) -> Array:
        items = np.empty(len(rows), dtype=object)
        items[:] = [self.read(int(row)) for row in rows]
        return items


def texts(values: Sequence[str], prompts: Sequence[str] | None = None) -> DictInputs:
    """Wrap texts as the inputs of samples. A language model's have prompts, which may be empty."""

    def read(row: int) -> dict[str, str]:
        before = {} if prompts is None else {PROMPT: str(prompts[row])}
        return before | {TEXT: str(values[row])}

    return DictInputs(read, (len(values), 0))


@dataclass(frozen=True, eq=False)
class Samples:
    """A selection of labelled rows from an array or a stream.

    Selecting rows copies no inputs. Images are stored as height × width × channels.
    """

    source: Array | Stream
    rows: Array
    labels: Array
    classes: tuple[str, ...]
    names: Sequence[str] | Array | None = None
    """By source row: what a user calls each sample. By default, the row's number."""
    known_by_name: bool = False
    """Whether a name identifies a sample better than its content does."""
    has_ids: bool = False
    """Whether the names are the site's own, and not places that shift when a sample is deleted."""
    raw: Array | None = None
    """If `source` encodes a table: the values as they were read, which identify a row."""
    numbers: tuple[int, ...] = ()
    """If the classes are named by a data set's `classes`: each class's number in that list."""
    targets: Array | None = None
    """If the task has no classes: what is to be predicted, in the order of `labels`."""

    @classmethod
    def without_classes(
        cls, source: Array | Stream, targets: Array | None = None, **more: Any
    ) -> "Samples":
        """Select every row of a source. All get one label, under which they are counted."""
        count = source.shape[0]
        labels = np.zeros(count, np.int64)
        return cls(source, np.arange(count), labels, (NO_CLASS,), targets=targets, **more)

    @classmethod
    def of(
        cls,
        source: Array | Stream,
        labels: Sequence[Any] | Array,
        names: Sequence[str] | Array | None = None,
        *,
        known_by_name: bool = False,
        has_ids: bool = False,
    ) -> "Samples":
        """Select every row of a source, with the distinct labels as classes, in natural order."""
        distinct, inverse = np.unique(np.asarray(labels), return_inverse=True)
        if len(distinct) > MOST_CLASSES:
            raise InputError(
                f"the data has {len(distinct):,} different labels, and the limit is "
                f"{MOST_CLASSES:,}. A label must name a class."
            )
        texts = [label_text(label) for label in distinct.tolist()]
        classes = tuple(sorted(set(texts), key=natural_order))
        position = {name: index for index, name in enumerate(classes)}
        indices = np.array([position[text] for text in texts], dtype=np.int64)[inverse]
        return cls(source, np.arange(len(indices)), indices, classes, names, known_by_name, has_ids)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Array | slice) -> "Samples":
        targets = None if self.targets is None else self.targets[chosen]
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen], targets=targets)

    def joined(self, other: "Samples") -> "Samples":
        """Return these samples followed by others of the same source."""
        rows, labels = np.r_[self.rows, other.rows], np.r_[self.labels, other.labels]
        targets = None if self.targets is None else np.concatenate([self.targets, other.targets])
        return replace(self, rows=rows, labels=labels, targets=targets)

    @property
    def shape(self) -> tuple[int, ...]:
        """One sample's shape as a model gets it."""
        shape = self.source.shape[1:]
        return (shape[2], shape[0], shape[1]) if len(shape) == 3 else shape

    def inputs(self) -> Array:
        """Read the inputs of all these samples into one array."""
        return self.source[self.rows]

    def as_read(self) -> "Samples":
        """Return these samples with a table's values as they were before the encoding."""
        return self if self.raw is None else replace(self, source=self.raw, raw=None)

    def altered(self, alter: Callable[[Array, Array], Array]) -> "Samples":
        """Return these samples with the inputs `alter(inputs, places among these samples)`.

        A stream is altered as it is read, so it stays out of memory and its transforms stay random.
        """
        places = np.arange(len(self))

        def read(place: int) -> Array:
            return alter(self.source[self.rows[place : place + 1]], places[place : place + 1])[0]

        kind = DictInputs if isinstance(self.source, DictInputs) else Stream
        source: Array | Stream = kind(read, (len(self), *self.source.shape[1:]))
        if not isinstance(self.source, Stream):
            source = self.inputs()
            for low in range(0, len(self), _CHUNK):
                source[low : low + _CHUNK] = alter(
                    source[low : low + _CHUNK], places[low:][:_CHUNK]
                )
        return Samples(source, places, self.labels, self.classes, targets=self.targets)

    def counts(self) -> dict[str, int]:
        """Count the samples of each class that has any."""
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return {name: int(n) for name, n in zip(self.classes, counts, strict=True) if n}

    def sample_names(self) -> list[str]:
        """Return the name by which a request refers to each sample."""
        names, rows = self.names, self.rows.tolist()
        return list(map(str, rows if names is None else map(names.__getitem__, rows)))

    def _contents(self) -> Iterator[bytes]:
        if isinstance(self.source, Stream):
            return (self.one(place).tobytes() for place in range(len(self)))
        values = self.source if self.raw is None else self.raw
        chunks = (values[self.rows[low : low + _CHUNK]] for low in range(0, len(self), _CHUNK))
        as_rows = (chunk.reshape(len(chunk), -1).view(f"V{chunk[0].nbytes}") for chunk in chunks)
        return chain.from_iterable(rows.ravel().tolist() for rows in as_rows)

    def identities(self) -> bytes:
        """Return eight bytes per sample, which stay the same if others are deleted or moved."""
        if not self.known_by_name:
            return digests(self._contents())
        return digests(name.encode("utf-8", "replace") for name in self.sample_names())

    def holding_out(self, share: float) -> tuple["Samples", "Samples"]:
        """Split off a share by identity, so that no sample changes sides when others come or go."""
        held = np.frombuffer(self.identities(), ">u8") / 16**16 < share
        return self[~held], self[held]

    def fingerprints(self) -> list[str]:
        """Return each sample's identity as hexadecimal text."""
        return self.identities().hex(" ", 8).split()

    def contents(self) -> list[str]:
        """Return a fingerprint of each sample's input, whatever its name and label."""
        return digests(self._contents()).hex(" ", 8).split()

    def one(self, place: int) -> Array:
        """Read one input, the same at every reading. A dict of fields comes as its bytes."""
        self.make_repeatable()
        item = (self.source if self.raw is None else self.raw)[self.rows[place : place + 1]][0]
        if not isinstance(item, dict):
            return item
        fields = (
            v.encode(errors="replace") if isinstance(v, str) else v.tobytes() for v in item.values()
        )
        return np.frombuffer(b"".join(fields), np.uint8)

    @property
    def is_text(self) -> bool:
        """Whether the inputs are texts that have yet to be tokenized."""
        return isinstance(self.source, DictInputs) and self.source.dataset is None

    def make_repeatable(self) -> None:
        """Make the next read the same every time, even if the user's data set augments."""
        if isinstance(self.source, Stream) and self.source.dataset is not None:
            seed_everything(0)

    def _named_as_in(self, classes: Sequence[str]) -> "Samples":
        if self.numbers and set(classes).isdisjoint(self.classes):  # The run goes by numbers.
            return replace(self, classes=tuple(map(str, self.numbers)), numbers=())
        return self

    def labels_outside(self, classes: Sequence[str]) -> list[str]:
        """List the labels of these samples that `with_classes` would refuse."""
        own = self._named_as_in(classes).counts()
        return [name for name in own if name not in classes and len(spellings(name, classes)) != 1]

    def with_classes(self, classes: Sequence[str]) -> "Samples":
        """Renumber the labels to a list that all sites share. "Cat" matches a lone "cat"."""
        if (named := self._named_as_in(classes)) is not self:
            return named.with_classes(classes)
        position = {name: index for index, name in enumerate(classes)}
        numbered = dict(zip(self.classes, self.numbers, strict=False))
        mapping = np.zeros(len(self.classes), dtype=np.int64)
        for index in np.unique(self.labels):
            name = self.classes[index]
            alike = [name] if name in position else spellings(name, classes)
            if len(alike) != 1:
                raise InputError(
                    f"the label {quoted(name)} is not one of this run's classes "
                    f"({quoted_list(classes)}). Correct it, or start a run with it in data.classes."
                )
            mapping[index] = position[alike[0]]
        numbers = tuple(numbered.get(name, -1) for name in classes) if numbered else ()
        return replace(self, labels=mapping[self.labels], classes=tuple(classes), numbers=numbers)


def merged_classes(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...] | None:
    """Return the list that holds the classes of all the others, or None if no list does."""
    longest = max(lists, key=len)
    return longest if all(set(names) <= set(longest) for names in lists) else None


def require_distinct(classes: Sequence[str]) -> None:
    """Refuse labels that differ only by a full stop, such as ">50K" and ">50K."."""
    for name in classes:
        if name != name.rstrip(".") and name.rstrip(".") in classes:
            raise InputError(
                f"is the label {quoted(name)} the class {quoted(name.rstrip('.'))}? Use one "
                "spelling, or join them with data.label-map."
            )


def digests(contents: Iterable[bytes]) -> bytes:
    """Hash each content to eight bytes, and join the results."""
    # A table has millions of rows, and copying a hash object is quicker than making one.
    blank = hashlib.blake2b(digest_size=8).copy
    found = bytearray()
    for content in contents:
        one = blank()
        one.update(content)
        found += one.digest()
    return bytes(found)


def fingerprint(content: bytes) -> str:
    """Hash some bytes to sixteen hexadecimal digits."""
    return digests([content]).hex()


def spellings(name: str, classes: Sequence[str]) -> list[str]:
    """Return the classes that equal `name` if case is ignored."""
    return [other for other in classes if other.casefold() == name.casefold()]


def label_text(label: object) -> str:
    """Spell a label in one way, whether it came as 3, 3.0, b"3" or " 3 "."""
    if isinstance(label, float):
        if not label.is_integer():
            raise InputError(f"the label {label} is not a class. Use whole numbers or names.")
        label = int(label)
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return unicodedata.normalize("NFC", text.strip())
