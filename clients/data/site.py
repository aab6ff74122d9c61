"""One client's data, and the parts into which requests divide it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from clients.common.errors import InputError, natural_order, quoted_list
from clients.data.people import People
from clients.data.sample_lists import unusable_ids
from clients.data.sample_marks import MarkFinder
from clients.data.samples import Array, Samples, Stream, merged_classes
from clients.data.site_key import SiteKey
from clients.data.tables.feature_encoding import described_anew, encoded, require_kinds
from clients.data.tables.origin import SideColumns, TableOrigin
from clients.protocol.instructions import Part, Profile, Removal, Scope
from clients.protocol.problems import NO_CLASS
from clients.protocol.schema import Column, Feature, Schema


def _encoded(samples: Samples, features: Sequence[Feature]) -> Samples:
    assert not isinstance(samples.source, Stream)
    raw = samples.source
    return replace(samples, source=encoded(raw, features), raw=raw)


@dataclass(frozen=True, eq=False)
class Division:
    """Says, as two masks, which samples stay and which a request forgets.

    A sample that an earlier request excluded is in neither mask.
    """

    keep: Array
    forget: Array

    def mask(self, part: Part) -> Array:
        """Return the mask of the samples that a task is to work on."""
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
    """For a table: what each column holds."""
    unignored: tuple[str, ...] = ()
    """The names in data.ignore-columns that its table lacks."""
    cautions: tuple[str, ...] = ()
    """Warnings about data that could be read, but perhaps not as the user meant."""
    table: TableOrigin | SideColumns | None = None
    """For a source with columns: where the training samples' cells can be read again."""
    key: SiteKey | None = None
    """The site's secret key. It is set once a request names any of the site's samples."""
    people: People | None = None
    """Set once a person has asked to be forgotten. Its places count `train`, and then `test`."""
    agreed: Schema | None = None
    """The schema that it was conformed to. The samples' classes begin with that schema's."""
    absent: Array | None = None
    """In a shadow training: the mask of the training samples that it does without."""
    _fits_without: list[Removal] = field(default_factory=list, init=False, repr=False)
    """What was barred when `require_fit` last passed, since each round of training asks again."""

    @classmethod
    def of(cls, train: Samples, test: Samples | None, holdout: float, **more: Any) -> "Site":
        """Make a site whose training and test samples have the same list of classes.

        Without test data, the share `holdout` is held out.
        """
        if test is None:
            train, test = train.holding_out(holdout)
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
        """The classes, shape and columns of this site's own data."""
        train = self.train
        target_shape = () if train.targets is None else train.targets.shape[1:]
        return Schema(
            classes=train.classes,
            shape=train.shape,
            columns=self.columns,
            target_shape=target_shape,
        )

    def conformed_to(self, schema: Schema, barred_classes: Sequence[str] = ()) -> "Site":
        """Encode the data as all sites have agreed, or refuse data of another shape.

        A retraining's schema need not serve the forgotten samples that are still in the files. So
        labels and cells that it cannot hold are left for `require_fit` to refuse.
        """
        if set(self.columns) != set(schema.columns):
            raise InputError(
                "its columns differ from the run's in "
                f"{quoted_list(set(self.columns) ^ set(schema.columns))}."
            )
        if (shape := self.schema.target_shape) != schema.target_shape:
            raise InputError(
                f"its targets have the shape {shape}, but the run's have {schema.target_shape}."
            )
        train, test, features = self.train, self.test, schema.features
        if not features and any(column.known < 1 for column in self.kinds):
            features = (Feature(kind="number"),) * len(self.columns)
        if features and not (schema.is_text or train.is_text):
            train = _encoded(train, features)
            test = (
                replace(test, source=train.source, raw=train.raw)
                if self.holds_out
                else _encoded(test, features)
            )
        if train.shape != schema.shape:
            raise InputError(
                f"its samples have the shape {train.shape}, but the run's have {schema.shape}."
            )
        classes = list(dict.fromkeys([*schema.classes, *barred_classes]))
        for part in (train, test):
            classes += part.labels_outside(classes)
        return replace(self, train=train, test=test, agreed=schema).with_classes(classes)

    @property
    def outputs(self) -> int:
        """How many of the samples' classes the model has an output for."""
        return len((self.agreed or self.train).classes)

    def retained(self, barred: Removal) -> tuple[Samples, Samples]:
        """Return the training samples and the held-out ones that `barred` does not cover."""
        scope = Scope(excluded=barred)
        train, test = (part[self.divide(part, scope).keep] for part in (self.train, self.test))
        return train, test

    def retained_kinds(self, barred: Removal) -> tuple[Column, ...]:
        """Describe a table's columns as if it had only the rows that `barred` does not cover."""
        if not self.kinds or self.train.is_text:
            return self.kinds
        cells = np.concatenate([part.as_read().inputs() for part in self.retained(barred)])
        return tuple(map(described_anew, self.kinds, cells.T))

    def require_fit(self, barred: Removal) -> None:
        """Refuse the site if its schema cannot hold a label or a cell of a sample that stays."""
        if self.agreed is None or self.client in barred.clients or barred in self._fits_without:
            return
        if len(self.train.classes) > self.outputs:
            for part in self.retained(barred):
                part.with_classes(self.agreed.classes)
        if self.kinds and not self.train.is_text:
            try:
                require_kinds(self.columns, self.kinds, self.agreed.features)
            except InputError:
                require_kinds(self.columns, self.retained_kinds(barred), self.agreed.features)
        self._fits_without[:] = [barred]

    def with_classes(self, classes: Sequence[str]) -> "Site":
        """Renumber the training and the test labels to the given list of classes."""
        return replace(
            self, train=self.train.with_classes(classes), test=self.test.with_classes(classes)
        )

    def divide(self, samples: Samples, scope: Scope) -> Division:
        """Divide `self.train` or `self.test` into what stays and what is to be forgotten."""
        allowed = ~self._covered(samples, scope.excluded)
        if self.absent is not None and samples is self.train:
            allowed &= ~self.absent
        requested = self._covered(samples, scope.request)
        withheld = self._covered(samples, scope.withheld)
        if self.people:  # Whatever the scope says, nobody who has asked is trained on.
            withheld |= self._part_for(samples, self.people.left_out)
        return Division(keep=allowed & ~requested & ~withheld, forget=allowed & requested)

    def people_of(self, samples: Samples) -> Array:
        """Number the samples, so that the rows of one id or the files of one folder share a number.

        The folder is the first below any class's. If there is only one, it is nobody's.
        """
        names = samples.sample_names()
        if self.table is None:
            below = samples.classes != (NO_CLASS,)
            paths = [PurePosixPath(name).parts[below:] for name in names]
            owners = [path[0] if len(path) > 1 else "" for path in paths]
            owners = owners if len(set(owners) - {""}) > 1 else [""] * len(names)
        else:
            from clients.data.tables.columns import missing_spellings  # It imports Arrow.

            unusable = unusable_ids(names, missing_spellings(self.table.data))
            owners = ["" if name in unusable else name for name in names]
        numbers: dict[str | int, int] = {}
        keys = (owner or row for owner, row in zip(owners, samples.rows.tolist(), strict=True))
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)

    def profile(self, scope: Scope) -> Profile:
        """Count, by class, the training samples that stay and that are to be forgotten."""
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
        """The mark finders of the training samples and of the test samples.

        A separate test set may reuse the training samples' names, so it is not searched by name.
        """
        train = MarkFinder(self.train, self.key)
        test = MarkFinder(self.test, self.key, by_name=self.holds_out)
        return train, test

    def missing(self, removal: Removal) -> tuple[str, ...]:
        """Return the marks in `removal` whose samples this site can no longer find for certain."""
        marks = removal.samples.get(self.client, ())
        return tuple(m for m in marks if not any(f.find(m).certain for f in self.finders))

    def _part_for(self, samples: Samples, mask: Array) -> Array:
        return mask[: len(self.train)] if samples is self.train else mask[len(self.train) :]

    def _covered(self, samples: Samples, removal: Removal) -> Array:
        if self.client in removal.clients:
            return np.ones(len(samples), dtype=bool)
        covered = np.array([name in removal.classes for name in samples.classes], bool)
        covered = covered[samples.labels]
        for mark in removal.samples.get(self.client, ()):
            finder = self.finders[0] if samples is self.train else self.finders[1]
            covered[finder.find(mark).places] = True
        if self.people and (requests := removal.people_at(self.client)):
            covered |= self._part_for(samples, self.people.mask(requests))
        return covered
