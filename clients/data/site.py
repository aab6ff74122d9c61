"""One client's data, and the parts into which requests divide it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from clients.common.errors import InputError, natural_order, quoted_list
from clients.data.sample_marks import MarkFinder
from clients.data.samples import Array, Samples, Stream, merged_classes
from clients.data.site_key import SiteKey
from clients.data.tables.feature_encoding import encoded, require_kinds
from clients.protocol.instructions import Part, Profile, Removal, Scope
from clients.protocol.run_setup import Column, Schema


def _encoded(samples: Samples, schema: Schema) -> Samples:
    assert not isinstance(samples.source, Stream)
    raw = samples.source
    return replace(samples, source=encoded(raw, schema.features), raw=raw)


@dataclass(frozen=True, eq=False)
class Division:
    """Masks over samples. What an earlier request excluded is in neither."""

    keep: Array
    forget: Array

    def mask(self, part: Part) -> Array:
        return self.keep | self.forget if part == "all" else getattr(self, part)


@dataclass(frozen=True, eq=False)
class Site:
    """Training and held-out data: of one client, or of a pool that is yet to be split."""

    train: Samples
    test: Samples
    columns: tuple[str, ...] = ()
    client: str = ""
    public: bool = False
    """Whether this is a known public data set, whose images a report may show."""
    pool: str | None = None
    """For a share of a pool: a digest of all that decides who owns which sample."""
    kinds: tuple[Column, ...] = ()
    """Of a table's columns."""
    unignored: tuple[str, ...] = ()
    """The names in data.ignore-columns that its table lacks."""
    cautions: tuple[str, ...] = ()
    """What its reader could use, but the user may not have meant."""
    key: SiteKey | None = None
    """Set once a request names any of its samples."""

    @classmethod
    def of(cls, train: Samples, test: Samples | None, holdout: float, **more: Any) -> "Site":
        """Without test data, hold samples out by fingerprint, so that none ever changes sides."""
        if test is None:
            held = np.frombuffer(train.identities(), ">u8") / 16**16 < holdout
            train, test = train[~held], train[held]
        if not len(train):
            raise InputError("there are no training samples. Add data, or lower data.holdout.")
        if train.shape != test.shape:
            raise InputError(
                f"training samples have the shape {train.shape}, but test samples {test.shape}."
            )
        if (classes := merged_classes([train.classes, test.classes])) is None:
            known = {name.casefold() for name in train.classes}
            new = [name for name in test.classes if name.casefold() not in known]
            classes = tuple(sorted([*train.classes, *new], key=natural_order))
        return cls(train.with_classes(classes), test.with_classes(classes), **more)

    @property
    def schema(self) -> Schema:
        return Schema(classes=self.train.classes, shape=self.train.shape, columns=self.columns)

    def conformed_to(self, schema: Schema) -> "Site":
        if set(self.columns) != set(schema.columns):
            raise InputError(
                "its columns differ from the run's in "
                f"{quoted_list(set(self.columns) ^ set(schema.columns))}."
            )
        train, test = self.train, self.test
        if self.kinds and not train.is_text:
            require_kinds(self.columns, self.kinds, schema.features)
        if schema.features and not schema.is_text:
            train = _encoded(train, schema)
            test = (
                replace(test, source=train.source, raw=train.raw)
                if self.holds_out
                else _encoded(test, schema)
            )
        if train.shape != schema.shape:
            raise InputError(
                f"its samples have the shape {train.shape}, but the run's have {schema.shape}."
            )
        return replace(self, train=train, test=test).with_classes(schema.classes)

    def with_classes(self, classes: Sequence[str]) -> "Site":
        return replace(
            self, train=self.train.with_classes(classes), test=self.test.with_classes(classes)
        )

    def divide(self, samples: Samples, scope: Scope) -> Division:
        """`samples` is `train` or `test`."""
        allowed = ~self._covered(samples, scope.excluded)
        requested = self._covered(samples, scope.request)
        withheld = self._covered(samples, scope.withheld)
        return Division(keep=allowed & ~requested & ~withheld, forget=allowed & requested)

    def profile(self, scope: Scope) -> Profile:
        division = self.divide(self.train, scope)
        return Profile(
            client=self.client,
            keep=self.train[division.keep].counts(),
            forget=self.train[division.forget].counts(),
        )

    @property
    def holds_out(self) -> bool:
        """Whether the test samples come from the training samples' source."""
        return self.test.source is self.train.source

    @cached_property
    def finders(self) -> tuple[MarkFinder, MarkFinder]:
        """For training and test samples. A test set of its own may reuse the others' names."""
        return MarkFinder(self.train, self.key), MarkFinder(
            self.test, self.key, by_name=self.holds_out
        )

    def missing(self, removal: Removal) -> tuple[str, ...]:
        marks = removal.samples.get(self.client, ())
        return tuple(m for m in marks if not any(f.find(m).certain for f in self.finders))

    def _covered(self, samples: Samples, removal: Removal) -> Array:
        if self.client in removal.clients:
            return np.ones(len(samples), dtype=bool)
        covered = np.array([name in removal.classes for name in samples.classes], bool)
        covered = covered[samples.labels]
        for mark in removal.samples.get(self.client, ()):
            covered[self.finders[samples is not self.train].find(mark).places] = True
        return covered
