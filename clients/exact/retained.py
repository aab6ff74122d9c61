"""A site's samples as it would read them if its files had never held the forgotten ones."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from clients.common.errors import InputError
from clients.data.samples import Array, Samples, Stream
from clients.data.site import Site
from clients.data.tables.formats import format_of, shard_files
from clients.data.tables.origin import TableOrigin
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import Scope
from clients.protocol.schema import Kind


@dataclass(frozen=True, eq=False)
class Retained:
    """The samples that no request covers."""

    train: Samples
    test: Samples
    kinds: tuple[Kind, ...]
    """What each column of the training rows holds, if they are from a table."""
    test_kinds: tuple[Kind, ...]
    doubt: str | None = None
    """If set, why the forgotten samples may have shaped how these were read."""


def _read_alone(site: Site, samples: Samples) -> tuple[Samples, tuple[Kind, ...]] | None:
    """Read some rows of the site's table as if it had no others, or return None if that fails.

    One row can decide a column's kind, the decimal mark, or whether a date begins with its day.
    """
    from clients.data.tables.columns import Columns  # Late, since it imports Arrow.
    from clients.data.tables.table_file import column_name

    assert site.table is not None
    table, rows = site.table.read(), samples.rows
    target = () if samples.targets is None else (column_name(site.table.data.label_column),)
    features = () if samples.is_text else site.columns
    cells = {n: table.column(n).take(rows) for n in (*features, *target)}
    reader = Columns(site.table.data, table.point_is_usual, lambda name, _: name)
    read, columns = reader.read(cells)
    if reader.faults:
        return None
    if features:
        values = np.full(site.train.source.shape, np.nan, np.float32)
        values[rows] = read[:, : len(features)]
        samples = replace(samples, source=values)
    if target:
        samples = replace(samples, targets=read[:, -1].copy())
    return samples, tuple(column.kind for column in columns[: len(features)])


def _retained_rows(site: Site, as_read: Retained, data: DataSettings) -> Retained:
    train, test = as_read.train, as_read.test
    together = train.joined(test) if site.holds_out else train
    together = together[np.argsort(together.rows)]
    kinds = as_read.kinds
    if isinstance(site.table, TableOrigin) and (not train.is_text or train.targets is not None):
        if (read := _read_alone(site, together)) is None:
            doubt = "without the other rows of its file, its cells could not be read as they were"
            return replace(as_read, doubt=doubt)
        together, kinds = read[0], read[1] or kinds
    if not site.holds_out:
        return replace(as_read, train=together, kinds=kinds)
    # A row is held out by its id if all rows have one, and else by its values as they are read.
    together = replace(together, known_by_name=together.has_ids and all(together.sample_names()))
    return Retained(*together.holding_out(data.holdout), kinds, kinds)


def _are_bytes(values: Array) -> bool:
    return bool(((values >= 0) & (values < 256) & (values % 1 == 0)).all())


def _array_doubt(site: Site, train: Samples) -> str | None:
    """An array of whole numbers counts as pixels only if every one of its images fits in bytes."""
    source = site.train.source
    if isinstance(source, Stream) or source.ndim != 4 or source.dtype == np.uint8:
        return None
    if all(_are_bytes(source[row]) for row in train.rows) and not _are_bytes(source):
        return "without the forgotten images, its array might be read as bytes"
    return None


def _are_utf8(cells: Sequence[object]) -> bool:
    """Tell whether cells that were read as Windows-1252 have accents, and all of them in UTF-8."""
    accented = [cell for cell in cells if isinstance(cell, str) and not cell.isascii()]
    try:
        for cell in accented:  # Not as final, since trimming may have cut a character's last byte.
            codecs.getincrementaldecoder("utf-8")().decode(cell.encode("cp1252"))
    except UnicodeError:
        return False
    return bool(accented)


def _file_doubt(site: Site, rows: Array) -> str | None:
    """Say how a file of these `rows` alone might be read otherwise."""
    from clients.data.tables.table_file import read_table_text  # Late, since it imports Arrow.

    assert site.table is not None
    path, data = site.table.path, site.table.data
    may_guess = format_of(path) in ("text", "json") and not data.rules.refuses_other_encodings
    if may_guess and read_table_text(shard_files(path)[0], data).is_guessed:
        table = site.table.read()
        cells = [cell for column in table.columns for cell in column.take(rows).to_pylist()]
        if _are_utf8([*table.titles, *cells]):
            return "without the other rows, its file would be read as UTF-8"
    if format_of(path) == "json" and not site.train.is_text:
        # A JSON file has a column only as long as one of its rows has that key.
        table = site.table.read()
        columns = map(table.column, site.columns)
        if any(column.take(rows).null_count == len(rows) for column in columns):
            return "without the other rows, its file would lack a column"
    return None


def retained_samples(site: Site, scope: Scope, data: DataSettings) -> Retained:
    """Leave out all that a request covers, and undo what those samples did to the reading."""
    train, test = site.retained(scope.barred)
    kinds = tuple(column.kind for column in site.kinds)
    as_read = Retained(train, test, kinds, kinds)
    is_whole = len(train) + len(test) == len(site.train) + len(site.test)
    shares_its_file = bool(site.pool or data.client_column)
    if (is_whole and site.holds_out and not shares_its_file) or not len(train) + len(test):
        return as_read
    if not isinstance(site.table, TableOrigin):
        # Ids beside the inputs decide the hold-out only if every sample has one.
        held_by_ids = site.table is not None and site.holds_out and train.has_ids
        kept = _retained_rows(site, as_read, data) if held_by_ids else as_read
        return replace(kept, doubt=_array_doubt(site, kept.train) if len(kept.train) else None)
    if not (len(train) or site.holds_out):
        return as_read
    retained = _retained_rows(site, as_read, data)
    rows = np.r_[train.rows, test.rows] if site.holds_out else train.rows
    return replace(retained, doubt=retained.doubt or _file_doubt(site, rows))


def require_samples(site: Site) -> None:
    """Refuse samples that are neither texts nor arrays of one size."""
    if 0 in site.train.shape and not site.train.is_text:
        raise InputError(
            "an exact head needs rows, pictures or texts, and these samples are dicts of fields or "
            "differ in length."
        )
