"""Where a site's table came from, so that its cells can be read again when someone asks.

A site keeps only the numbers that its model takes. A request, or `fugas inspect`, needs the cells.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from clients.common.errors import InputError, quoted, suggestion
from clients.data.samples import Array, Samples
from clients.data.tables.formats import column_name, format_of, shard_files
from clients.protocol.data_settings import DataSettings

if TYPE_CHECKING:
    from clients.data.tables.table_file import TableFile


def read_table_file(path: Path, data: DataSettings) -> "TableFile":
    """Read a table's header and cells, in the format that the file's name shows."""
    # Late, so that a client of images is spared Arrow's import.
    from clients.data.tables.csv_file import read_csv
    from clients.data.tables.labels import without_unlabelled
    from clients.data.tables.typed_files import read_excel, read_json, read_parquet

    readers = {"parquet": read_parquet, "text": read_csv, "excel": read_excel, "json": read_json}
    first, *others = [path] if format_of(path) == "parquet" else shard_files(path)
    if others:  # A line's number, by which a request may name a row, would not say which file.
        raise InputError(
            f"{path} is {1 + len(others)} files, and only Parquet is read in shards. Join them "
            "into one. If each is a client's, give each client a folder, or set data.split=sites."
        )
    table = readers[format_of(path) or "text"](first, data)
    return without_unlabelled(path, table, data) if data.drop_unlabelled else table


def file_state(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever the file does."""
    try:
        states = [file.stat() for file in shard_files(path)]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    return tuple(n for state in states for n in (state.st_ino, state.st_size, state.st_ctime_ns))


@dataclass(frozen=True, eq=False)
class TableOrigin:
    """The file and the settings from which a site's training samples were read."""

    path: Path
    data: DataSettings
    state: tuple[int, ...]
    """The `file_state` from before the samples were read."""
    rows: Array | None = None
    """With `data.client-column`: the table's rows that belong to this site."""

    def read(self) -> "TableFile":
        """Read the cells again. Row n of the result is row n of the samples' source."""
        table = read_table_file(self.path, self.data)
        if file_state(self.path) != self.state:
            raise InputError(f"{self.path} changed while it was being read. Try again.")
        return table if self.rows is None else table.only(self.rows)


@dataclass(frozen=True, eq=False)
class SideColumns:
    """The columns that a source which is no table keeps beside its inputs, such as an id."""

    path: Path
    data: DataSettings
    table: "TableFile"

    def read(self) -> "TableFile":
        """Return the cells. Row n of the result is row n of the samples' source."""
        return self.table


def with_ids(
    samples: Samples, columns: Mapping[str, Any], source: Path, data: DataSettings
) -> tuple[Samples, SideColumns]:
    """Name the samples as a table with these Arrow `columns` would name its rows."""
    # Late, so that a client of images is spared Arrow's import.
    from clients.data.tables.table_file import TableFile, as_text

    by_place = not data.rules.names_by_side_ids
    rows = np.arange(len(samples))
    table = TableFile([*columns], 0, [*columns.values()], rows, "row", goes_by_place=by_place)
    if name := table.id_column(data):
        cells = as_text(table.column(name)).to_pylist()
        names = [cell.strip() for cell in cells]
        samples = replace(samples, names=names, has_ids=True, known_by_name=all(names))
    elif data.id_column and column_name(data.id_column) not in table.header and not by_place:
        raise InputError(
            f"{source} has no column {quoted(data.id_column)} for data.id-column. "
            + suggestion(data.id_column, columns)
        )
    return samples, SideColumns(source, data, table)
